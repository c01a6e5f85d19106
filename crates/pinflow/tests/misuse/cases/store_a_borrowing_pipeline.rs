fn main() -> pinflow::Result<()> {
    let gpu = pinflow::Device::best()?;
    let mut output = vec![0.0f32; 16];
    let frame = pinflow::Layout::new(pinflow::DType::F32, &[])?;
    std::mem::forget(gpu.pipeline().output(&mut output).start(frame, |_| Ok(()))?);
    Ok(())
}
