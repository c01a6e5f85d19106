//! Reading a virtual set. Where mappings overlap the last counts, and where none is, the fill value.

use std::ops::Range;

use pinflow::{ByteOrder, Codec, Coded, Encoding, Error, Fill, Layout, Part, Result};

use super::mapping::Mapping;
use crate::chunked::grid::{boxes_of_run, repeat, volume};
use crate::payload::Payload;

pub(super) struct VirtualArray {
    layout: Layout,
    /// One element, in native order.
    fill: Vec<u8>,
    mappings: Vec<Mapping>,
    /// Each mapping's first record and its number, in order, with the last record that it or any
    /// before it reaches.
    by_start: Vec<[usize; 3]>,
    has_coded_source: bool,
}

impl VirtualArray {
    pub fn new(layout: Layout, fill: Vec<u8>, mappings: Vec<Mapping>) -> Self {
        let reach = |(number, mapping): (usize, &Mapping)| {
            let records = mapping.target.0.first().map_or(0..1, |axis| axis.hull());
            [records.start, number, records.end]
        };
        let mut by_start: Vec<_> = mappings.iter().enumerate().map(reach).collect();
        by_start.sort_unstable();
        for at in 1..by_start.len() {
            by_start[at][2] = by_start[at][2].max(by_start[at - 1][2]);
        }
        let mut array = Self { layout, fill, mappings, by_start, has_coded_source: false };
        let is_coded = |&[record, ..]: &[usize; 3]| array.coded_record(record).is_some();
        array.has_coded_source = array.by_start.iter().any(is_coded);
        array
    }

    /// The numbers of the mappings that have a part in `records`, in order.
    fn mappings_of(&self, records: Range<usize>) -> Vec<usize> {
        let begun =
            &self.by_start[..self.by_start.partition_point(|[start, ..]| *start < records.end)];
        let near = begun.iter().rev().take_while(|[.., end]| *end > records.start);
        let has_a_part = |&number: &usize| {
            let axis = self.mappings[number].target.0.first();
            axis.is_none_or(|axis| axis.rank(records.start) < axis.rank(records.end))
        };
        let mut numbers: Vec<_> = near.map(|&[_, number, _]| number).filter(has_a_part).collect();
        numbers.sort_unstable();
        numbers
    }

    /// If all of `record` is one run of a source that a kernel can decode to this type: the
    /// mapping's number, the source, and the run's first element.
    fn coded_record(&self, record: usize) -> Option<(usize, &dyn Coded, usize)> {
        let number = self.mappings_of(record..record + 1).pop()?;
        let mapping = &self.mappings[number];
        let source = &mapping.source;
        let wanted = Encoding::new(self.layout.dtype(), ByteOrder::Little);
        let is_same = Encoding::new(source.layout.dtype(), source.order) == wanted;
        let coded = source.payload.coded().filter(|_| is_same)?;
        Some((number, coded, mapping.start_of(record, &self.layout)?))
    }
}

impl Payload for VirtualArray {
    fn read(&self, offset: usize, mut out: &mut [u8]) -> Result<()> {
        let size = self.layout.dtype().size();
        let run = offset / size..(offset + out.len()) / size;
        boxes_of_run(self.layout.shape(), run).try_for_each(|ranges| {
            let share = out.split_off_mut(..volume(&ranges) * size);
            self.read_box(&self.layout, &ranges, share.expect("the boxes make up the run"))
        })
    }

    fn read_box(&self, _: &Layout, ranges: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        let numbers = self.mappings_of(ranges.first().cloned().unwrap_or(0..1));
        let mut mappings = numbers.iter().map(|&number| &self.mappings[number]);
        if !mappings.clone().any(|m| volume(&m.target.ranks_within(ranges)) == volume(ranges)) {
            repeat(&self.fill, out);
        }
        mappings.try_for_each(|mapping| mapping.read(ranges, out))
    }

    /// A record, if its sources have chunks that one thread decodes best.
    fn granule(&self) -> Option<usize> {
        let mapping = self.mappings.first()?;
        let source = &mapping.source;
        let len = source.payload.granule()? / source.layout.dtype().size();
        let is_aligned = mapping.start_of(0, &self.layout).is_some();
        Some(if is_aligned { len } else { self.layout.record().len() } * self.layout.dtype().size())
            .filter(|&bytes| bytes <= crate::chunked::LARGEST_PIECE)
    }

    /// The first source's chunk shape, if its records have this array's shape.
    fn chunk_shape(&self) -> Option<Vec<usize>> {
        let source = &self.mappings.first()?.source;
        let is_alike = source.layout.shape().get(1..) == self.layout.shape().get(1..);
        source.payload.chunk_shape().filter(|_| is_alike)
    }

    fn coded(&self) -> Option<&dyn Coded> {
        self.has_coded_source.then_some(self)
    }
}

impl Coded for VirtualArray {
    fn codec(&self) -> Codec {
        Codec::BitshuffleLz4
    }

    fn part(&self, at: usize) -> Result<Part> {
        let len = self.layout.record().len();
        let record = at / len;
        let Some((number, coded, start)) = self.coded_record(record) else {
            return Ok(Part::uncoded(record * len..(record + 1) * len));
        };
        let part = coded.part(start + at % len)?;
        // A chunk of several records is sent once for all of them that follow each other here too.
        let follows = |&later: &usize| {
            let next = start + later * len;
            next < part.elements.end
                && self
                    .coded_record(record + later)
                    .is_some_and(|(n, _, s)| (n, s) == (number, next))
        };
        let records = 1 + (1..).take_while(follows).count();
        Ok(part.moved(start..start + records * len, record * len))
    }

    fn fill_part(&self, part: &Part, bytes: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let len = self.layout.record().len();
        let first = part.elements.start;
        let found = self.coded_record(first / len);
        let (_, coded, start) = found.ok_or_else(|| Error::invalid("that part is not coded"))?;
        coded.fill_part(&part.moved(part.elements.clone(), start + first % len), bytes, out)
    }
}
