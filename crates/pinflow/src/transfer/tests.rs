//! The engine's own faults: a panic at any step, cancelled bytes, a long line, and a straggler.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use super::Engine;
use crate::memory::Mode;
use crate::sim::{Profile, Sim};
use crate::sync::lock;
use crate::{
    DType, Device, ErrorKind, Fill, Hints, Layout, Order, Result, Source, View, Wire, WireChoice,
};

const LEN: usize = 40_000;

/// Sends the start of `ramp` to the device and back.
type RoundTrip = fn(&Device) -> Result<Vec<u32>>;

/// How many more points each engine passes before it panics.
static FUSES: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());

pub(super) fn maybe_panic(engine: &Engine) {
    let mut fuses = lock(&FUSES);
    match fuses.get_mut(&engine.id) {
        Some(0) => {
            fuses.remove(&engine.id);
            drop(fuses);
            std::panic::resume_unwind(Box::new("as asked"));
        }
        Some(left) => *left -= 1,
        None => {}
    }
}

fn ramp() -> Vec<u32> {
    (0..LEN as u32).collect()
}

fn open(sim: &Sim) -> Device {
    sim.device_with(&Device::builder().staging(256 << 10).threads(3)).unwrap()
}

/// Tells whether the job came as far as the panic. The simulator objects if memory that a copy
/// still uses is freed or changed.
fn panic_at(point: usize, profile: Profile, job: RoundTrip) -> bool {
    let sim = Sim::builder().seed(point as u64).profile(profile).build();
    let gpu = open(&sim);
    lock(&FUSES).insert(gpu.engine().id, point);
    let outcome = job(&gpu);
    let struck = lock(&FUSES).remove(&gpu.engine().id).is_none();
    match outcome {
        Ok(values) => assert!(values == ramp()[..values.len()]),
        Err(error) => {
            assert!(struck && error.kind() == ErrorKind::DeviceLost, "{error}");
            assert!(error.to_string().contains("engine panicked: as asked"), "{error}");
        }
    }
    drop(gpu);
    assert_eq!(sim.violations(), [""; 0]);
    struck
}

#[test]
fn a_panic_at_any_step_fails_the_job_and_frees_nothing_that_a_copy_uses() {
    let jobs: [RoundTrip; 7] = [
        |gpu| gpu.upload(&ramp()[..100])?.to_vec(),
        |gpu| gpu.upload(&ramp())?.to_vec(),
        |gpu| Ok(gpu.upload(&gpu.register(ramp()))?.to_pinned()?.to_vec()),
        |gpu| {
            let mut array = gpu.buffer::<u32>(LEN)?;
            drop(array.start_upload(gpu.register(ramp())));
            Ok(array.start_download(vec![0; LEN]).wait()?)
        },
        |gpu| gpu.load_as(ramp(), DType::F64)?.to_vec(),
        |gpu| gpu.load(gpu.pack(&ramp())?)?.to_vec(),
        |gpu| {
            let mut output = vec![0; LEN];
            let pipeline = gpu.pipeline().input(ramp()).output(&mut output).chunk(LEN / 5);
            pipeline.run(|step| step.queue.copy(&step.inputs[0], &mut step.outputs[0]))?;
            Ok(output)
        },
    ];
    for (index, job) in jobs.into_iter().enumerate() {
        for profile in [Profile::Discrete, Profile::Mali] {
            let strikes = |&point: &usize| {
                let (sender, receiver) = mpsc::channel();
                std::thread::spawn(move || sender.send(panic_at(point, profile, job)));
                let ended = receiver.recv_timeout(Duration::from_secs(60));
                ended.unwrap_or_else(|error| panic!("job {index}, point {point}: {error:?}"))
            };
            assert!((0..).take_while(strikes).count() > 1);
        }
    }
}

#[test]
fn bytes_that_were_cancelled_before_they_crossed_are_not_reported() {
    let sim = Sim::builder().build();
    let gpu = open(&sim);
    let values = ramp();
    let stall = sim.stall_uploads();
    let feed = gpu.feed(View::new(&values).shaped(&[2, LEN / 2]).unwrap()).prefetch(20);
    let planned = feed.order(Order::sequential().epochs(10)).run(|mut feed| {
        let planned = feed.report().bytes_uploaded;
        feed.restart(Order::listed([]))?;
        drop(stall);
        let (job, _) = feed.job();
        feed.close();
        let report = gpu.report(&job, 0);
        let crossed = sim.stats().bytes_uploaded;
        assert_eq!([report.bytes_read, report.bytes_uploaded, report.bytes_staged], [crossed; 3]);
        assert_eq!(gpu.traffic().bytes_uploaded, crossed);
        Ok(planned)
    });
    assert!(planned.unwrap() == 40 * LEN && sim.stats().bytes_uploaded <= 128 << 10);
}

#[test]
fn a_long_line_of_transfers_on_one_array_gives_each_a_short_list_to_wait_for() {
    let sim = Sim::builder().build();
    let gpu = open(&sim);
    let queue = gpu.queue().unwrap();
    let mut array = gpu.zeros::<u32>(1).unwrap();
    let stall = sim.stall(&queue);
    queue.submit(array.write(), |_, _| Ok(())).unwrap();
    let round_trip = |value| {
        drop(array.start_upload(vec![value]));
        assert!(array.block().direct_dependencies(Mode::Overwrite).len() == 1);
        array.start_download(vec![0u32])
    };
    let downloads: Vec<_> = (0..2000u32).map(round_trip).collect();
    assert!(!downloads[0].is_done());
    drop(stall);
    assert!(downloads.into_iter().map(|download| download.wait().unwrap()[0]).eq(0..2000));
}

#[test]
fn a_transfer_goes_plain_until_the_device_has_room_for_a_kernel() {
    let sim = Sim::builder().build();
    let gpu = open(&sim);
    let [_, _, probes] = gpu.engine().queues.for_kernels(gpu.driver()).unwrap();
    let stall = Mutex::new(Some(sim.stall_raw(probes.raw())));
    let values: Vec<u16> = (0..20 * LEN).map(|i| (i % 65_521) as u16).collect();
    let mut array = crate::Array::from(gpu.buffer::<u32>(values.len()).unwrap());
    let columns = Layout::new(DType::U16, &[LEN / 2, 40]).unwrap();
    let transposed = View::strided(bytemuck::cast_slice(&values), columns, 0, &[2, LEN as isize]);
    assert_eq!(array.upload(transposed.unwrap()).unwrap().wire, Wire::Plain);

    let makes_room = crate::Serial::new(Layout::of(&values), |range, out| {
        lock(&stall).take_if(|_| range.start > LEN);
        out.put(&values[range])
    });
    let report = array.upload(makes_room).unwrap();
    assert!(report.wire == Wire::AsStored && report.bytes_uploaded > report.bytes_read + 2 * LEN);
    assert!(array.to_vec::<u16>().unwrap() == values && sim.violations().is_empty());
}

/// Memory whose first reader on a worker stops in the middle of its piece, until the gate opens.
struct Straggling<'a> {
    values: &'a [u32],
    has_struck: AtomicBool,
    gate: &'a Mutex<()>,
}

impl Source for Straggling<'_> {
    fn layout(&self) -> Layout {
        Layout::new(DType::U32, &[self.values.len() / LEN, LEN]).unwrap()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let on_worker = std::thread::current().name().is_some_and(|n| n.starts_with("pinflow-c"));
        if on_worker && !self.has_struck.swap(true, SeqCst) {
            out.put(&vec![u32::MAX; range.len() / 2])?;
            drop(lock(self.gate));
            return out.put(&vec![u32::MAX; range.len().div_ceil(2)]);
        }
        out.put(&self.values[range])
    }

    fn hints(&self) -> Hints {
        self.values.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.values.memory(first)
    }
}

#[test]
fn a_feed_goes_on_past_a_worker_that_has_lost_its_core_and_uses_nothing_that_it_wrote() {
    let sim = Sim::builder().build();
    let gpu = sim.device_with(&Device::builder().staging(4 << 20).threads(3)).unwrap();
    let values = Vec::from_iter(0..8 * LEN as u32);
    let gate = Mutex::new(());
    let source = Straggling { values: &values, has_struck: false.into(), gate: &gate };
    let closed = lock(&gate);
    let feed = gpu.feed(&source).batch_size(2).order(Order::sequential().epochs(20));
    let report = feed.run(|mut feed| {
        let _closed = closed;
        while !source.has_struck.load(SeqCst) {
            std::thread::yield_now();
        }
        for (batch, expected) in feed.by_ref().zip(values.chunks(2 * LEN).cycle()) {
            assert!(batch?.to_vec::<u32>()? == expected);
        }
        Ok(feed.report())
    });
    assert_eq!(report.unwrap().bytes_uploaded, 20 * size_of_val(&*values));
    assert_eq!(sim.stats().bytes_uploaded, 20 * size_of_val(&*values));
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn the_plain_parts_of_an_upload_do_not_write_its_array_while_its_kernels_may() {
    let sim = Sim::builder().build();
    sim.allow_one_writer();
    let options = Device::builder().staging(256 << 10).threads(3).wire(WireChoice::Always);
    let gpu = sim.device_with(&options).unwrap();
    let values: Vec<u16> = (0..200 * LEN).map(|i| (i % 65_521) as u16).collect();
    let mut array = gpu.buffer::<u32>(values.len()).unwrap();
    let [kernels, _, _] = gpu.engine().queues.for_kernels(gpu.driver()).unwrap();
    let stall = sim.stall_raw(kernels.raw());
    std::thread::scope(|scope| {
        // Without the order, the landing buffers run out in this time, and a part goes plain.
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(300));
            drop(stall);
        });
        assert_eq!(array.upload(&values).unwrap().wire, Wire::AsStored);
    });
    assert!(array.to_vec().unwrap().into_iter().eq(values.into_iter().map(u32::from)));
    assert_eq!(sim.violations(), [""; 0]);
}
