//! The public handle to a kernel, and its arguments.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{DevicePtr, Stream};
use crate::backend::RawArg;
use crate::kernels::Launcher;
use crate::{Device, Element, Grid, KernelSource, Result};

/// A kernel that was built for one device. Cheap to clone.
#[derive(Clone)]
pub struct Kernel {
    launcher: Arc<Launcher>,
    device: Device,
}

impl Device {
    /// Compiles or loads the form of `source` that suits this device.
    pub fn kernel(&self, source: &KernelSource) -> Result<Kernel> {
        let launcher = Arc::new(Launcher::build(self.driver(), source)?);
        Ok(Kernel { launcher, device: self.clone() })
    }
}

impl Kernel {
    /// The largest block, in threads, that [`Grid::blocks`] may ask for with this kernel.
    pub fn max_block(&self) -> usize {
        self.launcher.max_block()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.launcher.name, self.device.info().id())
    }
}

/// One argument of a launch: a [`DevicePtr`] or a number, by `into()`, or [any plain value](Self::value).
#[derive(Clone, Debug)]
pub struct Arg<'s>(Kind<'s>);

#[derive(Clone, Debug)]
enum Kind<'s> {
    Array(DevicePtr<'s>),
    Value(SmallVec<[u8; 16]>),
}

impl Arg<'_> {
    /// A value that is passed by copy, such as a `#[repr(C)]` struct.
    pub fn value(value: &impl bytemuck::Pod) -> Self {
        Self(Kind::Value(bytemuck::bytes_of(value).into()))
    }
}

impl<'s> From<DevicePtr<'s>> for Arg<'s> {
    fn from(array: DevicePtr<'s>) -> Self {
        Self(Kind::Array(array))
    }
}

impl<T: Element> From<T> for Arg<'_> {
    fn from(value: T) -> Self {
        Self::value(&value)
    }
}

impl Stream<'_> {
    /// Enqueues one launch of `kernel`. An empty grid launches nothing.
    ///
    /// ```
    /// # let gpu = pinflow::Device::best()?;
    /// let code = "KERNEL twice(GLOBAL float *x, uint n) { if (THREAD < n) x[THREAD] *= 2; }";
    /// let source = pinflow::portable_kernel("twice", code)
    ///     .host(|args| Ok(args.output::<f32>(0)?.iter_mut().for_each(|x| *x *= 2.0)));
    /// let twice = gpu.kernel(&source)?;
    /// let mut x = gpu.upload(&[1.0f32, 2.0])?;
    /// gpu.queue()?.submit(x.write(), |stream, x| unsafe {
    ///     stream.launch(&twice, pinflow::Grid::linear(2), &[x.into(), 2u32.into()])
    /// })?;
    /// assert_eq!(x.to_vec()?, [2.0, 4.0]);
    /// # Ok::<(), pinflow::Error>(())
    /// ```
    ///
    /// # Safety
    /// The arguments match the kernel's parameters. The kernel stays inside its arrays, and writes
    /// none that was submitted only for reading.
    pub unsafe fn launch(&self, kernel: &Kernel, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        self.queue.device.check_owns(&kernel.device, "kernel")?;
        let raw = args.iter().map(|arg| match &arg.0 {
            Kind::Value(bytes) => Ok(RawArg::Value(bytes.clone())),
            &Kind::Array(array) => self.check(array, false).map(|()| RawArg::Memory {
                memory: array.memory,
                bytes: array.layout.bytes(),
                writable: array.writable,
            }),
        });
        let raw = raw.collect::<Result<SmallVec<[RawArg; 8]>>>()?;
        // SAFETY: the caller vouches for the kernel, and the submission orders and keeps the arrays.
        unsafe { kernel.launcher.launch(self.queue.handle.raw(), grid, &raw) }
    }
}
