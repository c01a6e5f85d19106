fn main() -> pinflow::Result<()> {
    let gpu = pinflow::Device::best()?;
    let (queue, mut x) = (gpu.queue()?, gpu.shared::<f32>(16)?);

    let view = x.host()?;
    queue.submit(x.overwrite(), |stream, x| stream.zero(x))?;
    println!("{}", view[0]);

    let view = x.host_mut()?;
    queue.submit(x.read(), |_, _| Ok(view.fill(1.0)))?;

    let view = x.host()?;
    x.push(1.0)?;
    println!("{}", view[0]);
    Ok(())
}
