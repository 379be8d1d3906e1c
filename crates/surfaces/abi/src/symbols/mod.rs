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

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null;

use crate::errno::{UNSUPPORTED, unsupported};
use crate::rdmacm::*;
use crate::sockets::rsocket::*;
use crate::verbs::*;

// What each heading returns. As wide as a register, they serve for pointers, `int` and `ssize_t`.
macro_rules! failure {
    (unsupported_null) => {
        0
    };
    (unsupported_errno) => {
        libc::EOPNOTSUPP as isize
    };
    (unsupported_minus_one) => {
        -1
    };
}

/// Programs try the newer calls to learn whether a device has their feature, so only one that a program
/// cannot do without is explained.
fn refuse(call: &str, node: &str) {
    if node == "IBVERBS_1.0" {
        unsupported("softverbs does not support this version of the call").report(call);
    }
    UNSUPPORTED.set();
}

macro_rules! function {
    (implemented, $name:ident, $node:literal) => {
        $name as *const c_void
    };
    (ignored, $name:ident, $node:literal) => {
        null()
    };
    (variable, $name:ident, $node:literal) => {
        null()
    };
    ($unsupported:ident, $name:ident, $node:literal) => {{
        // It stands in for any signature, since in C the caller clears the arguments.
        extern "C" fn stub() -> isize {
            refuse(stringify!($name), $node);
            failure!($unsupported)
        }
        stub as *const c_void
    }};
}

macro_rules! symbols {
    ($($node:literal { $($heading:ident: $($name:ident)*;)* })*) => {
        &[$($($((concat!(stringify!($name), "@", $node), function!($heading, $name, $node)),)*)*)*]
    };
}

const IBVERBS: &[(&str, *const c_void)] = include!("ibverbs.rs");
const RDMACM: &[(&str, *const c_void)] = include!("rdmacm.rs");

/// Returns the function for a key of the form `name@NODE`, or null. This is the library's only
/// dynamic symbol.
///
/// # Safety
///
/// `key` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softverbs_lookup(key: *const c_char) -> *const c_void {
    crate::preload::attach();
    // SAFETY: the caller's promise.
    let key = unsafe { CStr::from_ptr(key) }.to_bytes();
    let mut entries = [
        IBVERBS,
        RDMACM,
        crate::paths::CALLS,
        crate::sockets::calls::CALLS,
        crate::libiscsi::CALLS,
    ]
    .into_iter()
    .flatten();
    let entry = entries.find(|(name, _)| name.as_bytes() == key);
    entry.map_or(null(), |&(_, function)| function)
}
