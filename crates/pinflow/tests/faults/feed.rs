//! Feeds and lent memory: what is registered, when, and what happens if the driver says no.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use pinflow::sim::{Profile, Sim};
use pinflow::{
    Array, Concat, DType, Device, Feed, Fill, Hints, Layout, Order, Position, Queue, Report,
    Result, Route, Source, View,
};

use crate::support::{KIB, assert_clean, assert_ramp, open, ramp, watched};
use crate::sweep::sweep;

/// Elements of a record that is just large enough to be sent directly.
const FRAME: usize = 64 * KIB;

fn frames(values: &[u32], len: usize) -> View<'_> {
    View::new(values).shaped(&[values.len() / len, len]).unwrap()
}

/// Checks every batch of a feed of ramps.
fn consume(mut feed: Feed) -> Result<Report> {
    for batch in &mut feed {
        let batch = batch?;
        let (mut values, len) = (vec![0u32; batch.len()], batch.layout().record().len());
        batch.download(&mut values)?;
        for (record, index) in values.chunks(len).zip(batch.indices()) {
            assert_ramp(record, (index * len) as u32);
        }
    }
    Ok(feed.report())
}

fn registered(gpu: &Device, source: impl Source) -> Result<Report> {
    gpu.feed(source).order(Order::shuffled(1)).route(Route::Registered).run(consume)
}

fn separate_frames(count: usize) -> Concat<Vec<u32>> {
    Concat::stack(ramp(count * FRAME).chunks(FRAME).map(<[u32]>::to_vec)).unwrap()
}

#[test]
fn a_feed_survives_every_fault() {
    sweep(|gpu| gpu.feed(frames(&ramp(20_000), 4000)).batch_size(2).run(consume).map(drop));
}

#[test]
fn a_cached_feed_survives_every_fault() {
    sweep(|gpu| {
        let (values, order) = (ramp(24 * 32), Order::shuffled(0).epochs(2));
        let feed = gpu.feed(frames(&values, 32)).order(order).batch_size(14).cache(12 * 128);
        feed.prefetch(1).run(consume).map(drop)
    });
}

#[test]
fn a_registered_feed_survives_every_fault() {
    sweep(|gpu| {
        let mut feed = gpu.feed(separate_frames(2)).route(Route::Registered).start()?;
        feed.try_for_each(|batch| batch?.wait())
    });
}

#[test]
fn a_cache_is_right_after_a_restart_whichever_call_failed() {
    for call in 0.. {
        let (sim, values) = (Sim::builder().seed(call).build(), ramp(24 * 32));
        let (gpu, order) = (open(&sim).unwrap(), (0..60).map(|i| i * i % 23).collect::<Vec<_>>());
        let feed = gpu.feed(frames(&values, 32)).order(order).batch_size(14).cache(8 * 128);
        let struck = feed.prefetch(1).run(|mut feed| {
            sim.fail_call(call);
            feed.by_ref().for_each(drop);
            if sim.failed_call().is_none() {
                return Ok(false);
            }
            feed.restart(Order::sequential())?;
            consume(feed).map(|_| true)
        });
        if !struck.unwrap() {
            return assert!(call > 10);
        }
    }
}

#[test]
fn a_fed_pipeline_survives_every_fault() {
    sweep(|gpu| {
        let (mut feed, mut output) =
            (gpu.feed(ramp(900)).batch_size(400).start()?, vec![0u32; 900]);
        let pipeline = gpu.pipeline().output(&mut output);
        pipeline
            .run_fed(&mut feed, |step| step.queue.copy(&step.inputs[0], &mut step.outputs[0]))?;
        assert_ramp(&output, 0);
        Ok(())
    });
}

#[test]
fn lent_memory_is_sent_from_where_it_lies_and_unregistered_before_the_scope_ends() {
    let (sim, mut values) = (Sim::builder().build(), ramp(4 * FRAME));
    let gpu = open(&sim).unwrap();
    let report = registered(&gpu, frames(&values, FRAME)).unwrap();
    assert_eq!((report.route, report.bytes_staged), (Route::Registered, 0));
    drop(sim.pin_foreign(&values).expect("it is no longer registered"));

    let mut array = gpu.buffer::<u32>(values.len()).unwrap();
    let up = gpu.with_registered(&values, |values| array.upload(values)).unwrap();
    values.as_mut_slice().fill(0);
    let down = gpu.with_registered_mut(&mut values, |values| array.download(values)).unwrap();
    assert_eq!([up.route, down.route], [Route::Direct; 2]);
    assert_ramp(&values, 0);
    drop((array, gpu));
    assert_clean(&sim);
}

#[test]
fn an_owned_source_is_registered_once_for_all_epochs_and_until_it_is_dropped() {
    let (sim, source) = (Sim::builder().build(), Arc::new(separate_frames(3)));
    let gpu = open(&sim).unwrap();
    let mut feed = gpu.feed(source.clone()).route(Route::Registered).start().unwrap();
    for epoch in 0..3 {
        feed.restart(Order::shuffled(0).only_epoch(epoch)).unwrap();
        assert_eq!(feed.by_ref().map(Result::unwrap).count(), 3);
    }
    assert_eq!((sim.stats().pins, sim.stats().pinned_bytes), (3, 3 * FRAME * 4));
    drop(feed);
    assert_eq!((sim.stats().pinned_bytes, Arc::strong_count(&source)), (0, 1));
}

#[test]
fn when_the_third_of_five_registrations_fails_the_others_are_undone_and_staging_takes_over() {
    let sim = Sim::builder().pin_limit(2 * FRAME * 4).build();
    let gpu = open(&sim).unwrap();
    let feed = gpu.feed(separate_frames(5)).route(Route::Registered).start().unwrap();
    assert!(sim.stats().refused_pins == 1 && sim.stats().pinned_bytes < FRAME * 4);
    let report = consume(feed).unwrap();
    assert!(report.route == Route::Staged && report.reason.contains("refused"), "{report}");
    assert_eq!(gpu.notices().len(), 1);
    drop(gpu);
    assert_clean(&sim);
}

#[test]
fn registered_memory_can_still_be_downloaded_into() {
    for profile in [Profile::Discrete, Profile::PinLimited] {
        let sim = Sim::builder().profile(profile).build();
        let gpu = open(&sim).unwrap();
        let mut values = ramp(3 * FRAME);
        let layout = Layout::new(DType::U32, &[3, FRAME]).unwrap();
        // SAFETY: an empty order reads nothing, and the feed is closed before `values` is dropped.
        #[allow(unsafe_code)]
        let view =
            unsafe { View::from_raw(values.as_ptr().cast(), layout, &[FRAME as isize * 4, 4]) };
        let feed = gpu.feed(view.unwrap()).order(Order::requested()).route(Route::Registered);
        let feed = feed.start().unwrap();
        let report = gpu.zeros::<u32>(3 * FRAME).unwrap().download(&mut values).unwrap();
        assert!(report.route == Route::Direct && values.iter().all(|&value| value == 0));
        feed.close();
        drop(gpu);
        assert_clean(&sim);
    }
}

#[test]
fn memory_that_another_library_pinned_stays_pinned_and_gets_no_second_range() {
    for (part, route) in [(0..4, Route::Direct), (0..1, Route::Staged), (1..2, Route::Staged)] {
        let (sim, values) = (Sim::builder().build(), ramp(4 * FRAME));
        let theirs = &values[part.start * FRAME..part.end * FRAME];
        let _pin = sim.pin_foreign(theirs).unwrap();
        assert_eq!(registered(&open(&sim).unwrap(), frames(&values, FRAME)).unwrap().route, route);
        assert_clean(&sim);
        assert!(sim.pin_foreign(theirs).is_err(), "their registration is gone");
    }
}

#[test]
fn memory_that_is_used_once_is_not_registered_and_the_report_says_why() {
    let gpu = open(&Sim::builder().build()).unwrap();
    let report = gpu.feed(separate_frames(4)).order([2, 0]).run(consume).unwrap();
    assert!(report.route == Route::Staged && report.reason.contains("too few times"), "{report}");
}

#[test]
fn memory_that_others_can_reach_is_never_registered_unasked() {
    let gpu = open(&Sim::builder().build()).unwrap();
    let frames = Arc::new(separate_frames(2));
    let of_references = Concat::new([&*frames]).unwrap();
    for source in [&frames as &dyn Source, &&*frames, &of_references] {
        assert!(!source.owns_memory());
        let report = gpu.feed(source).order(Order::shuffled(0).epochs(3)).run(consume).unwrap();
        assert!(report.route == Route::Staged && report.reason.contains("other code"), "{report}");
    }
}

/// Memory that takes long to copy, as if the threads were few.
struct SlowToCopy(Concat<Vec<u32>>);

impl Source for SlowToCopy {
    fn layout(&self) -> Layout {
        self.0.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        std::thread::sleep(Duration::from_nanos(16 * range.len() as u64));
        self.0.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.0.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.0.memory(first)
    }

    fn owns_memory(&self) -> bool {
        self.0.owns_memory()
    }
}

#[test]
fn reused_memory_that_is_slow_to_stage_is_registered_while_the_feed_runs() {
    let sim = Sim::builder().build();
    let gpu = sim.device_with(&Device::builder().threads(2)).unwrap();
    let frames = Concat::stack(ramp(64 * FRAME).chunks(16 * FRAME).map(<[u32]>::to_vec));
    let feed = gpu.feed(SlowToCopy(frames.unwrap())).order(Order::shuffled(0).epochs(200));
    let ended = feed.run(|mut feed| {
        while feed.report().route != Route::Registered {
            feed.next().expect("it was never registered")?;
        }
        feed.restart(Order::sequential())?;
        consume(feed)
    });
    assert!(ended.unwrap().reason.contains("slower than the link"));
    drop(gpu);
    assert_clean(&sim);
}

fn copy_until_held_back(feed: &mut Feed, queue: &Queue, to: &mut Array) -> Result<()> {
    while feed.wait_timeout(Duration::from_millis(100)) {
        queue.copy(&feed.next().expect("nothing held it back")?.into_array(), to)?;
    }
    Ok(())
}

#[test]
fn a_consumer_that_runs_ahead_of_a_stalled_queue_is_held_back_and_others_are_not() {
    watched("a stalled consumer", || {
        let (sim, values) = (Sim::builder().build(), ramp(50 * 1024));
        let gpu = open(&sim).unwrap();
        let (queue, mut last) = (gpu.queue().unwrap(), gpu.buffer::<u32>(1024).unwrap());
        let feed = || gpu.feed(frames(&values, 1024)).prefetch(2).cache(8 * 4096);
        let ended = feed().run(|mut ahead| {
            let stall = sim.stall(&queue);
            copy_until_held_back(&mut ahead, &queue, &mut last)?;
            assert!(ahead.report().records <= 8);
            assert_eq!(feed().run(consume)?.records, 50);
            drop(stall);
            consume(ahead)
        });
        assert_eq!(ended.unwrap().records, 50);
    });
}

#[test]
fn a_consumer_is_held_back_even_if_every_record_is_cached() {
    watched("a stalled consumer of hits", || {
        let (sim, values) = (Sim::builder().build(), ramp(4 * 1024));
        let gpu = open(&sim).unwrap();
        let (queue, mut last) = (gpu.queue().unwrap(), gpu.buffer::<u32>(1024).unwrap());
        let order = Order::sequential().epochs(25);
        let feed = gpu.feed(frames(&values, 1024)).order(order).prefetch(2).cache(4 * 4096);
        let ended = feed.run(|mut feed| {
            feed.by_ref().take(8).try_for_each(|batch| batch?.wait())?;
            let stall = sim.stall(&queue);
            copy_until_held_back(&mut feed, &queue, &mut last)?;
            assert!(feed.report().records <= 16);
            drop(stall);
            consume(feed)
        });
        assert_eq!(ended.unwrap().cache_hits, 96);
    });
}

#[test]
fn a_short_first_batch_or_order_does_not_make_the_feed_take_all_the_memory() {
    let (sim, values) = (Sim::builder().build(), ramp(161 * 1024));
    let budget = 10 * 16 * 4096;
    let gpu = sim.device_with(&Device::builder().memory(budget)).unwrap();
    let feed = |order| gpu.feed(frames(&values, 1024)).batch_size(16).order(order);
    let epochs = Order::sequential().epochs(3);
    feed(epochs.clone().resume(Position { epoch: 0, offset: 160 })).run(consume).unwrap();
    let restarted = feed(Order::listed([0])).run(|mut feed| {
        feed.restart(epochs)?;
        consume(feed)
    });
    assert!(restarted.unwrap().peak_device_bytes <= budget * 3 / 4);
}

/// How many records of 4 KiB are uploaded but not yet delivered.
fn prefetched(feed: &Feed) -> usize {
    let report = feed.report();
    report.bytes_uploaded / 4096 - report.records
}

#[test]
fn prefetching_recovers_once_kept_batches_are_dropped() {
    let (sim, values) = (Sim::builder().build(), ramp(100 * 1024));
    let gpu = sim.device_with(&Device::builder().memory(12 * 4096)).unwrap();
    let job = gpu.feed(frames(&values, 1024)).prefetch(3).run(|mut feed| {
        let kept = feed.by_ref().take(12).collect::<Result<Vec<_>>>()?;
        assert_eq!(prefetched(&feed), 0);
        drop(kept);
        feed.next().transpose()?;
        assert_eq!(prefetched(&feed), 3);
        consume(feed)
    });
    assert_eq!(job.unwrap().records, 100);
}

#[test]
fn prefetching_recovers_once_another_user_of_the_gpu_has_freed_its_memory() {
    let (sim, values) = (Sim::builder().memory(12 * 4096).build(), ramp(100 * 1024));
    let (gpu, other) = (open(&sim).unwrap(), open(&sim).unwrap());
    let hog = other.buffer::<u8>(11 * 4096).unwrap();
    let job = gpu.feed(frames(&values, 1024)).prefetch(3).run(|mut feed| {
        feed.next().transpose()?;
        assert_eq!(prefetched(&feed), 0);
        drop((hog, other));
        feed.by_ref().take(20).try_for_each(|batch| batch.map(drop))?;
        assert_eq!(prefetched(&feed), 3);
        consume(feed)
    });
    assert_eq!(job.unwrap().records, 100);
}

#[test]
fn a_registration_outlasts_the_transfers_that_found_its_memory_pinned() {
    type Borrower<'a> = &'a mut dyn FnMut();
    type Lender = fn(&Device, &Arc<[u32]>, Borrower<'_>);
    let lenders: [Lender; 2] = [
        |gpu, values, borrower| gpu.with_registered(values, |_| borrower()),
        |gpu, values, borrower| {
            let feed = gpu.feed(frames(values, FRAME)).order(Order::requested());
            let ended = feed.route(Route::Registered).run(|_feed| {
                borrower();
                Ok(())
            });
            ended.unwrap();
        },
    ];
    for lend in lenders {
        watched("an ending registration", move || {
            let (sim, values) = (Sim::builder().build(), Arc::<[u32]>::from(ramp(FRAME)));
            let gpu = open(&sim).unwrap();
            let upload = || {
                let mut array = gpu.buffer::<u32>(FRAME).unwrap();
                (array.start_upload(values.clone()).report().unwrap().route, array)
            };
            let (stall, (sender, uploads)) = (sim.stall_uploads(), mpsc::channel());
            let array = thread::scope(|scope| {
                scope.spawn(|| lend(&gpu, &values, &mut || sender.send(upload()).unwrap()));
                let (route, array) = uploads.recv().unwrap();
                assert_eq!(route, Route::Direct);
                // New transfers are staged from the moment that the registration starts to end.
                while upload().0 == Route::Direct {
                    thread::sleep(Duration::from_millis(1));
                }
                drop(stall);
                array
            });
            assert_ramp(&array.to_vec().unwrap(), 0);
            drop((array, gpu));
            assert_clean(&sim);
        });
    }
}

/// Frames of a ramp, which misbehave once they are told to.
struct Fickle {
    frames: Concat<Vec<u32>>,
    panics: AtomicBool,
    shrinks: AtomicBool,
}

impl Fickle {
    fn new(panics: bool) -> Self {
        Self { frames: separate_frames(4), panics: panics.into(), shrinks: false.into() }
    }
}

impl Source for Fickle {
    fn layout(&self) -> Layout {
        let len = if self.shrinks.load(SeqCst) { FRAME / 2 } else { FRAME };
        Layout::new(DType::U32, &[4, len]).unwrap()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.frames.fill_range(range, out)
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        if first >= 2 * FRAME && self.panics.load(SeqCst) {
            resume_unwind(Box::new("the trap"));
        }
        self.frames.memory(first)
    }
}

#[test]
fn a_source_that_panics_or_changes_shape_as_a_batch_starts_fails_that_batch() {
    for (panics, cause) in [(true, "the trap"), (false, "layout")] {
        let (sim, source) = (Sim::builder().build(), Arc::new(Fickle::new(panics)));
        let feed = open(&sim).unwrap().feed(source.clone()).order(Order::requested());
        let mut feed = feed.cache(4 * FRAME * 4).start().unwrap();
        source.shrinks.store(!panics, SeqCst);
        feed.request(&[3]).unwrap();
        let error = feed.next().unwrap().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");

        source.panics.store(false, SeqCst);
        source.shrinks.store(false, SeqCst);
        feed.restart([3, 3]).unwrap();
        assert_eq!(consume(feed).unwrap().records, 2);
    }
}

#[test]
fn a_source_that_panics_while_it_is_being_registered_is_not_left_registered() {
    let sim = Sim::builder().build();
    let gpu = open(&sim).unwrap();
    let feed = gpu.feed(Fickle::new(true)).route(Route::Registered);
    assert!(catch_unwind(AssertUnwindSafe(|| feed.start())).is_err());
    assert_eq!(sim.stats().pinned_bytes, 0);
}
