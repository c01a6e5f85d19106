//! `pinflow._native`: the part of the Python package that is written in Rust.
//!
//! Two rules keep it free of deadlocks. Whoever holds one of its locks never asks for the GIL, and
//! whoever waits for a device or a worker has released the GIL.
#![allow(unsafe_code)]

mod dtype;
mod error;
mod shutdown;
mod signals;

mod loan;
mod place;
mod stream;

mod array;
mod dlpack;
mod framework;

mod foreign;
mod import;
mod sliced;
mod source;

mod feed;
mod files;
mod map;
mod pinned;
mod report;
mod trace;
mod transfer;

/// The native part of pinflow. Use it through the `pinflow` package.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        feed::Runner,
        files::load,
        map::run_map,
        pinned::{pinned_empty, set_pinned_budget},
        place::{device_name, devices, trim},
        report::{Report, last_report},
        shutdown::shut_down,
        trace::Recording,
        transfer::{download, upload},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
