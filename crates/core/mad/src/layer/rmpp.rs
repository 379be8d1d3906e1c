//! The reliable multi-packet protocol, by which a message spans several MADs (IBTA 13.6).

use crate::attributes::header;
use crate::attributes::rmpp::*;
use crate::mad::{Mad, Method};

pub const DATA: u8 = 1;
pub const ACK: u8 = 2;
pub const STOP: u8 = 3;
pub const ABORT: u8 = 4;

/// The values of RMPPStatus.
pub mod reason {
    pub const RESOURCES: u8 = 1;
    pub const TOO_LONG: u8 = 118;
    pub const BAD_FIRST_SEGMENT: u8 = 120;
    pub const BAD_TYPE: u8 = 121;
    pub const WINDOW_TOO_SMALL: u8 = 122;
    pub const SEGMENT_TOO_BIG: u8 = 123;
    pub const BAD_STATUS: u8 = 124;
    pub const BAD_VERSION: u8 = 125;
}

/// What follows the RMPP header in a segment: the class's header, and data.
const PAYLOAD_LEN: usize = Mad::LEN - LEN;
const NO_RESPONSE_TIME: u8 = 31;
/// The segments that a receiver allows beyond those that it has acknowledged.
const WINDOW: u32 = 64;
pub const MAX_MESSAGE_LEN: usize = 64 << 20;

fn header_len(mad: &Mad) -> usize {
    mad.class().rmpp_header_len().unwrap_or(LEN)
}

/// A MAD that has the headers of `like`, and no data.
fn bare(like: &Mad, kind: u8, segment: u32, length: u32) -> Mad {
    let mut mad = Mad::padded(&like.0[..header_len(like)]);
    mad.0[header::LEN..LEN].fill(0);
    VERSION.set(&mut mad.0, 1_u8);
    KIND.set(&mut mad.0, kind);
    RESPONSE_TIME.set(&mut mad.0, NO_RESPONSE_TIME);
    IS_ACTIVE.set(&mut mad.0, true);
    SEGMENT.set(&mut mad.0, segment);
    LENGTH.set(&mut mad.0, length);
    mad
}

fn reversed(mut mad: Mad) -> Mad {
    mad.0[3] ^= Method::RESPONSE_BIT;
    mad
}

/// Tells the sender of `to` that the transfer has ended.
pub fn refusal(to: &Mad, reason: u8) -> Mad {
    let mut mad = reversed(bare(to, if reason == reason::RESOURCES { STOP } else { ABORT }, 0, 0));
    STATUS.set(&mut mad.0, reason);
    mad
}

/// The type of a MAD in which RMPP is active, or the reason for which it is refused.
pub fn kind(mad: &Mad) -> Result<u8, u8> {
    let is_first = IS_FIRST.get(&mad.0) != 0;
    match KIND.get(&mad.0) as u8 {
        kind @ (STOP | ABORT) => Ok(kind),
        _ if VERSION.get(&mad.0) != 1 => Err(reason::BAD_VERSION),
        DATA | ACK if STATUS.get(&mad.0) != 0 => Err(reason::BAD_STATUS),
        DATA if is_first != (SEGMENT.get(&mad.0) == 1) => Err(reason::BAD_FIRST_SEGMENT),
        kind @ (DATA | ACK) => Ok(kind),
        _ => Err(reason::BAD_TYPE),
    }
}

pub struct Sender {
    headers: Mad,
    data: Vec<u8>,
    /// Segments count from 1.
    acknowledged: u32,
    sent: u32,
    window_end: u32,
}

impl Sender {
    /// `message` begins with the `headers`.
    pub fn new(headers: Mad, message: &[u8]) -> Self {
        let data = message.get(header_len(&headers)..).unwrap_or_default().to_vec();
        Self { headers, data, acknowledged: 0, sent: 0, window_end: 1 }
    }

    fn room(&self) -> usize {
        Mad::LEN - header_len(&self.headers)
    }

    fn count(&self) -> u32 {
        self.data.len().div_ceil(self.room()).max(1) as u32
    }

    pub fn is_done(&self) -> bool {
        self.acknowledged == self.count()
    }

    /// The next segment, if the window allows one.
    pub fn next_segment(&mut self) -> Option<Mad> {
        let (count, room) = (self.count(), self.room());
        if self.sent >= self.window_end.min(count) {
            return None;
        }
        let data = self.data.chunks(room).nth(self.sent as usize).unwrap_or_default();
        self.sent += 1;
        let padding = count as usize * room - self.data.len();
        let length = match self.sent {
            1 => count as usize * PAYLOAD_LEN - padding,
            last if last == count => PAYLOAD_LEN - padding,
            _ => 0,
        };
        let mut mad = bare(&self.headers, DATA, self.sent, length as u32).with_data(data);
        IS_FIRST.set(&mut mad.0, self.sent == 1);
        IS_LAST.set(&mut mad.0, self.sent == count);
        Some(mad)
    }

    /// Returns whether the ACK covers anything new, or the reason to abort.
    pub fn take_ack(&mut self, ack: &Mad) -> Result<bool, u8> {
        let (segment, window_end) = (SEGMENT.get(&ack.0) as u32, LENGTH.get(&ack.0) as u32);
        if window_end < segment {
            return Err(reason::WINDOW_TOO_SMALL);
        } else if segment > self.window_end.min(self.count()) {
            return Err(reason::SEGMENT_TOO_BIG);
        }
        let is_news = segment > self.acknowledged;
        self.acknowledged = self.acknowledged.max(segment);
        self.sent = self.sent.max(segment);
        self.window_end = self.window_end.max(window_end);
        Ok(is_news)
    }

    pub fn go_back(&mut self) {
        self.sent = self.acknowledged;
    }

    /// After a request, this lets the peer begin its response (IBTA 13.6.6.3).
    pub fn change_of_direction(&self) -> Mad {
        bare(&self.headers, ACK, 0, 1)
    }
}

#[derive(Default)]
pub struct Receiver {
    /// The first segment's headers, and the data of all so far.
    message: Vec<u8>,
    received: u32,
    window_end: u32,
    pub is_done: bool,
}

/// What a receiver makes of a segment.
#[derive(Default)]
pub struct Step {
    pub ack: Option<Mad>,
    pub message: Option<Vec<u8>>,
}

impl Receiver {
    pub fn len(&self) -> usize {
        self.message.len()
    }

    pub fn take(&mut self, segment: &Mad) -> Step {
        let number = SEGMENT.get(&segment.0) as u32;
        let is_repeated = number <= self.received;
        if !is_repeated {
            if self.is_done || number != self.received + 1 {
                return Step::default();
            }
            self.received = number;
            let start = if number == 1 { 0 } else { header_len(segment) };
            let mut end = Mad::LEN;
            self.is_done = IS_LAST.get(&segment.0) != 0;
            if self.is_done {
                let length = (LENGTH.get(&segment.0) as usize).min(PAYLOAD_LEN);
                end = if length == 0 { end } else { header_len(segment).max(LEN + length) };
            }
            self.message.extend(&segment.0[start..end]);
        }
        let is_window_used = self.received >= self.window_end;
        if is_window_used {
            self.window_end = self.received + WINDOW;
        }
        let ack = || reversed(bare(segment, ACK, self.received, self.window_end));
        Step {
            ack: (is_repeated || is_window_used || self.is_done).then(ack),
            message: (self.is_done && !is_repeated).then(|| std::mem::take(&mut self.message)),
        }
    }
}
