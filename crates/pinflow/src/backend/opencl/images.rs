//! Image stacks as OpenCL 2-D image arrays.

use std::ptr::{null, null_mut};

use super::api::*;
use super::context::Context;
use super::status::{call, create, read};
use crate::Result;
use crate::backend::{Imaging, Place, RawMemory, RawQueue, Stack};

#[repr(C)]
#[derive(Default)]
pub(super) struct ImageDescriptor {
    pub image_type: cl_uint,
    pub image_width: usize,
    pub image_height: usize,
    pub image_depth: usize,
    pub image_array_size: usize,
    /// Pitches, mipmap levels, samples and a buffer, none of which is used.
    pub rest: [usize; 4],
}

impl Imaging for Context {
    fn largest_stack(&self) -> Option<Stack> {
        let (cl, device) = (self.live().ok()?, self.properties.device);
        let format = [CL_R, CL_FLOAT];
        let (mut formats, mut count) = (vec![[0; 2]; 1024], 0);
        // SAFETY: the handles are live, and the driver is told how much it may write.
        unsafe {
            let limit = |which| {
                read!(cl, clGetDeviceInfo(device, which) as usize, "read an image limit")
                    .ok()
                    .filter(|&limit| limit > 0)
            };
            let largest = Stack {
                count: limit(CL_DEVICE_IMAGE_MAX_ARRAY_SIZE)?,
                height: limit(CL_DEVICE_IMAGE2D_MAX_HEIGHT)?,
                width: limit(CL_DEVICE_IMAGE2D_MAX_WIDTH)?,
            };
            // OpenCL 1.2 promises only formats of four channels.
            let status = cl.clGetSupportedImageFormats(
                cl.handle,
                CL_MEM_READ_ONLY,
                CL_MEM_OBJECT_IMAGE2D_ARRAY,
                formats.len() as cl_uint,
                formats.as_mut_ptr(),
                &mut count,
            );
            (status == CL_SUCCESS && formats.contains(&format)).then_some(largest)
        }
    }

    fn alloc_images(&self, Stack { count, height, width }: Stack) -> Result<RawMemory> {
        let cl = self.live()?;
        let shape = ImageDescriptor {
            image_type: CL_MEM_OBJECT_IMAGE2D_ARRAY,
            image_width: width,
            image_height: height,
            image_array_size: count,
            ..ImageDescriptor::default()
        };
        // SAFETY: the context is live, the descriptors are whole, and no host memory is passed.
        unsafe {
            create!(
                cl,
                clCreateImage(cl.handle, CL_MEM_READ_ONLY, &[CL_R, CL_FLOAT], &shape, null_mut()),
                "allocate {count} images of {width} x {height}"
            )
        }
        .map(RawMemory)
    }

    unsafe fn free_images(&self, images: RawMemory) -> Result<()> {
        // SAFETY: this gives up our one reference.
        unsafe { call!(self, clReleaseMemObject(images.0), "free images") }
    }

    unsafe fn copy_to_images(
        &self,
        queue: RawQueue,
        from: Place,
        Stack { count, height, width }: Stack,
        to: RawMemory,
        first: usize,
    ) -> Result<()> {
        let (cl, origin, region) = (self.live()?, [0, 0, first], [width, height, count]);
        // SAFETY: the caller vouches for the queue and for both ranges. The driver copies the
        // origin and the region during the call.
        unsafe {
            call!(
                cl,
                clEnqueueCopyBufferToImage(
                    queue.0,
                    from.memory.0,
                    to.0,
                    from.offset,
                    origin.as_ptr(),
                    region.as_ptr(),
                    0,
                    null(),
                    null_mut()
                ),
                "copy {count} images of {width} x {height} to an image array"
            )
        }
    }
}
