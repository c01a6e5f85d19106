//! Whether a wire form's kernels can run now: they must be built, and the device must have room.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::backend::{Driver, Event, KernelSource, Place, RawMemory};
use crate::kernels::convert::{self, Conversion};
use crate::kernels::{Launcher, Span, bitshuffle, move_records, unpack};
use crate::sync::lock;
use crate::transfer::policy::Pace;
use crate::transfer::policy::wire::Form;
use crate::transfer::{Client, Engine};
use crate::{Codec, Error, Result, WireChoice};

/// An idle device runs a probe within this time, and within this many polls.
const PROBE_TIME: Duration = Duration::from_micros(100);
const PROBE_POLLS: usize = 16;
/// Decoding on the host is so much slower that a probe of this age is proof enough.
const RECENT: Duration = Duration::from_millis(10);
/// In [`Client::probe`], says that it needs no further probe.
const PASSED: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Convert,
    Gather,
    Unpack,
    FindBlocks,
    DecodeBlocks,
}

impl Kernel {
    /// Every form has `Convert`, which is also the probe.
    fn of(form: Form) -> &'static [Self] {
        match form {
            Form::Convert { .. } => &[Self::Convert],
            Form::Gather => &[Self::Convert, Self::Gather],
            Form::PackOnTheWay | Form::Decode(Codec::Packed) => &[Self::Convert, Self::Unpack],
            Form::Decode(Codec::BitshuffleLz4) => {
                &[Self::Convert, Self::FindBlocks, Self::DecodeBlocks]
            }
        }
    }

    fn source(self) -> KernelSource {
        match self {
            Self::Convert => convert::kernel_source(),
            Self::Gather => move_records::kernel_source(),
            Self::Unpack => unpack::kernel_source(),
            Self::FindBlocks => bitshuffle::find_blocks_source(),
            Self::DecodeBlocks => bitshuffle::decode_blocks_source(),
        }
    }

    fn build(self, driver: &Arc<Driver>) -> Option<Launcher> {
        let tell = |error| {
            let text =
                || format!("some transfers are slower, because a kernel did not build: {error}");
            driver.notice("wire", text);
        };
        Launcher::build(driver, &self.source()).map_err(tell).ok()
    }
}

/// A launch with nothing to do, which is complete once the device has had room for it.
#[derive(Default)]
struct Probes {
    /// How many there have been. Only the last may be incomplete.
    count: u64,
    pending: Option<(Instant, Arc<Event>)>,
    /// When the last complete one was launched.
    had_room: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Kernels {
    /// Each is built at its first use. CUDA then waits for all work in the context, as it does at the
    /// first launch of any kernel, and holds up other threads meanwhile, so a thread would not help.
    built: [OnceLock<Option<Launcher>>; 5],
    probes: Mutex<Probes>,
}

impl Kernels {
    pub(super) fn get(&self, kernel: Kernel) -> Result<&Launcher> {
        let built = self.built[kernel as usize].get().and_then(Option::as_ref);
        built.ok_or_else(|| Error::invalid("a wire form's kernel is not built"))
    }

    /// Whether `client` should use `form` now.
    pub(super) fn are_ready(&self, engine: &Engine, form: Form, client: &Client) -> bool {
        let always = engine.options.wire == WireChoice::Always;
        // A pushed frame is for a kernel, which waits for the device as long as ours would.
        let needs_room = !always && client.pace != Pace::Frames;
        let is_built = |&kernel: &Kernel| {
            self.built[kernel as usize].get_or_init(|| kernel.build(engine.driver())).is_some()
        };
        Kernel::of(form).iter().all(is_built)
            && (!needs_room || self.has_room(engine, form, client).unwrap_or(false))
    }

    /// Whether the device has run a probe since `client` first asked.
    fn has_room(&self, engine: &Engine, form: Form, client: &Client) -> Result<bool> {
        let own = client.probe.load(Relaxed);
        if own == PASSED {
            return Ok(true);
        }
        let mut probes = lock(&self.probes);
        if let Some((launched, event)) = &probes.pending
            && event.poll()?
        {
            probes.had_room = Some(*launched);
            probes.pending = None;
        }
        let is_recent = probes.had_room.is_some_and(|launched| launched.elapsed() < RECENT);
        let mut passes = (own != 0 && (own < probes.count || probes.pending.is_none()))
            || (is_recent && matches!(form, Form::Decode(_)));
        let mut launched = None;
        if own == 0 && probes.pending.is_none() {
            launched = Some((Instant::now(), self.probe(engine)?));
            probes.pending.clone_from(&launched);
            probes.count += 1;
        }
        let awaited = if own == 0 { probes.count } else { own };
        drop(probes);
        if let Some((start, event)) = launched {
            let mut polls = 0;
            while !passes && (polls < PROBE_POLLS || start.elapsed() < PROBE_TIME) {
                passes = event.poll()?;
                polls += 1;
            }
        }
        client.probe.store(if passes { PASSED } else { awaited }, Relaxed);
        Ok(passes)
    }

    fn probe(&self, engine: &Engine) -> Result<Arc<Event>> {
        let [_, _, queue] = engine.queues.for_kernels(engine.driver())?;
        let nothing = Span { place: Place { memory: RawMemory(0), offset: 0 }, bytes: 0 };
        // SAFETY: the launch touches no memory.
        unsafe {
            Conversion::default().enqueue(self.get(Kernel::Convert)?, queue.raw(), nothing, nothing)
        }?;
        queue.mark()
    }
}
