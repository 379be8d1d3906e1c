//! Which descriptors are ours, and what `dup` and `fork` do to them.

use std::ffi::{c_int, c_short};
use std::iter::zip;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Once};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_timeout};
use softverbs_engine::Epoch;
use softverbs_os::Fd;
use softverbs_sdp::HeldSignals;

use super::epoll;
use super::socket::{Opened, Socket};
use crate::errno::{Result, checked};
use crate::export::keeping_errno;
use crate::sockets::common::{DescriptorTable, MAX_DESCRIPTORS, NATIVE};

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;
const TAG: c_int = libc::SIGSTKFLT;

static TABLE: DescriptorTable<OpenFile> = DescriptorTable::new();
/// A bit for each descriptor whose calls the loader must offer to us.
pub(crate) static MARKS: [AtomicU8; MAX_DESCRIPTORS / 8] = [const { AtomicU8::new(0) }; _];
/// The process whose descriptors the table describes.
static OWNER: AtomicI32 = AtomicI32::new(0);

/// The device and inode numbers, which tell a file from a later one with the same descriptor.
pub(crate) type Inode = (u64, u64);

/// A socket with what all its descriptors share, like the kernel's `struct file`.
pub(crate) struct OpenFile {
    handler: ArcSwap<(Arc<dyn Socket>, Epoch)>,
    inode: Inode,
    descriptors: AtomicUsize,
    pub is_nonblocking: AtomicBool,
    /// For receiving and for sending, in microseconds. Zero is none.
    timeouts: [AtomicU64; 2],
}

impl OpenFile {
    /// The socket, which a forked child first replaces with one of its own. `fd` is one of its
    /// descriptors.
    pub fn socket(&self, fd: c_int) -> Result<Arc<dyn Socket>> {
        loop {
            let handler = self.handler.load();
            if !handler.1.is_inherited() {
                return Ok(handler.0.clone());
            }
            let replacement = Arc::new((handler.0.inherit(borrowed(fd))?, Epoch::current()));
            std::mem::forget(Arc::clone(&handler));
            if Arc::ptr_eq(&self.handler.compare_and_swap(&handler, replacement), &handler) {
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
        if self.timeouts() != timeouts {
            zip(&self.timeouts, timeouts).for_each(|(slot, micros)| slot.store(micros, Relaxed));
            apply_timeouts(fd, timeouts);
        }
    }

    pub fn has_one_descriptor(&self) -> bool {
        self.descriptors.load(Relaxed) == 1
    }

    /// `fd` is one of its descriptors, here and below.
    pub fn share(&self, fd: c_int) {
        self.own_socket().inspect(|socket| socket.share(borrowed(fd)));
    }

    pub fn can_be_passed(&self) -> bool {
        self.handler.load().0.can_be_passed()
    }

    pub fn pass(&self, fd: c_int) {
        self.handler.load_full().0.pass(borrowed(fd));
    }

    /// Replaces the socket as a forked child would, now that another process serves it.
    pub fn detach(&self, fd: c_int) {
        if let Some(Ok(replacement)) = self.own_socket().map(|socket| socket.inherit(borrowed(fd)))
        {
            self.handler.swap(Arc::new((replacement, Epoch::current()))).0.close();
        }
    }
}

/// The descriptor of a call that the program is making.
pub(crate) fn borrowed<'a>(fd: c_int) -> BorrowedFd<'a> {
    // SAFETY: the table has just found it open, and the program keeps it so during its call.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

pub(crate) fn inode(fd: c_int) -> Result<Inode> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the call fills the structure if it succeeds.
    let status = unsafe {
        checked(libc::syscall(libc::SYS_fstat, fd, status.as_mut_ptr()))?;
        status.assume_init_ref()
    };
    let is_socket = status.st_mode & libc::S_IFMT == libc::S_IFSOCK;
    let is_tagged = !is_socket && fcntl(fd, F_GETSIG, 0) == Ok(TAG);
    Ok((status.st_dev, if is_tagged { u64::MAX } else { status.st_ino }))
}

/// Marks an epoll set as ours. All epoll sets, eventfds and timerfds share one inode, so ours are
/// told apart by an `F_SETSIG` signal that no program uses.
pub(crate) fn tag(fd: c_int) -> Result<()> {
    fcntl(fd, F_SETSIG, TAG).map(drop)
}

pub(crate) fn is_marked(fd: c_int) -> bool {
    MARKS.get(fd as usize / 8).is_some_and(|marks| marks.load(Acquire) >> (fd % 8) & 1 != 0)
}

/// `fd` must have a slot.
pub(crate) fn set_mark(fd: c_int, is_marked: bool) {
    let (marks, bit) = (&MARKS[fd as usize / 8], 1 << (fd % 8));
    if is_marked {
        marks.fetch_or(bit, Release)
    } else {
        marks.fetch_and(!bit, Release)
    };
}

/// Calls `fcntl` with an integer argument, bypassing the loader.
pub(crate) fn fcntl(fd: c_int, command: c_int, argument: c_int) -> Result<c_int> {
    // SAFETY: no command that callers give takes a pointer.
    Ok(checked(unsafe { libc::syscall(libc::SYS_fcntl, fd, command, argument) })? as c_int)
}

/// The child of a `vfork` shares its parent's table but not its descriptors, so it must not change
/// the table.
pub(crate) fn is_vfork_child() -> bool {
    OWNER.load(Relaxed) != std::process::id().cast_signed()
}

/// Makes `fd` stand for `open`, or for nothing of ours. Returns the socket that it stood for, if
/// that has no descriptor left and is to be closed.
pub(crate) fn replace(fd: c_int, open: Option<Arc<OpenFile>>) -> Result<Option<Arc<dyn Socket>>> {
    if is_vfork_child() {
        open.inspect(|open| open.pass(fd));
        return Ok(None);
    }
    let slot = if open.is_some() { Some(TABLE.make_slot(fd)?) } else { TABLE.slot(fd) };
    let Some(slot) = slot else { return Ok(None) };
    open.iter().for_each(|open| _ = open.descriptors.fetch_add(1, Relaxed));
    set_mark(fd, open.is_some());
    Ok(slot.swap(open).and_then(release))
}

/// Counts one descriptor less. Returns the socket if that was the last, and it is to be closed.
fn release(open: Arc<OpenFile>) -> Option<Arc<dyn Socket>> {
    if open.descriptors.fetch_sub(1, AcqRel) != 1 {
        return None;
    }
    let socket = open.own_socket();
    if socket.is_none() {
        // SAFETY: it is out of the table, and leaked.
        unsafe { ManuallyDrop::new(open).handler.load().0.disown() };
    }
    socket
}

/// [`replace`], and closes what that returns.
pub(crate) fn assign(fd: c_int, open: Option<Arc<OpenFile>>) -> Result<()> {
    replace(fd, open).map(|last| last.iter().for_each(|socket| socket.close()))
}

/// Closes a descriptor of ours.
pub(crate) fn close(fd: c_int) -> Result<()> {
    // The socket is closed after the descriptor, so that it sees whether any process still has one.
    let last = find(fd).and_then(|_| replace(fd, None))?;
    // Dropping the last socket closes the device.
    let _held = HeldSignals::new();
    last.as_ref().inspect(|socket| socket.before_close(borrowed(fd)));
    // SAFETY: the program has asked for this.
    let closed = checked(unsafe { libc::syscall(libc::SYS_close, fd) });
    last.into_iter().for_each(|socket| socket.close());
    closed.map(drop)
}

/// Makes an open descriptor stand for `socket`.
pub(crate) fn adopt(fd: c_int, socket: Arc<dyn Socket>) -> Result<Arc<OpenFile>> {
    static HANDLERS: Once = Once::new();
    // The engine's fork handlers come first, so that ours runs before it holds off new descriptors.
    let epoch = Epoch::current();
    HANDLERS.call_once(|| {
        take_ownership();
        // SAFETY: the handlers are sound at any time, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(share_all), None, Some(take_ownership)) };
    });
    let open = Arc::new(OpenFile {
        handler: ArcSwap::from_pointee((socket, epoch)),
        inode: inode(fd)?,
        descriptors: AtomicUsize::new(0),
        is_nonblocking: (fcntl(fd, libc::F_GETFL, 0)? & libc::O_NONBLOCK != 0).into(),
        timeouts: Default::default(),
    });
    assign(fd, Some(open.clone())).map(|()| open)
}

/// Moves a new descriptor to the lowest free number. `flags` are `SOCK_NONBLOCK` and
/// `SOCK_CLOEXEC`.
pub(crate) fn prepare(mut descriptor: OwnedFd, flags: c_int) -> Result<OwnedFd> {
    if let Ok(other) = fcntl(descriptor.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 0) {
        // SAFETY: the descriptor is new.
        let other = unsafe { OwnedFd::from_raw_fd(other) };
        descriptor = std::cmp::min_by_key(descriptor, other, AsRawFd::as_raw_fd);
    }
    let fd = descriptor.as_raw_fd();
    fcntl(fd, libc::F_SETFL, flags & libc::SOCK_NONBLOCK)?;
    fcntl(fd, libc::F_SETFD, if flags & libc::SOCK_CLOEXEC == 0 { 0 } else { libc::FD_CLOEXEC })?;
    Ok(descriptor)
}

/// Gives the program a new socket.
pub(crate) fn install(
    (descriptor, socket): Opened,
    flags: c_int,
) -> Result<(c_int, Arc<OpenFile>)> {
    let descriptor = prepare(descriptor, flags)?;
    adopt(descriptor.as_raw_fd(), socket).map(|open| (descriptor.into_raw_fd(), open))
}

fn apply_timeouts(fd: c_int, timeouts: [u64; 2]) {
    for (micros, which) in timeouts.into_iter().zip([Timeout::Recv, Timeout::Send]) {
        let time = (micros > 0).then(|| Duration::from_micros(micros));
        let _ = set_socket_timeout(borrowed(fd), which, time);
    }
}

fn timeouts_of(fd: c_int) -> [u64; 2] {
    [Timeout::Recv, Timeout::Send].map(|which| {
        let time = socket_timeout(borrowed(fd), which).ok().flatten().unwrap_or_default();
        time.as_micros().try_into().unwrap_or(u64::MAX)
    })
}

/// [`adopt`], for a descriptor that may have time-outs already.
pub(crate) fn adopt_with_timeouts(fd: c_int, socket: Arc<dyn Socket>) -> Result<()> {
    adopt(fd, socket).map(|open| open.set_timeouts(fd, timeouts_of(fd)))
}

/// Puts the file `new` at `fd`, with the flags, the owner and the epoll sets of the one there.
fn put_in_place(fd: c_int, new: c_int) -> Result<()> {
    let status = fcntl(fd, libc::F_GETFL, 0)? & (libc::O_NONBLOCK | libc::O_ASYNC);
    if let Ok(owner @ 1..) = fcntl(fd, libc::F_GETOWN, 0) {
        fcntl(new, libc::F_SETOWN, owner)?;
    }
    fcntl(new, libc::F_SETFL, status)?;
    let flags = if fcntl(fd, libc::F_GETFD, 0)? == 0 { 0 } else { libc::O_CLOEXEC };
    // SAFETY: the program's call on `fd` is what has asked for this.
    let swap = || checked(unsafe { libc::syscall(libc::SYS_dup3, new, fd, flags) });
    // The child of a `vfork` would change its parent's sets.
    if is_vfork_child() { swap() } else { epoll::carry_over(fd, swap) }.map(drop)
}

/// Puts a new socket in the place of the one at `fd`, with its flags, time-outs and epoll sets.
pub(crate) fn substitute(fd: c_int, (descriptor, socket): Opened) -> Result<()> {
    TABLE.make_slot(fd)?;
    let timeouts = timeouts_of(fd);
    put_in_place(fd, descriptor.as_raw_fd())?;
    let open = adopt(fd, socket)?;
    open.set_timeouts(fd, timeouts);
    // The standard streams read and write from inside the C library.
    if fd <= libc::STDERR_FILENO {
        open.share(fd);
    }
    Ok(())
}

/// Undoes [`substitute`]: `fd` is the kernel's socket `original` again.
pub(crate) fn restore(fd: c_int, original: BorrowedFd<'_>) -> Result<()> {
    let timeouts = find(fd).map(|open| open.timeouts());
    put_in_place(fd, original.as_raw_fd())?;
    timeouts.into_iter().for_each(|timeouts| apply_timeouts(fd, timeouts));
    assign(fd, None)
}

/// Each descriptor that stands for a socket.
pub(crate) fn open_files() -> impl Iterator<Item = (c_int, Arc<OpenFile>)> {
    TABLE.numbered().filter(|(fd, open)| inode(*fd) == Ok(open.inode))
}

/// Forgets a number that was closed where the loader could not see, as by `fclose` or a bare system
/// call. Its mark stays, since another thread may be adopting it.
fn forget(fd: c_int, open: Arc<OpenFile>) {
    let is_out = |slot: &ArcSwapOption<OpenFile>| {
        slot.compare_and_swap(&open, None).as_ref().is_some_and(|old| Arc::ptr_eq(old, &open))
    };
    if !is_vfork_child() && TABLE.slot(fd).is_some_and(is_out) {
        release(open).inspect(|socket| socket.close());
    }
}

/// Forgets every number that was closed where the loader could not see.
pub(crate) fn sweep() {
    let closed = TABLE.numbered().filter(|(fd, open)| inode(*fd) != Ok(open.inode));
    closed.for_each(|(fd, open)| forget(fd, open));
}

/// Fails with [`NATIVE`] for an ordinary descriptor.
pub(crate) fn find(fd: c_int) -> Result<Arc<OpenFile>> {
    let slot = TABLE.slot(fd).filter(|_| is_marked(fd) && !Fd::is_ours(fd));
    let open = slot.and_then(|slot| slot.load_full()).ok_or(NATIVE)?;
    if inode(fd) == Ok(open.inode) {
        return Ok(open);
    }
    forget(fd, open);
    Err(NATIVE)
}

/// The socket that `fd` stood for when we last saw it. This makes no system call.
pub(crate) fn last_socket(fd: c_int) -> Option<Arc<dyn Socket>> {
    TABLE.slot(fd)?.load().as_ref()?.own_socket()
}

pub(crate) fn socket(fd: c_int) -> Result<Arc<dyn Socket>> {
    find(fd)?.socket(fd)
}

/// Makes a call that may change the socket's readiness, and then updates the descriptor's.
pub(crate) fn with_socket<T>(fd: c_int, call: impl FnOnce(&dyn Socket) -> Result<T>) -> Result<T> {
    let socket = socket(fd)?;
    let outcome = call(&*socket);
    socket.refresh(borrowed(fd));
    outcome
}

/// Replaces a socket that can no longer bind, connect or listen.
pub(crate) fn renew(fd: c_int) -> Result<()> {
    socket(fd)?.renewed().map_or(Ok(()), |fresh| substitute(fd, fresh?))
}

extern "C" fn take_ownership() {
    OWNER.store(std::process::id().cast_signed(), Relaxed);
}

extern "C" fn share_all() {
    keeping_errno(|| open_files().for_each(|(fd, open)| open.share(fd)));
}
