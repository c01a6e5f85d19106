//! All tensors to a device in one pass.
//!
//! One load alone leaves the workers or the link idle while it allocates, starts and ends. So a few
//! run at once and fill each other's gaps. Small tensors have a lane of their own: however many lie
//! side by side, the large ones keep streaming. Each lane goes through the files in order.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use pinflow::{Array, DType, Device, Error, Result};

use super::Tensors;
use crate::Dataset;
use crate::file::excerpt;

/// Below this size, a load's fixed cost is larger than its copy.
const SMALL: usize = 1 << 20;
const LARGE_AT_ONCE: usize = 3;

impl Tensors {
    /// Copies every tensor to an array of its own, and gives them in the order of [`Tensors::iter`].
    ///
    /// It returns once the files have been read. Every later use waits for the last bytes.
    pub fn load(&self, device: &Device) -> Result<Vec<(String, Array)>> {
        self.load_with(None, |tensor, dtype| device.load_as(tensor, dtype))
    }

    /// Like [`Tensors::load`], converting floats of 16 bits or more to `dtype` on the way.
    ///
    /// Indices, masks and quantised weights keep their types.
    pub fn load_as(&self, device: &Device, dtype: DType) -> Result<Vec<(String, Array)>> {
        self.load_with(Some(dtype), |tensor, dtype| device.load_as(tensor, dtype))
    }

    /// Like [`Tensors::load_as`] if there is a type for the `floats`, with `load` in the place of
    /// [`Device::load_as`]: to watch the progress, say, or to stop early.
    ///
    /// It is called for several tensors at once, on this thread and a few others.
    pub fn load_with(
        &self,
        floats: Option<DType>,
        load: impl Fn(&Dataset, DType) -> Result<Array> + Sync,
    ) -> Result<Vec<(String, Array)>> {
        let (small, large) = (0..self.len()).partition(|&i| self.tensors[i].1.stored_bytes < SMALL);
        let (small, large) = (Lane::new(small), Lane::new(large));
        let failure = OnceLock::<Error>::new();
        let work = |own: &Lane, other: &Lane| {
            let mut loaded = Vec::new();
            while failure.get().is_none()
                && let Some(position) = own.next().or_else(|| other.next())
            {
                let (name, tensor) = &self.tensors[position];
                match load(tensor, on_device(tensor.layout.dtype(), floats)) {
                    Ok(array) => loaded.push((position, array)),
                    Err(error) => {
                        let (name, path) = (excerpt(name), self.path.display());
                        failure.get_or_init(|| error.context(format_args!("{name} of {path}")));
                    }
                }
            }
            loaded
        };
        let mut loaded = thread::scope(|scope| {
            // Should no thread start, this one does everything.
            let start = |_| {
                let thread = thread::Builder::new().name("pinflow-load".into());
                thread.spawn_scoped(scope, || work(&large, &small)).ok()
            };
            let threads: Vec<_> = (0..LARGE_AT_ONCE.min(large.len())).filter_map(start).collect();
            let mut loaded = work(&small, &large);
            for thread in threads {
                loaded
                    .extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            loaded
        });
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }
        loaded.sort_unstable_by_key(|&(position, _)| position);
        Ok(loaded.into_iter().map(|(i, array)| (self.tensors[i].0.clone(), array)).collect())
    }
}

fn on_device(stored: DType, floats: Option<DType>) -> DType {
    floats.filter(|_| stored.is_float() && stored.is_convertible()).unwrap_or(stored)
}

/// Positions of tensors, each handed out once.
struct Lane {
    positions: Vec<usize>,
    taken: AtomicUsize,
}

impl Lane {
    fn new(positions: Vec<usize>) -> Self {
        Self { positions, taken: AtomicUsize::new(0) }
    }

    fn len(&self) -> usize {
        self.positions.len()
    }

    fn next(&self) -> Option<usize> {
        self.positions.get(self.taken.fetch_add(1, Ordering::Relaxed)).copied()
    }
}
