//! The real path behind one that a program gives.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use softverbs_engine::Config;
use softverbs_sysfs::{self as sysfs, Adapter, DeviceNode, Node, Resolved, Tree, counters};

use super::store;
use super::terms::{Intent, ROOT, SERVED_DEVICE, after, has_keyword};
use crate::errno::{Errno, INVALID, Result};
use crate::export::guarded;

const REFUSED: Errno = Errno(libc::EACCES);

thread_local!(static LAST_SERVED: Cell<Option<(u32, u8)>> = const { Cell::new(None) });

/// The index of the device, and the port, for which this thread was last given [`SERVED_DEVICE`].
pub(crate) fn last_served_port() -> Option<(u32, u8)> {
    LAST_SERVED.take()
}

/// The devices of one moment, and their files.
pub(super) struct View {
    pub adapters: Vec<Adapter>,
    pub tree: Tree,
    /// Names the tree in the store.
    hash: u64,
}

/// The process's devices as they are now.
pub(crate) fn adapters() -> Result<Vec<Adapter>> {
    Ok(Adapter::all(&softverbs_engine::devices::all_or_temporary()?)?)
}

/// Runs `work` with the present view. Meanwhile the calls that this thread makes see the machine's
/// files alone, and for them this returns `None`.
pub(super) fn with_view<T>(work: impl FnOnce(&View) -> Result<Option<T>>) -> Result<Option<T>> {
    static LAST: ArcSwapOption<View> = ArcSwapOption::const_empty();
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    if IS_INSIDE.replace(true) {
        return Ok(None);
    }
    let outcome = adapters().and_then(|adapters| {
        let view = LAST.load_full().filter(|last| last.adapters == adapters).unwrap_or_else(|| {
            let tree = sysfs::describe(&adapters);
            let view = Arc::new(View { hash: store::hash(&tree, &adapters), tree, adapters });
            LAST.store(Some(Arc::clone(&view)));
            view
        });
        work(&view)
    });
    IS_INSIDE.set(false);
    outcome
}

/// Programs read thousands of files about PCI, which is no reason to make devices.
pub(super) fn is_plainly_real(path: &[u8]) -> bool {
    let has_pci =
        |config: Config| config.devices.iter().any(|it| it.identity.pci_address.is_some());
    !has_keyword(path) && !Config::from_env().is_ok_and(has_pci)
}

/// The path to use in place of an absolute one, which need not exist, or `None` if it is not ours.
pub(crate) fn real_path(given: &[u8], intent: Intent) -> Result<Option<Vec<u8>>> {
    // A path in our folder comes from the working directory or a descriptor.
    let inner = after(given, ROOT).filter(|inner| inner.starts_with(b"/"));
    let Ok(path) = str::from_utf8(inner.unwrap_or(given)) else { return Ok(None) };
    if !path.starts_with('/') || is_plainly_real(given) {
        return Ok(None);
    }
    with_view(|view| {
        let (path, node) = match sysfs::resolve(&view.tree, path) {
            Resolved::Real { path, via_tree } => {
                return Ok((via_tree || inner.is_some()).then(|| path.into()));
            }
            Resolved::Ours { path, node } => (path, node),
        };
        let real = match (node, intent) {
            (Some(Node::Device), _) => {
                let served = view.served_port(&path).filter(|_| intent != Intent::Look);
                LAST_SERVED.set(served);
                return Ok(Some(
                    if served.is_some() { SERVED_DEVICE } else { b"/dev/null" }.into(),
                ));
            }
            (Some(Node::Folder | Node::Symlink(_)), _) => view.file(&path)?,
            (_, Intent::Write) => return Err(REFUSED),
            (Some(&Node::Failing(errno)), Intent::Read) => sysfs::failing_file(errno).into(),
            // The descriptor may be of an earlier tree.
            (_, Intent::Reread) => given.into(),
            _ => view.file(&path)?,
        };
        if let (Some(Node::Live(live)), Intent::Read | Intent::Reread) = (node, intent) {
            let adapter = &view.adapters[live.adapter as usize];
            let text = || live.text(adapter, || counters::gather(&adapter.settings));
            // If another process keeps the file locked, it is about to write the same.
            let _ = sysfs::update_file(Path::new(OsStr::from_bytes(&real)), text);
        }
        Ok(Some(real))
    })
}

impl View {
    /// The InfiniBand port whose `umad` device is at `path`.
    fn served_port(&self, path: &str) -> Option<(u32, u8)> {
        let name = path.rsplit('/').next()?;
        self.adapters.iter().filter(|it| it.settings.is_infiniband()).find_map(|adapter| {
            let has_name = |&port: &u8| {
                let nodes = DeviceNode::management(&self.adapters, adapter, port);
                nodes.is_some_and(|[umad, _]| umad.name == name)
            };
            Some((adapter.index, adapter.numbered_ports().map(|it| it.0).find(has_name)?))
        })
    }

    fn file(&self, path: &str) -> Result<Vec<u8>> {
        let root = store::keep(&self.tree, self.hash).or(Err(Errno(libc::ENOENT)))?;
        Ok([root.as_os_str().as_bytes(), path.as_bytes()].concat())
    }
}

/// The path to use in place of `path`, which lasts until this thread's next call. It is null, with
/// `errno` set, for a write. After any other failure it is `path` itself, so that the program finds
/// no device.
pub(super) unsafe extern "C" fn redirect_path(
    path: *const c_char,
    intent: Intent,
) -> *const c_char {
    thread_local!(static REAL: RefCell<CString> = RefCell::default());
    let errno = Errno::last();
    let real = guarded(|| {
        // SAFETY: the loader passes a C string.
        let real = real_path(unsafe { CStr::from_ptr(path) }.to_bytes(), intent)?;
        let Some(real) = real else { return Ok(path) };
        let mut real = Some(CString::new(real).or(Err(INVALID))?);
        let kept = REAL.try_with(|kept| {
            kept.replace(real.take().unwrap_or_default());
            kept.borrow().as_ptr()
        });
        // A thread that is ending has no storage left.
        Ok(kept.unwrap_or_else(|_| real.unwrap_or_default().into_raw()))
    });
    if real == Err(REFUSED) && intent == Intent::Write {
        return std::ptr::null();
    }
    errno.set();
    real.unwrap_or(path)
}
