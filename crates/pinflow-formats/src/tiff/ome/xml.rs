//! The parts of an OME-XML document that say where planes are, and how far apart.

use std::collections::HashMap;

use pinflow::Result;
use roxmltree::Node;

use crate::file::Input;
use crate::tiff::spacing::{Steps, millimetres};

/// An upper bound on what the parser keeps for an element, an attribute or a text.
const BYTES_A_NODE: usize = 256;

pub(super) struct Document {
    /// The UUID of the file that holds the document.
    pub uuid: Option<String>,
    /// Where the real document is, if this one only points to it.
    pub metadata_file: Option<String>,
    pub images: Vec<Image>,
}

pub(super) struct Image {
    pub width: usize,
    pub height: usize,
    /// Z, C and T in the order of the planes, the slowest first. C counts a pixel's samples too.
    pub axes: [(char, usize); 3],
    /// The length of a further axis that is folded into one of those, and is faster than it.
    pub folded: HashMap<char, usize>,
    pub steps: Steps,
    pub runs: Vec<Run>,
}

/// A `TiffData` element: planes that follow one another in one file.
pub(super) struct Run {
    /// `None` for the file that holds the document.
    pub file: Option<FileRef>,
    pub first_page: usize,
    /// `None` for all the pages.
    pub count: Option<usize>,
    /// The place of the first plane along each of [`Image::axes`].
    pub start: [usize; 3],
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct FileRef {
    pub name: Option<String>,
    pub uuid: Option<String>,
}

/// Whether the description that begins with `head` is OME-XML.
pub(in crate::tiff) fn is_ome(head: &str) -> bool {
    head.trim_start_matches(['\u{feff}', ' ', '\n', '\r', '\t']).starts_with('<')
        && ["<OME", ":OME ", ":OME>"].iter().any(|start| head.contains(start))
}

/// The UUID of the file whose description begins with `head`.
pub(super) fn own_uuid(head: &str) -> Option<String> {
    // In a large set, parsing each file's whole document would take quadratic time.
    let root = head[head.find("<OME")?..].split_inclusive('>').next()?;
    let root = format!("{}/>", root.trim_end_matches(['>', '/']));
    uuid(roxmltree::Document::parse(&root).ok()?.root_element().attribute("UUID"))
}

impl Document {
    /// The inner error says why `text`, which comes from `input`, is of no use.
    pub fn parse(input: &Input, text: &str) -> Result<Result<Self, String>> {
        let nodes = text.bytes().filter(|byte| matches!(byte, b'<' | b'=')).count();
        input.check_room(text.len() + nodes * BYTES_A_NODE, "its OME-XML")?;
        let tree = roxmltree::Document::parse(text).map_err(|error| error.to_string());
        Ok(tree.and_then(|tree| Self::from_root(tree.root_element())))
    }

    fn from_root(root: Node) -> Result<Self, String> {
        let annotations = children(root, "StructuredAnnotations").flat_map(|list| list.children());
        let modulo: HashMap<_, _> = annotations
            .filter(|note| note.attribute("Namespace").is_some_and(|name| name.ends_with("modulo")))
            .filter_map(|note| Some((note.attribute("ID")?, note)))
            .collect();
        let mut images = Vec::new();
        for image in children(root, "Image") {
            let note =
                children(image, "AnnotationRef").find_map(|r| modulo.get(r.attribute("ID")?));
            for pixels in children(image, "Pixels") {
                images.push(Image::parse(pixels, note.map(folded_axes).unwrap_or_default())?);
            }
        }
        let metadata_file = children(root, "BinaryOnly").find_map(|n| n.attribute("MetadataFile"));
        Ok(Self {
            uuid: uuid(root.attribute("UUID")),
            metadata_file: metadata_file.map(Into::into),
            images,
        })
    }
}

impl Image {
    fn parse(pixels: Node, folded: HashMap<char, usize>) -> Result<Self, String> {
        let size = |letter| {
            let name = format!("Size{letter}");
            whole(pixels, &name)?.filter(|&size| size > 0).ok_or(format!("it has no valid {name}"))
        };
        let order = match pixels.attribute("DimensionOrder").map(str::as_bytes) {
            Some(&[b'X', b'Y', a, b, c]) if b"ZCT".iter().all(|l| [a, b, c].contains(l)) => {
                [c, b, a].map(char::from)
            }
            _ => return Err("it has no valid DimensionOrder".into()),
        };
        let step = |letter| {
            let length =
                pixels.attribute(&*format!("PhysicalSize{letter}"))?.trim().parse().ok()?;
            let unit = pixels.attribute(&*format!("PhysicalSize{letter}Unit"));
            millimetres(length, unit.unwrap_or("um"))
        };
        let [a, b, c] = order.map(|letter| size(letter).map(|len| (letter, len)));
        Ok(Self {
            width: size('X')?,
            height: size('Y')?,
            axes: [a?, b?, c?],
            folded,
            steps: ['X', 'Y', 'Z'].map(step),
            runs: children(pixels, "TiffData")
                .map(|n| Run::parse(n, order))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Run {
    fn parse(node: Node, order: [char; 3]) -> Result<Self, String> {
        let first_page = whole(node, "IFD")?;
        let count = whole(node, "PlaneCount")?.or(whole(node, "NumPlanes")?);
        let [a, b, c] = order.map(|letter| whole(node, &format!("First{letter}")));
        let file = children(node, "UUID").next().map(|file| FileRef {
            name: file.attribute("FileName").map(Into::into),
            uuid: uuid(file.text()),
        });
        Ok(Self {
            file,
            first_page: first_page.unwrap_or(0),
            count: count.or(first_page.map(|_| 1)).filter(|&count| count > 0),
            start: [a?, b?, c?].map(|start| start.unwrap_or(0)),
        })
    }
}

/// The axes of a "modulo" annotation, which is how OME-XML has more than five.
fn folded_axes(note: &Node) -> HashMap<char, usize> {
    let axis = |along: Node| {
        let letter = along.tag_name().name().strip_prefix("ModuloAlong")?.chars().next()?;
        let number = |name| along.attribute(name)?.parse::<f64>().ok();
        let len = match number("Start").zip(number("End")) {
            Some((start, end)) => ((end - start) / number("Step").unwrap_or(1.0) + 1.5) as usize,
            None => children(along, "Label").count(),
        };
        Some((letter, len))
    };
    note.descendants().filter_map(axis).collect()
}

fn children<'a, 'b>(node: Node<'a, 'b>, name: &str) -> impl Iterator<Item = Node<'a, 'b>> {
    node.children().filter(move |child| child.tag_name().name() == name)
}

fn whole(node: Node, name: &str) -> Result<Option<usize>, String> {
    let parse = |text: &str| text.trim().parse().map_err(|_| format!("it has no valid {name}"));
    node.attribute(name).map(parse).transpose()
}

fn uuid(text: Option<&str>) -> Option<String> {
    text.map(|text| text.trim().to_lowercase()).filter(|text| !text.is_empty())
}
