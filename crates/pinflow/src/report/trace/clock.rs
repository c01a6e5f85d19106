//! Places the device's timestamps on the host's clock.
//!
//! A device reports only the time between two of its events. So one event, the anchor, is given a
//! host time, and the others are placed relative to it. Work cannot start before it was enqueued,
//! nor end after the host saw it complete. If a span would do either, the anchor was inexact or the
//! clocks have drifted, and that span's start becomes the new anchor. Any work that finds its queue
//! idle thus corrects the clock, without a wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::Event;

/// CUDA gives milliseconds as a float32, which resolves a tenth of a microsecond up to this distance.
const ANCHOR_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct DeviceClock {
    anchor: Option<(Arc<Event>, Instant)>,
}

impl DeviceClock {
    /// The host times of two complete stamps, of which the first went into its queue after
    /// `enqueued`. A queue without profiling gives `None`.
    pub(super) fn place(
        &mut self,
        enqueued: Instant,
        [start, end]: [&Arc<Event>; 2],
    ) -> Option<[Instant; 2]> {
        let length = end.since(start)?;
        let estimate = match &self.anchor {
            None => enqueued,
            Some((anchor, at)) => match start.since(anchor)? {
                Duration::ZERO => at.checked_sub(anchor.since(start)?)?,
                after => at.checked_add(after)?,
            },
        };
        let time = estimate.min(end.done_at()?.checked_sub(length)?).max(enqueued);
        if time != estimate
            || self.anchor.as_ref().is_none_or(|(_, at)| time > *at + ANCHOR_LIFETIME)
        {
            self.anchor = Some((start.clone(), time));
        }
        Some([time, time + length])
    }
}
