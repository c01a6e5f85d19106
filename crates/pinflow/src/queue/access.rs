//! What a submission asks for, and the pointers that it gets.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Queue, Stream};
use crate::backend::{Place, RawMemory};
use crate::memory::Mode;
use crate::{Array, Error, Layout, Result};

/// A request to read, write or overwrite one array, for [`Queue::submit`](crate::Queue::submit).
#[must_use = "a use does nothing until it is submitted"]
pub struct Use<'a>(DeclaredUse<'a>);

/// The contents of a [`Use`]. These can be cloned, but users must not clone a request to write.
#[derive(Clone)]
pub(super) struct DeclaredUse<'a> {
    pub array: &'a Array,
    pub mode: Mode,
    pub elements: Range<usize>,
    /// The size of what the pointer's lengths and positions count: an element, or a user's struct.
    pub item_bytes: usize,
    pub tracker: Option<&'a dyn ValidityTracker>,
}

/// Tracks which elements of an array are valid, as a shared array does. A failed submission tells
/// the tracker, instead of poisoning the whole array.
pub(crate) trait ValidityTracker: Sync {
    /// Checks the use, and starts the transfers that it needs. The submission may still be abandoned.
    fn prepare(&self, _elements: Range<usize>, _: Mode) -> Result<()> {
        Ok(())
    }

    /// Called once the queue waits for the earlier uses. A call of `end` always follows.
    fn begin(&self, _: &Queue, _elements: Range<usize>, _: Mode) -> Result<()> {
        Ok(())
    }

    /// Called once the work is enqueued. After a failure, any part of it may have been.
    fn end(&self, _elements: Range<usize>, _: Mode, _failure: Option<&Error>) {}
}

impl ValidityTracker for () {}

impl<'a> Use<'a> {
    /// Unless `mode` only reads, the caller has borrowed the array mutably for `'a`.
    pub(crate) fn new(array: &'a Array, mode: Mode) -> Self {
        let item_bytes = array.layout().dtype().size();
        Self(DeclaredUse { array, mode, elements: 0..array.len(), item_bytes, tracker: None })
    }

    /// Limits the use to `elements`, whose validity `tracker` records.
    pub(crate) fn tracked(self, elements: Range<usize>, tracker: &'a dyn ValidityTracker) -> Self {
        Self(DeclaredUse { elements, tracker: Some(tracker), ..self.0 })
    }

    /// A use by pinflow itself, whose failure does not poison the array.
    pub(crate) fn internal(array: &'a Array, mode: Mode) -> Self {
        Self::new(array, mode).tracked(0..array.len(), &())
    }

    /// Makes the pointer's lengths and positions count `T`s.
    pub(crate) fn counting<T>(self) -> Self {
        Self(DeclaredUse { item_bytes: size_of::<T>(), ..self.0 })
    }
}

impl fmt::Debug for Use<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DeclaredUse { array, mode, elements, .. } = &self.0;
        write!(f, "Use({mode:?} {elements:?} of {array:?})")
    }
}

/// An array's native pointer, for work that is enqueued before the submission's closure returns.
///
/// The elements of a [`Buffer`](crate::Buffer) or [`Shared`](crate::Shared) of structs are the structs.
#[derive(Clone, Copy)]
pub struct DevicePtr<'s> {
    pub(super) memory: RawMemory,
    pub(super) layout: &'s Layout,
    /// The start and the end of the range that was submitted, in bytes.
    pub(super) bounds: (usize, usize),
    pub(super) item_bytes: usize,
    pub(super) writable: bool,
    pub(super) images: bool,
    pub(super) stream: &'s Stream<'s>,
}

impl<'s> DevicePtr<'s> {
    /// The `CUdeviceptr` or `cl_mem`. Null for an empty array.
    ///
    /// On `host` it is an address. As on a GPU, only work in the queue may use it: launch a
    /// [host kernel](crate::KernelSource::host), or [wait](Queue::wait) for the queue first.
    pub fn native(self) -> *mut c_void {
        self.memory.ptr()
    }

    /// The array's element type and shape.
    pub fn layout(self) -> &'s Layout {
        self.layout
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.layout.bytes() / self.item_bytes
    }

    /// Whether there are no elements.
    pub fn is_empty(self) -> bool {
        self.layout.is_empty()
    }

    /// The elements that the work may touch: all, unless a range of a shared array was asked for.
    pub fn range(self) -> Range<usize> {
        self.bounds.0.div_ceil(self.item_bytes)..self.bounds.1 / self.item_bytes
    }

    pub(crate) fn place(self, element: usize) -> Place {
        Place { memory: self.memory, offset: element * self.item_bytes }
    }
}

impl fmt::Debug for DevicePtr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DevicePtr({} at {:#x})", self.layout, self.memory.0)
    }
}

/// What a submission uses: a [`Use`], or a tuple, array or vector of these, nested to any depth.
///
/// Other crates cannot implement it, because they cannot name its methods' types.
pub trait Access {
    /// The same shape, with a [`DevicePtr`] in the place of each [`Use`].
    type Pointers<'s>;

    #[doc(hidden)]
    fn list<'a>(&'a self, uses: &mut List<'a>);

    #[doc(hidden)]
    fn pointers<'s>(&self, grant: &mut Grant<'s>) -> Self::Pointers<'s>;
}

/// The uses of one submission.
pub struct List<'a>(pub(super) SmallVec<[DeclaredUse<'a>; 4]>);

/// Proof that `submit` has ordered the stream. Users cannot make one, so they cannot call `pointers`.
pub struct Grant<'s> {
    pub(super) stream: &'s Stream<'s>,
    /// The uses that have no pointer yet, in the order that they were listed.
    pub(super) uses: &'s [DeclaredUse<'s>],
}

impl Access for Use<'_> {
    type Pointers<'s> = DevicePtr<'s>;

    fn list<'a>(&'a self, uses: &mut List<'a>) {
        uses.0.push(self.0.clone());
    }

    fn pointers<'s>(&self, grant: &mut Grant<'s>) -> DevicePtr<'s> {
        let DeclaredUse { array, mode, ref elements, item_bytes, .. } = grant.uses[0];
        grant.uses = &grant.uses[1..];
        let size = array.layout().dtype().size();
        DevicePtr {
            memory: if array.is_empty() { RawMemory(0) } else { array.block().memory() },
            layout: array.layout(),
            bounds: (elements.start * size, elements.end * size),
            item_bytes,
            writable: mode != Mode::Read,
            images: array.block().is_images(),
            stream: grant.stream,
        }
    }
}

impl<A: Access> Access for Vec<A> {
    type Pointers<'s> = Vec<A::Pointers<'s>>;

    fn list<'a>(&'a self, uses: &mut List<'a>) {
        self.iter().for_each(|access| access.list(uses));
    }

    fn pointers<'s>(&self, grant: &mut Grant<'s>) -> Self::Pointers<'s> {
        self.iter().map(|access| access.pointers(grant)).collect()
    }
}

impl<A: Access, const N: usize> Access for [A; N] {
    type Pointers<'s> = [A::Pointers<'s>; N];

    fn list<'a>(&'a self, uses: &mut List<'a>) {
        self.iter().for_each(|access| access.list(uses));
    }

    fn pointers<'s>(&self, grant: &mut Grant<'s>) -> Self::Pointers<'s> {
        self.each_ref().map(|access| access.pointers(grant))
    }
}

macro_rules! tuples {
    ($(($($access:ident $field:tt),*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit)]
        impl<$($access: Access),*> Access for ($($access,)*) {
            type Pointers<'s> = ($($access::Pointers<'s>,)*);

            fn list<'a>(&'a self, uses: &mut List<'a>) {
                $(self.$field.list(uses);)*
            }

            fn pointers<'s>(&self, grant: &mut Grant<'s>) -> Self::Pointers<'s> {
                ($(self.$field.pointers(grant),)*)
            }
        }
    )*};
}

tuples! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
