//! The engine's pipeline with a Python step.
//!
//! The step gets the pipeline's own chunks, and may keep them: a chunk that is still held when it
//! returns is replaced, never reused.

use std::path::PathBuf;
use std::sync::Arc;

use pinflow::{Destination, Layout, Step};
use pinflow_formats::{CreateOptions, Output};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::{OrRaise, carry};
use crate::foreign::Foreign;
use crate::framework::Framework;
use crate::import::import;
use crate::loan::Lender;
use crate::place::Place;
use crate::report::{self, Report};
use crate::signals::Watch;
use crate::sliced::Sliced;
use crate::source::Input;
use crate::{dtype, files, transfer};

type Object<'py> = Bound<'py, PyAny>;

/// Where results go.
enum Target {
    Memory(Foreign),
    Sliced(Box<dyn pinflow::Sink>),
    Path(PathBuf),
    File(Output),
}

impl Target {
    fn of(value: &Object<'_>) -> PyResult<Self> {
        if let Some(path) = files::path(value)? {
            return Ok(Self::Path(path));
        }
        match import(value, None)? {
            Some(Foreign { on: Some((place, _)), .. }) => Err(PyValueError::new_err(format!(
                "an output lies on the host, but this one is on {}",
                place.name()
            ))),
            Some(memory) => Ok(Self::Memory(memory)),
            None => match Sliced::of(value)? {
                Some(sliced) => Ok(Self::Sliced(Box::new(sliced.into_sink()))),
                None => Err(transfer::not_an_array("an output", value)),
            },
        }
    }

    fn destination(&self) -> PyResult<Destination<'_>> {
        match self {
            Self::Memory(memory) => memory.view_mut(None).map(Into::into),
            Self::Sliced(sink) => Ok(sink.into()),
            Self::File(output) => Ok(output.into()),
            Self::Path(_) => Err(PyValueError::new_err(
                "a path as output takes the shape of the first input, and there is none",
            )),
        }
    }
}

/// A record is read before its result is written, so an output may be its input, but no shifted
/// or transposed view of it.
fn check_in_step(input: &Foreign, output: &Foreign) -> PyResult<()> {
    let (Some(&pitch), true) = (input.strides.first(), input.overlaps(output)) else {
        return Ok(());
    };
    let same = (input.address, &input.strides) == (output.address, &output.strides);
    let (ours, theirs) = (input.span(), output.span());
    let together = ours.end.max(theirs.end) - ours.start.min(theirs.start);
    let in_rows = together <= input.layout.records().saturating_mul(pitch.unsigned_abs());
    if same || (output.strides.first() == Some(&pitch) && in_rows) {
        return Ok(());
    }
    Err(PyValueError::new_err("an output overlaps other records of an input. Copy one of them"))
}

/// `pinflow.map`, with its arguments in lists.
#[pyfunction]
pub fn run_map<'py>(
    step: &Object<'py>,
    inputs: Vec<(Object<'py>, Option<Object<'py>>)>,
    outputs: Vec<Object<'py>>,
    chunk: Option<usize>,
    device: Option<&Object<'py>>,
    framework: Option<&Object<'py>>,
) -> PyResult<Report> {
    let py = step.py();
    let place = Place::of(py, device)?;
    let framework = Framework::of(framework, place)?;
    let mut targets = outputs.iter().map(Target::of).collect::<PyResult<Vec<_>>>()?;

    let mut sources = Vec::new();
    for (value, dtype) in &inputs {
        let input = Input::of(value)?;
        let mut options = CreateOptions::new();
        match &input {
            Input::File(dataset) => options = options.like(dataset),
            Input::Memory(memory) => targets.iter().try_for_each(|target| match target {
                Target::Memory(output) => check_in_step(&memory.array, output),
                _ => Ok(()),
            })?,
            Input::Sliced(_) => {}
        }
        let source = input.into_source(true);
        let layout = source.layout();
        let dtype = dtype::parse_optional(dtype.as_ref())?.unwrap_or(layout.dtype());
        dtype::check_conversion(layout.dtype(), dtype)?;
        for target in &mut targets {
            if let Target::Path(path) = target {
                let create = || options.create(&path, &layout.with_dtype(dtype)?);
                *target = Target::File(py.detach(create).or_raise()?);
            }
        }
        sources.push((source, dtype));
    }

    let destinations = targets.iter().map(Target::destination).collect::<PyResult<Vec<_>>>()?;
    let (step, watch) = (step.as_unbound(), Watch::new());
    let report = py.detach(|| {
        let mut pipeline = place.device.pipeline();
        for (source, dtype) in &sources {
            pipeline = pipeline.input_as(watch.over(source), *dtype);
        }
        pipeline = destinations.into_iter().fold(pipeline, |pipeline, to| pipeline.output(to));
        pipeline = chunk.into_iter().fold(pipeline, |pipeline, records| pipeline.chunk(records));
        pipeline.run(|chunk| {
            place.limbo.tidy(&place.device)?;
            Python::attach(|py| call(step.bind(py), chunk, place, &framework).map_err(carry))
        })
    });
    let report = report.or_raise()?;
    for target in targets {
        if let Target::File(output) = target {
            py.detach(|| output.commit()).or_raise()?;
        }
    }
    report::keep(py, place, report.clone()).map(|()| Report::new(place, report))
}

fn call(
    step: &Object<'_>,
    chunk: Step<'_>,
    place: &'static Place,
    framework: &Framework,
) -> PyResult<()> {
    let py = step.py();
    py.check_signals()?;
    let input_count = chunk.inputs.len();
    let mut slots: Vec<_> = chunk.inputs.iter_mut().chain(chunk.outputs).collect();
    let lend = |slot: &mut &mut pinflow::Array| {
        let nothing = place.device.array(Layout::new(slot.layout().dtype(), &[0])?)?;
        Ok(Lender::new(place, std::mem::replace(slot, nothing)))
    };
    let lenders: Vec<Arc<Lender>> =
        slots.iter_mut().map(lend).collect::<pinflow::Result<_>>().or_raise()?;

    let arguments = lenders.iter().map(|lender| framework.wrap(py, lender.clone(), None));
    step.call1(PyTuple::new(py, arguments.collect::<PyResult<Vec<_>>>()?)?)?;

    for (index, (slot, lender)) in slots.into_iter().zip(lenders).enumerate() {
        *slot = lender.take_back(py, chunk.queue, index >= input_count)?;
    }
    Ok(())
}
