//! Reading C's arguments and writing its results. Null and a wrong size are errors here.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::path::Path;

use crate::status::{Failure, PINFLOW_UNSUPPORTED, Result, call, pinflow_status};

/// No struct will ever be as large, so such a `struct_size` was never set.
const LARGEST_STRUCT: usize = 1 << 16;

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::invalid(format!("`{name}` is null")))
}

/// Runs the body of an exported function that makes a handle.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> pinflow_status {
    call(|| {
        let out = required(out, "out")?.write(std::ptr::null_mut());
        *out = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// # Safety
/// `first` is null, or points to `len` values that stay unchanged for `'a`.
pub(crate) unsafe fn list<'a, T>(first: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    required(std::ptr::NonNull::new(first.cast_mut()), name)?;
    if std::alloc::Layout::array::<T>(len).is_err() {
        return Err(Failure::invalid(format!("`{name}` cannot have a length of {len}")));
    }
    // SAFETY: the caller vouches for the values, and their size fits.
    Ok(unsafe { std::slice::from_raw_parts(first, len) })
}

/// # Safety
/// `text` is null, or a C string that stays unchanged for `'a`.
pub(crate) unsafe fn path<'a>(text: *const c_char) -> Result<&'a Path> {
    required(std::ptr::NonNull::new(text.cast_mut()), "path")?;
    // SAFETY: the caller vouches for the text.
    let text = unsafe { CStr::from_ptr(text) };
    #[cfg(unix)]
    let text = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.to_bytes());
    #[cfg(not(unix))]
    let text = text.to_str().map_err(|_| Failure::invalid("the path is not UTF-8"))?;
    Ok(Path::new(text))
}

/// A struct that starts with `struct_size`, and to whose end later releases add fields.
///
/// # Safety
/// All zeros are a valid value, and there is no padding at the end for a new field to hide in.
pub(crate) unsafe trait Versioned: Sized {
    const NAME: &str;
    /// Its size in the first release that had it.
    const FIRST_SIZE: usize;
}

/// # Safety
/// `at` points to a `struct_size`.
unsafe fn size_at<T: Versioned>(at: *const T) -> Result<usize> {
    const { assert!(T::FIRST_SIZE <= size_of::<T>()) };
    // SAFETY: the caller vouches for the field.
    let (size, name) = (unsafe { at.cast::<usize>().read() }, T::NAME);
    if !(T::FIRST_SIZE..LARGEST_STRUCT).contains(&size) {
        return Err(Failure::invalid(format!("struct_size is {size}: set it to sizeof({name})")));
    }
    Ok(size)
}

/// The caller's options, with zeros for the fields that it does not have. Null has none.
///
/// # Safety
/// `from` is null, or points to as many bytes as its `struct_size` says.
pub(crate) unsafe fn read_options<T: Versioned>(from: *const T) -> Result<T> {
    let mut options = MaybeUninit::<T>::zeroed();
    // SAFETY: only bytes of both structs are touched, and zeros are valid for the rest.
    unsafe {
        if !from.is_null() {
            let size = size_at(from)?;
            let from = from.cast::<u8>();
            if (size_of::<T>()..size).any(|at| from.add(at).read() != 0) {
                let name = T::NAME;
                let ours = env!("CARGO_PKG_VERSION");
                let message = format!("the {name} has a field set that pinflow {ours} lacks");
                return Err(Failure::new(PINFLOW_UNSUPPORTED, message));
            }
            from.copy_to(options.as_mut_ptr().cast(), size.min(size_of::<T>()));
        }
        Ok(options.assume_init())
    }
}

/// Fills the caller's struct with the result of `work`, which runs only if the struct will do.
///
/// Fields that we do not have become zero. If `to` is null, the work is done all the same.
///
/// # Safety
/// `to` is null, or points to as many writable bytes as its `struct_size` says.
pub(crate) unsafe fn write_result<T: Versioned>(
    to: *mut T,
    work: impl FnOnce() -> Result<T>,
) -> Result<()> {
    if to.is_null() {
        return work().map(drop);
    }
    // SAFETY: only bytes of both structs are touched.
    unsafe {
        let size = size_at(to)?;
        let value = work()?;
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
        to.cast::<usize>().write(size);
    }
    Ok(())
}

/// As many whole characters of `text` as fit before a terminating zero.
pub(crate) fn text<const N: usize>(text: &str) -> [c_char; N] {
    let text = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    let mut field = [0; N];
    field.iter_mut().zip(text).for_each(|(to, &byte)| *to = byte as c_char);
    field
}

/// Zero stands for the default.
pub(crate) fn nonzero(value: usize) -> Option<usize> {
    (value != 0).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_between_characters_and_terminated() {
        assert_eq!(text::<3>("aé"), [b'a' as c_char, 0, 0]);
    }
}
