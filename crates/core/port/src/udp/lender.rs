//! Lending pages to a UDP socket, so that the kernel need not clear new ones and copy into them. That pays
//! if the receiver's processor shares no cache with ours, so a stream tries both ways.
//!
//! What has been spliced refers to our pages until it has been read, and the kernel does not say when.
//! An RC QP has at most [`MAX_WINDOW`] unanswered each way. So a run has been read once that much new data
//! has followed it, unless the QP had to go back for it. Then it may still lie in some queue, and its pages
//! are left to the kernel.

use softverbs_os::{self as os, Choice};
use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Header};

use super::pages::Pages;
use super::sender::{GsoRun, Sender, Target};

/// The most that a QP has in flight. More would only evict it from the caches.
pub const MAX_WINDOW: u32 = 1 << 20;
/// A slot holds one run.
const SLOTS: usize = Pages::LEN / Pages::SLOT_LEN;
/// Copying a shorter run costs less than the two further system calls.
pub(super) const MIN_RUN: usize = 24 << 10;
/// More repeats of consecutive PSNs than this are no repair of single packets.
const MAX_REPEATS: u32 = 8;

/// The data that a QP has sent one way: in requests, or in Read responses.
#[derive(Clone, Copy, Default)]
struct Stream {
    newest: Option<Psn>,
    /// Not counting repeats.
    bytes: u64,
    /// The last PSN that was repeated, and how many before it were.
    repeated: Psn,
    repeats: u32,
    /// The run in hand has some of it.
    is_in_run: bool,
}

/// Which slots may be written.
#[derive(Default)]
struct Ledger {
    streams: [Stream; 2],
    /// For each slot, how far each stream must have got.
    free_at: [[u64; 2]; SLOTS],
    is_closed: bool,
}

impl Ledger {
    #[inline]
    fn note(&mut self, header: &Header, len: usize) {
        let stream = match header.body {
            Body::Send { .. } | Body::Write { .. } => &mut self.streams[0],
            Body::ReadResponse { .. } => &mut self.streams[1],
            _ => return,
        };
        stream.is_in_run = true;
        if stream.newest.is_none_or(|newest| header.psn - newest > 0) {
            stream.newest = Some(header.psn);
            stream.bytes += len as u64;
        } else {
            let follows = std::mem::replace(&mut stream.repeated, header.psn) + 1 == header.psn;
            stream.repeats = if follows { stream.repeats + 1 } else { 0 };
            self.is_closed |= stream.repeats > MAX_REPEATS;
        }
    }

    /// A slot for the run that has just been noted, unless none is free or nothing would show when the
    /// run has been read. The lowest are preferred, so that few are in use.
    fn lend(&mut self) -> Option<usize> {
        let [requests, responses] = self.streams.map(|stream| stream.bytes);
        let free_at = self.streams.each_mut().map(|it| {
            if std::mem::take(&mut it.is_in_run) { it.bytes + u64::from(MAX_WINDOW) } else { 0 }
        });
        let is_free = |&[first, second]: &[u64; 2]| requests >= first && responses >= second;
        let slot = self.free_at.iter().position(is_free);
        slot.filter(|_| free_at != [0; 2] && !self.is_closed)
            .inspect(|&it| self.free_at[it] = free_at)
    }
}

/// The slots of one RC QP whose peer is softverbs. It must see every packet that the QP sends.
pub struct RunLender {
    pages: Pages,
    ledger: Ledger,
    /// The second way is to lend.
    choice: Choice,
}

impl RunLender {
    /// `None` if the process has enough of them, or the system cannot make one.
    pub(super) fn new() -> Option<Box<Self>> {
        let (ledger, choice) = Default::default();
        Some(Box::new(Self { pages: Pages::new()?, ledger, choice }))
    }

    /// One that lends from the start.
    #[cfg(test)]
    pub(super) fn eager() -> Option<Box<Self>> {
        let mut lender = Self::new()?;
        lender.choice.note_failure(os::now());
        Some(lender)
    }

    /// Whether it will lend no more, and should be dropped.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.ledger.is_closed
    }

    /// A packet with `len` bytes of payload has joined the run in hand.
    #[inline]
    pub(super) fn note(&mut self, header: &Header, len: usize) {
        self.ledger.note(header, len);
    }

    /// What has been noted has left without it.
    #[inline]
    pub(super) fn skip_run(&mut self) {
        self.ledger.streams.iter_mut().for_each(|stream| stream.is_in_run = false);
    }

    /// Like [`Sender::send`], for one long run.
    pub(super) fn send(
        &mut self,
        (sender, target): (&Sender, Target<'_>),
        bytes: &mut [u8],
        run: GsoRun,
    ) -> u64 {
        self.choice.note_start(run.len as u32, MAX_WINDOW, os::now());
        if self.choice.takes_second() {
            return self.lend((sender, target), bytes, run);
        }
        self.skip_run();
        sender.send(target, bytes, &[run])
    }

    fn lend(
        &mut self,
        (sender, target): (&Sender, Target<'_>),
        bytes: &mut [u8],
        run: GsoRun,
    ) -> u64 {
        assert!(run.len <= Pages::SLOT_LEN);
        let Some(slot) = self.ledger.lend() else { return sender.send(target, bytes, &[run]) };
        self.pages.fill(slot * Pages::SLOT_LEN, &bytes[run.start..][..run.len]);
        let Some(cork) = sender.cork() else { return sender.send(target, bytes, &[run]) };
        if self.pages.queue(slot * Pages::SLOT_LEN, run.len)
            && cork.splice(target, &self.pages.reader, run)
        {
            return 0;
        }
        // The pipe may not be empty.
        self.ledger.is_closed = true;
        cork.send(target, bytes, run)
    }
}

#[cfg(test)]
mod tests {
    use softverbs_wire::Qpn;
    use softverbs_wire::roce::{Aeth, Extra, Part, Service, Syndrome};

    use super::*;

    const SEND: Body = Body::Send { part: Part::Middle, extra: Extra::None };
    const RESPONSE: Body =
        Body::ReadResponse { part: Part::Middle, aeth: Aeth { syndrome: Syndrome::ACK, msn: 0 } };

    /// Lends a run of 64 KiB, which begins with packet number `first`, and returns its slot.
    fn lend(ledger: &mut Ledger, body: Body, first: u32) -> Option<usize> {
        for psn in first..first + 64 {
            // The PSNs wrap on the way.
            ledger.note(
                &Header::new(Service::Rc, Qpn::new(2), Psn::new(0xff_ff00) + psn, body),
                1024,
            );
        }
        ledger.lend()
    }

    #[test]
    fn a_slot_is_free_once_a_window_has_followed_it_the_same_way() {
        let ledger = &mut Ledger::default();
        assert_eq!(lend(ledger, RESPONSE, 0), Some(0));
        let slots: Vec<_> = (0..40).map(|run| lend(ledger, SEND, 64 * run)).collect();
        assert_eq!(slots, Vec::from_iter((1..=16).cycle().take(40).map(Some)));
    }

    #[test]
    fn repairs_free_nothing_and_going_back_ends_the_lending() {
        let ledger = &mut Ledger::default();
        (0..16).for_each(|run| _ = lend(ledger, SEND, 64 * run));
        assert_eq!(lend(ledger, SEND, 64 * 16 - 2), Some(16));
        assert_eq!(lend(ledger, SEND, 64 * 17), Some(0));
        assert_eq!(lend(ledger, SEND, 64 * 10), None);
        assert_eq!(lend(ledger, SEND, 64 * 18), None);
    }
}
