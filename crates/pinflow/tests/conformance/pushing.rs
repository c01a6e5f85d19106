//! Records that are pushed with a frame, and results that are taken one by one.

use pinflow::{DType, ErrorKind, Layout, Result, Route, Step};

use crate::support::*;

fn words(len: usize) -> Layout {
    Layout::new(DType::U32, &[len]).unwrap()
}

fn copy(step: Step<'_>) -> Result<()> {
    step.queue.copy(&step.inputs[0], &mut step.outputs[0])
}

#[test]
fn a_step_sees_one_frame_unless_more_are_asked_for() {
    let mut counts = Vec::new();
    let step = |step: Step<'_>| {
        counts.push(step.records.len());
        Ok(())
    };
    let pipeline = gpu().pipeline();
    pipeline.run_pushed(words(4), step, |f| (0..3).try_for_each(|_| f.push([0u8; 4]))).unwrap();
    assert_eq!(counts, [1, 1, 1]);
}

#[test]
fn each_result_comes_from_its_own_frame_and_the_record_pushed_with_it() {
    let (gpu, _, kernels) = bench();
    // The small records are collected on the host, and the large ones are not.
    for (len, chunk, lag) in [(12, 1, 0), (12, 4, 2), (3000, 1, 2), (3000, 3, 7)] {
        for route in [Route::InPlace, Route::Staged] {
            let pipeline = gpu.pipeline().route(route).chunk(chunk);
            let step = |step: Step<'_>| {
                step.queue.copy(&step.inputs[0], &mut step.outputs[0])?;
                kernels.add(step.queue, &step.inputs[1], &mut step.outputs[0])
            };
            let pipeline = pipeline.pushed(words(len)).result(words(len));
            let mut frames = pipeline.start(words(len), step).unwrap();
            let mut result = vec![0u32; len];
            let mut results = Vec::new();
            for number in 0..11 {
                let doubles: Vec<f64> = pattern(len, number).into_iter().map(f64::from).collect();
                frames.push_with(pattern(len, number + 50), &[&doubles]).unwrap();
                let taken = match number >= lag {
                    true => frames.take(&mut result).unwrap(),
                    false => frames.try_take(&mut result).unwrap(),
                };
                results.extend(taken.then(|| result.clone()));
            }
            while frames.take(&mut result).unwrap() {
                results.push(result.clone());
            }
            assert_eq!((frames.finish().unwrap().records, results.len()), (11, 11));
            for (number, result) in (0..).zip(results) {
                assert_same(&result, &sum(&pattern(len, number), &pattern(len, number + 50)));
            }
        }
    }
}

#[test]
fn a_result_becomes_ready_without_anyone_waiting_for_it() {
    let mut frames = gpu().pipeline().result(words(2)).start(words(2), copy).unwrap();
    let mut result = [0f64; 2];
    assert!(!frames.try_take(&mut result).unwrap());
    frames.push([3u8, 4]).unwrap();
    while !frames.try_take(&mut result).unwrap() {
        std::thread::yield_now();
    }
    assert_eq!(result, [3.0, 4.0]);
}

#[test]
fn a_wrong_record_or_destination_is_refused_and_nothing_is_lost() {
    let pipeline = || gpu().pipeline().pushed(words(3)).result(words(2));
    assert!(pipeline().input([0u8]).run(copy).is_err());
    assert!(pipeline().input([0u8; 4]).chunk(2).start(words(2), copy).is_err());
    let mut frames = pipeline().start(words(2), copy).unwrap();
    let message = |result: Result<()>| result.unwrap_err().to_string();
    assert!(message(frames.push([9u8; 2])).contains("1 other records, not 0"));
    assert!(message(frames.push_with([9u8; 2], &[&[0u8; 4]])).contains("input 1 is"));
    frames.push_with([1u8, 2], &[&[0u8; 3]]).unwrap();
    frames.push_with([3u8, 4], &[&[0u8; 3]]).unwrap();
    let mut result = [0u8; 2];
    assert!(message(frames.take(&mut [0u8; 3]).map(drop)).contains("the destination is"));
    assert!(frames.take(&mut result).unwrap() && result == [1, 2]);
    assert!(message(frames.finish().map(drop)).contains("1 results were not taken"));
}

#[test]
fn results_that_fill_the_budget_refuse_a_push_until_they_are_taken() {
    let len = 1 << 14;
    let gpu = builder().memory(1 << 20).best().unwrap();
    let mut frames = gpu.pipeline().result(words(len)).start(words(len), copy).unwrap();
    let refusal = (0..100).find_map(|n| Some((n, frames.push(pattern(len, n)).err()?)));
    let (count, error) = refusal.unwrap();
    assert!(count > 0 && error.kind() == ErrorKind::OutOfMemory, "{error}");
    let mut result = vec![0u32; len];
    for number in 0..=count {
        assert!(frames.take(&mut result).unwrap());
        assert_same(&result, &pattern(len, number));
        if number == 0 {
            frames.push(pattern(len, count)).unwrap();
        }
    }
    frames.finish().unwrap();
}
