//! What the keeper and its clients say to each other.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use softverbs_os::{Fd, unix};
use softverbs_wire::Gid;
use softverbs_wire::cm::{CommId, ServiceId};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::mad::MAD_LEN;
use crate::udp::Binding;

/// A CM message and the way that it came or is to go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressedMad {
    pub local: Binding,
    pub remote: Gid,
    pub mad: [u8; MAD_LEN],
}

/// A service on an address. The unspecified address of a family stands for all of that family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener {
    pub service: ServiceId,
    pub address: Gid,
}

/// A keeper's secret, with which its clients and their forks get in after they have changed user.
/// All zeros is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub [u8; 16]);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    // From a client.
    /// Comes before the hello of a client that has changed user. Its control listener, which it made
    /// as the keeper's user, comes with this.
    Proof,
    /// The file of the client's pending responses comes with this.
    Hello {
        slot: u8,
        ticket: Ticket,
    },
    /// Asks for the client's socket on this port.
    Open(Binding),
    /// The same, for a port that the client had from an earlier keeper. It is never refused for
    /// being taken, since other members may have yet to close their sockets.
    Reopen(Binding),
    /// The client has its socket from an earlier keeper. The group's store comes with this.
    Adopt(Binding),
    Listen(Listener),
    Unlisten(Listener),
    /// What to send for a connection if the client dies. The MAD in place 0 replaces all earlier
    /// ones, and the others, for other paths, join it.
    ExitMad(CommId, u8, AddressedMad),
    NoExitMads(CommId),
    /// The client has become another user. A listener with the name of that user's keeper comes
    /// with this.
    Alias,
    /// The client has started this keeper, or its successor.
    Launched,
    /// The client runs under `--strict`, so no request is to wait for its listener.
    Strict,

    // From the keeper.
    Ticket(Ticket),
    /// The client's socket comes with this.
    Opened(Binding),
    /// The group's store comes with this.
    Stored(Binding),
    Refused(Binding, i32),
    Mad(AddressedMad),
    /// So many packets that were for no process were dropped, for the reason with this index.
    Dropped {
        reason: u8,
        count: u32,
    },
    /// Asks the client to start the keeper's successor.
    Succeed,
    /// A request for the client has had to wait for its listener.
    ListenedLate,

    // Between a keeper and its successor, which begins.
    TakeOver,
    /// The store of a group with so many stored sockets comes with this.
    Group(Binding, u32),
    /// The group's next socket, which is for this slot, comes with this.
    Member(Binding, u8),
    /// A client's connection comes with this. What the client has said follows.
    Client,
    Complete,
}

/// Every message has this one layout.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Raw {
    kind: u8,
    small: u8,
    port: u16,
    scope: u32,
    number: u64,
    local: [u8; 16],
    remote: [u8; 16],
    mad: [u8; MAD_LEN],
}

impl Raw {
    fn new(kind: u8, number: u64, &Binding { gid, scope, port }: &Binding) -> Self {
        Self { kind, number, port, scope, local: gid.0, ..Self::new_zeroed() }
    }

    fn addressed(kind: u8, number: u64, addressed: &AddressedMad) -> Self {
        let AddressedMad { local, remote, mad } = addressed;
        Self { remote: remote.0, mad: *mad, ..Self::new(kind, number, local) }
    }

    fn listener(kind: u8, listener: &Listener) -> Self {
        Self { kind, number: listener.service.0, local: listener.address.0, ..Self::new_zeroed() }
    }
}

impl Message {
    /// One more than the longest, so that a longer one shows.
    const BUFFER_LEN: usize = size_of::<Raw>() + 1;

    pub fn send(&self, socket: impl AsFd, fd: Option<&impl AsFd>) -> rustix::io::Result<()> {
        unix::send(socket, self.encode().as_bytes(), fd.map(AsFd::as_fd).as_slice())
    }

    /// Never blocks. A hang-up is `PIPE`, and something that is no message is `BADMSG`.
    pub fn receive(socket: impl AsFd) -> rustix::io::Result<(Self, Option<Fd>)> {
        let mut buffer = [0; Self::BUFFER_LEN];
        loop {
            return match unix::receive(&socket, &mut buffer, RecvFlags::empty()) {
                // A peer that dies with our messages unread resets first; its own follow.
                Err(Errno::CONNRESET | Errno::INTR) => continue,
                Err(error) => Err(error),
                Ok((0, _)) => Err(Errno::PIPE),
                Ok((len, mut fds)) => {
                    Ok((Self::parse(&buffer[..len]).ok_or(Errno::BADMSG)?, fds.pop()))
                }
            };
        }
    }

    pub fn encode(&self) -> Raw {
        let nowhere = &Binding::default();
        match self {
            &Self::Hello { slot, ticket } => {
                Raw { small: slot, remote: ticket.0, ..Raw::new(0, 0, nowhere) }
            }
            Self::Open(binding) => Raw::new(1, 0, binding),
            Self::Adopt(binding) => Raw::new(2, 0, binding),
            Self::Listen(listener) => Raw::listener(3, listener),
            Self::Unlisten(listener) => Raw::listener(4, listener),
            Self::ExitMad(id, place, addressed) => {
                Raw { small: *place, ..Raw::addressed(5, id.0.into(), addressed) }
            }
            Self::NoExitMads(id) => Raw::new(6, id.0.into(), nowhere),
            Self::Opened(binding) => Raw::new(7, 0, binding),
            Self::Refused(binding, errno) => Raw::new(8, errno.cast_unsigned().into(), binding),
            Self::Mad(addressed) => Raw::addressed(9, 0, addressed),
            &Self::Dropped { reason, count } => {
                Raw { small: reason, ..Raw::new(10, count.into(), nowhere) }
            }
            Self::Reopen(binding) => Raw::new(11, 0, binding),
            Self::Alias => Raw::new(12, 0, nowhere),
            Self::Launched => Raw::new(13, 0, nowhere),
            Self::Ticket(ticket) => Raw { remote: ticket.0, ..Raw::new(14, 0, nowhere) },
            Self::Stored(binding) => Raw::new(15, 0, binding),
            Self::Succeed => Raw::new(16, 0, nowhere),
            Self::TakeOver => Raw::new(17, 0, nowhere),
            Self::Group(binding, stored) => Raw::new(18, (*stored).into(), binding),
            Self::Member(binding, slot) => Raw { small: *slot, ..Raw::new(19, 0, binding) },
            Self::Client => Raw::new(20, 0, nowhere),
            Self::Complete => Raw::new(21, 0, nowhere),
            Self::Proof => Raw::new(22, 0, nowhere),
            Self::Strict => Raw::new(23, 0, nowhere),
            Self::ListenedLate => Raw::new(24, 0, nowhere),
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let raw = Raw::read_from_bytes(bytes).ok()?;
        let binding = Binding { gid: Gid(raw.local), scope: raw.scope, port: raw.port };
        let addressed = || AddressedMad { local: binding, remote: Gid(raw.remote), mad: raw.mad };
        let listener = Listener { service: ServiceId(raw.number), address: binding.gid };
        let word = raw.number as u32;
        Some(match raw.kind {
            0 => Self::Hello { slot: raw.small, ticket: Ticket(raw.remote) },
            1 => Self::Open(binding),
            2 => Self::Adopt(binding),
            3 => Self::Listen(listener),
            4 => Self::Unlisten(listener),
            5 => Self::ExitMad(CommId(word), raw.small, addressed()),
            6 => Self::NoExitMads(CommId(word)),
            7 => Self::Opened(binding),
            8 => Self::Refused(binding, word.cast_signed()),
            9 => Self::Mad(addressed()),
            10 => Self::Dropped { reason: raw.small, count: word },
            11 => Self::Reopen(binding),
            12 => Self::Alias,
            13 => Self::Launched,
            14 => Self::Ticket(Ticket(raw.remote)),
            15 => Self::Stored(binding),
            16 => Self::Succeed,
            17 => Self::TakeOver,
            18 => Self::Group(binding, word),
            19 => Self::Member(binding, raw.small),
            20 => Self::Client,
            21 => Self::Complete,
            22 => Self::Proof,
            23 => Self::Strict,
            24 => Self::ListenedLate,
            _ => return None,
        })
    }
}

/// The messages that give the keeper all that it is to send for `id` if the client dies.
pub fn exit_mad_messages(id: CommId, mads: &[AddressedMad]) -> impl Iterator<Item = Message> {
    (0..).zip(mads).map(move |(place, addressed)| Message::ExitMad(id, place, addressed.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_survives_the_trip() {
        let binding = Binding { gid: Gid([1; 16]), scope: 2, port: 3 };
        let addressed = AddressedMad { local: binding, remote: Gid([4; 16]), mad: [5; MAD_LEN] };
        let listener = Listener { service: ServiceId(6 << 40), address: Gid([7; 16]) };
        for message in [
            Message::Hello { slot: 8, ticket: Ticket([14; 16]) },
            Message::Open(binding),
            Message::Adopt(binding),
            Message::Listen(listener),
            Message::Unlisten(listener),
            Message::ExitMad(CommId(9), 1, addressed.clone()),
            Message::NoExitMads(CommId(10)),
            Message::Opened(binding),
            Message::Refused(binding, 11),
            Message::Mad(addressed),
            Message::Dropped { reason: 12, count: 13 },
            Message::Reopen(binding),
            Message::Alias,
            Message::Launched,
            Message::Ticket(Ticket([15; 16])),
            Message::Stored(binding),
            Message::Succeed,
            Message::TakeOver,
            Message::Group(binding, 16),
            Message::Member(binding, 17),
            Message::Client,
            Message::Complete,
            Message::Proof,
            Message::Strict,
            Message::ListenedLate,
        ] {
            assert_eq!(Message::parse(message.encode().as_bytes()), Some(message));
        }
    }
}
