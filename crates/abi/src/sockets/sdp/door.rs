//! A listening socket, which under `--sdp` takes TCP connections too.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use softverbs_sdp::{Listener, accept_shared};

use super::errno;
use super::socket::Sdp;
use super::tcp::{self, Kept};
use crate::export::{INVALID, Result};
use crate::sockets::{Accepted, Address, Identity, NATIVE, WOULD_BLOCK, checked, table};

/// The program's own TCP socket, and the epoll set of that and the queue, which replaces it.
struct Both {
    tcp: Kept,
    set: Kept,
}

pub(super) struct Door {
    pub address: SocketAddr,
    /// Only the process that began to listen has it.
    listener: ArcSwapOption<Listener>,
    /// The listener's descriptor.
    queue: ArcSwapOption<Kept>,
    both: Option<Both>,
    is_tcps_turn: AtomicBool,
}

fn change(set: &Kept, operation: c_int, member: &Kept) -> Result<()> {
    let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
    let [set, member] = [set, member].map(|it| it.as_fd().as_raw_fd());
    // SAFETY: the event is valid for the call.
    checked(unsafe { libc::syscall(libc::SYS_epoll_ctl, set, operation, member, &raw mut event) })
        .map(drop)
}

impl Door {
    pub fn new(listener: Listener) -> Result<Self> {
        Ok(Self {
            address: listener.local_address(),
            queue: ArcSwapOption::from_pointee(Kept::new(listener.descriptor()?)?),
            listener: ArcSwapOption::from_pointee(listener),
            both: None,
            is_tcps_turn: false.into(),
        })
    }

    /// Adds a TCP listener, and returns the descriptor that is readable when either is.
    pub fn join(&mut self, tcp: OwnedFd) -> Result<OwnedFd> {
        // SAFETY: the descriptor is new.
        let set = Kept::new(unsafe { tcp::owned(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?)?;
        let (tcp, queue) = (Kept::new(tcp)?, self.queue.load_full().ok_or(INVALID)?);
        [&tcp, &*queue].into_iter().try_for_each(|it| change(&set, libc::EPOLL_CTL_ADD, it))?;
        let descriptor = set.as_fd().try_clone_to_owned()?;
        self.both = Some(Both { tcp, set });
        Ok(descriptor)
    }

    pub fn tcp(&self) -> Option<BorrowedFd<'_>> {
        self.both.as_ref().map(|both| both.tcp.as_fd())
    }

    pub fn accept(&self, identity: Identity) -> Result<Accepted> {
        let Some(Both { tcp, set }) = &self.both else { return self.accept_sdp(identity) };
        let by_sdp = || match self.accept_sdp(identity) {
            // The process that listened for SDP has gone, and TCP is all that is left.
            Err(INVALID) => {
                self.queue.swap(None).map(|queue| change(set, libc::EPOLL_CTL_DEL, &queue));
                Err(WOULD_BLOCK)
            }
            outcome => outcome,
        };
        let by_tcp = || accept_tcp(tcp);
        let mut ways: [&dyn Fn() -> Result<Accepted>; 2] = [&by_sdp, &by_tcp];
        ways.rotate_left(self.is_tcps_turn.fetch_not(Relaxed).into());
        ways[0]().or_else(|errno| if errno == WOULD_BLOCK { ways[1]() } else { Err(errno) })
    }

    fn accept_sdp(&self, identity: Identity) -> Result<Accepted> {
        let own =
            self.listener.load().as_ref().map(|listener| listener.try_accept().map_err(errno));
        let (descriptor, socket) = match own.unwrap_or(Err(NATIVE)) {
            Ok(stream) => (stream.descriptor()?, Sdp::connected(identity, stream)),
            Err(NATIVE) => {
                let shared = accept_shared(self.queue.load_full().ok_or(INVALID)?.as_fd())?;
                (shared.descriptor, Sdp::relayed(identity, shared.addresses))
            }
            Err(errno) => return Err(errno),
        };
        Ok(Accepted::Ours((descriptor, Arc::new(socket))))
    }

    pub fn share(&self) {
        self.listener.load().iter().for_each(|listener| listener.share());
    }

    /// Wakes those who wait, as `shutdown` does.
    pub fn shut(&self) {
        self.listener.load().iter().for_each(|listener| listener.close());
        // SAFETY: the call has no precondition.
        self.tcp().map(|tcp| unsafe { libc::shutdown(tcp.as_raw_fd(), libc::SHUT_RDWR) });
    }

    /// A shared listener looks, when it is dropped, whether any descriptor is left.
    pub fn close(&self) {
        self.queue.store(None);
        self.listener.store(None);
    }

    pub fn inherit(&self) -> Result<Self> {
        let both = |Both { tcp, set }: &Both| -> Result<_> {
            Ok(Both { tcp: tcp.duplicate()?, set: set.duplicate()? })
        };
        Ok(Self {
            address: self.address,
            listener: None.into(),
            queue: self
                .queue
                .load()
                .as_ref()
                .map(|it| it.duplicate().map(Arc::new))
                .transpose()?
                .into(),
            both: self.both.as_ref().map(both).transpose()?,
            is_tcps_turn: false.into(),
        })
    }

    /// # Safety
    ///
    /// It must not be used or dropped afterwards.
    pub unsafe fn disown(&self) {
        let (queue, both) = (self.queue.load(), self.both.iter().flat_map(|it| [&it.tcp, &it.set]));
        // SAFETY: the caller's promise.
        both.chain(queue.as_deref()).for_each(|kept| unsafe { kept.close() });
    }
}

fn accept_tcp(listener: &Kept) -> Result<Accepted> {
    let (fd, mut bytes) = (listener.as_fd().as_raw_fd(), [0_u8; size_of::<libc::sockaddr_in6>()]);
    let mut len = bytes.len() as libc::socklen_t;
    // Another descriptor for the socket, from before it listened, may have changed this.
    table::control(fd, libc::F_SETFL, libc::O_NONBLOCK)?;
    // SAFETY: `bytes` has that length, and the descriptor is new.
    let descriptor = unsafe {
        tcp::owned(libc::accept4(fd, bytes.as_mut_ptr().cast(), &mut len, libc::SOCK_CLOEXEC))
    }?;
    Ok(Accepted::Ordinary(descriptor, Address::from_bytes(&bytes[..len as usize])))
}
