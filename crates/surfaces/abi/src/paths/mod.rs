//! The files by which clients find the device: `/sys/class/infiniband` and `/dev/infiniband`.
//!
//! The loader sends such paths here, and gets back paths into a private folder.

mod store;
pub(crate) mod tree;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;

use crate::errno::{Errno, INVALID, Result};
use crate::export::guarded;

const ROOTS: [&str; 3] = [tree::CLASS, tree::VERBS_CLASS, tree::NODES];

fn is_ours(path: &[u8]) -> bool {
    let rest = |root: &&str| path.strip_prefix(root.as_bytes());
    ROOTS.iter().filter_map(rest).any(|rest| matches!(rest, [] | [b'/', ..]))
}

/// The real path of `path`, which need not exist, or `None` if it is not one of ours.
pub(crate) fn real_path(path: &[u8]) -> Result<Option<Vec<u8>>> {
    if !is_ours(path) {
        return Ok(None);
    }
    let root = store::keep(&tree::describe(&softverbs_engine::devices::all_or_temporary()?)?)?;
    Ok(Some([root.as_os_str().as_bytes(), path].concat()))
}

/// The path to use in place of `path`, which lasts until this thread's next call. Leaves `errno`
/// alone. After any failure it is `path` itself, so that the program finds no device.
pub(crate) unsafe extern "C" fn redirect_path(path: *const c_char) -> *const c_char {
    thread_local!(static REAL: RefCell<CString> = RefCell::default());
    let errno = Errno::last();
    let real = guarded(|| {
        // SAFETY: the loader passes a C string.
        let real = real_path(unsafe { CStr::from_ptr(path) }.to_bytes())?.ok_or(INVALID)?;
        let mut real = Some(CString::new(real).or(Err(INVALID))?);
        let kept = REAL.try_with(|kept| {
            kept.replace(real.take().unwrap_or_default());
            kept.borrow().as_ptr()
        });
        // A thread that is ending has no storage left.
        Ok(kept.unwrap_or_else(|_| real.unwrap_or_default().into_raw()))
    });
    errno.set();
    real.unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::is_ours;

    #[test]
    fn only_whole_names_match() {
        assert!(is_ours(b"/dev/infiniband") && is_ours(b"/sys/class/infiniband_verbs/uverbs0"));
        assert!(!is_ours(b"/sys/class/infiniband_mad") && !is_ours(b"/dev/infiniband.old"));
    }
}
