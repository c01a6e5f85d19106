//! Which floats of a model may be converted: not quantised weights, and not their scales.
//!
//! A scale in a narrower type would change every weight that it multiplies. The format does not mark
//! scales, so they are told by their names and by lying beside quantised weights.

use std::collections::HashSet;

use pinflow::DType;

/// Words in the names that quantisers give to scales, zero points and their tables.
const SCALE_WORDS: [&str; 8] =
    ["scal", "scb", "absmax", "amax", "zero", "quant", "biases", "offset"];

/// The quantised weights of a model.
pub(super) struct Quantised<'a> {
    weights: HashSet<&'a str>,
    /// Every module that has one, at any depth.
    modules: HashSet<&'a str>,
}

impl<'a> Quantised<'a> {
    pub fn of(tensors: impl Iterator<Item = (&'a str, DType)>) -> Self {
        let is_quantised = |&(name, dtype): &(&str, DType)| match dtype {
            DType::Bool => false,
            // Wider integers hold several weights each.
            _ => dtype.size() == 1 || (!dtype.is_float() && split(name).1.contains("weight")),
        };
        let quantised: Vec<_> = tensors.filter(is_quantised).collect();
        let top = (!quantised.is_empty()).then_some("");
        // Bytes outside any module are as likely an `image`, whose `image_mean` is no scale.
        let is_weight = |&(name, dtype): &(&str, DType)| {
            dtype != DType::U8 || name.contains('.') || name.contains("weight")
        };
        let weights: HashSet<_> =
            quantised.into_iter().filter(is_weight).map(|(name, _)| name).collect();
        let ancestors = |&name: &&'a str| name.match_indices('.').map(move |(at, _)| &name[..at]);
        Self { modules: weights.iter().flat_map(ancestors).chain(top).collect(), weights }
    }

    /// Whether the tensor `name` is an ordinary one of floats.
    pub fn may_convert(&self, name: &str, dtype: DType) -> bool {
        dtype.is_float() && dtype.size() > 1 && !self.is_scale(name)
    }

    fn is_scale(&self, name: &str) -> bool {
        let (module, leaf) = split(name);
        let leaf = leaf.to_lowercase();
        let is_named_so = SCALE_WORDS.iter().any(|word| leaf.contains(word));
        // As `weight.absmax`, `weight_scale_inv` and `weight_s`.
        let extends_a_weight = self.weights.contains(module)
            || name.rmatch_indices('_').any(|(at, _)| self.weights.contains(&name[..at]));
        let is_beside_one =
            !module.is_empty() && self.weights.contains(&*format!("{module}.weight"));
        ((extends_a_weight || is_beside_one) && !leaf.ends_with("bias"))
            || (is_named_so && self.modules.contains(module))
    }
}

/// The module, and the tensor's name in it.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}
