//! Where a CUDA toolkit, or pip's or conda's copy of its parts, may lie.

use std::env;
use std::path::{Path, PathBuf};

/// Folders that may hold a toolkit's `include` and libraries, the most deliberate choice first.
pub(super) fn roots() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let mut roots: Vec<_> = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).collect();
    roots.extend(
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable).flat_map(in_environment),
    );
    let nvcc = format!("nvcc{}", env::consts::EXE_SUFFIX);
    let path = env::var_os("PATH").unwrap_or_default();
    let nvcc = env::split_paths(&path).find_map(|folder| folder.join(&nvcc).canonicalize().ok());
    roots.extend(nvcc.and_then(|nvcc| Some(nvcc.parent()?.parent()?.to_owned())));
    roots.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    roots
}

/// The roots in a Python or conda environment: NVIDIA's wheels, then conda's packages.
pub(super) fn in_environment(prefix: PathBuf) -> Vec<PathBuf> {
    let pythons = children(&prefix.join("lib"), "python").into_iter().chain([prefix.join("Lib")]);
    let mut roots: Vec<_> =
        pythons.flat_map(|python| children(&python.join("site-packages/nvidia"), "cu")).collect();
    roots.extend(children(&prefix.join("targets"), ""));
    roots.extend([prefix.join("Library"), prefix]);
    roots
}

/// The files under `root` that are NVRTC itself, the newest first.
pub(super) fn compilers(root: &Path) -> Vec<PathBuf> {
    let stem = if cfg!(windows) { "nvrtc64_" } else { "libnvrtc.so" };
    let folders = ["lib64", "lib", "bin", "bin/x64", "bin/x86_64"];
    folders.iter().flat_map(|folder| children(&root.join(folder), stem)).collect()
}

/// The library that the NVRTC at `compiler` loads by name, from a folder that the loader may not
/// search.
pub(super) fn builtins(compiler: &Path) -> Vec<PathBuf> {
    let stem = if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so." };
    compiler.parent().map(|folder| children(folder, stem)).unwrap_or_default()
}

/// The folders with the toolkit's headers, from the first of `roots` that has them.
pub(super) fn includes<'a>(roots: impl IntoIterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
    let mut folders = roots.into_iter().map(|root| root.join("include"));
    let found = folders.find(|folder| folder.join("cuda_fp16.h").is_file());
    found
        .into_iter()
        .flat_map(|folder| [folder.join("cccl"), folder])
        .filter(|folder| folder.is_dir())
        .collect()
}

/// The entries of `folder` whose names begin with `stem`, in descending order.
fn children(folder: &Path, stem: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(stem));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort_unstable_by(|a, b| b.cmp(a));
    paths
}
