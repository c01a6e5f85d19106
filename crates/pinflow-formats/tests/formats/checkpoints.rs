//! Which files and tensors of a model count.

use pinflow::{DType, Result};
use pinflow_formats::{Contents, OpenOptions, Tensors};

use crate::safetensors::file;
use crate::support::*;

/// Writes `NAME.safetensors`, with a tensor of one byte for each of `tensors`.
fn shard(folder: &Folder, name: &str, tensors: &[(&str, u8)]) -> std::path::PathBuf {
    let tensors = tensors.iter().map(|(name, v)| (*name, "U8", &[1][..], std::slice::from_ref(v)));
    folder.put(&format!("{name}.safetensors"), file(&tensors.collect::<Vec<_>>()))
}

fn index(folder: &Folder, name: &str, map: &[(&str, &str)]) {
    let pairs: Vec<_> =
        map.iter().map(|(t, shard)| format!(r#""{t}": "{shard}.safetensors""#)).collect();
    folder.put(name, format!(r#"{{"weight_map": {{{}}}}}"#, pairs.join(", ")));
}

fn contents(model: Result<Tensors>) -> String {
    model.unwrap().iter().map(|(name, tensor)| format!("{name}{}", bytes(tensor)[0])).collect()
}

#[test]
fn the_index_decides_which_tensors_count_and_from_which_shard() {
    let folder = Folder::new();
    shard(&folder, "base", &[("a", 1), ("b", 2), ("stale", 7)]);
    shard(&folder, "overlay", &[("b", 9), ("a", 8)]);
    index(&folder, "model.safetensors.index.json", &[("a", "base"), ("b", "overlay")]);
    assert_eq!(contents(Tensors::open(folder.root())), "a1b9");
    assert!(Tensors::open(folder.root()).unwrap().notices()[0].ends_with("leaves out \"stale\""));
    let all = folder.names().into_iter().map(|name| folder.path(&name));
    assert_eq!(contents(OpenOptions::new().open_tensors(all)), "a1b9");
}

#[test]
fn the_configuration_comes_before_a_whole_file_and_that_before_an_index() {
    let folder = Folder::new();
    folder.ramp("sample.npy", &[1], 0);
    shard(&folder, "consolidated", &[("a", 3)]);
    shard(&folder, "model-00001-of-00001", &[("a", 1)]);
    index(&folder, "model.safetensors.index.json", &[("a", "model-00001-of-00001")]);
    folder.put("config.json", r#"{"limit": Infinity}"#);
    assert_eq!(contents(Tensors::open(folder.root())), "a1");
    shard(&folder, "model", &[("a", 2)]);
    assert_eq!(contents(Tensors::open(folder.root())), "a2");
    assert!(Tensors::open(folder.root()).unwrap().notices()[0].contains("not from consolidated"));
    folder.put("config.json", r#"{"transformers_weights": "consolidated.safetensors"}"#);
    assert_eq!(contents(Tensors::open(folder.root())), "a3");
}

#[test]
fn a_missing_shard_is_an_error_in_a_folder_and_in_a_list() {
    let folder = Folder::new();
    let first = shard(&folder, "model-00001-of-00003", &[("a", 1)]);
    let last = shard(&folder, "model-00003-of-00003", &[("c", 3)]);
    let options = OpenOptions::new();
    assert_fails(Tensors::open(folder.root()), &["00002 is missing"]);
    assert_fails(options.clone().tensor("a").open(folder.root()), &["00002 is missing"]);
    assert_fails(options.open_contents([&first, &last]), &["00002 is missing"]);
    assert_eq!(contents(Tensors::open(&last)), "c3");

    let all = [first, shard(&folder, "model-00002-of-00003", &[("b", 2)]), last];
    let Ok(Contents::Tensors(model)) = options.open_contents(&all) else { panic!("no model") };
    assert_eq!(contents(Ok(model)), "a1b2c3");
    assert_eq!(bytes(&options.tensor("b").open_all(&all).unwrap()), [2]);
}

#[test]
fn files_that_hold_the_same_tensor_are_a_series() {
    let folder = Folder::new();
    let files = [1, 2].map(|number| shard(&folder, &format!("x{number}"), &[("x", number)]));
    let Ok(Contents::Array(series)) = OpenOptions::new().open_contents(&files) else {
        panic!("no array")
    };
    assert_eq!(bytes(&series), [1, 2]);
    assert_fails(Tensors::open(folder.root()), &["x2.safetensors holds", "x1.safetensors"]);
}

#[test]
fn variants_are_never_mixed() {
    for variant in ["net.fp16-00001-of-00002", "net-00001-of-00002.fp16"] {
        let folder = Folder::new();
        let second = variant.replace("00001", "00002");
        shard(&folder, variant, &[("a", 1)]);
        shard(&folder, &second, &[("b", 1)]);
        assert_eq!(contents(Tensors::open(folder.root())), "a1b1");
        index(&folder, "net.safetensors.index.fp16.json", &[("b", &second)]);
        assert_eq!(contents(Tensors::open(folder.root())), "b1");
        shard(&folder, "net.non_ema", &[("c", 2)]);
        assert_fails(Tensors::open(folder.root()), &["fp16, non_ema"]);
        shard(&folder, "net", &[("a", 3)]);
        assert_eq!(contents(Tensors::open(folder.root())), "a3");
    }
}

#[test]
fn quantised_weights_and_their_scales_keep_their_types() {
    let tensors = [
        ("l.q.weight", "F8_E4M3", false),
        ("l.q.weight_scale_inv", "F32", false),
        ("l.q.input_scale", "F32", false),
        ("l.q.bias", "F32", true),
        ("l.k_scale", "F32", false),
        ("l.norm.scale", "F32", true),
        ("l.v.weight", "I8", false),
        ("l.v.SCB", "F32", false),
        ("l.v.alpha", "F32", false),
        ("l.o.weight", "U8", false),
        ("l.o.weight.absmax", "F32", false),
        ("m.qweight", "I32", false),
        ("m.scales", "F32", false),
        ("head.weight", "F32", true),
    ];
    let data = |dtype: &str| &[0; 4][..if dtype.ends_with("32") { 4 } else { 1 }];
    let stored = tensors.map(|(name, dtype, _)| (name, dtype, &[1][..], data(dtype)));
    let folder = Folder::new();
    let model = Tensors::open(folder.put("m.safetensors", file(&stored))).unwrap();
    let layouts = model.layouts(Some(DType::BF16)).unwrap();
    for ((name, _, converts), layout) in tensors.into_iter().zip(layouts) {
        assert_eq!(layout.dtype() == DType::BF16, converts, "{name}");
    }
}
