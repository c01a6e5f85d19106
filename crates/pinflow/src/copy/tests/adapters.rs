//! Sources made of other sources.

use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::reference::assert_converted;
use super::*;
use crate::{Concat, Encoding, ErrorKind, Gather, Serial, View};

/// Checks some range of `source`, and its offer of memory, against the `stored` bytes of the whole.
fn check(source: &dyn Source, stored: &[u8], from: Encoding, ends: [Index; 2]) {
    let [a, b] = ends.map(|end| end.index(source.layout().len() + 1));
    let (range, size) = (a.min(b)..a.max(b), from.dtype().size());
    let rest = &stored[range.start * size..];
    for (to, store) in [from.dtype(), DType::F32].into_iter().flat_map(|t| STORES.map(|s| (t, s))) {
        let actual = filled(source, range.clone(), to, store, 0);
        assert_converted(&actual, &rest[..range.len() * size], from, to.into());
    }
    let memory = source.memory(range.start);
    assert_eq!(memory.is_some(), from.is_native() && !rest.is_empty());
    assert!(rest.starts_with(memory.unwrap_or_default()));
}

fn encodings() -> impl Strategy<Value = Encoding> {
    let dtypes = select(&[DType::U8, DType::U16, DType::F64][..]);
    (dtypes, select(&ORDERS[..])).prop_map(|(dtype, order)| Encoding::new(dtype, order))
}

fn view(bytes: &[u8], from: Encoding, shape: [usize; 2]) -> View<'_> {
    View::from_bytes(bytes, layout(from.dtype(), &shape)).unwrap().byte_order(from.byte_order())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_gather_of_joined_parts_equals_their_records_in_order(
        from in encodings(),
        width in select(&[0, 1, 3, 100, 1024][..]),
        heights in prop::collection::vec(0..5usize, 1..4),
        picks in prop::collection::vec(any::<Index>(), 0..150),
        ends in any::<[Index; 2]>(),
    ) {
        let record = width * from.dtype().size();
        let parts: Vec<_> =
            heights.iter().zip(0..).map(|(n, seed)| noise(n * record, seed)).collect();
        let views = parts.iter().zip(&heights).map(|(part, &n)| view(part, from, [n, width]));
        let (joined, whole) = (Concat::new(views).unwrap(), parts.concat());
        let records = heights.iter().sum();
        prop_assert_eq!(joined.layout(), layout(from.dtype(), &[records, width]));
        check(&joined, &whole, from, ends);

        let order: Vec<_> =
            picks.iter().filter(|_| records > 0).map(|i| i.index(records)).collect();
        let picked: Vec<u8> =
            order.iter().flat_map(|i| &whole[i * record..][..record]).copied().collect();
        check(&Gather::new(&joined, &order).unwrap(), &picked, from, ends);
    }
}

#[test]
fn a_gather_offers_each_run_of_consecutive_records_whole_and_no_more() {
    let values: Vec<u16> = (0..1000).collect();
    let runs = [500..563, 0..64, 100..165, 7..8, 200..500, 900..966];
    let gather = Gather::new(&values, Vec::from_iter(runs.iter().cloned().flatten())).unwrap();
    let rests = runs.iter().flat_map(|run| run.clone().map(|index| &values[index..run.end]));
    for (first, rest) in rests.enumerate() {
        assert_eq!(gather.memory(first), Some(bytemuck::cast_slice(rest)), "from {first}");
    }
}

#[test]
fn consecutive_indices_are_read_as_one_range() {
    let mut asked = Vec::<Range<usize>>::new();
    let source = Serial::new(layout(DType::U8, &[9, 2]), |range, out| {
        asked.push(range.clone());
        out.put(&range.map(|i| i as u8).collect::<Vec<_>>())
    });
    let gather = Gather::new(source, [4, 5, 6, 0, 0]).unwrap();
    assert!(gather.hints().is_serial());
    assert_eq!(all::<u8>(&gather), [8, 9, 10, 11, 12, 13, 0, 1, 0, 1]);
    assert_eq!(asked, [8..14, 0..2, 0..2]);
}

#[test]
fn an_index_past_the_end_is_named() {
    let error = Gather::new([0u8; 4], [0, 4]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
    assert!(error.to_string().starts_with("index 4 (at position 1 "), "{error}");
}

#[test]
fn a_part_that_does_not_match_is_named() {
    let error = Concat::stack([vec![0u8; 2], vec![0; 2], vec![0; 3]]).unwrap_err().to_string();
    assert!(error.starts_with("part 2 is 3 uint8, but part 0 is 2 uint8"), "{error}");
    let error = Concat::new([View::new(&[0u8]), View::new(&[0i8])]).unwrap_err().to_string();
    assert!(error.starts_with("part 1 is 1 int8"), "{error}");
    assert!(Concat::<Vec<u8>>::new([]).is_err());
}

#[test]
fn parts_of_different_types_take_the_values_of_the_common_one() {
    let parts = [View::new(&[1u8, 2]), View::new(&[2.9f32, 300.0])];
    let stack = Concat::stack_as(parts, DType::U8).unwrap();
    assert_eq!(stack.layout(), layout(DType::U8, &[2, 2]));
    assert_eq!(all::<u8>(&stack), [1, 2, 2, 255]);
    assert_eq!(all::<f32>(&stack), [1.0, 2.0, 2.0, 255.0]);
    assert_eq!((stack.memory(1), stack.memory(2)), (Some(&[2][..]), None));
}
