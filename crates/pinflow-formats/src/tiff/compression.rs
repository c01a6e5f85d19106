//! The values of the Compression tag.

use crate::codecs::{deflate, jpeg, lzma, lzw, packbits, zstd};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Compression {
    None,
    Lzw,
    Deflate,
    PackBits,
    Zstd,
    Lzma,
    Jpeg,
}

impl Compression {
    pub fn from_tag(number: usize) -> Result<Self, String> {
        let name = match number {
            1 => return Ok(Self::None),
            5 => return Ok(Self::Lzw),
            7 => return Ok(Self::Jpeg),
            8 | 32946 => return Ok(Self::Deflate),
            32773 => return Ok(Self::PackBits),
            34925 => return Ok(Self::Lzma),
            50000 | 34926 => return Ok(Self::Zstd),
            2..=4 => "CCITT fax",
            6 => "the JPEG of before 1995",
            33003..=33005 | 34712 => "JPEG 2000",
            22610 | 34934 => "JPEG XR",
            34887 => "LERC",
            34933 => "PNG",
            50001 => "WebP",
            50002 | 52546 => "JPEG XL",
            65000..=65002 => "EER",
            _ => &format!("method {number}"),
        };
        Err(format!(
            "is compressed with {name}: save it plain, or with LZW, deflate, PackBits, zstd or LZMA"
        ))
    }

    /// No data of this kind decodes to more than so many times its size.
    pub fn max_ratio(self) -> usize {
        match self {
            Self::None => 1,
            Self::PackBits => packbits::MAX_RATIO,
            Self::Deflate => deflate::MAX_RATIO,
            Self::Lzw => lzw::MAX_RATIO,
            Self::Zstd => zstd::MAX_RATIO,
            Self::Lzma => lzma::MAX_RATIO,
            Self::Jpeg => jpeg::MAX_RATIO,
        }
    }

    /// The most that `len` bytes take when stored. More than that is padding or a lie.
    pub fn max_stored(self, len: usize) -> usize {
        match self {
            // It may carry tables and a colour profile.
            Self::Jpeg => 4 * len + (1 << 20),
            _ => 2 * len + 1024,
        }
    }
}
