//! The joint DDP and RDMAP header, and the messages of fixed length that follow it.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Cause;
use crate::Key;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION: u8 = 1;

/// The untagged queues. Each numbers its messages from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Send = 0,
    Request = 1,
    Terminate = 2,
    AtomicResponse = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Write,
    ReadRequest,
    ReadResponse,
    Send,
    SendInvalidate,
    SendSolicited,
    SendSolicitedInvalidate,
    Terminate,
    Immediate,
    ImmediateSolicited,
    AtomicRequest,
    AtomicResponse,
}

impl Opcode {
    /// In the order of their codes.
    pub const ALL: [Self; 12] = [
        Self::Write,
        Self::ReadRequest,
        Self::ReadResponse,
        Self::Send,
        Self::SendInvalidate,
        Self::SendSolicited,
        Self::SendSolicitedInvalidate,
        Self::Terminate,
        Self::Immediate,
        Self::ImmediateSolicited,
        Self::AtomicRequest,
        Self::AtomicResponse,
    ];

    pub const fn send(solicited: bool, invalidates: bool) -> Self {
        Self::ALL[Self::Send as usize + 2 * solicited as usize + invalidates as usize]
    }

    /// `None` for the tagged messages.
    pub const fn queue(self) -> Option<Queue> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::ReadRequest | Self::AtomicRequest => Some(Queue::Request),
            Self::Terminate => Some(Queue::Terminate),
            Self::AtomicResponse => Some(Queue::AtomicResponse),
            _ => Some(Queue::Send),
        }
    }

    pub const fn is_solicited(self) -> bool {
        matches!(
            self,
            Self::SendSolicited | Self::SendSolicitedInvalidate | Self::ImmediateSolicited
        )
    }

    pub const fn invalidates(self) -> bool {
        matches!(self, Self::SendInvalidate | Self::SendSolicitedInvalidate)
    }

    /// Whether RFC 7306 defines it.
    pub const fn is_extension(self) -> bool {
        self as u8 > Self::Terminate as u8
    }
}

/// Where a segment's payload goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Tagged {
        stag: Key,
        offset: u64,
    },
    /// In the opcode's queue. `invalidate` means something only if the opcode invalidates.
    Untagged {
        invalidate: Key,
        msn: u32,
        offset: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub opcode: Opcode,
    /// The segment ends its message.
    pub last: bool,
    pub buffer: Buffer,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Tagged {
    control: [u8; 2],
    stag: U32,
    offset: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Untagged {
    control: [u8; 2],
    invalidate: U32,
    queue: U32,
    msn: U32,
    offset: U32,
}

impl Header {
    pub const fn tagged(opcode: Opcode, stag: Key, offset: u64, last: bool) -> Self {
        Self { opcode, last, buffer: Buffer::Tagged { stag, offset } }
    }

    pub const fn untagged(opcode: Opcode, msn: u32, offset: u32, last: bool) -> Self {
        Self { opcode, last, buffer: Buffer::Untagged { invalidate: Key(0), msn, offset } }
    }

    pub const fn size(&self) -> usize {
        match self.buffer {
            Buffer::Tagged { .. } => size_of::<Tagged>(),
            Buffer::Untagged { .. } => size_of::<Untagged>(),
        }
    }

    /// The bytes of a segment's header, valid or not.
    pub(super) fn bytes_in(ulpdu: &[u8]) -> Option<&[u8]> {
        let tagged = ulpdu.first()? & TAGGED != 0;
        ulpdu.get(..if tagged { size_of::<Tagged>() } else { size_of::<Untagged>() })
    }

    /// Splits a ULPDU into header and payload, or gives the cause for a Terminate.
    #[inline]
    pub fn parse(ulpdu: &[u8]) -> Result<(Self, &[u8]), Cause> {
        let &[ddp, rdmap] = ulpdu.first_chunk().ok_or(Cause::DDP_CATASTROPHIC)?;
        let (buffer, queue, payload) = match (ddp & TAGGED != 0, ddp & 3 == VERSION) {
            (true, false) => return Err(Cause::TAGGED_VERSION),
            (false, false) => return Err(Cause::UNTAGGED_VERSION),
            (true, true) => {
                let (Tagged { stag, offset, .. }, payload) =
                    Tagged::read_from_prefix(ulpdu).map_err(|_| Cause::DDP_CATASTROPHIC)?;
                (Buffer::Tagged { stag: Key(stag.get()), offset: offset.get() }, None, payload)
            }
            (false, true) => {
                let (Untagged { invalidate, queue, msn, offset, .. }, payload) =
                    Untagged::read_from_prefix(ulpdu).map_err(|_| Cause::DDP_CATASTROPHIC)?;
                let (invalidate, msn, offset) = (Key(invalidate.get()), msn.get(), offset.get());
                (Buffer::Untagged { invalidate, msn, offset }, Some(queue.get()), payload)
            }
        };
        if queue > Some(Queue::AtomicResponse as u32) {
            return Err(Cause::QUEUE);
        }
        if rdmap >> 6 != VERSION {
            return Err(Cause::RDMAP_VERSION);
        }
        match Opcode::ALL.get(usize::from(rdmap & 15)) {
            Some(&opcode) if opcode.queue().map(|queue| queue as u32) == queue => {
                Ok((Self { opcode, last: ddp & LAST != 0, buffer }, payload))
            }
            _ => Err(Cause::OPCODE),
        }
    }

    /// Writes the header at the start of `ulpdu`, and returns the rest.
    #[inline]
    pub fn write<'a>(&self, ulpdu: &'a mut [u8]) -> &'a mut [u8] {
        let (header, payload) = ulpdu.split_at_mut(self.size());
        let (ddp, rdmap) =
            ((u8::from(self.last) * LAST) | VERSION, VERSION << 6 | self.opcode as u8);
        match self.buffer {
            Buffer::Tagged { stag, offset } => {
                let (control, stag, offset) = ([ddp | TAGGED, rdmap], stag.0.into(), offset.into());
                header.copy_from_slice(Tagged { control, stag, offset }.as_bytes());
            }
            Buffer::Untagged { invalidate, msn, offset } => {
                let fields = Untagged {
                    control: [ddp, rdmap],
                    invalidate: invalidate.0.into(),
                    queue: self.opcode.queue().map_or(0, |queue| queue as u32).into(),
                    msn: msn.into(),
                    offset: offset.into(),
                };
                header.copy_from_slice(fields.as_bytes());
            }
        }
        payload
    }
}

/// RFC 5040 4.4.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReadRequest {
    pub sink_stag: U32,
    pub sink_offset: U64,
    pub len: U32,
    pub source_stag: U32,
    pub source_offset: U64,
}

/// RFC 7306 5.2.1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicRequest {
    /// Only the low four bits count.
    pub operation: U32,
    pub id: U32,
    pub stag: U32,
    pub offset: U64,
    /// What is added or swapped in.
    pub data: U64,
    /// For an addition, the bits that pass on no carry. For a swap, the bits that are swapped.
    pub mask: U64,
    pub compare: U64,
    pub compare_mask: U64,
}

impl AtomicRequest {
    pub const FETCH_ADD: u32 = 0;
    pub const COMPARE_SWAP: u32 = 2;
}

/// RFC 7306 5.2.2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicResponse {
    pub id: U32,
    pub original: U64,
}

macro_rules! fixed_length {
    ($($message:ty),*) => {$(
        impl $message {
            /// `None` unless `payload` has exactly the message's length.
            pub fn parse(payload: &[u8]) -> Option<Self> {
                Self::read_from_bytes(payload).ok()
            }

            pub fn bytes(&self) -> &[u8] {
                self.as_bytes()
            }
        }
    )*};
}

fixed_length!(ReadRequest, AtomicRequest, AtomicResponse);
