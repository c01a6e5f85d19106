//! `pinflow._native`: the part of the Python package that is written in Rust.
//!
//! Two rules keep it free of deadlocks. No thread waits with the GIL for a lock whose holder may ask
//! for the GIL, and whoever waits for a device or a worker has released the GIL.
//!
//! Each group of modules below uses only those above it. What is particular to a framework lives in
//! the package's `_frameworks`.
#![allow(unsafe_code)]

mod cut;
mod dtype;
mod shutdown;
mod sync;

mod error;
mod framework;
mod slabs;

mod conversion;
mod dlpack;
mod place;
mod signals;

mod lane;
mod report;
mod stream;

mod deferred;
mod foreign;
mod job;

mod loan;
mod ndarray;

mod array;

mod import;
mod memory;
mod recipient;

mod dataset;
mod packed;
mod sliced;

mod input;

mod download;
mod source;
mod stepper;
mod target;
mod upload;

mod background;
mod devices;
mod feed;
mod files;
mod map;
mod pack;
mod pages;
mod registered;
mod trace;
mod writer;

/// The native part of pinflow. Use it through the `pinflow` package.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        background::{start_download, start_upload},
        dataset::{Dataset, Datasets, open, open_if_supported},
        devices::{device_name, devices},
        download::download,
        feed::{Runner, check_indices, check_route, count_records, epoch_order},
        files::{load, may_convert},
        job::Job,
        map::{Map, is_zero, overlap},
        memory::{count_bytes, pinned_empty, set_device_budget, set_pinned_budget, trim},
        pack::pack,
        packed::Packed,
        pages::{checksums, discard},
        registered::registered,
        report::{Report, last_report},
        shutdown::{forget_calls, shut_down},
        source::Source,
        trace::Recording,
        upload::{upload, upload_filled},
        writer::{WriteOptions, Writer},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
