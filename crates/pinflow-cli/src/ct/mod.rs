//! The commands for cone-beam CT.

pub mod backproject;
pub mod phantom;

mod inspect;
mod preview;
mod watch;
