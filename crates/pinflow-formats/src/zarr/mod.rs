//! Zarr 2 and 3 in a folder: arrays, the groups that hold them, and OME-Zarr's spacing.

mod coding;
mod files;
mod fill;
pub(crate) mod keys;
mod metadata;
pub(crate) mod node;
mod placement;
pub(crate) mod write;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{Error, Result};

use self::files::ChunkFiles;
use self::metadata::Metadata;
use self::node::Node;
use crate::chunked::Chunked;
use crate::dataset::{Dataset, Kind, Member};
use crate::format::Format;
use crate::message::{excerpt, first_few, io_error};
use crate::platform::{FileId, identify};
use crate::pool::Pool;
use crate::select::Revision;

/// How far above an array the OME-Zarr image may lie whose level it is.
const IMAGE_DEPTH: usize = 2;

/// Whether `path` is a folder with Zarr's metadata or extension. A group may have no metadata.
pub(crate) fn is_store(path: &Path) -> bool {
    path.is_dir()
        && (Format::from_path(path) == Some(Format::Zarr) || node::document_in(path).is_some())
}

/// The array `name` of the store at `root`, or the only one in that group. No name means the root.
pub(crate) fn open(root: &Path, name: Option<&str>, pool: &Arc<Pool>) -> Result<Dataset> {
    let folder = folder_of(root, name);
    if let Some(node) = Node::read(&folder, pool)?.filter(|node| node.is_array) {
        let groups = groups_above(&folder, pool)?;
        // A level that is named by a link still has its image's spacing.
        if let Some(real) = folder.canonicalize().ok().filter(|_| groups.is_empty())
            && let groups = groups_above(&real, pool)?
            && !groups.is_empty()
        {
            return dataset(&Node { folder: real, ..node }, &groups);
        }
        return dataset(&node, &groups);
    }
    let names =
        |members: &[(String, Member)]| first_few(members.iter().map(|(name, _)| excerpt(name)));
    let Some(found) = members(root, name, pool)? else {
        let held = members(root, None, pool)?;
        return Err(Error::invalid(format!(
            "{} has no array {}; it has {}",
            root.display(),
            excerpt(name.unwrap_or_default()),
            held.map_or("one, which needs no name".into(), |all| names(&all))
        )));
    };
    let group = folder.display();
    match &found[..] {
        [] => Err(Error::invalid(format!("{group} holds no Zarr array"))),
        [(_, Ok(only))] => Ok(only.clone()),
        [(_, Err(why))] => Err(Error::invalid(why)),
        all => Err(Error::invalid(format!(
            "{group} holds {} arrays: pick one, as FILE::NAME, from {}",
            all.len(),
            names(all)
        ))),
    }
}

/// The arrays at any depth in the group `name`, by their paths from the root. `None` if it is no group.
pub(crate) fn members(
    root: &Path,
    name: Option<&str>,
    pool: &Arc<Pool>,
) -> Result<Option<Vec<(String, Member)>>> {
    let folder = folder_of(root, name);
    let group = Node::read(&folder, pool)?;
    if !folder.is_dir() || group.as_ref().is_some_and(|node| node.is_array) {
        return Ok(None);
    }
    let groups = groups_above(&folder, pool)?;
    let mut walk = Walk { pool, groups, open: HashSet::new(), members: Vec::new() };
    walk.visit_group(&folder, name.unwrap_or_default().trim_matches('/'), group)?;
    Ok(Some(walk.members))
}

fn folder_of(root: &Path, name: Option<&str>) -> PathBuf {
    let name = Path::new(name.unwrap_or_default().trim_matches('/'));
    root.components().chain(name.components()).collect()
}

struct Walk<'a> {
    pool: &'a Arc<Pool>,
    /// The groups that hold the folder that is being visited.
    groups: Vec<Node>,
    /// All folders that hold it, with or without metadata. A link may lead back to one of them.
    open: HashSet<Option<FileId>>,
    members: Vec<(String, Member)>,
}

impl Walk<'_> {
    fn visit(&mut self, folder: &Path, name: &str) -> Result<()> {
        let member = match Node::read(folder, self.pool) {
            Ok(Some(node)) if node.is_array => dataset(&node, &self.groups),
            Ok(group) => return self.visit_group(folder, name, group),
            Err(error) => Err(error),
        };
        self.pool.check_cancelled()?;
        self.members.push((name.into(), member.map_err(|error| error.to_string())));
        Ok(())
    }

    fn visit_group(&mut self, folder: &Path, name: &str, group: Option<Node>) -> Result<()> {
        let id = identify(folder);
        if !self.open.insert(id.to_owned()) {
            return Ok(());
        }
        let depth = self.groups.len();
        self.groups.extend(group);
        let failed = |error| io_error(error, "cannot list", folder);
        let mut children = Vec::new();
        for entry in folder.read_dir().map_err(failed)? {
            self.pool.check_cancelled()?;
            let entry = entry.map_err(failed)?;
            let child = entry.file_name().to_string_lossy().into_owned();
            if !child.starts_with('.') && entry.path().is_dir() {
                // Levels and wells are numbered, and 10 comes after 9.
                children.push((child.parse::<u64>().ok().ok_or(()), child, entry.path()));
            }
        }
        children.sort();
        for (_, child, path) in children {
            self.visit(&path, format!("{name}/{child}").trim_start_matches('/'))?;
        }
        self.groups.truncate(depth);
        self.open.remove(&id);
        Ok(())
    }
}

/// The nearest groups that hold `folder`, the outermost first. Their paths lead to it.
fn groups_above(folder: &Path, pool: &Arc<Pool>) -> Result<Vec<Node>> {
    let mut groups = Vec::new();
    for above in folder.ancestors().skip(1).take(IMAGE_DEPTH) {
        let Some(group) = Node::read(above, pool)? else { break };
        groups.insert(0, group);
    }
    Ok(groups)
}

fn dataset(node: &Node, groups: &[Node]) -> Result<Dataset> {
    let Metadata { grid, coding, fill, keys, sharding } = Metadata::of(node)?;
    let layout = grid.layout().clone();
    let shards = sharding.as_ref().map(|sharding| {
        let shard = sharding.cells.iter().zip(grid.chunk()).map(|(count, len)| count * len);
        Vec::from_iter(shard.map(|len| len.to_string())).join(" x ")
    });
    let absolute: PathBuf = std::path::absolute(&node.folder)
        .map_err(|error| io_error(error, "cannot open", &node.folder))?;
    let files = Arc::new(ChunkFiles::new(node, absolute.clone(), keys, sharding));
    let revision = Some(Revision::of_chunks(grid.chunk().into(), files.clone()));
    let name = node.folder.display().to_string();
    let chunks = Chunked::new(name, grid, coding.chain, fill, node.input.pool(), files)?;
    let mut details = chunks.details();
    details.extend(shards.map(|shards| ("shards", shards)));
    for key in ["scale_factor", "add_offset"] {
        details.extend(node.attributes[key].as_number().map(|number| (key, number.to_string())));
    }
    let geometry = placement::geometry(node, groups, layout.shape().len());
    let kind = match geometry.spacing {
        Some(ref spacing) => Kind::of_image_axes(spacing.len()),
        None => Kind::Array,
    };
    let mut dataset = Dataset::new(Format::Zarr, &node.input, layout, coding.order, chunks);
    dataset.files.folders.push(absolute);
    Ok(Dataset { revision, details, geometry, kind, stored_bytes: 0, ..dataset })
}
