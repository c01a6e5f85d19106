//! Drivers that refuse to pin, and memory that others have pinned.

use pinflow::sim::Sim;
use pinflow::{Device, Route};

use crate::support::{LEN, MIB, assert_clean, assert_ramp, open, ramp};

#[track_caller]
fn assert_one_notice_about_pinned_host_memory(gpu: &Device) {
    let notices = gpu.notices();
    let [notice] = &notices[..] else { panic!("{notices:?}") };
    assert!(notice.contains("pinned host memory") && !notice.contains("GPU memory"), "{notice}");
}

#[test]
fn buffers_past_the_drivers_pin_limit_work_and_one_notice_says_why_they_are_slow() {
    let sim = Sim::builder().pin_limit(3 * MIB).build();
    let (gpu, len) = (open(&sim).unwrap(), MIB / 4);
    let mut buffers = [(); 5].map(|()| gpu.pinned::<u32>(len).unwrap());
    assert_eq!(buffers.each_ref().map(|b| b.is_pinned()), [true, true, true, false, false]);
    for buffer in &mut buffers {
        gpu.upload(&ramp(len)).unwrap().download(&mut *buffer).unwrap();
        assert_ramp(&gpu.upload(buffer).unwrap().to_vec().unwrap(), 0);
    }
    assert_one_notice_about_pinned_host_memory(&gpu);
    drop((buffers, gpu));
    assert_clean(&sim);
}

#[test]
fn with_every_pin_refused_each_job_is_exact_and_one_notice_says_why_it_is_slow() {
    let sim = Sim::builder().pin_limit(0).build();
    let gpu = open(&sim).unwrap();
    let mut array = gpu.buffer::<u32>(LEN).unwrap();
    assert_eq!(array.upload(gpu.register(ramp(LEN))).unwrap().route, Route::Pageable);
    assert_ramp(&array.to_pinned().unwrap(), 0);
    assert_ramp(&array.start_download(vec![0; LEN]).wait().unwrap(), 0);

    let mut output = vec![0u32; LEN];
    let pipeline = gpu.pipeline().input(ramp(LEN)).output(&mut output).chunk(LEN / 7);
    pipeline.run(|step| step.queue.copy(&step.inputs[0], &mut step.outputs[0])).unwrap();
    assert_ramp(&output, 0);
    assert_one_notice_about_pinned_host_memory(&gpu);
    drop((array, gpu));
    assert_clean(&sim);
}

#[test]
fn an_array_that_another_library_pinned_in_part_moves_exactly_and_stays_pinned() {
    let len = 16 * MIB / 4;
    let quarter = len / 4;
    for part in [quarter..3 * quarter, 0..quarter, 3 * quarter..len, 0..len] {
        let sim = Sim::builder().build();
        let (gpu, mut values) = (sim.device().unwrap(), ramp(len));
        let _pin = sim.pin_foreign(&values[part.clone()]).unwrap();
        let array = gpu.upload(&values).unwrap();
        values.fill(0);
        array.download(&mut values).unwrap();
        assert_ramp(&values, 0);

        let registered = gpu.register(values);
        assert!(!registered.is_pinned());
        assert_ramp(&gpu.upload(&registered).unwrap().to_vec().unwrap(), 0);
        let values = registered.into_vec();
        drop((array, gpu));
        assert_clean(&sim);
        assert!(sim.pin_foreign(&values[part]).is_err(), "their registration is gone");
    }
}
