//! Backprojection, its files and its phantom. `PINFLOW_DEVICE` picks the device under test.

mod accuracy;
mod coverage;
mod files;
mod phantom;
mod refusals;
mod support;
