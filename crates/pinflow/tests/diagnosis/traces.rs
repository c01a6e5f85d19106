//! What a trace holds, on the device that `PINFLOW_DEVICE` names unless a test needs `host` or `sim`.

use std::thread;
use std::time::Duration;

use pinflow::sim::Sim;
use pinflow::{Api, Device, ErrorKind, Result, Route, Trace};
use serde_json::Value;

use crate::support::{End, Pause, RECORD, RECORDS, SLOW};

struct Timeline(Value);

impl Timeline {
    fn of(trace: Trace) -> Self {
        let mut text = Vec::new();
        trace.write(&mut text).unwrap();
        Self(serde_json::from_slice(&text).unwrap())
    }

    fn events(&self, name: &str) -> Vec<&Value> {
        self.0["traceEvents"].as_array().unwrap().iter().filter(|e| e["name"] == name).collect()
    }

    /// The start and end of each span, in milliseconds and in order.
    fn spans(&self, name: &str) -> Vec<[f64; 2]> {
        let time = |event: &Value, key| event[key].as_f64().unwrap() / 1e3;
        let span = |e: &Value| [time(e, "ts"), time(e, "ts") + time(e, "dur")];
        let mut spans: Vec<_> = self.events(name).into_iter().map(span).collect();
        spans.sort_by(|a, b| a[0].total_cmp(&b[0]));
        spans
    }

    fn bytes(&self, name: &str) -> usize {
        self.events(name).iter().map(|e| e["args"]["bytes"].as_u64().unwrap() as usize).sum()
    }
}

fn copy_through(gpu: &Device) -> Result<pinflow::Report> {
    let pipeline =
        gpu.pipeline().input(End::default()).output(End::default()).route(pinflow::Route::Staged);
    pipeline.chunk(1).run(|step| step.queue.copy(&step.inputs[0], &mut step.outputs[0]))
}

#[test]
fn a_pipeline_shows_every_byte_at_every_stage_and_none_before_its_cause() {
    let gpu = Device::best().unwrap();
    let trace = gpu.trace().unwrap();
    copy_through(&gpu).unwrap();
    let timeline = Timeline::of(trace);
    for stage in ["read", "upload", "download", "drain"] {
        assert_eq!(timeline.bytes(stage), RECORDS * RECORD, "{stage}");
    }
    assert_eq!(timeline.0["otherData"]["spans_left_out"], 0);
    assert_eq!([timeline.spans("step").len(), timeline.spans("kernel").len()], [RECORDS; 2]);
    // The simulator's clock stands still while the host works.
    if gpu.info().api != Api::Sim {
        let first_ends =
            |stage| timeline.spans(stage).iter().map(|s| s[1]).fold(f64::MAX, f64::min);
        assert!(first_ends("read") <= timeline.spans("upload")[0][0]);
        assert!(timeline.spans("step")[0][0] <= timeline.spans("kernel")[0][0]);
    }
}

#[test]
fn plain_transfers_small_copies_and_feeds_appear_and_nothing_from_before() {
    let (gpu, values) = (Device::best().unwrap(), vec![1u8; 1 << 20]);
    gpu.upload(&values).unwrap().wait().unwrap();
    let trace = gpu.trace().unwrap();
    gpu.upload(&values).unwrap().to_vec().unwrap();
    gpu.upload(&values[..16]).unwrap().to_vec().unwrap();
    let mut feed = gpu.feed(End::default()).batch_size(4).route(Route::Staged).start().unwrap();
    feed.try_for_each(|batch| batch?.wait()).unwrap();
    let timeline = Timeline::of(trace);
    assert_eq!(timeline.bytes("upload"), values.len() + 16 + RECORDS * RECORD);
    assert_eq!(timeline.bytes("download"), values.len() + 16);
    assert_eq!(timeline.bytes("read"), RECORDS * RECORD);
    assert!(timeline.bytes("fill") >= values.len());
}

#[test]
fn a_kernel_is_drawn_when_it_ran_and_not_when_it_was_enqueued_or_noticed() {
    let gpu = Device::open("host").unwrap();
    let (queue, x) = (gpu.queue().unwrap(), gpu.upload(&[1u8]).unwrap());
    let (slow, quick) = (Pause::new(&gpu, 5 * SLOW), Pause::new(&gpu, Duration::ZERO));
    let trace = gpu.trace().unwrap();
    slow.launch(&queue, &x).and_then(|()| quick.launch(&queue, &x)).unwrap();
    thread::sleep(20 * SLOW);
    let [first, second] = Timeline::of(trace).spans("kernel")[..] else { panic!("not two spans") };
    let slow = 5e3 * SLOW.as_secs_f64();
    assert!(
        first[1] - first[0] >= slow - 0.01 && first[1] <= second[0] + 0.01,
        "{first:?} {second:?}"
    );
    assert!(second[1] < 3.0 * slow, "{second:?}");
}

#[test]
fn a_threads_name_stays_text() {
    let (gpu, name) = (Device::builder().threads(1).best().unwrap(), "a\"},\\\n\u{1}\u{2028}é");
    let trace = gpu.trace().unwrap();
    let loader = thread::Builder::new().name(name.into());
    loader.spawn(move || drop(gpu.load(End::default()).unwrap())).unwrap().join().unwrap();
    assert!(Timeline::of(trace).events("thread_name").iter().any(|e| e["args"]["name"] == name));
}

#[test]
fn a_device_has_one_trace_at_a_time() {
    let gpu = Device::best().unwrap();
    let first = gpu.trace().unwrap();
    assert_eq!(gpu.trace().unwrap_err().kind(), ErrorKind::InvalidInput);
    copy_through(&gpu).unwrap();
    drop(first);
    assert!(Timeline::of(gpu.trace().unwrap()).spans("upload").is_empty());
}

#[test]
fn a_trace_may_begin_and_end_in_the_middle_of_a_job() {
    for seed in 0..8 {
        let sim = Sim::builder().seed(seed).build();
        let gpu = sim.device_with(&Device::builder().staging(64 << 10)).unwrap();
        let input: Vec<u32> = (0..100_000).collect();
        let (mut output, mut trace, mut uploaded) = (vec![0; input.len()], None, 0);
        let pipeline = gpu.pipeline().input(&input).output(&mut output).chunk(5000);
        let run = pipeline.run(|step| {
            match step.index % 10 {
                1 => trace = Some(gpu.trace()?),
                6 => uploaded += Timeline::of(trace.take().unwrap()).bytes("upload"),
                _ => {}
            }
            step.queue.copy(&step.inputs[0], &mut step.outputs[0])
        });
        run.unwrap();
        assert!(output == input && uploaded > 0 && sim.violations().is_empty(), "seed {seed}");
    }
}

#[test]
fn a_stalled_queue_is_left_out_with_a_notice_and_does_not_hang_the_trace() {
    let sim = Sim::builder().build();
    let gpu = sim.device().unwrap();
    let (queue, x) = (gpu.queue().unwrap(), gpu.upload(&[1u8]).unwrap());
    let (trace, _stall) = (gpu.trace().unwrap(), sim.stall(&queue));
    Pause::new(&gpu, Duration::ZERO).launch(&queue, &x).unwrap();
    assert_eq!(Timeline::of(trace).0["otherData"]["spans_left_out"], 1);
    assert!(gpu.notices()[0].contains("leaves out 1 "));
}

#[test]
fn a_traced_job_survives_any_failing_driver_call_with_a_valid_trace_and_no_leak() {
    for call in (0..).step_by(5) {
        let sim = Sim::builder().build();
        let gpu = sim.device_with(&Device::builder().staging(256 << 10)).unwrap();
        sim.fail_call(call);
        let trace = gpu.trace().or_else(|_| gpu.trace()).unwrap();
        let result = copy_through(&gpu);
        let uploaded = Timeline::of(trace).bytes("upload");
        drop(gpu);
        assert_eq!((sim.violations(), sim.live_handles()), (vec![], vec![]), "call {call}");
        if sim.failed_call().is_none() {
            return assert_eq!(
                (result.unwrap().bytes_uploaded, uploaded),
                (RECORDS * RECORD, RECORDS * RECORD)
            );
        }
    }
}
