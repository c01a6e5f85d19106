//! The copies of all its members' metadata that a group may keep, and that readers trust.
//!
//! They are withdrawn while an array is put in place, and then written with its metadata. A job that
//! is cut short in between leaves none, and so never a stale one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pinflow::Result;
use serde_json::value::{RawValue, to_raw_value};

use crate::file::Input;
use crate::message::io_error;
use crate::output::staged::{Finished, Staged};
use crate::pool::Pool;
use crate::zarr::node::{self, V2_CONSOLIDATED, V3};
use crate::zarr::write::Documents;

/// Version 3 keeps them in this field of the group's document. Version 2 has a file for them.
const V3_FIELD: &str = "consolidated_metadata";
const ENTRIES: &str = "metadata";

/// What is not changed keeps its text.
type Object = BTreeMap<String, Box<RawValue>>;

pub(super) struct Consolidated(Vec<GroupCopy>);

struct GroupCopy {
    group: PathBuf,
    file: PathBuf,
    /// In version 3, the rest of the group's document.
    document: Option<Object>,
    /// The object that has the entries, without them.
    holder: Object,
    entries: Object,
}

impl Consolidated {
    pub fn find(groups: &[PathBuf]) -> Result<Self> {
        let mut copies = Vec::new();
        for group in groups {
            for name in [V2_CONSOLIDATED, V3].into_iter().filter(|name| group.join(name).is_file())
            {
                copies.extend(GroupCopy::read(group, name)?);
            }
        }
        Ok(Self(copies))
    }

    /// Calls `publish`, which puts the last of the `added` arrays and groups in place.
    pub fn update_around(
        &self,
        added: &[(PathBuf, Documents)],
        sync: bool,
        publish: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let stage =
            |added| self.0.iter().map(|copy| copy.stage(added, sync)).collect::<Result<Vec<_>>>();
        let updated = stage(added)?;
        let earlier = stage(&added[..added.len() - 1])?;
        let published =
            self.0.iter().try_for_each(|copy| copy.withdraw(sync)).and_then(|()| publish());
        let current = if published.is_ok() { updated } else { earlier };
        published.and(current.into_iter().try_for_each(Finished::publish))
    }
}

impl GroupCopy {
    fn read(group: &Path, name: &str) -> Result<Option<Self>> {
        let file = group.join(name);
        let input = Input::open(&file, &Pool::new(None))?;
        let take = |object: &mut Object, key: &str| {
            let text = object.remove(key).unwrap_or_default();
            serde_json::from_str::<Option<Object>>(text.get())
                .map_err(|why| input.invalid(format_args!("has no valid {key}: {why}")))
        };
        let mut outer: Object = node::parse(&input)?;
        let (holder, document) = match name {
            V3 => (take(&mut outer, V3_FIELD)?, Some(outer)),
            _ => (Some(outer), None),
        };
        let Some(mut holder) = holder else { return Ok(None) };
        let entries = take(&mut holder, ENTRIES)?.unwrap_or_default();
        Ok(Some(Self { group: group.into(), file, document, holder, entries }))
    }

    /// The file with entries for the `added` too.
    fn stage(&self, added: &[(PathBuf, Documents)], sync: bool) -> Result<Finished> {
        let mut entries = self.entries.clone();
        for (folder, documents) in added {
            let Ok(within) = folder.strip_prefix(&self.group) else { continue };
            let path = Vec::from_iter(within.iter().map(|name| name.to_string_lossy())).join("/");
            for (name, document) in documents {
                match (&self.document, *name == V3) {
                    (Some(_), true) => entries.insert(path.clone(), raw(document)),
                    (None, false) => entries.insert(format!("{path}/{name}"), raw(document)),
                    // The group has both versions, and the array only the other one.
                    _ => entries
                        .remove(&path)
                        .or(entries.remove(&format!("{path}/{}", node::V2_ARRAY))),
                };
            }
        }
        let mut whole = self.holder.clone();
        whole.insert(ENTRIES.into(), raw(&entries));
        if let Some(document) = &self.document {
            let field = raw(&std::mem::replace(&mut whole, document.clone()));
            whole.insert(V3_FIELD.into(), field);
        }
        self.holding(&whole, sync)
    }

    fn withdraw(&self, sync: bool) -> Result<()> {
        match &self.document {
            Some(document) => self.holding(document, sync)?.publish(),
            None => {
                let failed = |error| io_error(error, "cannot replace", &self.file);
                std::fs::remove_file(&self.file).map_err(failed)?;
                if sync {
                    crate::platform::sync_folder(&self.group).map_err(failed)
                } else {
                    Ok(())
                }
            }
        }
    }

    fn holding(&self, object: &Object, sync: bool) -> Result<Finished> {
        Staged::holding(
            &self.file,
            node::restore_bare_words(raw(object).get().into()).as_bytes(),
            sync,
        )
    }
}

fn raw(value: &impl serde::Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("its keys are strings")
}
