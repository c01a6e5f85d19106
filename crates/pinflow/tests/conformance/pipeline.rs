//! Pipelines, pulled and pushed. Each runs staged, and in place where the device allows.

use pinflow::{
    DType, Error, ErrorKind, Layout, Result, Route, Serial, SerialSink, Step, View, ViewMut,
};
use pinflow::{Grid, Report};

use crate::support::*;

const BOTH_ROUTES: [Route; 2] = [Route::InPlace, Route::Staged];

fn copy(step: Step<'_>) -> Result<()> {
    step.queue.copy(&step.inputs[0], &mut step.outputs[0])
}

#[test]
fn frames_four_times_the_device_budget_give_the_in_memory_result() {
    let (frames, pixels) = (103, scaled(300_000, 20_000, 300));
    let budget = frames * pixels * 2 / 4;
    let raw: Vec<u16> = pattern(frames * pixels, 1).iter().map(|v| (v >> 16) as u16).collect();
    let (gains, offsets) = (pattern(frames, 2), vec![3.9f64; frames]);
    // Each output pixel is the sum of two, scaled and shifted for its frame.
    let formula = |raw: &[u16], gains: &[u32], offsets: &[u32], i: usize, half: usize| {
        let pair = u32::from(raw[2 * i]) + u32::from(raw[2 * i + 1]);
        pair.wrapping_mul(gains[i / half]).wrapping_add(offsets[i / half])
    };
    let source = portable(
        "bin",
        "G const unsigned short *raw, G const uint *gain, G const uint *offset, G uint *out, uint n, uint h",
        "if (i < n) out[i] = (raw[2 * i] + raw[2 * i + 1]) * gain[i / h] + offset[i / h];",
    );
    let source = source.host(move |args| {
        let (raw, gains, offsets) = (args.input(0)?, args.input(1)?, args.input(2)?);
        for (i, out) in args.output::<u32>(3)?.iter_mut().enumerate() {
            *out = formula(raw, gains, offsets, i, pixels / 2);
        }
        Ok(())
    });
    let whole = vec![3; frames];
    let expected = (0..frames * pixels / 2).map(|i| formula(&raw, &gains, &whole, i, pixels / 2));
    let expected: Vec<f64> = expected.map(f64::from).collect();

    for route in BOTH_ROUTES {
        let gpu = builder().memory(budget).best().unwrap();
        let bin = gpu.kernel(&source).unwrap();
        let mut result = vec![0f64; expected.len()];
        let pipeline = gpu.pipeline().route(route).chunk(2);
        let pipeline = pipeline
            .input(View::new(&raw).shaped(&[frames, pixels]).unwrap())
            .input(&gains)
            .input_as(&offsets, DType::U32)
            .output_as(
                ViewMut::new(&mut result).shaped(&[frames, pixels / 2]).unwrap(),
                DType::U32,
            );
        let report = pipeline.run(|step| {
            assert_eq!(step.records, 2 * step.index..frames.min(2 * step.index + 2));
            let n = step.outputs[0].len();
            let uses = ([0, 1, 2].map(|i| step.inputs[i].read()), step.outputs[0].overwrite());
            // SAFETY: the arguments match, and the kernel stays inside the chunk.
            step.queue.submit(uses, |stream, ([raw, gain, offset], out)| unsafe {
                let [n32, half] = [n, pixels / 2].map(|n| (n as u32).into());
                let args = [raw.into(), gain.into(), offset.into(), out.into(), n32, half];
                stream.launch(&bin, Grid::linear(n), &args)
            })
        });
        let Report { records, bytes_read, bytes_downloaded, peak_device_bytes, .. } =
            report.unwrap();
        assert_same(&result, &expected);
        assert_eq!((records, bytes_read), (frames, frames * (2 * pixels + 4 + 8)));
        assert!(bytes_downloaded == 4 * expected.len() && peak_device_bytes <= budget);
    }
}

#[test]
fn slots_are_not_reused_under_a_slow_step() {
    let (gpu, _, kernels) = bench();
    let values = pattern(large(), 1);
    for route in BOTH_ROUTES {
        let mut result = vec![0u32; large()];
        let pipeline = gpu.pipeline().route(route).chunk(large() / 11);
        let report = pipeline.input(&values).output(&mut result).run(|step| {
            if step.index % 8 == 1 {
                kernels.delay(step.queue);
            }
            copy(step)
        });
        assert!([if_pinning(Route::Staged), route].contains(&report.unwrap().route));
        assert_same(&result, &values);
    }
}

#[test]
fn a_forced_route_is_taken_and_named_or_refused() {
    let gpu = gpu();
    let pinned = gpu.pinned::<u32>(large()).unwrap();
    let run = |route| gpu.pipeline().route(route).input(&pinned).run(|_| Ok(()));
    assert_eq!(run(Route::Direct).unwrap().route, if_pinning(Route::Direct));
    let staged = run(Route::Staged).unwrap();
    assert_eq!(staged.route, if_pinning(Route::Staged));
    assert_eq!(staged.reason == "this route was asked for", pins());
    assert_eq!(run(Route::Registered).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn pinned_ends_are_not_staged() {
    let gpu = gpu();
    let [mut from, mut to] = [(); 2].map(|()| gpu.pinned::<u32>(large()).unwrap());
    from.copy_from_slice(&pattern(large(), 1));
    let report = gpu.pipeline().input(&from).output(&mut to).chunk(large() / 9).run(copy).unwrap();
    assert_eq!(report.bytes_staged == 0, pins());
    assert_same(&to, &from);
}

#[test]
fn pushed_frames_may_change_at_once_and_state_stays_on_the_device() {
    let (gpu, _, kernels) = bench();
    let pixels = large() / 10;
    for route in BOTH_ROUTES {
        let (mut total, mut expected) = (gpu.zeros::<u32>(pixels).unwrap(), vec![0; pixels]);
        let pipeline = gpu.pipeline().route(route).chunk(1);
        let add = |step: Step<'_>| kernels.add(step.queue, &step.inputs[0], &mut total);
        let mut frames = pipeline.start(Layout::new(DType::U32, &[pixels]).unwrap(), add).unwrap();
        let mut frame = vec![0f64; pixels];
        for seed in 0..9 {
            let values = pattern(pixels, seed);
            frame.iter_mut().zip(&values).for_each(|(pixel, &value)| *pixel = value.into());
            frames.push(&frame).unwrap();
            assert_eq!(frames.push(&frame[1..]).unwrap_err().kind(), ErrorKind::InvalidInput);
            expected = sum(&expected, &values);
        }
        let report = frames.finish().unwrap();
        assert_eq!((report.records, report.bytes_downloaded), (9, 0));
        assert_same(&total.to_vec().unwrap(), &expected);
    }
}

#[test]
fn pushed_frames_reach_a_borrowed_output_with_a_short_last_chunk() {
    let gpu = gpu();
    let pixels = large() / 14;
    let values = pattern(14 * pixels, 1);
    let [in_place, staged] = BOTH_ROUTES;
    for (route, pushed) in [(in_place, 14), (staged, 14), (in_place, 13), (staged, 10)] {
        let mut result = vec![0u32; values.len()];
        let output = ViewMut::new(&mut result).shaped(&[14, pixels]).unwrap();
        let pipeline = gpu.pipeline().route(route).chunk(3).output(output);
        let report = pipeline.run_pushed(Layout::of(&values[..pixels]), copy, |frames| {
            values.chunks(pixels).take(pushed).try_for_each(|frame| frames.push(frame))?;
            if pushed == 14 {
                assert_eq!(
                    frames.push(&values[..pixels]).unwrap_err().kind(),
                    ErrorKind::OutOfRange
                );
            }
            Ok(())
        });
        assert_eq!(report.unwrap().records, pushed);
        assert_same(&result[..pushed * pixels], &values[..pushed * pixels]);
        assert!(result[pushed * pixels..].iter().all(|&value| value == 0));
    }
}

#[test]
fn serial_ends_run_in_order_and_off_the_callers_thread() {
    let gpu = gpu();
    let (values, caller) = (pattern(large(), 1), std::thread::current().id());
    for route in BOTH_ROUTES {
        let (mut next, mut received) = (0, Vec::new());
        let source = Serial::new(Layout::of(&values), |range, out| {
            assert_ne!(std::thread::current().id(), caller);
            assert_eq!(std::mem::replace(&mut next, range.end), range.start);
            out.put(&values[range])
        });
        let sink = SerialSink::new(Layout::of(&values), |range, from| {
            assert_eq!(received.len(), range.start);
            received.resize(range.end, 0u32);
            from.take(&mut received[range])
        });
        let pipeline = gpu.pipeline().route(route).chunk(large() / 13);
        pipeline.input(source).output(sink).run(copy).unwrap();
        assert_same(&received, &values);
    }
}

#[test]
fn a_serial_source_stays_in_order_when_the_step_keeps_chunks_and_gives_plain_arrays_back() {
    let (gpu, values, mut next) = (gpu(), pattern(24_000, 1), 0);
    let source = Serial::new(Layout::of(&values), |range, out| {
        assert_eq!(std::mem::replace(&mut next, range.end), range.start);
        out.put(&values[range])
    });
    let mut result = vec![0u32; values.len()];
    let pipeline = gpu.pipeline().route(Route::InPlace).chunk(1000);
    let step = |step: Step<'_>| {
        step.queue.copy(&step.inputs[0], &mut step.outputs[0])?;
        if step.index % 3 == 1 {
            step.inputs[0] = gpu.array(step.inputs[0].layout().clone())?;
        }
        Ok(())
    };
    pipeline.input(source).output(&mut result).run(step).unwrap();
    assert_same(&result, &values);
}

#[test]
fn an_empty_input_runs_no_step() {
    let report = gpu().pipeline().input(Vec::<u8>::new()).run(|_| Err(Error::callback("stepped")));
    assert_eq!(report.unwrap().records, 0);
}

#[test]
fn mistakes_are_named() {
    let gpu = builder().memory(64 << 10).best().unwrap();
    let (values, mut result) = (pattern(40_000, 1), vec![0u32; 40_000]);
    let message = |result: Result<Report>| result.unwrap_err().to_string();
    let unequal = gpu.pipeline().input(&values[1..]).output(&mut result).run(copy);
    assert!(message(unequal).contains("39999 records"));
    let unwritten = gpu.pipeline().input(&values).output(&mut result).run(|_| Ok(()));
    assert!(message(unwritten).contains("did not write output 0"));
    let huge =
        gpu.pipeline().input(View::new(&values).shaped(&[2, 20_000]).unwrap()).run(|_| Ok(()));
    assert!(message(huge).contains("one record needs 78.1 KiB"));
    assert!(message(gpu.pipeline().run(copy)).contains("needs an input"));
}
