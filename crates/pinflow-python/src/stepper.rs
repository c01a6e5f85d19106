//! Calls the user's step for each chunk of a `map`.
//!
//! The step gets arrays of its own, which it may keep, and its results are copied to the pipeline's.
//!
//! With a halo, the inputs run that many planes ahead of the outputs, and the planes that the next
//! window shares with this one stay on the device. So each plane crosses the link once, and has been
//! read before its result is written.

use std::ops::Range;

use pinflow::{Layout, Queue, Step};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::Object;
use crate::array::{self, Array};
use crate::chunking::{Chunking, Planes};
use crate::conversion::Conversion;
use crate::error::OrRaise;
use crate::foreign::Borrowed;
use crate::input::{Origin, Written};
use crate::recipient::Recipient;
use crate::{shutdown, signals};

/// The state of a job with a halo or a later axis, whose step gets other arrays than the pipeline's.
pub struct Windows {
    pub chunking: Chunking,
    /// Each array as it is on the device.
    pub inputs: Vec<Planes>,
    pub outputs: Vec<Planes>,
    /// For each input, the planes of the next window that are on the device already.
    pub carried: Vec<pinflow::Array>,
}

pub struct Stepper<'a> {
    step: &'a Py<PyAny>,
    recipient: Recipient,
    is_writing: bool,
    /// The last chunk's results, which a queued copy may still read.
    copying: Vec<Borrowed>,
}

impl<'a> Stepper<'a> {
    /// A step that `is_writing` also gets zeros for the outputs.
    pub fn new(step: &'a Py<PyAny>, recipient: Recipient, is_writing: bool) -> Self {
        Self { step, recipient, is_writing, copying: Vec::new() }
    }

    /// Steps a chunk of records.
    pub fn step(&mut self, py: Python<'_>, chunk: Step<'_>) -> PyResult<()> {
        let inputs = chunk.inputs.iter_mut().map(|slot| self.input(py, slot));
        let inputs = inputs.collect::<PyResult<_>>()?;
        self.call(py, chunk.queue, inputs, chunk.outputs)
    }

    /// Steps a chunk of slabs, with its halo.
    pub fn step_window(
        &mut self,
        py: Python<'_>,
        chunk: Step<'_>,
        windows: &mut Windows,
    ) -> PyResult<()> {
        let Windows { chunking, inputs, outputs, carried } = windows;
        let place = self.recipient.place;
        let queue = chunk.queue;
        let window = chunking.window(chunk.index);
        let fresh = chunking.fresh(chunk.index);
        let core = chunking.core(chunk.index);
        let new = |planes: &Planes, range: &Range<usize>| {
            array::allocate(py, place, &planes.resized(range.len()).or_raise()?)
        };

        let mut arguments = Vec::new();
        for ((planes, carried), slot) in inputs.iter().zip(carried).zip(&*chunk.inputs) {
            let earlier = window.start..fresh.start;
            let mut whole = new(planes, &window)?;
            copy_shared(queue, planes, (carried, &earlier), (&mut whole, &window))?;
            copy_shared(queue, planes, (slot, &fresh), (&mut whole, &window))?;
            let next = core.end.saturating_sub(chunking.halo)..window.end;
            *carried = new(planes, &next)?;
            copy_shared(queue, planes, (&whole, &window), (carried, &next))?;
            arguments.push(self.recipient.pass(py, whole)?);
        }
        let results = outputs.iter().map(|planes| new(planes, &window));
        let mut results = results.collect::<PyResult<Vec<_>>>()?;
        self.call(py, queue, arguments, &mut results)?;
        for ((planes, result), slot) in outputs.iter().zip(&results).zip(chunk.outputs) {
            copy_shared(queue, planes, (result, &window), (slot, &core))?;
        }
        Ok(())
    }

    /// Calls the step, and overwrites `outputs` with its results.
    fn call<'py>(
        &mut self,
        py: Python<'py>,
        queue: &Queue,
        mut arguments: Vec<Object<'py>>,
        outputs: &mut [pinflow::Array],
    ) -> PyResult<()> {
        let earlier = std::mem::take(&mut self.copying);
        let place = self.recipient.place;
        signals::check(py)?;
        for output in outputs.iter().filter(|_| self.is_writing) {
            arguments.push(self.zeros(py, output.layout(), queue)?);
        }
        let results = shutdown::call_user(self.step.bind(py), PyTuple::new(py, &arguments)?)?;

        for (index, (result, output)) in results.try_iter()?.zip(outputs).enumerate() {
            let origin = Origin::of(&result?, None)?;
            check_result(index, &origin.layout(), output.layout())?;
            origin.wait_until_filled(py, place, None)?;
            let conversion = Conversion::to(output.layout().dtype());
            if let Written::OnDevice(from) = origin.write_to(py, place, output, conversion)? {
                self.copying.push(from);
            }
        }
        // The pipeline's queue waits for the step's work, so that the job's end and its time
        // include it.
        for ours in arguments.iter().filter_map(|argument| argument.cast::<Array>().ok()) {
            ours.get().exportable.precede(py, queue)?;
        }
        if let Some(stream) = self.recipient.current_stream(py)? {
            stream.queue.record().and_then(|done| queue.wait_for(&done)).or_raise()?;
        }
        earlier.iter().try_for_each(|result| result.finish(py))
    }

    fn input<'py>(&self, py: Python<'py>, slot: &mut pinflow::Array) -> PyResult<Object<'py>> {
        let recipient = &self.recipient;
        if recipient.can_copy() {
            return recipient.copy(py, slot);
        }
        let spare = array::allocate(py, recipient.place, slot.layout())?;
        recipient.pass(py, std::mem::replace(slot, spare))
    }

    fn zeros<'py>(&self, py: Python<'py>, layout: &Layout, queue: &Queue) -> PyResult<Object<'py>> {
        let Recipient { place, framework } = self.recipient;
        if let Some(framework) = framework {
            let arguments = (PyTuple::new(py, layout.shape())?, layout.dtype().name(), place.gpu());
            return framework.call(intern!(py, "zeros"), arguments);
        }
        let mut array = array::allocate(py, place, layout)?;
        queue.submit(array.overwrite(), |stream, all| stream.zero(all)).or_raise()?;
        self.recipient.pass(py, array)
    }
}

/// Copies the planes that two arrays share. Each begins with a slab of the given planes.
fn copy_shared(
    queue: &Queue,
    planes: &Planes,
    (from, had): (&pinflow::Array, &Range<usize>),
    (to, wanted): (&mut pinflow::Array, &Range<usize>),
) -> PyResult<()> {
    let region = planes.shared(had, wanted);
    let copy =
        queue.submit((from.read(), to.write()), |stream, (from, to)| stream.copy(from, to, region));
    copy.or_raise()
}

fn check_result(index: usize, result: &Layout, chunk: &Layout) -> PyResult<()> {
    if result == chunk {
        return Ok(());
    }
    Err(PyValueError::new_err(format!(
        "the step gave {result} for output {index}, but this chunk of it is {chunk}. A result has \
         one record for each of the input's, those of a halo too, and the same type in every chunk"
    )))
}
