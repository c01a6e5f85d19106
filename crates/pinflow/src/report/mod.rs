//! What a job did, and why: its counters, the report made from them, and the trace.

mod job;
pub(crate) mod trace;

use std::cmp::max_by_key;
use std::fmt;
use std::ops::Add;
use std::time::Duration;

pub(crate) use job::{BusyClock, Choice, Direction, Job, Stage, Tally};

use crate::Bytes;

/// The reason for a route that the caller chose.
pub(crate) const FORCED: &str = "this route was asked for";

/// How bytes travelled between host and device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Workers copied them through a small ring of pinned memory, while the link moved the rest.
    Staged,
    /// The link moved them straight from or to memory that was already pinned.
    Direct,
    /// Workers read or wrote the kernel's own buffer, on a device that shares the host's memory.
    InPlace,
    /// The driver copied them from or to ordinary memory.
    Pageable,
    /// The link moved them straight from the source's own memory, which a feed pinned in place.
    Registered,
}

impl Route {
    /// The routes that the engine counts. It counts registered memory as `Direct`.
    pub(crate) const ALL: [Self; 4] = [Self::Staged, Self::Direct, Self::InPlace, Self::Pageable];
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Staged => "staged",
            Self::Direct => "direct",
            Self::InPlace => "in-place",
            Self::Pageable => "pageable",
            Self::Registered => "registered",
        })
    }
}

/// The form in which elements crossed the link. Every form delivers the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wire {
    /// In the type and order that they have on the device.
    #[default]
    Plain,
    /// In the host's type, element order or byte order. A kernel converted or transposed them.
    AsStored,
    /// Packed, beforehand or during the upload. A kernel unpacked them.
    Packed,
    /// As a file's own compressed chunks. A kernel decoded them.
    BitshuffleLz4,
    /// Read by a kernel from scattered records in pinned memory.
    Gathered,
}

impl Wire {
    pub(crate) const ALL: [Self; 5] =
        [Self::Plain, Self::AsStored, Self::Packed, Self::BitshuffleLz4, Self::Gathered];
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Plain => "plain",
            Self::AsStored => "as-stored",
            Self::Packed => "packed",
            Self::BitshuffleLz4 => "bitshuffle-lz4",
            Self::Gathered => "gathered",
        })
    }
}

/// The stage that was busy for the largest share of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Bottleneck {
    /// Reading, decoding or producing the input.
    Source,
    /// Copying or converting in host memory.
    CpuCopy,
    /// The link between host and device.
    Link,
    /// The caller's step and its kernels.
    Kernel,
    /// Writing or consuming the output.
    Sink,
}

impl Bottleneck {
    /// What would make the job faster.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Source => "a faster disk, a warm page cache or uncompressed input would help",
            Self::CpuCopy => "more cores, or data kept in pinned memory, would help",
            Self::Link => {
                "only moving fewer bytes would help: a narrower type, packing, or a device cache"
            }
            Self::Kernel => "the transfers are hidden, so only a faster step would help",
            Self::Sink => "a faster disk, or a smaller output, would help",
        }
    }
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Source => "source",
            Self::CpuCopy => "cpu-copy",
            Self::Link => "link",
            Self::Kernel => "kernel",
            Self::Sink => "sink",
        })
    }
}

/// What a transfer or a longer job did.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let (mut values, mut on_device) = (vec![1.0f64; 1000], gpu.buffer::<f32>(1000)?);
/// let both = on_device.upload(&values)? + on_device.download(&mut values)?;
/// assert_eq!((both.bytes_read, both.bytes_uploaded, both.bytes_downloaded), (8000, 4000, 4000));
/// println!("{both}");
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// How many records the job handled.
    pub records: usize,
    /// The time from the job's start until this report.
    pub elapsed: Duration,
    /// Bytes taken from sources, before conversion.
    pub bytes_read: usize,
    /// Bytes that crossed the link to the device.
    pub bytes_uploaded: usize,
    /// Bytes that crossed the link from the device.
    pub bytes_downloaded: usize,
    /// Bytes that passed through a staging buffer, pinflow's or the driver's, in either direction.
    pub bytes_staged: usize,
    /// The size on the device of what was uploaded and downloaded. With a wire form that shrinks the
    /// data, it exceeds the bytes that crossed the link.
    pub bytes_delivered: usize,
    /// The wire form of most uploaded bytes. If that is plain, the form of most downloaded bytes.
    pub wire: Wire,
    /// Records that a device cache served, so that they crossed no link.
    pub cache_hits: usize,
    /// The most pinned memory that the process has held so far.
    pub peak_pinned_bytes: usize,
    /// The most memory that the device has held so far.
    pub peak_device_bytes: usize,
    /// The route that most bytes took.
    pub route: Route,
    /// Why they took that route.
    pub reason: &'static str,
    /// The stage that limited the job's speed.
    pub bottleneck: Bottleneck,
    /// The number of records in a source's chunks, if a feed shuffled single records of that source.
    /// A [shuffle by blocks](crate::Order::shuffled_windows) of this size reads each chunk once.
    pub shuffle_block: Option<usize>,
}

impl Report {
    /// What would make the job faster.
    pub fn advice(&self) -> String {
        let advice = self.bottleneck.advice();
        self.shuffle_block.map_or(advice.into(), |records| {
            format!(
                "{advice}; a source's chunks hold {records} records, and a shuffle by blocks of \
                 that many would read each chunk only once"
            )
        })
    }
}

/// The totals of two jobs in a row, with the route of the larger and the bottleneck of the longer.
impl Add for Report {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let longer = max_by_key(&other, &self, |report| report.elapsed);
        let larger = max_by_key(&other, &self, |r| r.bytes_uploaded + r.bytes_downloaded);
        Self {
            records: self.records + other.records,
            elapsed: self.elapsed + other.elapsed,
            bytes_read: self.bytes_read + other.bytes_read,
            bytes_uploaded: self.bytes_uploaded + other.bytes_uploaded,
            bytes_downloaded: self.bytes_downloaded + other.bytes_downloaded,
            bytes_staged: self.bytes_staged + other.bytes_staged,
            bytes_delivered: self.bytes_delivered + other.bytes_delivered,
            wire: max_by_key(&other, &self, |report| report.bytes_delivered).wire,
            cache_hits: self.cache_hits + other.cache_hits,
            peak_pinned_bytes: self.peak_pinned_bytes.max(other.peak_pinned_bytes),
            peak_device_bytes: self.peak_device_bytes.max(other.peak_device_bytes),
            route: larger.route,
            reason: larger.reason,
            bottleneck: longer.bottleneck,
            shuffle_block: self.shuffle_block.max(other.shuffle_block),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let up = Bytes(self.bytes_uploaded);
        let down = Bytes(self.bytes_downloaded);
        let rate = |bytes: usize| bytes as f64 / 1e9 / self.elapsed.as_secs_f64().max(1e-9);
        let crossing = rate(up.0 + down.0);
        write!(f, "{up} up and {down} down in {:.1?} ({crossing:.1} GB/s). ", self.elapsed)?;
        if self.wire != Wire::Plain {
            let delivered = Bytes(self.bytes_delivered);
            let rate = rate(delivered.0);
            write!(f, "Wire form: {} ({delivered} delivered, {rate:.1} GB/s). ", self.wire)?;
        }
        write!(f, "Route: {} ({}). ", self.route, self.reason)?;
        write!(f, "Bottleneck: {} ({}).", self.bottleneck, self.advice())
    }
}

/// The bytes that a device has moved since it was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes that crossed the link to the device.
    pub bytes_uploaded: usize,
    /// Bytes that crossed the link from the device.
    pub bytes_downloaded: usize,
}
