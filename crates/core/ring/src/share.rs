//! Two processors for one large copy.
//!
//! A reader that follows a reference offers the writer a *share* of the copying, and does the rest. If
//! the writer has not taken the share by then, the reader takes it back.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use softverbs_proto::verbs::Remote;
use softverbs_wire::Key;

use crate::atomic::AtomicU64;

const STATE: u64 = 3;
const OFFERED: u64 = 1;
const TAKEN: u64 = 2;
const DONE: u64 = 3;

/// Some bytes of the message in one cell, and where they lie in the reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub offset: u32,
    pub len: u32,
    pub remote: Remote,
}

/// Names one offer.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

/// What has become of a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The writer is copying.
    Taken,
    /// The writer will not touch it, or no longer.
    Left,
}

/// The part of a ring that holds the offer.
#[repr(C)]
pub struct SharedCopy {
    /// From the top: the share's offset, the low bits of its cell's number, and its state. Or 0.
    word: AtomicU64,
    addr: AtomicU64,
    key_and_len: AtomicU64,
}

impl SharedCopy {
    pub(crate) fn offer(&self, cell: u32, Share { offset, len, remote }: Share) {
        self.addr.store(remote.addr, Relaxed);
        self.key_and_len.store(u64::from(remote.rkey.0) << 32 | u64::from(len), Relaxed);
        self.word.store(u64::from(offset) << 32 | u64::from(cell << 2) | OFFERED, Release);
    }

    /// For the reader. It takes back a share that is still on offer.
    pub fn reclaim(&self) -> Outcome {
        let mut word = self.word.load(Acquire);
        if word & STATE == OFFERED {
            word =
                self.word.compare_exchange(word, 0, Acquire, Acquire).map_or_else(|it| it, |_| 0);
        }
        match word & STATE {
            DONE => Outcome::Done,
            TAKEN => Outcome::Taken,
            _ => Outcome::Left,
        }
    }

    /// For the reader, once it has made sure by other means that the writer is not copying.
    pub fn cancel(&self) {
        self.word.store(0, Relaxed);
    }

    /// What is on offer for `cell`. It may be torn, unless it can be [taken](Self::take).
    pub(crate) fn peek(&self, cell: u32) -> Option<(Share, Ticket)> {
        let word = self.word.load(Acquire);
        let (addr, key_and_len) = (self.addr.load(Relaxed), self.key_and_len.load(Relaxed));
        let remote = Remote { addr, rkey: Key((key_and_len >> 32) as u32) };
        let share = Share { offset: (word >> 32) as u32, len: key_and_len as u32, remote };
        (word as u32 == cell << 2 | OFFERED as u32).then_some((share, Ticket(word & !STATE)))
    }

    pub fn take(&self, Ticket(name): Ticket) -> bool {
        self.word.compare_exchange(name | OFFERED, name | TAKEN, AcqRel, Relaxed).is_ok()
    }

    /// The writer has copied its share, or has failed to. This does nothing unless it holds the share.
    pub fn finish(&self, Ticket(name): Ticket, is_done: bool) {
        let word = if is_done { name | DONE } else { 0 };
        let _ = self.word.compare_exchange(name | TAKEN, word, Release, Relaxed);
    }
}
