//! Objects that are read and written by slicing, such as h5py's and Zarr's, as sources and sinks.
//!
//! Both are serial, so only the caller's thread or one of their own ever waits for the GIL.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pinflow::{DType, Drain, Error, ErrorKind, Fill, Hints, Layout, SerialSink, Sink, Source};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use crate::error::{OrRaise, carry_with, is_verbatim};
use crate::foreign::{Foreign, HostSource};
use crate::sync::lock;
use crate::{dtype, import, ndarray, shutdown};

/// The bytes to slice in one call, so that the cost of calling Python is negligible.
const BLOCK: usize = 8 << 20;
/// Stored chunks are read and written whole, up to this size for a row of them.
const LARGEST_BLOCK: usize = 256 << 20;
/// The blocks of a shuffle's window are cached only if they fit in this size.
const LARGEST_WINDOW: usize = 1 << 30;

/// How a job goes through a source's records.
#[derive(Clone, Copy)]
pub enum AccessPattern {
    InOrder,
    Scattered,
    /// In slabs along a later axis.
    Across,
    /// Through blocks of so many records, a window of so many blocks at a time.
    Blocks {
        records: usize,
        window: usize,
    },
}

/// An object with `shape`, `dtype` and slicing along its first axis.
#[derive(Clone)]
pub struct Sliced {
    /// A `pinflow._stores.Store` around the user's object.
    store: Arc<Py<PyAny>>,
    layout: Layout,
    /// The records to handle in one call, when they are wanted in order.
    block: usize,
    /// The object's own chunks, if it tells them.
    chunk_shape: Option<Vec<usize>>,
    /// Counts the times that the object may have changed. Each time invalidates the cached reads.
    changes: Arc<AtomicUsize>,
}

impl Sliced {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let (Some(shape), Some(dtype)) =
            (object.getattr_opt("shape")?, object.getattr_opt("dtype")?)
        else {
            return Ok(None);
        };
        let shape: Vec<usize> = shape.extract()?;
        if shape.is_empty() || !object.hasattr("__getitem__")? {
            return Ok(None);
        }
        let layout = Layout::new(dtype::parse(&dtype)?, &shape).or_raise()?;
        let record = layout.record().bytes().max(1);
        let stored = |name| object.getattr(name).ok()?.get_item(0).ok()?.extract::<usize>().ok();
        let chunk = ["shards", "chunks"].into_iter().filter_map(stored);
        let chunk =
            chunk.into_iter().find(|&n| (1..=LARGEST_BLOCK / record).contains(&n)).unwrap_or(1);
        let block = (BLOCK / record / chunk).max(1) * chunk;
        let store = object.py().import("pinflow._stores")?.call_method1("Store", (object,))?;
        let chunks = object.getattr("chunks").and_then(|chunks| chunks.extract::<Vec<usize>>());
        let chunk_shape = chunks.ok().filter(|it| it.len() == shape.len() && !it.contains(&0));
        let store = Arc::new(store.unbind());
        Ok(Some(Self { store, layout, block, chunk_shape, changes: Arc::default() }))
    }

    /// Invalidates the records that its sources have cached.
    pub fn forget_reads(&self) {
        self.changes.fetch_add(1, Relaxed);
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Gives the strong reference to the caller, and keeps a weak one. Python's collector cannot see
    /// references inside the engine, so a strong one there would leak any cycle through the object.
    pub fn release_store(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let store = self.store.clone_ref(py);
        self.store = Arc::new(py.import("weakref")?.call_method1("proxy", (&store,))?.unbind());
        Ok(store)
    }

    /// Runs `call` on the object and the key for `ranges` of its first axes, with the GIL. A
    /// failure names them.
    fn call<T>(
        &self,
        action: &str,
        ranges: &[Range<usize>],
        call: impl for<'py> FnOnce(&Bound<'py, PyAny>, Bound<'py, PyAny>) -> PyResult<T>,
    ) -> pinflow::Result<T> {
        let call = |py: Python<'_>| {
            key(py, ranges).and_then(|key| call(self.store.bind(py), key)).map_err(|error| {
                let shown = Vec::from_iter(ranges.iter().map(|r| format!("{}:{}", r.start, r.end)));
                carry_with(py, error, format_args!("{action} [{}]", shown.join(", ")))
            })
        };
        let result = shutdown::attach(call);
        result.unwrap_or_else(|| Err(Error::new(ErrorKind::Cancelled, "Python is shutting down")))
    }

    /// The layout of `ranges` of its first axes.
    fn part(&self, ranges: &[Range<usize>]) -> pinflow::Result<Layout> {
        let rest = self.layout.shape()[ranges.len()..].iter().copied();
        Layout::new(self.layout.dtype(), &Vec::from_iter(ranges.iter().map(Range::len).chain(rest)))
    }

    /// Slices `ranges` of its first axes, for conversion to `wanted`. It first drops `stale`, whose
    /// destructor needs the GIL.
    fn read(
        &self,
        ranges: &[Range<usize>],
        wanted: DType,
        stale: impl Sized,
    ) -> pinflow::Result<HostSource> {
        let expected = self.part(ranges)?;
        self.call("reading", ranges, |object, key| {
            drop(stale);
            let memory = import::in_memory(&call_method(object, "__getitem__", [key])?)?;
            if memory.layout().shape() != expected.shape() {
                let message = format!("the source gave {}, not {expected}", memory.layout());
                return Err(PyValueError::new_err(message));
            }
            // Scaled images, such as nibabel's, name the type that is stored but give floats.
            let declared = expected.dtype();
            let given = memory.layout().dtype();
            if given.is_float() && wanted == declared && !declared.is_float() {
                return Err(PyTypeError::new_err(format!(
                    "the source's dtype is {declared}, but its slices are {given}. Say which type \
                     you want, as in dtype=\"{given}\""
                )));
            }
            Ok(memory)
        })
    }

    /// Assigns the next elements of `from` to a box.
    pub fn write_box(&self, ranges: &[Range<usize>], from: &mut Drain<'_>) -> pinflow::Result<()> {
        let mut block = Block::new(self, ranges)?;
        from.take_bytes(block.bytes(), self.layout.dtype())?;
        block.store(self, ranges)
    }

    pub fn into_source(self, pattern: AccessPattern) -> impl Source {
        let record = self.layout.record().bytes();
        let (block, capacity) = match pattern {
            AccessPattern::InOrder => (Some(self.block), 1),
            AccessPattern::Scattered | AccessPattern::Across => (None, 1),
            AccessPattern::Blocks { records, window } => {
                // A window may begin and end inside a block.
                let capacity = window.saturating_add(2);
                let held = records.saturating_mul(capacity).min(self.layout.records());
                if held * record <= LARGEST_WINDOW { (Some(records), capacity) } else { (None, 1) }
            }
        };
        let held = ReadCache { block, capacity, parts: VecDeque::new(), changes: 0 };
        Reader {
            sliced: self,
            is_across: matches!(pattern, AccessPattern::Across),
            held: Mutex::new(held),
        }
    }

    pub fn into_sink(self) -> impl Sink {
        let layout = self.layout.clone();
        let len = layout.record().len();
        let mut writer = Writer { sliced: self, held: None };
        SerialSink::new(layout, move |range, from| writer.drain(range, from)).with_granule(len)
    }
}

fn call_method<'py, const N: usize>(
    store: &Bound<'py, PyAny>,
    name: &str,
    arguments: [Bound<'py, PyAny>; N],
) -> PyResult<Bound<'py, PyAny>> {
    shutdown::call_user(&store.getattr(name)?, PyTuple::new(store.py(), arguments)?)
}

/// A slice, or for several ranges a tuple of slices.
fn key<'py>(py: Python<'py>, ranges: &[Range<usize>]) -> PyResult<Bound<'py, PyAny>> {
    let slice = |range: &Range<usize>| py.get_type::<PySlice>().call1((range.start, range.end));
    match ranges {
        [records] => slice(records),
        _ => {
            Ok(PyTuple::new(py, ranges.iter().map(slice).collect::<PyResult<Vec<_>>>()?)?
                .into_any())
        }
    }
}

struct Reader {
    sliced: Sliced,
    /// Whether a box is sliced directly, instead of being cut from whole records.
    is_across: bool,
    held: Mutex<ReadCache>,
}

/// The records that were read last. The engine asks for a large record in several parts.
struct ReadCache {
    /// The number of records to read at once. With `None`, only the requested records are read.
    block: Option<usize>,
    capacity: usize,
    /// Each cached read with its range of elements, oldest first.
    parts: VecDeque<(Range<usize>, HostSource)>,
    changes: usize,
}

impl Reader {
    /// Reads the first record of the elements `range`, and others with it.
    fn read(
        &self,
        held: &mut ReadCache,
        range: &Range<usize>,
        wanted: DType,
    ) -> pinflow::Result<()> {
        let layout = &self.sliced.layout;
        let len = layout.record().len();
        let needed = range.start / len..range.end.div_ceil(len);
        let records = held.block.map_or(needed.clone(), |block| {
            let first = needed.start - needed.start % block;
            first..first.saturating_add(block).min(layout.records())
        });
        let stale = (held.parts.len() == held.capacity).then(|| held.parts.pop_front());
        match self.sliced.read(std::slice::from_ref(&records), wanted, stale) {
            Ok(memory) => held.parts.push_back((records.start * len..records.end * len, memory)),
            // The fault may lie in records that nobody has asked for yet.
            Err(error) if held.block.is_some() && records != needed && !is_verbatim(&error) => {
                held.block = None;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Source for Reader {
    fn layout(&self) -> Layout {
        self.sliced.layout.clone()
    }

    fn fill_range(&self, mut range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        let held = &mut *lock(&self.held);
        let changes = self.sliced.changes.load(Relaxed);
        if std::mem::replace(&mut held.changes, changes) != changes {
            held.parts.clear();
        }
        while !range.is_empty() {
            match held.parts.iter().find(|(part, _)| part.contains(&range.start)) {
                Some((part, memory)) => {
                    let end = range.end.min(part.end);
                    memory.fill_range(range.start - part.start..end - part.start, out)?;
                    range.start = end;
                }
                None => self.read(held, &range, out.dtype())?,
            }
        }
        Ok(())
    }

    fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> pinflow::Result<()> {
        let mut runs = self.sliced.layout.runs_of_box(ranges)?;
        if !self.is_across {
            return runs.try_for_each(|run| self.fill_range(run, out));
        }
        let memory = self.sliced.read(ranges, out.dtype(), ())?;
        memory.fill_range(0..memory.layout().len(), out)
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        self.sliced.chunk_shape.clone()
    }

    fn hints(&self) -> Hints {
        Hints::new().with_serial(true).with_granule(self.sliced.layout.record().len())
    }
}

/// Values on their way to the object. Each is a new NumPy array, since the object may keep it.
struct Block {
    values: Py<PyAny>,
    memory: Foreign,
}

impl Block {
    fn new(sliced: &Sliced, ranges: &[Range<usize>]) -> pinflow::Result<Self> {
        let layout = sliced.part(ranges)?;
        sliced.call("writing", ranges, |object, _| {
            let (values, memory) = ndarray::empty(object.py(), &layout)?;
            Ok(Self { values: values.unbind(), memory })
        })
    }

    fn bytes(&mut self) -> &mut [u8] {
        let Foreign { address, layout, .. } = &self.memory;
        // SAFETY: the array is new and dense, and nobody else has it yet.
        unsafe { std::slice::from_raw_parts_mut(*address as _, layout.bytes()) }
    }

    fn store(self, sliced: &Sliced, ranges: &[Range<usize>]) -> pinflow::Result<()> {
        sliced.call("writing", ranges, |object, key| {
            let Self { values, memory: _memory } = self;
            call_method(object, "__setitem__", [key, values.into_bound(object.py())]).map(drop)
        })
    }
}

struct Writer {
    sliced: Sliced,
    /// The block that is being filled.
    held: Option<Block>,
}

impl Writer {
    fn drain(&mut self, mut range: Range<usize>, from: &mut Drain<'_>) -> pinflow::Result<()> {
        let Self { sliced, held } = self;
        let len = sliced.layout.record().len();
        let dtype = sliced.layout.dtype();
        while !range.is_empty() {
            let first = range.start / len / sliced.block * sliced.block;
            let records = first..(first + sliced.block).min(sliced.layout.records());
            let ranges = std::slice::from_ref(&records);
            let mut block = held.take().map_or_else(|| Block::new(sliced, ranges), Ok)?;
            let end = range.end.min(records.end * len);
            let part =
                (range.start - first * len) * dtype.size()..(end - first * len) * dtype.size();
            from.take_bytes(&mut block.bytes()[part], dtype)?;
            range.start = end;
            if end < records.end * len {
                *held = Some(block);
            } else {
                block.store(sliced, ranges)?;
            }
        }
        Ok(())
    }
}
