//! Image stacks as OpenCL 2-D image arrays.

use std::ptr::null_mut;

use super::api::*;
use super::context::Context;
use crate::Result;
use crate::backend::{Imaging, Place, RawMemory, RawQueue, Stack};

const FORMAT: cl_image_format =
    cl_image_format { image_channel_order: CL_R, image_channel_data_type: CL_FLOAT };

impl Imaging for Context {
    fn largest_stack(&self) -> Option<Stack> {
        let (mut formats, mut count) = (vec![[0; 2]; 1024], 0);
        // SAFETY: the handles are live, and the driver is told how much it may write.
        unsafe {
            let limit = |which| {
                let limit = read!(self, clGetDeviceInfo(self.device()), which as usize);
                limit.ok().filter(|&limit| limit > 0)
            };
            let largest = Stack {
                count: limit(CL_DEVICE_IMAGE_MAX_ARRAY_SIZE)?,
                height: limit(CL_DEVICE_IMAGE2D_MAX_HEIGHT)?,
                width: limit(CL_DEVICE_IMAGE2D_MAX_WIDTH)?,
            };
            // OpenCL 1.2 promises only formats of four channels.
            let access = CL_MEM_READ_ONLY;
            let kind = CL_MEM_OBJECT_IMAGE2D_ARRAY;
            let len = formats.len() as cl_uint;
            let to = formats.as_mut_ptr().cast();
            let status = raw!(
                self,
                clGetSupportedImageFormats(self.ptr(), access, kind, len, to, &mut count)
            );
            (status == CL_SUCCESS && formats.contains(&[CL_R, CL_FLOAT])).then_some(largest)
        }
    }

    fn alloc_images(&self, Stack { count, height, width }: Stack) -> Result<RawMemory> {
        // SAFETY: the context is live, no host memory is passed, and the descriptor's other fields
        // are zero if they are not used.
        let images = unsafe {
            let shape = cl_image_desc {
                image_type: CL_MEM_OBJECT_IMAGE2D_ARRAY,
                image_width: width,
                image_height: height,
                image_array_size: count,
                ..std::mem::zeroed()
            };
            create!(
                self,
                clCreateImage(self.ptr(), CL_MEM_READ_ONLY, &FORMAT, &shape, null_mut()),
                "allocate {count} images of {width} x {height}"
            )?
        };
        Ok(RawMemory(images as usize))
    }

    unsafe fn copy_to_images(
        &self,
        queue: RawQueue,
        Place { memory, offset }: Place,
        Stack { count, height, width }: Stack,
        to: RawMemory,
        first: usize,
    ) -> Result<()> {
        let origin = [0, 0, first];
        let size = [width, height, count];
        let [queue, from, to] = [queue.ptr(), memory.ptr(), to.ptr()];
        // SAFETY: the caller vouches for the queue and for both ranges. The driver copies the
        // origin and the size during the call.
        unsafe {
            enqueue!(
                self,
                clEnqueueCopyBufferToImage(queue, from, to, offset, origin.as_ptr(), size.as_ptr()),
                "copy {count} images of {width} x {height} to an image array"
            )
        }
    }
}
