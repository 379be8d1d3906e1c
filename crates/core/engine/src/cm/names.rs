//! The abstract Unix sockets that stand for ports. Whoever connects to one gets one byte: the
//! owner's slot if it listens there, and otherwise 0.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use softverbs_proto::cm::Slot;
use softverbs_wire::Gid;
use softverbs_wire::cm::PortSpace;

use super::Result;
use super::host::{Host, Watched};
use crate::os::fork::Fd;
use crate::os::unix;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Port(PortSpace, SocketAddr),
    /// The ephemeral ports from this one on.
    Block(PortSpace, u16),
}

impl fmt::Display for Name {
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

pub(super) fn wildcard_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn in_full(host: &Host, name: Name) -> Result<String> {
    Ok(format!("{}/cm/{name}", host.fabric()?.prefix()))
}

/// `None` if somebody has the name.
pub(super) fn claim(host: &Host, name: Name) -> Result<Option<Watched>> {
    let socket = match unix::listen(&in_full(host, name)?) {
        Err(Errno::ADDRINUSE) => return Ok(None),
        other => other?,
    };
    let slot = host.slot()?;
    host.watch(socket, move |state, socket| {
        let listening =
            matches!(name, Name::Port(space, address) if state.listener(space, address).is_some());
        answer(socket, listening.then_some(slot))
    })
    .map(Some)
}

/// Answers one asker, so that a stream of them cannot hold the lock. Returns false if it cannot.
fn answer(socket: BorrowedFd, slot: Option<Slot>) -> bool {
    // One who only wanted to know whether the name is taken has hung up already.
    let asker = unix::accept(socket)
        .inspect(|asker| _ = unix::send(asker, &[slot.map_or(0, Slot::get)], &[]));
    matches!(asker, Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED))
}

pub(super) enum Asked {
    Nobody,
    /// The owner has more askers waiting than its socket holds.
    Busy,
    /// The answer will come on this socket.
    Waiting(Fd),
}

pub(super) fn ask(host: &Host, name: Name) -> Result<Asked> {
    match unix::connect(&in_full(host, name)?) {
        Ok(socket) => Ok(Asked::Waiting(socket)),
        Err(Errno::CONNREFUSED) => Ok(Asked::Nobody),
        Err(Errno::AGAIN) => Ok(Asked::Busy),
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

pub(super) fn is_claimed(host: &Host, name: Name) -> Result<bool> {
    Ok(!matches!(ask(host, name)?, Asked::Nobody))
}
