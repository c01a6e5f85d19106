//! Which placement an array gets, and why not another. Pure functions of what the device offers.

use std::ops::Range;

use crate::backend::{Alignment, Offer, Placement};

/// Every device has this placement. Adopted memory becomes the mirror, and is still copied.
const MIRRORED: Offer = Offer {
    zero_copy: false,
    coherent: false,
    adopts: Some(Alignment::ANY),
    ..Offer::ideal(Placement::Mirrored)
};

/// What the caller has declared and required.
#[derive(Clone, Debug, Default)]
pub(super) struct PlacementRequest {
    pub placement: Option<Placement>,
    pub avoided: Vec<Placement>,
    pub zero_copy: bool,
    pub lasting_address: bool,
    pub coherent: bool,
    pub host_writes_only: bool,
}

/// `offers` and the mirror, in the order that they are tried.
///
/// Only memory that is known to be shared beats a mirror: kernels are slow across a bus, and a
/// driver's hidden copies move more than what is stale.
pub(super) fn rank(mut offers: Vec<Offer>, shares_memory: bool) -> Vec<Offer> {
    offers.insert(0, MIRRORED);
    offers.sort_by_key(|offer| !(shares_memory && offer.zero_copy));
    offers
}

impl PlacementRequest {
    /// Whether `offer` is a candidate at all.
    pub(super) fn considers(&self, offer: &Offer, shares_memory: bool, adopting: bool) -> bool {
        let on_request = offer.placement == Placement::Managed && (adopting || !shares_memory);
        self.placement.map_or(!on_request, |forced| forced == offer.placement)
    }

    /// Why `offer` is unsuitable, as the rest of a sentence that starts with its name.
    pub(super) fn objection(&self, offer: &Offer, adopted: Option<Range<usize>>) -> Option<String> {
        let objection = match (offer.adopts, adopted) {
            _ if self.avoided.contains(&offer.placement) => "is to be avoided",
            (None, Some(_)) => "cannot adopt existing memory",
            (Some(rule), Some(memory)) if !is_aligned(rule, &memory) => {
                return Some(misalignment(rule, &memory));
            }
            _ if self.zero_copy && offer.placement == Placement::Mirrored => "is not zero copy",
            _ if self.zero_copy && !offer.zero_copy => "is not known to be zero copy here",
            _ if self.lasting_address && !offer.lasting_address => "has no lasting address",
            _ if self.coherent && !offer.coherent => "is not coherent",
            _ if !self.host_writes_only && !offer.cached => {
                "is uncached here, so only for arrays that the CPU never reads"
            }
            _ => return None,
        };
        Some(objection.into())
    }

    /// Why `offer` was taken, given the objections to those before it.
    pub(super) fn reason(&self, offer: &Offer, shares_memory: bool, rejected: &[String]) -> String {
        let reason = match (offer.placement, shares_memory) {
            _ if self.placement.is_some() => "it was asked for",
            (Placement::Mirrored, false) => "the device has memory of its own",
            (Placement::Mirrored, true) => "the elements are copied, as no shared memory will do",
            (_, true) if offer.zero_copy => "the device shares the host's memory",
            _ => "nothing faster has the required guarantees",
        };
        match rejected {
            [] => reason.into(),
            _ => format!("{reason} ({})", rejected.join("; ")),
        }
    }
}

fn is_aligned(rule: Alignment, memory: &Range<usize>) -> bool {
    memory.start.is_multiple_of(rule.start) && memory.len().is_multiple_of(rule.size)
}

fn misalignment(rule: Alignment, memory: &Range<usize>) -> String {
    format!(
        "adopts only memory that starts at a multiple of {} bytes and is a multiple of {} long, \
         but this starts {} bytes past one and is {} long",
        rule.start,
        rule.size,
        memory.start % rule.start,
        memory.len()
    )
}
