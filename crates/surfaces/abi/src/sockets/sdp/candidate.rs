//! A TCP socket that `--sdp` may yet move, from `socket` to `connect` or `listen`.
//!
//! Moving replaces one descriptor. So a socket stays on TCP once anything else can reach it, or it
//! has an option that only the kernel can honour. Every call is left to the kernel.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::options::StoredOptions;
use crate::address::SockAddr;
use crate::errno::Result;
use crate::sockets::common::{Identity, NATIVE, OptionKey, OptionOutput};
use crate::sockets::family::{Accepted, Incoming, Outgoing, Socket, table};

pub(super) struct Candidate {
    identity: Identity,
    must_stay: AtomicBool,
    /// Which options have been set. The socket has their values.
    options: StoredOptions,
}

/// Whether SDP honours the option, or a program cannot tell that it does not.
fn is_movable((level, name): OptionKey) -> bool {
    use libc::*;
    let names: &[c_int] = match level {
        SOL_SOCKET => &[
            SO_DEBUG,
            SO_REUSEADDR,
            SO_REUSEPORT,
            SO_DONTROUTE,
            SO_BROADCAST,
            SO_SNDBUF,
            SO_RCVBUF,
            SO_SNDBUFFORCE,
            SO_RCVBUFFORCE,
            SO_KEEPALIVE,
            SO_OOBINLINE,
            SO_PRIORITY,
            SO_LINGER,
            SO_RCVLOWAT,
            SO_BUSY_POLL,
        ],
        IPPROTO_TCP => &[
            TCP_NODELAY,
            TCP_MAXSEG,
            TCP_CORK,
            TCP_KEEPIDLE,
            TCP_KEEPINTVL,
            TCP_KEEPCNT,
            TCP_SYNCNT,
            TCP_LINGER2,
            TCP_DEFER_ACCEPT,
            TCP_WINDOW_CLAMP,
            TCP_QUICKACK,
            TCP_CONGESTION,
            TCP_USER_TIMEOUT,
            TCP_FASTOPEN,
            TCP_FASTOPEN_CONNECT,
            TCP_NOTSENT_LOWAT,
        ],
        IPPROTO_IP => &[IP_TOS, IP_MTU_DISCOVER, IP_RECVERR, IP_FREEBIND, IP_BIND_ADDRESS_NO_PORT],
        IPPROTO_IPV6 => &[IPV6_V6ONLY, IPV6_TCLASS, IPV6_MTU_DISCOVER, IPV6_RECVERR],
        _ => &[],
    };
    names.contains(&name)
}

impl Candidate {
    pub fn new(identity: Identity) -> Self {
        Self { identity, must_stay: false.into(), options: StoredOptions::default() }
    }

    /// The options that have been set, unless it must stay on TCP.
    pub fn options_to_move(&self, socket: BorrowedFd<'_>) -> Option<StoredOptions> {
        (!self.must_stay.load(Relaxed)).then(|| self.options.read_from(socket))
    }
}

impl Socket for Candidate {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn bind(&self, _: &[u8]) -> Result<()> {
        // The port may be that of a listener which was closed where the loader could not see.
        table::sweep();
        Err(NATIVE)
    }

    fn connect(&self, _: &[u8]) -> Result<()> {
        Err(NATIVE)
    }

    fn listen(&self, _: c_int) -> Result<()> {
        Err(NATIVE)
    }

    fn accept(&self, _: BorrowedFd<'_>) -> Result<Accepted> {
        Err(NATIVE)
    }

    fn shutdown(&self, _: BorrowedFd<'_>, _: c_int) -> Result<()> {
        Err(NATIVE)
    }

    fn local_address(&self) -> Result<SockAddr> {
        Err(NATIVE)
    }

    fn peer_address(&self) -> Result<SockAddr> {
        Err(NATIVE)
    }

    fn send(&self, _: &Outgoing<'_>) -> Result<usize> {
        Err(NATIVE)
    }

    fn receive(&self, _: &mut Incoming<'_, '_>) -> Result<usize> {
        Err(NATIVE)
    }

    fn set_option(&self, key: OptionKey, _: &[u8]) -> Result<()> {
        if is_movable(key) {
            self.options.put(key, Vec::new());
        } else {
            self.must_stay.store(true, Relaxed);
        }
        Err(NATIVE)
    }

    fn option(&self, _: OptionKey, _: &mut OptionOutput<'_>) -> Result<c_int> {
        Err(NATIVE)
    }

    unsafe fn ioctl(&self, _: c_ulong, _: *mut c_void) -> Result<c_int> {
        Err(NATIVE)
    }

    fn share(&self, _: BorrowedFd<'_>) {
        self.must_stay.store(true, Relaxed);
    }

    fn inherit(&self, _: BorrowedFd<'_>) -> Result<Arc<dyn Socket>> {
        Ok(Arc::new(Self { must_stay: true.into(), ..Self::new(self.identity) }))
    }
}
