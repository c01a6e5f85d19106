//! Files as sources and sinks.

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::sync::Arc;

use pinflow_formats::{CreateOptions, OpenOptions};

use crate::arguments::{Versioned, create, list, path, read_options, required};
use crate::ends::{Target, pinflow_sink, pinflow_source};
use crate::status::{Result, pinflow_status};
use crate::view::pinflow_layout;

/// What the files' own headers do not say.
#[repr(C)]
pub struct pinflow_open_options {
    /// Set it to `sizeof(pinflow_open_options)`.
    pub struct_size: usize,
    /// The tensor to read of a safetensors file or set that holds several.
    pub tensor: *const c_char,
    /// Unless NULL, each file is headerless, and holds such an array of little-endian elements.
    pub raw: *const pinflow_layout,
    /// The byte at which that array starts.
    pub raw_offset: usize,
}

// SAFETY: it holds only numbers and nullable pointers, of eight bytes each.
unsafe impl Versioned for pinflow_open_options {
    const NAME: &str = "pinflow_open_options";
    const FIRST_SIZE: usize = 32;
}

/// How a file is written.
#[repr(C)]
pub struct pinflow_create_options {
    /// Set it to `sizeof(pinflow_create_options)`.
    pub struct_size: usize,
    /// Whether the commit skips waiting for the disk. A power cut soon after can then lose both
    /// the file and the one that it replaced.
    pub no_sync: bool,
    /// Unless NULL, the files that the job reads, whose spacing and origin are kept.
    pub like: *const pinflow_source,
}

// SAFETY: zero suits each field, and the last has eight bytes.
unsafe impl Versioned for pinflow_create_options {
    const NAME: &str = "pinflow_create_options";
    const FIRST_SIZE: usize = 24;
}

/// Opens `count` files or folders as one array, in any format that `pinflow info` reads.
/// Single images are stacked, and stacks are joined. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_source_open(
    paths: *const *const c_char,
    count: usize,
    options: *const pinflow_open_options,
    out: Option<&mut MaybeUninit<*mut pinflow_source>>,
) -> pinflow_status {
    // SAFETY: the caller vouches for the paths, and for the options and what they point to.
    create(out, || unsafe {
        let options = read_options(options)?;
        let mut opener = OpenOptions::new();
        if let Some(raw) = options.raw.as_ref() {
            opener = opener.raw(raw.decode()?, options.raw_offset);
        }
        if !options.tensor.is_null() {
            opener = opener.tensor(CStr::from_ptr(options.tensor).to_string_lossy());
        }
        let paths = list(paths, count, "paths")?.iter().map(|&name| path(name));
        let files = Arc::new(opener.open_all(paths.collect::<Result<Vec<_>>>()?)?);
        let notices = CString::new(files.notices().join("\n").replace('\0', " "));
        let notices = notices.unwrap_or_default();
        Ok(pinflow_source { elements: files.clone(), files: Some(files), notices })
    })
}

/// Starts a file in the format of its extension, such as .npy, .tif, .h5 or .zarr. It
/// appears, whole, at `pinflow_sink_commit`. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_sink_create(
    name: *const c_char,
    layout: Option<&pinflow_layout>,
    options: *const pinflow_create_options,
    out: Option<&mut MaybeUninit<*mut pinflow_sink>>,
) -> pinflow_status {
    // SAFETY: the caller vouches for the name, and for the options and what they point to.
    create(out, || unsafe {
        let options = read_options(options)?;
        let layout = required(layout, "layout")?.decode()?;
        let mut creator = CreateOptions::new().sync(!options.no_sync);
        if let Some(files) = options.like.as_ref().and_then(|like| like.files.as_ref()) {
            creator = creator.like(files);
        }
        let file = creator.create(path(name)?, &layout)?;
        Ok(pinflow_sink::new(layout, Target::File(Arc::new(file))))
    })
}
