//! Work requests.

use std::ops::Range;

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::{AtomicOp, Feth};
use softverbs_wire::{Key, Qpn};

use super::{Access, Address, KeyChange, KeyError, Memory, Opcode, PdId, Place, QpType};

/// The longest message.
pub const MAX_MESSAGE: u32 = 1 << 31;

/// A scatter/gather entry, laid out as in libibverbs. It may lie at any address, since programs
/// keep their lists in packed structures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, packed)]
pub struct Sge {
    pub addr: u64,
    pub len: u32,
    pub lkey: Key,
}

/// An address in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub addr: u64,
    pub rkey: Key,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub address: Address,
    pub qpn: Qpn,
    pub qkey: u32,
}

/// Immediate data is the number whose big-endian bytes go on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send {
        immediate: Option<u32>,
    },
    /// A Send that also ends the life of one of the peer's keys.
    SendInvalidate {
        rkey: Key,
    },
    Write {
        to: Remote,
        immediate: Option<u32>,
    },
    Read {
        from: Remote,
    },
    Atomic {
        at: Remote,
        op: AtomicOp,
    },
    Datagram {
        to: Destination,
        immediate: Option<u32>,
    },
    /// Stores one aligned word, whole and after all earlier requests.
    AtomicWrite {
        to: Remote,
        word: [u8; 8],
    },
    /// Completes once earlier writes to a range have been placed as `feth` asks.
    Flush {
        at: Remote,
        len: u32,
        feth: Feth,
    },
    Local(KeyChange),
}

impl Operation {
    /// Whether an ACK cannot answer it, so that it counts against the read depths.
    #[inline(always)]
    pub const fn fetches(&self) -> bool {
        matches!(
            self,
            Self::Read { .. } | Self::Atomic { .. } | Self::AtomicWrite { .. } | Self::Flush { .. }
        )
    }

    #[inline(always)]
    pub(super) fn suits(&self, kind: QpType) -> bool {
        match self {
            Self::Send { .. } | Self::Write { .. } | Self::Local(_) => {
                kind.requests_reliably() || kind == QpType::Uc
            }
            Self::Datagram { .. } => kind == QpType::Ud,
            _ => kind.requests_reliably(),
        }
    }

    #[inline]
    pub(super) const fn opcode(&self) -> Opcode {
        match self {
            Self::Send { .. } | Self::SendInvalidate { .. } | Self::Datagram { .. } => Opcode::Send,
            Self::Write { .. } => Opcode::Write,
            Self::Read { .. } => Opcode::Read,
            Self::Atomic { op: AtomicOp::CompareSwap { .. }, .. } => Opcode::CompareSwap,
            Self::Atomic { op: AtomicOp::FetchAdd { .. }, .. } => Opcode::FetchAdd,
            Self::AtomicWrite { .. } => Opcode::AtomicWrite,
            Self::Flush { .. } => Opcode::Flush,
            Self::Local(KeyChange::Bind(_)) => Opcode::Bind,
            Self::Local(KeyChange::Invalidate(_)) => Opcode::LocalInvalidate,
        }
    }
}

bitflags::bitflags! {
    /// Numeric values are those of libibverbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        const FENCE = 1;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
    }
}

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    Registered(&'a [Sge]),
    /// Copied when the request is posted.
    Inline(&'a [&'a [u8]]),
}

#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    pub wr_id: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    pub data: Data<'a>,
}

#[inline(always)]
pub(super) fn total_len(sges: &[Sge]) -> u64 {
    if let [sge] = sges { sge.len.into() } else { sges.iter().map(|sge| u64::from(sge.len)).sum() }
}

/// Calls `visit` for each piece of the `len` bytes at `offset` in a scatter/gather list, with its
/// place and its range within those bytes. Empty entries are passed over, keys and all.
#[inline(always)]
pub(super) fn pieces(
    sges: &[Sge],
    (pd, needs): (PdId, Access),
    (offset, len): (usize, usize),
    mut visit: impl FnMut(&Place, Range<usize>) -> Result<(), KeyError>,
) -> Result<(), KeyError> {
    match sges {
        [sge, ..] if len > 0 && offset + len <= sge.len as usize => {
            let addr = sge.addr.wrapping_add(offset as u64);
            visit(&Place { pd, key: sge.lkey, addr, needs }, 0..len)
        }
        [_] if len == 0 => Ok(()),
        _ => many_pieces(sges, (pd, needs), (offset, len), visit),
    }
}

#[inline(never)]
fn many_pieces(
    sges: &[Sge],
    (pd, needs): (PdId, Access),
    (mut offset, len): (usize, usize),
    mut visit: impl FnMut(&Place, Range<usize>) -> Result<(), KeyError>,
) -> Result<(), KeyError> {
    let mut done = 0;
    for sge in sges {
        let skip = offset.min(sge.len as usize);
        let take = (sge.len as usize - skip).min(len - done);
        offset -= skip;
        if take > 0 {
            let place =
                Place { pd, key: sge.lkey, addr: sge.addr.wrapping_add(skip as u64), needs };
            visit(&place, done..done + take)?;
            done += take;
        }
    }
    Ok(())
}

#[inline(always)]
pub(super) fn check(
    memory: &impl Memory,
    pd: PdId,
    sges: &[Sge],
    needs: Access,
) -> Result<(), KeyError> {
    pieces(sges, (pd, needs), (0, total_len(sges) as usize), |place, range| {
        memory.check(place, range.len() as u64)
    })
}

#[inline(always)]
pub(super) fn gather(
    memory: &impl Memory,
    pd: PdId,
    sges: &[Sge],
    offset: u32,
    mut into: VolatileSliceMut<'_>,
) -> Result<(), KeyError> {
    pieces(
        sges,
        (pd, Access::empty()),
        (offset as usize, into.len()),
        #[inline(always)]
        |place, range| memory.read(place, into.slice(range)),
    )
}

#[inline(always)]
pub(super) fn scatter(
    memory: &impl Memory,
    pd: PdId,
    sges: &[Sge],
    offset: u32,
    data: VolatileSlice<'_>,
) -> Result<(), KeyError> {
    pieces(
        sges,
        (pd, Access::LOCAL_WRITE),
        (offset as usize, data.len()),
        #[inline(always)]
        |place, range| memory.write(place, data.slice(range)),
    )
}
