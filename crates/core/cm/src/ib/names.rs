//! The abstract Unix sockets that stand for ports. Whoever connects to one gets one byte: the
//! owner's slot if it listens there, and otherwise 0.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Weak;

use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown, shutdown};
use softverbs_os::{Epoch, Fd, unix};
use softverbs_proto::cm::Slot;
use softverbs_wire::Gid;
use softverbs_wire::cm::PortSpace;

use crate::common::{Locked, Transport, WatchedFd, watch};
use crate::error::Result;
use crate::host::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum PortName {
    Port(PortSpace, SocketAddr),
    /// The ephemeral ports from this one on.
    Block(PortSpace, u16),
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            // In hexadecimal, because a socket's name has little room.
            Self::Port(space, address) => {
                let ip = u128::from_be_bytes(Gid::from(address.ip()).0);
                write!(f, "{:x}/{ip:x}:{}", space.code(), address.port())
            }
            Self::Block(space, first) => write!(f, "{:x}/{first}+", space.code()),
        }
    }
}

/// A name that this process has.
pub(super) struct HeldName {
    socket: WatchedFd,
    epoch: Epoch,
}

/// A child that is just starting may keep the name a little longer. Refusing callers shows that it has no owner.
impl Drop for HeldName {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            let _ = shutdown(&self.socket, Shutdown::Read);
        }
    }
}

/// Returns `None` if somebody has the name. `listens` says whether an id listens on a port.
pub(super) fn claim<T: Transport>(
    host: &Host,
    cm: &Weak<Locked<T>>,
    name: PortName,
    listens: fn(&T, PortSpace, SocketAddr) -> bool,
) -> Result<Option<HeldName>> {
    let text = host.socket_name(name)?;
    let listen = || match unix::listen(&text) {
        Err(Errno::ADDRINUSE) if unix::connect(&text).err() != Some(Errno::CONNREFUSED) => Ok(None),
        other => other.map(Some),
    };
    let Some(socket) = unix::when_free(listen)? else { return Ok(None) };
    let slot = host.join()?;
    let on_query = move |cm: &mut T, socket: BorrowedFd| {
        let listening =
            matches!(name, PortName::Port(space, address) if listens(cm, space, address));
        answer(socket, listening.then_some(slot))
    };
    Ok(Some(HeldName { socket: watch(host, cm, socket, on_query)?, epoch: Epoch::current() }))
}

/// Answers one query, so that a stream of them cannot hold the lock. Returns false if it cannot.
fn answer(socket: BorrowedFd, slot: Option<Slot>) -> bool {
    // A client that only tested whether the name is taken has hung up already.
    let client = unix::accept(socket)
        .inspect(|client| _ = unix::send(client, &[slot.map_or(0, Slot::get)], &[]));
    matches!(client, Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED))
}

pub(super) enum Query {
    Unclaimed,
    /// The owner's backlog is full.
    Busy,
    /// The answer will come on this socket.
    Waiting(Fd),
}

pub(super) fn query(host: &Host, name: PortName) -> Result<Query> {
    match unix::connect(&host.socket_name(name)?) {
        Ok(socket) => Ok(Query::Waiting(socket)),
        Err(Errno::CONNREFUSED) => Ok(Query::Unclaimed),
        Err(Errno::AGAIN) => Ok(Query::Busy),
        Err(other) => Err(other.into()),
    }
}

/// `None` until there is an answer, which is no slot unless the owner listens.
pub(super) fn read_answer(socket: BorrowedFd) -> Option<Option<Slot>> {
    let mut slot = [0];
    match unix::receive(socket, &mut slot, RecvFlags::empty()) {
        Err(Errno::AGAIN | Errno::INTR) => None,
        _ => Some(Slot::new(slot[0])),
    }
}
