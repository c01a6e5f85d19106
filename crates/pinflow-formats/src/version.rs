//! Telling whether a file still holds what it held when its header was read.
//!
//! The system updates a file's times before a write changes its bytes. So bytes are the old ones if
//! the version is the old one after they have been read.

use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::SystemTime;

use crate::platform::{self, FileId, Status};

pub(crate) struct Version {
    pub id: FileId,
    pub len: usize,
    modified: Option<SystemTime>,
    status: Status,
}

impl Version {
    pub fn new(path: &Path, metadata: &Metadata) -> Self {
        Self {
            id: platform::file_id(path, metadata),
            len: metadata.len() as usize,
            modified: metadata.modified().ok(),
            status: platform::status(metadata),
        }
    }

    /// A hash that changes when the file is written to, replaced or touched in any other way.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.id, self.len, self.modified, self.status.changed).hash(&mut hasher);
        hasher.finish()
    }

    /// Whether the open file with `metadata`, which was found at `path`, has the same contents.
    pub fn matches(&self, path: &Path, metadata: &Metadata) -> bool {
        if (self.len, self.modified) != (metadata.len() as usize, metadata.modified().ok()) {
            return false;
        }
        // A writer may set the time of modification back, as `cp -p` does, but not that of the last
        // change. That one also moves when the file is linked, removed, protected or renamed.
        let status = platform::status(metadata);
        let is_in_place =
            || fs::metadata(path).is_ok_and(|m| platform::file_id(path, &m) == self.id);
        status.changed == self.status.changed
            || status.attributes != self.status.attributes
            || !is_in_place()
    }
}

/// The [`Version::fingerprint`] of the file that is at `path` now, if there is one.
pub(crate) fn fingerprint_at(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| Version::new(path, &metadata).fingerprint())
}
