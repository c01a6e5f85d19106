//! An output file that replaces no input, that appears whole or not at all, and that is on the disk
//! before it takes its name. Every file that a command leaves goes through it.

use std::path::{Path, PathBuf};

use pinflow::{Error, Layout};
use pinflow_formats::{Compression, CreateOptions, Format, Output, split_name};
use same_file::Handle;

use super::input::Shape;
use super::{Failure, Result, interrupt};

/// The options of every command that writes.
#[derive(clap::Args, Clone, Debug)]
pub struct WriteArgs {
    /// Do not wait for the disk. A power cut may then lose the output, and the file that it replaced
    #[arg(long)]
    no_sync: bool,
}

impl WriteArgs {
    pub fn options(&self) -> CreateOptions {
        CreateOptions::new().sync(!self.no_sync)
    }

    /// Writes a file that the command has encoded itself.
    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let file = OutputFile::create(self.options().headerless(), path, &Layout::of(bytes), &[])?;
        pinflow::write_from(file.sink(), 0, bytes)?;
        file.commit()
    }
}

/// The options of the commands that write an array.
#[derive(clap::Args, Clone, Debug)]
pub struct ChunkArgs {
    /// For HDF5 and Zarr: the shape of a chunk, like 1x512x512 [default: an image, or about 1 MiB]
    #[arg(long, value_name = "SHAPE")]
    chunks: Option<Shape>,

    /// For HDF5 and Zarr: none, zstd, gzip or bitshuffle-lz4 [default in Zarr: zstd]
    #[arg(long, value_name = "NAME")]
    codec: Option<Compression>,
}

impl ChunkArgs {
    pub fn add_to(&self, mut options: CreateOptions) -> CreateOptions {
        if let Some(Shape(shape)) = &self.chunks {
            options = options.chunks(shape);
        }
        self.codec.into_iter().fold(options, CreateOptions::compression)
    }
}

/// Fails if the `role` of a job, such as its trace, could not be written to `path` after the job,
/// or would replace one of its `inputs` or other `outputs`.
pub fn check_writable(
    role: &str,
    path: &Path,
    inputs: &[PathBuf],
    outputs: &[PathBuf],
) -> Result<()> {
    refuse_overwriting(path, inputs)?;
    interrupt::expect_output()?;
    CreateOptions::new().check(path)?;
    let target = destination(path);
    let holds_it = |output: PathBuf| target.as_ref().is_some_and(|t| t.starts_with(output));
    if outputs.iter().filter_map(|output| destination(output)).any(holds_it) {
        let path = path.display();
        let message = format!("the {role} {path} is also an output. Choose another name");
        return Err(Failure::usage(message));
    }
    Ok(())
}

#[must_use = "the file appears only when `commit` is called"]
pub struct OutputFile(Output);

impl OutputFile {
    /// Starts the file, unless it is one of `inputs` under any name.
    pub fn create(
        options: CreateOptions,
        path: &Path,
        layout: &Layout,
        inputs: &[PathBuf],
    ) -> Result<Self> {
        // An HDF5 file keeps its other arrays, so it may hold both.
        let (file, _) = split_name(path);
        refuse_overwriting(
            if Format::from_path(file) == Some(Format::Hdf5) { path } else { file },
            inputs,
        )?;
        // A header's data file has a name that the user never typed.
        let options = options.inputs(inputs);
        interrupt::expect_output()?;
        let output = options.create(path, layout)?;
        interrupt::on_forced_exit(output.discarder());
        Ok(Self(output))
    }

    /// Where the elements go.
    pub fn sink(&self) -> &Output {
        &self.0
    }

    /// Gives the file its name, unless the job was interrupted.
    pub fn commit(self) -> Result<()> {
        Ok(interrupt::unless_interrupted(|| self.0.commit())?)
    }
}

/// Fails if `output` is one of `inputs`, through a symbolic or hard link too.
fn refuse_overwriting(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    // Comparing opens the files, and opening a pipe can block.
    let identity = |path: &Path| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
    let Some(earlier) = identity(output) else { return Ok(()) };
    for input in inputs {
        interrupt::check()?;
        if identity(input).is_some_and(|input| input == earlier) {
            let alias =
                if input == output { String::new() } else { format!(" ({})", input.display()) };
            let output = output.display();
            let message =
                format!("the output {output} is also an input{alias}. Choose another name");
            return Err(Error::invalid(message).into());
        }
    }
    Ok(())
}

/// The file that writing to `path` makes, which need not exist yet.
fn destination(path: &Path) -> Option<PathBuf> {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let file =
        std::iter::successors(std::path::absolute(path).ok(), follow).take(MOST_LINKS).last()?;
    Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?))
}
