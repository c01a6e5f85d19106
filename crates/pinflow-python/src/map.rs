//! The engine's pipeline with a Python step. `pinflow.map` adds the forms of step and their checks.

use std::ops::Range;
use std::path::PathBuf;

use pinflow::{Destination, Layout};
use pinflow_formats::{CreateOptions, Output};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Object;
use crate::array;
use crate::chunking::{Chunking, Planes};
use crate::conversion::Conversion;
use crate::error::{OrRaise, carry};
use crate::import::{import, not_an_array, note_write};
use crate::input::{Input, Origin};
use crate::recipient::Recipient;
use crate::report::{self, Report};
use crate::shutdown::ActiveCall;
use crate::signals::SignalCheck;
use crate::slabs::{Crop, SlabSource};
use crate::sliced::AccessPattern;
use crate::source::Source;
use crate::stepper::{Stepper, Windows};
use crate::target::{OpenTarget, Target};
use crate::writer::WriteOptions;

/// The default bytes of all inputs in one chunk. The outputs' sizes may not be known yet.
const CHUNK: usize = 16 << 20;
/// The same along a later axis, where a thin slab lies in short runs.
const CHUNK_ACROSS: usize = 128 << 20;
/// Several such chunks, their outputs and the step's own arrays have to fit the budget.
const CHUNKS_IN_BUDGET: usize = 32;
/// Where there is room, a chunk is this many halos deep, so that little is computed twice.
const HALOS_IN_CHUNK: usize = 8;

/// The inputs and outputs of one call of ``pinflow.map``.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Map {
    recipient: Recipient,
    inputs: Vec<(Input, Conversion)>,
    /// The data file of an .mhd output must not replace one of these.
    input_files: Vec<PathBuf>,
    targets: Vec<Target>,
    axis: isize,
    halo: usize,
    options: CreateOptions,
}

#[pymethods]
impl Map {
    #[new]
    #[pyo3(signature = (sources, mapped_files, outputs, *, axis, halo, device, framework, options))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        sources: Vec<Bound<'_, Source>>,
        mapped_files: Vec<PathBuf>,
        outputs: Vec<Object<'_>>,
        axis: isize,
        halo: usize,
        device: Option<&Object<'_>>,
        framework: Option<&Object<'_>>,
        options: &WriteOptions,
    ) -> PyResult<Self> {
        let _call = ActiveCall::begin()?;
        let recipient = Recipient::of(py, device, framework)?;
        let targets = outputs.iter().map(Target::of).collect::<PyResult<Vec<_>>>()?;
        for target in &targets {
            if let Target::Memory(memory, _) = target {
                memory.wait_if_pinned(py, recipient.place, None)?;
            }
        }
        let input = |source: &Bound<'_, Source>| {
            let source = source.get();
            source.input.wait_until_filled(py, recipient.place, None)?;
            Ok((source.input.clone(), source.conversion(py, &recipient)?))
        };
        let inputs: Vec<_> = sources.iter().map(input).collect::<PyResult<_>>()?;
        let mut input_files = mapped_files;
        for (input, _) in &inputs {
            if let Input::File(dataset) = input {
                input_files.extend_from_slice(dataset.files());
            }
        }
        Ok(Self { recipient, inputs, input_files, targets, axis, halo, options: options.0.clone() })
    }

    /// The number of planes in a chunk, and the first chunk of each input. The step's results for
    /// that chunk decide the outputs' layouts.
    fn first_chunks<'py>(
        &self,
        py: Python<'py>,
        chunk: Option<usize>,
    ) -> PyResult<(usize, Vec<Object<'py>>)> {
        let _call = ActiveCall::begin()?;
        if self.inputs.is_empty() {
            return Err(PyValueError::new_err("a step that returns its outputs needs an input"));
        }
        let chunking = self.chunking(chunk)?;
        let window = chunking.window(0);
        let first = |(index, planes): (usize, &Planes)| {
            let layout = planes.resized(window.len()).or_raise()?;
            let mut array = self.recipient.new_array(py, &layout)?;
            self.upload_slab(py, index, planes.slab(window.clone()), &mut array)?;
            self.recipient.deliver(py, array)
        };
        let chunks = self.input_planes()?.iter().enumerate().map(first).collect::<PyResult<_>>()?;
        Ok((chunking.chunk.min(chunking.planes), chunks))
    }

    /// Runs the job, and calls ``finish`` before any file takes its name.
    ///
    /// ``step`` returns a chunk of each output. If ``results`` holds its results for the first chunk,
    /// it gets only the inputs. Otherwise it also gets zeroed outputs.
    fn run(
        &self,
        step: &Object<'_>,
        finish: &Object<'_>,
        chunk: Option<usize>,
        results: Option<Vec<Object<'_>>>,
    ) -> PyResult<Report> {
        let _call = ActiveCall::begin()?;
        let py = step.py();
        let place = self.recipient.place;
        let is_writing = results.is_none();
        let layout_of = |result| Ok(Origin::of(&result, None)?.layout());
        let returned =
            results.into_iter().flatten().map(layout_of).collect::<PyResult<Vec<_>>>()?;
        let open = |(index, target)| self.open(py, target, returned.get(index));
        let targets = self.targets.iter().enumerate().map(open).collect::<PyResult<Vec<_>>>()?;
        let files = targets.iter().filter_map(|target| match target {
            OpenTarget::File(output) => Some(output),
            _ => None,
        });
        Output::check_distinct(files).or_raise()?;

        let on_device = |(index, target): (usize, &OpenTarget<'_>)| {
            let stored = target.layout();
            let dtype = returned.get(index).map_or(stored.dtype(), Layout::dtype);
            Planes::new(stored.with_dtype(dtype)?, self.axis)
        };
        let outputs = targets.iter().enumerate().map(on_device);
        let outputs = outputs.collect::<Result<Vec<_>, _>>().or_raise()?;
        let dtypes = Vec::from_iter(outputs.iter().map(|planes| planes.layout.dtype()));

        let is_plain = self.axis == 0 && self.halo == 0;
        let windows = (!is_plain).then(|| self.windows(py, chunk, outputs)).transpose()?;
        let destinations = targets.iter().map(|target| match &windows {
            Some(windows) => target.in_slabs(self.axis, windows.chunking),
            None => target.whole(),
        });
        let outputs = destinations.collect::<PyResult<Vec<_>>>()?.into_iter().zip(dtypes).collect();
        let mut stepper = Stepper::new(step.as_unbound(), self.recipient, is_writing);
        let report = py.detach(|| self.stream(outputs, chunk, windows, &mut stepper)).or_raise()?;
        finish.call0()?;
        for target in targets {
            if let OpenTarget::File(output) = target {
                py.detach(|| output.commit()).or_raise()?;
            }
        }
        report::keep(py, place, report.clone()).map(|()| Report::new(place, report))
    }
}

impl Map {
    /// The inputs as they are on the device.
    fn input_planes(&self) -> PyResult<Vec<Planes>> {
        let planes = |(input, conversion): &(Input, Conversion)| {
            Planes::new(conversion.layout(&input.layout())?, self.axis).or_raise()
        };
        self.inputs.iter().map(planes).collect()
    }

    fn pattern(&self, input: &Input) -> AccessPattern {
        match Planes::new(input.layout(), self.axis) {
            Ok(Planes { axis: 0, .. }) => AccessPattern::InOrder,
            _ => AccessPattern::Across,
        }
    }

    /// Chunks of the given number of planes, or of one that suits the inputs.
    fn chunking(&self, chunk: Option<usize>) -> PyResult<Chunking> {
        let mut all = self.input_planes()?;
        for layout in self.targets.iter().filter_map(Target::layout) {
            all.push(Planes::new(layout.clone(), self.axis).or_raise()?);
        }
        let none = || PyValueError::new_err("map needs an input or an output");
        let first = all.first().ok_or_else(none)?;
        if let Some(other) = all.iter().find(|other| other.count() != first.count()) {
            return Err(PyValueError::new_err(format!(
                "all inputs and outputs need as many records along axis {}, but one is {} and \
                 another is {}",
                self.axis, first.layout, other.layout
            )));
        }
        let sized = if self.inputs.is_empty() { &all[..] } else { &all[..self.inputs.len()] };
        let bytes = |planes: &Planes| planes.plane_len() * planes.layout.dtype().size();
        let plane = sized.iter().map(bytes).sum::<usize>().max(1);
        let room = self.recipient.place.device.usage().limit / CHUNKS_IN_BUDGET;
        let usual = if first.rows() > 1 { CHUNK_ACROSS } else { CHUNK };
        let deep = self.halo.saturating_mul(HALOS_IN_CHUNK);
        let chunk = chunk.unwrap_or((usual / plane).max(deep).min(room / plane));
        let planes = first.count();
        Ok(Chunking { planes, chunk: chunk.min(planes).max(1), halo: self.halo })
    }

    /// Uploads the head of each input.
    fn windows(
        &self,
        py: Python<'_>,
        chunk: Option<usize>,
        outputs: Vec<Planes>,
    ) -> PyResult<Windows> {
        let chunking = self.chunking(chunk)?;
        let inputs = self.input_planes()?;
        let head = |(index, planes): (usize, &Planes)| {
            let layout = planes.resized(chunking.head().len()).or_raise()?;
            let mut array = array::allocate(py, self.recipient.place, &layout)?;
            self.upload_slab(py, index, planes.slab(chunking.head()), &mut array).map(|()| array)
        };
        let carried = inputs.iter().enumerate().map(head).collect::<PyResult<_>>()?;
        Ok(Windows { chunking, inputs, outputs, carried })
    }

    fn upload_slab(
        &self,
        py: Python<'_>,
        index: usize,
        ranges: Vec<Range<usize>>,
        to: &mut pinflow::Array,
    ) -> PyResult<()> {
        let (input, conversion) = &self.inputs[index];
        let source = input.clone().into_source(*conversion, self.pattern(input));
        py.detach(|| to.upload(SignalCheck::new().over(Crop { source, ranges })))
            .or_raise()
            .map(drop)
    }

    /// `returned` is the layout of the first chunk that the step returned for it.
    fn open<'a>(
        &self,
        py: Python<'_>,
        target: &'a Target,
        returned: Option<&Layout>,
    ) -> PyResult<OpenTarget<'a>> {
        let path = match target {
            Target::Memory(memory, object) => {
                let object = object.bind(py);
                let dtype = memory.layout.dtype();
                let given = returned.map_or(dtype, Layout::dtype);
                if Conversion::for_given(object, given, dtype)?.has_rule() {
                    return Err(PyTypeError::new_err(format!(
                        "the step returned {given} for a tensor of {dtype}. Convert it in the step"
                    )));
                }
                return note_write(object).map(|()| OpenTarget::Memory(memory));
            }
            Target::Sliced(sliced) => {
                return Ok(OpenTarget::Sliced(sliced));
            }
            Target::Path(path) => path,
        };
        let (first, conversion) = self.inputs.first().ok_or_else(|| {
            PyValueError::new_err(
                "a path as output takes the shape of the first input, and there is none",
            )
        })?;
        let mut layout = conversion.layout(&first.layout())?;
        if let Some(chunk) = returned {
            let count = Planes::new(layout, self.axis).or_raise()?.count();
            layout = Planes::new(chunk.clone(), self.axis)
                .and_then(|it| it.resized(count))
                .or_raise()?;
        }
        let mut options = self.options.clone();
        if let Input::File(dataset) = first {
            options = options.like(dataset);
        }
        options = options.inputs(&self.input_files);
        py.detach(|| options.create(path, &layout)).or_raise().map(OpenTarget::File)
    }

    fn stream(
        &self,
        outputs: Vec<(Destination<'_>, pinflow::DType)>,
        chunk: Option<usize>,
        mut windows: Option<Windows>,
        stepper: &mut Stepper<'_>,
    ) -> pinflow::Result<pinflow::Report> {
        let signal_check = SignalCheck::new();
        let chunking = windows.as_ref().map(|windows| windows.chunking);
        let mut pipeline = self.recipient.place.device.pipeline();
        for (input, conversion) in &self.inputs {
            let mut source = input.clone().into_source(*conversion, self.pattern(input));
            if let Some(chunking) = chunking {
                source = Box::new(SlabSource::new(source, self.axis, chunking)?);
            }
            pipeline = pipeline.input_as(signal_check.over(source), conversion.dtype);
        }
        for (to, dtype) in outputs {
            pipeline = pipeline.output_as(to, dtype);
        }
        if let Some(records) = chunking.map(|chunking| chunking.chunk).or(chunk) {
            pipeline = pipeline.chunk(records);
        }
        pipeline.run(|chunk| {
            let stepped = Python::attach(|py| match &mut windows {
                Some(windows) => stepper.step_window(py, chunk, windows),
                None => stepper.step(py, chunk),
            });
            stepped.map_err(carry)
        })
    }
}

/// Whether two values are arrays whose ranges of addresses overlap, gaps included.
#[pyfunction]
pub fn overlap(first: &Object<'_>, second: &Object<'_>) -> bool {
    // A result that cannot be imported, such as a sparse tensor, is not a view of an output.
    let arrays = [first, second].map(|value| import(value, None).ok().flatten());
    matches!(arrays, [Some(first), Some(second)] if first.overlaps(&second))
}

/// The address, element size, shape and strides in bytes of an output in memory.
#[pyfunction]
pub fn elements_of(value: &Object<'_>) -> PyResult<(usize, usize, Vec<usize>, Vec<isize>)> {
    let array = import(value, None)?.ok_or_else(|| not_an_array("an output", value))?;
    let layout = &array.layout;
    Ok((array.address, layout.dtype().size(), layout.shape().to_vec(), array.strides.to_vec()))
}

/// Whether every byte of a dense array is zero. It stops at the first part that is not.
#[pyfunction]
pub fn is_zero(array: &Object<'_>) -> PyResult<bool> {
    const FIRST: usize = 4 << 10;
    const LARGEST: usize = 16 << 20;
    let py = array.py();
    let foreign = import(array, None)?.ok_or_else(|| not_an_array("an output", array))?;
    let bytes = foreign.borrow_span(py)?;
    let mut done = 0;
    while done < bytes.len() {
        let mut part = vec![0u8; (done * 16).clamp(FIRST, LARGEST).min(bytes.len() - done)];
        py.detach(|| bytes.download_at(done, &mut part)).or_raise()?;
        if part.iter().fold(0, |any, byte| any | byte) != 0 {
            return Ok(false);
        }
        done += part.len();
    }
    Ok(true)
}
