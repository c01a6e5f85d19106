//! What is never dropped, because a lost device or an exiting driver may still be using it.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

/// The newest entry of a list that is never read, and that the compiler must keep all the same.
#[used]
static NEWEST: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

/// Like `mem::forget`, but `value` stays reachable. Otherwise a leak checker would fail every
/// program that keeps an array in a global until it exits. It takes no lock.
pub(crate) fn abandon<T>(value: T) {
    let entry = Box::leak(Box::new((std::ptr::null_mut(), value)));
    entry.0 = NEWEST.swap(std::ptr::from_mut(entry).cast(), Relaxed);
}
