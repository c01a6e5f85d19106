//! The caller's functions as sources and sinks.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use pinflow::{Drain, Error, ErrorKind, Fill, Hints, Layout, Sink, Source};

use crate::arguments::{Versioned, create, read_options, required};
use crate::ends::{Target, pinflow_sink, pinflow_source};
use crate::status::{Failure, PINFLOW_CALLBACK, Result, call, pinflow_status, with_last_failure};
use crate::view::pinflow_layout;

/// Writes the `count` elements from `first` on, counted in C order, to `elements`. It returns 0,
/// or anything else to end the job. It must not throw or `longjmp`.
pub type pinflow_read_fn = Option<
    unsafe extern "C" fn(
        first: usize,
        count: usize,
        elements: *mut c_void,
        user: *mut c_void,
    ) -> c_int,
>;

/// Takes the `count` elements from `first` on out of `elements`, and returns as a
/// `pinflow_read_fn` does. The ranges of one job never overlap.
pub type pinflow_write_fn = Option<
    unsafe extern "C" fn(
        first: usize,
        count: usize,
        elements: *const c_void,
        user: *mut c_void,
    ) -> c_int,
>;

/// What a source's or a sink's function stands for, and how it is called. A range may begin and
/// end anywhere, also inside a record.
#[repr(C)]
pub struct pinflow_callback_options {
    /// Set it to `sizeof(pinflow_callback_options)`.
    pub struct_size: usize,
    /// The array's type and shape.
    pub layout: pinflow_layout,
    /// Whether many threads may call the function at once, with ranges in any order. Otherwise a
    /// job makes one call at a time, in its own order, though not always on your thread.
    pub parallel: bool,
    /// Passed on to the function.
    pub user: *mut c_void,
    /// Unless NULL, it gets `user` once the handle and every job have let go, on any thread. It
    /// is not called if the handle could not be made.
    pub release: Option<unsafe extern "C" fn(user: *mut c_void)>,
}

// SAFETY: zero suits each field, and the last has eight bytes.
unsafe impl Versioned for pinflow_callback_options {
    const NAME: &str = "pinflow_callback_options";
    const FIRST_SIZE: usize = 88;
}

type Read = unsafe extern "C" fn(usize, usize, *mut c_void, *mut c_void) -> c_int;
type Write = unsafe extern "C" fn(usize, usize, *const c_void, *mut c_void) -> c_int;

struct Function<F> {
    function: F,
    layout: Layout,
    options: pinflow_callback_options,
}

// SAFETY: the header says which threads call the functions.
unsafe impl<F> Send for Function<F> {}
// SAFETY: as above.
unsafe impl<F> Sync for Function<F> {}

impl<F> Function<F> {
    /// # Safety
    /// As for [`read_options`].
    unsafe fn new(function: Option<F>, options: *const pinflow_callback_options) -> Result<Self> {
        let function = required(function, "function")?;
        required(std::ptr::NonNull::new(options.cast_mut()), "options")?;
        // SAFETY: the caller's promise is passed on.
        let options = unsafe { read_options(options) }?;
        Ok(Self { function, layout: options.layout.decode()?, options })
    }

    /// Has `call` handle the `bytes` that lie `offset` bytes into `range`, as a first element and
    /// a count.
    fn run(
        &self,
        name: &str,
        range: &Range<usize>,
        offset: usize,
        bytes: usize,
        call: impl FnOnce(usize, usize) -> c_int,
    ) -> Result<(), Error> {
        let size = self.layout.dtype().size();
        let first = range.start + offset / size;
        let (code, cause) = with_last_failure(|| call(first, bytes / size));
        if code == 0 {
            return Ok(());
        }
        let cause = cause.unwrap_or_else(|| format!("it returned {code}"));
        let message = format!("the {name} failed from element {first} on: {cause}");
        Err(Error::new(ErrorKind::Callback, message))
    }
}

impl Source for Function<Read> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<(), Error> {
        out.read(self.layout.dtype(), range.len(), |offset, bytes| {
            // SAFETY: the caller vouches for its function, and `bytes` has room for the count.
            self.run("source", &range, offset, bytes.len(), |first, count| unsafe {
                (self.function)(first, count, bytes.as_mut_ptr().cast(), self.options.user)
            })
        })
    }

    fn hints(&self) -> Hints {
        Hints::new().with_serial(!self.options.parallel)
    }
}

impl Sink for Function<Write> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<(), Error> {
        from.write(self.layout.dtype(), range.len(), |offset, bytes| {
            // SAFETY: the caller vouches for its function, and `bytes` holds the count.
            self.run("sink", &range, offset, bytes.len(), |first, count| unsafe {
                (self.function)(first, count, bytes.as_ptr().cast(), self.options.user)
            })
        })
    }

    fn hints(&self) -> Hints {
        Hints::new().with_serial(!self.options.parallel)
    }
}

impl<F> Drop for Function<F> {
    fn drop(&mut self) {
        if let Some(release) = self.options.release {
            // SAFETY: the caller vouches for its function, and no other call follows.
            unsafe { release(self.options.user) };
        }
    }
}

/// Makes a source whose elements come from `function`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_source_from_function(
    function: pinflow_read_fn,
    options: *const pinflow_callback_options,
    out: Option<&mut MaybeUninit<*mut pinflow_source>>,
) -> pinflow_status {
    create(out, || {
        // SAFETY: the caller vouches for the options.
        let elements = Arc::new(unsafe { Function::new(function, options) }?);
        Ok(pinflow_source { elements, files: None, notices: CString::default() })
    })
}

/// Makes a sink whose elements go to `function`. It needs no commit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_sink_from_function(
    function: pinflow_write_fn,
    options: *const pinflow_callback_options,
    out: Option<&mut MaybeUninit<*mut pinflow_sink>>,
) -> pinflow_status {
    create(out, || {
        // SAFETY: the caller vouches for the options.
        let sink = unsafe { Function::new(function, options) }?;
        Ok(pinflow_sink::new(sink.layout.clone(), Target::Function(Arc::new(sink))))
    })
}

/// For a source, a sink or a step that fails: `return pinflow_fail("why");` puts that text into
/// the job's error. It returns `PINFLOW_CALLBACK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_fail(message: *const c_char) -> pinflow_status {
    call(|| {
        required(std::ptr::NonNull::new(message.cast_mut()), "message")?;
        // SAFETY: the caller vouches for the text.
        Err(Failure::new(PINFLOW_CALLBACK, unsafe { CStr::from_ptr(message) }.to_string_lossy()))
    })
}
