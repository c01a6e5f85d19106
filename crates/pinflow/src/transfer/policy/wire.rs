//! Which form crosses the link: the smallest that is cheap to make.

use std::str::FromStr;

use super::{MANY_THREADS, Options, Pace, SHORTEST_DIRECT_RUN};
use crate::kernels::convert::MOST_AXES;
use crate::kernels::move_records::GATHER_WORD;
use crate::report::Direction;
use crate::{Codec, DType, DeviceInfo, Error, Result};

/// A smaller transfer is over before a kernel would repay its launch.
const SMALLEST: usize = 1 << 20;
/// The same where the host would have to decode it.
const SMALLEST_CODED: usize = 64 << 10;
/// A kernel reads shorter records across the link more slowly than workers pack them.
const SHORTEST_GATHERED: usize = 2 << 10;
/// A shorter upload is mostly start and end, and too brief to time.
const SHORTEST_PACKED_ON_THE_WAY: usize = 64 << 20;
/// The bytes of a blocking transfer's parcels on the link. They leave room for a table in 32 MiB.
const PARCELS: [usize; 2] = [4 << 20, 31 << 20];
/// The most that a landing buffer holds. A background transfer, a batch or a chunk has just one.
pub(crate) const LARGEST_LANDING: usize = 256 << 20;

/// How a device chooses [wire forms](crate::Wire).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WireChoice {
    /// Whichever is expected to be fastest.
    #[default]
    Auto,
    /// Only the plain form, which needs no kernel.
    Plain,
    /// Another than the plain form wherever one applies, on any device and at any size.
    Always,
}

/// Reads `auto`, `plain` or `always`, in any letter case.
impl FromStr for WireChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "auto" => Ok(Self::Auto),
            "plain" => Ok(Self::Plain),
            "always" => Ok(Self::Always),
            _ => Err(Error::invalid(format!(
                "{text:?} is no choice of wire forms: use auto, plain or always"
            ))),
        }
    }
}

/// A form other than the plain one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Elements cross as this type, in the order of their memory if `stored`.
    Convert {
        crossing: DType,
        stored: bool,
    },
    Decode(Codec),
    PackOnTheWay,
    Gather,
}

/// What the two ends of a transfer have to offer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub direction: Direction,
    pub pace: Pace,
    pub len: usize,
    pub host: DType,
    pub device: DType,
    /// The bytes of a record, and of the first run of the host's memory.
    pub record_bytes: usize,
    pub run_bytes: usize,
    pub codec: Option<Codec>,
    /// The axes of the source's memory, if that is transposed or swapped, and which it is.
    pub axes: usize,
    pub transposed: bool,
    pub swapped: bool,
    /// Whether the transfer's consumer sets the pace, and so keeps the device busy.
    pub consumer_lags: bool,
}

/// Whether a transfer of `bytes` on the device might take another form than the plain one.
pub(crate) fn is_worth_a_look(
    options: &Options,
    device: &DeviceInfo,
    bytes: usize,
    is_coded: bool,
) -> bool {
    let smallest = if is_coded { SMALLEST_CODED } else { SMALLEST };
    match options.wire {
        WireChoice::Plain => false,
        WireChoice::Always => true,
        // Where the device shares the host's memory there is no link to spare.
        WireChoice::Auto => !device.shares_memory && bytes >= smallest.min(options.staging / 4),
    }
}

/// `is_pinned` tells whether the host's memory is.
pub(crate) fn form(offer: &Offer, options: &Options, is_pinned: impl Fn() -> bool) -> Option<Form> {
    let Offer { direction, host, device, transposed, swapped, .. } = *offer;
    let always = options.wire == WireChoice::Always;
    let crossing = if host.size() <= device.size() { host } else { device };
    let shrinks = host.size() < device.size();
    if direction == Direction::Down {
        let gains = shrinks || (host != device && crossing == host && (always || is_pinned()));
        return gains.then_some(Form::Convert { crossing, stored: false });
    }
    if let Some(codec) = offer.codec.filter(|&codec| codec == Codec::Packed || host.size() <= 4) {
        return Some(Form::Decode(codec));
    }
    // The host must swap what it narrows.
    let stored = (1..=MOST_AXES).contains(&offer.axes) && (crossing == host || !swapped);
    // Workers convert and swap as fast as they copy, so that pays only if it spares the copy.
    let spares_a_copy = crossing == host && (host != device || (stored && swapped));
    if shrinks || (stored && transposed) || (spares_a_copy && (always || is_pinned())) {
        return Some(Form::Convert { crossing, stored });
    }
    let bytes = offer.len * host.size();
    if host != device {
        None
    } else if offer.run_bytes < bytes.min(SHORTEST_DIRECT_RUN) {
        // A gather has its share of the device for as long as the link takes.
        // It spares the cores, but for a caller who waits many of those are quicker.
        let is_wanted =
            !offer.consumer_lags && (!offer.pace.blocks() || options.threads < MANY_THREADS);
        let suits = always || (offer.record_bytes >= SHORTEST_GATHERED && is_wanted);
        let is_whole =
            offer.run_bytes >= offer.record_bytes && offer.record_bytes.is_multiple_of(GATHER_WORD);
        (suits && is_whole && is_pinned()).then_some(Form::Gather)
    } else {
        let has_cores = options.threads >= MANY_THREADS && bytes >= SHORTEST_PACKED_ON_THE_WAY;
        let suits = host == DType::BF16 && offer.pace == Pace::Blocking && offer.run_bytes >= bytes;
        (suits && (always || has_cores) && !is_pinned()).then_some(Form::PackOnTheWay)
    }
}

/// The most bytes on the link of a blocking transfer's next parcel. No copy overlaps the first
/// parcel's making or the last one's kernel, so parcels grow, and shrink again.
pub(crate) fn parcel_bytes(options: &Options, done: usize, left: usize) -> usize {
    let [least, most] = PARCELS.map(|bytes| bytes.min(options.staging / 2));
    let bytes = done.min(left / 2).clamp(least, most);
    if left <= most.min(2 * bytes) { most } else { bytes }
}

/// Whether to pack on the way, by the rates that such uploads have reached with and without.
#[derive(Debug, Default)]
pub(crate) struct PackingTrial {
    /// The last two rates of each way. The better counts, since a first use has other costs too.
    rates: [[f64; 2]; 2],
    uploads: usize,
}

impl PackingTrial {
    /// It takes more CPU time, so it must win by this much.
    const MARGIN: f64 = 1.05;
    /// The slower way is tried again once in so many uploads, since the machine's load changes.
    const RETRY: usize = 32;

    pub(crate) fn next_packs(&mut self) -> bool {
        self.uploads += 1;
        let [plain, packed] = self.rates.map(|[a, b]| a.max(b));
        match self.uploads {
            ..=4 => self.uploads > 2,
            uploads => (packed > plain * Self::MARGIN) != uploads.is_multiple_of(Self::RETRY),
        }
    }

    pub(crate) fn note(&mut self, packed: bool, bytes_per_second: f64) {
        let rates = &mut self.rates[usize::from(packed)];
        *rates = [bytes_per_second, rates[0]];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType::*;

    const OPTIONS: Options = Options { threads: 16, staging: 64 << 20, wire: WireChoice::Auto };

    fn upload(host: DType, device: DType) -> Offer {
        Offer {
            direction: Direction::Up,
            pace: Pace::Blocking,
            len: 1 << 28,
            host,
            device,
            record_bytes: 4096,
            run_bytes: host.size() << 28,
            codec: None,
            axes: 0,
            transposed: false,
            swapped: false,
            consumer_lags: false,
        }
    }

    /// The forms from pageable and from pinned memory.
    fn forms(offer: Offer) -> [Option<Form>; 2] {
        [false, true].map(|pinned| form(&offer, &OPTIONS, || pinned))
    }

    #[test]
    fn the_narrower_type_crosses_and_an_equal_one_only_from_pinned_memory() {
        let as_type = |crossing| Some(Form::Convert { crossing, stored: false });
        assert_eq!(forms(upload(U8, F32)), [as_type(U8); 2]);
        assert_eq!(forms(upload(F64, F32)), [None; 2]);
        assert_eq!(forms(upload(I32, F32)), [None, as_type(I32)]);
        assert_eq!(
            forms(Offer { direction: Direction::Down, ..upload(U8, F32) }),
            [as_type(U8); 2]
        );
        assert_eq!(forms(Offer { direction: Direction::Down, ..upload(F64, F32) }), [None; 2]);
    }

    #[test]
    fn the_device_transposes_unless_the_host_must_swap_first() {
        let transposed = Offer { axes: 2, transposed: true, run_bytes: 0, ..upload(F64, F32) };
        assert_eq!(forms(transposed)[0], Some(Form::Convert { crossing: F32, stored: true }));
        assert_eq!(forms(Offer { swapped: true, ..transposed }), [None; 2]);
        assert_eq!(forms(Offer { axes: 5, ..transposed }), [None; 2]);
    }

    #[test]
    fn a_kernel_gathers_only_pinned_rows_while_the_link_sets_the_pace() {
        let rows = Offer { run_bytes: 4096, pace: Pace::Streaming, ..upload(F32, F32) };
        assert_eq!(forms(Offer { pace: Pace::Blocking, ..rows }), [None; 2]);
        assert_eq!(forms(rows), [None, Some(Form::Gather)]);
        assert_eq!(forms(Offer { consumer_lags: true, ..rows }), [None; 2]);
        assert_eq!(forms(Offer { record_bytes: 512, run_bytes: 512, ..rows }), [None; 2]);
    }

    #[test]
    fn packing_on_the_way_needs_cores_and_goes_on_only_while_it_wins() {
        assert_eq!(forms(upload(BF16, BF16)), [Some(Form::PackOnTheWay), None]);
        assert_eq!(form(&upload(BF16, BF16), &Options { threads: 4, ..OPTIONS }, || false), None);
        let packed_of_100 = |packed_rate| {
            let mut trial = PackingTrial::default();
            let upload = |_: &usize| {
                let packs = trial.next_packs();
                trial.note(packs, if packs { packed_rate } else { 45.0 });
                packs
            };
            (0..100).filter(upload).count()
        };
        assert_eq!([packed_of_100(60.0), packed_of_100(46.0)], [95, 5]);
    }
}
