//! A device, and the ways to get memory and queues from it.

mod builder;
mod registered;
mod select;
#[cfg(any(test, feature = "sim"))]
mod sim;
mod trace;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};

pub use builder::DeviceBuilder;
pub use registered::Registered;
pub use trace::Trace;

use crate::backend::{Backend, Driver, QueueHandle, RawMemory};
use crate::memory::{DevicePool, HostPool};
use crate::report::Job;
use crate::transfer::Engine;
use crate::{DeviceInfo, Element, Error, Packed, Pinned, Report, Result};
use crate::{Route, Source, Traffic, Usage};

/// One GPU, or the CPU, with its copy queues and memory pools.
///
/// It is cheap to clone and usable from any thread. Open a device once and clone it: arrays and
/// queues work only with the `Device` that made them. The device closes when the last clone, array
/// and queue have been dropped. Closing waits for the work that still uses its memory.
#[derive(Clone)]
pub struct Device(Arc<OpenDevice>);

/// A forked child must not drop the parts, which belong to its parent's driver.
struct OpenDevice(ManuallyDrop<Parts>);

struct Parts {
    engine: Arc<Engine>,
    device_pool: Arc<DevicePool>,
    host_pool: Arc<HostPool>,
    clearing_queue: OnceLock<Arc<QueueHandle>>,
}

impl Device {
    /// Opens the device that `PINFLOW_DEVICE` names, or else a CUDA GPU, an OpenCL GPU or `host`.
    pub fn best() -> Result<Self> {
        Self::builder().best()
    }

    /// Opens the device `name`: `auto`, `cuda[:N]`, `opencl[:N]`, `host` or `sim[:SEED[:PROFILE]]`.
    pub fn open(name: &str) -> Result<Self> {
        Self::builder().open(name)
    }

    /// Opens a device with budgets of your own, or on your own context.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    pub(crate) fn with_backend(backend: Arc<dyn Backend>, builder: &DeviceBuilder) -> Result<Self> {
        let driver = Driver::new(backend);
        let host_pool = HostPool::new(&driver);
        let device_pool = Arc::new(DevicePool::new(&driver, builder.memory_budget(driver.info())));
        let parts = Parts {
            engine: Engine::new(&host_pool, &device_pool, builder.options()?)?,
            device_pool,
            host_pool,
            clearing_queue: OnceLock::new(),
        };
        Ok(Self(Arc::new(OpenDevice(ManuallyDrop::new(parts)))))
    }

    /// Its name and capabilities.
    pub fn info(&self) -> &DeviceInfo {
        self.driver().info()
    }

    /// Its `CUcontext` or `cl_context`, valid while the device is open. Null on `host` and `sim`.
    pub fn native_context(&self) -> *mut std::ffi::c_void {
        self.driver().backend().native_context() as _
    }

    /// Fails if the device is lost, or was opened before this process forked. It takes no lock.
    pub fn check(&self) -> Result<()> {
        self.driver().check()
    }

    /// Waits for all work in the CUDA context, including other libraries'. Fails on other devices.
    ///
    /// Use it only to follow work in an unknown stream: it invalidates any graph capture in progress.
    pub fn wait_for_context(&self) -> Result<()> {
        self.driver().call(|backend| backend.finish_all())
    }

    /// Runs `work` in CUDA's relaxed capture mode. Its CUDA calls, such as another library's
    /// allocation, then do not invalidate a graph capture on another thread.
    pub fn beside_captures<R>(&self, work: impl FnOnce() -> R) -> R {
        let mut work = Some(work);
        let mut result = None;
        self.driver().backend().beside_captures(&mut || result = work.take().map(|work| work()));
        result.expect("a backend calls the work once")
    }

    /// Whether the host memory at `address` is page-locked, by pinflow or by another library.
    pub fn is_pinned(&self, address: *const u8) -> bool {
        let extent = self.driver().call(|backend| Ok(backend.pinned_extent(address.addr())));
        matches!(extent, Ok(Some(_)))
    }

    /// Allocates `len` zeros in page-locked host memory. Fails if the pinned budget has no room.
    pub fn pinned<T: Element>(&self, len: usize) -> Result<Pinned<T>> {
        Pinned::new(self.host_pool(), len, true)
    }

    /// Like [`pinned`](Self::pinned), but the values are unspecified until they are written.
    pub fn pinned_empty<T: Element>(&self, len: usize) -> Result<Pinned<T>> {
        Pinned::new(self.host_pool(), len, false)
    }

    /// Page-locks `values` where they are, if the pinned budget and the driver allow it.
    ///
    /// This is worthwhile only for memory that crosses the link many times. See [`Pinned::is_pinned`].
    pub fn register<T: Element>(&self, values: Vec<T>) -> Pinned<T> {
        Pinned::register(self.host_pool(), values)
    }

    /// Packs `source` without loss into pinned memory, so that fewer bytes cross the link each time
    /// that it is sent. The source is read once, a piece at a time, on many threads.
    pub fn pack(&self, source: &(impl Source + ?Sized)) -> Result<Packed> {
        self.check()?;
        Packed::new(self.host_pool(), &source)
    }

    /// Frees the device and pinned memory that is kept for reuse and that nothing is using.
    ///
    /// On CUDA, freeing waits until the GPU is idle and holds up other threads meanwhile.
    pub fn trim(&self) {
        if !self.driver().is_forked() {
            self.engine().trim();
            self.pool().trim();
            self.host_pool().trim();
        }
    }

    /// Changes the [budget](DeviceBuilder::memory) of device memory. It frees nothing.
    pub fn set_memory_budget(&self, bytes: usize) {
        self.pool().set_budget(bytes.min(self.info().memory));
    }

    /// Sets an allocator to try when the driver is out of memory, such as a framework's caching
    /// allocator. `allocate` takes a size in bytes. It returns the memory, and an owner that frees
    /// the memory when dropped. Only the first call of this method has an effect.
    ///
    /// # Safety
    /// The memory meets the conditions of [`borrow_array`](Self::borrow_array), and no other code
    /// uses it until its owner is dropped. `allocate` does not call this device.
    #[allow(unsafe_code)]
    pub unsafe fn set_fallback_allocator<T: Send + Sync + 'static>(
        &self,
        allocate: impl Fn(usize) -> Option<(*mut std::ffi::c_void, T)> + Send + Sync + 'static,
    ) {
        self.pool().fallback.get_or_init(|| {
            Box::new(move |bytes| {
                let (memory, owner) = allocate(bytes)?;
                Some((RawMemory(memory as usize), Box::new(owner)))
            })
        });
    }

    /// How much of its memory budget is taken.
    pub fn usage(&self) -> Usage {
        self.pool().usage()
    }

    /// The bytes that have crossed the link since the device was opened.
    pub fn traffic(&self) -> Traffic {
        self.engine().traffic()
    }

    /// Warnings for the user, such as that pinning failed or that memory was leaked. Each kind is
    /// listed once, and is also logged through `tracing`.
    pub fn notices(&self) -> Vec<String> {
        self.driver().notices()
    }

    /// Bytes that are never freed, because the device did not confirm that it had stopped using them.
    pub fn leaked_bytes(&self) -> usize {
        self.driver().leaked()
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        self.engine().driver()
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.0.engine
    }

    pub(crate) fn pool(&self) -> &DevicePool {
        &self.0.0.device_pool
    }

    pub(crate) fn host_pool(&self) -> &Arc<HostPool> {
        &self.0.0.host_pool
    }

    /// The queue that zeroes new arrays. Zeroing takes a kernel, which may have to wait for the
    /// user's kernels, so no copy shares this queue.
    pub(crate) fn clearing_queue(&self) -> Result<Arc<QueueHandle>> {
        let cell = &self.0.0.clearing_queue;
        let create = || QueueHandle::new(self.driver()).map(Arc::new);
        let queue = cell.get().cloned().map_or_else(create, Ok)?;
        Ok(cell.get_or_init(|| queue).clone())
    }

    /// Whether a job takes [`Route::InPlace`], given the route that the caller has `forced`.
    pub(crate) fn fills_in_place(&self, forced: Option<Route>) -> bool {
        matches!(forced, None | Some(Route::InPlace))
            && self.driver().backend().mappable().is_some()
    }

    pub(crate) fn report(&self, job: &Job, records: usize) -> Report {
        job.report(records, self.usage().peak)
    }

    /// Fails unless `owner`, which made the `thing`, is this device.
    pub(crate) fn check_owns(&self, owner: &Self, thing: &str) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        let ours = self.info().id();
        let theirs = owner.info().id();
        Err(Error::invalid(format!(
            "the {thing} belongs to another Device ({theirs}) than the one it is used on ({ours}). \
             Open each device once, and share that handle"
        )))
    }
}

/// Two handles are equal if they are clones of one open device.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.info())
    }
}

impl Drop for OpenDevice {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        if !self.0.engine.driver().is_forked() {
            self.0.engine.shut_down();
            self.0.device_pool.drain();
            self.0.host_pool.trim();
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
