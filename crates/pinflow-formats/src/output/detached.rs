//! The `.mhd` header of an output, whose data is the `.raw` file of the same name.
//!
//! The user named only the header. So an earlier `.raw` file is replaced only if it is the data of
//! the header that is replaced, and is not an input.

use std::path::{Path, PathBuf};

use pinflow::{Error, ErrorKind, Layout, Result};

use super::staged::{Finished, Staged};
use crate::file::Input;
use crate::geometry::Geometry;
use crate::message::{file_name, io_error};
use crate::metaimage;
use crate::platform::{FileId, identify};
use crate::pool::Pool;

pub(super) struct DetachedHeader {
    header: Staged,
    data: PathBuf,
    layout: Layout,
    geometry: Geometry,
    inputs: Vec<FileId>,
    sync: bool,
}

impl DetachedHeader {
    pub fn create(
        path: &Path,
        layout: &Layout,
        geometry: Geometry,
        inputs: &[FileId],
        sync: bool,
    ) -> Result<Self> {
        let data = path.with_extension("raw");
        let header = stage(path, &data, layout, &geometry, sync)?;
        let inputs = inputs.to_vec();
        let created = Self { header, data, layout: layout.clone(), geometry, inputs, sync };
        created.replaces_data().map(|_| created)
    }

    pub fn path(&self) -> &Path {
        self.header.path()
    }

    pub fn data_path(&self) -> &Path {
        &self.data
    }

    /// Puts both files in place. Wherever that is cut short, no header has other data than it
    /// describes.
    pub fn publish_with(self, data: Finished) -> Result<()> {
        // The file may have appeared while the job ran.
        let replaces_data = self.replaces_data()?;
        let path = std::path::absolute(self.path())?;
        let header = self.header.finish()?;
        // The earlier header must not meet the new data. So it first gives way to one that finds
        // the new data under a second name.
        let link = path.parent().filter(|_| replaces_data).and_then(|folder| data.link_in(folder));
        let Some(link) = link else {
            // With no second name to be had, the earlier header gives way to nothing.
            if replaces_data {
                header.remove_earlier()?;
            }
            return data.publish().and_then(|()| header.publish());
        };
        let interim = stage(&path, &link, &self.layout, &self.geometry, self.sync)?.finish()?;
        let link = link.keep().map_err(|failure| io_error(failure.error, "cannot write", &path))?;
        [interim, data, header].into_iter().try_for_each(Finished::publish)?;
        std::fs::remove_file(&link).map_err(|error| io_error(error, "cannot remove", &link))
    }

    /// Whether there is an earlier data file. Fails if there is one that must stay.
    fn replaces_data(&self) -> Result<bool> {
        let Some(earlier) = identify(&self.data).filter(|_| self.data.is_file()) else {
            return Ok(false);
        };
        let named = || metaimage::data_file(&Input::open(self.path(), &Pool::new(None)).ok()?);
        let which = if self.inputs.contains(&earlier) {
            "is also an input"
        } else if named().is_some_and(|named| *named.file_id() == earlier) {
            return Ok(true);
        } else {
            "is not the data of an earlier header of that name"
        };
        Err(Error::invalid(format!(
            "cannot write {}: its data would replace {}, which {which}. Choose another name, or \
             write .mha",
            self.path().display(),
            self.data.display()
        )))
    }
}

/// The header for `path`, whose data is the file `data` in the same folder.
fn stage(
    path: &Path,
    data: &Path,
    layout: &Layout,
    geometry: &Geometry,
    sync: bool,
) -> Result<Staged> {
    let text = match data.file_name().and_then(|name| name.to_str()) {
        Some(name) => metaimage::write::header(layout, geometry, Some(name)),
        None => Err(format!("the name {} is not UTF-8: write .mha", file_name(data))),
    };
    let text = text.map_err(|why| {
        Error::new(ErrorKind::Unsupported, format!("cannot write {}: {why}", path.display()))
    })?;
    let header = Staged::create(path, text.len(), sync)?;
    header.write(0, text.as_bytes()).map(|()| header)
}
