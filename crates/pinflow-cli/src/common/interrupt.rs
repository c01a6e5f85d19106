//! Ctrl-C and SIGTERM.
//!
//! With no unfinished file, the process ends at once. Otherwise the job gets a moment to fail at
//! its next [`check`] and remove the file; a kernel that never ends cannot hold it up for longer.
//! A folder that is left by then is removed for it. The process then dies of the same signal, so
//! that a shell's loop stops too.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};

use pinflow::{Error, ErrorKind};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::{Result, platform};

/// The signal that arrived, or zero.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static HAS_OUTPUT: AtomicBool = AtomicBool::new(false);
/// A function for each unfinished output, which removes it. The lock is held during a commit.
static DISCARDERS: Mutex<Vec<Box<dyn FnOnce() + Send>>> = Mutex::new(Vec::new());

/// Starts to catch the signals.
pub fn watch() -> Result<()> {
    let catch = || {
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
        }
        platform::after_signal([SIGINT, SIGTERM], force_exit)
    };
    catch()
        .map_err(|error: std::io::Error| Error::from(error).context("cannot catch Ctrl-C").into())
}

fn force_exit(signal: i32) {
    const GRACE: std::time::Duration = std::time::Duration::from_secs(2);
    SIGNAL.store(signal as usize, SeqCst);
    if HAS_OUTPUT.load(SeqCst) {
        std::thread::sleep(GRACE);
    }
    let mut locked = DISCARDERS.lock();
    if let Ok(discarders) = &mut locked {
        discarders.drain(..).for_each(|discard| discard());
    }
    super::console::exit(Err(interrupted().into()))
}

/// Fails if a signal has arrived. Long jobs call it once a chunk.
pub fn check() -> pinflow::Result<()> {
    if SIGNAL.load(SeqCst) == 0 { Ok(()) } else { Err(interrupted()) }
}

/// Records that an output is about to be created, so that a signal allows time to remove it.
pub(super) fn expect_output() -> pinflow::Result<()> {
    HAS_OUTPUT.store(true, SeqCst);
    check()
}

/// Has `discard` run if the process must end before the job has cleaned up.
pub(super) fn on_forced_exit(discard: impl FnOnce() + Send + 'static) {
    if let Ok(mut discarders) = DISCARDERS.lock() {
        discarders.push(Box::new(discard));
    }
}

/// Runs `publish` to its end, or not at all if a signal has arrived.
pub(super) fn unless_interrupted(
    publish: impl FnOnce() -> pinflow::Result<()>,
) -> pinflow::Result<()> {
    let _locked = DISCARDERS.lock();
    check().and_then(|()| publish())
}

/// If a signal has arrived, ends the process by that signal's default action.
pub(super) fn reraise_signal() {
    if let signal @ 1.. = SIGNAL.load(SeqCst) {
        let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
    }
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Cancelled, "interrupted; no partial output is left")
}
