//! What a socket family must provide.

use std::any::Any;
use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use super::message::{Incoming, Outgoing};
use crate::address::SockAddr;
use crate::errno::{Errno, Result, UNSUPPORTED, WOULD_BLOCK};
use crate::sockets::common::{Identity, OptionKey, OptionOutput};

/// A new socket, and the descriptor that the program gets for it. That must be a real one, whose
/// readiness the socket keeps true.
pub(crate) type Opened = (OwnedFd, Arc<dyn Socket>);

pub(crate) enum Accepted {
    Ours(Opened),
    /// A kernel's socket, with its peer's address.
    Ordinary(OwnedFd, SockAddr),
}

/// What a blocked call waits for before it tries again.
#[derive(Clone, Copy)]
pub(crate) enum WaitOn {
    /// The events that it needs, on the program's descriptor.
    Descriptor,
    /// This descriptor being readable.
    Other(RawFd),
    /// It tries again at once.
    Nothing,
}

/// One family's socket. No method waits, except a `close` that lingers. After [`WOULD_BLOCK`] a
/// blocking call spins for a while, and then sleeps as [`Self::before_sleep`] says. Addresses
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

    /// Brings the descriptor's readiness up to date. It is called after each attempt of a call, for
    /// a socket that keeps no descriptor of its own.
    fn refresh(&self, _descriptor: BorrowedFd<'_>) {}

    fn bind(&self, address: &[u8]) -> Result<()>;

    /// After `EINPROGRESS`, a blocking call waits for [`Self::connection`].
    fn connect(&self, address: &[u8]) -> Result<()>;

    /// The outcome of connecting, or `EAGAIN` while that is under way.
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
    fn before_sleep(&self, _events: c_short) -> Result<WaitOn> {
        Ok(WaitOn::Descriptor)
    }

    /// Brings what has arrived to the descriptor, for which the thread is about to wait. Returns
    /// whether the socket counts on further calls of this, or else on [`Self::stop_attending`].
    fn attend(&self, _now: Instant, _may_sleep: bool) -> bool {
        false
    }

    fn stop_attending(&self) {}

    /// Those of `POLLIN` and `POLLOUT` for which attending would add nothing. This takes no lock.
    fn shown_events(&self) -> c_short {
        0
    }

    /// The error of a call whose `SO_RCVTIMEO` or `SO_SNDTIMEO` has run out.
    fn timed_out(&self) -> Errno {
        WOULD_BLOCK
    }

    /// `ENOPROTOOPT` at `SOL_SOCKET` leaves the option to the real descriptor.
    fn set_option(&self, key: OptionKey, value: &[u8]) -> Result<()>;

    /// `ENOPROTOOPT` means the same here. Returns the call's result.
    fn option(&self, key: OptionKey, output: &mut OptionOutput<'_>) -> Result<c_int>;

    /// # Safety
    ///
    /// `argument` must be null or what the request calls for.
    unsafe fn ioctl(&self, request: c_ulong, argument: *mut c_void) -> Result<c_int>;

    /// This process is about to close its last descriptor for the socket.
    fn before_close(&self, _descriptor: BorrowedFd<'_>) {}

    /// This process has closed its last descriptor for the socket.
    fn close(&self) {}

    /// The descriptor is about to reach another process, or code that the loader cannot see.
    fn share(&self, _descriptor: BorrowedFd<'_>) {}

    /// Whether another program could use the descriptor. If not, we never let it be passed on,
    /// since calls on it would seem to work and reach nobody.
    fn can_be_passed(&self) -> bool {
        true
    }

    /// The descriptor is about to reach another program. The socket may still be a parent's, and
    /// the caller may be the child of a `vfork`.
    fn pass(&self, descriptor: BorrowedFd<'_>) {
        self.share(descriptor);
    }

    /// Makes the socket that replaces this one in a forked child. This one is then leaked, since
    /// threads of the parent may have held its locks.
    fn inherit(&self, descriptor: BorrowedFd<'_>) -> Result<Arc<dyn Socket>>;

    /// In a forked child, closes what descriptors the parent's socket has left open there.
    ///
    /// # Safety
    ///
    /// It must not be used or dropped afterwards.
    unsafe fn disown(&self) {}
}
