//! Signals and closed streams.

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
