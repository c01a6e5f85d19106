//! Declares a C library's functions, types and constants, for loading at run time.
//!
//! Everything keeps its C name, so that tests can compare each declaration with the vendor's
//! header. A library is never unloaded: drivers leave threads and exit handlers behind.

use std::ffi::{OsStr, c_void};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// Finds an exported function by name.
pub(super) type Lookup<'a> = &'a dyn Fn(&str) -> Option<NonNull<c_void>>;

/// A shared library that stays loaded for the life of the process.
pub(super) struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    /// Loads a vendor's library by name or path. The error is the loader's own text.
    pub fn open(name: impl AsRef<OsStr>) -> Result<Self, String> {
        // SAFETY: callers name only GPU vendors' libraries, which are made to be loaded this way.
        let library = unsafe { libloading::Library::new(name) };
        library.map(|library| Self(ManuallyDrop::new(library))).map_err(|error| error.to_string())
    }

    /// The first of `names` that loads. The error is that of the first, which is the usual one.
    pub fn open_any(names: &[&str]) -> Result<Self, String> {
        let first = Self::open(names[0]);
        first.or_else(|error| names[1..].iter().find_map(|name| Self::open(name).ok()).ok_or(error))
    }

    pub fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        // SAFETY: the symbol is only read as an address.
        NonNull::new(*unsafe { self.0.get::<*mut c_void>(name.as_bytes()) }.ok()?)
    }
}

/// One function's declaration, as written.
#[cfg(test)]
pub(super) struct Signature {
    pub name: &'static str,
    pub parameters: &'static [&'static str],
    pub result: &'static str,
}

/// Declares a struct of function pointers, with a method for each.
///
/// An optional function's method gives `None` where the library lacks it. `fn new | old(..)`
/// accepts an older export with the same signature.
macro_rules! functions {
    (
        $(#[$meta:meta])*
        struct $table:ident: extern $abi:literal;
        required { $(fn $name:ident $(| $old:ident)? ($($arg:ident: $type:ty),* $(,)?) -> $result:ty;)* }
        optional { $(fn $opt:ident ($($opt_arg:ident: $opt_type:ty),* $(,)?) -> $opt_result:ty;)* }
    ) => {
        $(#[$meta])*
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $($name: unsafe extern $abi fn($($type),*) -> $result,)*
            $($opt: Option<unsafe extern $abi fn($($opt_type),*) -> $opt_result>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments, clippy::missing_transmute_annotations)]
        impl $table {
            /// Binds every function, or names the first required one that is missing.
            ///
            /// # Safety
            /// What `lookup` finds has the declared signature, and stays loaded.
            pub unsafe fn bind(lookup: $crate::backend::table::Lookup<'_>) -> Result<Self, &'static str> {
                Ok(Self {
                    $($name: {
                        let found = lookup(stringify!($name))$(.or_else(|| lookup(stringify!($old))))?;
                        let address = found.ok_or(stringify!($name))?;
                        // SAFETY: the caller vouches for the signature.
                        unsafe { std::mem::transmute(address) }
                    },)*
                    // SAFETY: the caller vouches for the signature.
                    $($opt: lookup(stringify!($opt)).map(|found| unsafe { std::mem::transmute(found) }),)*
                })
            }

            $(#[inline]
            pub unsafe fn $name(&self, $($arg: $type),*) -> $result {
                // SAFETY: the caller keeps the C function's contract.
                unsafe { (self.$name)($($arg),*) }
            })*

            $(#[inline]
            pub unsafe fn $opt(&self, $($opt_arg: $opt_type),*) -> Option<$opt_result> {
                // SAFETY: the caller keeps the C function's contract.
                self.$opt.map(|function| unsafe { function($($opt_arg),*) })
            })*

            #[cfg(test)]
            pub const SIGNATURES: &[$crate::backend::table::Signature] = &[
                $($crate::backend::table::Signature {
                    name: stringify!($name),
                    parameters: &[$(stringify!($type)),*],
                    result: stringify!($result),
                },)*
                $($crate::backend::table::Signature {
                    name: stringify!($opt),
                    parameters: &[$(stringify!($opt_type)),*],
                    result: stringify!($opt_result),
                },)*
            ];
        }
    };
}

/// Declares constants, and for tests `CONSTANTS`, which holds the name and value of each.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(super) const $name: $type = $value;)*)*
        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

/// Declares type aliases, and for tests `TYPES`, which holds the name and size of each.
macro_rules! types {
    ($($name:ident = $type:ty;)*) => {
        $(#[allow(non_camel_case_types)] pub(super) type $name = $type;)*
        #[cfg(test)]
        pub(super) const TYPES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$name>())),*];
    };
}

pub(super) use {constants, functions, types};

/// The text in a buffer that C filled, up to its terminator and without surrounding space.
pub(super) fn text_in(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().to_owned()
}
