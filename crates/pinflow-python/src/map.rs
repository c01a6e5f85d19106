//! The engine's pipeline with a Python step. `pinflow.map` adds the forms of step and their checks.
//!
//! The step gets arrays of its own, which it may keep, and its results are copied to the pipeline's.

use std::path::PathBuf;

use pinflow::{Destination, Gather, Layout, Step};
use pinflow_formats::{CreateOptions, Output};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{self, Array};
use crate::error::{OrRaise, carry};
use crate::foreign::{Borrowed, Foreign};
use crate::import::{host_output, import, not_an_array, note_write};
use crate::input::{self, Input, Origin, Written};
use crate::recipient::{Conversion, Recipient};
use crate::report::{self, Report};
use crate::shutdown::{self, Call};
use crate::signals::{self, Watch};
use crate::sliced::Sliced;
use crate::source::Source;

type Object<'py> = Bound<'py, PyAny>;

/// The inputs' part of a chunk, where the outputs' sizes are not yet known.
const FIRST_CHUNK: usize = 16 << 20;
/// Several such chunks, their outputs and the step's own arrays have to fit the budget.
const CHUNKS_IN_BUDGET: usize = 32;

/// Where results go.
enum Target {
    Memory(Foreign, Py<PyAny>),
    Sliced(Sliced),
    Path(PathBuf),
}

/// A target while a job runs.
#[expect(clippy::large_enum_variant, reason = "a job has only a few")]
enum OpenTarget<'a> {
    Memory(&'a Foreign),
    Sliced(Box<dyn pinflow::Sink>),
    File(Output),
}

impl Target {
    fn of(value: &Object<'_>) -> PyResult<Self> {
        if let Some(path) = input::path(value)? {
            Ok(Self::Path(path))
        } else if let Some(memory) = host_output(value)? {
            memory.check_writable().map(|()| Self::Memory(memory, value.clone().unbind()))
        } else {
            Sliced::of(value)?.map(Self::Sliced).ok_or_else(|| not_an_array("an output", value))
        }
    }
}

impl OpenTarget<'_> {
    fn destination(&self) -> PyResult<Destination<'_>> {
        match self {
            Self::Memory(memory) => memory.view_mut(None).map(Into::into),
            Self::Sliced(sink) => Ok(sink.into()),
            Self::File(output) => Ok(output.into()),
        }
    }
}

/// The inputs and outputs of one call of ``pinflow.map``.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Map {
    recipient: Recipient,
    inputs: Vec<(Input, Conversion)>,
    /// No output's second file may replace one of these.
    input_files: Vec<PathBuf>,
    targets: Vec<Target>,
    sync: bool,
}

#[pymethods]
impl Map {
    #[new]
    fn new(
        py: Python<'_>,
        sources: Vec<Bound<'_, Source>>,
        mapped_files: Vec<PathBuf>,
        outputs: Vec<Object<'_>>,
        device: Option<&Object<'_>>,
        framework: Option<&Object<'_>>,
        sync: bool,
    ) -> PyResult<Self> {
        let _call = Call::begin()?;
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
        Ok(Self { recipient, inputs, input_files, targets, sync })
    }

    /// The first chunk of each input, for a step whose results decide the outputs' layouts.
    fn first_chunks<'py>(
        &self,
        py: Python<'py>,
        chunk: Option<usize>,
    ) -> PyResult<Vec<Object<'py>>> {
        let _call = Call::begin()?;
        let layouts =
            self.inputs.iter().map(|(input, conversion)| conversion.layout(&input.layout()));
        let layouts = layouts.collect::<PyResult<Vec<_>>>()?;
        let none = || PyValueError::new_err("a step that returns its outputs needs an input");
        let records = layouts.iter().map(Layout::records).min().ok_or_else(none)?;
        let record: usize = layouts.iter().map(|layout| layout.record().bytes()).sum();
        let room = FIRST_CHUNK.min(self.recipient.place.device.usage().limit / CHUNKS_IN_BUDGET);
        let count = chunk.unwrap_or(room / record.max(1)).max(1).min(records);
        let first = |((input, conversion), layout): (&(Input, Conversion), &Layout)| {
            let layout = layout.record().stacked(count).or_raise()?;
            let mut array = self.recipient.new_array(py, &layout)?;
            let source = input.clone().into_source(*conversion, true);
            let head = Gather::new(source, Vec::from_iter(0..count)).or_raise()?;
            py.detach(|| array.upload(Watch::new().over(&head))).or_raise()?;
            self.recipient.deliver(py, array)
        };
        self.inputs.iter().zip(&layouts).map(first).collect()
    }

    /// Runs the job, and calls ``finish`` before any file takes its name.
    ///
    /// ``step`` gives a chunk of each output. With ``results``, which are its first, it gets only the
    /// inputs. Without, it also gets zeros for the outputs.
    fn run(
        &self,
        step: &Object<'_>,
        finish: &Object<'_>,
        chunk: Option<usize>,
        results: Option<Vec<Object<'_>>>,
    ) -> PyResult<Report> {
        let _call = Call::begin()?;
        let py = step.py();
        let place = self.recipient.place;
        let is_writing = results.is_none();
        let layout_of = |result| Ok(Origin::of(&result, None)?.layout());
        let returned =
            results.into_iter().flatten().map(layout_of).collect::<PyResult<Vec<_>>>()?;
        let open = |(index, target)| self.open(py, target, returned.get(index));
        let targets = self.targets.iter().enumerate().map(open).collect::<PyResult<Vec<_>>>()?;

        let mut stepper =
            Stepper { step: step.as_unbound(), map: self, is_writing, copying: Vec::new() };
        let destinations = targets.iter().map(OpenTarget::destination).collect::<PyResult<_>>()?;
        let report = py.detach(|| self.stream(destinations, &returned, chunk, &mut stepper));
        let report = report.or_raise()?;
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
    /// `returned` is the layout of the first chunk that the step returned for it.
    fn open<'a>(
        &self,
        py: Python<'_>,
        target: &'a Target,
        returned: Option<&Layout>,
    ) -> PyResult<OpenTarget<'a>> {
        let path = match target {
            Target::Memory(memory, object) => {
                return note_write(object.bind(py)).map(|()| OpenTarget::Memory(memory));
            }
            Target::Sliced(sliced) => {
                return Ok(OpenTarget::Sliced(Box::new(sliced.clone().into_sink())));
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
            layout = chunk.record().stacked(layout.records()).or_raise()?;
        }
        let mut options = CreateOptions::new().sync(self.sync);
        if let Input::File(dataset) = first {
            options = options.like(dataset);
        }
        options = options.inputs(&self.input_files);
        py.detach(|| options.create(path, &layout)).or_raise().map(OpenTarget::File)
    }

    fn stream(
        &self,
        destinations: Vec<Destination<'_>>,
        returned: &[Layout],
        chunk: Option<usize>,
        stepper: &mut Stepper<'_>,
    ) -> pinflow::Result<pinflow::Report> {
        let watch = Watch::new();
        let mut pipeline = self.recipient.place.device.pipeline();
        for (input, conversion) in &self.inputs {
            let source = watch.over(input.clone().into_source(*conversion, true));
            pipeline = pipeline.input_as(source, conversion.dtype);
        }
        for (index, to) in destinations.into_iter().enumerate() {
            let dtype = returned.get(index).map_or(to.layout().dtype(), Layout::dtype);
            pipeline = pipeline.output_as(to, dtype);
        }
        pipeline = chunk.into_iter().fold(pipeline, |pipeline, records| pipeline.chunk(records));
        pipeline.run(|chunk| Python::attach(|py| stepper.step(py, chunk).map_err(carry)))
    }
}

/// Takes the chunks through the user's step.
struct Stepper<'a> {
    step: &'a Py<PyAny>,
    map: &'a Map,
    is_writing: bool,
    /// The last chunk's results, which a queued copy may still read.
    copying: Vec<Borrowed>,
}

impl Stepper<'_> {
    fn step(&mut self, py: Python<'_>, chunk: Step<'_>) -> PyResult<()> {
        let earlier = std::mem::take(&mut self.copying);
        signals::check(py)?;
        let recipient = &self.map.recipient;
        let inputs = chunk.inputs.iter_mut().map(|slot| self.input(py, slot));
        let mut arguments = inputs.collect::<PyResult<Vec<_>>>()?;
        for slot in chunk.outputs.iter().filter(|_| self.is_writing) {
            arguments.push(self.zeros(py, slot.layout(), chunk.queue)?);
        }
        let results = shutdown::call_user(self.step.bind(py), PyTuple::new(py, &arguments)?)?;

        for (index, (result, slot)) in results.try_iter()?.zip(chunk.outputs).enumerate() {
            let origin = Origin::of(&result?, None)?;
            check_result(index, &origin.layout(), slot.layout())?;
            origin.wait_until_filled(py, recipient.place, None)?;
            let conversion = Conversion::to(slot.layout().dtype());
            if let Written::OnDevice(from) =
                origin.write_to(py, recipient.place, slot, conversion)?
            {
                self.copying.push(from);
            }
        }
        // The job ends, and its time is counted, behind the step's own work.
        for ours in arguments.iter().filter_map(|argument| argument.cast::<Array>().ok()) {
            ours.get().lender.precede(py, chunk.queue)?;
        }
        if let Some(stream) = recipient.current_stream(py)? {
            stream.queue.record().and_then(|done| chunk.queue.wait_for(&done)).or_raise()?;
        }
        earlier.iter().try_for_each(|result| result.finish(py))
    }

    fn input<'py>(&self, py: Python<'py>, slot: &mut pinflow::Array) -> PyResult<Object<'py>> {
        let recipient = &self.map.recipient;
        if recipient.can_copy() {
            return recipient.copy(py, slot);
        }
        let spare = array::allocate(py, recipient.place, slot.layout())?;
        recipient.pass(py, std::mem::replace(slot, spare))
    }

    fn zeros<'py>(
        &self,
        py: Python<'py>,
        layout: &Layout,
        queue: &pinflow::Queue,
    ) -> PyResult<Object<'py>> {
        let Recipient { place, framework } = self.map.recipient;
        if let Some(framework) = framework {
            let arguments = (PyTuple::new(py, layout.shape())?, layout.dtype().name(), place.gpu());
            return framework.call(intern!(py, "zeros"), arguments);
        }
        let mut array = array::allocate(py, place, layout)?;
        queue.submit(array.overwrite(), |stream, all| stream.zero(all)).or_raise()?;
        self.map.recipient.pass(py, array)
    }
}

fn check_result(index: usize, result: &Layout, chunk: &Layout) -> PyResult<()> {
    if result == chunk {
        return Ok(());
    }
    Err(PyValueError::new_err(format!(
        "the step gave {result} for output {index}, but this chunk of it is {chunk}. A result has \
         one record for each of the input's, and the same type in every chunk"
    )))
}

/// Whether two values are arrays that share memory.
#[pyfunction]
pub fn overlap(first: &Object<'_>, second: &Object<'_>) -> bool {
    // A result that cannot be imported, such as a sparse tensor, is no view of an output.
    let arrays = [first, second].map(|value| import(value, None).ok().flatten());
    matches!(arrays, [Some(first), Some(second)] if first.overlaps(&second))
}

/// Whether every byte of a dense array is zero. It downloads no more than it takes to tell.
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
