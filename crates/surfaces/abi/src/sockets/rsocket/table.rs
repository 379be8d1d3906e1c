//! The descriptors that stand for rsockets. Each is a real one, so that no file gets its number.

use std::any::Any;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use softverbs_engine::{Epoch, Error};
use softverbs_rsocket::{Datagram, Socket, Stream, wait};

use super::process::ProcessState;
use crate::errno::{Errno, Result, unsupported};
use crate::export::keeping_errno;
use crate::sockets::common::{DescriptorTable, interpose_exec_and_exit};

/// How long an exiting process waits for its peers to have what it has sent.
const EXIT_LINGER: Duration = Duration::from_secs(10);
pub(super) const BAD_DESCRIPTOR: Errno = Errno(libc::EBADF);

static TABLE: DescriptorTable<RsocketFile> = DescriptorTable::new();
/// The process that last made one. The child of a `vfork` has the table, and none of the sockets.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// This runs after all `atexit` handlers. The program's own may send more after ours has run.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = flush_all_at_exit;

pub(super) enum FileKind {
    Stream(Arc<Stream>),
    Datagram(Arc<Datagram>),
    /// A `repoll` set. Its type is hidden, since it refers to this table in turn.
    EpollSet(Box<dyn Any + Send + Sync>),
}

pub(super) struct RsocketFile {
    pub kind: FileKind,
    /// As for `F_GETFL` and `F_GETFD`. The real descriptor is always closed on `exec`.
    pub status_flags: AtomicI32,
    pub descriptor_flags: AtomicI32,
    epoch: Epoch,
    /// It is dropped after the socket.
    _process: Arc<ProcessState>,
}

impl RsocketFile {
    pub fn socket(&self) -> Result<&dyn Socket> {
        match &self.kind {
            FileKind::Stream(stream) => Ok(&**stream),
            FileKind::Datagram(datagram) => Ok(&**datagram),
            FileKind::EpollSet(_) => Err(Errno(libc::ENOTSOCK)),
        }
    }

    pub fn stream(&self) -> Result<&Stream> {
        if let FileKind::Stream(stream) = &self.kind {
            Ok(stream)
        } else {
            Err(unsupported("only a stream has this call"))
        }
    }

    pub fn blocks(&self) -> bool {
        self.status_flags.load(Relaxed) & libc::O_NONBLOCK == 0
    }
}

/// Gives a descriptor to what `make` returns. `flags` are `SOCK_NONBLOCK` and `SOCK_CLOEXEC`.
pub(super) fn insert(
    flags: c_int,
    make: impl FnOnce(&ProcessState) -> Result<FileKind>,
) -> Result<c_int> {
    static AT_EXIT: Once = Once::new();
    let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let fd = descriptor.as_raw_fd();
    let slot = TABLE.make_slot(fd)?;
    let closes = if flags & libc::SOCK_CLOEXEC == 0 { 0 } else { libc::FD_CLOEXEC };
    let process = ProcessState::get_or_make();
    let entry = RsocketFile {
        kind: make(&process)?,
        status_flags: (libc::O_RDWR | flags & libc::SOCK_NONBLOCK).into(),
        descriptor_flags: closes.into(),
        epoch: Epoch::current(),
        _process: process,
    };
    AT_EXIT.call_once(|| {
        interpose_exec_and_exit();
        // SAFETY: the handler is sound at any time, and this library is never unloaded.
        unsafe { libc::atexit(flush_all_at_exit) };
    });
    OWNER.store(std::process::id(), Relaxed);
    // The slot is still filled if the program closed an rsocket with `close` and not `rclose`.
    drop(slot.swap(Some(Arc::new(entry))).and_then(unless_inherited));
    std::mem::forget(descriptor);
    Ok(fd)
}

/// Leaks a parent's entry, whose locks its threads may have held.
fn unless_inherited(entry: Arc<RsocketFile>) -> Option<Arc<RsocketFile>> {
    if entry.epoch.is_inherited() {
        std::mem::forget(entry);
        return None;
    }
    Some(entry)
}

/// `None` for an ordinary descriptor.
pub(super) fn find(fd: c_int) -> Option<Result<Arc<RsocketFile>>> {
    let entry = TABLE.slot(fd)?.load_full()?;
    Some(if entry.epoch.is_inherited() { Err(Error::Inherited.into()) } else { Ok(entry) })
}

pub(super) fn get(fd: c_int) -> Result<Arc<RsocketFile>> {
    find(fd).ok_or(BAD_DESCRIPTOR)?
}

/// Closes the descriptor, and returns what it stood for unless that belongs to a parent process.
pub(super) fn remove(fd: c_int) -> Result<Option<Arc<RsocketFile>>> {
    let entry = TABLE.slot(fd).and_then(|slot| slot.swap(None)).ok_or(BAD_DESCRIPTOR)?;
    // SAFETY: `insert` opened it, and the table no longer has it.
    drop(unsafe { OwnedFd::from_raw_fd(fd) });
    Ok(unless_inherited(entry))
}

/// Whether this process may have any. It is safe in a signal's handler.
pub(crate) fn is_used() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

/// Flushes every socket before the process exits or execs, and tells the peers that the streams are
/// complete, as programs expect of the kernel. The sockets stay usable, since an `exec` may fail.
pub(crate) extern "C" fn flush_all_at_exit() {
    if !is_used() {
        return;
    }
    keeping_errno(|| {
        let start = Instant::now();
        let entries = TABLE.numbered().map(|(_, entry)| entry);
        let own: Vec<_> = entries.filter(|entry| !entry.epoch.is_inherited()).collect();
        for entry in &own {
            if let FileKind::Stream(stream) = &entry.kind {
                stream.announce_leaving();
            }
        }
        for socket in own.iter().filter_map(|entry| entry.socket().ok()) {
            let _ = wait(socket, EXIT_LINGER.saturating_sub(start.elapsed()), || socket.flush());
        }
    });
}
