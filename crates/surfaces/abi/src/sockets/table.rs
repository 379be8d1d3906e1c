//! Which descriptors are ours, and what `dup` and `fork` do to them.

use std::ffi::{c_int, c_short};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Once};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use softverbs_engine::Epoch;
use softverbs_os::Fd;

use super::{DECLINED, NATIVE, Opened, Socket};
use crate::descriptors::{MAX_DESCRIPTORS, Table};
use crate::errno::{Result, checked};
use crate::export::{guarded, quietly};

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;
const TAG: c_int = libc::SIGSTKFLT;

static TABLE: Table<Open> = Table::new();
/// A bit for each entry of the table, which the loader reads.
pub(super) static MARKS: [AtomicU8; MAX_DESCRIPTORS / 8] = [const { AtomicU8::new(0) }; _];
/// The process whose descriptors the table describes.
static OWNER: AtomicI32 = AtomicI32::new(0);

/// Tells a file from a later one with the same number.
pub(super) type Inode = (u64, u64);

/// A socket, with what its descriptors share.
pub(super) struct Open {
    handler: ArcSwap<(Arc<dyn Socket>, Epoch)>,
    inode: Inode,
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
            let heir = Arc::new((handler.0.inherit(borrowed(fd))?, Epoch::current()));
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
        if self.timeouts() != timeouts {
            self.timeouts
                .iter()
                .zip(timeouts)
                .for_each(|(slot, micros)| slot.store(micros, Relaxed));
            give_timeouts(fd, timeouts);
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

    /// Goes on as a forked child would, now that another process serves the socket.
    pub fn let_go(&self, fd: c_int) {
        if let Some(Ok(heir)) = self.own_socket().map(|socket| socket.inherit(borrowed(fd))) {
            self.handler.swap(Arc::new((heir, Epoch::current()))).0.close();
        }
    }
}

/// The descriptor of a call that the program is making.
pub(super) fn borrowed<'a>(fd: c_int) -> BorrowedFd<'a> {
    // SAFETY: the table has just found it open, and the program keeps it so during its call.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

pub(super) fn inode(fd: c_int) -> Result<Inode> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the call fills the structure if it succeeds.
    let status = unsafe {
        checked(libc::syscall(libc::SYS_fstat, fd, status.as_mut_ptr()))?;
        status.assume_init_ref()
    };
    let is_socket = status.st_mode & libc::S_IFMT == libc::S_IFSOCK;
    let is_tagged = !is_socket && control(fd, F_GETSIG, 0) == Ok(TAG);
    Ok((status.st_dev, if is_tagged { u64::MAX } else { status.st_ino }))
}

/// All epoll sets, event descriptors and timers have one inode. This tells one of ours from the
/// program's, by a signal that it will never send.
pub(super) fn tag(fd: c_int) -> Result<()> {
    control(fd, F_SETSIG, TAG).map(drop)
}

pub(super) fn is_marked(fd: c_int) -> bool {
    MARKS.get(fd as usize / 8).is_some_and(|marks| marks.load(Acquire) >> (fd % 8) & 1 != 0)
}

/// `fd` must have a slot.
pub(super) fn set_mark(fd: c_int, is_marked: bool) {
    let (marks, bit) = (&MARKS[fd as usize / 8], 1 << (fd % 8));
    if is_marked {
        marks.fetch_or(bit, Release)
    } else {
        marks.fetch_and(!bit, Release)
    };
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
fn release(open: Arc<Open>) -> Option<Arc<dyn Socket>> {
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

fn give_timeouts(fd: c_int, timeouts: [u64; 2]) {
    for (micros, name) in timeouts.into_iter().zip([libc::SO_RCVTIMEO, libc::SO_SNDTIMEO]) {
        let time = [micros / 1_000_000, micros % 1_000_000];
        let (level, len) = (libc::SOL_SOCKET, size_of_val(&time));
        // SAFETY: `time` has that length.
        unsafe { libc::syscall(libc::SYS_setsockopt, fd, level, name, &raw const time, len) };
    }
}

fn timeouts_of(fd: c_int) -> [u64; 2] {
    [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO].map(|name| {
        let (mut time, mut len) = ([0_u64; 2], size_of::<libc::timeval>() as libc::socklen_t);
        let level = libc::SOL_SOCKET;
        // SAFETY: `time` has that length.
        unsafe {
            libc::syscall(libc::SYS_getsockopt, fd, level, name, &raw mut time, &raw mut len)
        };
        time[0].saturating_mul(1_000_000).saturating_add(time[1])
    })
}

/// [`adopt`], for a descriptor that may have time-outs.
pub(super) fn adopt_as_it_is(fd: c_int, socket: Arc<dyn Socket>) -> Result<()> {
    adopt(fd, socket).map(|open| open.set_timeouts(fd, timeouts_of(fd)))
}

/// Puts the file `new` at `fd`, with the flags, the owner and the epoll sets of the one there.
fn put_in_place(fd: c_int, new: c_int) -> Result<()> {
    let status = control(fd, libc::F_GETFL, 0)? & (libc::O_NONBLOCK | libc::O_ASYNC);
    if let Ok(owner @ 1..) = control(fd, libc::F_GETOWN, 0) {
        control(new, libc::F_SETOWN, owner)?;
    }
    control(new, libc::F_SETFL, status)?;
    let flags = if control(fd, libc::F_GETFD, 0)? == 0 { 0 } else { libc::O_CLOEXEC };
    // SAFETY: the program's call on `fd` is what has asked for this.
    let swap = || checked(unsafe { libc::syscall(libc::SYS_dup3, new, fd, flags) });
    // The child of a `vfork` would change its parent's sets.
    if is_borrowed() { swap() } else { super::epoll::carry_over(fd, swap) }.map(drop)
}

/// Puts a new socket in the place of the one at `fd`, with its flags, time-outs and epoll sets.
pub(super) fn substitute(fd: c_int, (descriptor, socket): Opened) -> Result<()> {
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
pub(super) fn restore(fd: c_int, original: BorrowedFd<'_>) -> Result<()> {
    let timeouts = find(fd).map(|open| open.timeouts());
    put_in_place(fd, original.as_raw_fd())?;
    timeouts.into_iter().for_each(|timeouts| give_timeouts(fd, timeouts));
    assign(fd, None)
}

/// Each descriptor that stands for a socket.
pub(super) fn opens() -> impl Iterator<Item = (c_int, Arc<Open>)> {
    TABLE.numbered().filter(|(fd, open)| inode(*fd) == Ok(open.inode))
}

/// Forgets a number that was closed where the loader could not see, as by `fclose` or a bare system
/// call. Its mark stays, since another thread may be adopting it.
fn forget(fd: c_int, open: Arc<Open>) {
    let is_out = |slot: &ArcSwapOption<Open>| {
        slot.compare_and_swap(&open, None).as_ref().is_some_and(|old| Arc::ptr_eq(old, &open))
    };
    if !is_borrowed() && TABLE.slot(fd).is_some_and(is_out) {
        release(open).inspect(|socket| socket.close());
    }
}

/// Forgets all such numbers.
pub(super) fn sweep() {
    let closed = TABLE.numbered().filter(|(fd, open)| inode(*fd) != Ok(open.inode));
    closed.for_each(|(fd, open)| forget(fd, open));
}

/// Fails with [`NATIVE`] for an ordinary descriptor.
pub(super) fn find(fd: c_int) -> Result<Arc<Open>> {
    let slot = TABLE.slot(fd).filter(|_| is_marked(fd) && !Fd::is_ours(fd));
    let open = slot.and_then(|slot| slot.load_full()).ok_or(NATIVE)?;
    if inode(fd) == Ok(open.inode) {
        return Ok(open);
    }
    forget(fd, open);
    Err(NATIVE)
}

pub(super) fn socket(fd: c_int) -> Result<Arc<dyn Socket>> {
    find(fd)?.socket(fd)
}

/// Makes a call that may change what the descriptor is to show.
pub(super) fn with_socket<T>(fd: c_int, call: impl FnOnce(&dyn Socket) -> Result<T>) -> Result<T> {
    let socket = socket(fd)?;
    let outcome = call(&*socket);
    socket.refresh(borrowed(fd));
    outcome
}

/// Replaces a socket that can no longer bind, connect or listen.
pub(super) fn renew(fd: c_int) -> Result<()> {
    socket(fd)?.renewed().map_or(Ok(()), |fresh| substitute(fd, fresh?))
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
        opens().for_each(|(fd, open)| open.share(fd));
        Ok(())
    });
}
