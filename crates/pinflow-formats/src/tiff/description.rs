//! What ImageJ and tifffile say about a stack in its first page's description.

use serde_json::{Map, Value};

use super::axes::Axes;
use super::coding::Coding;

/// Longer JSON is a user's own, and would take many times its size in memory.
const MAX_JSON_LEN: usize = 1 << 20;

pub(super) enum Description<'a> {
    /// Lines of `key=value`.
    ImageJ(&'a str),
    Json(Map<String, Value>),
    Other,
}

impl<'a> Description<'a> {
    pub fn parse(text: &'a str) -> Self {
        if text.starts_with("ImageJ=") || text.starts_with("SCIFIO=") {
            return Self::ImageJ(text);
        }
        let json = (text.len() <= MAX_JSON_LEN).then(|| serde_json::from_str(text).ok());
        json.flatten().map_or(Self::Other, Self::Json)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        match self {
            Self::ImageJ(text) => {
                let value = |line: &'a str| line.strip_prefix(key)?.strip_prefix('=');
                text.lines().find_map(value).map(str::trim)
            }
            Self::Json(json) => json.get(key)?.as_str(),
            Self::Other => None,
        }
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        match self {
            Self::Json(json) => json.get(key)?.as_f64(),
            _ => self.text(key)?.parse().ok(),
        }
    }

    /// The list at `key` of JSON, if `item` takes every item of it.
    pub fn list<T>(&self, key: &str, item: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
        let Self::Json(json) = self else { return None };
        json.get(key)?.as_array()?.iter().map(item).collect()
    }

    /// Whether tifffile has left out the directories of all pages of a series but the first.
    pub fn is_truncated(&self) -> bool {
        matches!(self, Self::Json(json) if json.get("truncated") == Some(&Value::Bool(true)))
    }

    /// The axes of the whole array, of which the file lists so many `pages`.
    pub fn axes(&self, coding: &Coding, pages: usize) -> Option<Axes> {
        match self {
            Self::ImageJ(_) => {
                Some(Axes::of_pages(&self.imagej_axes(coding, pages), &coding.layout))
            }
            _ => self.tifffile_axes(coding),
        }
    }

    /// Time, depth and channel, or a single axis if they do not account for all the images.
    fn imagej_axes(&self, coding: &Coding, pages: usize) -> Vec<(char, usize)> {
        let count = |key| self.text(key)?.parse::<usize>().ok();
        let [frames, slices, channels] =
            ["frames", "slices", "channels"].map(|key| count(key).unwrap_or(1));
        // Some writers count a pixel's samples as channels.
        let is_per_pixel = channels == coding.planes * coding.interleaved
            && frames.checked_mul(slices) == Some(pages);
        let [t, z, c] =
            [('T', frames), ('Z', slices), ('C', if is_per_pixel { 1 } else { channels })];
        // The order names the fastest axis first.
        let axes =
            match &*self.text("order").unwrap_or_default().to_ascii_lowercase().replace("xy", "") {
                "ctz" => [z, t, c],
                "zct" => [t, c, z],
                "ztc" => [c, t, z],
                "tcz" => [z, c, t],
                "tzc" => [c, z, t],
                _ => [t, z, c],
            };
        let planes = axes.iter().try_fold(1, |planes, &(_, len)| usize::checked_mul(planes, len));
        match count("images").filter(|_| planes != Some(pages) || pages == 1) {
            Some(images) if planes != Some(images) && !(is_per_pixel && channels > 1) => {
                vec![('Z', images)]
            }
            _ => axes.into(),
        }
    }

    fn tifffile_axes(&self, coding: &Coding) -> Option<Axes> {
        let shape = self.list("shape", |axis| Some(axis.as_u64()? as usize))?;
        let z = match self.text("axes").filter(|letters| letters.len() == shape.len()) {
            Some(letters) => letters.find('Z'),
            None => shape.len().checked_sub(coding.layout.shape().len() + 1),
        };
        // After a crop or a turn by another program, the shape no longer ends in the page's.
        let long =
            |shape: &[usize]| shape.iter().copied().filter(|&len| len > 1).collect::<Vec<_>>();
        long(&shape).ends_with(&long(coding.layout.shape())).then_some(Axes { shape, z })
    }
}
