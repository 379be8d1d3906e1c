//! `nftw` and `fts`, which walk our private folder in place of the path that they were given.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

use super::redirect::real_path;
use super::terms::Intent;
use crate::export::keeping_errno;

/// `struct FTW`.
#[repr(C)]
pub(super) struct Position {
    /// Where the file's own name begins in its path.
    base: c_int,
    level: c_int,
}

/// `ftw` passes no position.
type Visit =
    unsafe extern "C-unwind" fn(*const c_char, *const c_void, c_int, *mut Position) -> c_int;
type Nftw = unsafe extern "C-unwind" fn(*const c_char, Visit, c_int, c_int) -> c_int;
type FtsOpen = unsafe extern "C" fn(*const *const c_char, c_int, *const c_void) -> *mut c_void;

#[derive(Clone, Copy)]
struct Walk {
    given: *const c_char,
    real_len: usize,
    visit: Visit,
    has_position: bool,
}

thread_local!(static WALK: Cell<Option<Walk>> = const { Cell::new(None) });

fn redirected(given: &CStr) -> CString {
    let mut real = None;
    keeping_errno(|| {
        let absolute = match given.to_bytes() {
            absolute @ [b'/', ..] => absolute.to_vec(),
            relative => {
                let folder = std::env::current_dir().unwrap_or_default().into_os_string();
                [folder.as_encoded_bytes(), relative].join(&b'/')
            }
        };
        real = real_path(&absolute, Intent::Look).ok().flatten();
    });
    real.and_then(|real| CString::new(real).ok()).unwrap_or_else(|| given.into())
}

/// Gives the program's function the path as the program would have written it.
unsafe extern "C-unwind" fn visit(
    real: *const c_char,
    status: *const c_void,
    kind: c_int,
    position: *mut Position,
) -> c_int {
    let Some(walk) = WALK.get() else { return -1 };
    // SAFETY: both paths are C strings, and the rest is what the program's function expects.
    unsafe {
        let (given, real) =
            (CStr::from_ptr(walk.given).to_bytes(), CStr::from_ptr(real).to_bytes());
        let end = given.iter().rposition(|&byte| byte != b'/').map_or(1, |last| last + 1);
        let path = [&given[..end], real.get(walk.real_len..).unwrap_or_default(), b"\0"].concat();
        let base = path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let level = if walk.has_position { (*position).level } else { 0 };
        (walk.visit)(
            path.as_ptr().cast(),
            status,
            kind,
            &mut Position { base: base as c_int, level },
        )
    }
}

pub(super) unsafe extern "C-unwind" fn walk_folder(
    given: *const c_char,
    program_visit: Visit,
    limit: c_int,
    flags: c_int,
    next: Nftw,
    has_position: bool,
) -> c_int {
    // SAFETY: the caller keeps the contract of `nftw`.
    unsafe {
        let real = redirected(CStr::from_ptr(given));
        let walk = Walk { given, real_len: real.count_bytes(), visit: program_visit, has_position };
        let outer = WALK.replace(Some(walk));
        let result = next(real.as_ptr(), visit, limit, flags);
        WALK.set(outer);
        result
    }
}

/// `fts_open`. The paths of its entries are those of the private folder, which lead to the same files.
pub(super) unsafe extern "C" fn open_trees(
    given: *const *const c_char,
    options: c_int,
    compare: *const c_void,
    next: FtsOpen,
) -> *mut c_void {
    // SAFETY: the caller passes C strings up to a null, and `fts_open` copies ours.
    unsafe {
        let given = (0..).map(|index| *given.add(index)).take_while(|path| !path.is_null());
        let real: Vec<_> = given.map(|path| redirected(CStr::from_ptr(path))).collect();
        let list: Vec<_> =
            real.iter().map(|path| path.as_ptr()).chain([std::ptr::null()]).collect();
        next(list.as_ptr(), options, compare)
    }
}
