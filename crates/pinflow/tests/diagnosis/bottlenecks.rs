//! Each stage is slowed in turn, under each kind of job.

use std::thread::{self, sleep};
use std::time::Duration;

use pinflow::sim::Sim;
use pinflow::{Bottleneck, Device, Hints, Report, Result, Source, Step};

use crate::support::{End, Pause, RECORD, RECORDS, SLOW};

struct Stages {
    gpu: Device,
    source: End,
    kernel: Pause,
    sink: End,
}

impl Stages {
    fn step(&self, step: Step<'_>) -> Result<()> {
        self.kernel.launch(step.queue, &step.inputs[0])?;
        step.queue.copy(&step.inputs[0], &mut step.outputs[0])
    }
}

/// Runs `job` once for each of `stages`, with that stage slow, and expects it named.
fn expect_named(stages: &[Bottleneck], job: impl Fn(&Stages) -> Result<Report> + Sync) {
    for &slow in stages {
        let pause = |stage| if slow == stage { SLOW } else { Duration::ZERO };
        let sim = Sim::builder().build();
        // One worker, which the slow end keeps from the other.
        let builder = Device::builder().threads(2).staging(1 << 20);
        let is_link = slow == Bottleneck::Link;
        let gpu = if is_link { sim.device_with(&builder) } else { builder.open("host") }.unwrap();
        let stages = Stages {
            source: End {
                pause: pause(Bottleneck::Source) + pause(Bottleneck::CpuCopy),
                hints: Hints::new().with_in_memory(slow != Bottleneck::Source),
            },
            kernel: Pause::new(&gpu, pause(Bottleneck::Kernel)),
            sink: End { pause: pause(Bottleneck::Sink), ..End::default() },
            gpu,
        };
        let stall = sim.stall_uploads();
        let report = thread::scope(|scope| {
            let job = scope.spawn(|| job(&stages));
            while is_link && sim.stats().bytes_uploaded == 0 && !job.is_finished() {
                sleep(Duration::from_millis(1));
            }
            sleep(pause(Bottleneck::Link) * RECORDS as u32);
            drop(stall);
            job.join().unwrap().unwrap()
        });
        assert_eq!(report.bottleneck, slow, "{report}");
    }
}

const ALL: &[Bottleneck] = {
    use Bottleneck::*;
    &[Source, CpuCopy, Link, Kernel, Sink]
};

#[test]
fn a_pipeline_names_whichever_stage_is_slow() {
    expect_named(ALL, |s| {
        s.gpu.pipeline().input(s.source).output(s.sink).chunk(1).run(|step| s.step(step))
    });
}

#[test]
fn a_pipeline_that_a_feed_drives_names_whichever_stage_is_slow() {
    expect_named(ALL, |s| {
        let mut feed = s.gpu.feed(s.source).batch_size(1).prefetch(2).start()?;
        s.gpu.pipeline().output(s.sink).run_fed(&mut feed, |step| s.step(step))
    });
}

#[test]
fn a_feed_names_whichever_stage_is_slow_though_it_sees_no_kernel() {
    expect_named(&ALL[..4], |s| {
        let (queue, mut feed) =
            (s.gpu.queue()?, s.gpu.feed(s.source).batch_size(1).prefetch(2).start()?);
        for batch in &mut feed {
            s.kernel.launch(&queue, &*batch?)?;
        }
        queue.wait().map(|()| feed.report())
    });
}

#[test]
fn a_consumer_that_is_slow_on_the_host_counts_as_the_kernel() {
    expect_named(&[Bottleneck::Kernel], |s| {
        let mut feed = s.gpu.feed(s.source).batch_size(1).start()?;
        feed.by_ref().try_for_each(|batch| batch.map(|_| sleep(SLOW)))?;
        Ok(feed.report())
    });
    expect_named(&[Bottleneck::Kernel], |s| {
        s.gpu.pipeline().input(s.source).chunk(1).run(|_| {
            sleep(SLOW);
            Ok(())
        })
    });
}

#[test]
fn pushed_frames_blame_a_slow_producer_and_not_the_kernels_that_ended_meanwhile() {
    use Bottleneck::*;
    expect_named(&[Source, Kernel, Sink], |s| {
        let (frame, pipeline) = (s.source.layout().record(), s.gpu.pipeline().output(s.sink));
        pipeline.chunk(1).run_pushed(
            frame,
            |step| s.step(step),
            |frames| {
                (0..RECORDS).try_for_each(|_| {
                    sleep(s.source.pause);
                    frames.push([7u8; RECORD])
                })
            },
        )
    });
}

#[test]
fn a_plain_transfer_names_its_slow_end() {
    use Bottleneck::*;
    expect_named(&[Source, CpuCopy], |s| s.gpu.buffer::<u8>(RECORDS * RECORD)?.upload(s.source));
    expect_named(&[Sink], |s| s.gpu.zeros::<u8>(RECORDS * RECORD)?.download(s.sink));
}
