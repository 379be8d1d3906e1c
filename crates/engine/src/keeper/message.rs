//! What the keeper and its clients say to each other.

use softverbs_wire::Gid;
use softverbs_wire::cm::{CommId, ServiceId};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::mad::MAD_LEN;
use crate::udp::Binding;

/// A CM message and the way that it came or is to go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Letter {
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    // From a client.
    /// The file of the client's pending responses comes with this.
    Hello {
        slot: u8,
    },
    /// Asks for the client's socket on this port.
    Open(Binding),
    /// The client has its socket from an earlier keeper. The group's anchor comes with this.
    Adopt(Binding),
    Listen(Listener),
    Unlisten(Listener),
    /// What to send for a connection if the client dies. The letter in place 0 replaces all earlier
    /// ones, and the others, for other paths, join it.
    Farewell(CommId, u8, Letter),
    NoFarewell(CommId),

    // From the keeper.
    /// The client's socket and the group's anchor come with this.
    Opened(Binding),
    Refused(Binding, i32),
    Mad(Letter),
    /// So many packets that were for no process were dropped, for the reason with this index.
    Dropped {
        reason: u8,
        count: u32,
    },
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
    fn new(kind: u8, number: u64, binding: &Binding) -> Self {
        Self {
            kind,
            number,
            port: binding.port,
            scope: binding.scope,
            local: binding.gid.0,
            ..Self::new_zeroed()
        }
    }

    fn letter(kind: u8, number: u64, letter: &Letter) -> Self {
        Self { remote: letter.remote.0, mad: letter.mad, ..Self::new(kind, number, &letter.local) }
    }

    fn listener(kind: u8, listener: &Listener) -> Self {
        Self { kind, number: listener.service.0, local: listener.address.0, ..Self::new_zeroed() }
    }
}

impl Message {
    /// One more than the longest, so that a longer one shows.
    pub const BUFFER_LEN: usize = size_of::<Raw>() + 1;

    pub fn encode(&self) -> Raw {
        let nowhere = &Binding::default();
        match self {
            &Self::Hello { slot } => Raw { small: slot, ..Raw::new(0, 0, nowhere) },
            Self::Open(binding) => Raw::new(1, 0, binding),
            Self::Adopt(binding) => Raw::new(2, 0, binding),
            Self::Listen(listener) => Raw::listener(3, listener),
            Self::Unlisten(listener) => Raw::listener(4, listener),
            Self::Farewell(id, place, letter) => {
                Raw { small: *place, ..Raw::letter(5, id.0.into(), letter) }
            }
            Self::NoFarewell(id) => Raw::new(6, id.0.into(), nowhere),
            Self::Opened(binding) => Raw::new(7, 0, binding),
            Self::Refused(binding, errno) => Raw::new(8, errno.cast_unsigned().into(), binding),
            Self::Mad(letter) => Raw::letter(9, 0, letter),
            &Self::Dropped { reason, count } => {
                Raw { small: reason, ..Raw::new(10, count.into(), nowhere) }
            }
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let raw = Raw::read_from_bytes(bytes).ok()?;
        let binding = Binding { gid: Gid(raw.local), scope: raw.scope, port: raw.port };
        let letter = || Letter { local: binding, remote: Gid(raw.remote), mad: raw.mad };
        let listener = Listener { service: ServiceId(raw.number), address: binding.gid };
        let word = raw.number as u32;
        Some(match raw.kind {
            0 => Self::Hello { slot: raw.small },
            1 => Self::Open(binding),
            2 => Self::Adopt(binding),
            3 => Self::Listen(listener),
            4 => Self::Unlisten(listener),
            5 => Self::Farewell(CommId(word), raw.small, letter()),
            6 => Self::NoFarewell(CommId(word)),
            7 => Self::Opened(binding),
            8 => Self::Refused(binding, word.cast_signed()),
            9 => Self::Mad(letter()),
            10 => Self::Dropped { reason: raw.small, count: word },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_survives_the_trip() {
        let binding = Binding { gid: Gid([1; 16]), scope: 2, port: 3 };
        let letter = Letter { local: binding, remote: Gid([4; 16]), mad: [5; MAD_LEN] };
        let listener = Listener { service: ServiceId(6 << 40), address: Gid([7; 16]) };
        for message in [
            Message::Hello { slot: 8 },
            Message::Open(binding),
            Message::Adopt(binding),
            Message::Listen(listener),
            Message::Unlisten(listener),
            Message::Farewell(CommId(9), 1, letter.clone()),
            Message::NoFarewell(CommId(10)),
            Message::Opened(binding),
            Message::Refused(binding, 11),
            Message::Mad(letter),
            Message::Dropped { reason: 12, count: 13 },
        ] {
            assert_eq!(Message::parse(message.encode().as_bytes()), Some(message));
        }
    }
}
