//! Parts of data sets, beside the same indexing done element by element.

use pinflow::{DType, ErrorKind};
use pinflow_formats::{Compression, CreateOptions, Dataset, Index, OpenOptions, open};

use crate::support::{Folder, assert_fails, assert_holds, layout, ramp, values};

/// An array as its shape and its elements.
pub type Plain = (Vec<usize>, Vec<u16>);

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}

fn select(data: &Dataset, text: &str) -> pinflow::Result<Dataset> {
    data.select(&Index::parse_list(text)?)
}

/// The elements at `positions` along each axis, with the axes in `order`.
fn picked((shape, elements): &Plain, positions: &[Vec<usize>], order: &[usize]) -> Vec<u16> {
    let mut offsets = vec![0];
    for &axis in order {
        let stride: usize = shape[axis + 1..].iter().product();
        let along = |offset| positions[axis].iter().map(move |at| offset + at * stride);
        offsets = offsets.into_iter().flat_map(along).collect();
    }
    offsets.into_iter().map(|offset| elements[offset]).collect()
}

/// Selects from both and transposes them alike, at random.
fn step(data: &Dataset, plain: &Plain, random: &mut Random) -> (Dataset, Plain) {
    let mut indices = Vec::new();
    let mut positions = Vec::new();
    let mut kept = Vec::new();
    for (axis, &len) in plain.0.iter().enumerate() {
        let first = random.below(len);
        let step = [1, 1, -1, 2, -3, 300][random.below(6)];
        let (index, picks) = match random.below(8) {
            0 => (Index::At(first as isize - len as isize), vec![first]),
            1..4 => (Index::ALL, (0..len).collect()),
            _ => {
                let all = (0..).map(|count| first as isize + count * step);
                let inside = all.map_while(|at| usize::try_from(at).ok().filter(|&at| at < len));
                (Index::Slice { start: Some(first as isize), stop: None, step }, inside.collect())
            }
        };
        kept.extend((!matches!(index, Index::At(_))).then_some(axis));
        indices.push(index);
        positions.push(picks);
    }
    let mut axes = Vec::from_iter(0..kept.len() as isize);
    if random.below(3) > 0 {
        (1..axes.len()).for_each(|last| axes.swap(last, random.below(last + 1)));
    }
    let mut order = Vec::from_iter(axes.iter().map(|&at| kept[at as usize]));
    let shape = order.iter().map(|&axis| positions[axis].len()).collect();
    order.extend((0..plain.0.len()).filter(|axis| !kept.contains(axis)));
    let part = data.select(&indices).unwrap().transpose(&axes).unwrap();
    (part, (shape, picked(plain, &positions, &order)))
}

/// Checks selections of `data`, and selections of those, which holds [`ramp`].
pub fn assert_selections_hold(data: &Dataset, rounds: usize) {
    let whole = (data.layout().shape().to_vec(), ramp(0, data.layout().len()));
    let mut random = Random(7);
    for _ in 0..rounds {
        let (part, plain) = step(data, &whole, &mut random);
        assert_holds(&part, &plain.0, &plain.1);
        let (part, plain) = step(&part, &plain, &mut random);
        assert_holds(&part, &plain.0, &plain.1);
    }
}

#[test]
fn any_selection_and_transposition_gives_numpys_elements() {
    let folder = Folder::new();
    for shape in [&[9][..], &[5, 700], &[6, 7, 8], &[3, 20, 301, 3], &[2, 1, 3, 4, 5]] {
        assert_selections_hold(&open(folder.ramp("x.npy", shape, 0)).unwrap(), 60);
    }
}

#[test]
fn a_transposition_of_several_tiles_or_many_files_is_right() {
    let folder = Folder::new();
    assert_selections_hold(&open(folder.ramp("x.npy", &[7, 701, 513], 0)).unwrap(), 8);
    let series = Folder::new();
    (0..40).for_each(|at| drop(series.ramp(&format!("{at}.tif"), &[5, 300], at * 1500)));
    assert_selections_hold(&open(series.root()).unwrap(), 20);
}

#[test]
fn bounds_ellipses_and_new_axes_mean_what_they_do_in_numpy() {
    let folder = Folder::new();
    let data = open(folder.ramp("x.npy", &[4, 3], 0)).unwrap();
    for (text, shape, expected) in [
        ("-99:99,1", &[4][..], &[1, 4, 7, 10][..]),
        (" [ 99:-99:-2 , -1 ] ", &[2], &[11, 5]),
        ("...,0", &[4], &[0, 3, 6, 9]),
        ("1,...,None", &[3, 1], &[3, 4, 5]),
        ("(None,2:0:-1,1:-1,)", &[1, 2, 1], &[7, 4]),
        ("1,2", &[], &[5]),
        ("3:1", &[0, 3], &[]),
        ("::-9223372036854775808,::9223372036854775807", &[1, 1], &[9]),
    ] {
        assert_holds(&select(&data, text).unwrap(), shape, expected);
    }
    assert_holds(&select(&select(&data, "None").unwrap(), ":0").unwrap(), &[0, 4, 3], &[]);
    assert_eq!(values(&data.take(&[3, 0, 3]).unwrap()), [9, 10, 11, 0, 1, 2, 9, 10, 11]);
    assert_eq!(values(&data.take(&[1, 2]).unwrap()), [3, 4, 5, 6, 7, 8]);

    for text in ["4", "-5", "0,0,0", "...,..."] {
        assert_eq!(select(&data, text).unwrap_err().kind(), ErrorKind::OutOfRange, "{text}");
    }
    assert_fails(select(&data, "::0"), &["step cannot be zero"]);
    for text in ["", "1,,2", "1.5", "1:2:3:4", "1-3"] {
        assert_fails(select(&data, text), &["is no index"]);
    }
    for axes in [&[0][..], &[0, 0], &[0, 2], &[0, 1, 2]] {
        assert_fails(data.transpose(axes), &["do not fit", "4 x 3"]);
    }
}

#[test]
fn every_element_keeps_its_place_in_space() {
    let folder = Folder::new();
    let options = CreateOptions::new().spacing(&[0.5, 2.0, 3.0]).origin(&[10.0, 20.0, 30.0]);
    let output = options.create(folder.path("x.mha"), &layout(DType::U16, &[4, 5, 6])).unwrap();
    pinflow::write_from(&output, 0, &ramp(0, 120)).and_then(|()| output.commit()).unwrap();
    let data = open(folder.path("x.mha")).unwrap();
    let placed = |part: Dataset| [part.spacing(), part.origin()].map(|axes| axes.unwrap().to_vec());
    let part = select(&data, "1:,::2,::-1").unwrap();
    assert_eq!(placed(part.clone()), [[0.5, 4.0, 3.0], [12.5, 20.0, 33.0]]);
    assert_eq!(placed(select(&data, ":,2").unwrap()), [[0.5, 3.0], [10.0, 30.0]]);
    assert_eq!(placed(data.transpose(&[1, 0, 2]).unwrap()), [[0.5, 3.0, 2.0], [10.0, 30.0, 20.0]]);

    let turned = part.transpose(&[1, 0, 2]).unwrap();
    let output = CreateOptions::new().like(&turned).create(folder.path("y.mha"), &turned.layout());
    let output = output.unwrap();
    pinflow::write_from(&output, 0, &values(&turned)).and_then(|()| output.commit()).unwrap();
    let header =
        String::from_utf8_lossy(&std::fs::read(folder.path("y.mha")).unwrap()).into_owned();
    assert!(header.contains("= -1.0 0.0 0.0 0.0 0.0 1.0 0.0 1.0 0.0\nOffset = 12.5 20.0 33.0\n"));
}

/// What `work` reads on this thread, and a few bytes more. `None` where the system does not count.
pub fn bytes_read_by(work: impl FnOnce()) -> Option<usize> {
    let so_far = || {
        let counts = std::fs::read_to_string("/proc/thread-self/io").ok()?;
        counts.lines().next()?.strip_prefix("rchar: ")?.parse::<usize>().ok()
    };
    let before = so_far();
    work();
    if before.is_none() {
        eprintln!("not checked: this system does not count what a thread reads");
    }
    Some(so_far()? - before?)
}

#[test]
fn a_slice_of_a_tensor_reads_only_its_bytes() {
    let folder = Folder::new();
    let header = br#"{"w":{"dtype":"U16","shape":[512,2048],"data_offsets":[0,2097152]}}"#;
    folder.put("m.safetensors", [&header.len().to_le_bytes()[..], header, &[1; 2 << 20]].concat());
    let tensor = open(folder.path("m.safetensors::w")).unwrap();
    for text in ["128:256", ":,512:1024", "::4"] {
        let part = select(&tensor, text).unwrap();
        let mut values = vec![0u16; 512 * 512];
        let read = bytes_read_by(|| pinflow::read_into(&part, 0, &mut values).unwrap());
        assert!(read.is_none_or(|read| read < 2 * values.len() + 512), "{text}: {read:?}");
    }
}

#[test]
fn a_file_whose_name_has_two_colons_is_that_file() {
    let folder = Folder::new();
    folder.ramp("a.npy", &[2], 0);
    std::fs::rename(folder.ramp("b.npy", &[2], 5), folder.path("a.npy::b.npy")).unwrap();
    assert_eq!(values(&open(folder.path("a.npy::b.npy")).unwrap()), [5, 6]);
    assert_fails(open(folder.path("a.npy::c")), &["a.npy is a npy file", "no named"]);
    assert_fails(open(folder.path("gone.npz::c")), &["cannot open", "gone.npz:"]);
}

#[test]
fn scattered_records_come_whole_from_splits_and_joins_of_chunked_files() {
    let folder = Folder::new();
    let write = |name: &str, first: u16, records: usize| {
        let options = CreateOptions::new().chunks(&[8, 1, 2]).sync(false);
        let options = options.compression(Compression::Gzip);
        let layout = layout(DType::U16, &[records, 2, 3]);
        let output = options.create(folder.path(name), &layout).unwrap();
        pinflow::write_from(&output, 0, &ramp(first, records * 6)).unwrap();
        output.commit().unwrap();
        folder.path(name)
    };
    let paths = [write("a.h5", 0, 21), write("b.h5", 126, 19)];
    let joined = OpenOptions::new().open_all(&paths).unwrap();
    for (slice, first) in [(":", 0), ("8:", 8), ("3:38", 3)] {
        let split = joined.select(&Index::parse_list(slice).unwrap()).unwrap();
        let shuffled = Vec::from_iter((0..50).map(|at| at * 11 % 32).filter(|at| at % 5 != 2));
        for order in [shuffled, (0..32).step_by(3).collect()] {
            let mut values = vec![0u16; order.len() * 6];
            pinflow::read_into(&split.take(&order).unwrap(), 0, &mut values).unwrap();
            let expected = order.iter().flat_map(|at| ramp(6 * (first + *at as u16), 6));
            assert!(values.into_iter().eq(expected), "{slice}: {order:?}");
        }
    }
}
