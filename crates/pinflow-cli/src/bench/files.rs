//! Files in the temporary folder to the device: from the page cache, and once from the disk.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use pinflow::{DType, Layout};
use pinflow_formats::Tensors;

use super::data::value;
use super::{Bench, Link, Reference};
use crate::common::Result;
use crate::common::platform::evict;

/// The edge of the images in a stack.
const EDGE: usize = 1024;
/// A model has a few large matrices to each layer, and small vectors between them.
const MATRICES: usize = 64;
const VECTOR: usize = 1024;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let folder = tempfile::tempdir().map_err(pinflow::Error::from)?;
    let layout = Layout::new(DType::F32, &[bench.len / EDGE / EDGE, EDGE, EDGE])?;
    let mut cached = |name: &str, job: &str, npy: Option<Reference>| {
        let path = folder.path().join(name);
        write_stack(&path, &layout, &bench.pinned[0])?;
        let beside = npy.map_or(link.up.at_least(0.8), |npy| npy.at_least(0.9));
        let timing = bench.upload(job, pinflow_formats::open(&path)?, value, beside)?;
        match npy {
            Some(_) => bench.rows.add_link(timing, link.up)?,
            None => cold(bench, &path)?,
        }
        std::fs::remove_file(&path).map_err(pinflow::Error::from)?;
        Result::<_>::Ok(timing)
    };
    let npy = Reference::new(".npy", cached("stack.npy", "Cached .npy file", None)?);
    cached("stack.tif", "Cached TIFF stack", Some(npy))?;
    cached("stack.mrc", "Cached MRC stack", Some(npy))?;
    safetensors(bench, &folder.path().join("model.safetensors"), link)
}

fn write_stack(path: &Path, layout: &Layout, values: &[f32]) -> pinflow::Result<()> {
    if path.extension().is_some_and(|extension| extension == "mrc") {
        let mut header = [0u32; 256];
        let axes = [EDGE, EDGE, layout.records()].map(|axis| axis as u32);
        header[..4].copy_from_slice(&[axes[0], axes[1], axes[2], 2]);
        header[7..10].copy_from_slice(&axes);
        header[16..19].copy_from_slice(&[1, 2, 3]);
        header[52..54].copy_from_slice(&[u32::from_ne_bytes(*b"MAP "), 0x4444]);
        return write_parts(path, &[bytemuck::cast_slice(&header), bytemuck::cast_slice(values)]);
    }
    let output = pinflow_formats::CreateOptions::new().sync(false).create(path, layout)?;
    pinflow::write_from(&output, 0, values)?;
    output.commit()?;
    Ok(File::open(path)?.sync_all()?)
}

/// Writes a file and waits for the disk, so that no write-back runs during the timing.
fn write_parts(path: &Path, parts: &[&[u8]]) -> pinflow::Result<()> {
    let mut file = File::create(path)?;
    parts.iter().try_for_each(|part| file.write_all(part))?;
    Ok(file.sync_all()?)
}

/// Twice the job's size, loaded as a model is: opened, allocated and uploaded in one call.
fn safetensors(bench: &mut Bench, path: &Path, link: Link) -> Result<()> {
    let lengths = [2 * bench.len / MATRICES - VECTOR, VECTOR].repeat(MATRICES);
    let mut header = serde_json::Map::new();
    let mut starts = vec![0];
    for (index, len) in lengths.into_iter().enumerate() {
        let offsets = [4 * starts[index], 4 * (starts[index] + len)];
        let entry = serde_json::json!({"dtype": "F32", "shape": [len], "data_offsets": offsets});
        header.insert(format!("{index:03}"), entry);
        starts.push(starts[index] + len);
    }
    let header = serde_json::Value::from(header).to_string();
    let size = (header.len() as u64).to_le_bytes();
    let half = bytemuck::cast_slice(&bench.pinned[0]);
    write_parts(path, &[&size, header.as_bytes(), half, half])?;

    let mut last = Vec::new();
    let load = || {
        let tensors = Tensors::open(path)?.load(&bench.gpu)?;
        tensors.iter().try_for_each(|(_, array)| array.wait()).map(|()| tensors)
    };
    let timing = bench.timer.time_then(2 * bench.bytes(), load, |tensors| {
        last = tensors;
        Ok(())
    })?;
    last.sort_by(|a, b| a.0.cmp(&b.0));
    let len = bench.len;
    for ((name, array), start) in last.iter_mut().zip(starts) {
        bench.check(name, array, |i| value((start + i) % len))?;
    }
    bench.rows.add("Cached safetensors file, 128 tensors", timing, link.up.at_least(0.75))
}

/// Reads the file once with nothing of it cached, beside plain reads of the same.
fn cold(bench: &mut Bench, path: &Path) -> Result<()> {
    let file = File::open(path).map_err(pinflow::Error::from)?;
    let bytes = bench.bytes();
    let timer = bench.timer.with_runs(1);
    if !evict(&file) {
        return Ok(());
    }
    let evicted = |()| {
        evict(&file);
        Ok(())
    };
    let room = bytemuck::cast_slice_mut(&mut bench.pinned[1][..1 << 20]);
    let read = || {
        let mut file = File::open(path)?;
        while std::io::Read::read(&mut file, room)? > 0 {}
        Ok(())
    };
    let disk = bench.rows.reference(
        "disk",
        "The disk, read in order",
        timer.time_then(bytes, read, evicted)?,
    )?;
    let source = pinflow_formats::open(path)?;
    let mut buffer = bench.gpu.zeros::<f32>(bench.len)?;
    let timing =
        timer.time_then(bytes, || buffer.upload(&source).and_then(|_| buffer.wait()), evicted)?;
    bench.check("the cold read", &mut buffer, value)?;
    bench.rows.add("Cold .npy file", timing, disk)
}
