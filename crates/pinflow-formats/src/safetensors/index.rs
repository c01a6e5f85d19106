//! The JSON files that say where a model's tensors are: its index, and its configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use pinflow::Result;

use super::json;
use crate::file::Input;
use crate::format::extension;
use crate::message::excerpt;

/// Whether the file is JSON from its first byte. A shard begins with a length, which has zeros.
pub(crate) fn is_index(input: &Input) -> Result<bool> {
    Ok(extension(input.path()) == "json" && input.head(8)?.get(4..) != Some(&[0; 4]))
}

/// Each shard that an index names, with the tensors to take from it.
pub(crate) fn shards(input: &Input) -> Result<BTreeMap<String, BTreeSet<String>>> {
    /// A node of the tree, for a shard that holds one tensor.
    const BYTES_PER_TENSOR: usize = 512;
    json::read(input, 0, input.len(), "index", |index| {
        let map = index.object("weight_map")?.ok_or_else(|| {
            input.invalid("is JSON, but not a safetensors index: it has no weight_map")
        })?;
        map.check_room(BYTES_PER_TENSOR)?;
        let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
        map.for_each(|tensor, shard| {
            let shard = local_file(input, shard, &format_args!("the tensor {}", excerpt(&tensor)))?;
            shards.entry(shard).or_default().insert(tensor);
            Ok(())
        })?;
        Ok(shards)
    })
}

/// The file that a `config.json` names as the weights, if it names one.
pub(crate) fn configured_weights(config: &Input) -> Result<Option<String>> {
    const KEY: &str = "transformers_weights";
    json::read(config, 0, config.len(), "configuration", |object| {
        // Python writes configurations that are not strictly JSON, with `Infinity` in them.
        let text = if object.mentions(KEY) { object.get(KEY)? } else { None };
        text.filter(|&text| text != "null")
            .map(|t| local_file(config, t, &"the weights"))
            .transpose()
    })
}

/// The name in the JSON string `text`. These files are often downloaded, so they must not name a
/// file
/// outside their own folder.
fn local_file(input: &Input, text: &str, what: &dyn std::fmt::Display) -> Result<String> {
    let is_local = |name: &String| {
        Path::new(name).components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir))
    };
    match serde_json::from_str(text).ok().filter(is_local) {
        Some(name) => Ok(name.trim_start_matches("./").to_owned()),
        None => Err(input.invalid(format_args!(
            "puts {what} in {}, which is not a file within its folder",
            excerpt(text.trim_matches('"'))
        ))),
    }
}
