//! Bad input gets one clear message and a non-zero exit, and changes no file.

use crate::support::Folder;

#[test]
fn missing_empty_and_truncated_files_are_named() {
    let folder = Folder::with_input();
    let whole = std::fs::read(folder.path("in.npy")).unwrap();
    folder.write("empty.npy", "");
    folder.write("cut.npy", &whole[..whole.len() - 1]);
    for (name, words) in
        [("gone.npy", "gone.npy"), ("empty.npy", "is empty"), ("cut.npy", "cut short")]
    {
        folder.refuses(&format!("run {name} -o out.npy"), 1, words);
        folder.refuses(&format!("info {name}"), 1, words);
    }
}

#[test]
fn shapes_that_disagree_are_refused() {
    let folder = Folder::with_input();
    folder.write("in.raw", [0; 24]);
    folder.save("other.npy", &[4], &[0u8; 4]);
    folder.save("none.npy", &[0, 3], &[0u8; 0]);
    folder.refuses("run in.raw --raw-shape 5x3 --raw-dtype u16 -o out.npy", 1, "holds 24 bytes");
    let flatfield = "run in.npy --op flatfield --dark in.npy --flat other.npy -o out.npy";
    folder.refuses(flatfield, 1, "--flat other.npy: it is 4 uint8");
    folder.refuses("run none.npy --op max -o out.npy", 1, "no records");
}

#[test]
fn budgets_that_are_too_small_are_refused() {
    let folder = Folder::with_input();
    folder.refuses("run in.npy -o out.npy --device-memory 5", 1, "too small for one record");
    folder.refuses("run in.npy -o out.npy --pinned 31KiB", 1, "at least 32 KiB");
}

#[test]
fn wrong_usage_exits_with_2() {
    let folder = Folder::with_input();
    for (options, words) in [
        ("--op median", "median"),
        ("--mul 2", "--mul needs --op scale"),
        ("--op flatfield --dark in.npy", "--flat FILE"),
        ("--dtype f33", "unknown element type"),
        ("--pinned -1", "not a size"),
        ("--raw-shape 4x3", "--raw-dtype"),
        ("--order in.npy --shuffle 1", "cannot be used with"),
        ("--kernel k.c", "must end in .cl"),
        ("--device tpu", "not a device"),
    ] {
        folder.refuses(&format!("run in.npy -o out.npy {options}"), 2, words);
    }
    folder.refuses("run in.npy -o out.npy --device cuda:99", 1, "");
}

#[test]
#[cfg(unix)]
fn an_output_that_is_any_of_the_inputs_is_refused() {
    let folder = Folder::with_input();
    folder.save("dark.npy", &[3], &[0u8; 3]);
    folder.save("flat.npy", &[3], &[1u8; 3]);
    folder.write("in.raw", [0; 4]);
    folder.write("k.cl", "kernel void process() {}");
    std::os::unix::fs::symlink("k.cl", folder.path("soft.npy")).unwrap();
    std::fs::hard_link(folder.path("in.npy"), folder.path("hard.npy")).unwrap();
    for options in [
        "in.npy -o ./in.npy",
        "in.npy -o hard.npy",
        "in.npy --kernel k.cl -o soft.npy",
        "in.npy --order dark.npy -o dark.npy",
        "in.npy --op flatfield --dark dark.npy --flat flat.npy -o dark.npy",
        "in.npy --op flatfield --dark dark.npy --flat flat.npy -o flat.npy",
        "in.raw --raw-shape 2x2 --raw-dtype u8 -o in.mhd",
    ] {
        folder.refuses(&format!("run {options}"), 1, "is also an input");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_named() {
    let folder = Folder::with_input();
    folder.refuses("run in.npy -o /dev/full", 1, "the disk is full");
}

#[test]
fn a_second_operation_is_refused_rather_than_dropped() {
    Folder::with_input().refuses("run in.npy --op scale --op mean -o out.npy", 2, "only one --op");
}

#[test]
fn any_other_flag_given_twice_is_refused() {
    let folder = Folder::with_input();
    for line in [
        "run in.npy -o out.npy -o other.npy",
        "run in.npy -o out.npy --op scale --mul 2 --mul 3",
        "run in.npy -o out.npy --no-sync --no-sync",
        "--json info in.npy",
        "info in.npy --tensor a --tensor b",
        "phantom -o a.rctd --views 2 --views 3",
        "backproject a.rctd -o out.npy --size 8 --preview a.png --window 0 1 --window 0 2",
        "bench --only sizes --only feed",
    ] {
        folder.refuses(line, 2, "cannot be used multiple times");
    }
    folder.refuses("run in.npy -o out.npy --op max --op max", 2, "only one --op");
}
