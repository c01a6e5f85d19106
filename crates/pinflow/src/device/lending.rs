//! Registering memory that the caller lends for the scope of a closure.
//!
//! Memory that is lent for reading may be another transfer's source too, on another thread or in
//! the background. The registration ends only after those that found it pinned.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::Device;
use crate::Element;
use crate::memory::Registration;

impl Device {
    /// Page-locks `values` where they are while `scope` runs, if the pinned budget and the
    /// driver allow it, so that transfers from them need no copy by the CPU.
    ///
    /// The registration ends before this returns, which on CUDA waits until the GPU is idle. It
    /// pays only for memory that crosses many times.
    ///
    /// ```
    /// # let gpu = pinflow::Device::best()?;
    /// let table = vec![1.5f32; 1 << 20];
    /// let mut on_device = gpu.buffer::<f32>(table.len())?;
    /// gpu.with_registered(&table, |table| (0..3).try_for_each(|_| on_device.upload(table).map(drop)))?;
    /// # Ok::<(), pinflow::Error>(())
    /// ```
    pub fn with_registered<T: Element, R>(&self, values: &[T], scope: impl FnOnce(&[T]) -> R) -> R {
        // SAFETY: `values` is borrowed for longer than this frame, which nobody can leak.
        let _registration =
            unsafe { ScopedRegistration::new(self, bytemuck::cast_slice(values).into()) };
        scope(values)
    }

    /// Like [`with_registered`](Self::with_registered), for memory that is downloaded into too.
    pub fn with_registered_mut<T: Element, R>(
        &self,
        values: &mut [T],
        scope: impl FnOnce(&mut [T]) -> R,
    ) -> R {
        // SAFETY: as above.
        let _registration =
            unsafe { ScopedRegistration::new(self, bytemuck::cast_slice_mut(values).into()) };
        scope(values)
    }
}

struct ScopedRegistration(Option<Registration>);

impl ScopedRegistration {
    /// # Safety
    /// `bytes` stay allocated until the result is dropped.
    unsafe fn new(device: &Device, bytes: NonNull<[u8]>) -> Self {
        let (pool, spare) = (device.host_pool(), device.engine().options.staging);
        // SAFETY: the caller's promise is passed on.
        let register = || unsafe { pool.register_lent([bytes], spare, || true) };
        Self(device.driver().check().is_ok().then(register))
    }
}

impl Drop for ScopedRegistration {
    fn drop(&mut self) {
        // SAFETY: only transfers use the memory. A failure is reported as a leak, and the memory
        // is not ours to keep.
        self.0.iter_mut().for_each(|registration| _ = unsafe { registration.undo() });
    }
}
