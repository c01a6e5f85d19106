//! Two devices in one process share the pinned budget and the workers.

use std::ops::Range;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use pinflow::{Api, DType, Device, DeviceBuilder, Fill, Layout, Result, Route, Source};
use pinflow::{Report, pinned_usage};

use super::{MIB, Positions, turn};

/// The device that `SECOND_DEVICE` names, or else `first` once more.
fn second(first: &Device, builder: &DeviceBuilder) -> Device {
    builder.open(&std::env::var("SECOND_DEVICE").unwrap_or(first.info().id())).unwrap()
}

/// Stages bytes both ways, checks them, and calls `meanwhile` with each chunk's number.
fn round_trip(gpu: &Device, mut meanwhile: impl FnMut(usize)) -> Report {
    let pipeline = gpu.pipeline().input(Positions(4 * MIB)).output(Positions(4 * MIB));
    let run = pipeline.route(pinflow::Route::Staged).chunk(MIB / 8).run(|step| {
        meanwhile(step.index);
        step.queue.copy(&step.inputs[0], &mut step.outputs[0])
    });
    run.unwrap()
}

#[test]
fn each_open_device_stages_in_an_equal_share_of_the_budget() {
    let (_turn, a) = turn(4 * MIB);
    let b = second(&a, &Device::builder());
    for (gpu, used) in [(&a, 2 * MIB), (&b, 4 * MIB)] {
        assert_eq!((round_trip(gpu, drop).route, pinned_usage().used), (Route::Staged, used));
        assert_eq!(gpu.notices(), [""; 0]);
    }
}

#[test]
fn an_idle_device_gives_way_to_a_later_one_and_grows_again_when_that_closes() {
    let (_turn, a) = turn(4 * MIB);
    round_trip(&a, drop);
    assert_eq!(pinned_usage().used, 4 * MIB);
    let b = second(&a, &Device::builder());
    assert_eq!((round_trip(&b, drop).route, b.notices().len()), (Route::Staged, 0));
    round_trip(&a, drop);
    drop(b);
    assert_eq!(pinned_usage().used, 2 * MIB);
    round_trip(&a, drop);
    assert_eq!((pinned_usage().used, a.notices().len()), (4 * MIB, 0));
}

#[test]
fn a_device_in_the_middle_of_a_job_gives_way_too() {
    let (_turn, a) = turn(4 * MIB);
    let mut b = None;
    round_trip(&a, |chunk| match chunk {
        4 => b = Some(second(&a, &Device::builder())),
        28 => assert_eq!(round_trip(b.as_ref().unwrap(), drop).route, Route::Staged),
        _ => {}
    });
    assert_eq!(b.unwrap().notices(), [""; 0]);
}

/// Takes long over each piece until it is told to hurry, and counts those that workers began.
#[derive(Default)]
struct Sluggish {
    hurry: AtomicBool,
    on_workers: AtomicUsize,
}

impl Source for Sluggish {
    fn layout(&self) -> Layout {
        Layout::new(DType::U8, &[48 * MIB]).unwrap()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        if !self.hurry.load(SeqCst) {
            self.on_workers.fetch_add(usize::from(thread::current().name().is_some()), SeqCst);
            thread::sleep(Duration::from_millis(50));
        }
        out.put(&vec![1u8; range.len()])
    }
}

#[test]
fn a_transfer_does_not_wait_behind_another_devices_backlog() {
    let ((_turn, first), builder) = (turn(1 << 30), Device::builder().threads(2));
    let (a, b) = (builder.open(&first.info().id()).unwrap(), second(&first, &builder));
    let (source, mut buffer) = (Sluggish::default(), b.upload(&vec![0u8; MIB / 16]).unwrap());
    let waited_for = thread::scope(|scope| {
        scope.spawn(|| a.load(&source).unwrap());
        while source.on_workers.load(SeqCst) == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        // Only the one worker runs it, since looking at it does not help.
        let upload = buffer.start_upload(vec![2u8; MIB / 16]);
        while !upload.is_done() {
            thread::sleep(Duration::from_millis(1));
        }
        source.hurry.store(true, SeqCst);
        source.on_workers.load(SeqCst)
    });
    assert!(waited_for < 30, "it waited for {waited_for} pieces, of a backlog of 60 or more");
    assert_eq!(buffer.to_vec().unwrap(), vec![2; MIB / 16]);
}

#[test]
fn all_of_this_holds_for_two_pocl_devices() {
    let found = Device::list(Api::OpenCl).unwrap_or_default();
    if !found.iter().any(|device| device.driver.contains("Portable Computing Language")) {
        return eprintln!("not checked: PoCL is not among the OpenCL drivers");
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["devices::", "--skip", "two_pocl_devices"])
        .envs([("OCL_ICD_VENDORS", "pocl.icd"), ("POCL_DEVICES", "pthread pthread")])
        .envs([("PINFLOW_DEVICE", "opencl:0"), ("SECOND_DEVICE", "opencl:1")])
        .env_remove("OCL_ICD_FILENAMES")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("ok. 4 passed"), "{said}");
}
