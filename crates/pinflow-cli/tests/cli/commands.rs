//! `info`, `devices`, and what `run` reads and reports.

use serde_json::json;

use crate::support::Folder;

#[test]
fn info_gives_each_input_and_their_whole() {
    let folder = Folder::new();
    folder.save("in.npy", &[4, 1, 3], &[0u16; 12]);
    let info = folder.json("info in.npy in.npy");
    assert_eq!((&info["shape"], &info["dtype"]), (&json!([8, 1, 3]), &json!("uint16")));
    assert_eq!(
        (&info["inputs"][1]["format"], &info["inputs"][1]["bytes"]),
        (&json!("npy"), &json!(24))
    );
}

#[test]
fn devices_always_lists_the_host() {
    let devices = Folder::new().json("devices");
    assert!(devices["devices"].as_array().unwrap().iter().any(|device| device["id"] == "host"));
}

#[test]
fn raw_files_are_joined_and_a_tensor_is_picked_by_name() {
    let folder = Folder::new();
    folder.write("a.raw", [9, 1, 2]);
    folder.write("b.raw", [9, 3, 4]);
    let raw = "a.raw b.raw --raw-shape 1x1x2 --raw-dtype uint8 --raw-offset 1";
    assert_eq!(folder.run::<u8>(raw), (vec![2, 1, 2], vec![1, 2, 3, 4]));

    let tensor = |at: usize| json!({ "dtype": "U8", "shape": [1], "data_offsets": [at, at + 1] });
    let header = json!({ "a": tensor(0), "b": tensor(1) }).to_string().into_bytes();
    folder.write("m.safetensors", [&header.len().to_le_bytes()[..], &header, &[5, 6]].concat());
    assert_eq!(folder.run::<u8>("m.safetensors --tensor b").1, [6]);
    assert_eq!(folder.json("info m.safetensors")["tensors"][1]["name"], "b");
}

#[test]
fn the_report_counts_what_moved_and_the_summary_stays_off_stdout() {
    let folder = Folder::with_input();
    let report = folder.json("run in.npy --op mean -o out.npy");
    let counts = ["records", "bytes_read", "bytes_uploaded", "bytes_downloaded", "cache_hits"];
    assert_eq!(counts.map(|key| report[key].as_u64().unwrap()), [4, 24, 48, 12, 0]);
    for key in
        ["device", "seconds", "peak_pinned_bytes", "peak_device_bytes", "route", "bottleneck"]
    {
        assert!(!report[key].is_null(), "{key}");
    }
    let plain = folder.output("run in.npy -o out.npy");
    assert!(
        plain.stdout.is_empty() && String::from_utf8_lossy(&plain.stderr).contains("bottleneck")
    );
}
