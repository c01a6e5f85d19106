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
    let traced = Command::new("strace").args(["-o", "/dev/null", "true"]).status();
    if !traced.is_ok_and(|status| status.success()) {
        return eprintln!("not checked: strace is missing, or may not trace");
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
