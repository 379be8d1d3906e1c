//! The descriptors that stand for rsockets. Each is a real one, so that no file gets its number.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use softverbs_engine::{Epoch, Error};
use softverbs_rsocket::{Datagram, Socket, Stream, wait};

use super::epoll::Set;
use super::shared::Shared;
use crate::descriptors::Table;
use crate::errno::{Errno, Result, unsupported};
use crate::export::quietly;

/// How long an exiting process waits for its peers to have what it has sent.
const EXIT_LINGER: Duration = Duration::from_secs(10);
pub(super) const BAD_DESCRIPTOR: Errno = Errno(libc::EBADF);

static TABLE: Table<Entry> = Table::new();
/// The process that last made one. The child of a `vfork` has the table, and none of the sockets.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The program's own handlers may send more after the one that `insert` registers.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = leave_all;

pub(super) enum Object {
    Stream(Arc<Stream>),
    Datagram(Arc<Datagram>),
    Set(Set),
}

pub(super) struct Entry {
    pub object: Object,
    /// As for `F_GETFL` and `F_GETFD`. The real descriptor is always closed on `exec`.
    pub status_flags: AtomicI32,
    pub descriptor_flags: AtomicI32,
    epoch: Epoch,
    /// Dropped after the object.
    _shared: Arc<Shared>,
}

impl Entry {
    pub fn socket(&self) -> Result<&dyn Socket> {
        match &self.object {
            Object::Stream(stream) => Ok(&**stream),
            Object::Datagram(datagram) => Ok(&**datagram),
            Object::Set(_) => Err(Errno(libc::ENOTSOCK)),
        }
    }

    pub fn stream(&self) -> Result<&Stream> {
        if let Object::Stream(stream) = &self.object {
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
pub(super) fn insert(flags: c_int, make: impl FnOnce(&Shared) -> Result<Object>) -> Result<c_int> {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the call has no precondition, and its result is a new descriptor.
    let descriptor = match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
        -1 => return Err(Errno::last()),
        // SAFETY: as above.
        fd => unsafe { OwnedFd::from_raw_fd(fd) },
    };
    let fd = descriptor.as_raw_fd();
    let slot = TABLE.make_slot(fd)?;
    let closes = if flags & libc::SOCK_CLOEXEC == 0 { 0 } else { libc::FD_CLOEXEC };
    let shared = Shared::get_or_make();
    let entry = Entry {
        object: make(&shared)?,
        status_flags: (libc::O_RDWR | flags & libc::SOCK_NONBLOCK).into(),
        descriptor_flags: closes.into(),
        epoch: Epoch::current(),
        _shared: shared,
    };
    AT_EXIT.call_once(|| {
        crate::sockets::hear_of_departures();
        // SAFETY: the handler is sound at any time, and this library is never unloaded.
        unsafe { libc::atexit(leave_all) };
    });
    OWNER.store(std::process::id(), Relaxed);
    // There is one already if the program closed it with `close`.
    drop(slot.swap(Some(Arc::new(entry))).and_then(unless_inherited));
    std::mem::forget(descriptor);
    Ok(fd)
}

/// Leaks a parent's entry, whose locks its threads may have held.
fn unless_inherited(entry: Arc<Entry>) -> Option<Arc<Entry>> {
    if entry.epoch.is_inherited() {
        std::mem::forget(entry);
        return None;
    }
    Some(entry)
}

/// `None` for an ordinary descriptor.
pub(super) fn find(fd: c_int) -> Option<Result<Arc<Entry>>> {
    let entry = TABLE.slot(fd)?.load_full()?;
    Some(if entry.epoch.is_inherited() { Err(Error::Inherited.into()) } else { Ok(entry) })
}

pub(super) fn get(fd: c_int) -> Result<Arc<Entry>> {
    find(fd).ok_or(BAD_DESCRIPTOR)?
}

/// Closes the descriptor, and returns what it stood for unless that belongs to a parent process.
pub(super) fn remove(fd: c_int) -> Result<Option<Arc<Entry>>> {
    let entry = TABLE.slot(fd).and_then(|slot| slot.swap(None)).ok_or(BAD_DESCRIPTOR)?;
    // SAFETY: `insert` opened it, and the table no longer has it.
    drop(unsafe { OwnedFd::from_raw_fd(fd) });
    Ok(unless_inherited(entry))
}

/// Whether this process may have any. It is safe in a signal's handler.
pub(crate) fn is_used() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

/// A kernel would go on sending after the program has gone, and then end the stream. Programs count
/// on both. The sockets stay usable, since an `exec` may fail.
pub(crate) extern "C" fn leave_all() {
    if !is_used() {
        return;
    }
    quietly(|| {
        let start = Instant::now();
        let own: Vec<_> = TABLE.entries().filter(|entry| !entry.epoch.is_inherited()).collect();
        for entry in &own {
            if let Object::Stream(stream) = &entry.object {
                stream.announce_leaving();
            }
        }
        for socket in own.iter().filter_map(|entry| entry.socket().ok()) {
            let _ = wait(socket, EXIT_LINGER.saturating_sub(start.elapsed()), || socket.flush());
        }
        Ok(())
    });
}
