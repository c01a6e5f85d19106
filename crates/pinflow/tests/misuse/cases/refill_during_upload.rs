fn main() -> pinflow::Result<()> {
    let gpu = pinflow::Device::best()?;
    let mut input = gpu.pinned::<f32>(16)?;
    let upload = gpu.buffer::<f32>(16)?.start_upload(input);
    input[15] = 1.0;
    upload.wait()?;
    Ok(())
}
