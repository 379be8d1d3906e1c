//! What softverbs processes and their keepers tell each other, in management datagrams of a vendor's
//! class. Other stacks ignore those.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Anybody may use the class, so each message begins with our name and its own.
const PREFIX: [u8; 10] = *b"softverbs ";

/// Each end is named by its slot: the top byte of its QP numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VendorMessage {
    pub sender: u8,
    pub addressee: u8,
    pub content: VendorContent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VendorContent {
    /// From a keeper: the sender has ended.
    Exit,
    /// To a keeper: is the addressee there?
    Query,
    /// A keeper's answer, if it is.
    Presence(Presence),
    Probe(Probe),
    Grant(Grant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Presence {
    /// Packets wait in the process's socket.
    pub has_unread: bool,
    /// See [`Grant::standing`].
    pub standing: u32,
}

/// Follows a sender's packets into the receiver's socket, so whoever reads it has read them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The cost of all that the sender has sent, in bytes of a socket's buffer.
    pub mark: u64,
    /// It wants a share of the receiver's buffer. Otherwise it gives up the one that it has.
    pub is_busy: bool,
}

/// The answer to a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub probe: Probe,
    /// How far the sender may go beyond the probe's mark.
    pub window: u32,
    /// The window of a sender that has no share.
    pub standing: u32,
    /// The senders take turns, so the answer to the next probe may be some milliseconds away.
    pub is_turn: bool,
}

/// Every message has this one layout.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Raw {
    prefix: [u8; PREFIX.len()],
    name: [u8; 4],
    sender: u8,
    addressee: u8,
    mark: U64,
    window: U32,
    standing: U32,
    flag: u8,
    is_turn: u8,
}

impl Raw {
    fn named(name: &[u8; 4]) -> Self {
        Self { prefix: PREFIX, name: *name, ..Self::new_zeroed() }
    }

    fn with_probe(self, probe: Probe) -> Self {
        Self { mark: probe.mark.into(), flag: probe.is_busy.into(), ..self }
    }
}

impl VendorMessage {
    /// Writes it at the start of a datagram's data.
    pub(super) fn write(&self, data: &mut [u8]) {
        let raw = match self.content {
            VendorContent::Exit => Raw::named(b"exit"),
            VendorContent::Query => Raw::named(b"ask "),
            VendorContent::Presence(Presence { has_unread, standing }) => {
                Raw { flag: has_unread.into(), standing: standing.into(), ..Raw::named(b"here") }
            }
            VendorContent::Probe(probe) => Raw::named(b"sent").with_probe(probe),
            VendorContent::Grant(Grant { probe, window, standing, is_turn }) => Raw {
                is_turn: is_turn.into(),
                window: window.into(),
                standing: standing.into(),
                ..Raw::named(b"read").with_probe(probe)
            },
        };
        let raw = Raw { sender: self.sender, addressee: self.addressee, ..raw };
        data[..size_of::<Raw>()].copy_from_slice(raw.as_bytes());
    }

    pub(super) fn read(data: &[u8]) -> Option<Self> {
        let (raw, _) = Raw::read_from_prefix(data).ok().filter(|(raw, _)| raw.prefix == PREFIX)?;
        let (flag, standing) = (raw.flag != 0, raw.standing.get());
        let probe = Probe { mark: raw.mark.get(), is_busy: flag };
        let content = match &raw.name {
            b"exit" => VendorContent::Exit,
            b"ask " => VendorContent::Query,
            b"here" => VendorContent::Presence(Presence { has_unread: flag, standing }),
            b"sent" => VendorContent::Probe(probe),
            b"read" => VendorContent::Grant(Grant {
                probe,
                window: raw.window.get(),
                standing,
                is_turn: raw.is_turn != 0,
            }),
            _ => return None,
        };
        Some(Self { sender: raw.sender, addressee: raw.addressee, content })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cm::Mad;

    #[test]
    fn every_message_survives_the_trip_and_is_no_cm_message() {
        let probe = Probe { mark: 1 << 40, is_busy: true };
        for content in [
            VendorContent::Exit,
            VendorContent::Query,
            VendorContent::Presence(Presence { has_unread: true, standing: 3 }),
            VendorContent::Probe(probe),
            VendorContent::Grant(Grant { probe, window: 4, standing: 5, is_turn: true }),
        ] {
            let message = VendorMessage { sender: 1, addressee: 2, content };
            let mad = Mad::of_vendor(7, &message);
            assert_eq!(mad.vendor_message(), Some(message));
            assert!(mad.message().is_err());
        }
    }
}
