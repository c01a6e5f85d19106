//! The file that `pinflow.save` fills, one contiguous piece at a time.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Mutex;

use pinflow::{DType, Drain, Hints, Layout, Sink};
use pinflow_formats::{CreateOptions, Output};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::import::{import, not_an_array};
use crate::report::Report;
use crate::shutdown::ActiveCall;
use crate::signals::SignalCheck;
use crate::sync::lock;
use crate::{dtype, signals};

/// How `save` and `map` write a file.
#[pyclass(frozen, module = "pinflow._native")]
pub struct WriteOptions(pub CreateOptions);

#[pymethods]
impl WriteOptions {
    #[new]
    fn new(sync: bool, chunks: Option<Vec<usize>>, codec: Option<&str>) -> PyResult<Self> {
        let mut options = CreateOptions::new().sync(sync);
        if let Some(chunks) = chunks {
            options = options.chunks(&chunks);
        }
        if let Some(codec) = codec {
            options = options.compression(codec.parse().or_raise()?);
        }
        Ok(Self(options))
    }
}

#[pyclass(frozen, module = "pinflow._native")]
pub struct Writer {
    /// Absent once it has been committed or discarded.
    output: Mutex<Option<Output>>,
    takes_bytes: bool,
}

#[pymethods]
impl Writer {
    /// With no ``dtype``, the file has no header and takes the bytes of arrays of any type.
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        shape: Vec<usize>,
        dtype: Option<&Bound<'_, PyAny>>,
        options: &WriteOptions,
    ) -> PyResult<Self> {
        let _call = ActiveCall::begin()?;
        let dtype = dtype::parse_optional(dtype)?;
        let layout = Layout::new(dtype.unwrap_or(DType::U8), &shape).or_raise()?;
        let options = options.0.clone();
        let options = if dtype.is_none() { options.headerless() } else { options };
        let output = py.detach(|| options.create(path, &layout)).or_raise()?;
        Ok(Self { output: Mutex::new(Some(output)), takes_bytes: dtype.is_none() })
    }

    /// Writes a contiguous array, from the file's element ``first`` on.
    fn write(&self, first: usize, array: &Bound<'_, PyAny>) -> PyResult<Report> {
        let _call = ActiveCall::begin()?;
        let py = array.py();
        signals::check(py)?;
        let memory = import(array, None)?.ok_or_else(|| not_an_array("a value", array))?;
        if !memory.is_dense() {
            return Err(PyValueError::new_err("save cannot pack this library's arrays with gaps"));
        }
        let from = if self.takes_bytes { memory.borrow_span(py) } else { memory.borrow(py) }?;
        let signal_check = SignalCheck::new();
        let report = py.detach(|| {
            let output = lock(&self.output);
            let output = output.as_ref().expect("save writes before it commits");
            from.download(&Part { output, first, layout: from.layout().clone(), signal_check })
        });
        Ok(Report::new(memory.place(py)?, report.or_raise()?))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        let _call = ActiveCall::begin()?;
        py.detach(|| lock(&self.output).take().map_or(Ok(()), Output::commit)).or_raise()
    }

    /// Removes what has been written, unless it was committed.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(lock(&self.output).take()));
    }
}

struct Part<'a> {
    output: &'a Output,
    first: usize,
    layout: Layout,
    signal_check: SignalCheck,
}

impl Sink for Part<'_> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> pinflow::Result<()> {
        self.signal_check.check()?;
        self.output.drain_range(self.first + range.start..self.first + range.end, from)
    }

    fn hints(&self) -> Hints {
        // Ranges of the granule's size suit the output even where a header shifts them.
        self.output.hints()
    }
}
