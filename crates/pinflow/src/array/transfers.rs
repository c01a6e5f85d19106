//! Blocking transfers. They borrow the host memory, and use it only until they return.

use std::sync::Arc;

use crate::memory::fault_in;
use crate::report::Job;
use crate::transfer::{HostEnd, Pace, Request};
use crate::{Array, DType, Destination, Device, Element, Error, ErrorKind, Report, Result, Source};

impl Device {
    /// Copies a source to a new array of the same layout.
    pub fn load(&self, source: impl Source) -> Result<Array> {
        let dtype = source.layout().dtype();
        self.load_as(source, dtype)
    }

    /// Copies a source to a new array of the same shape, converting to `dtype` on the way.
    pub fn load_as(&self, source: impl Source, dtype: DType) -> Result<Array> {
        let layout = source.layout();
        layout.dtype().check_conversion(dtype)?;
        let mut array = self.array(layout.with_dtype(dtype)?)?;
        array.upload(source)?;
        Ok(array)
    }
}

impl Array {
    /// Replaces the contents by those of `source`, which has as many elements, converting them to
    /// this array's type.
    ///
    /// The source has been read when this returns, so the caller may then change it. The last bytes
    /// may still be in flight, and every later use of the array waits for them.
    pub fn upload(&mut self, source: impl Source) -> Result<Report> {
        // SAFETY: `transfer` returns only once the source is no longer used.
        let end = unsafe { HostEnd::source(&source) };
        self.check_len(end.len())?;
        self.transfer(end, 0)
    }

    /// Like [`upload`](Self::upload), for as many elements as `source` has, from position `first`.
    pub fn upload_at(&mut self, first: usize, source: impl Source) -> Result<Report> {
        // SAFETY: as in `upload`.
        self.transfer(unsafe { HostEnd::source(&source) }, first)
    }

    /// Copies the contents to a slice, a [`ViewMut`](crate::ViewMut) or a [`Sink`](crate::Sink)
    /// with as many elements, converting them to its type. It first waits for the last write.
    pub fn download<'a>(&self, to: impl Into<Destination<'a>>) -> Result<Report> {
        let to = to.into();
        self.check_len(to.layout().len())?;
        self.download_at(0, to)
    }

    /// Like [`download`](Self::download), for as many elements as `to` has, from position `first`.
    pub fn download_at<'a>(&self, first: usize, to: impl Into<Destination<'a>>) -> Result<Report> {
        let to = to.into();
        // SAFETY: no other transfer uses `to`, and `transfer` returns only once it is no longer used.
        self.transfer(unsafe { HostEnd::destination(&to) }, first)
    }

    /// Downloads the array into a new vector, converting the elements to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.layout.dtype().check_conversion(T::DTYPE)?;
        self.to_vec_of(self.len())
    }

    pub(super) fn to_vec_of<T: bytemuck::Pod>(&self, len: usize) -> Result<Vec<T>> {
        self.device.driver().check()?;
        let mut values = bytemuck::try_zeroed_vec(len).map_err(|()| {
            Error::new(ErrorKind::OutOfMemory, format!("no host memory for {}", self.layout))
        })?;
        fault_in(bytemuck::cast_slice_mut(&mut values));
        self.download(crate::ViewMut::of_pod(&mut values)?)?;
        Ok(values)
    }

    pub(super) fn check_len(&self, len: usize) -> Result<()> {
        if len == self.len() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the host's side has {len} elements, but the {} array has {}",
            self.layout,
            self.len()
        )))
    }

    /// A request for all of `end`, and this array's elements from `first`.
    pub(crate) fn request(&self, end: HostEnd, first: usize) -> Request<'_> {
        let block = self.block();
        let layout = &self.layout;
        Request { end, range: 0..end.len(), block, layout, first, keep: None, kept_bytes: 0 }
    }

    fn transfer(&self, end: HostEnd, first: usize) -> Result<Report> {
        let job = Arc::new(Job::new());
        self.device.engine().run(self.request(end, first), &job, Pace::Blocking)?;
        let record_len = self.layout.shape().iter().skip(1).product::<usize>();
        Ok(self.device.report(&job, end.len() / record_len.max(1)))
    }
}
