//! A listening socket, which under `--sdp` takes TCP connections too.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use rustix::event::{PollFlags, epoll};
use rustix::net::{self, SocketFlags};
use softverbs_os::wait::{poll_one, ready_now};
use softverbs_sdp::{self as sdp, SharedConnection, Stream, accept_shared};

use super::options::backlog;
use super::stacks::sdp_errno;
use super::successor::start_successor;
use super::tcp;
use crate::address::SockAddr;
use crate::errno::{INVALID, Result, WOULD_BLOCK};
use crate::sockets::common::NATIVE;
use crate::sockets::family::hidden::HiddenFd;
use crate::sockets::family::table;

/// How long the connections that are being made are waited for when a listener returns to TCP.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The program's own TCP socket, and SDP's queue. The program's descriptor is an epoll set of both.
struct DualQueues {
    tcp: HiddenFd,
    queue: HiddenFd,
}

pub(super) struct Listener {
    pub address: SocketAddr,
    /// This is empty except in the process that called `listen`.
    own: ArcSwapOption<sdp::Listener>,
    dual: Option<DualQueues>,
    is_tcps_turn: AtomicBool,
}

pub(super) enum Connection {
    Own(Stream),
    Shared(SharedConnection),
    Tcp(OwnedFd, SockAddr),
}

impl Listener {
    pub fn new(address: SocketAddr, own: Option<sdp::Listener>) -> Self {
        let own = ArcSwapOption::from_pointee(own);
        Self { address, own, dual: None, is_tcps_turn: false.into() }
    }

    /// Adds a TCP listener, and returns the descriptor that is readable when either is.
    pub fn join(&mut self, queue: BorrowedFd<'_>, tcp: BorrowedFd<'_>) -> Result<OwnedFd> {
        self.refresh(queue);
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        table::tag(set.as_raw_fd())?;
        let dual = DualQueues { tcp: HiddenFd::new(tcp)?, queue: HiddenFd::new(queue)? };
        for member in [dual.tcp.get()?, dual.queue.get()?] {
            epoll::add(&set, member, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        self.dual = Some(dual);
        Ok(set)
    }

    /// Makes the TCP socket non-blocking, once the epoll set has replaced it and copied its flags.
    pub fn stop_blocking(&self) {
        self.tcp().map(|tcp| table::fcntl(tcp.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK));
    }

    pub fn tcp(&self) -> Option<BorrowedFd<'_>> {
        self.dual.as_ref()?.tcp.get().ok()
    }

    fn queue<'a>(&'a self, descriptor: BorrowedFd<'a>) -> Result<BorrowedFd<'a>> {
        self.dual.as_ref().map_or(Ok(descriptor), |dual| dual.queue.get())
    }

    pub fn set_backlog(&self, asked: c_int) -> Result<()> {
        self.own.load().iter().for_each(|own| own.set_backlog(backlog(asked)));
        Ok(self.tcp().map_or(Ok(()), |tcp| net::listen(tcp, asked))?)
    }

    pub fn refresh(&self, descriptor: BorrowedFd<'_>) {
        if let (Some(own), Ok(queue)) = (&*self.own.load(), self.queue(descriptor)) {
            own.refresh(queue);
        }
    }

    pub fn accept(&self, descriptor: BorrowedFd<'_>) -> Result<Connection> {
        let Some(DualQueues { tcp, queue }) = &self.dual else {
            return self.accept_sdp(descriptor);
        };
        let (tcp, queue) = (tcp.get()?, queue.get()?);
        // SDP has ended, here or in another process, and TCP is all that is left.
        if !ready_now(queue, PollFlags::RDHUP).is_empty() {
            return table::restore(descriptor.as_raw_fd(), tcp).and(Err(NATIVE));
        }
        let by_sdp =
            || self.accept_sdp(queue).map_err(|it| if it == INVALID { WOULD_BLOCK } else { it });
        let by_tcp = || accept_tcp(tcp);
        let mut acceptors: [&dyn Fn() -> Result<Connection>; 2] = [&by_sdp, &by_tcp];
        acceptors.rotate_left(self.is_tcps_turn.fetch_not(Relaxed).into());
        acceptors[0]()
            .or_else(|errno| if errno == WOULD_BLOCK { acceptors[1]() } else { Err(errno) })
    }

    fn accept_sdp(&self, queue: BorrowedFd<'_>) -> Result<Connection> {
        let own = self.own.load_full().map(|own| own.try_accept().map_err(sdp_errno));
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
        let _ = net::shutdown(queue, net::Shutdown::Write);
        let (deadline, mut successor) = (Instant::now() + DRAIN_TIMEOUT, None);
        loop {
            match accept_shared(queue).map_err(sdp_errno) {
                Ok(connection) => requeue(&connection, &mut successor),
                Err(WOULD_BLOCK) if Instant::now() < deadline => {
                    let _ = poll_one(queue, PollFlags::IN, Some(DRAIN_TIMEOUT));
                }
                Err(_) => break,
            }
        }
        let _ = net::shutdown(queue, net::Shutdown::Both);
        let _ = table::restore(descriptor.as_raw_fd(), tcp);
    }

    /// Stops listening and wakes the threads in `accept`, as `shutdown` does.
    pub fn shut(&self, descriptor: BorrowedFd<'_>) {
        self.own.load().iter().for_each(|own| own.close());
        let sockets = self.queue(descriptor).into_iter().chain(self.tcp());
        sockets.for_each(|socket| _ = net::shutdown(socket, net::Shutdown::Both));
    }

    /// The descriptors are closed first, since dropping a shared listener checks whether any is
    /// left.
    pub fn close(&self) {
        self.disown();
        self.own.store(None);
    }

    pub fn inherit(&self) -> Result<Self> {
        let duplicate = |DualQueues { tcp, queue }: &DualQueues| -> Result<_> {
            Ok(DualQueues { tcp: HiddenFd::new(tcp.get()?)?, queue: HiddenFd::new(queue.get()?)? })
        };
        let dual = self.dual.as_ref().map(duplicate).transpose()?;
        Ok(Self { dual, ..Self::new(self.address, None) })
    }

    pub fn disown(&self) {
        self.dual.iter().flat_map(|it| [&it.tcp, &it.queue]).for_each(HiddenFd::close);
    }
}

/// Puts a connection that has come by SDP in the queue of the TCP port. A successor copies between
/// the two. That needs the client's address to connect from, so a client on another host is reset.
fn requeue(connection: &SharedConnection, successor: &mut Option<sdp::Successor>) {
    let (shared, (local, peer)) = (connection.descriptor.as_fd(), connection.addresses);
    let bridged = tcp::connect_from(peer, local).and_then(|tcp| {
        let successor = match successor {
            Some(running) => running,
            None => successor.insert(start_successor()?),
        };
        Ok(successor.bridge(shared, tcp.as_fd())?)
    });
    if bridged.is_err() {
        let _ = sdp::reset_on_close(shared);
    }
}

fn accept_tcp(listener: BorrowedFd<'_>) -> Result<Connection> {
    let (descriptor, peer) = net::acceptfrom_with(listener, SocketFlags::CLOEXEC)?;
    Ok(Connection::Tcp(descriptor, SocketAddr::try_from(peer.ok_or(INVALID)?)?.into()))
}
