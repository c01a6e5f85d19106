//! A source, sink or step that fails or panics midway ends its job, and harms nothing else.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pinflow::sim::{Profile, Sim};
use pinflow::{
    DType, Device, Drain, Error, ErrorKind, Fill, Hints, Layout, Pending, Result, Serial,
    SerialSink, Sink, Source,
};

use crate::support::{LEN, assert_clean, assert_ramp, open, ramp, watched};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Manner {
    Fails,
    Panics,
    /// With a payload that panics again when it is dropped.
    PanicsTwice,
}

/// A source and sink that goes wrong at one element.
#[derive(Clone, Copy, Debug)]
struct Trap {
    at: usize,
    manner: Manner,
    serial: bool,
}

#[derive(Debug)]
struct Bomb;

impl fmt::Display for Bomb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the bomb")
    }
}

impl std::error::Error for Bomb {}

impl Drop for Bomb {
    fn drop(&mut self) {
        resume_unwind(Box::new("again"));
    }
}

impl Trap {
    fn spring(&self, range: &Range<usize>) -> Result<()> {
        // `resume_unwind` is a panic that prints nothing.
        match self.manner {
            _ if !range.contains(&self.at) => Ok(()),
            Manner::Fails => Err(Error::callback("the trap")),
            Manner::Panics => resume_unwind(Box::new("the trap")),
            Manner::PanicsTwice => resume_unwind(Box::new(Bomb)),
        }
    }

    #[track_caller]
    fn assert_caused<T>(&self, outcome: Result<T>) {
        let error = outcome.err().expect("the failure was swallowed");
        let cause = if self.manner == Manner::PanicsTwice { "panicked" } else { "the trap" };
        assert!(error.to_string().contains(cause), "{error}");
    }
}

impl Source for Trap {
    fn layout(&self) -> Layout {
        Layout::new(DType::U32, &[LEN]).unwrap()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.spring(&range)?;
        out.put(&vec![0u32; range.len()])
    }

    fn hints(&self) -> Hints {
        Hints::new().with_serial(self.serial)
    }
}

impl Sink for Trap {
    fn layout(&self) -> Layout {
        Source::layout(self)
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        self.spring(&range)?;
        from.take(&mut vec![0u32; range.len()])
    }

    fn hints(&self) -> Hints {
        Source::hints(self)
    }
}

/// Runs `job` with every kind of trap, and checks that the device is as good as new afterwards.
fn with_every_trap(job: fn(&Device, Trap)) {
    for &profile in Profile::ALL {
        for manner in [Manner::Fails, Manner::Panics, Manner::PanicsTwice] {
            for (seed, at) in (0..LEN).step_by(LEN / 5).chain([LEN - 1]).enumerate() {
                for serial in [false, true] {
                    let trap = Trap { at, manner, serial };
                    watched(&format!("{trap:?} on {profile}"), move || {
                        let sim = Sim::builder().seed(seed as u64).profile(profile).build();
                        let gpu = open(&sim).unwrap();
                        job(&gpu, trap);
                        assert_ramp(&gpu.upload(&ramp(LEN)).unwrap().to_vec().unwrap(), 0);
                        drop(gpu);
                        assert_clean(&sim);
                    });
                }
            }
        }
    }
}

#[test]
fn a_failed_upload_poisons_its_array_until_that_is_overwritten() {
    with_every_trap(|gpu, trap| {
        let mut array = gpu.buffer::<u32>(LEN).unwrap();
        trap.assert_caused(array.upload(trap));
        assert_eq!(array.to_vec().unwrap_err().kind(), ErrorKind::Poisoned);
        array.upload(ramp(LEN)).unwrap();
        assert_ramp(&array.to_vec().unwrap(), 0);
    });
}

#[test]
fn a_failed_download_leaves_its_array_valid() {
    with_every_trap(|gpu, trap| {
        let array = gpu.upload(&ramp(LEN)).unwrap();
        trap.assert_caused(array.download(trap));
        assert_ramp(&array.to_vec().unwrap(), 0);
    });
}

#[test]
fn a_pipeline_ends_with_the_error_of_its_source_or_sink() {
    with_every_trap(|gpu, trap| {
        let copy = |step: pinflow::Step<'_>| step.queue.copy(&step.inputs[0], &mut step.outputs[0]);
        let (pipeline, mut output) = (|| gpu.pipeline().chunk(LEN / 7), vec![0u32; LEN]);
        trap.assert_caused(pipeline().input(trap).output(&mut output).run(copy));
        trap.assert_caused(gpu.pipeline().chunk(LEN / 7).input(ramp(LEN)).output(trap).run(copy));
    });
}

#[test]
fn a_step_that_fails_or_panics_with_work_queued_ends_its_pipeline() {
    with_every_trap(|gpu, trap| {
        let (input, mut output) = (gpu.register(ramp(LEN)), gpu.pinned::<u32>(LEN).unwrap());
        let pipeline = gpu.pipeline().input(&input).output(&mut output).chunk(LEN / 7);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pipeline.run(|step| {
                let arrays = (step.inputs[0].read(), step.outputs[0].overwrite());
                step.queue.submit(arrays, |stream, (x, y)| {
                    stream.copy(x, y, pinflow::Region::new(x.len()))?;
                    trap.spring(&step.records)
                })
            })
        }));
        // The step runs on the caller's thread, so its panic stays a panic.
        assert_eq!(outcome.is_err(), trap.manner != Manner::Fails);
        outcome.map_or_else(std::mem::forget, |result| trap.assert_caused(result));
    });
}

#[test]
fn a_waker_may_wait_for_a_transfer_that_ends_together_with_its_own() {
    struct WaitsFor(Pending<Vec<u32>>, mpsc::Sender<bool>);

    impl Wake for WaitsFor {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.wait_timeout(Duration::from_secs(5))).unwrap();
        }
    }

    let sim = Sim::builder().build();
    let gpu = open(&sim).unwrap();
    let (queue, mut array) = (gpu.queue().unwrap(), gpu.zeros::<u32>(4).unwrap());
    let _stall = sim.stall(&queue);
    queue.submit(array.write(), |_, _| Ok(())).unwrap();
    let [mut first, second] = [(); 2].map(|()| array.start_download(vec![0u32; 4]));
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(WaitsFor(second, sender)));
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
    // Only an event's first poll is a counted call. With that made, the loss needs one of ours.
    assert!(!first.wait_timeout(Duration::from_millis(1)));
    sim.lose_device_at(0);
    assert_eq!(gpu.queue().unwrap_err().kind(), ErrorKind::DeviceLost);
    let second_ended = woken.recv_timeout(Duration::from_secs(60)).expect("nothing was woken");
    assert!(second_ended, "the second transfer waited for the first one's waker");
}

#[test]
fn an_error_that_panics_when_dropped_unwinds_through_nothing() {
    // The last share in the error is the engine's, and goes with the array's block.
    let gpu = open(&Sim::builder().build()).unwrap();
    let layout = Layout::new(DType::U32, &[LEN]).unwrap();
    let error = gpu.load(Serial::new(layout, |_, _| Err(Error::callback(Bomb)))).unwrap_err();
    assert!(error.payload::<Bomb>().is_some());
    drop(error);
    assert_ramp(&gpu.upload(&ramp(LEN)).unwrap().to_vec().unwrap(), 0);
}

#[test]
fn a_log_subscriber_that_panics_unwinds_through_no_transfer() {
    use tracing::{Event, Metadata, Subscriber, span};

    struct Broken(ThreadId, mpsc::Sender<()>);
    impl Subscriber for Broken {
        fn event(&self, _: &Event<'_>) {
            if thread::current().id() == self.0 && self.1.send(()).is_ok() {
                resume_unwind(Box::new("the log is closed"));
            }
        }
        fn enabled(&self, _: &Metadata<'_>) -> bool {
            true
        }
        fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
            span::Id::from_u64(1)
        }
        fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
        fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
        fn enter(&self, _: &span::Id) {}
        fn exit(&self, _: &span::Id) {}
    }
    let (events, heard) = mpsc::channel();
    // Global, because `tracing` may overlook a thread's own subscriber while other threads log.
    tracing::subscriber::set_global_default(Broken(thread::current().id(), events)).unwrap();
    let gpu = open(&Sim::builder().pin_limit(0).build()).unwrap();
    assert_ramp(&gpu.upload(&ramp(LEN)).unwrap().to_vec().unwrap(), 0);
    assert!(gpu.notices().len() == 1 && heard.try_recv().is_ok());
}

#[test]
fn a_serial_source_or_sink_is_not_called_after_it_has_failed() {
    for &profile in Profile::ALL {
        let gpu = open(&Sim::builder().profile(profile).build()).unwrap();
        let layout = Layout::new(DType::U32, &[4]).unwrap();
        let mut starts = Vec::new();
        // The first call fails only after the later chunks have been started.
        let (stepped, all_stepped) = mpsc::channel::<()>();
        let calls = &mut starts;
        let sink = SerialSink::new(layout.clone(), move |range, _| {
            calls.push(range.start);
            all_stepped.recv().ok();
            Err(Error::callback("the disk is full"))
        });
        let mut stepped = Some(stepped);
        let outcome = gpu.pipeline().input(ramp(4)).output(sink).chunk(1).run(|step| {
            stepped.take_if(|_| step.index == 3);
            step.queue.copy(&step.inputs[0], &mut step.outputs[0])
        });
        assert!(outcome.unwrap_err().to_string().contains("the disk is full"));
        assert_eq!(starts, [0], "{profile}");

        let mut starts = Vec::new();
        let source = Serial::new(layout, |range, out| {
            starts.push(range.start);
            if starts.len() == 1 { Err(Error::callback("not yet")) } else { out.put(&[7u32]) }
        });
        let delivered = gpu.feed(source).prefetch(4).run(|mut feed| {
            assert!(feed.next().unwrap().unwrap_err().to_string().contains("not yet"));
            feed.restart([3])?;
            feed.next().unwrap()?.into_array().to_vec::<u32>()
        });
        assert_eq!((delivered.unwrap(), starts), (vec![7], vec![0, 3]), "{profile}");
    }
}
