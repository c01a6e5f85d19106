//! safetensors files and sharded sets.

use pinflow::{DType, Device};
use pinflow_formats::{OpenOptions, Tensors, open};

use crate::support::*;

/// A name, a type, a shape and the bytes.
type Tensor<'a> = (&'a str, &'a str, &'a [usize], &'a [u8]);

pub fn file(tensors: &[Tensor]) -> Vec<u8> {
    let (mut json, mut data) = (String::from(r#"{"__metadata__":{"format":"pt"}"#), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        json += &format!(
            r#",{name:?}:{{"dtype":{dtype:?},"shape":{shape:?},"data_offsets":{offsets:?}}}"#
        );
        data.extend(*bytes);
    }
    with_header(&(json + "}  "), &data)
}

fn with_header(json: &str, data: &[u8]) -> Vec<u8> {
    [&json.len().to_le_bytes()[..], json.as_bytes(), data].concat()
}

#[test]
fn tensors_are_listed_in_stored_order_with_scalars_and_empty_ones() {
    let folder = Folder::new();
    let whole = file(&[
        ("z", "BF16", &[], &[1, 2]),
        ("empty", "F32", &[0, 3], &[]),
        ("a", "F8_E4M3", &[3], &[3, 4, 5]),
        ("nibbles", "F4", &[1, 4], &[6, 7]),
    ]);
    let model = Tensors::open(folder.put("m.safetensors", whole)).unwrap();
    let listed: Vec<_> = model.iter().map(|(name, t)| (name, t.layout(), bytes(t))).collect();
    let expected = [
        ("z", layout(DType::BF16, &[]), vec![1, 2]),
        ("empty", layout(DType::F32, &[0, 3]), vec![]),
        ("a", layout(DType::F8E4M3, &[3]), vec![3, 4, 5]),
        ("nibbles", layout(DType::U8, &[1, 2]), vec![6, 7]),
    ];
    assert_eq!(listed, expected);
    assert!(model.get("nibbles").unwrap().notices()[0].contains("F4"));
    assert_fails(model.get("b"), &["m.safetensors", "\"b\"", "\"nibbles\""]);
    assert_fails(open(folder.path("m.safetensors")), &["4 tensors", "--tensor"]);
}

#[test]
fn a_sharded_set_opens_by_its_index_or_its_folder() {
    let folder = Folder::new();
    folder.put("1.safetensors", file(&[("a", "U16", &[2], &little(&[1, 2]))]));
    folder.put("2.safetensors", file(&[("b", "U16", &[3], &little(&[3, 4, 5]))]));
    folder.put("config.json", "{}");
    let b = OpenOptions::new().tensor("b");
    assert_holds(&b.open(folder.root()).unwrap(), &[3], &[3, 4, 5]);
    assert_fails(OpenOptions::new().tensor("c").open(folder.root()), &["\"a\"", "\"b\""]);
    let cut = folder.put("3.safetensors", &file(&[("c", "U8", &[2], &[6, 7])])[..20]);
    assert_fails(
        OpenOptions::new().tensor("c").open(folder.root()),
        &["3.safetensors", "cut short"],
    );
    std::fs::remove_file(cut).unwrap();
    let index = |second: &str| {
        let json = format!(r#"{{"weight_map": {{"a": "1.safetensors", "b": {second:?}}}}}"#);
        folder.put("model.safetensors.index.json", format!("\u{feff}{json}\r\n"))
    };
    for path in [&index("2.safetensors"), folder.root()] {
        assert_eq!(Tensors::open(path).unwrap().len(), 2);
        assert_holds(&b.open(path).unwrap(), &[3], &[3, 4, 5]);
        assert_eq!(b.open(path).unwrap().files().len(), 3);
    }
    assert_fails(Tensors::open(index("1.safetensors")), &["\"b\"", "does not hold"]);
    assert_fails(Tensors::open(index("3.safetensors")), &["index.json", "3.safetensors"]);
    assert_fails(Tensors::open(index("../2.safetensors")), &["within its folder"]);
}

#[test]
fn a_header_that_lies_is_refused_by_name() {
    let folder = Folder::new();
    let tensor =
        |shape, offsets| format!(r#"{{"dtype":"U8","shape":{shape},"data_offsets":{offsets}}}"#);
    for (second, cause) in [
        (tensor("[2]", "[1,3]"), "overlaps"),
        (tensor("[1]", "[2,3]"), "no tensor"),
        (tensor("[3]", "[2,4]"), "gives it 2 bytes"),
        (tensor("[-2]", "[2,4]"), "shape"),
        (tensor("[1]", "[18446744073709551614,18446744073709551615]"), "cut short"),
        (tensor("[4294967296,4294967296]", "[2,4]"), "overflows"),
    ] {
        let json = format!(r#"{{"a":{},"b":{second}}}"#, tensor("[2]", "[0,2]"));
        let path = folder.put("m.safetensors", with_header(&json, &[0; 4]));
        assert_fails(Tensors::open(path), &["m.safetensors", cause]);
    }
    assert_fails(open(folder.put("m.safetensors", [0xff; 20])), &["m.safetensors", "limit"]);
    assert_no_cut_is_silent(&folder, "cut.safetensors", &file(&[("a", "U8", &[3], &[1, 2, 3])]));
}

/// Runs of small tensors between large ones, with an empty one among them.
fn mixed_model(folder: &Folder) -> (Tensors, Vec<Vec<u16>>) {
    let len = |i: u16| if i % 20 == 7 { 1_500_001 } else { usize::from(i) };
    let values: Vec<_> = (0..120).map(|i| ramp(i, len(i))).collect();
    let parts: Vec<_> = (values.iter().enumerate())
        .map(|(i, values)| (format!("t{i}"), [values.len()], little(values)))
        .collect();
    let tensors: Vec<Tensor> =
        parts.iter().map(|(n, s, b)| (&**n, "U16", &s[..], &b[..])).collect();
    (Tensors::open(folder.put("m.safetensors", file(&tensors))).unwrap(), values)
}

#[test]
fn all_tensors_arrive_on_the_device_under_their_own_names() {
    let folder = Folder::new();
    let (model, values) = mixed_model(&folder);
    let loaded = model.load(&Device::best().unwrap()).unwrap();
    assert_eq!(loaded.len(), values.len());
    for (i, ((name, array), expected)) in loaded.iter().zip(values).enumerate() {
        let mut found = vec![0u16; array.len()];
        array.download(&mut found[..]).unwrap();
        assert!(*name == format!("t{i}") && found == expected, "tensor {i}");
    }
}

#[test]
fn a_tensor_that_cannot_be_read_fails_the_whole_load_by_name() {
    let folder = Folder::new();
    let (model, _) = mixed_model(&folder);
    let file = std::fs::File::options().write(true).open(&model.files()[0]).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    assert_fails(model.load(&Device::best().unwrap()), &["\"t", "m.safetensors", "has changed"]);
}

#[test]
fn a_load_with_a_type_converts_only_the_floats() {
    let folder = Folder::new();
    let whole = file(&[("weight", "BF16", &[], &[0xc0, 0x3f]), ("ids", "I16", &[1], &[1, 0])]);
    let model = Tensors::open(folder.put("m.safetensors", whole)).unwrap();
    let loaded = model.load_as(&Device::best().unwrap(), DType::F32).unwrap();
    let dtypes: Vec<_> = loaded.iter().map(|(_, array)| array.layout().dtype()).collect();
    let mut weight = [0f32];
    loaded[0].1.download(&mut weight[..]).unwrap();
    assert_eq!((dtypes, weight), (vec![DType::F32, DType::I16], [1.5]));
}
