//! Element types, and the caller's host memory as a source or a destination.

use std::ffi::{CStr, c_char, c_void};

use pinflow::{Concat, DType, Destination, Layout, Source, View, ViewMut};

use crate::arguments::{list, required};
use crate::ends::{pinflow_sink, pinflow_source};
use crate::overlap::Footprint;
use crate::status::{Failure, Result};

/// An element type. Integers and floats convert to one another: floats round to nearest even, and
/// conversion to an integer truncates and saturates, NaN giving 0. Complex numbers convert only to
/// complex numbers.
pub type pinflow_dtype = u32;

/// Element type: `uint8_t`. It also serves for `bool`, 8-bit floats and the bytes of any struct.
pub const PINFLOW_U8: pinflow_dtype = 1;
/// Element type: `int8_t`.
pub const PINFLOW_I8: pinflow_dtype = 2;
/// Element type: `uint16_t`.
pub const PINFLOW_U16: pinflow_dtype = 3;
/// Element type: `int16_t`.
pub const PINFLOW_I16: pinflow_dtype = 4;
/// Element type: `uint32_t`.
pub const PINFLOW_U32: pinflow_dtype = 5;
/// Element type: `int32_t`.
pub const PINFLOW_I32: pinflow_dtype = 6;
/// Element type: `uint64_t`.
pub const PINFLOW_U64: pinflow_dtype = 7;
/// Element type: `int64_t`.
pub const PINFLOW_I64: pinflow_dtype = 8;
/// Element type: IEEE half precision.
pub const PINFLOW_F16: pinflow_dtype = 9;
/// Element type: bfloat16.
pub const PINFLOW_BF16: pinflow_dtype = 10;
/// Element type: `float`.
pub const PINFLOW_F32: pinflow_dtype = 11;
/// Element type: `double`.
pub const PINFLOW_F64: pinflow_dtype = 12;
/// Element type: a complex number of two `float`s.
pub const PINFLOW_C64: pinflow_dtype = 13;
/// Element type: a complex number of two `double`s.
pub const PINFLOW_C128: pinflow_dtype = 14;

/// The most axes that a view has.
pub const PINFLOW_MAX_RANK: usize = 6;

const DTYPES: [(pinflow_dtype, DType, &CStr); 14] = [
    (PINFLOW_U8, DType::U8, c"uint8"),
    (PINFLOW_I8, DType::I8, c"int8"),
    (PINFLOW_U16, DType::U16, c"uint16"),
    (PINFLOW_I16, DType::I16, c"int16"),
    (PINFLOW_U32, DType::U32, c"uint32"),
    (PINFLOW_I32, DType::I32, c"int32"),
    (PINFLOW_U64, DType::U64, c"uint64"),
    (PINFLOW_I64, DType::I64, c"int64"),
    (PINFLOW_F16, DType::F16, c"float16"),
    (PINFLOW_BF16, DType::BF16, c"bfloat16"),
    (PINFLOW_F32, DType::F32, c"float32"),
    (PINFLOW_F64, DType::F64, c"float64"),
    (PINFLOW_C64, DType::C64, c"complex64"),
    (PINFLOW_C128, DType::C128, c"complex128"),
];

/// The type's name, such as "float32", or "unknown". It is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_dtype_name(dtype: pinflow_dtype) -> *const c_char {
    DTYPES.iter().find(|known| known.0 == dtype).map_or(c"unknown", |known| known.2).as_ptr()
}

pub(crate) fn decode(code: pinflow_dtype) -> Result<DType> {
    DTYPES.iter().find(|known| known.0 == code).map(|known| known.1).ok_or_else(|| {
        Failure::invalid(format!("{code} is not an element type: use one such as PINFLOW_F32"))
    })
}

pub(crate) fn encode(dtype: DType) -> pinflow_dtype {
    DTYPES.iter().find(|known| known.1 == dtype).map_or(0, |known| known.0)
}

/// An array's element type and shape.
#[repr(C)]
pub struct pinflow_layout {
    /// The element type.
    pub dtype: pinflow_dtype,
    /// The number of axes, from 1.
    pub rank: u32,
    /// The length of each axis. The last varies fastest.
    pub shape: [usize; PINFLOW_MAX_RANK],
}

impl pinflow_layout {
    pub(crate) fn decode(&self) -> Result<Layout> {
        Ok(geometry(self.dtype, self.rank, &self.shape, Strides::default())?.0)
    }
}

/// Host memory to read: pageable or pinned, with any alignment. The last axis varies fastest, and
/// a *record* is a slice along the first, such as one image of a stack.
#[repr(C)]
pub struct pinflow_view {
    /// The first element.
    pub data: *const c_void,
    /// The element type.
    pub dtype: pinflow_dtype,
    /// The number of axes, from 1.
    pub rank: u32,
    /// The length of each axis.
    pub shape: [usize; PINFLOW_MAX_RANK],
    /// The bytes between neighbours along each axis, which may be negative. Zero leaves no gap, so
    /// a pitched image needs only `strides[0]`.
    pub strides: [isize; PINFLOW_MAX_RANK],
    /// Instead of `data`, for records that were allocated one by one: the address of each.
    /// The table itself is read only during the call that is given the view.
    pub records: *const *const c_void,
}

/// Host memory to write, described as in `pinflow_view`. Gaps between elements are left untouched.
#[repr(C)]
pub struct pinflow_view_mut {
    /// The first element.
    pub data: *mut c_void,
    /// The element type.
    pub dtype: pinflow_dtype,
    /// The number of axes, from 1.
    pub rank: u32,
    /// The length of each axis.
    pub shape: [usize; PINFLOW_MAX_RANK],
    /// The bytes between neighbours along each axis. Zero leaves no gap.
    pub strides: [isize; PINFLOW_MAX_RANK],
}

/// An input of a pipeline or a feed.
#[repr(C)]
pub struct pinflow_input {
    /// Its records.
    pub view: pinflow_view,
    /// Its element type on the device, or zero for that of the view.
    pub dtype: pinflow_dtype,
}

/// An output of a pipeline.
#[repr(C)]
pub struct pinflow_output {
    /// Where its records go.
    pub view: pinflow_view_mut,
    /// Its element type on the device, or zero for that of the view.
    pub dtype: pinflow_dtype,
}

type Strides = [isize; PINFLOW_MAX_RANK];

/// No memory has this stride. It marks a view whose `data` is the handle of a source or a sink.
pub(crate) const HANDLE_STRIDES: Strides = [isize::MIN, 0, 0, 0, 0, 0];

/// The layout, and the strides with their zeros filled in.
fn geometry(
    dtype: pinflow_dtype,
    rank: u32,
    shape: &[usize],
    mut strides: Strides,
) -> Result<(Layout, Strides)> {
    let Some(shape) = shape.get(..rank as usize).filter(|shape| !shape.is_empty()) else {
        let message = format!("the view's rank is {rank}, but should be 1 to {PINFLOW_MAX_RANK}");
        return Err(Failure::invalid(message));
    };
    let layout = Layout::new(decode(dtype)?, shape)?;
    let mut dense = layout.dtype().size() as isize;
    for (stride, &len) in strides.iter_mut().zip(shape).rev() {
        if *stride == 0 {
            *stride = dense;
        }
        // A view whose strides saturate is refused.
        dense = stride.saturating_abs().saturating_mul(len.max(1) as isize);
    }
    Ok((layout, strides))
}

/// The address to use for the first element of `layout`.
fn start(data: *const c_void, layout: &Layout) -> Result<*mut u8> {
    match data.is_null() {
        false => Ok(data.cast_mut().cast()),
        true if layout.is_empty() => Ok(std::ptr::dangling_mut()),
        true => Err(Failure::invalid(format!("the data of a {layout} view is null"))),
    }
}

impl pinflow_view {
    /// # Safety
    /// The memory is as described, and stays unchanged while the result lives.
    pub(crate) unsafe fn source(&self) -> Result<Box<dyn Source>> {
        let (layout, strides) = geometry(self.dtype, self.rank, &self.shape, self.strides)?;
        if self.strides == HANDLE_STRIDES {
            // SAFETY: the view was made from a handle, which the caller keeps alive.
            return required(unsafe { self.data.cast::<pinflow_source>().as_ref() }, "source")?
                .open(&layout);
        }
        let strides = &strides[..self.rank as usize];
        let view = |data, layout: Layout, strides| -> Result<View<'static>> {
            // SAFETY: the caller vouches for the memory.
            Ok(unsafe { View::from_raw(start(data, &layout)?, layout, strides) }?)
        };
        if self.records.is_null() || layout.is_empty() {
            return Ok(Box::new(view(self.data, layout, strides)?));
        }
        if !self.data.is_null() {
            return Err(Failure::invalid("the view has both `data` and `records`: set one"));
        }
        // SAFETY: the caller vouches for the table.
        let table = unsafe { list(self.records, layout.records(), "records") }?;
        let records = table.iter().enumerate().map(|(index, &data)| {
            view(data, layout.record(), &strides[1..])
                .map_err(|failure| failure.context(format!("record {index}")))
        });
        Ok(Box::new(Concat::stack(records.collect::<Result<Vec<_>>>()?)?))
    }

    /// The memory that it describes.
    ///
    /// # Safety
    /// `records` is null, or has an address for each record.
    pub(crate) unsafe fn footprints(&self) -> Result<Vec<Footprint>> {
        let (layout, strides) = geometry(self.dtype, self.rank, &self.shape, self.strides)?;
        if self.strides == HANDLE_STRIDES || layout.is_empty() {
            return Ok(Vec::new());
        }
        if self.records.is_null() {
            return Ok(vec![Footprint::new(self.data.addr(), &layout, &strides)]);
        }
        // SAFETY: the caller vouches for the table.
        let table = unsafe { list(self.records, layout.records(), "records") }?;
        let record = layout.record();
        Ok(table.iter().map(|data| Footprint::new(data.addr(), &record, &strides[1..])).collect())
    }
}

impl pinflow_view_mut {
    /// # Safety
    /// The memory is as described, and nothing else uses it while the result lives.
    pub(crate) unsafe fn destination(&self) -> Result<Destination<'static>> {
        let (layout, strides) = geometry(self.dtype, self.rank, &self.shape, self.strides)?;
        if self.strides == HANDLE_STRIDES {
            // SAFETY: the view was made from a handle, which the caller keeps alive.
            return required(unsafe { self.data.cast::<pinflow_sink>().as_ref() }, "sink")?
                .open(&layout);
        }
        let first = start(self.data, &layout)?;
        let strides = &strides[..self.rank as usize];
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { ViewMut::from_raw(first, layout, strides) }?.into())
    }

    /// The memory that it describes. For a sink that is its handle, so that it overlaps itself.
    pub(crate) fn footprints(&self) -> Result<Vec<Footprint>> {
        let Self { data, dtype, rank, shape, strides } = *self;
        if strides == HANDLE_STRIDES {
            return Ok(vec![Footprint::new(data.addr(), &Layout::of(&[0u8]), &[1])]);
        }
        let view = pinflow_view { data, dtype, rank, shape, strides, records: std::ptr::null() };
        // SAFETY: it has no table.
        unsafe { view.footprints() }
    }
}

/// The sources of `count` inputs, each with its type on the device.
///
/// # Safety
/// As for [`list`] and [`pinflow_view::source`].
pub(crate) unsafe fn sources(
    inputs: *const pinflow_input,
    count: usize,
) -> Result<Vec<(Box<dyn Source>, DType)>> {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        each(list(inputs, count, "inputs")?, "input", |pinflow_input { view, dtype }| {
            Ok((view.source()?, decode(if *dtype == 0 { view.dtype } else { *dtype })?))
        })
    }
}

/// The destinations of `count` outputs, each with its type on the device.
///
/// # Safety
/// As for [`list`] and [`pinflow_view_mut::destination`].
pub(crate) unsafe fn destinations(
    outputs: *const pinflow_output,
    count: usize,
) -> Result<Vec<(Destination<'static>, DType)>> {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        each(list(outputs, count, "outputs")?, "output", |pinflow_output { view, dtype }| {
            Ok((view.destination()?, decode(if *dtype == 0 { view.dtype } else { *dtype })?))
        })
    }
}

fn each<T, R>(items: &[T], name: &str, read: impl Fn(&T) -> Result<R>) -> Result<Vec<R>> {
    let read = |(index, item)| read(item).map_err(|why| why.context(format!("{name} {index}")));
    items.iter().enumerate().map(read).collect()
}
