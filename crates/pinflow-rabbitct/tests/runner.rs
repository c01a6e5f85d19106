//! The module, loaded by a C program that behaves as RabbitCT's runner does.
#![cfg(target_os = "linux")]

use std::process::Command;

#[test]
fn a_runner_gets_the_volume_within_the_timed_calls_and_a_reason_for_each_failure() {
    let folder = tempfile::tempdir().unwrap();
    let (source, runner) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/runner.c"), folder.path().join("runner"));
    let built = Command::new("cc").args([source, "-ldl", "-lm", "-o"]).arg(&runner).status();
    assert!(built.expect("cc runs").success());
    let module = std::env::current_exe().unwrap().with_file_name("libpinflow_rabbitct.so");
    let output = Command::new(runner).arg(module).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {said}", output.status);
    assert!(said.contains("RCTLoadAlgorithm has not succeeded") && said.contains("not finite"));
}
