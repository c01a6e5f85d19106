//! An output file that replaces no input, and that appears whole or not at all.

use std::path::Path;

use pinflow::{Error, Layout};
use pinflow_formats::{CreateOptions, Output};

use super::{Result, interrupt};

#[must_use = "the file appears only when `commit` is called"]
pub struct OutputFile(Output);

impl OutputFile {
    /// Starts the file, unless it is one of `inputs` under any name.
    pub fn create(
        options: &CreateOptions,
        path: &Path,
        layout: &Layout,
        inputs: &[impl AsRef<Path>],
    ) -> Result<Self> {
        refuse_overwriting(path, inputs)?;
        interrupt::expect_output()?;
        let output = options.create(path, layout)?;
        // A header's data file has a name that the user never typed.
        output.files().iter().skip(1).try_for_each(|file| refuse_overwriting(file, inputs))?;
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
pub fn refuse_overwriting(output: &Path, inputs: &[impl AsRef<Path>]) -> Result<()> {
    // Comparing opens the files, and opening a pipe can block.
    let same = |input: &&Path| {
        output.is_file()
            && input.is_file()
            && same_file::is_same_file(input, output).is_ok_and(|s| s)
    };
    let Some(input) = inputs.iter().map(AsRef::as_ref).find(same) else { return Ok(()) };
    let alias = if input == output { String::new() } else { format!(" ({})", input.display()) };
    let output = output.display();
    let message = format!("the output {output} is also an input{alias}. Choose another name");
    Err(Error::invalid(message).into())
}
