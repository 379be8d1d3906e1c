//! Which descriptors are ours, and what `dup` and `fork` do to them.

use std::ffi::{c_int, c_short};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Once};
use std::time::Duration;

use arc_swap::ArcSwap;
use softverbs_engine::Epoch;

use super::{DECLINED, NATIVE, Opened, Socket, checked};
use crate::descriptors::{MAX_DESCRIPTORS, Table};
use crate::export::{Result, guarded, quietly};

static TABLE: Table<Open> = Table::new();
/// A bit for each entry of the table, which the loader reads.
pub(super) static MARKS: [AtomicU8; MAX_DESCRIPTORS / 8] = [const { AtomicU8::new(0) }; _];
/// The process whose descriptors the table describes.
static OWNER: AtomicI32 = AtomicI32::new(0);

/// A socket, with what its descriptors share.
pub(super) struct Open {
    handler: ArcSwap<(Arc<dyn Socket>, Epoch)>,
    inode: (u64, u64),
    descriptors: AtomicUsize,
    pub is_nonblocking: AtomicBool,
    /// For receiving and for sending, in microseconds. Zero is none.
    timeouts: [AtomicU64; 2],
}

impl Open {
    /// `fd` is one of its descriptors.
    pub fn socket(&self, fd: c_int) -> Result<Arc<dyn Socket>> {
        loop {
            let handler = self.handler.load();
            if !handler.1.is_inherited() {
                return Ok(handler.0.clone());
            }
            // SAFETY: the program is making a call on the descriptor, so it keeps it open.
            let descriptor = unsafe { BorrowedFd::borrow_raw(fd) };
            let heir = Arc::new((handler.0.inherit(descriptor)?, Epoch::current()));
            std::mem::forget(Arc::clone(&handler));
            if Arc::ptr_eq(&self.handler.compare_and_swap(&handler, heir), &handler) {
                // SAFETY: it is out of the table, and leaked.
                unsafe { handler.0.disown() };
            }
        }
    }

    /// The socket, unless it is still a parent's.
    pub fn own_socket(&self) -> Option<Arc<dyn Socket>> {
        let handler = self.handler.load();
        (!handler.1.is_inherited()).then(|| handler.0.clone())
    }

    /// The limit on a wait for `POLLIN` or `POLLOUT`.
    pub fn timeout(&self, events: c_short) -> Option<Duration> {
        let micros = self.timeouts[usize::from(events == libc::POLLOUT)].load(Relaxed);
        (micros > 0).then(|| Duration::from_micros(micros))
    }

    pub fn timeouts(&self) -> [u64; 2] {
        self.timeouts.each_ref().map(|micros| micros.load(Relaxed))
    }

    /// The real descriptor gets them too, for calls that are left to it.
    pub fn set_timeouts(&self, fd: c_int, timeouts: [u64; 2]) {
        let names = [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO];
        for ((slot, micros), name) in self.timeouts.iter().zip(timeouts).zip(names) {
            let time = [micros / 1_000_000, micros % 1_000_000];
            if slot.swap(micros, Relaxed) != micros {
                let (level, len) = (libc::SOL_SOCKET, size_of_val(&time));
                // SAFETY: `time` has that length.
                unsafe {
                    libc::syscall(libc::SYS_setsockopt, fd, level, name, &raw const time, len)
                };
            }
        }
    }

    pub fn share(&self) {
        self.own_socket().inspect(|socket| socket.share());
    }
}

pub(super) fn inode(fd: c_int) -> Result<(u64, u64)> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the call fills the structure if it succeeds.
    unsafe {
        checked(libc::syscall(libc::SYS_fstat, fd, status.as_mut_ptr()))?;
        Ok((status.assume_init_ref().st_dev, status.assume_init_ref().st_ino))
    }
}

/// `fcntl` with a number, past the loader.
pub(super) fn control(fd: c_int, command: c_int, argument: c_int) -> Result<c_int> {
    // SAFETY: no command that callers give takes a pointer.
    Ok(checked(unsafe { libc::syscall(libc::SYS_fcntl, fd, command, argument) })? as c_int)
}

/// After `vfork`, the table is the parent's and the descriptors are not.
pub(super) fn is_borrowed() -> bool {
    OWNER.load(Relaxed) != std::process::id().cast_signed()
}

/// Makes `fd` stand for `open`, or for nothing of ours. Returns the socket that it stood for, if
/// that has no descriptor left and is to be closed.
pub(super) fn replace(fd: c_int, open: Option<Arc<Open>>) -> Result<Option<Arc<dyn Socket>>> {
    if is_borrowed() {
        open.inspect(|open| open.share());
        return Ok(None);
    }
    let slot = if open.is_some() { Some(TABLE.make_slot(fd)?) } else { TABLE.slot(fd) };
    let Some(slot) = slot else { return Ok(None) };
    let (marks, bit) = (&MARKS[fd as usize / 8], 1 << (fd % 8));
    match &open {
        Some(open) => {
            open.descriptors.fetch_add(1, Relaxed);
            marks.fetch_or(bit, Release)
        }
        None => marks.fetch_and(!bit, Release),
    };
    let last = slot.swap(open).filter(|old| old.descriptors.fetch_sub(1, AcqRel) == 1);
    Ok(last.and_then(|last| {
        let socket = last.own_socket();
        if socket.is_none() {
            // SAFETY: it is out of the table, and leaked.
            unsafe { ManuallyDrop::new(last).handler.load().0.disown() };
        }
        socket
    }))
}

/// [`replace`], and closes what that returns.
pub(super) fn assign(fd: c_int, open: Option<Arc<Open>>) -> Result<()> {
    replace(fd, open).map(|last| last.iter().for_each(|socket| socket.close()))
}

/// Makes an open descriptor stand for `socket`.
pub(super) fn adopt(fd: c_int, socket: Arc<dyn Socket>) -> Result<Arc<Open>> {
    static HANDLERS: Once = Once::new();
    // The engine's fork handlers come first, so that ours runs before it holds off new descriptors.
    let epoch = Epoch::current();
    HANDLERS.call_once(|| {
        take_ownership();
        // SAFETY: the handlers are sound at any time, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(share_all), None, Some(take_ownership)) };
    });
    let open = Arc::new(Open {
        handler: ArcSwap::from_pointee((socket, epoch)),
        inode: inode(fd)?,
        descriptors: AtomicUsize::new(0),
        is_nonblocking: (control(fd, libc::F_GETFL, 0)? & libc::O_NONBLOCK != 0).into(),
        timeouts: Default::default(),
    });
    assign(fd, Some(open.clone())).map(|()| open)
}

/// Moves a new descriptor to the lowest free number. `flags` are `SOCK_NONBLOCK` and `SOCK_CLOEXEC`.
pub(super) fn prepare(mut descriptor: OwnedFd, flags: c_int) -> Result<OwnedFd> {
    if let Ok(other) = control(descriptor.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 0) {
        // SAFETY: the descriptor is new.
        let other = unsafe { OwnedFd::from_raw_fd(other) };
        descriptor = std::cmp::min_by_key(descriptor, other, AsRawFd::as_raw_fd);
    }
    let fd = descriptor.as_raw_fd();
    control(fd, libc::F_SETFL, flags & libc::SOCK_NONBLOCK)?;
    control(fd, libc::F_SETFD, if flags & libc::SOCK_CLOEXEC == 0 { 0 } else { libc::FD_CLOEXEC })?;
    Ok(descriptor)
}

/// Gives the program a new socket.
pub(super) fn install((descriptor, socket): Opened, flags: c_int) -> Result<(c_int, Arc<Open>)> {
    let descriptor = prepare(descriptor, flags)?;
    adopt(descriptor.as_raw_fd(), socket).map(|open| (descriptor.into_raw_fd(), open))
}

/// Puts a new socket in the place of the one at `fd`, with its flags, time-outs and epoll sets.
pub(super) fn substitute(fd: c_int, (descriptor, socket): Opened) -> Result<()> {
    TABLE.make_slot(fd)?;
    let new = descriptor.as_raw_fd();
    control(new, libc::F_SETFL, control(fd, libc::F_GETFL, 0)? & libc::O_NONBLOCK)?;
    let flags = if control(fd, libc::F_GETFD, 0)? == 0 { 0 } else { libc::O_CLOEXEC };
    let timeouts = [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO].map(|name| {
        let (mut time, mut len) = ([0_u64; 2], size_of::<libc::timeval>() as libc::socklen_t);
        // SAFETY: `time` has that length.
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, (&raw mut time).cast(), &mut len) };
        time[0].saturating_mul(1_000_000).saturating_add(time[1])
    });
    super::epoll::carry_over(fd, || {
        // SAFETY: the program's call on `fd` is what has asked for this.
        checked(unsafe { libc::syscall(libc::SYS_dup3, new, fd, flags) })
    })?;
    let open = adopt(fd, socket)?;
    open.set_timeouts(fd, timeouts);
    // The standard streams read and write from inside the C library.
    if fd <= libc::STDERR_FILENO {
        open.share();
    }
    Ok(())
}

/// The numbers that stand for a socket, or did before an unseen close.
pub(super) fn marked() -> impl Iterator<Item = c_int> {
    let bytes = (0..).step_by(8).zip(&MARKS).map(|(first, marks)| (first, marks.load(Relaxed)));
    bytes.filter(|&(_, marks)| marks != 0).flat_map(|(first, marks)| {
        (0..8).filter(move |bit| marks >> bit & 1 != 0).map(move |bit| first + bit)
    })
}

/// Fails with [`NATIVE`] for an ordinary descriptor.
pub(super) fn find(fd: c_int) -> Result<Arc<Open>> {
    let open = TABLE.slot(fd).and_then(|slot| slot.load_full()).ok_or(NATIVE)?;
    if inode(fd) == Ok(open.inode) {
        return Ok(open);
    }
    // It was closed where the loader could not see, as by `fclose` or a bare system call.
    assign(fd, None).and(Err(NATIVE))
}

pub(super) fn socket(fd: c_int) -> Result<Arc<dyn Socket>> {
    find(fd)?.socket(fd)
}

/// The barrier of a call that does not wait.
pub(super) fn offered(body: impl FnOnce() -> Result<isize>) -> isize {
    guarded(|| body().or_else(|errno| if errno == NATIVE { Ok(DECLINED) } else { Err(errno) }))
        .unwrap_or(-1)
}

extern "C" fn take_ownership() {
    OWNER.store(std::process::id().cast_signed(), Relaxed);
}

extern "C" fn share_all() {
    quietly(|| {
        TABLE.entries().for_each(|open| open.share());
        Ok(())
    });
}
