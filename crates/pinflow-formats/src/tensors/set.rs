//! From paths to the files of a model, and from those to its tensors.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{ByteOrder, Error, Result};

use super::checkpoint;
use crate::dataset::{Dataset, Files, Member};
use crate::file::Input;
use crate::folder::Listing;
use crate::format::{Format, is_shard_index};
use crate::message::{excerpt, file_name, first_few};
use crate::payload::Plain;
use crate::pool::Pool;
use crate::safetensors::{header, index};
use crate::{hdf5, npz};

/// The files that count, of those that the user named or that lie in the folders named.
pub(crate) struct Selection {
    /// What messages call the whole.
    pub(super) name: String,
    /// Indexes first.
    files: Vec<PathBuf>,
    /// All files of that format in the folders.
    listed: Vec<PathBuf>,
}

/// What the files of a [`Selection`] hold.
#[derive(Default)]
pub(super) struct Found {
    pub files: Files,
    /// In the order in which they lie on the disk.
    pub tensors: Vec<(String, Dataset)>,
    /// The names that hold no numbers, each with a sentence that says so.
    pub left_out: Vec<(String, String)>,
    pub notices: Vec<String>,
}

impl Selection {
    pub fn of(paths: &[&Path], pool: &Arc<Pool>) -> Result<Self> {
        let name = match paths {
            [] => return Err(Error::invalid("there is no input to open")),
            [only] => only.display().to_string(),
            [first, ..] => format!("the set of {}", first.display()),
        };
        let mut files = Vec::new();
        let mut listed = Vec::new();
        for &path in paths {
            if path.is_dir() {
                let mut listing = Listing::of(path, false, pool)?;
                files.extend(checkpoint::select(path, &listing.files, pool)?);
                listed.append(&mut listing.files);
            } else {
                files.push(path.to_owned());
            }
        }
        files.sort_by_key(|file| !is_shard_index(file));
        // An index says for itself what is missing, and one shard alone is a file like any other.
        if paths.len() > 1 && !is_shard_index(&files[0]) {
            checkpoint::check_complete(&files)?;
        }
        Ok(Self { name, files, listed })
    }

    /// Whether the names say that the files are one model, and not a series of arrays.
    pub fn is_one_model(&self) -> bool {
        self.files.len() < self.listed.len() || checkpoint::is_sharded(&self.files)
    }

    pub(super) fn read(&self, pool: &Arc<Pool>) -> Result<Found> {
        let mut found = Found::default();
        let mut indexed = HashSet::new();
        for file in &self.files {
            let input = Input::open(file, pool)?;
            match Format::of(&input)? {
                Format::Safetensors if index::is_index(&input)? => {
                    found.add_index(&input)?;
                    indexed.extend(found.files.ids());
                }
                Format::Safetensors if indexed.contains(input.file_id()) => {}
                Format::Safetensors => found.add_shard(&input, header::entries(&input)?),
                Format::Npz => found.add_members(&input, npz::members(&input)?),
                Format::Hdf5 => {
                    found.add_members(&input, hdf5::members(&input, None)?.unwrap_or_default());
                }
                other => {
                    return Err(input.invalid(format_args!("is {other}, not safetensors or .npz")));
                }
            }
        }
        let read: HashSet<_> = found.files.paths.iter().collect();
        let unread: Vec<_> = self.listed.iter().filter(|path| !read.contains(path)).collect();
        if !unread.is_empty() {
            found.notices.push(format!(
                "{} is read from {}, and not from {}",
                self.name,
                first_few(self.files.iter().map(|path| file_name(path))),
                first_few(unread.iter().map(|path| file_name(path)))
            ));
        }
        Ok(found)
    }
}

impl Found {
    /// Takes from each shard the tensors that the index puts there.
    fn add_index(&mut self, input: &Input) -> Result<()> {
        self.files.push(input);
        let shards = index::shards(input)?;
        let mut unlisted = BTreeSet::new();
        for (shard, wanted) in &shards {
            let shard = input.sibling(shard)?;
            Format::of(&shard)?;
            let (entries, others): (Vec<_>, Vec<_>) =
                header::entries(&shard)?.into_iter().partition(|e| wanted.contains(&e.name));
            let held: HashSet<_> = entries.iter().map(|entry| &entry.name).collect();
            if let Some(missing) = wanted.iter().find(|name| !held.contains(name)) {
                return Err(input.invalid(format_args!(
                    "puts the tensor {} in {}, which does not hold it",
                    excerpt(missing),
                    shard.path().display()
                )));
            }
            unlisted.extend(others.into_iter().map(|entry| entry.name));
            self.add_shard(&shard, entries);
        }
        shards.values().flatten().for_each(|name| _ = unlisted.remove(name));
        if !unlisted.is_empty() {
            let names = first_few(unlisted.iter().map(|name| excerpt(name)));
            let notice =
                format_args!("does not list all that its shards hold, so leaves out {names}");
            self.notices.push(input.says(notice));
        }
        Ok(())
    }

    fn add_members(&mut self, input: &Input, members: Vec<(String, Member)>) {
        self.files.push(input);
        self.add_named(members);
    }

    pub fn add_named(&mut self, members: Vec<(String, Member)>) {
        for (name, member) in members {
            match member {
                Ok(array) => self.tensors.push((name, array)),
                Err(why) => self.left_out.push((name, why)),
            }
        }
    }

    fn add_shard(&mut self, input: &Input, entries: Vec<header::Entry>) {
        self.files.push(input);
        self.tensors.reserve(entries.len());
        for header::Entry { name, layout, offset, opaque_type } in entries {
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
    }
}
