fn main() -> pinflow::Result<()> {
    let gpu = pinflow::Device::best()?;
    let input = vec![0.0f32; 16];
    std::mem::forget(gpu.buffer::<f32>(16)?.start_upload(input.as_slice()));
    Ok(())
}
