//! Page-locked host memory, and the transfers that have it while they run in the background.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pinflow::{Array, DType, Device, Element, Layout, Pending, Pinned, Registered, bf16, f16};

use crate::arguments::{create, required};
use crate::array::pinflow_array;
use crate::device::pinflow_device;
use crate::guarded::{Guarded, Writer};
use crate::status::{Failure, PINFLOW_BUSY, PINFLOW_DEVICE_LOST, Result};
use crate::status::{call, destroy, pinflow_status};
use crate::view::{decode, pinflow_dtype};

/// Page-locked host memory, which the device reads and writes with no copy by the CPU. Where the
/// driver refuses to pin, it works at the speed of ordinary memory, and the device has a notice.
pub struct pinflow_pinned(Guarded<Box<dyn AnyPinned>>);

/// Your own memory, page-locked for as long as this lives.
pub struct pinflow_registered(Registered);

enum State<T: Element> {
    Held(Pinned<T>),
    Lent(Pending<Pinned<T>>),
    /// A lost device may still be using it.
    Leaked,
}

/// A `State` of any element type.
trait AnyPinned: Send {
    fn start_upload(&mut self, to: &mut Array) -> Result<()>;
    fn start_download(&mut self, from: &Array) -> Result<()>;
    fn is_done(&self) -> bool;
    fn wait(&mut self) -> Result<*mut c_void>;
}

impl<T: Element> State<T> {
    fn create(device: &Device, len: usize) -> Result<Box<dyn AnyPinned>> {
        Ok(Box::new(Self::Held(device.pinned(len)?)))
    }

    /// Lends the buffer to `start`, unless it does not suit an array of `layout`.
    fn lend(
        &mut self,
        layout: &Layout,
        start: impl FnOnce(Pinned<T>) -> Pending<Pinned<T>>,
    ) -> Result<()> {
        let ours = Layout::of(self.held()?);
        ours.dtype().check_conversion(layout.dtype())?;
        if ours.len() != layout.len() {
            let message = format!("the pinned buffer is {ours}, but the array is {layout}");
            return Err(Failure::invalid(message));
        }
        if let Self::Held(buffer) = std::mem::replace(self, Self::Leaked) {
            *self = Self::Lent(start(buffer));
        }
        Ok(())
    }

    fn held(&mut self) -> Result<&mut [T]> {
        match self {
            Self::Held(buffer) => Ok(buffer),
            Self::Lent(_) => Err(Failure::new(
                PINFLOW_BUSY,
                "a transfer has the pinned buffer. Call pinflow_pinned_wait first",
            )),
            Self::Leaked => Err(Failure::new(
                PINFLOW_DEVICE_LOST,
                "the pinned buffer is out of reach, because a lost device may still be using it",
            )),
        }
    }
}

impl<T: Element> AnyPinned for State<T> {
    fn start_upload(&mut self, to: &mut Array) -> Result<()> {
        self.lend(&to.layout().clone(), |buffer| to.start_upload(buffer))
    }

    fn start_download(&mut self, from: &Array) -> Result<()> {
        self.lend(from.layout(), |buffer| from.start_download(buffer))
    }

    fn is_done(&self) -> bool {
        !matches!(self, Self::Lent(pending) if !pending.is_done())
    }

    fn wait(&mut self) -> Result<*mut c_void> {
        *self = match std::mem::replace(self, Self::Leaked) {
            Self::Lent(pending) => Self::Held(pending.wait().map_err(|failed| {
                *self = failed.buffer.map_or(Self::Leaked, Self::Held);
                failed.error
            })?),
            state => state,
        };
        Ok(self.held()?.as_mut_ptr().cast())
    }
}

/// Makes `len` zeros in page-locked memory, aligned to 64 bytes or more. It counts against the
/// pinned budget. `pinflow_pinned_wait` gives its address.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_pinned_create(
    device: Option<&pinflow_device>,
    dtype: pinflow_dtype,
    len: usize,
    out: Option<&mut MaybeUninit<*mut pinflow_pinned>>,
) -> pinflow_status {
    create(out, || {
        let device = &required(device, "device")?.0;
        let create = match decode(dtype)? {
            DType::U8 => State::<u8>::create,
            DType::I8 => State::<i8>::create,
            DType::U16 => State::<u16>::create,
            DType::I16 => State::<i16>::create,
            DType::U32 => State::<u32>::create,
            DType::I32 => State::<i32>::create,
            DType::U64 => State::<u64>::create,
            DType::I64 => State::<i64>::create,
            DType::F16 => State::<f16>::create,
            DType::BF16 => State::<bf16>::create,
            DType::F32 => State::<f32>::create,
            DType::F64 => State::<f64>::create,
            DType::C64 => State::<[f32; 2]>::create,
            DType::C128 => State::<[f64; 2]>::create,
            other => return Err(Failure::invalid(format!("cannot pin elements of {other}"))),
        };
        Ok(pinflow_pinned(Guarded::new("pinned buffer", create(device, len)?)))
    })
}

/// Starts to replace the array's contents by those of `from`, and returns at once. The array can
/// be used right away. The memory of `from` is the transfer's until `pinflow_pinned_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_start_upload(
    array: *mut pinflow_array,
    from: *mut pinflow_pinned,
) -> pinflow_status {
    // SAFETY: the handles are null or live.
    let (array, from) = unsafe { (array.as_ref(), from.as_ref()) };
    call(|| {
        let mut array = required(array, "array")?.0.write(Writer::Call)?;
        required(from, "from")?.0.write(Writer::Call)?.start_upload(&mut array)
    })
}

/// Starts to copy the array's contents to `to` after their last write, and returns at once. The
/// memory of `to` is the transfer's until `pinflow_pinned_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_start_download(
    array: Option<&pinflow_array>,
    to: *mut pinflow_pinned,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let to = unsafe { to.as_ref() };
    call(|| {
        let array = required(array, "array")?.0.read()?;
        required(to, "to")?.0.write(Writer::Call)?.start_download(&array)
    })
}

/// Tells whether `pinflow_pinned_wait` would return at once.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_pinned_is_done(
    pinned: Option<&pinflow_pinned>,
    done: Option<&mut MaybeUninit<bool>>,
) -> pinflow_status {
    call(|| {
        let done = required(done, "done")?.write(false);
        *done = required(pinned, "pinned")?.0.write(Writer::Call)?.is_done();
        Ok(())
    })
}

/// Waits for the buffer's transfer, if it has one, and gives its address, which never changes.
/// The memory is yours until the next transfer starts. A transfer's failure is returned once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_pinned_wait(
    pinned: *mut pinflow_pinned,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let pinned = unsafe { pinned.as_ref() };
    call(|| {
        let data = required(data, "data")?.write(std::ptr::null_mut());
        *data = required(pinned, "pinned")?.0.write(Writer::Call)?.wait()?;
        Ok(())
    })
}

/// Destroys the handle without waiting. A transfer goes on, and the memory is reused after it.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_pinned_destroy(pinned: Option<Box<pinflow_pinned>>) {
    destroy(pinned);
}

/// Page-locks `bytes` of your writable memory where they are, as far as the pinned budget and the
/// driver allow; OpenCL cannot. It pays for memory that crosses the link many times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_registered_create(
    device: Option<&pinflow_device>,
    data: *mut c_void,
    bytes: usize,
    out: Option<&mut MaybeUninit<*mut pinflow_registered>>,
) -> pinflow_status {
    // SAFETY: the caller keeps the memory until it has destroyed the result.
    create(out, || unsafe {
        Ok(pinflow_registered(required(device, "device")?.0.register_raw(data.cast(), bytes)?))
    })
}

/// Whether all of the memory is really page-locked. Transfers give the same results either way.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_registered_is_pinned(registered: Option<&pinflow_registered>) -> bool {
    let mut pinned = false;
    call(|| required(registered, "registered").map(|memory| pinned = memory.0.is_pinned()));
    pinned
}

/// Unregisters the memory, which on CUDA waits for the whole GPU. Call it after the feeds and
/// pipelines that use the memory have ended, and before you free the memory.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_registered_destroy(registered: Option<Box<pinflow_registered>>) {
    destroy(registered);
}
