//! Transport headers to and from bytes (IBTA 9.2 and 9.3).

use super::header::{
    Aeth, AtomicEth, AtomicOp, Body, DEFAULT_PKEY, Deth, Extra, Feth, Header, Nak, Part, Reth,
    Service, Syndrome,
};
use crate::{Key, Psn, Qpn, Srqn};

/// The longest run of headers: a BTH, an XRCETH and an AtomicETH.
pub const MAX_HEADER_LEN: usize = 44;

const SOLICITED: u8 = 0x80;
const MIG_REQ: u8 = 0x40;
const ACK_REQ: u32 = 1 << 31;
const SELECTIVE: u32 = 1 << 24;
const PADDED: u32 = 1 << 25;
const HAS_ACK: u32 = 1 << 26;
const FILLED: u32 = 1 << 27;
const CONGESTION_NOTIFICATION: u8 = 0x81;
const BECN: u8 = 0x40;

/// The low five bits of an opcode.
mod op {
    pub const SEND_FIRST: u8 = 0x00;
    pub const SEND_MIDDLE: u8 = 0x01;
    pub const SEND_LAST: u8 = 0x02;
    pub const SEND_LAST_IMMEDIATE: u8 = 0x03;
    pub const SEND_ONLY: u8 = 0x04;
    pub const SEND_ONLY_IMMEDIATE: u8 = 0x05;
    /// Writes have the same six forms as Sends, in the same order.
    pub const WRITE_FIRST: u8 = 0x06;
    pub const WRITE_ONLY_IMMEDIATE: u8 = 0x0b;
    pub const READ_REQUEST: u8 = 0x0c;
    pub const READ_RESPONSE_FIRST: u8 = 0x0d;
    pub const READ_RESPONSE_MIDDLE: u8 = 0x0e;
    pub const READ_RESPONSE_LAST: u8 = 0x0f;
    pub const READ_RESPONSE_ONLY: u8 = 0x10;
    pub const ACKNOWLEDGE: u8 = 0x11;
    pub const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
    pub const COMPARE_SWAP: u8 = 0x13;
    pub const FETCH_ADD: u8 = 0x14;
    pub const SEND_LAST_INVALIDATE: u8 = 0x16;
    pub const SEND_ONLY_INVALIDATE: u8 = 0x17;
    pub const FLUSH: u8 = 0x1c;
    pub const ATOMIC_WRITE: u8 = 0x1d;
}

/// The bits of an FETH.
mod flush {
    pub const GLOBAL: u32 = 1;
    pub const PERSISTENT: u32 = 1 << 1;
    pub const WHOLE_REGION: u32 = 1 << 4;
}

/// Why bytes are not a packet that we can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the packet ends inside its headers or padding")]
    Truncated,
    #[error("transport header version {0} is not 0")]
    Version(u8),
    /// An RC responder owes such a request a NAK, so its address is kept.
    #[error("opcode {opcode:#04x} is reserved or unsupported")]
    Opcode { opcode: u8, dest_qp: Qpn, psn: Psn },
    #[error("acknowledgement syndrome {0:#04x} is reserved")]
    Syndrome(u8),
    #[error("a congestion notification is outside every QP's sequence")]
    CongestionNotification,
}

/// The zero bytes that bring a payload to a multiple of four.
pub const fn pad_len(payload_len: usize) -> usize {
    payload_len.wrapping_neg() % 4
}

/// A congestion notification packet (CNP), without its ICRC: a BTH and 16 reserved bytes (IBTA A17.9.3).
pub fn congestion_notification(dest_qp: Qpn) -> [u8; 28] {
    let mut packet = [0; 28];
    packet[0] = CONGESTION_NOTIFICATION;
    packet[2..4].copy_from_slice(&DEFAULT_PKEY.to_be_bytes());
    packet[4..8].copy_from_slice(&dest_qp.get().to_be_bytes());
    packet[4] = BECN;
    packet
}

/// Changes the PSN of an encoded packet.
#[inline(always)]
pub fn set_psn(packet: &mut [u8], psn: Psn) {
    packet[9..12].copy_from_slice(&psn.get().to_be_bytes()[1..]);
}

/// Whether a packet begins with these `headers`, but has the next PSN, no padding and no request for an ACK.
#[inline(always)]
pub fn is_repeat(headers: &[u8], packet: &[u8]) -> bool {
    let sequence = |it: &[u8]| u32::from_be_bytes([it[8], it[9], it[10], it[11]]);
    packet[..8] == headers[..8]
        && headers[1] >> 4 & 3 == 0
        && sequence(packet)
            == (sequence(headers) & (SELECTIVE | PADDED)) | (Psn::new(sequence(headers)) + 1).get()
        && (headers.len() == 12 || packet[12..headers.len()] == headers[12..])
}

/// A BTH and an AETH.
pub const ACK_LEN: usize = 16;

/// The QP that a packet is for. This costs less than parsing it.
#[inline]
pub fn dest_qp(packet: &[u8]) -> Option<Qpn> {
    let &[_, _, _, _, _, high, middle, low] = packet.first_chunk()?;
    Some(Qpn::new(u32::from_be_bytes([0, high, middle, low])))
}

/// Marks a packet as followed by an ACK, with one ICRC for both. It is for softverbs peers only.
#[inline]
pub fn mark_attached_ack(packet: &mut [u8]) {
    packet[8] |= HAS_ACK.to_be_bytes()[0];
}

/// Splits what an ICRC covers into a packet and its [attached](mark_attached_ack) ACK, if it has one.
#[inline(always)]
pub fn detach_ack(packet: &[u8]) -> Option<(&[u8], &[u8])> {
    let is_marked = packet.get(8)? & HAS_ACK.to_be_bytes()[0] != 0;
    let (front, ack) = packet.split_last_chunk::<ACK_LEN>().filter(|_| is_marked)?;
    let is_ack = ack[0] & 0x1f == op::ACKNOWLEDGE && front.len() >= 12 && front[5..8] == ack[5..8];
    is_ack.then_some((front, ack))
}

/// Makes the packet in the first `len` bytes of `room` as long as all of it, which must be a word or more
/// longer. The last word says where the packet ends. It is for softverbs peers only.
pub fn fill_up(room: &mut [u8], len: usize) {
    room[8] |= FILLED.to_be_bytes()[0];
    let (filler, end) = room[len..].split_last_chunk_mut().expect("there is a word of room");
    filler.fill(0);
    *end = (len as u32).to_be_bytes();
}

/// The packet as it was before it was [filled up](fill_up), if it was.
#[inline(always)]
pub fn strip_filler(packet: &[u8]) -> Option<&[u8]> {
    let is_marked = packet.get(8)? & FILLED.to_be_bytes()[0] != 0;
    let (front, end) = packet.split_last_chunk().filter(|_| is_marked)?;
    front.get(..u32::from_be_bytes(*end) as usize)
}

impl Header {
    /// Splits a packet, without its ICRC, into its headers and its unpadded payload.
    #[inline(always)]
    pub fn parse(packet: &[u8]) -> Result<(Self, &[u8]), ParseError> {
        let mut reader = Reader(packet);
        let [opcode, flags, pkey @ ..] = reader.take::<4>()?;
        let dest_qp = Qpn::new(reader.u32()?);
        let sequence = reader.u32()?;
        let (psn, padded) = (Psn::new(sequence), sequence & PADDED != 0);
        if flags & 0x0f != 0 {
            return Err(ParseError::Version(flags & 0x0f));
        }
        let unknown = ParseError::Opcode { opcode, dest_qp, psn };
        let mut srq = Srqn::default();
        let (service, body) = match (opcode & 0xe0, opcode & 0x1f) {
            (0x60, operation @ (op::SEND_ONLY | op::SEND_ONLY_IMMEDIATE)) => {
                let deth = Deth { qkey: reader.u32()?, src_qp: Qpn::new(reader.u32()?) };
                let immediate = reader.u32_if(operation == op::SEND_ONLY_IMMEDIATE)?;
                (Service::Ud, Body::Datagram { deth, immediate })
            }
            _ if opcode == CONGESTION_NOTIFICATION => {
                return Err(ParseError::CongestionNotification);
            }
            (service, operation) => {
                let service = match (service, operation) {
                    (0x00, _) => Service::Rc,
                    (0x20, ..=op::WRITE_ONLY_IMMEDIATE) => Service::Uc,
                    (0xa0, op::READ_RESPONSE_FIRST..=op::ATOMIC_ACKNOWLEDGE) => Service::Xrc,
                    (0xa0, _) => {
                        srq = Srqn::new(reader.u32()?);
                        Service::Xrc
                    }
                    _ => return Err(unknown),
                };
                (service, reader.body(operation, padded)?.ok_or(unknown)?)
            }
        };
        let pad = usize::from(flags >> 4 & 3);
        let len = reader.0.len().checked_sub(pad).ok_or(ParseError::Truncated)?;
        let header = Self {
            service,
            solicited: flags & SOLICITED != 0,
            mig_req: flags & MIG_REQ != 0,
            ack_req: sequence & ACK_REQ != 0,
            selective: sequence & SELECTIVE != 0,
            padded,
            pkey: u16::from_be_bytes(pkey),
            dest_qp,
            psn,
            srq,
            body,
        };
        Ok((header, &reader.0[..len]))
    }

    /// Writes the headers of a packet whose payload has `pad` bytes of padding; returns their length.
    #[inline(always)]
    pub fn encode(&self, pad: usize, out: &mut [u8; MAX_HEADER_LEN]) -> usize {
        let mut writer = Writer { out, len: 4 };
        writer.u32(self.dest_qp.get());
        let bits = u32::from(self.ack_req) * ACK_REQ
            + u32::from(self.selective) * SELECTIVE
            + u32::from(self.padded) * PADDED;
        writer.u32(self.psn.get() | bits);
        if self.service == Service::Xrc && !self.body.is_response() {
            writer.u32(self.srq.get());
        }
        let operation = writer.body(&self.body, self.padded);
        let len = writer.len;
        out[0] = self.service as u8 | operation;
        out[1] = (u8::from(self.solicited) * SOLICITED)
            | (u8::from(self.mig_req) * MIG_REQ)
            | ((pad as u8 & 3) << 4);
        out[2..4].copy_from_slice(&self.pkey.to_be_bytes());
        len
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline(always)]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], ParseError> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(ParseError::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline(always)]
    fn u32(&mut self) -> Result<u32, ParseError> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline(always)]
    fn u32_if(&mut self, present: bool) -> Result<Option<u32>, ParseError> {
        present.then(|| self.u32()).transpose()
    }

    #[inline(always)]
    fn u64(&mut self) -> Result<u64, ParseError> {
        self.take().map(u64::from_be_bytes)
    }

    #[inline(always)]
    fn reth(&mut self) -> Result<Reth, ParseError> {
        Ok(Reth { addr: self.u64()?, rkey: Key(self.u32()?), len: self.u32()? })
    }

    #[inline(always)]
    fn aeth(&mut self) -> Result<Aeth, ParseError> {
        let word = self.u32()?;
        let syndrome = match (word >> 24) as u8 {
            code @ 0x00..=0x1f => Syndrome::Ack { credits: code },
            code @ 0x20..=0x3f => Syndrome::Rnr { timer: code & 0x1f },
            0x60 => Syndrome::Nak(Nak::Sequence),
            0x61 => Syndrome::Nak(Nak::InvalidRequest),
            0x62 => Syndrome::Nak(Nak::RemoteAccess),
            0x63 => Syndrome::Nak(Nak::RemoteOperation),
            code => return Err(ParseError::Syndrome(code)),
        };
        Ok(Aeth { syndrome, msn: word & 0xff_ffff })
    }

    /// The part and the immediate data of one of the six forms of a Send or Write.
    #[inline(always)]
    fn form(form: u8) -> (Part, bool) {
        match form {
            op::SEND_FIRST => (Part::First, false),
            op::SEND_MIDDLE => (Part::Middle, false),
            op::SEND_LAST | op::SEND_LAST_IMMEDIATE => (Part::Last, form != op::SEND_LAST),
            _ => (Part::Only, form != op::SEND_ONLY),
        }
    }

    /// The extended headers of a connected service's operation, if the operation is known.
    #[inline(always)]
    fn body(&mut self, operation: u8, padded: bool) -> Result<Option<Body>, ParseError> {
        Ok(Some(match operation {
            op::SEND_FIRST..=op::SEND_ONLY_IMMEDIATE => {
                let (part, immediate) = Self::form(operation);
                let extra = self.u32_if(immediate)?.map_or(Extra::None, Extra::Immediate);
                Body::Send { part, extra }
            }
            op::SEND_LAST_INVALIDATE | op::SEND_ONLY_INVALIDATE => Body::Send {
                part: Part::new(operation == op::SEND_ONLY_INVALIDATE, true),
                extra: Extra::Invalidate(Key(self.u32()?)),
            },
            op::WRITE_FIRST..=op::WRITE_ONLY_IMMEDIATE => {
                let (part, immediate) = Self::form(operation - op::WRITE_FIRST);
                let reth = if part.starts() || padded { self.reth()? } else { Reth::default() };
                Body::Write { part, reth, immediate: self.u32_if(immediate)? }
            }
            op::READ_REQUEST => Body::ReadRequest(self.reth()?),
            op::READ_RESPONSE_MIDDLE => Body::ReadResponse {
                part: Part::Middle,
                aeth: if padded { self.aeth()? } else { Aeth { syndrome: Syndrome::ACK, msn: 0 } },
            },
            op::READ_RESPONSE_FIRST | op::READ_RESPONSE_LAST | op::READ_RESPONSE_ONLY => {
                let starts = operation != op::READ_RESPONSE_LAST;
                let ends = operation != op::READ_RESPONSE_FIRST;
                Body::ReadResponse { part: Part::new(starts, ends), aeth: self.aeth()? }
            }
            op::ACKNOWLEDGE => Body::Acknowledge(self.aeth()?),
            op::ATOMIC_ACKNOWLEDGE => {
                Body::AtomicAcknowledge { aeth: self.aeth()?, original: self.u64()? }
            }
            op::COMPARE_SWAP | op::FETCH_ADD => {
                let (addr, rkey) = (self.u64()?, Key(self.u32()?));
                let (operand, compare) = (self.u64()?, self.u64()?);
                let op = match operation {
                    op::COMPARE_SWAP => AtomicOp::CompareSwap { compare, swap: operand },
                    _ => AtomicOp::FetchAdd { add: operand },
                };
                Body::Atomic(AtomicEth { addr, rkey, op })
            }
            op::FLUSH => {
                let bits = self.u32()?;
                let feth = Feth {
                    global: bits & flush::GLOBAL != 0,
                    persistent: bits & flush::PERSISTENT != 0,
                    whole_region: bits & flush::WHOLE_REGION != 0,
                };
                Body::Flush { feth, reth: self.reth()? }
            }
            op::ATOMIC_WRITE => Body::AtomicWrite { reth: self.reth()?, word: self.take()? },
            _ => return Ok(None),
        }))
    }
}

struct Writer<'a> {
    out: &'a mut [u8; MAX_HEADER_LEN],
    len: usize,
}

impl Writer<'_> {
    #[inline(always)]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.out[self.len..self.len + N].copy_from_slice(&bytes);
        self.len += N;
    }

    #[inline(always)]
    fn u32(&mut self, value: u32) {
        self.put(value.to_be_bytes());
    }

    #[inline(always)]
    fn u64(&mut self, value: u64) {
        self.put(value.to_be_bytes());
    }

    #[inline(always)]
    fn reth(&mut self, reth: &Reth) {
        self.u64(reth.addr);
        self.u32(reth.rkey.0);
        self.u32(reth.len);
    }

    #[inline(always)]
    fn aeth(&mut self, aeth: &Aeth) {
        let code = match aeth.syndrome {
            Syndrome::Ack { credits } => credits & 0x1f,
            Syndrome::Rnr { timer } => 0x20 | (timer & 0x1f),
            Syndrome::Nak(nak) => 0x60 | nak as u8,
        };
        self.u32(u32::from(code) << 24 | aeth.msn & 0xff_ffff);
    }

    /// Writes the immediate data, if `part` can carry it, and returns which of the six forms that is.
    #[inline(always)]
    fn form(&mut self, part: Part, immediate: Option<u32>) -> u8 {
        let plain = match part {
            Part::First => return op::SEND_FIRST,
            Part::Middle => return op::SEND_MIDDLE,
            Part::Last => op::SEND_LAST,
            Part::Only => op::SEND_ONLY,
        };
        if let Some(immediate) = immediate {
            self.u32(immediate);
        }
        plain + u8::from(immediate.is_some())
    }

    /// Writes the extended headers and returns the operation.
    #[inline(always)]
    fn body(&mut self, body: &Body, padded: bool) -> u8 {
        match *body {
            Body::Send { part, extra: Extra::Invalidate(key) } if part.ends() => {
                self.u32(key.0);
                if part.starts() { op::SEND_ONLY_INVALIDATE } else { op::SEND_LAST_INVALIDATE }
            }
            Body::Send { part, extra: Extra::Immediate(value) } => self.form(part, Some(value)),
            Body::Send { part, .. } => self.form(part, None),
            Body::Write { part, reth, immediate } => {
                if part.starts() || padded {
                    self.reth(&reth);
                }
                op::WRITE_FIRST + self.form(part, immediate)
            }
            Body::ReadRequest(reth) => {
                self.reth(&reth);
                op::READ_REQUEST
            }
            Body::Atomic(AtomicEth { addr, rkey, op }) => {
                let (operation, operand, compare) = match op {
                    AtomicOp::CompareSwap { compare, swap } => (op::COMPARE_SWAP, swap, compare),
                    AtomicOp::FetchAdd { add } => (op::FETCH_ADD, add, 0),
                };
                self.u64(addr);
                self.u32(rkey.0);
                self.u64(operand);
                self.u64(compare);
                operation
            }
            Body::Flush { feth, reth } => {
                let bit = |set, bit| if set { bit } else { 0 };
                self.u32(
                    bit(feth.global, flush::GLOBAL)
                        | bit(feth.persistent, flush::PERSISTENT)
                        | bit(feth.whole_region, flush::WHOLE_REGION),
                );
                self.reth(&reth);
                op::FLUSH
            }
            Body::AtomicWrite { reth, word } => {
                self.reth(&reth);
                self.put(word);
                op::ATOMIC_WRITE
            }
            Body::Datagram { deth, immediate } => {
                self.u32(deth.qkey);
                self.u32(deth.src_qp.get());
                self.form(Part::Only, immediate)
            }
            Body::ReadResponse { part, aeth } => {
                if part != Part::Middle || padded {
                    self.aeth(&aeth);
                }
                match part {
                    Part::First => op::READ_RESPONSE_FIRST,
                    Part::Middle => op::READ_RESPONSE_MIDDLE,
                    Part::Last => op::READ_RESPONSE_LAST,
                    Part::Only => op::READ_RESPONSE_ONLY,
                }
            }
            Body::Acknowledge(aeth) => {
                self.aeth(&aeth);
                op::ACKNOWLEDGE
            }
            Body::AtomicAcknowledge { aeth, original } => {
                self.aeth(&aeth);
                self.u64(original);
                op::ATOMIC_ACKNOWLEDGE
            }
        }
    }
}
