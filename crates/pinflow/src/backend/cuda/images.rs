//! Image stacks as layered CUDA arrays, each behind one texture object.

use std::collections::HashMap;
use std::ptr::null;
use std::sync::{Arc, Mutex};

use super::api::*;
use super::context::{Context, Entered};
use super::copy::{Memcpy3d, Side};
use super::status::call;
use crate::Result;
use crate::backend::{Imaging, Place, RawMemory, RawQueue, Stack};
use crate::sync::lock;

#[repr(C)]
#[allow(non_snake_case)]
pub(super) struct ArrayDescriptor {
    pub Width: usize,
    pub Height: usize,
    pub Depth: usize,
    pub Format: CUarray_format,
    pub NumChannels: u32,
    pub Flags: u32,
}

#[repr(C)]
#[derive(Default)]
#[allow(non_snake_case)]
pub(super) struct ResourceDescriptor {
    pub resType: CUresourcetype,
    /// A union, whose first word is the array.
    pub res: [usize; 16],
    pub flags: u32,
}

#[repr(C)]
#[derive(Default)]
#[allow(non_snake_case)]
pub(super) struct TextureDescriptor {
    pub addressMode: [CUaddress_mode; 3],
    pub filterMode: CUfilter_mode,
    /// Flags, mipmap settings and the border's colour. Zeros ask for coordinates in pixels, and a
    /// border of zero.
    pub rest: [u32; 22],
}

pub(super) struct Textures {
    context: Arc<Context>,
    largest: Option<Stack>,
    arrays: Mutex<HashMap<RawMemory, CUarray>>,
}

impl Textures {
    pub fn new(context: Arc<Context>, largest: Stack) -> Self {
        let largest = Some(largest).filter(|largest| largest.count > 0);
        Self { context, largest, arrays: Mutex::default() }
    }

    /// Frees `memory` if it is a stack of images.
    ///
    /// # Safety
    /// No queued work uses it.
    pub unsafe fn free(&self, cuda: &Entered<'_>, memory: RawMemory) -> Option<Result<()>> {
        let array = *lock(&self.arrays).get(&memory)?;
        // SAFETY: both handles are ours, and idle. A retry after a failure skips what is done.
        let free = || unsafe {
            if array != 0 {
                call!(cuda, cuArrayDestroy(array), "free images")?;
                lock(&self.arrays).insert(memory, 0);
            }
            // Held, so that no other thread files a new texture under this number meanwhile.
            let mut arrays = lock(&self.arrays);
            call!(cuda, cuTexObjectDestroy(memory.0), "destroy a texture")?;
            arrays.remove(&memory);
            Ok(())
        };
        Some(free())
    }
}

impl Imaging for Textures {
    fn largest_stack(&self) -> Option<Stack> {
        self.largest
    }

    fn alloc_images(&self, Stack { count, height, width }: Stack) -> Result<RawMemory> {
        let cuda = self.context.enter()?;
        let mut texture = 0;
        let shape = ArrayDescriptor {
            Width: width,
            Height: height,
            Depth: count,
            Format: CU_AD_FORMAT_FLOAT,
            NumChannels: 1,
            Flags: CUDA_ARRAY3D_LAYERED,
        };
        let mut resource =
            ResourceDescriptor { resType: CU_RESOURCE_TYPE_ARRAY, ..Default::default() };
        let sampling = TextureDescriptor {
            addressMode: [CU_TR_ADDRESS_MODE_BORDER; 3],
            filterMode: CU_TR_FILTER_MODE_LINEAR,
            ..Default::default()
        };
        // SAFETY: the descriptors are whole, each call writes one handle, and nothing else knows
        // the new array.
        unsafe {
            let status = cuda.cuArray3DCreate_v2(&mut resource.res[0], &shape);
            let action = format_args!("allocate {count} images of {width} x {height}");
            cuda.check(status, "cuArray3DCreate", action)?;
            let status = cuda.cuTexObjectCreate(&mut texture, &resource, &sampling, null());
            cuda.check(status, "cuTexObjectCreate", format_args!("create a texture"))
                .inspect_err(|_| _ = cuda.cuArrayDestroy(resource.res[0]))?;
        }
        lock(&self.arrays).insert(RawMemory(texture), resource.res[0]);
        Ok(RawMemory(texture))
    }

    unsafe fn copy_to_images(
        &self,
        queue: RawQueue,
        from: Place,
        Stack { count, height, width }: Stack,
        to: RawMemory,
        first: usize,
    ) -> Result<()> {
        let cuda = self.context.enter()?;
        let pitch = width * size_of::<f32>();
        let array = lock(&self.arrays).get(&to).copied().unwrap_or(0);
        let copy = Memcpy3d {
            from: Side::rows(from, pitch, height),
            to: Side { kind: CU_MEMORYTYPE_ARRAY, array, origin: [0, 0, first], ..Side::default() },
            extent: [pitch, height, count],
        };
        // SAFETY: the caller vouches for the stream and for both ranges.
        let status = unsafe { cuda.cuMemcpy3DAsync_v2(&copy, queue.0) };
        let action = format_args!("copy {count} images of {width} x {height} to a texture");
        cuda.check(status, "cuMemcpy3DAsync", action)
    }
}
