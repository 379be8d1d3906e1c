//! The transport headers of one packet, as validated values.

use std::ops::Range;

use crate::{Key, Mtu, Psn, Qpn, Srqn};

/// Full membership of the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;

/// The transport service: the top three bits of an opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Service {
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
}

impl Service {
    pub const fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }
}

/// Where a packet lies in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    First,
    Middle,
    Last,
    Only,
}

impl Part {
    pub const fn new(starts: bool, ends: bool) -> Self {
        match (starts, ends) {
            (true, true) => Self::Only,
            (true, false) => Self::First,
            (false, true) => Self::Last,
            (false, false) => Self::Middle,
        }
    }

    pub const fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub const fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// What the last packet of a Send carries besides its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extra {
    #[default]
    None,
    /// Immediate data, read as a big-endian number.
    Immediate(u32),
    Invalidate(Key),
}

/// The RDMA extended transport header. `len` is that of the whole message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub addr: u64,
    pub rkey: Key,
    pub len: u32,
}

/// The FLUSH extended transport header (IBTA annex A19).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Feth {
    /// Earlier writes must be visible to all.
    pub global: bool,
    /// Earlier writes must survive a loss of power.
    pub persistent: bool,
    /// It covers the key's whole region, whatever range the RETH gives.
    pub whole_region: bool,
}

/// The datagram extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deth {
    pub qkey: u32,
    pub src_qp: Qpn,
}

/// An operation on one aligned 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd { add: u64 },
}

impl AtomicOp {
    /// What it leaves in a word that held `old`.
    pub const fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd { add } => old.wrapping_add(add),
            Self::CompareSwap { compare, swap } if compare == old => swap,
            Self::CompareSwap { .. } => old,
        }
    }
}

/// The atomic extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicEth {
    pub addr: u64,
    pub rkey: Key,
    pub op: AtomicOp,
}

/// Why a responder refuses a request (IBTA 9.7.5.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

/// The verdict in an acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack { credits: u8 },
    Rnr { timer: u8 },
    Nak(Nak),
}

impl Syndrome {
    /// An ACK whose credit code says that there is no end-to-end flow control.
    pub const ACK: Self = Self::Ack { credits: 31 };
}

/// The ACK extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// The message sequence number: 24 bits.
    pub msn: u32,
}

/// An operation with its extended headers.
///
/// An optional header is encoded only where the part has room for it: `reth` on a packet that
/// starts its message, `extra` and `immediate` on one that ends it, `aeth` on any but a middle one.
/// A [padded](Header::padded) packet always has its `reth` or `aeth`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Send {
        part: Part,
        extra: Extra,
    },
    Write {
        part: Part,
        reth: Reth,
        immediate: Option<u32>,
    },
    ReadRequest(Reth),
    Atomic(AtomicEth),
    Flush {
        feth: Feth,
        reth: Reth,
    },
    /// Its one word of payload counts among the headers here.
    AtomicWrite {
        reth: Reth,
        word: [u8; 8],
    },
    Datagram {
        deth: Deth,
        immediate: Option<u32>,
    },
    ReadResponse {
        part: Part,
        aeth: Aeth,
    },
    Acknowledge(Aeth),
    AtomicAcknowledge {
        aeth: Aeth,
        original: u64,
    },
}

impl Body {
    /// `None` for what is always one packet.
    pub const fn part(&self) -> Option<Part> {
        match *self {
            Self::Send { part, .. }
            | Self::Write { part, .. }
            | Self::ReadResponse { part, .. } => Some(part),
            _ => None,
        }
    }

    pub const fn is_response(&self) -> bool {
        matches!(
            self,
            Self::ReadResponse { .. } | Self::Acknowledge(_) | Self::AtomicAcknowledge { .. }
        )
    }

    /// Whether the target's program need not take part in the operation.
    pub const fn is_one_sided(&self) -> bool {
        matches!(
            self,
            Self::Write { immediate: None, .. }
                | Self::ReadRequest(_)
                | Self::Atomic(_)
                | Self::Flush { .. }
                | Self::AtomicWrite { .. }
        )
    }
}

/// The base transport header and all that follows it up to the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub service: Service,
    pub solicited: bool,
    pub mig_req: bool,
    pub ack_req: bool,
    /// The lowest reserved bit before the PSN, for selective repair between softverbs peers.
    pub selective: bool,
    /// The next reserved bit, also for softverbs peers only. The packet has its message's RETH or
    /// AETH whichever part it is, which makes it as long as the first.
    pub padded: bool,
    pub pkey: u16,
    pub dest_qp: Qpn,
    pub psn: Psn,
    /// The XRCETH, which every XRC request has and no other packet.
    pub srq: Srqn,
    pub body: Body,
}

impl Header {
    /// A header as a QP without an alternate path sends it: in the Migrated state.
    pub const fn new(service: Service, dest_qp: Qpn, psn: Psn, body: Body) -> Self {
        Self {
            service,
            solicited: false,
            mig_req: true,
            ack_req: false,
            selective: false,
            padded: false,
            pkey: DEFAULT_PKEY,
            dest_qp,
            psn,
            srq: Srqn::new(0),
            body,
        }
    }

    /// The packets of a burst: consecutive packets of one message, joined under this header.
    pub fn split(self, mtu: Mtu, payload: &[u8]) -> impl Iterator<Item = (Self, &[u8])> {
        let (count, size) = (mtu.packets(payload.len() as u32), mtu.bytes() as usize);
        (0..count).map(move |i| {
            let rest = &payload[i as usize * size..];
            (self.of_packets(i..i + 1, count), &rest[..size.min(rest.len())])
        })
    }

    /// The header of some of the `count` packets of a burst.
    #[inline(always)]
    pub fn of_packets(mut self, packets: Range<u32>, count: u32) -> Self {
        let has_last = packets.end == count;
        self.psn += packets.start;
        self.ack_req &= has_last;
        self.solicited &= has_last;
        if let Body::Send { part, .. }
        | Body::Write { part, .. }
        | Body::ReadResponse { part, .. } = &mut self.body
        {
            *part = Part::new(part.starts() && packets.start == 0, part.ends() && has_last);
        }
        match &mut self.body {
            Body::Write { immediate, .. } if !has_last => *immediate = None,
            Body::Send { extra, .. } if !has_last => *extra = Extra::None,
            _ => {}
        }
        self
    }

    /// Whether a further packet could [join](Self::join) this one, or this burst, of `len` bytes.
    #[inline(always)]
    pub fn may_continue(&self, len: usize, mtu: Mtu) -> bool {
        self.body.part().is_some_and(|part| !part.ends())
            && len > 0
            && len & (mtu.bytes() as usize - 1) == 0
    }

    /// Adds the packet `next` to this burst of `len` bytes, if it comes next in the same message and
    /// has nothing more to say. Returns whether it has.
    #[inline(always)]
    pub fn join(&mut self, len: usize, (next, next_len): (&Self, usize), mtu: Mtu) -> bool {
        let shared =
            |it: &Self| (it.service, it.mig_req, it.selective, it.pkey, it.dest_qp, it.srq);
        let follows = self.may_continue(len, mtu)
            && next.psn == self.psn + mtu.packets(len as u32)
            && shared(self) == shared(next);
        let ((Body::Send { part, .. }, Body::Send { part: later, extra: Extra::None })
        | (Body::Write { part, .. }, Body::Write { part: later, immediate: None, .. })
        | (Body::ReadResponse { part, .. }, Body::ReadResponse { part: later, .. })) =
            (&mut self.body, &next.body)
        else {
            return false;
        };
        let full = mtu.bytes() as usize;
        let fits = next_len == full || later.ends() && (1..full).contains(&next_len);
        let joins = follows && fits && !later.starts();
        if joins {
            *part = Part::new(part.starts(), later.ends());
            (self.ack_req, self.solicited) = (self.ack_req | next.ack_req, next.solicited);
        }
        joins
    }
}
