//! `--order`, `--shuffle` and `--cache`.

use crate::support::Folder;

#[test]
fn an_order_reads_the_same_however_it_was_saved() {
    let folder = Folder::with_input();
    let utf16 = "\u{feff}3\r\n0\r\n3\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        "3\n0\n3",
        "\u{feff}index\r\n3\r\n\r\n0\r\n3\r\n",
        "3\r0\r3\r",
        "3,0,3\n",
        " 3 0\t3 # all\n",
        "[3, 0, 3]",
        "```\n3\n0\n3\n```\n",
        "# saved\n3.000000000000000000e+00\n0.0\n\"3e+00\"\n",
    ];
    for bytes in texts.map(Vec::from).into_iter().chain([utf16]) {
        folder.write("order.txt", &bytes);
        let got = folder.run::<u16>("in.npy --order order.txt");
        assert_eq!(got, (vec![3, 3], vec![9, 10, 11, 0, 1, 2, 9, 10, 11]), "{bytes:?}");
    }
    folder.save("order.npy", &[2], &[1i64, 0]);
    assert_eq!(folder.run::<u16>("in.npy --order order.npy").1, [3, 4, 5, 0, 1, 2]);
}

#[test]
fn a_bad_or_ambiguous_order_is_refused_with_its_line() {
    let folder = Folder::new();
    folder.save("in.npy", &[2000], &[0u8; 2000]);
    for (text, words) in [
        ("0\r\n\r\n2000\r\n", "line 3: index 2000 is out of range"),
        ("-1\n", "line 1: index -1 is out of range"),
        ("1\n2.5\n", "line 2: 2.5 is not a whole number"),
        ("1O\n2\n", "line 1: \"1O\" is not an index"),
        (",index\n0,3\n1,2\n", "line 2: \"0,3\" is a row of a table"),
        ("7\n1,234\n", "line 2: \"1,234\" could be one number"),
        ("1,234", "line 1: \"1,234\" could be one number"),
        ("\"1,234\"\n\"2,500\"\n", "thousands separator"),
        ("5\n1,234\n3,500\n", "line 2: \"1,234\" could be one number"),
        ("5\n1.000\n", "line 2: \"1.000\" could be one number"),
        ("step index\n7 5\n9 3\n", "line 2: \"7 5\" is a row of a table"),
        (",0\n0,5\n", "is a row of a table"),
        ("0,5\n1,3\n2,9\n", "first column numbers the rows"),
        ("\"x\"\n\"1\" 5\n\"2\" 3\n", "first column numbers the rows"),
        ("3,0\n2,0\n", "decimal comma"),
        ("index\n", "lists no indices"),
        ("\0\0\0", "not a text file"),
    ] {
        folder.write("order.txt", text);
        folder.refuses("run in.npy -o out.npy --order order.txt", 1, words);
    }
    folder.save("order.npy", &[2], &[1i32, -1]);
    folder.refuses("run in.npy -o out.npy --order order.npy", 1, "position 1: index -1");
}

#[test]
fn an_order_that_only_resembles_an_ambiguous_one_is_read() {
    let folder = Folder::new();
    folder.save("in.npy", &[2000], &(0..2000).collect::<Vec<u16>>());
    for (text, indices) in [
        ("1 234", &[1, 234][..]),
        ("100,200,300\n400\n", &[100, 200, 300, 400]),
        ("5.000\n1.000\n", &[5, 1]),
        ("frame order\n0 5\n", &[0, 5]),
        ("0 1\n2 3\n", &[0, 1, 2, 3]),
    ] {
        folder.write("order.txt", text);
        assert_eq!(folder.run::<u16>("in.npy --order order.txt").1, indices, "{text:?}");
    }
}

#[test]
fn a_shuffle_is_the_librarys_for_the_same_seed() {
    let folder = Folder::new();
    folder.save("in.npy", &[500], &(0..500).collect::<Vec<u64>>());
    let expected = pinflow::Order::shuffled(7).indices(500, 0).unwrap();
    let (_, got) = folder.run::<u64>("in.npy --shuffle 7");
    assert!(got.iter().map(|&index| index as usize).eq(expected));
}

#[test]
fn a_cached_record_is_uploaded_once() {
    let folder = Folder::new();
    folder.save("in.npy", &[4, 4096], &[1u8; 4 * 4096]);
    folder.write("order.txt", "0 1 2 3\n".repeat(5));
    let cached = folder.json("run in.npy -o out.npy --order order.txt --cache 1MiB");
    assert_eq!((&cached["records"], &cached["cache_hits"]), (&20.into(), &16.into()));
    // The table that says where each record lies is uploaded too.
    assert_eq!(cached["bytes_uploaded"].as_u64().unwrap() / 4096, 4);
    assert_eq!(folder.json("run in.npy -o out.npy --order order.txt")["cache_hits"], 0);
}

#[test]
#[cfg(target_os = "linux")]
fn an_order_that_is_larger_than_memory_is_refused() {
    let folder = Folder::with_input();
    // Holes read as zeros, so 400 million indices take no room on the disk.
    folder.save("order.npy", &[0], &[0u8; 0]);
    let header = std::fs::read(folder.path("order.npy")).unwrap();
    let text = String::from_utf8_lossy(&header[10..]).replace("(0,), }        ", "(400000000,), }");
    folder.write("order.npy", [&header[..10], text.as_bytes()].concat());
    let file = std::fs::File::options().write(true).open(folder.path("order.npy")).unwrap();
    file.set_len(header.len() as u64 + 400_000_000).unwrap();

    let run = "\"$0\" run in.npy -o out.npy --json --order";
    for (script, kind) in [
        (format!("{run} order.npy"), "out-of-memory"),
        (format!("yes 3 | {run} /dev/stdin"), "out-of-memory"),
        (format!("yes 3 | tr '\\n' , | {run} /dev/stdin"), "io"),
    ] {
        let output = std::process::Command::new("sh")
            .args(["-c", &format!("ulimit -v 200000; {script}")])
            .arg(assert_cmd::cargo::cargo_bin("pinflow"))
            .current_dir(folder.path(""))
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(1), "{script}");
        let json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(json["kind"] == kind && json["error"].to_string().contains("memory"), "{json}");
    }
}
