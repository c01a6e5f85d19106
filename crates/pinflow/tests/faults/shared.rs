//! Shared arrays on simulated Jetsons and Malis, under stalls and under faults.

#[path = "../conformance/shared/model.rs"]
mod model;

use std::collections::HashSet;

use pinflow::sim::{Profile, Sim};
use pinflow::{Device, ErrorKind, Placement, Result, Route, Shared};

use crate::support::{Increment, LEN, assert_clean, assert_ramp, open, ramp, watched};
use crate::sweep::sweep_on;

/// Runs `test` on a device of `profile`, which must then be clean.
fn on(profile: Profile, test: impl FnOnce(&Sim, &Device) + Send + 'static) {
    watched(&profile.to_string(), move || {
        let sim = Sim::builder().seed(profile as u64).profile(profile).build();
        test(&sim, &open(&sim).unwrap());
        assert_clean(&sim);
    });
}

fn copied(sim: &Sim) -> (usize, usize) {
    (sim.stats().bytes_uploaded, sim.stats().bytes_downloaded)
}

#[test]
fn random_uses_match_a_vector_in_every_placement_of_every_profile() {
    for &profile in Profile::ALL {
        on(profile, move |_, gpu| {
            let uncached = (profile == Profile::OldJetson).then_some(Placement::HostMemory);
            for placement in model::placements(gpu).into_iter().filter(|&p| Some(p) != uncached) {
                model::check(gpu, placement, 40);
            }
        });
    }
}

#[test]
fn one_program_suits_every_kind_of_device() {
    for (profile, placement, downloads) in [
        (Profile::Discrete, Placement::Mirrored, 3),
        (Profile::PinLimited, Placement::Mirrored, 3),
        (Profile::Jetson, Placement::HostMemory, 0),
        (Profile::OldJetson, Placement::Managed, 0),
        (Profile::Mali, Placement::AllocHostPtr, 0),
        (Profile::MaliImport, Placement::ArmImport, 0),
    ] {
        on(profile, move |sim, gpu| {
            let (queue, increment) = (gpu.queue().unwrap(), Increment::new(gpu).unwrap());
            let (mut x, mut a) = (gpu.upload(&ramp(LEN)).unwrap(), gpu.buffer::<u32>(LEN).unwrap());
            let (mut b, before) = (gpu.shared::<u32>(LEN).unwrap(), copied(sim));
            assert_eq!(b.placement(), placement, "{}", b.reason());
            for iteration in 0..3 {
                increment.run(&queue, &x, &mut a).unwrap();
                b.copy_from(&queue, &a).unwrap();
                b.prefetch_to_host(..).unwrap();
                // The host gets `b` while the next kernel is held back.
                let _held = sim.stall(&queue);
                increment.run(&queue, &a, &mut x).unwrap();
                assert_ramp(b.host().unwrap(), 2 * iteration + 1);
            }
            assert_eq!(copied(sim), (before.0, before.1 + downloads * 4 * LEN));
        });
    }
}

#[test]
fn a_prefetch_returns_before_the_writer_has_run_and_may_be_forgotten() {
    for &profile in Profile::ALL {
        watched(&profile.to_string(), move || {
            let sim = Sim::builder().profile(profile).build();
            let gpu = open(&sim).unwrap();
            let (queue, a) = (gpu.queue().unwrap(), gpu.upload(&ramp(LEN)).unwrap());
            let [mut b, mut forgotten] = [(); 2].map(|()| gpu.shared::<u32>(LEN).unwrap());
            let held = sim.stall(&queue);
            for x in [&mut forgotten, &mut b] {
                x.copy_from(&queue, &a).unwrap();
                x.prefetch_to_host(..).unwrap();
            }
            std::mem::forget((forgotten, b.overwrite()));
            drop(held);
            assert_ramp(b.host().unwrap(), 0);
            assert_eq!(sim.violations(), [""; 0]);
        });
    }
}

#[test]
fn on_an_old_jetson_the_cpu_reads_nothing_that_is_pinned() {
    on(Profile::OldJetson, |sim, gpu| {
        let forced = gpu.shared_builder().placement(Placement::HostMemory);
        assert!(forced.zeros::<u32>(LEN).unwrap_err().to_string().contains("uncached"));
        let written = gpu.shared_builder().host_writes_only().zeros::<u32>(LEN).unwrap();
        assert_eq!(written.placement(), Placement::HostMemory);

        let mut output = vec![0u32; LEN];
        let pipeline = gpu.pipeline().input(ramp(LEN)).output(&mut output);
        let report = pipeline.run(|s| s.queue.copy(&s.inputs[0], &mut s.outputs[0])).unwrap();
        assert_ramp(&output, 0);
        assert_ramp(&gpu.upload(&output).unwrap().to_pinned().unwrap(), 0);
        assert_eq!((report.route, sim.stats().pins), (Route::Pageable, 0));
    });
}

#[test]
fn pipelines_and_feeds_fill_the_kernels_buffer_where_memory_is_shared() {
    for profile in [Profile::Jetson, Profile::Mali] {
        on(profile, |sim, gpu| {
            let (increment, mut output) = (Increment::new(gpu).unwrap(), vec![0u32; LEN]);
            let pipeline = gpu.pipeline().input(ramp(LEN)).output(&mut output).chunk(9000);
            let report = pipeline.run(|s| increment.run(s.queue, &s.inputs[0], &mut s.outputs[0]));
            assert_eq!(report.unwrap().route, Route::InPlace);
            assert_ramp(&output, 1);

            let (queue, mut seen) = (gpu.queue().unwrap(), gpu.shared::<u32>(LEN / 4).unwrap());
            let mut batches = 0;
            for batch in gpu.feed(ramp(LEN)).batch_size(LEN / 4).start().unwrap() {
                seen.copy_from(&queue, &batch.unwrap().arrays()[0]).unwrap();
                assert_ramp(seen.host().unwrap(), batches * LEN as u32 / 4);
                batches += 1;
            }
            assert_eq!((batches, copied(sim), sim.stats().pins), (4, (0, 0), 0));
        });
    }
}

#[test]
fn a_mali_that_imports_gives_one_address_and_no_copy() {
    on(Profile::MaliImport, |sim, gpu| {
        let queue = gpu.queue().unwrap();
        let builder = gpu.shared_builder().capacity(800).zero_copy().lasting_address();
        let mut x = builder.zeros::<u32>(0).unwrap();
        let address = x.address().unwrap().as_ptr().cast_const();
        for round in 0..8 {
            x.extend(round * 100..round * 100 + 100).unwrap();
            queue.submit(x.write(), |_, _| Ok(())).unwrap();
            assert_ramp(x.host().unwrap(), 0);
            assert_eq!(x.host().unwrap().as_ptr(), address);
        }
        assert_eq!(copied(sim), (0, 0));
        let error = builder.adopt(ramp(801)).unwrap_err().to_string();
        assert!(error.contains("imported host memory adopts only"), "{error}");
    });
}

#[test]
fn a_mali_maps_at_new_addresses_and_cannot_give_both_guarantees() {
    on(Profile::Mali, |_, gpu| {
        let (queue, zero_copy) = (gpu.queue().unwrap(), gpu.shared_builder().zero_copy());
        let (mut x, mut addresses) = (zero_copy.zeros::<u32>(0).unwrap(), HashSet::new());
        for round in 0..8 {
            x.extend(round * 100..round * 100 + 100).unwrap();
            queue.submit(x.write(), |_, _| Ok(())).unwrap();
            assert_ramp(x.host().unwrap(), 0);
            addresses.insert(x.host().unwrap().as_ptr());
        }
        assert!(addresses.len() > 1 && x.address().is_none());

        let error = zero_copy.lasting_address().zeros::<u32>(1).unwrap_err().to_string();
        assert!(error.contains("ALLOC_HOST_PTR buffer has no lasting address"), "{error}");
        assert!(error.contains("USE_HOST_PTR buffer is not known to be zero copy"), "{error}");
    });
}

#[test]
fn an_overwrite_spares_a_driver_its_hidden_copy() {
    on(Profile::Mali, |sim, gpu| {
        let mut x =
            gpu.shared_builder().placement(Placement::UseHostPtr).zeros::<u32>(LEN).unwrap();
        let queue = gpu.queue().unwrap();
        x.host_overwrite().unwrap().copy_from_slice(&ramp(LEN));
        queue.submit(x.read(), |_, _| Ok(())).unwrap();
        assert_eq!(copied(sim), (4 * LEN, 0));
        assert_ramp(x.host().unwrap(), 0);
        queue.submit(x.overwrite(), |stream, x| stream.zero(x)).unwrap();
        assert_eq!(copied(sim), (4 * LEN, 4 * LEN));
    });
}

#[test]
#[allow(unsafe_code)]
fn misaligned_memory_is_refused_with_the_rule_or_copied_with_a_word_about_it() {
    on(Profile::Mali, |_, gpu| {
        let mut memory = vec![7u8; 1_010_000];
        let start = memory.as_ptr().align_offset(4096) + 16;
        // SAFETY: `memory` outlives the arrays, and is not touched meanwhile.
        let mut adopt = |builder: pinflow::SharedBuilder| unsafe {
            builder.adopt_raw(memory[start..].as_mut_ptr(), 1_000_003)
        };
        let error = adopt(gpu.shared_builder().zero_copy()).unwrap_err().to_string();
        assert!(error.contains("multiple of 4096") && error.contains("16 bytes past"), "{error}");
        let x = adopt(gpu.shared_builder()).unwrap();
        assert!(!x.is_zero_copy() && x.reason().contains("copied"), "{}", x.reason());
    });
}

#[test]
fn a_mirror_that_cannot_be_pinned_works_all_the_same() {
    let sim = Sim::builder().pin_limit(0).build();
    let gpu = open(&sim).unwrap();
    model::check(&gpu, Placement::Mirrored, 20);
    assert_eq!(gpu.notices().len(), 1);
}

#[test]
fn shared_arrays_count_against_the_device_budget_and_failing_to_grow_loses_nothing() {
    for profile in [Profile::Discrete, Profile::Mali] {
        let sim = Sim::builder().profile(profile).build();
        let gpu = sim.device_with(&Device::builder().memory(10 * LEN)).unwrap();
        let mut x = gpu.shared::<u32>(0).unwrap();
        x.extend_from_slice(&ramp(LEN)).unwrap();
        // There is no room to double, but enough for one more.
        x.push(LEN as u32).unwrap();
        assert!(x.capacity() > LEN + LEN / 8, "the next push would move it again");
        assert_eq!(x.resize(3 * LEN, 0).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(x.len(), LEN + 1);
        assert_ramp(x.host().unwrap(), 0);
    }
}

const FEW: usize = 3000;

/// Makes `step` again if it fails with no harm to the device, since that must have lost nothing.
fn twice(x: &mut Shared<u32>, step: impl Fn(&mut Shared<u32>) -> Result<()>) -> Result<()> {
    step(x).or_else(|error| match error.kind() {
        ErrorKind::DeviceLost => Err(error),
        _ => step(x).inspect_err(|again| assert_ne!(again.kind(), ErrorKind::Poisoned, "{again}")),
    })
}

fn take_turns(gpu: &Device, mut x: Shared<u32>) -> Result<()> {
    let (queue, values) = (gpu.queue()?, ramp(2 * FEW));
    twice(&mut x, |x| x.host_overwrite().map(|all| all.copy_from_slice(&values[..FEW])))?;
    twice(&mut x, |x| x.prefetch_to_device(..FEW / 2))?;
    let mut seen = gpu.buffer::<u32>(FEW)?;
    x.copy_to(&queue, &mut seen).or_else(|_| x.copy_to(&queue, &mut seen))?;
    x.copy_from(&queue, &seen)?;
    twice(&mut x, |x| x.prefetch_to_host(FEW / 2..))?;
    twice(&mut x, |x| x.extend_from_slice(&values[FEW..]))?;
    twice(&mut x, |x| x.host().map(|all| assert!(all == values)))
}

#[test]
fn shared_arrays_survive_every_fault() {
    let profiles = [Profile::Discrete, Profile::Mali, Profile::Jetson, Profile::OldJetson];
    sweep_on(&profiles, |gpu| take_turns(gpu, gpu.shared(FEW)?));
}

#[test]
fn adopted_arrays_survive_every_fault() {
    sweep_on(&[Profile::Discrete, Profile::Mali, Profile::Jetson], |gpu| {
        let refused = |failure: pinflow::TransferError<Vec<u32>>| {
            assert_eq!(failure.buffer, Some(vec![1; FEW]));
            failure.error
        };
        take_turns(gpu, gpu.shared_builder().adopt(vec![1; FEW]).map_err(refused)?)
    });
}
