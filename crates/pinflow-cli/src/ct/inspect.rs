//! Looks at a volume on its way to the file, so that it is never held in host memory.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use pinflow::{DType, Drain, Layout, Sink};
use pinflow_ct::rabbitct::Reference;
use pinflow_formats::Output;

use super::preview::Preview;

/// The volume's file, and whatever else looks at the voxels on their way there.
pub struct Inspected<'a> {
    to: &'a Output,
    pub preview: Option<Preview>,
    pub reference: Option<Reference>,
    pub not_finite: AtomicUsize,
    /// Whether any voxel is other than zero.
    pub any_value: AtomicBool,
}

impl<'a> Inspected<'a> {
    pub fn new(to: &'a Output, preview: Option<Preview>, reference: Option<Reference>) -> Self {
        Self { to, preview, reference, not_finite: 0.into(), any_value: false.into() }
    }
}

impl Sink for Inspected<'_> {
    fn layout(&self) -> Layout {
        self.to.layout()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> pinflow::Result<()> {
        from.write(DType::F32, range.len(), |offset, bytes| {
            let first = range.start + offset / size_of::<f32>();
            let voxels: &[f32] = &bytemuck::try_cast_slice(bytes)
                .map_or_else(|_| Cow::Owned(bytemuck::pod_collect_to_vec(bytes)), Cow::Borrowed);
            self.not_finite.fetch_add(voxels.iter().filter(|v| !v.is_finite()).count(), Relaxed);
            self.any_value.fetch_or(voxels.iter().any(|&v| v != 0.0), Relaxed);
            self.preview.iter().for_each(|preview| preview.gather(first, voxels));
            self.reference.iter().try_for_each(|reference| reference.compare(first, voxels))?;
            pinflow::write_from(self.to, first, voxels)
        })
    }
}
