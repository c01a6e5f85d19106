//! Ends and kernels that take as long as they are told. They sleep, so load barely changes them.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use pinflow::{Array, DType, Device, Drain, Fill, Grid, Hints, Kernel, KernelSource, Layout};
use pinflow::{Queue, Result, Sink, Source};

pub const RECORDS: usize = 12;
pub const RECORD: usize = 1024;
/// What a slow stage takes for a record. The others take microseconds.
pub const SLOW: Duration = Duration::from_millis(80);

/// A source and a sink, which pauses once a call.
#[derive(Clone, Copy, Default)]
pub struct End {
    pub pause: Duration,
    pub hints: Hints,
}

impl Source for End {
    fn layout(&self) -> Layout {
        Layout::new(DType::U8, &[RECORDS, RECORD]).unwrap()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        sleep(self.pause);
        out.put(&vec![7u8; range.len()])
    }

    fn hints(&self) -> Hints {
        self.hints
    }
}

impl Sink for End {
    fn layout(&self) -> Layout {
        Source::layout(self)
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        sleep(self.pause);
        from.take(&mut vec![0u8; range.len()])
    }
}

/// A kernel for `host` and `sim`.
pub struct Pause(Kernel);

impl Pause {
    pub fn new(gpu: &Device, pause: Duration) -> Self {
        let source = KernelSource::new("pause").host(move |_| {
            sleep(pause);
            Ok(())
        });
        Self(gpu.kernel(&source).unwrap())
    }

    pub fn launch(&self, queue: &Queue, on: &Array) -> Result<()> {
        // SAFETY: the kernel touches nothing.
        queue.submit(on.read(), |stream, x| unsafe {
            stream.launch(&self.0, Grid::linear(1), &[x.into()])
        })
    }
}
