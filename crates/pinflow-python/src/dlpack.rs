//! DLPack's structures in both versions, and the capsules that carry them.
//!
//! An exported capsule holds the owner of its memory. A producer's capsule is never renamed:
//! holding it keeps the tensor alive, and its own destructor calls the deleter.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use pinflow::{DType, Layout};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

use crate::error::OrRaise;

/// A kind of memory, and the device's number.
pub type Location = (i32, i32);
pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const OPENCL: i32 = 4;
pub const OTHER: i32 = 12;
pub const CUDA_MANAGED: i32 = 13;

pub const VERSION: (u32, u32) = (1, 1);
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means C order.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized {
    const NAME: &CStr;
    fn new(tensor: Tensor, flags: u64) -> Self;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";

    fn new(tensor: Tensor, _: u64) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter: Some(delete) }
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn new(tensor: Tensor, flags: u64) -> Self {
        let (major, minor) = VERSION;
        Self { major, minor, context: std::ptr::null_mut(), deleter: Some(delete), flags, tensor }
    }
}

fn code(dtype: DType) -> Option<u8> {
    use DType::*;
    Some(match dtype {
        I8 | I16 | I32 | I64 => 0,
        U8 | U16 | U32 | U64 => 1,
        F16 | F32 | F64 => 2,
        BF16 => 4,
        C64 | C128 => 5,
        Bool => 6,
        F8E4M3 => 10,
        F8E5M2 => 12,
        F8E8M0 => 14,
        _ => return None,
    })
}

/// What an exported tensor points into. It begins with the tensor, so one address serves both.
#[repr(C)]
struct Export<M> {
    managed: M,
    shape_and_strides: Vec<i64>,
    _holder: Box<dyn Send>,
}

/// Called by the consumer, on any thread, with or without the GIL, even after shutdown.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `capsule` made this box, and DLPack calls a deleter once.
    let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
    drop(catch_unwind(AssertUnwindSafe(|| drop(export))));
}

unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, with the GIL. A consumer would have renamed it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

/// Which form of capsule to make.
#[derive(Clone, Copy)]
pub enum Form {
    Legacy,
    Versioned { copied: bool },
}

pub fn export<'py>(
    py: Python<'py>,
    address: usize,
    holder: Box<dyn Send>,
    layout: &Layout,
    (device_type, device_id): Location,
    form: Form,
) -> PyResult<Bound<'py, PyCapsule>> {
    let dtype = layout.dtype();
    let ndim = layout.shape().len();
    let code =
        code(dtype).ok_or_else(|| PyBufferError::new_err(format!("DLPack has no {dtype}")))?;
    let strides = layout.strides().into_iter().map(|stride| stride as usize / dtype.size());
    let axes: Vec<_> = layout.shape().iter().copied().chain(strides).map(|n| n as i64).collect();
    let tensor = Tensor {
        data: address as _,
        device_type,
        device_id,
        ndim: ndim as i32,
        code,
        bits: (dtype.size() * 8) as u8,
        lanes: 1,
        shape: axes.as_ptr(),
        strides: axes[ndim..].as_ptr(),
        byte_offset: 0,
    };
    match form {
        Form::Legacy => capsule(py, Legacy::new(tensor, 0), axes, holder),
        Form::Versioned { copied } => {
            capsule(py, Versioned::new(tensor, if copied { COPIED } else { 0 }), axes, holder)
        }
    }
}

fn capsule<M: Managed>(
    py: Python<'_>,
    managed: M,
    shape_and_strides: Vec<i64>,
    _holder: Box<dyn Send>,
) -> PyResult<Bound<'_, PyCapsule>> {
    let export = NonNull::from(Box::leak(Box::new(Export { managed, shape_and_strides, _holder })));
    let destructor = Some(delete_unless_taken::<M> as ffi::PyCapsule_Destructor);
    // SAFETY: the box lives until its deleter runs, which is here only if no capsule was made.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, export.cast(), M::NAME, destructor)
            .inspect_err(|_| delete::<M>(export.as_ptr().cast()))
    }
}

/// What a producer's capsule says. It holds for as long as the capsule does.
pub struct Imported {
    pub address: usize,
    pub layout: Layout,
    /// In bytes.
    pub strides: SmallVec<[isize; 4]>,
    pub location: Location,
    pub writable: bool,
}

pub fn inspect(capsule: &Bound<'_, PyAny>) -> PyResult<Imported> {
    let capsule = capsule.cast::<PyCapsule>()?;
    // SAFETY: a capsule of one of these names holds that structure, and every version begins with
    // its number.
    let (tensor, flags) = unsafe {
        if capsule.is_valid_checked(Some(Versioned::NAME)) {
            let managed = capsule.pointer_checked(Some(Versioned::NAME))?;
            let major = managed.cast::<u32>().read();
            if major != VERSION.0 {
                return Err(PyBufferError::new_err(format!("DLPack {major} is not supported")));
            }
            let managed = managed.cast::<Versioned>().as_ref();
            (&managed.tensor, managed.flags)
        } else {
            (&capsule.pointer_checked(Some(Legacy::NAME))?.cast::<Legacy>().as_ref().tensor, 0)
        }
    };
    let &Tensor { code: kind, bits, lanes, .. } = tensor;
    let is_it = |&&dtype: &&DType| (code(dtype), dtype.size() * 8) == (Some(kind), bits.into());
    let Some(&dtype) = DType::ALL.iter().find(is_it).filter(|_| lanes == 1) else {
        return Err(PyTypeError::new_err(format!(
            "pinflow cannot move elements of DLPack type {kind} with {lanes} x {bits} bits"
        )));
    };
    // SAFETY: both arrays have a number for each axis.
    let axes =
        |array: *const i64| (0..tensor.ndim as isize).map(move |i| unsafe { *array.offset(i) });
    let shape: SmallVec<[_; 4]> = axes(tensor.shape).map(|len| len as usize).collect();
    let layout = Layout::new(dtype, &shape).or_raise()?;
    let strides = match tensor.strides.is_null() {
        true => layout.strides().into(),
        false => axes(tensor.strides).map(|n| n.wrapping_mul(dtype.size() as i64) as _).collect(),
    };
    let address = (tensor.data as usize).wrapping_add(tensor.byte_offset as usize);
    if address == 0 && !layout.is_empty() {
        return Err(PyBufferError::new_err(format!(
            "the {layout} tensor has no memory of its own. Is it fake, or distributed?"
        )));
    }
    Ok(Imported {
        address,
        layout,
        strides,
        location: (tensor.device_type, tensor.device_id),
        // A write to a copy would be lost.
        writable: flags & (READ_ONLY | COPIED) == 0,
    })
}
