//! The C interface, from which `include/pinflow.h` is generated.
//!
//! It adds what C cannot check at compile time: null pointers, the version of a struct, and the
//! borrow rules, which `guarded` enforces at run time. No panic leaves it.
//!
//! Every function has one safety condition, stated at the top of the header: each pointer is null
//! or points to what its type and its documentation say.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod guarded;
mod status;

mod callbacks;
mod ends;
mod files;
mod overlap;
mod view;

mod device;
mod queue;

mod array;
mod pack;
mod pinned;
mod shared;
mod submission;

mod feed;
mod pipeline;
mod report;
mod trace;
