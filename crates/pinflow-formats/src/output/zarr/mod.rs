//! A Zarr array as an output, alone or in a group.

mod consolidated;
mod site;

use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;

use pinflow::{Drain, Hints, Layout, Result, Sink};

use self::consolidated::Consolidated;
use self::site::{Location, Site};
use super::folder::StagedFolder;
use super::sink::{Body, Output};
use super::staged::{Staged, destination, folder_of};
use super::{Request, refusal};
use crate::chunked::{Target, Writer};
use crate::compression::Compression;
use crate::format::{Format, extension};
use crate::message::io_error;
use crate::platform;
use crate::pool::Pool;
use crate::zarr::keys::Keys;
use crate::zarr::node::{self, Node, Version, document_in};
use crate::zarr::write::{self, Documents};

struct Array {
    chunks: Writer<Chunks>,
    location: Location,
    version: Version,
    documents: Documents,
    sync: bool,
}

struct Chunks {
    folder: StagedFolder,
    keys: Keys,
}

/// Whether a `path` with no extension of another format is a place for an array.
pub(super) fn is_place(path: &Path) -> bool {
    document_in(path).is_some()
        || (extension(path).is_empty() && path.parent().is_some_and(crate::zarr::is_store))
}

/// Fails if another kind of file at `path`, such as a trace, could damage a Zarr store.
pub(super) fn check_outside(path: &Path) -> Result<()> {
    const METADATA: [&str; 5] =
        [node::V3, node::V2_ARRAY, node::V2_GROUP, node::V2_ATTRIBUTES, node::V2_CONSOLIDATED];
    let target = destination(path);
    if METADATA.iter().any(|name| path.ends_with(name) || target.ends_with(name)) {
        return Err(refusal(path, "Zarr keeps its metadata under that name. Choose another name"));
    }
    let pool = Pool::new(None);
    let array_in = |folder| Node::read(folder, &pool).ok()?.filter(|node| node.is_array);
    target.ancestors().skip(1).find_map(array_in).map_or(Ok(()), |array| {
        let array = array.folder.display();
        Err(refusal(path, format_args!("it lies in the Zarr array {array}. Choose another folder")))
    })
}

/// The array has the version of the group that holds it or of the array that it replaces, or else 3.
pub(super) fn create(request: &Request) -> Result<Output> {
    let location = Location::new(request)?;
    let site = Site::inspect(&location)?;
    let grid = request.grid()?;
    let compression = request.compression.unwrap_or(Compression::Zstd);
    let write::Array { documents, chain, keys } =
        write::array(site.version, &grid, compression, &request.geometry)
            .map_err(|why| refusal(request.path, why))?;
    // What cannot be brought up to date is refused before the work.
    Consolidated::find(&site.groups)?;
    let parent = folder_of(site.missing.first().unwrap_or(&site.target));
    let folder = StagedFolder::create(parent, request.path, grid.count(), request.sync)?;
    let hidden = folder.hidden();
    let chunks = Writer::new(grid, chain, Chunks { folder, keys })
        .map_err(|error| error.context(format_args!("cannot write {}", request.path.display())))?;
    let files = vec![request.file.join(request.name.unwrap_or_default().trim_matches('/'))];
    let array = Array { chunks, location, version: site.version, documents, sync: request.sync };
    Ok(Output::new(Format::Zarr, files, array).staged_in(hidden))
}

impl Target for Chunks {
    fn put(&self, cell: &[usize], stored: &[u8]) -> Result<()> {
        self.folder.put(&self.keys.of(cell), stored)
    }
}

impl Sink for Array {
    fn layout(&self) -> Layout {
        self.chunks.layout()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        self.chunks.drain_range(range, from)
    }

    fn hints(&self) -> Hints {
        self.chunks.hints()
    }
}

impl Body for Array {
    fn commit(self: Box<Self>) -> Result<()> {
        let Self { chunks, location, version, documents, sync } = *self;
        let mut folder = chunks.finish()?.folder;
        for (name, document) in &documents {
            folder.put(name, format!("{document:#}\n").as_bytes())?;
        }
        folder.finish()?;

        // Jobs that write to one store take turns, where its file system has locks.
        let store = Site::inspect(&location)?.groups.into_iter().next();
        let _lock = store.and_then(|store| File::open(store).ok()).filter(|s| s.lock().is_ok());
        // The store may have changed while the job ran.
        let site = Site::inspect(&location)?;
        if site.version != version && !site.groups.is_empty() {
            return Err(refusal(
                &location.path,
                "its group has changed to another version of Zarr",
            ));
        }
        let mut added = Vec::new();
        for group in &site.missing {
            added.push((group.clone(), add_group(group, version, sync)?));
        }
        added.push((site.target.clone(), documents));
        let consolidated = Consolidated::find(&site.groups)?;
        consolidated.update_around(&added, sync, || folder.publish(&site.target))
    }
}

fn add_group(folder: &Path, version: Version, sync: bool) -> Result<Documents> {
    let failed = |error| io_error(error, "cannot write", folder);
    fs::create_dir_all(folder).map_err(failed)?;
    let documents = write::group(version);
    for (name, document) in &documents {
        Staged::holding(&folder.join(name), format!("{document:#}\n").as_bytes(), sync)?
            .publish()?;
    }
    if sync {
        platform::sync_folder(folder_of(folder)).map_err(failed)?;
    }
    Ok(documents)
}
