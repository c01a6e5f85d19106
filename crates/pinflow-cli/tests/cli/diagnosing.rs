//! `doctor`, and `--trace`.

use serde_json::Value;

use crate::support::Folder;

fn names_in(folder: &Folder, trace: &str) -> Vec<String> {
    let trace: Value = serde_json::from_slice(&std::fs::read(folder.path(trace)).unwrap()).unwrap();
    let spans = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let mut names: Vec<String> = spans.map(|span| span["name"].as_str().unwrap().into()).collect();
    names.sort();
    names.dedup();
    names
}

#[test]
fn run_and_backproject_trace_every_stage() {
    let folder = Folder::with_input();
    folder.json("phantom -o scan.rctd --views 8 --width 32 --height 24");
    for job in ["run in.npy", "run in.npy --shuffle 1", "backproject scan.rctd --size 8"] {
        folder.json(&format!("{job} -o out.npy --trace t.json"));
        let names = names_in(&folder, "t.json");
        for stage in ["read", "upload", "step", "kernel", "download", "drain"] {
            assert!(names.iter().any(|name| name == stage), "{job}: no {stage} in {names:?}");
        }
    }
}

#[test]
fn a_trace_that_cannot_be_written_or_would_replace_a_file_of_the_job_is_refused_first() {
    let folder = Folder::with_input();
    let input = std::fs::read(folder.path("in.npy")).unwrap();
    for (trace, cause) in [
        ("in.npy", "also an input"),
        ("./out.mhd", "also an output"),
        ("out.raw", "also an output"),
        ("missing/t.json", "missing"),
    ] {
        let output = folder.output(&format!("run in.npy -o out.mhd --trace {trace}"));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{trace}: {said}");
        assert!(!folder.path("out.mhd").exists());
    }
    assert_eq!(std::fs::read(folder.path("in.npy")).unwrap(), input);
}

#[test]
fn a_trace_replaces_no_part_of_a_zarr_store() {
    let folder = Folder::with_input();
    folder.json("run in.npy -o in.zarr::a");
    folder.json("run in.npy -o out.zarr");
    std::fs::create_dir(folder.path("empty.zarr")).unwrap();
    for (options, status, cause) in [
        ("-o out.zarr --trace in.zarr/zarr.json", 1, "metadata"),
        ("-o out.zarr --trace in.zarr/a/c/0/0", 1, "lies in the Zarr array"),
        ("-o out.zarr --trace out.zarr/zarr.json", 1, "metadata"),
        ("-o empty.zarr --trace empty.zarr/t.json", 2, "also an output"),
    ] {
        folder.refuses(&format!("run in.zarr::a {options}"), status, cause);
    }
    for store in ["in.zarr", "out.zarr"] {
        assert_eq!(folder.run::<u16>(store).1, Vec::from_iter(0..12));
    }
}

#[test]
fn the_doctor_measures_the_cpu_and_says_that_it_is_no_gpu() {
    let report = Folder::new().json("doctor --device host --pinned 8MiB");
    assert_eq!(report["selected"], "host");
    assert!(report["rates"]["pageable"]["up"].as_f64().unwrap() > 0.0);
    assert!(report["host_copy"]["one_thread"].as_f64().unwrap() > 0.0);
    assert!(report["rates"]["link"].is_null());
    assert!(report["placements"].as_array().unwrap().iter().any(|form| form["zero_copy"] == true));
    let findings = report["findings"].to_string();
    assert!(findings.contains("the CPU") && findings.contains("budget of 8 MiB"), "{findings}");
}

#[test]
fn the_doctor_gives_no_figure_for_a_simulated_device_and_fails_for_a_missing_one() {
    let report = Folder::new().json("doctor --device sim");
    assert!(report["rates"].is_null() && report["findings"].to_string().contains("no speed"));
    assert_eq!(Folder::new().output("doctor --device cuda:99").status.code(), Some(1));
}

#[test]
fn the_doctor_times_each_wire_form_only_where_the_device_takes_them() {
    let folder = Folder::new();
    let line = "doctor --device host";
    assert_eq!(folder.json(line)["wire_forms"], serde_json::json!([]));
    let forced = folder.command(&format!("{line} --json")).env("PINFLOW_WIRE", "always").output();
    let report: Value = serde_json::from_slice(&forced.unwrap().stdout).unwrap();
    let forms = report["wire_forms"].as_array().unwrap().iter().map(|gain| &gain["wire"]);
    assert_eq!(
        Vec::from_iter(forms),
        ["as-stored", "as-stored", "gathered", "packed", "bitshuffle-lz4"]
    );
}

#[test]
fn a_flat_field_job_sends_sixteen_bits_and_says_so() {
    let folder = Folder::new();
    let counts = Vec::from_iter((0..1 << 20).map(|i| (i % 1000 + 10) as u16));
    folder.save("in.npy", &[4, 512, 512], &counts);
    folder.save("dark.npy", &[512, 512], &vec![10u16; 1 << 18]);
    folder.save("flat.npy", &[512, 512], &vec![14u16; 1 << 18]);
    let job = "in.npy --op flatfield --dark dark.npy --flat flat.npy --device sim";
    let report = folder.json(&format!("run {job} -o out.npy"));
    assert_eq!(
        (&report["bytes_uploaded"], &report["wire"]),
        (&(2 << 20).into(), &"as-stored".into())
    );
    assert!(
        folder.run::<f32>(job).1.into_iter().eq(counts.iter().map(|&n| f32::from(n - 10) / 4.0))
    );
}
