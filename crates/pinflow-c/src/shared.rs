//! One array for the CPU and the device. Its elements may be any struct, so it is kept as bytes.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinflow::{Error, ErrorKind, Shared};

use crate::arguments::{Versioned, create, list, read_options, required, text, write_result};
use crate::device::pinflow_device;
use crate::guarded::{Guarded, Writer, Writing};
use crate::status::{Failure, PINFLOW_OUT_OF_RANGE, Result, call, destroy, pinflow_status};
use crate::submission::{Mode, pinflow_mode};

/// A growable array that both the CPU and kernels use. Each side asks to read, write or overwrite
/// it, and only stale bytes that are needed move. If the device shares the host's memory, none do.
pub struct pinflow_shared {
    pub(crate) elements: Guarded<Elements>,
    /// Kept apart, so that it can be read whoever has the elements.
    info: Mutex<pinflow_shared_info>,
}

/// The CPU's access to a shared array. Every other use of the array fails until it is destroyed.
pub struct pinflow_host_view {
    _turn: Writing<Elements>,
}

/// Some elements of a shared array.
#[repr(C)]
pub struct pinflow_range {
    /// The position of the first.
    pub first: usize,
    /// How many there are.
    pub len: usize,
}

/// What a shared array must be. It gets all of this, or an error that names what is missing.
#[repr(C)]
pub struct pinflow_shared_options {
    /// Set it to `sizeof(pinflow_shared_options)`.
    pub struct_size: usize,
    /// The elements exist only once. On a card with its own memory, kernels work across the bus.
    pub zero_copy: bool,
    /// The host finds it at one address for life. It then never grows past its capacity.
    pub lasting_address: bool,
    /// The host may work at a lasting address whenever no kernel does, without a host view.
    pub coherent: bool,
    /// The CPU only overwrites and appends, which allows memory that it does not cache.
    pub host_writes_only: bool,
    /// The elements to make room for at the start.
    pub capacity: usize,
    /// Your own memory, which outlives the array, to be its host side and its first contents.
    pub adopt: *mut c_void,
}

// SAFETY: zero suits each field, and the last has eight bytes.
unsafe impl Versioned for pinflow_shared_options {
    const NAME: &str = "pinflow_shared_options";
    const FIRST_SIZE: usize = 32;
}

/// What a shared array is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinflow_shared_info {
    /// Set it to `sizeof(pinflow_shared_info)`.
    pub struct_size: usize,
    /// Where it keeps its elements, in words.
    pub placement: [c_char; 64],
    /// Why, and what was wrong with any better place.
    pub reason: [c_char; 512],
    /// Whether the elements are known to exist only once.
    pub zero_copy: bool,
    /// Whether the host may use `address` with no host view, after `pinflow_shared_wait`.
    pub coherent: bool,
    /// The number of elements.
    pub len: usize,
    /// How many it can hold without moving.
    pub capacity: usize,
    /// The host address of the first element, until the array outgrows its capacity. NULL if the
    /// driver may map it at a different address each time.
    pub address: *mut c_void,
}

// SAFETY: zero suits each field, and the last has eight bytes.
unsafe impl Versioned for pinflow_shared_info {
    const NAME: &str = "pinflow_shared_info";
    const FIRST_SIZE: usize = 616;
}

pub(crate) struct Elements {
    pub bytes: Shared<u8>,
    size: usize,
}

impl pinflow_shared {
    fn new(elements: Elements) -> Self {
        let mut info = pinflow_shared_info {
            struct_size: 0,
            placement: text(&elements.bytes.placement().to_string()),
            reason: text(elements.bytes.reason()),
            zero_copy: elements.bytes.is_zero_copy(),
            coherent: elements.bytes.is_coherent(),
            len: 0,
            capacity: 0,
            address: null_mut(),
        };
        elements.update(&mut info);
        Self { elements: Guarded::new("shared array", elements), info: Mutex::new(info) }
    }

    fn info(&self) -> MutexGuard<'_, pinflow_shared_info> {
        self.info.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Elements {
    /// Brings up to date what growth changes.
    fn update(&self, info: &mut pinflow_shared_info) {
        (info.len, info.capacity) = (self.len(), self.bytes.capacity() / self.size);
        info.address = self.bytes.address().map_or(null_mut(), |first| first.as_ptr().cast());
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.size
    }

    /// The bytes of `range`, or else of all elements.
    pub(crate) fn locate(&self, range: Option<&pinflow_range>) -> Result<Range<usize>> {
        let Some(&pinflow_range { first, len }) = range else { return Ok(0..self.bytes.len()) };
        match first.checked_add(len).filter(|&end| end <= self.len()) {
            Some(end) => Ok(first * self.size..end * self.size),
            None => Err(Failure::new(
                PINFLOW_OUT_OF_RANGE,
                format!(
                    "{len} elements from position {first} run past the end of a shared array of {}",
                    self.len()
                ),
            )),
        }
    }
}

fn in_bytes(len: usize, size: usize) -> Result<usize> {
    len.checked_mul(size).ok_or_else(|| {
        Failure::invalid(format!("the size of {len} elements of {size} bytes overflows"))
    })
}

/// Adds to an error that its positions count bytes, and not the caller's elements.
pub(crate) fn note_byte_units(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfRange | ErrorKind::Poisoned => error.context("counting bytes as elements"),
        _ => error,
    }
}

/// Runs the body of an exported function that has the array to itself.
fn change(
    shared: Option<&pinflow_shared>,
    body: impl FnOnce(&mut Elements) -> Result<()>,
) -> pinflow_status {
    call(|| {
        let shared = required(shared, "shared")?;
        let mut elements = shared.elements.write(Writer::Call)?;
        let result = body(&mut elements);
        elements.update(&mut shared.info());
        result
    })
}

/// Makes a shared array of `len` zeroed elements of `element_size` bytes, aligned to 64 bytes or
/// more, in the place that suits the device best. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_create(
    device: Option<&pinflow_device>,
    element_size: usize,
    len: usize,
    options: *const pinflow_shared_options,
    out: Option<&mut MaybeUninit<*mut pinflow_shared>>,
) -> pinflow_status {
    create(out, || {
        let mut builder = required(device, "device")?.0.shared_builder();
        // SAFETY: the caller vouches for the options.
        let options = unsafe { read_options(options) }?;
        if element_size == 0 {
            return Err(Failure::invalid("an element needs at least one byte"));
        }
        builder = builder.capacity(in_bytes(options.capacity, element_size)?);
        builder = if options.zero_copy { builder.zero_copy() } else { builder };
        builder = if options.lasting_address { builder.lasting_address() } else { builder };
        builder = if options.coherent { builder.coherent() } else { builder };
        builder = if options.host_writes_only { builder.host_writes_only() } else { builder };
        let bytes = match (options.adopt.is_null(), in_bytes(len, element_size)?) {
            (true, len) => builder.zeros(len)?,
            // SAFETY: the caller vouches for the memory, until it has destroyed the array.
            (false, len) => unsafe { builder.adopt_raw(options.adopt.cast(), len) }?,
        };
        Ok(pinflow_shared::new(Elements { bytes, size: element_size }))
    })
}

/// Describes the shared array, even while it has a host view.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_get_info(
    shared: Option<&pinflow_shared>,
    info: *mut pinflow_shared_info,
) -> pinflow_status {
    let describe = || {
        required(NonNull::new(info), "info")?;
        Ok(*required(shared, "shared")?.info())
    };
    // SAFETY: the caller vouches for the struct.
    call(|| unsafe { write_result(info, describe) })
}

/// Gives the CPU `range`, or with NULL all elements, once the kernels and moves that it conflicts
/// with are done. `data` gets the address of the range's first element, valid while the view lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_host(
    shared: *mut pinflow_shared,
    mode: pinflow_mode,
    range: Option<&pinflow_range>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
    out: Option<&mut MaybeUninit<*mut pinflow_host_view>>,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let shared = unsafe { shared.as_ref() };
    create(out, || {
        let data = required(data, "data")?.write(null_mut());
        let mut turn = required(shared, "shared")?.elements.write(Writer::HostView)?;
        let range = turn.locate(range)?;
        let bytes = &mut turn.bytes;
        let first = match Mode::decode(mode)? {
            Mode::Read => bytes.host_range(range).map(|bytes| bytes.as_ptr().cast_mut()),
            Mode::Write => bytes.host_mut_range(range).map(<[u8]>::as_mut_ptr),
            Mode::Overwrite => bytes.host_overwrite_range(range).map(<[u8]>::as_mut_ptr),
        };
        *data = first.map_err(note_byte_units)?.cast();
        Ok(pinflow_host_view { _turn: turn })
    })
}

/// Ends the CPU's access.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_host_view_destroy(view: Option<Box<pinflow_host_view>>) {
    destroy(view);
}

/// Appends a copy of `len` elements. The room at least doubles if the array has to move.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_extend(
    shared: *mut pinflow_shared,
    values: *const c_void,
    len: usize,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let shared = unsafe { shared.as_ref() };
    change(shared, |Elements { bytes, size }| {
        // SAFETY: the caller vouches for the elements.
        let values = unsafe { list(values.cast(), in_bytes(len, *size)?, "values") }?;
        Ok(bytes.extend_from_slice(values).map_err(note_byte_units)?)
    })
}

/// Makes it `len` elements long. New ones are zeroed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_resize(
    shared: *mut pinflow_shared,
    len: usize,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let shared = unsafe { shared.as_ref() };
    change(shared, |Elements { bytes, size }| {
        Ok(bytes.resize(in_bytes(len, *size)?, 0).map_err(note_byte_units)?)
    })
}

/// Makes room for `capacity` elements in all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_reserve(
    shared: *mut pinflow_shared,
    capacity: usize,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let shared = unsafe { shared.as_ref() };
    change(shared, |Elements { bytes, size }| {
        let additional = in_bytes(capacity, *size)?.saturating_sub(bytes.len());
        Ok(bytes.reserve(additional).map_err(note_byte_units)?)
    })
}

/// Starts what reading `range` (NULL for all) on the host will need, behind the kernels that write
/// it, and returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_prefetch_to_host(
    shared: *mut pinflow_shared,
    range: Option<&pinflow_range>,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let shared = unsafe { shared.as_ref() };
    change(shared, |elements| Ok(elements.bytes.prefetch_to_host(elements.locate(range)?)?))
}

/// Starts what reading `range` (NULL for all) on the device will need, and returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_shared_prefetch_to_device(
    shared: *mut pinflow_shared,
    range: Option<&pinflow_range>,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let shared = unsafe { shared.as_ref() };
    change(shared, |elements| Ok(elements.bytes.prefetch_to_device(elements.locate(range)?)?))
}

/// Waits for every kernel and transfer that uses the array.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_shared_wait(shared: Option<&pinflow_shared>) -> pinflow_status {
    call(|| Ok(required(shared, "shared")?.elements.read()?.bytes.wait()?))
}

/// Destroys the handle, and waits for any kernel that works in the host's memory. A host view or an
/// open submission keeps the array until it ends.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_shared_destroy(shared: Option<Box<pinflow_shared>>) {
    destroy(shared);
}
