//! safetensors files and sharded sets: named tensors, each a plain run of little-endian bytes.

mod header;
mod load;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{ByteOrder, Error, Result};

use crate::file::{Input, excerpt};
use crate::open::files_at;
use crate::payload::Plain;
use crate::pool::Pool;
use crate::{Dataset, Format};

/// The tensors of a safetensors file or of a sharded set. Only headers have been read.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// # let header = br#"{"bias":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}"#;
/// # std::fs::write("model.safetensors", [&header.len().to_le_bytes()[..], header, &[3, 4]].concat())?;
/// let model = pinflow_formats::Tensors::open("model.safetensors")?;
/// for (name, array) in model.load(&pinflow::Device::best()?)? {
///     assert_eq!((&*name, array.to_vec::<u8>()?), ("bias", vec![3, 4]));
/// }
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensors {
    path: PathBuf,
    files: Vec<PathBuf>,
    /// In the order in which they lie on the disk.
    tensors: Vec<(String, Dataset)>,
    positions: HashMap<String, usize>,
}

impl Tensors {
    /// Opens a file, an index (`model.safetensors.index.json`), or a folder with either.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, pool) = (path.as_ref(), Pool::new());
        Self::from_files(path, &files_at(path, false, &pool)?, &pool)
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The names and the tensors, in the order in which they are stored.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Dataset)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The tensor called `name`. The error lists the names that there are.
    pub fn get(&self, name: &str) -> Result<&Dataset> {
        let found = self.positions.get(name).map(|&position| &self.tensors[position].1);
        found.ok_or_else(|| {
            let (path, names) = (self.path.display(), self.names_like(name));
            Error::invalid(format!("{path} has no tensor {name:?}; it has {names}"))
        })
    }

    /// The index, if there is one, and the shards.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    pub(crate) fn from_files(path: &Path, files: &[PathBuf], pool: &Arc<Pool>) -> Result<Self> {
        let mut set = Self::empty(path);
        for file in files {
            let input = Input::open(file, pool)?;
            match Format::of(&input)? {
                Format::Safetensors => set.add(&input)?,
                other => return Err(input.invalid(format_args!("is {other}, not safetensors"))),
            }
        }
        Ok(set)
    }

    pub(crate) fn from_input(input: &Input) -> Result<Self> {
        let mut set = Self::empty(input.path());
        set.add(input).map(|()| set)
    }

    /// The tensor called `name`, or the only one, as a data set whose files are the whole set's.
    pub(crate) fn pick(self, name: Option<&str>) -> Result<Dataset> {
        let path = self.path.display();
        let mut tensor = match (name, &self.tensors[..]) {
            (Some(name), _) => self.get(name)?.clone(),
            (None, [(_, only)]) => only.clone(),
            (None, []) => return Err(Error::invalid(format!("{path} holds no tensors"))),
            (None, _) => {
                let (count, names) = (self.len(), self.names_like(""));
                return Err(Error::invalid(format!(
                    "{path} holds {count} tensors: pick one by name (--tensor) from {names}"
                )));
            }
        };
        tensor.files = self.files;
        Ok(tensor)
    }

    fn empty(path: &Path) -> Self {
        Self {
            path: path.into(),
            files: Vec::new(),
            tensors: Vec::new(),
            positions: HashMap::new(),
        }
    }

    fn add(&mut self, input: &Input) -> Result<()> {
        if !header::is_index(input)? {
            return self.add_shard(input);
        }
        self.files.push(input.path().to_owned());
        for (shard, names) in header::shards(input)? {
            let (shard, first) = (input.sibling(shard)?, self.len());
            Format::of(&shard)?;
            self.add_shard(&shard)?;
            let is_there = |name| self.positions.get(name).is_some_and(|&at| at >= first);
            if let Some(missing) = names.iter().find(|&name| !is_there(name)) {
                return Err(input.invalid(format_args!(
                    "puts the tensor {} in {}, which does not hold it",
                    excerpt(missing),
                    shard.path().display()
                )));
            }
        }
        Ok(())
    }

    fn add_shard(&mut self, input: &Input) -> Result<()> {
        self.files.push(input.path().to_owned());
        for header::Entry { name, layout, offset, opaque_type } in header::entries(input)? {
            if let Some(earlier) = self.positions.insert(name.clone(), self.tensors.len()) {
                let (name, other) = (excerpt(&name), self.tensors[earlier].1.files[0].display());
                return Err(
                    input.invalid(format_args!("holds the tensor {name}, and so does {other}"))
                );
            }
            let payload = Plain { input: input.clone(), offset };
            let mut tensor =
                Dataset::new(Format::Safetensors, input, layout, ByteOrder::Little, payload);
            tensor.stored_bytes = tensor.layout.bytes();
            tensor.notices.extend(opaque_type.map(|stored| {
                let name = excerpt(&name);
                input.says(format_args!("holds {name} as {stored}, which is read as its bytes"))
            }));
            self.tensors.push((name, tensor));
        }
        Ok(())
    }

    /// A few names for a message, those that begin most like `wanted` first.
    fn names_like(&self, wanted: &str) -> String {
        const SHOWN: usize = 8;
        let shared = |name: &str| {
            name.bytes().zip(wanted.bytes()).take_while(|(a, b)| a.eq_ignore_ascii_case(b)).count()
        };
        let mut names: Vec<_> = self.iter().map(|(name, _)| name).collect();
        names.sort_by_cached_key(|name| std::cmp::Reverse(shared(name)));
        let shown =
            names.iter().take(SHOWN).map(|name| excerpt(name)).collect::<Vec<_>>().join(", ");
        match names.len() {
            0 => "none".into(),
            1..=SHOWN => shown,
            count => format!("{shown} and {} more", count - SHOWN),
        }
    }
}
