//! MRC2014 and its relatives MRCS and CCP4: 256 words, an extended header, then the sections.
//!
//! Axes stay as stored (sections, rows, columns), whatever the header maps them to in space.

mod widened;

use pinflow::{ByteOrder, DType, Result};

use self::widened::{Packing, Widened};
use crate::dataset::{Dataset, Kind};
use crate::file::Input;
use crate::format::Format;
use crate::geometry::Geometry;

const HEADER_LEN: usize = 1024;
/// The mode of three bytes a pixel.
const RGB: i32 = 16;

/// Positions in the header, in words.
const SIZE: usize = 0;
const MODE: usize = 3;
const SAMPLING: usize = 7;
const CELL: usize = 10;
const AXIS_ORDER: usize = 16;
const MINIMUM: usize = 19;
const MAXIMUM: usize = 20;
const SPACE_GROUP: usize = 22;
const EXTENDED_LEN: usize = 23;
const IMOD_STAMP: usize = 38;
const IMOD_FLAGS: usize = 39;
const ORIGIN: usize = 49;
const MACHINE_STAMP: usize = 53;

struct Header<'a> {
    words: &'a [[u8; 4]],
    order: ByteOrder,
}

pub(crate) fn open(input: &Input) -> Result<Dataset> {
    let bytes = input.read(0, HEADER_LEN, "an MRC header")?;
    let header = Header::in_likelier_order(bytes.as_chunks().0);
    let Some((sizes, extended)) = header.sizes() else {
        return Err(input.invalid("has no valid MRC header: its sizes or its mode make no sense"));
    };
    let (dtype, packing) = header.mode().ok_or_else(|| {
        input.unsupported(format_args!(
            "has MRC mode {}; modes 0, 1, 2, 3, 4, 6, 12, 16 and 101 are read",
            header.int(MODE)
        ))
    })?;
    let [columns, rows, sections] = sizes;
    let depth = usize::try_from(header.int(SAMPLING + 2)).unwrap_or(0);
    let shape = match header.int(SPACE_GROUP) {
        0 if sections == 1 => vec![rows, columns],
        401..=630 if depth > 0 && sections % depth == 0 => {
            vec![sections / depth, depth, rows, columns]
        }
        _ => vec![sections, rows, columns],
    };
    let channels = header.int(MODE) == RGB;
    let layout = input.layout(dtype, &[&shape[..], if channels { &[3] } else { &[] }].concat())?;
    let offset = HEADER_LEN + extended;
    let mut dataset = match packing {
        None => Dataset::plain(Format::Mrc, input, offset, layout, header.order)?,
        Some(packing) => {
            let stored = input.layout(DType::U8, &[sections, rows, packing.row_bytes(columns)])?;
            let stored = Dataset::plain(Format::Mrc, input, offset, stored, header.order)?;
            let widened = Widened { input: input.clone(), offset, columns, packing };
            Dataset { layout, ..stored }.with_payload(ByteOrder::Little, widened)
        }
    };
    dataset.kind = Kind::of_image_axes(shape.len());
    dataset.geometry = Geometry { channels, ..header.geometry(shape.len()) };
    Ok(dataset)
}

impl<'a> Header<'a> {
    /// Old files have no machine stamp and some have a wrong one, so plausible sizes count first.
    fn in_likelier_order(words: &'a [[u8; 4]]) -> Self {
        let [little, big] = [ByteOrder::Little, ByteOrder::Big].map(|order| Self { words, order });
        let stamp = words[MACHINE_STAMP][0];
        let score = |header: &Self, own_stamp| {
            let sizes = header.sizes().map(|(sizes, _)| sizes.into_iter().max());
            let has_axes = (1..=3).contains(&header.int(AXIS_ORDER));
            (sizes.is_some(), has_axes, stamp == own_stamp, std::cmp::Reverse(sizes))
        };
        if score(&big, 0x11) > score(&little, 0x44) { big } else { little }
    }

    fn int(&self, word: usize) -> i32 {
        match self.order {
            ByteOrder::Little => i32::from_le_bytes(self.words[word]),
            ByteOrder::Big => i32::from_be_bytes(self.words[word]),
        }
    }

    fn float(&self, word: usize) -> f64 {
        f32::from_bits(self.int(word) as u32).into()
    }

    /// Columns, rows and sections, and the length of the extended header.
    fn sizes(&self) -> Option<([usize; 3], usize)> {
        let size = |word| usize::try_from(self.int(word)).ok();
        size(MODE).filter(|&mode| mode < 1000)?;
        Some(([size(SIZE)?, size(SIZE + 1)?, size(SIZE + 2)?], size(EXTENDED_LEN)?))
    }

    /// The element type, and how it is stored if not as itself.
    fn mode(&self) -> Option<(DType, Option<Packing>)> {
        Some(match self.int(MODE) {
            0 if self.has_unsigned_bytes() => (DType::U8, None),
            0 => (DType::I8, None),
            1 => (DType::I16, None),
            2 => (DType::F32, None),
            3 => (DType::C64, Some(Packing::ComplexIntegers(self.order))),
            4 => (DType::C64, None),
            6 => (DType::U16, None),
            12 => (DType::F16, None),
            RGB => (DType::U8, None),
            101 => (DType::U8, Some(Packing::Nibbles)),
            _ => return None,
        })
    }

    /// The standard's bytes are signed. IMOD has a flag that says whether its own are, and other
    /// programs' unsigned bytes show in a range that signed bytes cannot have.
    fn has_unsigned_bytes(&self) -> bool {
        let is_imod = self.int(IMOD_STAMP).to_le_bytes() == *b"IMOD";
        (is_imod && self.int(IMOD_FLAGS) & 1 == 0)
            || (self.float(MINIMUM) >= 0.0 && self.float(MAXIMUM) > 127.0)
    }

    /// The spacing and the origin along the stored axes, where the header gives them.
    fn geometry(&self, axes: usize) -> Geometry {
        let mapping =
            [0, 1, 2].map(|stored| (self.int(AXIS_ORDER + stored) as usize).wrapping_sub(1));
        let is_valid = (0..3).all(|axis| mapping.contains(&axis));
        let mapping = if is_valid { mapping } else { [0, 1, 2] };
        let along = |value: &dyn Fn(usize) -> Option<f64>, default| {
            let values: Vec<_> = (0..axes).map(|stored| value(*mapping.get(stored)?)).collect();
            let filled = values.iter().map(|value| value.unwrap_or(default));
            values.iter().any(Option::is_some).then(|| filled.collect::<Vec<_>>())
        };
        let step = |axis| {
            let step = self.float(CELL + axis) / f64::from(self.int(SAMPLING + axis));
            (step.is_normal() && step > 0.0).then_some(step)
        };
        let spacing = along(&step, 1.0);
        let start = |axis| {
            let start = self.float(ORIGIN + axis);
            (start.is_normal() || (start == 0.0 && spacing.is_some())).then_some(start)
        };
        let in_angstroms = spacing.is_some();
        Geometry { origin: along(&start, 0.0), spacing, in_angstroms, ..Geometry::default() }
    }
}
