//! Abstract Unix sockets. A name is scoped to its network namespace and vanishes with its last
//! descriptor, so binding one is a claim that needs no cleaning up, and a hang-up reports a death.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::clock::{now, sleep};
use crate::fork::Fd;
use crate::wait::ready_now;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;
/// A name that is about to be free takes milliseconds, unless its holder has been stopped.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);
const CLAIM_INTERVAL: Duration = Duration::from_micros(200);
/// The most descriptors in one message.
pub const MAX_FDS: usize = 16;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// Who was at the other end when it connected or listened. The pid is 0 if that process is outside
/// our pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub pid: i32,
    pub uid: u32,
}

impl Credentials {
    /// Whether both may be of one process. The uid counts only where there is no pid, since a
    /// process may change its user.
    pub fn agree_with(self, other: Self) -> bool {
        self.pid == other.pid && (self.pid != 0 || self.uid == other.uid)
    }
}

fn socket(name: &str, kind: SocketType) -> Result<(Fd, SocketAddrUnix)> {
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    Ok((Fd::open(|| net::socket_with(AddressFamily::UNIX, kind, FLAGS, None))?, address))
}

/// Two sockets that are connected to each other. They are always closed on `exec`.
pub fn pair(kind: SocketType, flags: SocketFlags) -> Result<[Fd; 2]> {
    Fd::open_several(|adopt| {
        let (a, b) =
            net::socketpair(AddressFamily::UNIX, kind, flags | SocketFlags::CLOEXEC, None)?;
        Ok([a, b].map(adopt))
    })
}

/// Claims `name` among the sockets of one `kind`. Fails with `ADDRINUSE` if it is taken.
pub fn bind(name: &str, kind: SocketType) -> Result<Fd> {
    let (fd, address) = socket(name, kind)?;
    net::bind(&fd, &address).map(|()| fd)
}

/// Claims `name` and listens on it. Fails with `ADDRINUSE` if it is taken.
pub fn listen(name: &str) -> Result<Fd> {
    let fd = bind(name, SocketType::SEQPACKET)?;
    net::listen(&fd, BACKLOG)?;
    Ok(fd)
}

/// Repeats `claim` for a while if it fails with `ADDRINUSE`. A name outlasts its owner's descriptor
/// while a child, which another thread is starting, has yet to close its copy.
pub fn when_free<T>(claim: impl Fn() -> Result<T>) -> Result<T> {
    let deadline = now() + CLAIM_TIMEOUT;
    loop {
        match claim() {
            Err(Errno::ADDRINUSE) if now() < deadline => sleep(CLAIM_INTERVAL),
            outcome => return outcome,
        }
    }
}

/// Has later callers see our present credentials, and not those with which we began to listen.
pub fn renew_credentials(listener: impl AsFd) {
    let _ = net::listen(listener, BACKLOG);
}

/// Connects without waiting for the owner. Fails with `CONNREFUSED` if nobody holds `name`.
pub fn connect(name: &str) -> Result<Fd> {
    let (fd, address) = socket(name, SocketType::SEQPACKET)?;
    net::connect(&fd, &address)?;
    Ok(fd)
}

pub fn accept(listener: impl AsFd) -> Result<Fd> {
    Fd::open(|| net::accept_with(listener, FLAGS))
}

pub fn credentials(socket: impl AsFd) -> Result<Credentials> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: `peer` has the `len` bytes that the option fills.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if status == 0 { Ok(Credentials { pid: peer.pid, uid: peer.uid }) } else { Err(Errno::BADF) }
}

/// Sets an option that `rustix` lacks, on a socket of any family.
pub fn set_option<T>(socket: impl AsFd, level: i32, name: i32, value: &T) -> Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads no more than the `len` bytes of `value`.
    match unsafe { libc::setsockopt(fd, level, name, std::ptr::from_ref(value).cast(), len) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

pub fn is_own_user(socket: impl AsFd) -> bool {
    credentials(socket).is_ok_and(|peer| peer.uid == super::user())
}

/// Sends one message, with up to [`MAX_FDS`] descriptors. Never blocks or raises `SIGPIPE`.
pub fn send(socket: impl AsFd, message: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
    send_with(&mut [MaybeUninit::uninit(); CONTROL_LEN], socket, message, fds)
}

/// Like [`send`], with as many descriptors as fit the control buffer `space`.
pub(crate) fn send_with(
    space: &mut [MaybeUninit<u8>],
    socket: impl AsFd,
    message: &[u8],
    fds: &[BorrowedFd<'_>],
) -> Result<()> {
    let mut control = SendAncillaryBuffer::new(space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::INVAL);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(message)], &mut control, flags).map(drop)
}

/// Receives one message without blocking: its length, 0 after a hang-up, and its descriptors.
pub fn receive(
    socket: impl AsFd,
    message: &mut [u8],
    flags: RecvFlags,
) -> Result<(usize, Vec<Fd>)> {
    let space = &mut [MaybeUninit::uninit(); CONTROL_LEN];
    receive_with(space, socket, message, flags).map(|(received, fds)| (received.bytes, fds))
}

/// Like [`receive`], with as many descriptors as fit the control buffer `space`.
pub(crate) fn receive_with(
    space: &mut [MaybeUninit<u8>],
    socket: impl AsFd,
    message: &mut [u8],
    flags: RecvFlags,
) -> Result<(net::RecvMsg, Vec<Fd>)> {
    Fd::open_several(|adopt| {
        let mut control = RecvAncillaryBuffer::new(space);
        let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = net::recvmsg(socket, &mut [IoSliceMut::new(message)], &mut control, flags)?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights.map(&mut *adopt));
            }
        }
        Ok((received, fds))
    })
}

pub fn has_hung_up(socket: impl AsFd) -> bool {
    !ready_now(socket, PollFlags::empty()).is_empty()
}

/// The bytes that a TCP peer has not acknowledged, or the memory of what a Unix peer has not read.
pub fn unread_by_peer(socket: impl AsFd) -> usize {
    // SAFETY: `SIOCOUTQ`, which has the number of `TIOCOUTQ`, stores an `int`.
    let count = unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, i32>::new()) };
    count.unwrap_or(0) as usize
}
