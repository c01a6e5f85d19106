//! Reports name the stage that was slowed, and traces show it where it happened.
#![allow(unsafe_code)]

mod bottlenecks;
mod support;
mod traces;
