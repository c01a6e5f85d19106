//! Making files and reading them back.

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use pinflow::{DType, Layout, Result, Source};
use tempfile::TempDir;

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// Writes a `u16` array that counts up from `first`, in the format of `name`.
    pub fn ramp(&self, name: &str, shape: &[usize], first: u16) -> PathBuf {
        let layout = layout(DType::U16, shape);
        let output = pinflow_formats::create(self.path(name), &layout).unwrap();
        pinflow::write_from(&output, 0, &ramp(first, layout.len())).unwrap();
        output.commit().unwrap();
        self.path(name)
    }

    pub fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.root()).unwrap();
        let mut names: Vec<_> =
            entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

pub fn layout(dtype: DType, shape: &[usize]) -> Layout {
    Layout::new(dtype, shape).unwrap()
}

pub fn ramp(first: u16, len: usize) -> Vec<u16> {
    (0..len).map(|i| first.wrapping_add(i as u16)).collect()
}

pub fn little(values: &[u16]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn big(values: &[u16]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

/// All the bytes, read by four threads from the end backwards, in pieces that fit no boundary.
pub fn try_bytes(source: &dyn Source) -> Result<Vec<u8>> {
    let layout = source.layout();
    let step = layout.len() / 23 + 1;
    let mut bytes = vec![0xaa; layout.bytes()];
    let mut pieces: Vec<_> = bytes.chunks_mut(step * layout.dtype().size()).enumerate().collect();
    std::thread::scope(|scope| {
        let threads: Vec<_> = (pieces.chunks_mut(6))
            .map(|pieces| {
                scope.spawn(|| {
                    pieces.iter_mut().rev().try_for_each(|(i, piece)| {
                        pinflow::read_bytes_into(source, *i * step, piece, layout.dtype())
                    })
                })
            })
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    Ok(bytes)
}

pub fn bytes(source: &dyn Source) -> Vec<u8> {
    try_bytes(source).unwrap()
}

/// The elements of a `u16` source.
pub fn values(source: &dyn Source) -> Vec<u16> {
    bytes(source).as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)).collect()
}

#[track_caller]
pub fn assert_holds(source: &dyn Source, shape: &[usize], values: &[u16]) {
    assert_eq!(source.layout(), layout(DType::U16, shape));
    assert!(bytes(source) == little(values), "wrong elements");
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

/// Opens and reads every shorter copy of the file: each fails by name, or has lost no element.
pub fn assert_no_cut_is_silent(folder: &Folder, name: &str, whole: &[u8]) {
    let expected = bytes(&pinflow_formats::open(folder.put(name, whole)).unwrap());
    let file = std::fs::File::options().write(true).open(folder.path(name)).unwrap();
    for len in (0..whole.len()).rev() {
        file.set_len(len as u64).unwrap();
        match pinflow_formats::open(folder.path(name)).and_then(|cut| try_bytes(&cut)) {
            Ok(read) => assert!(read == expected, "{name} cut at {len} reads differently"),
            Err(error) => assert!(error.to_string().contains(name), "{error}"),
        }
    }
}
