//! Where a new array is to lie, the groups around it, and whether what is there may be replaced.

use std::path::{Path, PathBuf};

use pinflow::{Error, Result};

use crate::message::{excerpt, io_error};
use crate::output::staged::{check_folder, folder_of, follow_links};
use crate::output::{Request, refusal};
use crate::platform::{self, FileId};
use crate::pool::Pool;
use crate::zarr::keys::Keys;
use crate::zarr::node::{Node, V2_ARRAY, V2_ATTRIBUTES, V3, Version};

/// What the user named.
pub(super) struct Location {
    /// As it was given, for messages.
    pub path: PathBuf,
    /// The part before `::`, as an absolute path.
    store: PathBuf,
    /// The folders from there to the array.
    names: Vec<String>,
    inputs: Vec<FileId>,
}

/// What is there now.
pub(super) struct Site {
    /// The array's folder.
    pub target: PathBuf,
    /// The groups that hold it, the outermost first: those that exist, and those that do not yet.
    pub groups: Vec<PathBuf>,
    pub missing: Vec<PathBuf>,
    pub version: Version,
}

impl Location {
    pub fn new(request: &Request) -> Result<Self> {
        let names = request.name.unwrap_or_default().split('/').filter(|name| !name.is_empty());
        let names = Vec::from_iter(names.map(String::from));
        let is_reserved = |name: &&String| {
            name.starts_with('.') || name.starts_with("__") || *name == V3 || name.contains('\\')
        };
        if let Some(name) = names.iter().find(is_reserved) {
            return Err(refusal(
                request.path,
                format_args!("{} cannot be a name in Zarr", excerpt(name)),
            ));
        }
        let store = follow_links(&PathBuf::from_iter(request.file.components()));
        let store = store.map_err(|error| io_error(error, "cannot write", request.path))?;
        Ok(Self { path: request.path.into(), store, names, inputs: request.inputs.into() })
    }

    fn refuse(&self, folder: &Path, why: &str) -> Error {
        refusal(&self.path, format_args!("{} {why}. Choose another name", folder.display()))
    }

    /// The array or group in `folder`. Fails if something else is there.
    fn node(&self, folder: &Path) -> Result<Option<Node>> {
        let node = Node::read(folder, &Pool::new(None))?;
        let is_empty =
            || folder.read_dir().is_ok_and(|mut all| all.all(|entry| is_leftover(entry.ok())));
        if node.is_none() && folder.symlink_metadata().is_ok() && !is_empty() {
            return Err(self.refuse(folder, "exists, and is not a Zarr array or group"));
        }
        Ok(node)
    }

    /// Fails unless the earlier `array` is all that would be lost with its folder.
    fn check_replaceable(&self, array: &Node) -> Result<()> {
        let folder = &array.folder;
        let failed = |error| io_error(error, "cannot write", &self.path);
        if !array.is_array {
            return Err(self.refuse(
                folder,
                "is a Zarr group, and not an array: name one in it, as FILE::NAME",
            ));
        } else if self.inputs.contains(array.input.file_id()) {
            return Err(self.refuse(folder, "is also an input"));
        }
        // A rename would replace even an array that its owner has protected.
        std::fs::File::options().write(true).open(array.input.path()).map_err(failed)?;
        let mut foreign = None;
        let mut judge = |entry: std::fs::DirEntry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_own = Keys::is_part(&name) || [V3, V2_ARRAY, V2_ATTRIBUTES].contains(&&*name);
            if !is_own && !is_leftover(Some(entry)) {
                foreign = Some(name);
            }
        };
        platform::walk(folder, &mut judge).map_err(failed)?;
        foreign.map_or(Ok(()), |name| {
            Err(self.refuse(
                folder,
                &format!("holds {}, which is no part of its array", excerpt(&name)),
            ))
        })
    }
}

/// Whether a file manager or an unfinished job has left the entry behind.
fn is_leftover(entry: Option<std::fs::DirEntry>) -> bool {
    entry.is_some_and(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        [".DS_Store", "Thumbs.db"].contains(&&*name)
            || name.starts_with("._")
            || name.starts_with(".pinflow-")
    })
}

impl Site {
    /// Fails if the array cannot be put there without loss.
    pub fn inspect(location: &Location) -> Result<Self> {
        let failed = |error| io_error(error, "cannot write", &location.path);
        check_folder(folder_of(&location.store), &location.path)?;
        let parent = folder_of(&location.store).canonicalize().map_err(failed)?;
        let pool = Pool::new(None);
        let mut around = Vec::new();
        for folder in parent.ancestors() {
            let Some(node) = Node::read(folder, &pool)? else { break };
            around.insert(0, node);
        }
        let mut missing = Vec::new();
        let mut target = parent.join(location.store.file_name().unwrap_or_default());
        for name in &location.names {
            match location.node(&target)? {
                Some(node) => around.push(node),
                None => missing.push(target.clone()),
            }
            target.push(name);
        }
        if let Some(array) = around.iter().find(|node| node.is_array) {
            return Err(location.refuse(&array.folder, "is an array, and cannot hold another"));
        }
        if follow_links(&target).map_err(failed)? != target {
            return Err(location.refuse(&target, "is a link"));
        }
        let earlier = location.node(&target)?;
        earlier.iter().try_for_each(|array| location.check_replaceable(array))?;
        let version =
            around.last().or(earlier.as_ref()).map_or(Version::Three, |node| node.version);
        let groups = around.into_iter().map(|node| node.folder).collect();
        Ok(Self { target, groups, missing, version })
    }
}
