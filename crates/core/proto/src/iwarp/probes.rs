//! Finding out how far the peer has read, so that the pages of a long stream can be lent to TCP.
//!
//! A *probe* is an empty Write to an address that stands for it, which any peer ignores. Ours answers with
//! another such Write. A peer that has not answered the first probe gets no second.
//!
//! An answer that meets a closed socket resets the connection, and the peer loses what TCP has not sent.
//! So no request completes while a probe before it is unanswered, but for the first.

use std::collections::VecDeque;

use softverbs_wire::Key;
use softverbs_wire::iwarp::{Header, Opcode};

const STAG: Key = Key(1);
const PROBE: u64 = u64::from_be_bytes(*b"sv:read?");
const ANSWER: u64 = u64::from_be_bytes(*b"sv:read!");
/// How much goes in long sends before the first probe, and between the later ones.
const FIRST_INTERVAL: usize = 8 << 20;
const INTERVAL: usize = 448 << 10;

#[derive(Debug, Default)]
pub(super) struct Probes {
    /// What has gone in long sends since the last probe.
    pub bytes: usize,
    /// Where they lie in the stream.
    unanswered: VecDeque<usize>,
    /// Where the last that was answered lies.
    pub read: Option<usize>,
    owed_answers: u64,
}

impl Probes {
    /// The probe or answer that is due, if one is. `position` is where it would lie.
    #[inline]
    pub fn next(&mut self, position: usize, is_between_messages: bool) -> Option<Header> {
        let is_due = match self.read {
            Some(_) => self.bytes >= INTERVAL,
            None => {
                self.bytes >= FIRST_INTERVAL && self.unanswered.is_empty() && is_between_messages
            }
        };
        let address = if self.owed_answers > 0 {
            self.owed_answers -= 1;
            ANSWER
        } else if is_due {
            self.bytes = 0;
            self.unanswered.push_back(position);
            PROBE
        } else {
            return None;
        };
        Some(Header::tagged(Opcode::Write, STAG, address, true))
    }

    /// Returns whether an empty segment with this header is a probe or an answer.
    pub fn take(&mut self, header: &Header) -> bool {
        let is = |address| *header == Header::tagged(Opcode::Write, STAG, address, true);
        self.owed_answers += u64::from(is(PROBE));
        if is(ANSWER) {
            self.read = self.unanswered.pop_front().or(self.read);
        }
        is(PROBE) || is(ANSWER)
    }

    /// The position beyond which no request completes.
    #[inline]
    pub fn limit(&self) -> usize {
        self.read.and(self.unanswered.front().copied()).unwrap_or(usize::MAX)
    }

    /// Whether so many answers are due that the sender should look for them before it goes on.
    #[inline]
    pub fn awaits_answers(&self) -> bool {
        self.read.is_some() && self.unanswered.len() >= 2
    }
}
