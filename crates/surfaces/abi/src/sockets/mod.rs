//! Socket families that live in this library, behind the C library's own calls.
//!
//! The loader offers each call on a marked descriptor to the function of that name in [`CALLS`].
//! This module does what all families share, and leaves the rest to a [`Socket`].

mod control;
mod epoll;
mod files;
mod kept;
mod message;
pub(crate) mod options;
mod process;
mod rds;
mod sdp;
mod table;
mod transfer;
mod wait;
mod watchdog;

use std::any::Any;
use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

pub(crate) use self::message::{Incoming, Outgoing};
pub(crate) use self::process::hear_of_departures;
use crate::address::SockAddr;
use crate::errno::{Errno, Result, UNSUPPORTED, WOULD_BLOCK};

/// A new socket, and the descriptor that the program gets for it. That must be a real one, whose
/// readiness the socket keeps true.
pub(crate) type Opened = (OwnedFd, Arc<dyn Socket>);
/// Takes the arguments of `socket`, without the flags in the type.
type Family = fn(domain: c_int, kind: c_int, protocol: c_int) -> Result<Opened>;

/// The loader has the same numbers.
const FAMILIES: &[(c_int, Family)] = &[(libc::AF_RDS, rds::open), (sdp::AF_SDP, sdp::open)];

/// Tells the loader to call the C library instead.
const DECLINED: isize = isize::MIN;
/// Not a failure: the call is to be made on the real descriptor.
pub(crate) const NATIVE: Errno = Errno(-1);

/// What `SO_DOMAIN`, `SO_TYPE` and `SO_PROTOCOL` say.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub domain: c_int,
    pub kind: c_int,
    pub protocol: c_int,
}

pub(crate) enum Accepted {
    Ours(Opened),
    /// A kernel's socket, with its peer's address.
    Ordinary(OwnedFd, SockAddr),
}

/// What a blocked call waits for before it tries again.
#[derive(Clone, Copy)]
pub(crate) enum Sleep {
    /// The events that it needs, on the program's descriptor.
    Descriptor,
    /// This descriptor being readable.
    Other(RawFd),
    No,
}

/// One family's socket. No method waits, but for a `close` that lingers: [`WOULD_BLOCK`] has a
/// blocking call try again, at once for a while and then after [`Self::before_sleep`]. Addresses
/// come as the bytes of a `sockaddr`.
pub(crate) trait Socket: Any + Send + Sync {
    fn identity(&self) -> Identity;

    /// A fresh socket to take the place of one that can no longer bind, connect or listen.
    fn renewed(&self) -> Option<Result<Opened>> {
        None
    }

    /// Whether it is a stream whose descriptor, a Unix socket, carries the data.
    fn is_relayed(&self) -> bool {
        false
    }

    /// Follows each attempt of a call, for a socket that has no descriptor but the program's.
    fn refresh(&self, _descriptor: BorrowedFd<'_>) {}

    fn bind(&self, address: &[u8]) -> Result<()>;

    /// After `EINPROGRESS`, a blocking call waits for [`Self::connection`].
    fn connect(&self, address: &[u8]) -> Result<()>;

    /// How connecting has ended.
    fn connection(&self) -> Result<()> {
        Ok(())
    }

    fn listen(&self, _backlog: c_int) -> Result<()> {
        Err(UNSUPPORTED)
    }

    fn accept(&self, _descriptor: BorrowedFd<'_>) -> Result<Accepted> {
        Err(UNSUPPORTED)
    }

    fn shutdown(&self, _descriptor: BorrowedFd<'_>, _how: c_int) -> Result<()> {
        Err(UNSUPPORTED)
    }

    fn local_address(&self) -> Result<SockAddr>;

    fn peer_address(&self) -> Result<SockAddr>;

    /// A stream may take a part, and a blocking call then offers the rest.
    fn send(&self, message: &Outgoing<'_>) -> Result<usize>;

    fn receive(&self, message: &mut Incoming<'_, '_>) -> Result<usize>;

    /// Makes sure that a call which needs `POLLIN` or `POLLOUT` will be woken.
    fn before_sleep(&self, _events: c_short) -> Result<Sleep> {
        Ok(Sleep::Descriptor)
    }

    /// The error of a call whose `SO_RCVTIMEO` or `SO_SNDTIMEO` has run out.
    fn timed_out(&self) -> Errno {
        WOULD_BLOCK
    }

    /// `ENOPROTOOPT` at `SOL_SOCKET` leaves the option to the real descriptor.
    fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> Result<()>;

    /// Likewise. Returns the call's result. The program gets `length` back even after a failure.
    fn option(
        &self,
        level: c_int,
        name: c_int,
        value: &mut [u8],
        length: &mut usize,
    ) -> Result<c_int>;

    /// # Safety
    ///
    /// `argument` must be null or what the request calls for.
    unsafe fn ioctl(&self, _request: c_ulong, _argument: *mut c_void) -> Result<c_int> {
        Err(Errno(libc::ENOTTY))
    }

    /// This process is about to close its last descriptor for the socket.
    fn before_close(&self, _descriptor: BorrowedFd<'_>) {}

    /// This process has closed its last descriptor for the socket.
    fn close(&self) {}

    /// The descriptor is about to reach another process, or code that the loader cannot see.
    fn share(&self, _descriptor: BorrowedFd<'_>) {}

    /// Whether another program could use its descriptor. If not, that is kept from it, since its
    /// calls would seem to work and reach nobody.
    fn can_be_passed(&self) -> bool {
        true
    }

    /// It is about to reach another program. The socket may still be a parent's, and the caller
    /// the child of a `vfork`.
    fn pass(&self, descriptor: BorrowedFd<'_>) {
        self.share(descriptor);
    }

    /// What stands for the socket in a forked child. This one is leaked, and its locks may be held.
    fn inherit(&self, _descriptor: BorrowedFd<'_>) -> Result<Arc<dyn Socket>> {
        Err(softverbs_engine::Error::Inherited.into())
    }

    /// In a forked child, closes what descriptors the parent's socket has left open there.
    ///
    /// # Safety
    ///
    /// It must not be used or dropped afterwards.
    unsafe fn disown(&self) {}
}

macro_rules! calls {
    ($($module:ident: $($name:ident $(= $function:ident)?)*;)*) => {
        &[
            ("socket_marks", (&raw const table::MARKS).cast()),
            $($((stringify!($name), calls!(@ $module, $name $($function)?)),)*)*
        ]
    };
    (@ $module:ident, $name:ident) => { $module::$name as *const c_void };
    (@ $module:ident, $name:ident $function:ident) => { $module::$function as *const c_void };
}

/// What the loader asks for. Each function returns a whole register, which may be [`DECLINED`].
pub(crate) const CALLS: &[(&str, *const c_void)] = calls! {
    control: socket bind connect listen accept accept4 shutdown getsockname getpeername;
    epoll: epoll_ctl;
    options: getsockopt setsockopt;
    transfer: write writev send sendto sendmsg sendmmsg sendfile sendfile64 = sendfile
        read readv recv recvfrom recvmsg recvmmsg __read_chk __recv_chk;
    files: ioctl fcntl fcntl64 = fcntl dup dup2 dup3 close fdopen splice
        posix_spawn_file_actions_adddup2 dprintf = fdopen vdprintf = fdopen __dprintf_chk = fdopen
        __vdprintf_chk = fdopen preadv2 = fdopen pwritev2 = fdopen preadv64v2 = fdopen
        pwritev64v2 = fdopen;
    process: close_range closefrom _exit = exit_at_once _Exit = exit_at_once daemon = detach
        quick_exit = detach execve = exec execv = exec execvp = exec execvpe = exec execveat = exec
        fexecve = exec execl = exec execle = exec execlp = exec posix_spawn = spawn
        posix_spawnp = spawn system = spawn popen = spawn;
    sdp: recognise;
};
