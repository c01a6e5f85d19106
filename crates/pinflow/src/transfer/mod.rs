//! The engine that moves bytes between host memory and device blocks.
//!
//! A [`Transfer`] is cut into chunks, and each chunk takes one of three routes:
//!
//! | Route    | Upload                    | Download                  |
//! |----------|---------------------------|---------------------------|
//! | staged   | fill a slot, copy         | copy, drain the slot      |
//! | direct   | copy from pinned memory   | copy into pinned memory   |
//! | in place | map, fill, unmap          | map, drain, unmap         |
//!
//! A transfer takes a slot, and enters its direction's queue, only once everything that it depends
//! on is complete, so nothing in those queues ever waits and one stalled caller holds up no other.
//!
//! `start` plans a transfer. `schedule` decides what happens next, and calls no driver. `engine`
//! carries that out, on whichever thread comes by: a caller that waits, a worker that ended a chunk,
//! or the device's progress thread.
#![allow(unsafe_code)]

mod backlog;
mod bounce;
mod channel;
mod chunk;
mod crew;
mod engine;
mod entry;
mod host_end;
mod job;
mod kernel_clock;
#[cfg(all(test, pinflow_loom))]
mod models;
mod plan;
mod progress;
mod queues;
mod report;
mod ring;
mod schedule;
mod staging;
mod start;
mod steering;
mod ticket;
mod tuner;

pub(crate) use channel::{Channel, Pace, Port};
pub(crate) use engine::{Engine, Options};
pub(crate) use host_end::{HostEnd, in_callback};
pub(crate) use job::{Job, Stage};
pub(crate) use kernel_clock::KernelClock;
pub(crate) use plan::SHORTEST_DIRECT_RUN;
pub(crate) use report::FORCED;
pub use report::{Bottleneck, Report, Route, Traffic};
pub(crate) use ticket::{Request, Transfer};

use crate::trace::Activity;

/// Which way bytes move. It indexes what there is one of for each way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}

impl Direction {
    fn activity(self) -> Activity {
        match self {
            Self::Up => Activity::Upload,
            Self::Down => Activity::Download,
        }
    }
}
