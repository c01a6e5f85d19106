//! Keeps the host memory under a buffer allocated until the driver has finished with it.
//!
//! OpenCL promises that a buffer's destructor callback may free that memory. NVIDIA's driver calls
//! it on a thread of its own, and unpins the addresses only afterwards. A buffer that gets the same
//! addresses in between copies to and from the old pages. So there the addresses stay taken until
//! that thread calls back again or ends, which proves that it has finished.

use std::cell::Cell;
use std::ffi::c_void;

use super::api::*;
use super::context::Context;
use crate::Result;
use crate::backend::HostMemory;
use crate::platform::Pages;
use crate::sync::abandon;

thread_local! {
    /// The memory of the last buffer that this thread destroyed.
    static LAST_DESTROYED: Cell<Option<Box<HostMemory>>> = const { Cell::new(None) };
}

/// Keeps `host` allocated until the driver destroys `buffer`, which may be after its release.
pub(super) fn tie_host(cl: &Context, buffer: Owned, host: &HostMemory) -> Result<usize> {
    let callback = if cl.properties.is_nvidia { drop_later } else { drop_now };
    let share = Box::into_raw(Box::new(host.clone())).cast();
    // SAFETY: the buffer is live, and the driver has the share only if the call succeeds.
    unsafe {
        call!(
            cl,
            clSetMemObjectDestructorCallback(buffer.ptr(), Some(callback), share),
            "tie host memory to its buffer"
        )
        .inspect_err(|_| drop_now(buffer.ptr(), share))?;
    }
    Ok(buffer.keep())
}

/// # Safety
/// `share` is a boxed [`HostMemory`] that nothing uses any more.
unsafe extern "C" fn drop_now(_: cl_mem, share: *mut c_void) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(share.cast::<HostMemory>()) });
}

/// # Safety
/// As for [`drop_now`].
unsafe extern "C" fn drop_later(_: cl_mem, share: *mut c_void) {
    // SAFETY: the caller's promise.
    let host = unsafe { Box::from_raw(share.cast::<HostMemory>()) };
    if let Some(pages) = host.owner.as_ref().and_then(|owner| owner.downcast_ref::<Pages>()) {
        // SAFETY: pages of ours belong to one buffer alone, and that one is destroyed.
        unsafe { pages.discard() };
    }
    let mut host = Some(host);
    if LAST_DESTROYED.try_with(|last| last.set(host.take())).is_err() {
        abandon(host);
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;
    use std::sync::Arc;

    use super::*;

    #[test]
    fn addresses_stay_taken_until_their_thread_calls_back_again_or_ends() {
        let [first, second] = [(); 2].map(|()| HostMemory::pages(4096).unwrap());
        let is_kept = |host: &HostMemory| host.owner.as_ref().map(Arc::strong_count) == Some(2);
        // SAFETY: the box is new, and the pages are only read afterwards.
        let destroy = |host: &HostMemory| unsafe {
            host.ptr().write(7);
            drop_later(null_mut(), Box::into_raw(Box::new(host.clone())).cast());
            assert!(
                host.ptr().read() == 0 || !cfg!(target_os = "linux"),
                "the RAM was not given back"
            );
        };
        std::thread::scope(|scope| {
            let driver = scope.spawn(|| {
                destroy(&first);
                assert!(is_kept(&first));
                destroy(&second);
                assert!(!is_kept(&first) && is_kept(&second));
            });
            driver.join().unwrap();
        });
        assert!(!is_kept(&second));
    }
}
