//! A listening socket, which under `--sdp` takes TCP connections too.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use softverbs_sdp::{self as sdp, SharedConnection, Stream, accept_shared};

use super::{errno, leaving, tcp};
use crate::address::SockAddr;
use crate::errno::{INVALID, Result, WOULD_BLOCK, checked};
use crate::rsocket::sleep::poll_ordinary;
use crate::sockets::kept::Kept;
use crate::sockets::{NATIVE, table};

/// How long the connections that are being made are waited for when a listener returns to TCP.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The program's own TCP socket, and SDP's queue. The program's descriptor is an epoll set of both.
struct Both {
    tcp: Kept,
    queue: Kept,
}

pub(super) struct Listener {
    pub address: SocketAddr,
    /// Only the process that began to listen has it.
    own: ArcSwapOption<sdp::Listener>,
    both: Option<Both>,
    is_tcps_turn: AtomicBool,
}

pub(super) enum Connection {
    Own(Stream),
    Shared(SharedConnection),
    Tcp(OwnedFd, SockAddr),
}

fn shows(descriptor: BorrowedFd<'_>, events: i16, limit: Duration) -> bool {
    let mut watched = [libc::pollfd { fd: descriptor.as_raw_fd(), events, revents: 0 }];
    poll_ordinary(&mut watched, Some(limit)) && watched[0].revents != 0
}

impl Listener {
    pub fn new(address: SocketAddr, own: Option<sdp::Listener>) -> Self {
        Self {
            address,
            own: ArcSwapOption::from_pointee(own),
            both: None,
            is_tcps_turn: false.into(),
        }
    }

    /// Adds a TCP listener, and returns the descriptor that is readable when either is.
    pub fn join(&mut self, queue: BorrowedFd<'_>, tcp: BorrowedFd<'_>) -> Result<OwnedFd> {
        self.refresh(queue);
        // SAFETY: the descriptor is new.
        let set = unsafe { tcp::owned(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?;
        table::tag(set.as_raw_fd())?;
        let both = Both { tcp: Kept::new(tcp)?, queue: Kept::new(queue)? };
        for member in [both.tcp.get()?, both.queue.get()?] {
            let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
            let (set, add, member) = (set.as_raw_fd(), libc::EPOLL_CTL_ADD, member.as_raw_fd());
            // SAFETY: the event is valid for the call.
            checked(unsafe {
                libc::syscall(libc::SYS_epoll_ctl, set, add, member, &raw mut event)
            })?;
        }
        self.both = Some(both);
        Ok(set)
    }

    /// Follows the set's taking the place of the TCP socket, whose flags it has been given.
    pub fn stop_blocking(&self) {
        self.tcp().map(|tcp| table::control(tcp.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK));
    }

    pub fn tcp(&self) -> Option<BorrowedFd<'_>> {
        self.both.as_ref()?.tcp.get().ok()
    }

    fn queue<'a>(&'a self, descriptor: BorrowedFd<'a>) -> Result<BorrowedFd<'a>> {
        self.both.as_ref().map_or(Ok(descriptor), |both| both.queue.get())
    }

    pub fn set_backlog(&self, asked: c_int) -> Result<()> {
        self.own.load().iter().for_each(|own| own.set_backlog(super::backlog(asked)));
        // SAFETY: the call has no precondition.
        let listen = |tcp: BorrowedFd<'_>| unsafe {
            libc::syscall(libc::SYS_listen, tcp.as_raw_fd(), asked)
        };
        self.tcp().map_or(Ok(()), |tcp| checked(listen(tcp)).map(drop))
    }

    pub fn refresh(&self, descriptor: BorrowedFd<'_>) {
        if let (Some(own), Ok(queue)) = (&*self.own.load(), self.queue(descriptor)) {
            own.refresh(queue);
        }
    }

    pub fn accept(&self, descriptor: BorrowedFd<'_>) -> Result<Connection> {
        let Some(Both { tcp, queue }) = &self.both else { return self.accept_sdp(descriptor) };
        let (tcp, queue) = (tcp.get()?, queue.get()?);
        // SDP has ended, here or in another process, and TCP is all that is left.
        if shows(queue, libc::POLLRDHUP, Duration::ZERO) {
            return table::restore(descriptor.as_raw_fd(), tcp).and(Err(NATIVE));
        }
        let by_sdp =
            || self.accept_sdp(queue).map_err(|it| if it == INVALID { WOULD_BLOCK } else { it });
        let by_tcp = || accept_tcp(tcp);
        let mut ways: [&dyn Fn() -> Result<Connection>; 2] = [&by_sdp, &by_tcp];
        ways.rotate_left(self.is_tcps_turn.fetch_not(Relaxed).into());
        ways[0]().or_else(|errno| if errno == WOULD_BLOCK { ways[1]() } else { Err(errno) })
    }

    fn accept_sdp(&self, queue: BorrowedFd<'_>) -> Result<Connection> {
        let own = self.own.load_full().map(|own| own.try_accept().map_err(errno));
        match own.unwrap_or(Err(NATIVE)) {
            Err(NATIVE) => {
                // Another thread may be sharing it just now.
                self.share(queue);
                Ok(Connection::Shared(accept_shared(queue)?))
            }
            stream => stream.map(Connection::Own),
        }
    }

    pub fn share(&self, descriptor: BorrowedFd<'_>) {
        self.own.load_full().inspect(|own| own.share());
        self.refresh(descriptor);
    }

    /// Another program could do nothing with the epoll set, so it gets the TCP socket, and the
    /// listener leaves SDP in every process.
    pub fn pass(&self, descriptor: BorrowedFd<'_>) {
        self.share(descriptor);
        let (Some(tcp), Ok(queue)) = (self.tcp(), self.queue(descriptor)) else { return };
        tcp::shut(queue, libc::SHUT_WR);
        let (deadline, mut successor) = (Instant::now() + DRAIN_TIMEOUT, None);
        loop {
            match accept_shared(queue).map_err(errno) {
                Ok(connection) => requeue(&connection, &mut successor),
                Err(WOULD_BLOCK) if Instant::now() < deadline => {
                    shows(queue, libc::POLLIN, DRAIN_TIMEOUT);
                }
                Err(_) => break,
            }
        }
        tcp::shut(queue, libc::SHUT_RDWR);
        let _ = table::restore(descriptor.as_raw_fd(), tcp);
    }

    /// Wakes those who wait, as `shutdown` does.
    pub fn shut(&self, descriptor: BorrowedFd<'_>) {
        self.own.load().iter().for_each(|own| own.close());
        let sockets = self.queue(descriptor).into_iter().chain(self.tcp());
        sockets.for_each(|socket| tcp::shut(socket, libc::SHUT_RDWR));
    }

    /// A shared listener looks, when it is dropped, whether any descriptor is left.
    pub fn close(&self) {
        self.disown();
        self.own.store(None);
    }

    pub fn inherit(&self) -> Result<Self> {
        let duplicate = |Both { tcp, queue }: &Both| -> Result<_> {
            Ok(Both { tcp: tcp.duplicate()?, queue: queue.duplicate()? })
        };
        let both = self.both.as_ref().map(duplicate).transpose()?;
        Ok(Self { both, ..Self::new(self.address, None) })
    }

    pub fn disown(&self) {
        self.both.iter().flat_map(|it| [&it.tcp, &it.queue]).for_each(Kept::close);
    }
}

/// Puts a connection that has come by SDP in the queue of the TCP port. A successor copies between
/// the two. That needs the client's address to connect from, so a client on another host is reset.
fn requeue(connection: &SharedConnection, successor: &mut Option<sdp::Successor>) {
    let (shared, (local, peer)) = (connection.descriptor.as_fd(), connection.addresses);
    let bridged = tcp::connect_from(peer, local).and_then(|tcp| {
        let successor = match successor {
            Some(running) => running,
            None => successor.insert(leaving::start_successor()?),
        };
        Ok(successor.bridge(shared, tcp.as_fd())?)
    });
    if bridged.is_err() {
        let _ = sdp::reset_on_close(shared);
    }
}

fn accept_tcp(listener: BorrowedFd<'_>) -> Result<Connection> {
    let (fd, mut bytes) = (listener.as_raw_fd(), [0_u8; size_of::<libc::sockaddr_in6>()]);
    let mut len = bytes.len() as libc::socklen_t;
    // SAFETY: `bytes` has that length, and the descriptor is new.
    let descriptor = unsafe {
        let (from, flags) = (bytes.as_mut_ptr(), libc::SOCK_CLOEXEC);
        tcp::owned(libc::syscall(libc::SYS_accept4, fd, from, &raw mut len, flags) as c_int)
    }?;
    Ok(Connection::Tcp(descriptor, SockAddr::from_bytes(&bytes[..len as usize])))
}
