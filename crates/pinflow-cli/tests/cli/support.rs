//! A scratch folder to run the command in.

use std::path::PathBuf;
use std::process::{Command, Output};

use pinflow::{DType, Element, Layout};
use serde_json::Value;

pub fn device() -> String {
    std::env::var("PINFLOW_DEVICE").ok().filter(|name| !name.is_empty()).unwrap_or("host".into())
}

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A folder whose `in.npy` is 4 x 3 `u16`, counting from 0.
    pub fn with_input() -> Self {
        let folder = Self::new();
        folder.save("in.npy", &[4, 3], &(0..12).collect::<Vec<u16>>());
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn save<T: Element>(&self, name: &str, shape: &[usize], values: &[T]) {
        let layout = Layout::new(T::DTYPE, shape).unwrap();
        let output = pinflow_formats::create(self.path(name), &layout).unwrap();
        pinflow::write_from(&output, 0, values).unwrap();
        output.commit().unwrap();
    }

    /// `pinflow` with the words of `line`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(assert_cmd::cargo::cargo_bin("pinflow"));
        command.args(line.split_whitespace()).current_dir(&self.0).env("PINFLOW_DEVICE", device());
        command
    }

    pub fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// The JSON document of a command that must succeed.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        let output = self.output(&format!("{line} --json"));
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// The shape and elements that `run` with `options` writes, which must be of type `T`.
    #[track_caller]
    pub fn run<T: Element>(&self, options: &str) -> (Vec<usize>, Vec<T>) {
        self.json(&format!("run {options} -o out.npy"));
        let output = pinflow_formats::open(self.path("out.npy")).unwrap();
        assert_eq!(output.layout().dtype(), T::DTYPE, "{options}");
        let mut values = bytemuck::zeroed_vec(output.layout().len());
        pinflow::read_into(&output, 0, &mut values).unwrap();
        (output.layout().shape().into(), values)
    }

    /// The elements that `run` with `options` writes as `dtype`, or `None` if the device says that
    /// it has no double precision.
    #[track_caller]
    pub fn run_as(&self, options: &str, dtype: DType) -> Option<Vec<f64>> {
        let output = self.output(&format!("run {options} --dtype {dtype} -o out.raw"));
        let said = String::from_utf8_lossy(&output.stderr);
        if said.contains("computes in float64") && device().starts_with("opencl") {
            assert!(dtype.size() >= 4 && dtype != DType::F32, "{options}: {said}");
            eprintln!("not checked: {said}");
            return None;
        }
        assert!(output.status.success(), "{options} as {dtype}: {said}");
        let len = self.path("out.raw").metadata().unwrap().len() as usize / dtype.size();
        let options =
            pinflow_formats::OpenOptions::new().raw(Layout::new(dtype, &[len]).unwrap(), 0);
        let mut values = vec![0.0; len];
        pinflow::read_into(&options.open(self.path("out.raw")).unwrap(), 0, &mut values).unwrap();
        Some(values)
    }

    /// Every file's name and content.
    pub fn contents(&self) -> Vec<(PathBuf, Option<Vec<u8>>)> {
        let paths = std::fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> =
            paths.map(|path| (path.clone(), std::fs::read(path).ok())).collect();
        files.sort();
        files
    }

    /// Checks that `line` exits with `status`, says `words` on stderr and in JSON, and changes no file.
    #[track_caller]
    pub fn refuses(&self, line: &str, status: i32, words: &str) {
        self.write("out.npy", "an earlier result");
        let before = self.contents();
        let output = self.output(&format!("{line} --json"));
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{line}: {said}");
        let json: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(said.contains(words), "{line}: {said}");
        assert!(json["error"].as_str().unwrap().contains(words), "{line}: {json}");
        assert!(before == self.contents(), "{line} changed a file");
    }
}
