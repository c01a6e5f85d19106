//! pinflow itself, with one of its waits taken out, is caught.
//!
//! Each place that waits for the device has a switch that exists only in this crate's unit tests.
//! Each job below passes with the switch off, and must not with it on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::sim::Sim;
use crate::{Buffer, DType, Device, Grid, KernelSource, Layout, Queue, Result};

/// What pinflow waits for, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// A queue, for another queue's use of an array.
    OtherQueue,
    /// A submission, for a transfer to be in its queue.
    Staging,
    /// A transfer, for the earlier uses of its array.
    EarlierUse,
    /// A small transfer, for the same.
    SmallCopy,
    /// A staging slot, for its copy.
    Slot,
    /// A free, for the uses of its block.
    Free,
    /// The end of a borrow, for the same.
    Borrow,
    /// A pipeline, for the work of its steps.
    Steps,
    /// A submission, for its own work, when no event could be recorded.
    Unrecorded,
}

const LARGE: usize = 1 << 20;

struct Trial {
    sim: Sim,
    gpu: Device,
    queues: [Queue; 2],
    omitted: bool,
}

impl Trial {
    /// An array that the first queue has yet to zero.
    fn busy(&self, len: usize) -> Result<Buffer<u8>> {
        let mut array = self.gpu.buffer(len)?;
        self.zero(&mut array).map(|()| array)
    }

    fn zero(&self, array: &mut crate::Array) -> Result<()> {
        self.queues[0].submit(array.overwrite(), |stream, all| stream.zero(all))
    }

    fn read_on_second_queue(&self, array: &Buffer<u8>) -> Result<bool> {
        self.queues[1].copy(array, &mut *self.gpu.buffer::<u8>(array.len())?).map(|()| true)
    }
}

/// `job` tells whether its result is right.
fn assert_needed(wait: Wait, job: fn(&Trial) -> Result<bool>) {
    for omitted in [false, true] {
        let sim = Sim::builder().build();
        let gpu = sim.device_with(&Device::builder().staging(LARGE / 4)).unwrap();
        if omitted {
            gpu.driver().omitted.set(wait).unwrap();
        }
        let trial = Trial { queues: [(); 2].map(|()| gpu.queue().unwrap()), sim, gpu, omitted };
        let (outcome, violations) = (job(&trial), trial.sim.violations());
        if omitted {
            assert!(!violations.is_empty() || matches!(outcome, Ok(false)), "{outcome:?}");
        } else {
            assert!(outcome.unwrap() && violations.is_empty(), "{violations:?}");
        }
    }
}

#[test]
fn a_queue_must_wait_for_another() {
    assert_needed(Wait::OtherQueue, |t| t.read_on_second_queue(&t.busy(16)?));
}

#[test]
fn a_submission_must_wait_for_staging() {
    assert_needed(Wait::Staging, |t| {
        // With the wait in place, the stall would hold up this thread too.
        let _stall = t.omitted.then(|| t.sim.stall(&t.queues[0]));
        let mut array = t.busy(LARGE)?;
        let _upload = array.start_upload(vec![1u8; LARGE]);
        t.read_on_second_queue(&array)
    });
}

#[test]
fn a_download_must_wait_for_the_last_write() {
    assert_needed(Wait::EarlierUse, |t| Ok(t.busy(LARGE)?.to_vec()? == vec![0; LARGE]));
}

#[test]
fn an_upload_must_wait_for_the_last_read() {
    assert_needed(Wait::EarlierUse, |t| {
        let mut array = t.gpu.buffer::<u8>(LARGE)?;
        t.read_on_second_queue(&array)?;
        array.upload(vec![1u8; LARGE]).map(|_| true)
    });
}

#[test]
fn a_small_download_must_wait_for_the_last_write() {
    assert_needed(Wait::SmallCopy, |t| Ok(t.busy(16)?.to_vec()? == [0; 16]));
}

#[test]
fn a_slot_must_wait_for_its_copy() {
    assert_needed(Wait::Slot, |t| {
        let values: Vec<u32> = (0..LARGE as u32 / 4).collect();
        Ok(t.gpu.upload(&values)?.to_vec()? == values)
    });
}

#[test]
fn a_free_must_wait_for_the_last_use() {
    assert_needed(Wait::Free, |t| {
        drop(t.busy(16)?);
        t.gpu.trim();
        Ok(true)
    });
}

#[test]
fn the_end_of_a_borrow_must_wait_for_the_last_use() {
    assert_needed(Wait::Borrow, |t| {
        let (raw, layout) = (t.sim.backend(), Layout::new(DType::U8, &[16])?);
        let memory = raw.alloc(16)?;
        // SAFETY: the memory holds the layout, and the simulator catches its early free.
        unsafe {
            t.zero(&mut t.gpu.borrow_array(memory.0 as _, layout)?)?;
            raw.free(memory).map(|()| true)
        }
    });
}

#[test]
fn a_pipeline_must_wait_for_its_steps() {
    assert_needed(Wait::Steps, |t| {
        let ran = Arc::new(AtomicBool::new(false));
        let flag = ran.clone();
        let kernel = t.gpu.kernel(&KernelSource::new("flag").host(move |_| {
            flag.store(true, Ordering::SeqCst);
            Ok(())
        }))?;
        t.gpu.pipeline().input([0u8; 16]).run(|step| {
            // SAFETY: the kernel has no arguments.
            step.queue
                .submit((), |stream, ()| unsafe { stream.launch(&kernel, Grid::linear(1), &[]) })
        })?;
        Ok(ran.load(Ordering::SeqCst))
    });
}

#[test]
fn work_with_no_event_must_be_waited_for_at_once() {
    assert_needed(Wait::Unrecorded, |t| {
        let mut array = t.gpu.buffer::<u8>(16)?;
        t.sim.fail_call(1);
        t.zero(&mut array)?;
        assert_eq!(t.sim.failed_call(), Some("record"));
        t.read_on_second_queue(&array)
    });
}
