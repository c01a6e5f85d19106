//! The calls that depend on the operating system, each with a portable fallback.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

/// Calls `handle` on a thread of its own, with the first of `signals` to arrive.
#[cfg(unix)]
pub fn after_signal(signals: [i32; 2], handle: fn(i32)) -> io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new(signals)?;
    let watch = move || signals.forever().next().map(handle);
    std::thread::Builder::new().name("signals".into()).spawn(watch).map(drop)
}

#[cfg(not(unix))]
pub fn after_signal(_: [i32; 2], _: fn(i32)) -> io::Result<()> {
    Ok(())
}

/// The seconds that all threads of the process have run.
#[cfg(unix)]
pub fn cpu_time() -> Option<f64> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes `time`.
    let known = unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) } == 0;
    known.then_some(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

#[cfg(not(unix))]
pub fn cpu_time() -> Option<f64> {
    None
}

/// Drops a file from the page cache, and tells whether the system has a way to.
#[cfg(target_os = "linux")]
pub fn evict(file: &File) -> bool {
    use std::os::fd::AsRawFd;
    // SAFETY: the descriptor is open, and the advice changes no contents.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) == 0 }
}

#[cfg(not(target_os = "linux"))]
pub fn evict(_: &File) -> bool {
    false
}
