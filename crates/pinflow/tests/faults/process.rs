//! Fork and exit, with work in flight.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::mpsc;

use pinflow::sim::Sim;
use pinflow::{DType, Device, Layout, Result, Serial};

use crate::support::{LEN, MIB, assert_clean, assert_ramp, open, ramp, watched};

/// Forks. The child runs `child` on its copy of `state` and exits; the parent gets `state` back
/// once the child has succeeded.
fn in_child<S>(state: S, child: impl FnOnce(S)) -> S {
    // SAFETY: the child uses only pinflow and the allocator, and leaves by `_exit`.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| child(state))).is_err().into());
        }
        let mut status = -1;
        libc::waitpid(pid, &mut status, 0);
        assert_eq!(status, 0, "the child failed, or hung");
    }
    state
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>) {
    assert!(outcome.err().is_some_and(|error| error.to_string().contains("forked")));
}

#[test]
fn a_child_forked_during_a_transfer_gets_errors_and_the_parent_its_data() {
    let sim = Sim::builder().build();
    let gpu = open(&sim).unwrap();
    let (queue, mut array) = (gpu.queue().unwrap(), gpu.buffer::<u32>(LEN).unwrap());
    let output = gpu.pinned::<u32>(LEN).unwrap();
    let stall = sim.stall_uploads();
    let (upload, download) = (array.start_upload(ramp(LEN)), array.start_download(output));

    let state = (gpu, queue, array, upload, download);
    let (gpu, queue, array, upload, download) =
        in_child(state, |(gpu, queue, mut array, upload, download)| {
            assert_refused(upload.wait().map_err(Into::into));
            assert_refused(array.to_vec());
            assert_refused(array.wait());
            assert_refused(queue.submit(array.write(), |_, _| Ok(())));
            assert_refused(queue.wait());
            assert_refused(gpu.upload(&[1u8]));
            assert_refused(gpu.pinned::<u8>(1));
            gpu.trim();
            drop((download, array, queue, gpu));
            let own = Device::open("host").unwrap();
            assert_ramp(&own.upload(&ramp(MIB)).unwrap().to_vec().unwrap(), 0);
        });

    drop(stall);
    assert_ramp(&upload.wait().unwrap(), 0);
    assert_ramp(&download.wait().unwrap(), 0);
    drop((array, queue, gpu));
    assert_clean(&sim);
}

#[test]
fn a_child_cannot_finish_its_parents_pipeline() {
    let sim = Sim::builder().build();
    let gpu = open(&sim).unwrap();
    let (open_gate, gate) = mpsc::channel::<()>();
    let slow = Serial::new(Layout::new(DType::U8, &[2]).unwrap(), move |range, out| {
        _ = gate.recv();
        out.put(&vec![0u8; range.len()])
    });
    let pipeline = gpu.pipeline().input(slow).chunk(2);
    let mut frames = pipeline.start(Layout::new(DType::U8, &[1]).unwrap(), |_| Ok(())).unwrap();
    frames.push([1u8]).unwrap();
    let (open_gate, frames) =
        in_child((open_gate, frames), |(_gate, frames)| assert_refused(frames.finish()));
    drop(open_gate);
    assert_eq!(frames.finish().unwrap().records, 1);
}

#[test]
fn a_process_exits_at_once_with_work_in_flight() {
    const NAME: &str = "process::a_process_exits_at_once_with_work_in_flight";
    const STATUS: i32 = 42;
    if std::env::var_os("PINFLOW_TEST_EXIT").is_some() {
        let sim = Sim::builder().build();
        let _stall = sim.stall_uploads();
        let _in_flight = [open(&sim).unwrap(), Device::best().unwrap()].map(|gpu| {
            let mut array = gpu.buffer::<u32>(8 * MIB).unwrap();
            let (input, output) = (vec![1u32; 8 * MIB], vec![0u32; 8 * MIB]);
            (array.start_upload(input), array.start_download(output), array)
        });
        std::process::exit(STATUS);
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", NAME]).env("PINFLOW_TEST_EXIT", "1");
    let output = watched("exit", move || child.output().unwrap());
    assert_eq!(output.status.code(), Some(STATUS), "{output:?}");
}
