//! Objects that are read and written by slicing, such as h5py's and Zarr's, as sources and sinks.
//!
//! Both are serial, so only the caller's thread or one of their own ever waits for the GIL.

use std::ops::Range;
use std::sync::Arc;

use pinflow::{DType, Drain, Error, ErrorKind, Fill, Layout, Serial, SerialSink, Sink, Source};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use crate::error::{OrRaise, carry_with, is_verbatim};
use crate::foreign::{Foreign, Memory};
use crate::{dtype, import, ndarray, shutdown};

/// Enough for one call that its cost in Python does not show.
const BLOCK: usize = 8 << 20;
/// Stored chunks are read and written whole, up to this size for a row of them.
const LARGEST_BLOCK: usize = 256 << 20;

/// An object with `shape`, `dtype` and slicing along its first axis.
#[derive(Clone)]
pub struct Sliced {
    /// A `pinflow._stores.Store` around the user's object.
    store: Arc<Py<PyAny>>,
    layout: Layout,
    /// The records to handle in one call, when they are wanted in order.
    block: usize,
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
        Ok(Some(Self { store: Arc::new(store.unbind()), layout, block }))
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Gives up its hold on the object to the caller. Python's collector cannot see into the engine,
    /// so a hold from there would keep a cycle through the object alive for ever.
    pub fn release_store(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let store = self.store.clone_ref(py);
        self.store = Arc::new(py.import("weakref")?.call_method1("proxy", (&store,))?.unbind());
        Ok(store)
    }

    /// Runs `call` on the object and a slice, with the GIL. A failure names the records.
    fn call<T>(
        &self,
        action: &str,
        records: &Range<usize>,
        call: impl for<'py> FnOnce(&Bound<'py, PyAny>, Bound<'py, PyAny>) -> PyResult<T>,
    ) -> pinflow::Result<T> {
        let call = |py: Python<'_>| {
            let slice = py.get_type::<PySlice>().call1((records.start, records.end));
            slice.and_then(|slice| call(self.store.bind(py), slice)).map_err(|error| {
                let Range { start, end } = records;
                carry_with(py, error, format_args!("{action} [{start}:{end}]"))
            })
        };
        let result = shutdown::attach(call);
        result.unwrap_or_else(|| Err(Error::new(ErrorKind::Cancelled, "Python is shutting down")))
    }

    /// The end of the block that holds `record`.
    fn block_end(&self, record: usize) -> usize {
        ((record / self.block + 1) * self.block).min(self.layout.records())
    }

    /// With `read_ahead`, it reads whole blocks, which suits a job that takes all records in order.
    pub fn into_source(self, read_ahead: bool) -> impl Source {
        let (layout, len) = (self.layout.clone(), self.layout.record().len());
        let mut reader = Reader { sliced: self, read_ahead, held: None, reached: 0 };
        Serial::new(layout, move |range, out| reader.fill(range, out)).with_granule(len)
    }

    pub fn into_sink(self) -> impl Sink {
        let (layout, len) = (self.layout.clone(), self.layout.record().len());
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

struct Reader {
    sliced: Sliced,
    read_ahead: bool,
    /// The last records read, and their elements' numbers. A large record is asked for in parts.
    held: Option<(Range<usize>, Memory)>,
    /// The end of the last range that was asked for.
    reached: usize,
}

impl Reader {
    fn fill(&mut self, mut range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        // Going back may be a new epoch, before which the object may have changed.
        if range.start < std::mem::replace(&mut self.reached, range.end) {
            self.held.iter_mut().for_each(|(held, _)| *held = 0..0);
        }
        while !range.is_empty() {
            match &self.held {
                Some((held, memory)) if held.contains(&range.start) => {
                    let end = range.end.min(held.end);
                    memory.fill_range(range.start - held.start..end - held.start, out)?;
                    range.start = end;
                }
                _ => self.read(&range, out.dtype())?,
            }
        }
        Ok(())
    }

    fn read(&mut self, range: &Range<usize>, wanted: DType) -> pinflow::Result<()> {
        let len = self.sliced.layout.record().len();
        let (first, needed) = (range.start / len, range.end.div_ceil(len));
        let end = if self.read_ahead { self.sliced.block_end(first) } else { needed };
        match self.read_records(first..end, wanted) {
            // The fault may lie in records that nobody has asked for yet.
            Err(error) if end > needed && !is_verbatim(&error) => {
                self.read_ahead = false;
                self.read_records(first..needed, wanted)
            }
            result => result,
        }
    }

    fn read_records(&mut self, records: Range<usize>, wanted: DType) -> pinflow::Result<()> {
        let Range { start: first, end } = records;
        let Self { sliced, held, .. } = self;
        let record = sliced.layout.record();
        let expected = record.stacked(end - first)?;
        sliced.call("reading", &(first..end), |object, slice| {
            *held = None;
            let memory = import::in_memory(&call_method(object, "__getitem__", [slice])?)?;
            if memory.layout().shape() != expected.shape() {
                let message = format!("the source gave {}, not {expected}", memory.layout());
                return Err(PyValueError::new_err(message));
            }
            // Scaled images, such as nibabel's, name the type that is stored but give floats.
            let (declared, given) = (record.dtype(), memory.layout().dtype());
            if given.is_float() && wanted == declared && !declared.is_float() {
                return Err(PyTypeError::new_err(format!(
                    "the source's dtype is {declared}, but its slices are {given}. Say which type \
                     you want, as in dtype=\"{given}\""
                )));
            }
            *held = Some((first * record.len()..end * record.len(), memory));
            Ok(())
        })
    }
}

struct Writer {
    sliced: Sliced,
    /// The block that is being filled. Each is a new NumPy array, since the object may keep it.
    held: Option<(Py<PyAny>, Foreign)>,
}

impl Writer {
    fn drain(&mut self, mut range: Range<usize>, from: &mut Drain<'_>) -> pinflow::Result<()> {
        let Self { sliced, held } = self;
        let (record, dtype) = (sliced.layout.record(), sliced.layout.dtype());
        while !range.is_empty() {
            let first = range.start / record.len() / sliced.block * sliced.block;
            let records = first..sliced.block_end(first);
            let (values, block) = match held.take() {
                Some(held) => held,
                None => sliced.call("writing", &records, |object, _| {
                    let layout = record.stacked(records.len()).or_raise()?;
                    let (values, block) = ndarray::empty(object.py(), &layout)?;
                    Ok((values.unbind(), block))
                })?,
            };
            let (start, end) = (first * record.len(), range.end.min(records.end * record.len()));
            // SAFETY: the block is new and dense, and nobody else has it yet.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(block.address as _, block.layout.bytes()) };
            let part = (range.start - start) * dtype.size()..(end - start) * dtype.size();
            from.take_bytes(&mut bytes[part], dtype)?;
            range.start = end;
            if end < records.end * record.len() {
                *held = Some((values, block));
            } else {
                sliced.call("writing", &records, |object, slice| {
                    call_method(object, "__setitem__", [slice, values.into_bound(object.py())])
                        .map(drop)
                })?;
            }
        }
        Ok(())
    }
}
