fn main() -> pinflow::Result<()> {
    let gpu = pinflow::Device::best()?;
    let x = gpu.zeros::<f32>(16)?;
    let mut kept = Vec::new();
    gpu.queue()?.submit(x.read(), |_, x| Ok(kept.push(x)))?;
    Ok(())
}
