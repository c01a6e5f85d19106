//! The members of a JSON object, one at a time. A tree of a large header would take many times its
//! size in memory.

use std::fmt;

use pinflow::Result;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::file::Input;
use crate::message::Grouped;

const MAX_LEN: usize = 100_000_000;

/// Reads the JSON text `what`, which takes `len` bytes at `offset`, and passes it to `parse`.
pub(super) fn read<T>(
    input: &Input,
    offset: usize,
    len: usize,
    what: &str,
    parse: impl FnOnce(Object) -> Result<T>,
) -> Result<T> {
    if len > MAX_LEN {
        return Err(input.invalid(format_args!(
            "has no valid {what}: it would take {} bytes, and the limit is 100 MB",
            Grouped(len)
        )));
    }
    let bytes = input.read(offset, len, format_args!("its {what}"))?;
    parse(Object { input, what, text: &input.decode(&bytes, format_args!("its {what}"))? })
}

#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    input: &'a Input,
    what: &'a str,
    text: &'a str,
}

impl<'a> Object<'a> {
    /// Calls `visit` with each key and the text of its value.
    pub fn for_each(self, mut visit: impl FnMut(String, &'a str) -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        let members = Members(|key, value| {
            outcome = self.input.pool().check_cancelled().and_then(|()| visit(key, value));
            outcome.is_ok()
        });
        let mut parser = serde_json::Deserializer::from_str(self.text);
        let parsed = parser.deserialize_map(members).and_then(|()| parser.end());
        outcome?;
        parsed.map_err(|why| self.input.invalid(format_args!("has no valid {}: {why}", self.what)))
    }

    /// The text of the value at `key`.
    pub fn get(self, key: &str) -> Result<Option<&'a str>> {
        let mut found = None;
        self.for_each(|own, value| {
            found = Some(value).filter(|_| own == key).or(found);
            Ok(())
        })?;
        Ok(found)
    }

    pub fn mentions(self, word: &str) -> bool {
        self.text.contains(word)
    }

    /// The object at `key`.
    pub fn object(self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.filter(|text| text.starts_with('{')).map(|text| Self { text, ..self }))
    }

    /// Fails unless there is memory for a few copies of each key, and `extra` bytes beside.
    pub fn check_room(self, extra: usize) -> Result<()> {
        let mut total = 0;
        self.for_each(|key, _| {
            total += 4 * key.len() + extra;
            Ok(())
        })?;
        self.input.check_room(total, format_args!("its {}", self.what))
    }
}

/// Passes each member to a closure, which says whether to go on.
struct Members<F>(F);

impl<'a, F: FnMut(String, &'a str) -> bool> Visitor<'a> for Members<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<(), M::Error> {
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            if !self.0(key, value.get()) {
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}
