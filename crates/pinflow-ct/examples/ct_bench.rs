//! Times backprojection between existing pageable host arrays. `scripts/bench_ct.py` runs it.
//!
//! Usage: `ct_bench FOLDER RUNS CASE...`, where a case is an edge and a mode, like `512:push-f64`.
//! The modes are `pull`, `pull-f64`, `exact`, `push-f32`, `push-f64` and `push-u16`. It prints a line of
//! JSON for each, and leaves the synthetic scan in FOLDER for the next run and for ASTRA.

use std::path::Path;
use std::time::Instant;

use pinflow::{Device, Element, Source, View};
use pinflow_ct::rabbitct::{Scan, Writer};
use pinflow_ct::{Backprojector, Matrix, Phantom, Volume};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SHAPE: [usize; 3] = Phantom::FULL_SIZE;
const VIEW_LEN: usize = SHAPE[1] * SHAPE[2];

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [folder, runs, cases @ ..] = &*args else {
        return Err("usage: ct_bench FOLDER RUNS EDGE:MODE...".into());
    };
    let (scan, device) = (open_or_make(&Path::new(folder).join("synthetic.raw"))?, Device::best()?);
    let (views, matrices) = (load::<f32>(&scan)?, scan.matrices());
    for case in cases {
        let (edge, mode) = case.split_once(':').ok_or("a case looks like 512:pull")?;
        let (volume, stack) = (Volume::rabbitct(edge.parse()?)?, View::new(&views).shaped(&SHAPE)?);
        let job = Backprojector::new(&device, volume).exact(mode == "exact");
        let wide = if mode.ends_with("f64") { load::<f64>(&scan)? } else { Vec::new() };
        let narrow = if mode == "push-u16" { load::<u16>(&Noise)? } else { Vec::new() };
        let mut out = vec![f32::NAN; volume.layout().len()];
        let mut times = Vec::new();
        for _ in 0..=runs.parse()? {
            let started = Instant::now();
            match mode {
                "pull" | "exact" => job.run(&stack, matrices, &mut out).map(drop)?,
                "pull-f64" => {
                    job.run(View::new(&wide).shaped(&SHAPE)?, matrices, &mut out).map(drop)?
                }
                "push-f32" => push(&job, &views, matrices, &mut out)?,
                "push-f64" => push(&job, &wide, matrices, &mut out)?,
                "push-u16" => push(&job, &narrow, matrices, &mut out)?,
                _ => return Err(format!("there is no mode {mode}").into()),
            }
            times.push(started.elapsed().as_secs_f64() * 1e3);
        }
        let error = match mode {
            "push-u16" => sampled_error(&narrow, matrices, &volume, &out),
            _ => sampled_error(&views, matrices, &volume, &out),
        };
        let memory = driver_mib().map_or("null".into(), |mib| mib.to_string());
        let kernel = job.kernel_time(&stack, matrices)?.as_secs_f64() * 1e3;
        println!(
            r#"{{"device": {:?}, "edge": {edge}, "mode": "{mode}", "ms": {times:.1?}, "kernel_ms": {kernel:.1}, "error": {error:.1e}, "driver_mib": {memory}}}"#,
            device.info().to_string()
        );
        device.trim();
    }
    Ok(())
}

/// The first GPU's memory in use, as NVIDIA's driver sees it. The pool still holds the job's.
fn driver_mib() -> Option<usize> {
    let query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"];
    let output = std::process::Command::new("nvidia-smi").args(query).output().ok()?;
    String::from_utf8_lossy(&output.stdout).trim().parse().ok()
}

fn open_or_make(path: &Path) -> Result<Scan> {
    if !path.exists() {
        let phantom = Phantom::new(SHAPE)?;
        let writer = Writer::new(&phantom);
        let file = pinflow_formats::create(path, &writer.layout())?;
        writer.write(&file)?;
        file.commit()?;
    }
    Ok(Scan::open(path)?)
}

/// Counts for the 16-bit case, which cannot hold the filtered views' small, signed values.
struct Noise;

impl Source for Noise {
    fn layout(&self) -> pinflow::Layout {
        pinflow::Layout::new(pinflow::DType::U16, &SHAPE).expect("the shape is small")
    }

    fn fill_range(
        &self,
        range: std::ops::Range<usize>,
        out: &mut pinflow::Fill,
    ) -> pinflow::Result<()> {
        out.put(&Vec::from_iter(range.map(|i| ((i as u32).wrapping_mul(0x9e37_79b1) >> 16) as u16)))
    }
}

fn load<T: Element>(source: &impl Source) -> Result<Vec<T>> {
    let mut values = bytemuck::zeroed_vec(source.layout().len());
    let part = values.len().div_ceil(16);
    std::thread::scope(|scope| {
        let read = |(i, to)| scope.spawn(move || pinflow::read_into(source, i * part, to));
        let readers: Vec<_> = values.chunks_mut(part).enumerate().map(read).collect();
        readers.into_iter().try_for_each(|reader| reader.join().expect("no reader panics"))
    })?;
    Ok(values)
}

fn push<T: Element>(
    job: &Backprojector,
    views: &[T],
    by: &[Matrix],
    out: &mut [f32],
) -> Result<()> {
    let mut session = job.start(SHAPE)?;
    for (matrix, view) in by.iter().zip(views.chunks(VIEW_LEN)) {
        session.push(matrix, view)?;
    }
    Ok(session.finish(out).map(drop)?)
}

/// The relative L2 error against the formula in float64, over voxels spread through the volume.
fn sampled_error<T: Copy + Into<f64>>(
    views: &[T],
    matrices: &[Matrix],
    volume: &Volume,
    out: &[f32],
) -> f64 {
    let ([_, height, width], edge) = (SHAPE.map(|side| side as f64), volume.size()[0]);
    let (mut error, mut norm) = (0.0, 0.0);
    for at in (0..4096).map(|sample| sample * 2_654_435_761 % out.len()) {
        let [x, y, z] = volume.position([at % edge, at / edge % edge, at / edge / edge]);
        let mut sum = 0.0;
        for (matrix, view) in matrices.iter().zip(views.chunks(VIEW_LEN)) {
            let [u, v, w] = matrix.rows().map(|[a, b, c, d]| a * x + b * y + c * z + d);
            let (u, v) = (u / w, v / w);
            for [i, j] in [0.0, 1.0].map(|i| [0.0, 1.0].map(|j| [i, j])).concat() {
                let (i, j) = (u.floor() + i, v.floor() + j);
                if (0.0..width).contains(&i) && (0.0..height).contains(&j) {
                    let share = (1.0 - (u - i).abs()) * (1.0 - (v - j).abs());
                    sum += view[(j * width + i) as usize].into() * share / (w * w);
                }
            }
        }
        error += (f64::from(out[at]) - sum).powi(2);
        norm += sum * sum;
    }
    (error / norm).sqrt()
}
