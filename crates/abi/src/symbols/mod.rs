//! Finds the function behind each name that the facades export.
//!
//! `ibverbs.rs` and `rdmacm.rs` list the names by version node, and the program's build reads the
//! same two files to write the facades. A name that appears under two nodes has the later one as
//! its default. Each list of names is headed by what they do:
//!
//! | Heading | Meaning |
//! | --- | --- |
//! | `implemented` | The function of that name in this crate. |
//! | `unsupported_null` | Returns null and sets `errno` to `EOPNOTSUPP`. |
//! | `unsupported_errno` | Returns `EOPNOTSUPP`, and sets `errno` to it. |
//! | `unsupported_minus_one` | Returns -1 and sets `errno` to `EOPNOTSUPP`. |
//! | `ignored` | Returns at once from the facade, without loading this library. |
//! | `variable` | A zeroed variable in the facade. |

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null;

use crate::export::{UNSUPPORTED, or_errno, or_null};
use crate::rdmacm::*;
use crate::rsocket::*;
use crate::verbs::*;

// These stand in for functions of any signature, since in C the caller clears the arguments.

extern "C" fn unsupported_null() -> *mut c_void {
    or_null(|| Err(UNSUPPORTED))
}

extern "C" fn unsupported_errno() -> c_int {
    or_errno(|| Err(UNSUPPORTED))
}

/// As wide as a register, so that it serves for both `int` and `ssize_t`.
extern "C" fn unsupported_minus_one() -> isize {
    UNSUPPORTED.set();
    -1
}

macro_rules! function {
    (implemented, $name:ident) => {
        $name as *const c_void
    };
    (ignored, $name:ident) => {
        null()
    };
    (variable, $name:ident) => {
        null()
    };
    ($unsupported:ident, $name:ident) => {
        $unsupported as *const c_void
    };
}

macro_rules! symbols {
    ($($node:literal { $($heading:ident: $($name:ident)*;)* })*) => {
        &[$($($((concat!(stringify!($name), "@", $node), function!($heading, $name)),)*)*)*]
    };
}

const IBVERBS: &[(&str, *const c_void)] = include!("ibverbs.rs");
const RDMACM: &[(&str, *const c_void)] = include!("rdmacm.rs");
/// What the loader asks for on its own account.
const LOADER: &[(&str, *const c_void)] = &[("redirect_path", crate::paths::redirect_path as _)];

/// Returns the function for a key of the form `name@NODE`, or null. This is the library's only
/// dynamic symbol.
///
/// # Safety
///
/// `key` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softverbs_lookup(key: *const c_char) -> *const c_void {
    // SAFETY: the caller's promise.
    let key = unsafe { CStr::from_ptr(key) }.to_bytes();
    let entry = IBVERBS.iter().chain(RDMACM).chain(LOADER).find(|(name, _)| name.as_bytes() == key);
    entry.map_or(null(), |&(_, function)| function)
}
