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
//! `request` says what is to be moved, `policy` how, and `schedule` when. `engine` carries that out.
//! `wire` makes a transfer in a smaller form out of plain ones and a kernel.
#![allow(unsafe_code)]

mod channel;
mod driver_copy;
mod engine;
mod policy;
mod progress;
mod queues;
mod request;
mod schedule;
mod staging;
mod state;
mod stragglers;
#[cfg(test)]
mod tests;
mod wait;
mod wire;

pub(crate) use channel::Channel;
pub(crate) use engine::Engine;
pub use policy::wire::WireChoice;
pub(crate) use policy::{Options, Pace, SHORTEST_DIRECT_RUN};
pub(crate) use request::{HostEnd, Request, Transfer, in_callback};
pub(crate) use schedule::Client;

/// A place where a unit test can make the engine panic.
fn panic_point(_engine: &Engine) {
    #[cfg(test)]
    tests::maybe_panic(_engine);
}
