fn main() -> pinflow::Result<()> {
    let gpu = pinflow::Device::best()?;
    let mut x = gpu.zeros::<f32>(16)?;
    gpu.queue()?.submit((x.read(), x.write()), |_, _| Ok(()))?;
    Ok(())
}
