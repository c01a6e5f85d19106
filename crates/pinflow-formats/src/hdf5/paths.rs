//! From a path to an object, through soft and external links.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use pinflow::Result;

use super::file::File;
use super::header::Header;
use super::link::{self, Link, Target};
use crate::file::Input;
use crate::message::excerpt;
use crate::platform::FileId;

/// The most soft and external links in one path, as in HDF5 itself.
const MAX_LINKS: usize = 16;

/// A group, a data set or a named type.
#[derive(Clone)]
pub(super) struct Object {
    pub file: File,
    pub at: usize,
}

/// Equal for all paths to one object.
pub(super) type ObjectId = (usize, usize);

impl Object {
    pub fn root(file: &File) -> Self {
        Self { file: file.clone(), at: file.root }
    }

    pub fn id(&self) -> ObjectId {
        (self.file.input.id(), self.at)
    }

    pub fn header(&self) -> Result<Header> {
        Header::read(&self.file, self.at)
    }
}

/// The files and groups that have been met while one file is opened.
pub(super) struct Paths {
    by_id: HashMap<FileId, File>,
    groups: HashMap<ObjectId, Rc<[Link]>>,
    /// Each file that a link has led to, as often as one has. The caller may clear it.
    pub reached: Vec<Input>,
}

impl Paths {
    pub fn new(first: &File) -> Self {
        let by_id = HashMap::from([(first.input.file_id().to_owned(), first.clone())]);
        Self { by_id, groups: HashMap::new(), reached: Vec::new() }
    }

    /// Whether `input` is one of the files met, and its writer has not closed it.
    pub fn is_unclosed(&self, input: &Input) -> bool {
        self.by_id.get(input.file_id()).is_some_and(|file| file.is_unclosed)
    }

    /// The links of `group`, by name. Any other object has none.
    pub fn links(&mut self, group: &Object) -> Result<Rc<[Link]>> {
        if let Some(links) = self.groups.get(&group.id()) {
            return Ok(links.clone());
        }
        let links = link::of_group(&group.file, &group.header()?)?.into();
        Ok(self.groups.entry(group.id()).or_insert(links).clone())
    }

    /// The object at `path` from `group`. `None` if a name is not there; a broken link is an error.
    pub fn find(&mut self, group: &Object, path: &str) -> Result<Option<Object>> {
        self.walk(group, path, &mut { MAX_LINKS })
    }

    fn walk(&mut self, from: &Object, path: &str, left: &mut usize) -> Result<Option<Object>> {
        let mut object =
            if path.starts_with('/') { Object::root(&from.file) } else { from.clone() };
        for name in components(path) {
            let links = self.links(&object)?;
            let Ok(at) = links.binary_search_by(|link| link.name.as_str().cmp(name)) else {
                return Ok(None);
            };
            object = self.follow(&object, &links[at], left)?;
        }
        Ok(Some(object))
    }

    fn follow(&mut self, group: &Object, link: &Link, left: &mut usize) -> Result<Object> {
        let input = &group.file.input;
        let name = excerpt(&link.name);
        let (from, path) = match &link.target {
            &Target::Hard(at) => return Ok(Object { file: group.file.clone(), at }),
            Target::Unknown => {
                return Err(input.unsupported(format_args!("has a user-defined link, {name}")));
            }
            Target::Soft(path) => (group.clone(), path),
            Target::External { file, path } => {
                let context = format!("the link {name} of {}", input.path().display());
                let file = self.open(&group.file, file).map_err(|error| error.context(context))?;
                (Object::root(&file), path)
            }
        };
        let loops = || input.invalid(format_args!("has links that form a loop, at {name}"));
        *left = left.checked_sub(1).ok_or_else(loops)?;
        self.walk(&from, path, left)?.ok_or_else(|| {
            let target = from.file.input.path().display();
            input.invalid(format_args!(
                "has a broken link {name}: {target} has no {}",
                excerpt(path)
            ))
        })
    }

    /// Opens the file that `holder` calls `name`.
    pub fn open(&mut self, holder: &File, name: &str) -> Result<File> {
        let input = Input::open(&locate(holder, name), holder.input.pool())?;
        let file = match self.by_id.get(input.file_id()) {
            Some(file) => file.clone(),
            None => File::open(&input)?,
        };
        self.by_id.insert(input.file_id().to_owned(), file.clone());
        self.reached.push(file.input.clone());
        Ok(file)
    }

    /// The path from `top` of everything below it that is no group, in order.
    ///
    /// A group that has several paths is entered once, by hard links if those lead to it.
    pub fn leaves(&mut self, top: &Object) -> Result<Vec<(String, Result<Object>)>> {
        let mut leaves = Vec::new();
        let mut entered = HashSet::new();
        let mut pending = VecDeque::from([(String::new(), top.clone())]);
        while let Some((prefix, group)) = pending.pop_front() {
            if !entered.insert(group.id()) {
                continue;
            }
            for link in self.links(&group)?.iter() {
                top.file.input.pool().check_cancelled()?;
                let path = format!("{prefix}{}", link.name);
                let object = self.follow(&group, link, &mut { MAX_LINKS });
                match object.and_then(|object| Ok((object.header()?.is_group(), object))) {
                    Ok((true, inner)) if matches!(link.target, Target::Hard(_)) => {
                        pending.push_front((path + "/", inner));
                    }
                    Ok((true, inner)) => pending.push_back((path + "/", inner)),
                    other => leaves.push((path, other.map(|(_, object)| object))),
                }
            }
        }
        leaves.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(leaves)
    }
}

/// The names that make up `path`.
pub(super) fn components(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !matches!(*name, "" | "."))
}

/// Where the file is that `holder` calls `name`: beside it, and never in the working directory.
///
/// Like HDF5, this also looks beside the file that `holder` is a symbolic link to, and for a file
/// that has moved with `holder` from an absolute path.
pub(super) fn locate(holder: &File, name: &str) -> PathBuf {
    let name = Path::new(name);
    let path = holder.input.path();
    let beside = |path: &Path, name: &Path| path.parent().unwrap_or(path).join(name);
    let usual = beside(path, name);
    if usual.exists() {
        return usual;
    }
    let moved = name.file_name().filter(|_| name.is_absolute()).map_or(name, Path::new);
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    [beside(path, moved), beside(&real, moved)].into_iter().find(|p| p.exists()).unwrap_or_else(
        || {
            if path.is_symlink() { beside(&real, name) } else { usual }
        },
    )
}
