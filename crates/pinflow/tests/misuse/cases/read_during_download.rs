fn main() -> pinflow::Result<()> {
    let gpu = pinflow::Device::best()?;
    let output = vec![0.0f32; 16];
    let download = gpu.zeros::<f32>(16)?.start_download(output);
    println!("{}", output[0]);
    download.wait()?;
    Ok(())
}
