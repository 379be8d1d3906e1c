//! Our entries in folders of the machine's, such as `infiniband` in `/sys/class`.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Mutex;

use libc::{DIR, dirent64};
use softverbs_os::{PerProcess, lock, stable_hash};
use softverbs_sysfs::Node;

use super::redirect::with_view;
use crate::errno::{Errno, Result, checked};
use crate::export::keeping_errno;

/// Our entries for a stream that has reached its end.
struct Listing {
    entries: Vec<dirent64>,
    given: usize,
}

/// By the address of the stream.
static LISTINGS: PerProcess<Mutex<HashMap<usize, Listing>>> = PerProcess::new();

fn entry(name: &str, node: &Node) -> dirent64 {
    let d_type = match node {
        Node::Symlink(_) => libc::DT_LNK,
        _ => libc::DT_DIR,
    };
    let d_name = std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |&it| it as c_char));
    let (d_ino, d_reclen) = (stable_hash(name.bytes()) >> 32 | 1, size_of::<dirent64>() as u16);
    dirent64 { d_ino, d_off: i64::MAX, d_reclen, d_type, d_name }
}

fn additions(folder: &CStr) -> Result<Option<Vec<dirent64>>> {
    with_view(|view| {
        let added = view.tree.additions_to(folder.to_str().unwrap_or_default());
        Ok(Some(added.map(|(name, node)| entry(name, node)).collect()))
    })
}

fn devices() -> Result<Option<Vec<dirent64>>> {
    with_view(|view| {
        let (dots, link) =
            ([".", ".."].map(|it| entry(it, &Node::Folder)), Node::Symlink("".into()));
        Ok(Some(
            dots.into_iter()
                .chain(view.adapters.iter().map(|it| entry(it.name(), &link)))
                .collect(),
        ))
    })
}

/// What `readdir` returns once the folder's own entries have been read. With no `folder`, it returns
/// the whole list of devices.
pub(super) unsafe extern "C" fn next_added_entry(
    stream: usize,
    folder: *const c_char,
) -> *mut dirent64 {
    let mut next = std::ptr::null_mut();
    keeping_errno(|| {
        // The lock is not held meanwhile, since finding the entries may read other folders.
        let is_new = !lock(LISTINGS.get()).contains_key(&stream);
        if is_new {
            // SAFETY: the loader passes null or a C string.
            let folder = (!folder.is_null()).then(|| unsafe { CStr::from_ptr(folder) });
            let added = folder.map_or_else(devices, additions).ok().flatten();
            let listing = Listing { entries: added.unwrap_or_default(), given: 0 };
            lock(LISTINGS.get()).insert(stream, listing);
        }
        if let Some(Listing { entries, given }) = lock(LISTINGS.get()).get_mut(&stream) {
            next = entries.get_mut(*given).map_or(next, std::ptr::from_mut);
            *given += 1;
        }
    });
    next
}

/// The stream is being closed, or moved to another position.
pub(super) extern "C" fn forget_listing(stream: usize) {
    keeping_errno(|| drop(lock(LISTINGS.get()).remove(&stream)));
}

type Filter = unsafe extern "C" fn(*const dirent64) -> c_int;
type Compare = unsafe extern "C" fn(*const c_void, *const c_void) -> c_int;

/// A copy of `bytes` that the program will free.
fn allocated(bytes: &[u8]) -> Result<*mut c_void> {
    // SAFETY: the new block has room for the bytes.
    unsafe {
        let copy = libc::malloc(bytes.len().max(1));
        if copy.is_null() {
            return Err(Errno(libc::ENOMEM));
        }
        copy.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        Ok(copy)
    }
}

/// # Safety
///
/// `stream` must be an open folder.
unsafe fn read_all(
    stream: *mut DIR,
    filter: Option<Filter>,
    entries: &mut Vec<usize>,
) -> Result<()> {
    // SAFETY: an entry has the length that it states, and lasts until the next is read.
    unsafe {
        loop {
            let entry = libc::readdir64(stream);
            if entry.is_null() {
                return Ok(());
            } else if filter.is_none_or(|filter| filter(entry) != 0) {
                let bytes = std::slice::from_raw_parts(entry.cast(), (*entry).d_reclen.into());
                entries.push(allocated(bytes)?.expose_provenance());
            }
        }
    }
}

/// `scandirat`, made of calls that pass through the loader.
pub(super) unsafe extern "C" fn scan_folder(
    folder: c_int,
    path: *const c_char,
    list: *mut *mut c_void,
    filter: Option<Filter>,
    compare: Option<Compare>,
) -> c_int {
    // SAFETY: the caller keeps the contract of `scandirat`. The stream owns the descriptor, and the
    // program the entries and their list.
    let scan = || unsafe {
        let flags = libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC;
        let fd = checked(libc::openat(folder, path, flags))?;
        let (stream, mut entries) = (libc::fdopendir(fd), Vec::new());
        if stream.is_null() {
            libc::close(fd);
            return Err(Errno(libc::ENOMEM));
        }
        let read = read_all(stream, filter, &mut entries);
        libc::closedir(stream);
        if compare.is_some() {
            libc::qsort(entries.as_mut_ptr().cast(), entries.len(), size_of::<usize>(), compare);
        }
        let addresses: Vec<_> = entries.iter().flat_map(|entry| entry.to_ne_bytes()).collect();
        let free_all = |_: &Errno| entries.iter().for_each(|&it| libc::free(it as *mut c_void));
        list.write(read.and_then(|()| allocated(&addresses)).inspect_err(free_all)?);
        Ok(entries.len() as c_int)
    };
    scan().inspect_err(|errno| errno.set()).unwrap_or(-1)
}
