//! What a cell says. A long message takes a cell for each fragment.
//!
//! | Word | Low half | High half |
//! | --- | --- | --- |
//! | 0 | The cell's number plus one | Flags in the top byte, and below them the PSN that is acknowledged |
//! | 1 | The message's length | Immediate data, or the key to invalidate |
//! | 2, 3 | The remote address and its key, if the request has them | |
//! | The rest | A short payload, an atomic's operands, or a reference | |
//!
//! A large message may go *by reference*. Its cells then say where the bytes lie in the requester, and
//! are copied from or to there directly. Only the last word of a Write still lies in a cell.

use softverbs_proto::verbs::Remote;
use softverbs_volatile::VolatileSlice;
use softverbs_wire::roce::{AtomicOp, Extra};
use softverbs_wire::{Key, Psn};
use zerocopy::IntoBytes;

use crate::data_area::MAX_PAYLOAD;
use crate::layout::{CELL_WORDS, SHORT_RESPONSE_WORDS};

const REQUEST_SHIFT: u32 = 24;
const PSN_MASK: u32 = (1 << REQUEST_SHIFT) - 1;
const IMMEDIATE: u32 = 1 << 27;
const INVALIDATE: u32 = 1 << 28;
const SOLICITED: u32 = 1 << 29;
const STREAM: u32 = 1 << 30;
const SHORT_RESPONSE: u32 = 1 << 31;

/// What is added to a request's code if it goes by reference.
const BY_REFERENCE: u32 = 5;
const WORD: u64 = 8;

pub(crate) type Words = [u64; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Request {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Request {
    /// Whether it has a response.
    #[inline]
    pub fn fetches(self) -> bool {
        !matches!(self, Self::Send | Self::Write)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// The high half of the first word.
    control: u32,
    extra: u32,
    pub len: u32,
    /// A Send has none, and its payload takes the room.
    pub remote: Remote,
}

impl Descriptor {
    /// The payload of an atomic is two words: what to add or to swap in, and what to compare with.
    pub const OPERANDS_LEN: u32 = 16;
    /// Any request's payload of up to this length lies in its cell.
    pub const SHORT_LEN: u32 = 31;
    /// The payload of a reference is two words: an address and its key.
    pub const REFERENCE_LEN: u32 = 16;
    /// The most that one reference covers, so that no poll takes long.
    pub const MAX_REFERRED: u32 = 1 << 20;

    #[inline(always)]
    pub fn new(request: Request, len: u32, remote: Remote, extra: Extra) -> Self {
        let (flag, extra) = match extra {
            Extra::None => (0, 0),
            Extra::Immediate(data) => (IMMEDIATE, data),
            Extra::Invalidate(key) => (INVALIDATE, key.0),
        };
        Self { control: (request as u32) << REQUEST_SHIFT | flag, extra, len, remote }
    }

    /// `ack` is the PSN that the writer's own responder expects, which acknowledges all before it.
    #[inline(always)]
    #[must_use]
    pub fn with(self, ack: Psn, solicited: bool, is_of_stream: bool) -> Self {
        let flags = (u32::from(solicited) * SOLICITED) | (u32::from(is_of_stream) * STREAM);
        Self { control: self.control | flags | ack.get() & PSN_MASK, ..self }
    }

    /// Asks for the response beside the reader's progress, if it fits there. That saves fetching a
    /// second cache line. There is room for one, so no other response may be outstanding.
    #[inline(always)]
    #[must_use]
    pub fn with_short_response(self) -> Self {
        Self { control: self.control | SHORT_RESPONSE, ..self }
    }

    /// For a Send, a Write or a Read.
    #[must_use]
    pub fn by_reference(self) -> Self {
        Self { control: self.control + (BY_REFERENCE << REQUEST_SHIFT), ..self }
    }

    #[inline(always)]
    pub(crate) fn has_short_response(&self) -> bool {
        self.control & SHORT_RESPONSE != 0 && self.len as usize <= SHORT_RESPONSE_WORDS * 8
    }

    #[inline(always)]
    pub fn request(&self) -> Request {
        match (self.control >> REQUEST_SHIFT & 7) % BY_REFERENCE {
            0 => Request::Send,
            1 => Request::Write,
            3 => Request::FetchAdd,
            4 => Request::CompareSwap,
            _ => Request::Read,
        }
    }

    #[inline(always)]
    pub(crate) fn is_send(&self) -> bool {
        self.control & 7 << REQUEST_SHIFT == (Request::Send as u32) << REQUEST_SHIFT
    }

    /// Whether it is such a `request`, with no immediate data and no key to invalidate.
    #[inline(always)]
    pub fn is_plain(&self, request: Request) -> bool {
        self.control & (7 << REQUEST_SHIFT | IMMEDIATE | INVALIDATE)
            == (request as u32) << REQUEST_SHIFT
    }

    #[inline(always)]
    pub fn extra(&self) -> Extra {
        match self.control & (IMMEDIATE | INVALIDATE) {
            0 => Extra::None,
            IMMEDIATE => Extra::Immediate(self.extra),
            _ => Extra::Invalidate(Key(self.extra)),
        }
    }

    #[inline(always)]
    pub fn ack(&self) -> Psn {
        Psn::new(self.control)
    }

    #[inline(always)]
    pub fn is_solicited(&self) -> bool {
        self.control & SOLICITED != 0
    }

    /// Whether more cells are likely to follow at once.
    #[inline(always)]
    pub fn is_of_stream(&self) -> bool {
        self.control & STREAM != 0
    }

    #[inline]
    pub fn operands(op: AtomicOp) -> [u8; Self::OPERANDS_LEN as usize] {
        zerocopy::transmute!(match op {
            AtomicOp::FetchAdd { add } => [add, 0],
            AtomicOp::CompareSwap { compare, swap } => [swap, compare],
        })
    }

    /// The atomic that has these `operands`, if they are of the right length.
    #[inline]
    pub fn atomic(&self, operands: VolatileSlice<'_>) -> Option<AtomicOp> {
        let mut words = [0_u64; 2];
        let is_whole = self.len == Self::OPERANDS_LEN && operands.len() == size_of_val(&words);
        is_whole.then(|| operands.copy_to(words.as_mut_bytes()))?;
        Some(match self.request() {
            Request::FetchAdd => AtomicOp::FetchAdd { add: words[0] },
            _ => AtomicOp::CompareSwap { swap: words[0], compare: words[1] },
        })
    }

    /// Whether the fragment that begins at `offset` is a reference.
    #[inline(always)]
    pub fn refers_at(&self, offset: u32) -> bool {
        self.control >> REQUEST_SHIFT & 7 >= BY_REFERENCE && offset < self.referred_len()
    }

    fn referred_len(&self) -> u32 {
        let from_last_word = WORD + self.remote.addr.wrapping_add(self.len.into()) % WORD;
        let in_cell = if self.request() == Request::Write { from_last_word } else { 0 };
        self.len.saturating_sub(in_cell as u32)
    }

    /// The length of the fragment that begins at `offset`. No reference ends inside a word.
    #[inline(always)]
    pub fn fragment_len(&self, offset: u32) -> u32 {
        if self.refers_at(offset) {
            let into_word = self.remote.addr.wrapping_add(offset.into()) % WORD;
            (self.referred_len() - offset).min(Self::MAX_REFERRED - into_word as u32)
        } else {
            (self.len - offset).min(MAX_PAYLOAD)
        }
    }

    pub fn encode_reference(to: Remote) -> [u8; Self::REFERENCE_LEN as usize] {
        zerocopy::transmute!([to.addr, to.rkey.0.into()])
    }

    pub(crate) fn decode_reference(bytes: [u8; Self::REFERENCE_LEN as usize]) -> Remote {
        let [addr, key]: [u64; 2] = zerocopy::transmute!(bytes);
        Remote { addr, rkey: Key(key as u32) }
    }

    /// The word at which a payload of `len` bytes begins, if it fits the cell.
    #[inline(always)]
    pub(crate) fn payload_word(&self, len: u32) -> Option<usize> {
        let first = if self.is_send() { 2 } else { 4 };
        (len as usize <= (CELL_WORDS - first) * 8).then_some(first)
    }

    #[inline(always)]
    pub(crate) fn encode(&self, number: u32) -> Words {
        let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let Self { control, extra, len, remote } = *self;
        [join(number.wrapping_add(1), control), join(len, extra), remote.addr, remote.rkey.0.into()]
    }

    #[inline(always)]
    pub(crate) fn decode([stamp, len, addr, rkey]: Words) -> Self {
        let (control, extra) = ((stamp >> 32) as u32, (len >> 32) as u32);
        Self { control, extra, len: len as u32, remote: Remote { addr, rkey: Key(rkey as u32) } }
    }
}
