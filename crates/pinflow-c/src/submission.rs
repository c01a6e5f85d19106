//! `Queue::submit`, cut in two so that C needs no callback.
//!
//! The first half orders the queue and gives the pointers. The second records the event behind the
//! caller's launches. In between the arrays are borrowed, so nothing that conflicts can slip in.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;

use pinflow::{Array, Error, ErrorKind, Queue, Use};

use crate::arguments::{create, list, required};
use crate::array::pinflow_array;
use crate::guarded::{Reading, Writer, Writing};
use crate::queue::{pinflow_queue, wait_if_on_cpu};
use crate::shared::{Elements, note_byte_units, pinflow_range, pinflow_shared};
use crate::status::{Failure, Result, call, pinflow_status};

/// What a use does with the elements.
pub type pinflow_mode = u32;

/// Mode: only reads them.
pub const PINFLOW_READ: pinflow_mode = 1;
/// Mode: changes some of them, or reads them too.
pub const PINFLOW_WRITE: pinflow_mode = 2;
/// Mode: replaces every one, so the old ones never move, and a failed write does not matter.
pub const PINFLOW_OVERWRITE: pinflow_mode = 3;

/// One array that the kernels of a submission use. Set `array` or `shared`.
#[repr(C)]
pub struct pinflow_use {
    /// An array on the device.
    pub array: *mut pinflow_array,
    /// A shared array.
    pub shared: *mut pinflow_shared,
    /// The part of a shared array that the kernels keep to, or NULL for all.
    pub range: *const pinflow_range,
    /// What they do with it.
    pub mode: pinflow_mode,
    /// Gets the device pointer or `cl_mem` of the whole array, which is NULL if that is empty.
    pub native: *mut c_void,
}

/// Permission to launch kernels on some arrays, from its beginning to its end.
pub struct pinflow_submission {
    held: Vec<Held>,
    queue: Queue,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    Write,
    Overwrite,
}

impl Mode {
    pub(crate) fn decode(mode: pinflow_mode) -> Result<Self> {
        match mode {
            PINFLOW_READ => Ok(Self::Read),
            PINFLOW_WRITE => Ok(Self::Write),
            PINFLOW_OVERWRITE => Ok(Self::Overwrite),
            _ => Err(Failure::invalid(format!(
                "{mode} is not a mode: use PINFLOW_READ, PINFLOW_WRITE or PINFLOW_OVERWRITE"
            ))),
        }
    }
}

enum Held {
    ReadArray(Reading<Array>),
    WriteArray(Writing<Array>, Mode),
    ReadShared(Reading<Elements>, Range<usize>),
    WriteShared(Writing<Elements>, Mode, Range<usize>),
}

impl Held {
    /// # Safety
    /// The pointers are null or live.
    unsafe fn new(wanted: &pinflow_use) -> Result<Self> {
        let mode = Mode::decode(wanted.mode)?;
        // SAFETY: the caller vouches for the pointers.
        match unsafe { (wanted.array.as_ref(), wanted.shared.as_ref(), wanted.range.as_ref()) } {
            (Some(array), None, None) if mode == Mode::Read => Ok(Self::ReadArray(array.0.read()?)),
            (Some(array), None, None) => {
                Ok(Self::WriteArray(array.0.write(Writer::Submission)?, mode))
            }
            (None, Some(shared), range) if mode == Mode::Read => {
                let elements = shared.elements.read()?;
                let bytes = elements.locate(range)?;
                Ok(Self::ReadShared(elements, bytes))
            }
            (None, Some(shared), range) => {
                let elements = shared.elements.write(Writer::Submission)?;
                let bytes = elements.locate(range)?;
                Ok(Self::WriteShared(elements, mode, bytes))
            }
            (None, None, _) => Err(Failure::invalid("both `array` and `shared` are null")),
            (Some(_), ..) => Err(Failure::invalid("with `array`, leave `shared` and `range` null")),
        }
    }

    /// Only the first half overwrites. A second overwrite would let the driver drop what the
    /// kernels have written.
    fn next_use(&mut self) -> Use<'_> {
        let overwrites = |mode: &mut Mode| std::mem::replace(mode, Mode::Write) == Mode::Overwrite;
        match self {
            Self::ReadArray(array) => array.read(),
            Self::WriteArray(array, mode) => match overwrites(mode) {
                true => array.overwrite(),
                false => array.write(),
            },
            Self::ReadShared(elements, bytes) => elements.bytes.read_range(bytes.clone()),
            Self::WriteShared(elements, mode, bytes) => match overwrites(mode) {
                true => elements.bytes.overwrite_range(bytes.clone()),
                false => elements.bytes.write_range(bytes.clone()),
            },
        }
    }
}

impl pinflow_submission {
    fn submit(&mut self, enqueue: impl FnOnce(&[*mut c_void]) -> Result<(), Error>) -> Result<()> {
        let any_shared = self
            .held
            .iter()
            .any(|held| matches!(held, Held::ReadShared(..) | Held::WriteShared(..)));
        let uses: Vec<_> = self.held.iter_mut().map(Held::next_use).collect();
        let submitted = self.queue.submit(uses, |_, pointers| {
            enqueue(&pointers.into_iter().map(|pointer| pointer.native()).collect::<Vec<_>>())
        });
        Ok(submitted.map_err(|error| if any_shared { note_byte_units(error) } else { error })?)
    }
}

/// Orders `queue` behind the earlier uses of `count` arrays, and fills in each use's `native`.
///
/// Launch your kernels on that queue, and then end the submission. The pointers are for those
/// launches only. Until the end, a call that conflicts with a use fails with `PINFLOW_BUSY`.
///
/// On "host" it waits for the earlier uses, and you work on the memory itself until the end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_submission_begin(
    queue: Option<&pinflow_queue>,
    uses: *mut pinflow_use,
    count: usize,
    out: Option<&mut MaybeUninit<*mut pinflow_submission>>,
) -> pinflow_status {
    create(out, || {
        let queue = required(queue, "queue")?.queue.clone();
        let mut submission = pinflow_submission { held: Vec::new(), queue };
        // SAFETY: the caller vouches for the uses, and for the handles in them.
        unsafe {
            for (index, wanted) in list(uses, count, "uses")?.iter().enumerate() {
                let held = Held::new(wanted).map_err(|why| why.context(format!("use {index}")))?;
                submission.held.push(held);
            }
            submission.submit(|natives| {
                natives.iter().enumerate().for_each(|(i, &native)| (*uses.add(i)).native = native);
                Ok(())
            })?;
        }
        wait_if_on_cpu(&submission.queue)?;
        Ok(submission)
    })
}

/// Makes the arrays' later uses follow what you have launched, and destroys the handle, whatever
/// the result. It does not wait.
///
/// Pass false for `launched` if a launch failed. What it was to write is then `PINFLOW_POISONED`
/// until it is overwritten, so that nobody takes it for a result.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_submission_end(
    submission: Option<Box<pinflow_submission>>,
    launched: bool,
) -> pinflow_status {
    call(|| {
        let mut submission = required(submission, "submission")?;
        let mut recorded = false;
        let result = submission.submit(|_| {
            recorded = true;
            launched.then_some(()).ok_or_else(|| Error::new(ErrorKind::Callback, "a launch failed"))
        });
        if !recorded {
            // No event stands for the launches, so they must be over before the arrays are let go.
            drop(submission.queue.wait());
        }
        if recorded && !launched { Ok(submission.queue.device().check()?) } else { result }
    })
}
