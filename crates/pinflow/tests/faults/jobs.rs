//! Every public job, under the fault sweep. To add one, write its function and list it below.

use pinflow::{
    DType, Device, ErrorKind, Layout, Region, Result, Serial, SerialSink, TransferError,
};

use crate::support::{Increment, LEN, assert_ramp, ramp};

macro_rules! survive_every_fault {
    ($($job:ident),* $(,)?) => {
        mod survives_every_fault {
            $(#[test]
            fn $job() {
                crate::sweep::sweep(super::$job);
            })*
        }
    };
}

survive_every_fault!(
    small_round_trip,
    staged_round_trip,
    pinned_round_trip,
    registered_round_trip,
    background_round_trip,
    pinned_background_round_trip,
    abandoned_transfers,
    kernels_on_two_queues,
    pipeline,
    serial_pipeline,
    pushed_frames,
);

fn small_round_trip(gpu: &Device) -> Result<()> {
    assert_ramp(&gpu.upload(&ramp(100))?.to_vec()?, 0);
    Ok(())
}

fn staged_round_trip(gpu: &Device) -> Result<()> {
    assert_ramp(&gpu.upload(&ramp(LEN))?.to_vec()?, 0);
    Ok(())
}

fn pinned_round_trip(gpu: &Device) -> Result<()> {
    let mut values = gpu.pinned::<u32>(LEN)?;
    values.copy_from_slice(&ramp(LEN));
    assert_ramp(&gpu.upload(&values)?.to_pinned()?, 0);
    Ok(())
}

fn registered_round_trip(gpu: &Device) -> Result<()> {
    let (input, mut output) = (gpu.register(ramp(LEN)), gpu.register(vec![0u32; LEN]));
    gpu.upload(&input)?.download(&mut output)?;
    assert_ramp(&output.into_vec(), 0);
    Ok(())
}

/// Only a lost device may keep a failed transfer's buffer.
fn given_back<B>(outcome: Result<B, TransferError<B>>) -> Result<B> {
    outcome.map_err(|failure| {
        assert!(failure.buffer.is_some() || failure.error.kind() == ErrorKind::DeviceLost);
        failure.error
    })
}

fn background_round_trip(gpu: &Device) -> Result<()> {
    let mut array = gpu.buffer::<u32>(LEN)?;
    let (upload, download) = (array.start_upload(ramp(LEN)), array.start_download(vec![0; LEN]));
    let (uploaded, downloaded) = (given_back(upload.wait()), given_back(download.wait()));
    assert_ramp(&uploaded?, 0);
    assert_ramp(&downloaded?, 0);
    Ok(())
}

fn pinned_background_round_trip(gpu: &Device) -> Result<()> {
    let (mut input, output) = (gpu.pinned::<u32>(LEN)?, gpu.pinned::<u32>(LEN)?);
    input.copy_from_slice(&ramp(LEN));
    let mut array = gpu.buffer::<u32>(LEN)?;
    let (upload, download) = (array.start_upload(input), array.start_download(output));
    let (uploaded, downloaded) = (given_back(upload.wait()), given_back(download.wait()));
    assert_ramp(&uploaded?, 0);
    assert_ramp(&downloaded?, 0);
    Ok(())
}

fn abandoned_transfers(gpu: &Device) -> Result<()> {
    let mut array = gpu.buffer::<u32>(LEN)?;
    drop(array.start_upload(gpu.register(vec![7u32; LEN])));
    drop(array.start_download(vec![0u32; LEN]));
    // Nobody asks how this one ended, so the array has to tell.
    drop(array.start_upload(ramp(LEN)));
    assert_ramp(&array.to_vec()?, 0);
    Ok(())
}

fn kernels_on_two_queues(gpu: &Device) -> Result<()> {
    let (increment, first, second) = (Increment::new(gpu)?, gpu.queue()?, gpu.queue()?);
    let (mut x, mut y) = (gpu.upload(&ramp(1000))?, gpu.zeros::<u32>(1000)?);
    increment.run(&first, &x, &mut y)?;
    increment.run(&second, &y, &mut x)?;
    first.submit((x.read(), y.write()), |stream, (x, y)| {
        stream.copy(x, y, Region::new(10).rows(10, 100, 100))
    })?;
    first.wait()?;
    assert_ramp(&y.to_vec()?[100..110], 102);
    assert_ramp(&x.to_vec()?, 2);
    Ok(())
}

/// Five chunks, so that a slot is reused, and the last is short.
const CHUNK: usize = 4500;
const RECORDS: usize = 20_000;

fn pipeline(gpu: &Device) -> Result<()> {
    let (increment, mut output) = (Increment::new(gpu)?, vec![0u32; RECORDS]);
    let pipeline = gpu.pipeline().input(ramp(RECORDS)).output(&mut output).chunk(CHUNK);
    pipeline.run(|step| increment.run(step.queue, &step.inputs[0], &mut step.outputs[0]))?;
    assert_ramp(&output, 1);
    Ok(())
}

fn serial_pipeline(gpu: &Device) -> Result<()> {
    let (layout, mut next, mut output) = (Layout::new(DType::U32, &[RECORDS])?, 0u32.., Vec::new());
    let source = Serial::new(layout.clone(), |range, out| {
        out.put(&next.by_ref().take(range.len()).collect::<Vec<_>>())
    });
    let sink = SerialSink::new(layout, |range, from| {
        let mut part = vec![0u32; range.len()];
        from.take(&mut part).map(|()| output.extend(part))
    });
    let pipeline = gpu.pipeline().input(source).output(sink).chunk(CHUNK);
    pipeline.run(|step| step.queue.copy(&step.inputs[0], &mut step.outputs[0]))?;
    assert_eq!(output, ramp(RECORDS));
    Ok(())
}

fn pushed_frames(gpu: &Device) -> Result<()> {
    let (increment, values) = (Increment::new(gpu)?, ramp(5 * CHUNK));
    let mut output = vec![0u32; values.len()];
    let frames = pinflow::ViewMut::new(&mut output).shaped(&[5, CHUNK])?;
    gpu.pipeline().output(frames).chunk(2).run_pushed(
        Layout::new(DType::U32, &[CHUNK])?,
        |step| increment.run(step.queue, &step.inputs[0], &mut step.outputs[0]),
        |frames| values.chunks(CHUNK).try_for_each(|frame| frames.push(frame)),
    )?;
    assert_ramp(&output, 1);
    Ok(())
}
