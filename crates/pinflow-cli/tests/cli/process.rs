//! Signals, closed streams and the calls that reach the disk.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use crate::support::Folder;

#[test]
fn a_signal_leaves_no_partial_output_and_keeps_the_earlier_file() {
    for (signal, number) in [("INT", 2), ("TERM", 15)] {
        let (folder, inputs) = (Folder::new(), Folder::new());
        folder.write("out.npy", "an earlier result");
        // A terabyte of holes takes no room, and far longer than this test.
        let input = inputs.path("in.raw");
        std::fs::File::create(&input).unwrap().set_len(1 << 40).unwrap();
        let before = folder.contents();
        let line = "run --raw-shape 1073741824x1024 --raw-dtype u8 --op max -o out.npy --json";
        let mut command = folder.command(line);
        command.arg(&input).args(["--device-memory", "1M"]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();

        let descriptors = format!("/proc/{}/fd", child.id());
        let is_output = |entry: std::fs::DirEntry| {
            entry.path().read_link().is_ok_and(|file| file.starts_with(folder.path("")))
        };
        while !std::fs::read_dir(&descriptors).unwrap().flatten().any(is_output) {
            assert!(child.try_wait().unwrap().is_none(), "the run ended by itself");
            std::thread::yield_now();
        }
        let kill = format!("kill -{signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());

        let output = child.wait_with_output().unwrap();
        let json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((output.status.signal(), &json["kind"]), (Some(number), &"interrupted".into()));
        assert_eq!(folder.contents(), before);
    }
}

#[test]
fn closed_streams_are_no_failure() {
    let folder = Folder::with_input();
    for line in ["info in.npy", "run in.npy -o out.npy --json", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status =
            folder.command(line).stderr(writer.try_clone().unwrap()).stdout(writer).status();
        assert_eq!(status.unwrap().code(), Some(0), "{line}");
    }
}

#[test]
fn a_signal_ends_a_run_that_is_still_opening_its_inputs() {
    let folder = Folder::with_input();
    assert!(Command::new("mkfifo").arg(folder.path("order")).status().unwrap().success());
    let mut command = folder.command("run in.npy --order order -o out.npy");
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    // This returns once the run has opened the pipe. The run then waits for text that never comes.
    let _writer = std::fs::File::options().write(true).open(folder.path("order")).unwrap();
    let kill = format!("kill -INT {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().signal(), Some(2));
    assert!(!folder.path("out.npy").exists());
}

#[test]
fn every_file_is_synced_before_it_takes_its_name_and_its_folder_after() {
    if !can_trace() {
        return;
    }
    let folder = Folder::with_input();
    // The calls of `line` in order, as `s` for a sync and `r` for a rename.
    let calls = |line: &str| {
        let mut command = Command::new("strace");
        command.args(["-f", "-o", "calls", "-e", "trace=fsync,fdatasync,/^rename"]);
        command.arg(assert_cmd::cargo::cargo_bin("pinflow")).args(line.split(' '));
        command.current_dir(folder.path("")).env("PINFLOW_DEVICE", "host");
        assert!(command.output().unwrap().status.success(), "{line}");
        let log = std::fs::read_to_string(folder.path("calls")).unwrap();
        let names = log.lines().filter_map(|call| Some(call.split_once('(')?.0));
        // strace also prints `???(` for a thread that the exit ends.
        let names = names.filter(|name| name.contains("sync") || name.contains("rename"));
        String::from_iter(names.map(|name| if name.contains("rename") { 'r' } else { 's' }))
    };
    for (line, files) in [
        ("run in.npy -o out.npy --trace trace.json", 2),
        ("phantom -o scan.rctd --views 2 --width 8 --height 8", 1),
        ("backproject scan.rctd --size 4 -o out.npy --preview a.png --trace trace.json", 3),
    ] {
        assert_eq!(calls(line), "srs".repeat(files), "{line}");
        assert_eq!(calls(&format!("{line} --no-sync")), "r".repeat(files), "{line}");
    }
    // A chunk in two folders, the metadata and the array's folder; four files and their folder.
    assert_eq!(calls("run in.npy -o out.zarr"), "sssssrs");
    assert_eq!(calls("run in.npy -o rows/%d.tif"), "sssssrs");
}

#[test]
#[cfg(target_os = "linux")]
fn a_series_that_fails_or_is_killed_at_any_rename_is_never_read_as_a_mixture() {
    if !can_trace() {
        return;
    }
    let earlier = Vec::from_iter(0..12u16);
    let new = Vec::from_iter(100..112u16);
    for (shares_folder, fault) in
        [(false, "signal=KILL"), (true, "signal=KILL"), (true, "error=EIO")]
    {
        let folder = Folder::with_input();
        folder.save("new.npy", &[4, 3], &new);
        for when in 1.. {
            let _ = std::fs::remove_dir_all(folder.path("rows"));
            folder.json("run in.npy -o rows/%d.tif --no-sync");
            if shares_folder {
                folder.write("rows/notes.txt", "kept");
            }
            let mut command = Command::new("strace");
            command.args(["-f", "-o", "/dev/null", "-e"]);
            command.arg(format!("inject=/^rename:{fault}:when={when}"));
            command.arg(assert_cmd::cargo::cargo_bin("pinflow"));
            command.args("run new.npy -o rows/%d.tif --no-sync --device host".split(' '));
            let succeeded = command.current_dir(folder.path("")).output().unwrap().status.success();

            assert_eq!(folder.path("rows/notes.txt").exists(), shares_folder);
            let first = std::fs::read(folder.path("rows/0.tif")).unwrap();
            if first.starts_with(b"pinflow was stopped") {
                assert!(shares_folder && fault == "signal=KILL");
                folder.refuses("run rows -o out.npy", 1, "0.tif");
                continue;
            }
            let found = folder.run::<u16>("rows").1;
            assert_eq!(&found, if succeeded { &new } else { &earlier }, "{fault} at {when}");
            if succeeded {
                assert!(when > 1, "no fault was injected");
                break;
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn can_trace() -> bool {
    let traced = Command::new("strace").args(["-o", "/dev/null", "true"]).status();
    let works = traced.is_ok_and(|status| status.success());
    if !works {
        eprintln!("not checked: strace is missing, or may not trace");
    }
    works
}
