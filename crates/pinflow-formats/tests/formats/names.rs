//! The order that names give the files of a folder.

use pinflow::Result;
use pinflow_formats::{Dataset, open};

use crate::support::*;

/// Opens a folder of images with these names, each filled with its position among them.
fn folder_of(names: &str) -> Result<(Vec<u16>, Dataset)> {
    let folder = Folder::new();
    for (position, name) in (0..).zip(names.split('|')) {
        folder.ramp(&format!("{name}.tif"), &[1, 1], position);
    }
    open(folder.root()).map(|stack| (values(&stack), stack))
}

#[test]
fn numbers_sort_by_value() {
    for names in [
        "tilt_-20.0|tilt_-10.0|tilt_-2.5|tilt_-2.25|tilt_0.0|tilt_0.5|tilt_10.0",
        "-3|-2|-1|0|1|2",
        "tilt-20|tilt-10|tilt0|tilt10",
        "tilt-20|tilt-10|tilt+0|tilt+10",
        "tilt_-30deg|tilt_-20deg|tilt_-10deg",
        "t[\u{2212}2]|t[\u{2212}1]|t[0]",
        "z--2|z--1|z-0|z-1",
        "z--1|z-0|z-1|z-2",
        "a_0|a_0.5|a_1|a_1.5|a_10",
        "a_0,05|a_0,1|a_0,15|a_0,2",
        "a_0.05|a_0.1|a_0.15|a_0.2",
        "lr_1e-05|lr_5e-05|lr_0.0001|lr_0.01",
        "1.01|1.02|1.10|2.01",
        "x1_y-1|x1_y0|x1_y1|x2_y-1|x2_y0|x2_y1",
        // No signs, and no decimals.
        "img-1|img-2|img-10",
        "scan - 1|scan - 2|scan - 10",
        "2024-01-31|2024-02-01|2024-02-02|2025-01-01",
        "01-31-2024|02-01-2024|02-02-2024",
        "s_01.03.2024_2|s_02.03.2024_1",
        "run_3-1|run_3-2|run_3-10",
        "1.2.9|1.2.10|1.10.1",
        "blue|green|Red",
    ] {
        let (order, _) = folder_of(names).unwrap();
        assert_eq!(order, ramp(0, names.split('|').count()), "{names}");
    }
}

#[test]
fn names_that_leave_the_order_in_doubt_are_refused() {
    for (names, words) in [
        ("s_1.8|s_1.9|s_1.10", ["s_1.10.tif", "two counters"]),
        ("s_0.0|s_0.25|s_0.5", ["s_0.25.tif", "decimals"]),
        ("s--1|s--2", ["s--1.tif", "two dashes"]),
        ("31-12-2023|01-01-2024", ["01-01-2024.tif", "dates"]),
        ("s_31.01.2024|s_01.02.2024", ["s_31.01.2024.tif", "dates"]),
        ("12_30_2023|01_15_2024", ["12_30_2023.tif", "dates"]),
        ("s1|s01|s2", ["s01.tif", "the same numbers"]),
        ("s_179|s_180|s_181|s_180deg", ["s_179.tif", "not fit s_180deg.tif"]),
        ("s_1|s_2|s_2 (copy)", ["s_1.tif", "not fit s_2 (copy).tif"]),
        ("s|s_1|s_2", ["s_1.tif", "not fit s.tif"]),
        ("dark_1|dark_2|p_1|p_2|p_3", ["p_1.tif", "not fit dark_1.tif, dark_2.tif"]),
        ("img-1|img-2|img-3|img4", ["img-1.tif", "not fit img4.tif"]),
    ] {
        assert_fails(folder_of(names), &[words[0], words[1], "List the files"]);
    }
}

#[test]
fn each_gap_is_named() {
    for (names, lacks) in [
        ("s_0000|s_0001|s_0002|s_0004|s_0005", "s_0003"),
        ("s-1|s-2|s-6|s-8", "s-3 to s-5, s-7"),
        ("s0|s10|s20|s40|s50", "s30"),
        ("t_-6.0|t_-4.0|t_0.0|t_2.0", "t_-2.0"),
        ("a0.00|a0.33|a0.67|a1.33|a1.67", "a1.00"),
        ("t1_z1|t1_z2|t1_z3|t2_z1|t2_z2|t3_z1|t3_z2|t3_z3", "t2_z3"),
        ("t1_z1|t1_z2|t2_z1|t2_z2|t4_z1|t4_z2", "t3_z1"),
    ] {
        let (_, stack) = folder_of(names).unwrap();
        let [notice] = stack.notices() else { panic!("{names}: {:?}", stack.notices()) };
        assert!(notice.ends_with(&format!("it lacks {lacks}")), "{notice}");
    }
}

#[test]
fn even_steps_and_irregular_numbers_are_no_gaps() {
    for names in [
        "s5|s10|s15",
        "s_-20|s_-10|s_-2.5|s_0|s_0.5|s_10",
        "1_0.5|2_7.5|3_9.5",
        "a0.00|a0.33|a0.67",
    ] {
        assert_eq!(folder_of(names).unwrap().1.notices(), [""; 0], "{names}");
    }
}

#[test]
fn a_recording_is_followed_by_the_files_that_continue_it() {
    for names in [
        "run|run@0001|run@0002",
        "run|run_X2|run_X3",
        "run|run-1|run-2",
        "run|run (2)|run (3)",
        "run_1|run_1@0001|run_2|run_2@0001",
    ] {
        let folder = Folder::new();
        for (first, name) in (0..).step_by(2).zip(names.split('|')) {
            folder.ramp(&format!("{name}.tif"), &[2, 1, 1], first);
        }
        let whole = open(folder.root()).unwrap();
        assert_eq!(values(&whole), ramp(0, 2 * names.split('|').count()), "{names}");
        assert_eq!(whole.notices(), [""; 0]);
    }
}

#[test]
fn a_part_of_a_recording_that_is_not_read_is_named() {
    let folder = Folder::new();
    for name in ["run.tif", "run@0001.tif", "run@0003.tif"] {
        folder.ramp(name, &[2, 1, 1], 0);
    }
    assert!(open(folder.root()).unwrap().notices()[0].ends_with("it lacks run@0002"));
    assert!(open(folder.path("run.tif")).unwrap().notices()[0].contains("run@0001.tif"));
}

#[test]
fn a_stranger_beside_a_split_recording_is_refused() {
    let folder = Folder::new();
    for name in ["run.tif", "run_1.tif", "run_2.tif", "run_backup.tif"] {
        folder.ramp(name, &[2, 1, 1], 0);
    }
    assert_fails(open(folder.root()), &["not fit run_backup.tif"]);
}

#[test]
fn names_with_no_pattern_are_not_stacked_in_silence() {
    for names in ["dark|flat|scan", "img_1|mask"] {
        assert!(folder_of(names).unwrap().1.notices()[0].contains("no one pattern"), "{names}");
    }
}

#[test]
fn a_stack_beside_numbered_images_is_a_stranger() {
    let folder = Folder::new();
    folder.ramp("scan.tif", &[2, 1, 1], 0);
    folder.ramp("scan_1.tif", &[1, 1], 0);
    folder.ramp("scan_2.tif", &[1, 1], 0);
    assert_fails(open(folder.root()), &["not fit scan.tif"]);
}

#[test]
fn the_last_file_of_a_recording_may_hold_a_single_time_point() {
    let folder = Folder::new();
    folder.ramp("run.tif", &[2, 3, 1, 1], 0);
    folder.ramp("run_1.tif", &[3, 1, 1], 6);
    assert_holds(&open(folder.root()).unwrap(), &[3, 3, 1, 1], &ramp(0, 9));
}
