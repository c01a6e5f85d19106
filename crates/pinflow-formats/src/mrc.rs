//! MRC2014 and its relatives MRCS and CCP4: 256 words, an extended header, then the sections.
//!
//! Axes stay as stored (sections, rows, columns), whatever the header maps them to in space.

use pinflow::{ByteOrder, DType, Result};

use crate::dataset::Kind;
use crate::file::Input;
use crate::{Dataset, Format};

const HEADER_LEN: usize = 1024;

/// Positions in the header, in words.
const SIZE: usize = 0;
const MODE: usize = 3;
const SAMPLING: usize = 7;
const CELL: usize = 10;
const AXIS_ORDER: usize = 16;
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
    let dtype = header.dtype().ok_or_else(|| {
        let mode = header.int(MODE);
        input.unsupported(format_args!("has MRC mode {mode}; modes 0, 1, 2, 4, 6 and 12 are read"))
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
    let layout = input.layout(dtype, &shape)?;
    let mut dataset =
        Dataset::plain(Format::Mrc, input, HEADER_LEN + extended, layout, header.order)?;
    dataset.kind = Kind::of_image_axes(shape.len());
    if let Some((spacing, origin)) = header.placement(shape.len()) {
        (dataset.geometry.spacing, dataset.geometry.origin) = (Some(spacing), Some(origin));
    }
    Ok(dataset)
}

impl<'a> Header<'a> {
    /// Old files have no machine stamp and some have a wrong one, so sense goes first.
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

    fn dtype(&self) -> Option<DType> {
        let is_imod = self.int(IMOD_STAMP).to_le_bytes() == *b"IMOD";
        Some(match self.int(MODE) {
            // The standard's bytes are signed. IMOD has a flag that says whether its own are.
            0 if is_imod && self.int(IMOD_FLAGS) & 1 == 0 => DType::U8,
            0 => DType::I8,
            1 => DType::I16,
            2 => DType::F32,
            4 => DType::C64,
            6 => DType::U16,
            12 => DType::F16,
            _ => return None,
        })
    }

    /// The spacing and the origin along the stored axes, if the header gives a cell.
    fn placement(&self, axes: usize) -> Option<(Vec<f64>, Vec<f64>)> {
        let along = |stored: usize| {
            let axis = [1, 2, 3].iter().position(|&n| n == self.int(AXIS_ORDER + stored))?;
            let spacing = self.float(CELL + axis) / f64::from(self.int(SAMPLING + axis));
            let origin = self.float(ORIGIN + axis);
            (spacing.is_normal() && spacing > 0.0 && origin.is_finite())
                .then_some((spacing, origin))
        };
        (0..axes).map(|stored| if stored < 3 { along(stored) } else { Some((1.0, 0.0)) }).collect()
    }
}
