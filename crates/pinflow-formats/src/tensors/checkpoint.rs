//! Which files of a folder make up the model, going by their names.
//!
//! As in transformers, the file that `config.json` names comes first, then `model.safetensors`, then
//! its index. Variants such as `model.fp16.safetensors` are read only where there is nothing else.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{Error, Result};

use crate::file::Input;
use crate::message::{file_name, first_few};
use crate::pool::Pool;
use crate::safetensors::index;

/// A name such as `model.fp16-00001-of-00002.safetensors`, taken apart.
struct Name<'a> {
    path: &'a PathBuf,
    base: String,
    variant: Option<String>,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Whole,
    Index,
    Shard { number: usize, count: usize, width: usize },
}

/// The files to open, of the safetensors `files` in `folder`.
pub(super) fn select(folder: &Path, files: &[PathBuf], pool: &Arc<Pool>) -> Result<Vec<PathBuf>> {
    let config = folder.join("config.json");
    if config.is_file()
        && let Some(name) = index::configured_weights(&Input::open(&config, pool)?)?
    {
        return Ok(vec![folder.join(name)]);
    }
    let mut names = parse(files);
    let variants: BTreeSet<_> = names.iter().map(|name| name.variant.clone()).collect();
    if variants.contains(&None) {
        names.retain(|name| name.variant.is_none());
    } else if variants.len() > 1 {
        return Err(Error::invalid(format!(
            "{} holds several variants of a model ({}): name the file or the index of one",
            folder.display(),
            first_few(variants.into_iter().flatten())
        )));
    }
    let main = |role| names.iter().find(|name| name.base == "model" && name.role == role);
    if let Some(main) = main(Role::Whole).or_else(|| main(Role::Index)) {
        return Ok(vec![main.path.clone()]);
    }
    if names.iter().any(|name| name.role == Role::Index) {
        names.retain(|name| name.role == Role::Index);
    }
    let whole = names.iter().filter(|name| name.role == Role::Whole);
    let whole: HashSet<_> = whole.map(|name| name.base.clone()).collect();
    names.retain(|name| name.role == Role::Whole || !whole.contains(&name.base));
    check_shards(&names)?;
    Ok(names.into_iter().map(|name| name.path.clone()).collect())
}

/// Fails if some of `files` are shards, and others of their set are not among them.
pub(super) fn check_complete(files: &[PathBuf]) -> Result<()> {
    check_shards(&parse(files))
}

/// Whether any of `files` is an index or a numbered shard.
pub(super) fn is_sharded(files: &[PathBuf]) -> bool {
    parse(files).iter().any(|name| name.role != Role::Whole)
}

fn check_shards(names: &[Name]) -> Result<()> {
    let mut sets = BTreeMap::<_, (&Name, BTreeSet<_>)>::new();
    for name in names {
        if let Role::Shard { number, count, width } = name.role {
            let key = (&name.base, &name.variant, count, width);
            sets.entry(key).or_insert((name, BTreeSet::new())).1.insert(number);
        }
    }
    for ((.., count, width), (name, numbers)) in sets {
        // Some sets count from 0.
        let first = usize::from(!numbers.contains(&0));
        if let Some(missing) = (first..first + count).find(|number| !numbers.contains(number)) {
            return Err(Error::invalid(format!(
                "{} is one of {count} shards, and shard {missing:0width$} is missing",
                name.path.display()
            )));
        }
    }
    Ok(())
}

fn parse(files: &[PathBuf]) -> Vec<Name<'_>> {
    let mut names: Vec<_> = files.iter().map(Name::without_variant).collect();
    let bases: HashSet<_> = names.iter().map(|name| name.base.clone()).collect();
    for name in &mut names {
        // `model.head` and `model.body` are parts, unless there is also a `model`.
        if let Some((base, word)) = name.base.rsplit_once('.')
            && word.starts_with(char::is_alphabetic)
            && (bases.contains(base) || is_usual_variant(word))
        {
            name.variant = Some(word.into());
            name.base.truncate(base.len());
        }
    }
    names
}

fn is_usual_variant(word: &str) -> bool {
    let names_a_type = |prefix: &&str| {
        word.strip_prefix(prefix).is_some_and(|bits| bits.starts_with(|c: char| c.is_ascii_digit()))
    };
    ["fp", "bf", "float", "bfloat", "int"].iter().any(names_a_type) || word.ends_with("ema")
}

impl<'a> Name<'a> {
    /// The variant is left at the end of the base, wherever the name has it.
    fn without_variant(path: &'a PathBuf) -> Self {
        let name = file_name(path).to_lowercase();
        let (base, role) = match name.split_once(".safetensors.index") {
            Some((base, rest)) => (base.to_owned() + rest.trim_end_matches(".json"), Role::Index),
            None => {
                let stem = name.strip_suffix(".safetensors").unwrap_or(&name);
                shard(stem).unwrap_or_else(|| (stem.into(), Role::Whole))
            }
        };
        Self { path, base, variant: None, role }
    }
}

/// `stem` without its `-00001-of-00002`, and what that says.
fn shard(stem: &str) -> Option<(String, Role)> {
    let (before, after) = stem.rsplit_once("-of-")?;
    let base = before.trim_end_matches(|c: char| c.is_ascii_digit());
    let rest = after.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = &after[..after.len() - rest.len()];
    let role = Role::Shard {
        number: before[base.len()..].parse().ok()?,
        count: digits.parse::<u32>().ok()? as usize,
        width: digits.len(),
    };
    Some((base.trim_end_matches(['-', '_', '.']).to_owned() + rest, role))
}
