//! Where the results of `map` go.

use std::ops::Range;
use std::path::PathBuf;

use pinflow::{Destination, Drain, Hints, Layout, Sink};
use pinflow_formats::Output;
use pyo3::prelude::*;

use crate::chunking::{Chunking, Planes};
use crate::error::OrRaise;
use crate::foreign::Foreign;
use crate::import::{host_output, not_an_array};
use crate::input;
use crate::slabs::SlabSink;
use crate::sliced::Sliced;

pub enum Target {
    Memory(Foreign, Py<PyAny>),
    Sliced(Sliced),
    Path(PathBuf),
}

/// A target while a job runs.
pub enum OpenTarget<'a> {
    Memory(&'a Foreign),
    Sliced(&'a Sliced),
    File(Output),
}

impl Target {
    pub fn of(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Some(path) = input::path(value)? {
            Ok(Self::Path(path))
        } else if let Some(memory) = host_output(value)? {
            memory.check_writable().map(|()| Self::Memory(memory, value.clone().unbind()))
        } else {
            Sliced::of(value)?.map(Self::Sliced).ok_or_else(|| not_an_array("an output", value))
        }
    }

    /// A file has none before the job runs.
    pub fn layout(&self) -> Option<&Layout> {
        match self {
            Self::Memory(memory, _) => Some(&memory.layout),
            Self::Sliced(sliced) => Some(sliced.layout()),
            Self::Path(_) => None,
        }
    }
}

impl OpenTarget<'_> {
    pub fn layout(&self) -> Layout {
        match self {
            Self::Memory(memory) => memory.layout.clone(),
            Self::Sliced(sliced) => sliced.layout().clone(),
            Self::File(output) => output.layout(),
        }
    }

    /// Its elements in C order.
    pub fn whole(&self) -> PyResult<Destination<'_>> {
        match self {
            Self::Memory(memory) => memory.view_mut(None).map(Into::into),
            Self::Sliced(sliced) => Ok(Sliced::clone(sliced).into_sink().into()),
            Self::File(output) => Ok(output.into()),
        }
    }

    /// Its elements chunk by chunk, with a record for each plane.
    pub fn in_slabs(&self, axis: isize, chunking: Chunking) -> PyResult<Destination<'_>> {
        let planes = Planes::new(self.layout(), axis).or_raise()?;
        if planes.axis == 0 {
            return self.whole();
        }
        let hints = match self {
            Self::Memory(memory) => {
                // The view checks that no two elements share memory.
                memory.view_mut(None)?;
                Hints::new().with_in_memory(true)
            }
            Self::Sliced(_) => Hints::new().with_serial(true),
            Self::File(output) => output.hints(),
        };
        let sink =
            SlabSink::new(planes, chunking, hints, |ranges, from| self.drain_box(ranges, from));
        sink.map(Into::into).or_raise()
    }

    fn drain_box(&self, ranges: &[Range<usize>], from: &mut Drain<'_>) -> pinflow::Result<()> {
        match self {
            // SAFETY: a job drains each element once, and no two of them share memory.
            Self::Memory(memory) => unsafe { drain_to_memory(memory, ranges, from) },
            Self::Sliced(sliced) => sliced.write_box(ranges, from),
            Self::File(output) => output
                .layout()
                .runs_of_box(ranges)?
                .try_for_each(|run| output.drain_range(run, from)),
        }
    }
}

/// # Safety
/// `memory` is writable host memory, the box lies within it, and nothing else uses that box.
unsafe fn drain_to_memory(
    memory: &Foreign,
    ranges: &[Range<usize>],
    from: &mut Drain<'_>,
) -> pinflow::Result<()> {
    let encoding = pinflow::Encoding::new(memory.layout.dtype(), memory.order);
    let mut axes = Vec::from_iter(ranges.iter().zip(memory.strides.iter().copied()));
    let corner: isize = axes.iter().map(|(range, stride)| range.start as isize * stride).sum();
    let mut run = memory.layout.dtype().size();
    while let Some((range, _)) = axes.pop_if(|(_, stride)| *stride == run as isize) {
        run *= range.len();
    }
    for mut index in 0..axes.iter().map(|(range, _)| range.len()).product() {
        let mut offset = corner;
        for (range, stride) in axes.iter().rev() {
            offset += (index % range.len()) as isize * stride;
            index /= range.len();
        }
        let start = memory.address.wrapping_add_signed(offset) as *mut u8;
        // SAFETY: these are consecutive elements of the box, which the caller guarantees.
        from.take_bytes(unsafe { std::slice::from_raw_parts_mut(start, run) }, encoding)?;
    }
    Ok(())
}
