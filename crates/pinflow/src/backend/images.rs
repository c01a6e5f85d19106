//! The backend interface for stacks of 2-D images, which kernels read through the texture hardware.

use super::{Place, RawMemory, RawQueue};
use crate::Result;

/// The size of a stack of float32 images. No side is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stack {
    pub count: usize,
    pub height: usize,
    pub width: usize,
}

/// What a driver does for image stacks. A stack's handle is the one that a kernel takes.
pub(crate) trait Imaging {
    /// The most on each side, if the device has images at all.
    fn largest_stack(&self) -> Option<Stack>;

    /// A stack within those limits, of unspecified content. No room is `OutOfMemory`.
    fn alloc_images(&self, stack: Stack) -> Result<RawMemory>;

    /// Enqueues a copy of the whole images `part`, which lie at `from` without gaps, to the
    /// positions from `first` on.
    unsafe fn copy_to_images(
        &self,
        queue: RawQueue,
        from: Place,
        part: Stack,
        to: RawMemory,
        first: usize,
    ) -> Result<()>;
}
