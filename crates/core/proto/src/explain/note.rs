//! What a QP tells a trusted peer on its host, beside the packets.

use softverbs_wire::{Key, Mtu, Psn, Qpn};

use super::{Cause, KeyFault, KeyMisuse};
use crate::verbs::{Access, KeyError, QpState};

/// How a responder is set up, as far as its requester must match it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponderSetup {
    pub mtu: Mtu,
    pub first_psn: Psn,
    pub read_depth: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// Why a request was dropped.
    Dropped(Cause),
    /// Why a request gets the NAK that follows.
    Refused(Cause),
    /// Asks for [`Note::Setup`], which a QP gives once it is ready to receive from the asker.
    Ask,
    Setup(ResponderSetup),
}

type Words = [u64; 10];

const KEY_ERRORS: [KeyError; 8] = {
    use KeyError::*;
    [Unknown, Domain, Rights, Bounds, Misaligned, Unmapped, OtherQp, WindowState]
};

fn mtu(code: u64) -> Option<Mtu> {
    Mtu::from_code(code as u32)
}

impl Note {
    pub const LEN: usize = size_of::<Words>();

    /// `None` for a cause that no responder gives.
    pub fn encode(&self) -> Option<[u8; Self::LEN]> {
        let (kind, rest) = match *self {
            Self::Dropped(cause) => (0, encode(cause)?),
            Self::Refused(cause) => (1, encode(cause)?),
            Self::Ask => (2, Vec::new()),
            Self::Setup(ResponderSetup { mtu, first_psn, read_depth }) => {
                (3, vec![mtu.code().into(), first_psn.get().into(), read_depth.into()])
            }
        };
        let mut bytes = [0; Self::LEN];
        for (room, word) in bytes.as_chunks_mut().0.iter_mut().zip([kind].into_iter().chain(rest)) {
            *room = u64::to_ne_bytes(word);
        }
        Some(bytes)
    }

    pub fn parse(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let [kind, rest @ ..]: Words =
            std::array::from_fn(|i| u64::from_ne_bytes(bytes.as_chunks().0[i]));
        match (kind, rest) {
            (0, _) => parse(rest).map(Self::Dropped),
            (1, _) => parse(rest).map(Self::Refused),
            (2, _) => Some(Self::Ask),
            (3, [code, psn, depth, ..]) => {
                let (first_psn, read_depth) = (Psn::new(psn as u32), depth as u8);
                Some(Self::Setup(ResponderSetup { mtu: mtu(code)?, first_psn, read_depth }))
            }
            _ => None,
        }
    }
}

fn encode(cause: Cause) -> Option<Vec<u64>> {
    Some(match cause {
        Cause::Key { fault } => {
            let KeyFault { error, key, addr, len, needs, region, deregistered, misuse } = fault;
            let misuse = misuse.map_or(0, |it| it as u64 + 1);
            let error = KEY_ERRORS.iter().position(|&known| known == error)? as u64;
            let flags = u64::from(region.is_some()) | u64::from(deregistered) << 1 | misuse << 2;
            let (start, size) = region.unwrap_or_default();
            vec![0, error, key.0.into(), addr, len, needs.bits().into(), flags, start, size]
        }
        Cause::ReceiveTooShort { len, room } => vec![1, len, room],
        Cause::NotServed { needs } => vec![2, needs.bits().into()],
        Cause::TooManyReads { depth } => vec![3, depth.into()],
        Cause::PathMtu { receiver, sender } => {
            vec![4, receiver.code().into(), sender.code().into()]
        }
        Cause::NotReady { state } => vec![5, state as u64],
        Cause::OtherPeer { connected_to } => vec![6, connected_to.get().into()],
        Cause::NoSuchQp => vec![7],
        Cause::OtherPath => vec![8],
        Cause::OtherService => vec![9],
        Cause::NoSuchSrq => vec![10],
        Cause::InvalidRequest => vec![11],
        Cause::Psn { expected, sent } => vec![12, expected.get().into(), sent.get().into()],
        Cause::PathDown => vec![13],
        Cause::Pkey { own, sent } => vec![14, own.into(), sent.into()],
        _ => return None,
    })
}

fn parse([kind, a, b, addr, len, needs, flags, start, size]: [u64; 9]) -> Option<Cause> {
    Some(match kind {
        0 => Cause::Key {
            fault: KeyFault {
                error: *KEY_ERRORS.get(a as usize)?,
                key: Key(b as u32),
                addr,
                len,
                needs: Access::from_bits_truncate(needs as u32),
                region: (flags & 1 != 0).then_some((start, size)),
                deregistered: flags & 2 != 0,
                misuse: KeyMisuse::ALL.get(((flags >> 2 & 7) as usize).wrapping_sub(1)).copied(),
            },
        },
        1 => Cause::ReceiveTooShort { len: a, room: b },
        2 => Cause::NotServed { needs: Access::from_bits_truncate(a as u32) },
        3 => Cause::TooManyReads { depth: a as u8 },
        4 => Cause::PathMtu { receiver: mtu(a)?, sender: mtu(b)? },
        5 => Cause::NotReady { state: QpState::from_code(a as u32)? },
        6 => Cause::OtherPeer { connected_to: Qpn::new(a as u32) },
        7 => Cause::NoSuchQp,
        8 => Cause::OtherPath,
        9 => Cause::OtherService,
        10 => Cause::NoSuchSrq,
        11 => Cause::InvalidRequest,
        12 => Cause::Psn { expected: Psn::new(a as u32), sent: Psn::new(b as u32) },
        13 => Cause::PathDown,
        14 => Cause::Pkey { own: a as u16, sent: b as u16 },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn whatever_parses_can_be_shown_and_comes_back_the_same(
            small in [0..5_u64, 0..16, 0..9, 0..9],
            large: [u64; 6],
        ) {
            let bytes: Vec<_> = small.into_iter().chain(large).flat_map(u64::to_ne_bytes).collect();
            if let Some(note) = Note::parse(&bytes.try_into().unwrap()) {
                prop_assert_eq!(Note::parse(&note.encode().unwrap()), Some(note));
                if let Note::Dropped(cause) = note {
                    prop_assert!(!cause.to_string().is_empty());
                }
            }
        }
    }
}
