//! Keeps a registration from ending under a transfer that copies its memory directly.
//!
//! A registration does not own the caller's memory, so a transfer on any device may find that
//! memory pinned, and may outlive the registration. So a transfer takes a lease *before* it asks the
//! driver whether an address is pinned. Unregistering refuses new leases, and waits for the others.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

use crate::platform::PerProcess;
use crate::sync::{Signal, lock, unique_id};

#[derive(Default)]
struct Leases {
    state: Mutex<State>,
    returned: Signal,
}

#[derive(Default)]
struct State {
    /// The address and the number of each lease.
    held: BTreeSet<(usize, u64)>,
    /// The ranges that are being unregistered.
    ending: Vec<Range<usize>>,
}

static LEASES: PerProcess<Leases> = PerProcess::new(Leases::default);

/// While it lives, no registration of ours around its address ends.
pub(crate) struct Lease((usize, u64));

impl Lease {
    /// `None` if the registration around `address` is ending.
    pub(crate) fn take(address: usize) -> Option<Self> {
        let mut state = lock(&LEASES.get().state);
        if state.ending.iter().any(|range| range.contains(&address)) {
            return None;
        }
        let key = (address, unique_id());
        state.held.insert(key);
        Some(Self(key))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let leases = LEASES.get();
        lock(&leases.state).held.remove(&self.0);
        leases.returned.notify();
    }
}

/// Calls `unregister` once there is no lease in `range`, and grants none there meanwhile.
pub(super) fn when_unleased<R>(range: Range<usize>, unregister: impl FnOnce() -> R) -> R {
    let Leases { state, returned } = LEASES.get();
    lock(state).ending.push(range.clone());
    loop {
        let seen = returned.epoch();
        if lock(state).held.range((range.start, 0)..(range.end, 0)).next().is_none() {
            break;
        }
        returned.sleep(seen, None);
    }
    let result = unregister();
    let ending = &mut lock(state).ending;
    if let Some(position) = ending.iter().position(|ending| *ending == range) {
        ending.swap_remove(position);
    }
    result
}
