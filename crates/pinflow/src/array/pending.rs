//! Transfers that run in the background, and own their host buffer meanwhile.
//!
//! The engine shares ownership of the buffer until the transfer ends. Dropping or forgetting a
//! [`Pending`] therefore frees nothing early, and no destructor has to wait.

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::DerefMut;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::report::Job;
use crate::transfer::{HostEnd, Request, Transfer};
use crate::{Array, Destination, Device, Element, Error, Pinned, Report, Result, View};

/// A host buffer that a background upload can own: `Vec`, `Box<[T]>`, `Arc<[T]>` or [`Pinned`].
pub trait HostBuffer: sealed::Sealed {}

/// A host buffer that a background download can own: `Vec`, `Box<[T]>` or [`Pinned`].
pub trait HostBufferMut: HostBuffer + DerefMut {}

impl<B: HostBuffer + DerefMut> HostBufferMut for B {}

mod sealed {
    /// The elements neither move nor change unless one of the buffer's methods is called.
    pub trait Sealed: std::ops::Deref<Target = [Self::Element]> + Send + Sync + 'static {
        type Element: crate::Element;
    }
}

macro_rules! host_buffers {
    ($($buffer:ty),*) => {
        $(impl<T: Element> HostBuffer for $buffer {}
        impl<T: Element> sealed::Sealed for $buffer { type Element = T; })*
    };
}

host_buffers!(Vec<T>, Box<[T]>, Arc<[T]>, Pinned<T>);

/// The buffer, and the engine's view of it.
struct HeldBuffer<B> {
    view: std::sync::OnceLock<BufferView>,
    buffer: UnsafeCell<B>,
}

enum BufferView {
    Source(View<'static>),
    Destination(Destination<'static>),
}

// SAFETY: after `Pending::start`, `buffer` is reached only through `view`, or by a sole owner.
unsafe impl<B: Send + Sync> Sync for HeldBuffer<B> {}

/// A transfer in the background, which gives its host buffer back when it is done.
///
/// Poll it with [`is_done`](Self::is_done), block with [`wait`](Self::wait), or `.await` it on any
/// runtime. If it is dropped, the transfer continues, and the buffer is freed afterwards.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let mut frame = gpu.buffer::<f32>(1000)?;
/// let upload = frame.start_upload(vec![1.0f32; 1000]);
/// // The transfer owns the vector now. `frame` can already be submitted to a queue.
/// let mut values = upload.wait()?;
/// values.fill(2.0);
/// assert_eq!(frame.start_download(values).wait()?, [1.0; 1000]);
/// # Ok::<(), pinflow::Error>(())
/// ```
#[must_use = "the buffer, and any error, come back only through this"]
pub struct Pending<B> {
    device: Device,
    job: Arc<Job>,
    records: usize,
    transfer: Result<Arc<Transfer>>,
    /// `None` once the buffer has been returned.
    held: Option<Arc<HeldBuffer<B>>>,
}

impl Array {
    /// Starts to replace the contents by those of `buffer`, and returns at once.
    pub fn start_upload<B: HostBuffer>(&mut self, buffer: B) -> Pending<B> {
        Pending::start(self, buffer, |buffer| {
            // SAFETY: the view is dropped before the buffer, which nothing else touches meanwhile.
            BufferView::Source(View::new(unsafe { &*buffer }))
        })
    }

    /// Starts to copy the contents to `buffer` after the last write, and returns at once.
    pub fn start_download<B: HostBufferMut>(&self, buffer: B) -> Pending<B> {
        Pending::start(self, buffer, |buffer| {
            // SAFETY: as in `start_upload`.
            BufferView::Destination(unsafe { &mut **buffer }.into())
        })
    }
}

impl<B: HostBuffer> Pending<B> {
    fn start(array: &Array, buffer: B, lend: impl FnOnce(*mut B) -> BufferView) -> Self {
        let held =
            Arc::new(HeldBuffer { view: Default::default(), buffer: UnsafeCell::new(buffer) });
        // SAFETY: the transfer keeps `held`, and with it the view, until it is released.
        let end = unsafe {
            match held.view.get_or_init(|| lend(held.buffer.get())) {
                BufferView::Source(view) => HostEnd::source(view),
                BufferView::Destination(destination) => HostEnd::destination(destination),
            }
        };
        let device = array.device().clone();
        let job = Arc::new(Job::new());
        let transfer = array.check_len(end.len()).and_then(|()| {
            let request = Request { keep: Some(held.clone()), ..array.request(end, 0) };
            device.engine().start_background(request, &job)
        });
        Self { device, job, records: array.layout().records(), transfer, held: Some(held) }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.transfer.as_ref().map_or(true, |t| t.is_released()) || self.device.driver().is_forked()
    }

    /// Waits until the transfer is done or `limit` has passed, and tells whether it is done.
    pub fn wait_timeout(&self, limit: Duration) -> bool {
        self.wait_until(Instant::now().checked_add(limit))
    }

    /// Waits until the transfer is done, and gives the buffer back.
    pub fn wait(mut self) -> Result<B, TransferError<B>> {
        self.wait_until(None);
        self.take_result()
    }

    /// The transfer's size and route, and the time since it started.
    pub fn report(&self) -> Result<Report> {
        self.device.driver().check_process()?;
        Ok(self.device.report(&self.job, self.records))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let wait =
            |transfer: &Arc<Transfer>| self.device.engine().wait_released(transfer, deadline);
        self.is_done() || self.transfer.as_ref().is_ok_and(wait)
    }

    fn take_result(&mut self) -> Result<B, TransferError<B>> {
        let outcome = self.transfer.clone().and_then(|transfer| transfer.result());
        let outcome = self.device.driver().check_process().and(outcome);
        let held = self.held.take().and_then(Arc::into_inner);
        match (outcome, held.map(|held| held.buffer.into_inner())) {
            (Ok(()), Some(buffer)) => Ok(buffer),
            (Err(error), buffer) => Err(TransferError { error, buffer }),
            (Ok(()), None) => {
                let error = Error::invalid("the transfer has already given its buffer back");
                Err(TransferError { error, buffer: None })
            }
        }
    }
}

impl<B: HostBuffer> Future for Pending<B> {
    type Output = Result<B, TransferError<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let (Ok(transfer), false) = (&self.transfer, self.is_done()) {
            transfer.wake_on_release(context.waker());
        }
        if self.is_done() { Poll::Ready(self.take_result()) } else { Poll::Pending }
    }
}

impl<B: HostBuffer> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("done", &self.is_done()).finish_non_exhaustive()
    }
}

/// A failed background transfer, with its buffer. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct TransferError<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, or `None` if it was leaked because a lost device may still be using it.
    pub buffer: Option<B>,
}

impl<B> From<TransferError<B>> for Error {
    fn from(failure: TransferError<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Debug for TransferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for TransferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for TransferError<B> {}
