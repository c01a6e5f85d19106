//! Stacks of 2-D images, for kernels that interpolate with the texture hardware.
//!
//! A stack is an [`Array`] over a block that only the driver can address, so it is ordered, pooled
//! and counted as any array is. Users never get that array, because no transfer could use it.

use std::fmt;

use crate::backend::{Imaging, Place, RawMemory, Stack};
use crate::{Array, DType, Device, Error, ErrorKind, Layout, Queue, Result, Use};

/// A stack of float32 images that kernels read with bilinear interpolation.
///
/// Coordinates are in pixels, with the centre of the first at (0.5, 0.5), and everything outside an
/// image is zero. GPUs keep about eight bits of the interpolation weights.
///
/// | Device | The kernel's parameter | A read |
/// |---|---|---|
/// | CUDA | `cudaTextureObject_t` | `tex2DLayered<float>(images, x, y, index)` |
/// | OpenCL | `read_only image2d_array_t` | `read_imagef`, with `CLK_ADDRESS_CLAMP \| CLK_FILTER_LINEAR` |
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// if gpu.has_images([8, 2, 3]) {
///     let (queue, mut images) = (gpu.queue()?, gpu.images([8, 2, 3])?);
///     let one_image = gpu.upload(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
///     queue.copy_to_images(&one_image, &mut images, 7)?;
///     queue.submit(images.read(), |_stream, _images| Ok(()))?; // Launch with `images.into()`.
/// }
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Images {
    array: Array,
    stack: Stack,
}

impl Device {
    /// Whether the device supports a stack of `[count, height, width]`. `host` and `sim` support none.
    pub fn has_images(&self, shape: [usize; 3]) -> bool {
        self.check_images(shape).is_ok()
    }

    /// Allocates a stack of `[count, height, width]`, whose contents are unspecified.
    pub fn images(&self, shape: [usize; 3]) -> Result<Images> {
        let layout = Layout::new(DType::F32, &shape)?;
        let stack = self.check_images(shape)?;
        let block = self.pool().take_images(layout.bytes(), stack)?;
        Ok(Images { array: Array::wrap(self, block, layout), stack })
    }

    fn check_images(&self, shape @ [count, height, width]: [usize; 3]) -> Result<Stack> {
        if shape.contains(&0) {
            return Err(Error::invalid(format!("a stack of {shape:?} has no pixels")));
        }
        let largest = self.driver().call(|b| Ok(b.imaging().and_then(Imaging::largest_stack)))?;
        let problem = match largest {
            None => "has no float32 images".into(),
            Some(most) if count > most.count || height > most.height || width > most.width => {
                let most = [most.count, most.height, most.width];
                format!("allows image stacks of at most {most:?}, not {shape:?}")
            }
            Some(_) => return Ok(Stack { count, height, width }),
        };
        let message = format!("{} {problem}. Interpolate from an array instead", self.info().id());
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

impl Images {
    /// The element type, and the shape `[count, height, width]`.
    pub fn layout(&self) -> &Layout {
        self.array.layout()
    }

    /// Asks [`Queue::submit`] for access, which gives the `CUtexObject` or `cl_mem`.
    pub fn read(&self) -> Use<'_> {
        self.array.read()
    }
}

impl Queue {
    /// Copies the float32 images in `from` into the stack `to`, starting at image number `first`.
    pub fn copy_to_images(&self, from: &Array, to: &mut Images, first: usize) -> Result<()> {
        let stack = to.stack;
        let given = from.layout();
        let part = Stack { count: from.len() / (stack.height * stack.width), ..stack };
        let shaped = given.shape().len() < 2 || given.shape().ends_with(&[part.height, part.width]);
        let whole = from.len() == part.count * part.height * part.width;
        if given.dtype() != DType::F32 || !shaped || !whole {
            return Err(Error::invalid(format!("{given} is not whole images of {}", to.layout())));
        }
        if first.checked_add(part.count).is_none_or(|end| end > stack.count) {
            let message = format!(
                "{} images from position {first} run past the end of a stack of {}",
                part.count, stack.count
            );
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        if part.count == 0 {
            return Ok(());
        }
        let to = if part == stack { to.array.overwrite() } else { to.array.write() };
        self.submit((from.read(), to), |_, (from, to)| {
            let [from, to] = [from, to].map(|array| RawMemory(array.native() as usize));
            let queue = self.handle().raw();
            let from = Place { memory: from, offset: 0 };
            self.device().driver().call(|backend| {
                // SAFETY: both ranges were checked, and the submission orders and keeps the memory.
                backend.imaging().map_or(Ok(()), |imaging| unsafe {
                    imaging.copy_to_images(queue, from, part, to, first)
                })
            })
        })
    }
}

impl fmt::Debug for Images {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Images({} on {})", self.layout(), self.array.device().info().id())
    }
}
