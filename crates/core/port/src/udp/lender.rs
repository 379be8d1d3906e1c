//! Pages that are lent to the kernel, so that it need not copy a run.
//!
//! A spliced datagram refers to our pages until it has been read, even by a receiver on this kernel, and
//! nothing says when that is. But an RC QP has at most [`MAX_WINDOW`] unanswered each way. So a run has
//! been read once that much new data has followed it, unless the QP had to go back for it. Then it may
//! still lie in some queue, and its pages are left to the kernel.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};
use softverbs_os::Fd;
use softverbs_os::mapping::View;
use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Header};

use super::sender::{GsoRun, Sender, Target};

/// The most that a QP has in flight. More would only evict it from the caches.
pub const MAX_WINDOW: u32 = 1 << 20;
/// A slot holds one run, and fits in a pipe. Together they make one huge page.
pub(super) const SLOT_BYTES: usize = 64 << 10;
const SLOTS: usize = 32;
/// Copying a shorter run costs less than the two further system calls.
const MIN_RUN: usize = 24 << 10;
/// More repeats of consecutive PSNs than this are no repair of single packets.
const MAX_REPEATS: u32 = 8;
/// For the whole process.
const MAX_LENDERS: usize = 4;

static LENDERS: AtomicUsize = AtomicUsize::new(0);

/// Linux splices into a segmented send by the same code as it copies since 6.5.
static KERNEL_SPLICES: LazyLock<bool> = LazyLock::new(|| {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|it| it.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6), Some(5))
});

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

    /// The lowest slots are preferred, so that few are in use.
    fn begin_run(&mut self) -> Option<usize> {
        self.streams.iter_mut().for_each(|stream| stream.is_in_run = false);
        let [requests, responses] = self.streams.map(|stream| stream.bytes);
        let is_free = |&[first, second]: &[u64; 2]| requests >= first && responses >= second;
        self.free_at.iter().position(is_free).filter(|_| !self.is_closed)
    }

    /// Returns `false` if nothing would show when the run has been read.
    fn lend(&mut self, slot: usize) -> bool {
        let free_at = |it: Stream| if it.is_in_run { it.bytes + u64::from(MAX_WINDOW) } else { 0 };
        self.free_at[slot] = self.streams.map(free_at);
        self.free_at[slot] != [0; 2] && !self.is_closed
    }
}

/// The slots of one RC QP whose peer is softverbs. It must see every packet that the QP sends.
pub struct Lender {
    pages: View,
    /// The ends for reading and for writing.
    pipe: (Fd, Fd),
    ledger: Ledger,
}

impl Lender {
    /// `None` if the process has enough of them, or the system cannot make one.
    pub fn new() -> Option<Box<Self>> {
        if !*KERNEL_SPLICES || LENDERS.load(Relaxed) >= MAX_LENDERS {
            return None;
        }
        let pipe = Fd::open_several(|adopt| {
            let (reader, writer) =
                pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            Some((adopt(reader), adopt(writer)))
        })?;
        let pages = View::huge(SLOTS * SLOT_BYTES).ok()?;
        LENDERS.fetch_add(1, Relaxed);
        Some(Box::new(Self { pages, pipe, ledger: Ledger::default() }))
    }

    /// Whether it will lend no more, and should be dropped.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.ledger.is_closed
    }

    /// A packet with `len` bytes of payload has joined the run in hand.
    #[inline]
    pub(super) fn note(&mut self, header: &Header, len: usize) {
        self.ledger.note(header, len);
    }

    /// A slot for the next run, if one is free.
    pub(super) fn begin_run(&mut self) -> Option<usize> {
        self.ledger.begin_run()
    }

    #[inline]
    pub(super) fn slot(&mut self, slot: usize) -> &mut [u8] {
        assert!(slot < SLOTS);
        // SAFETY: the slot lies within our private pages, which the kernel only reads.
        unsafe {
            std::slice::from_raw_parts_mut(self.pages.start().add(slot * SLOT_BYTES), SLOT_BYTES)
        }
    }

    /// Like [`Sender::send`], for the run in a slot.
    pub(super) fn send(
        &mut self,
        (sender, target): (&Sender, Target<'_>),
        slot: usize,
        run: GsoRun,
    ) -> u64 {
        if run.len >= MIN_RUN
            && let Some(cork) = sender.cork()
            && self.ledger.lend(slot)
        {
            let start = self.slot(slot).as_ptr();
            // SAFETY: the run lies in the slot, and the writing end of a pipe only reads it.
            let queued = unsafe {
                let bytes = IoSliceRaw::from_slice(std::slice::from_raw_parts(start, run.len));
                pipe::vmsplice(&self.pipe.1, &[bytes], SpliceFlags::NONBLOCK)
            };
            if queued == Ok(run.len) && cork.splice(target, &self.pipe.0, run) {
                return 0;
            }
            // The pipe may not be empty.
            self.ledger.is_closed = true;
            return cork.send(target, self.slot(slot), run);
        }
        sender.send(target, self.slot(slot), &[run])
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        LENDERS.fetch_sub(1, Relaxed);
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
        let slot = ledger.begin_run();
        for psn in first..first + 64 {
            // The PSNs wrap on the way.
            ledger.note(
                &Header::new(Service::Rc, Qpn::new(2), Psn::new(0xff_ff00) + psn, body),
                1024,
            );
        }
        slot.filter(|&slot| ledger.lend(slot))
    }

    #[test]
    fn a_slot_is_free_once_a_window_has_followed_it_the_same_way() {
        let ledger = &mut Ledger::default();
        assert_eq!(lend(ledger, RESPONSE, 0), Some(0));
        let slots: Vec<_> = (0..40).map(|run| lend(ledger, SEND, 64 * run)).collect();
        assert_eq!(slots, Vec::from_iter((1..=17).cycle().take(40).map(Some)));
    }

    #[test]
    fn repairs_free_nothing_and_going_back_ends_the_lending() {
        let ledger = &mut Ledger::default();
        (0..16).for_each(|run| _ = lend(ledger, SEND, 64 * run));
        assert_eq!(lend(ledger, SEND, 64 * 16 - 2), Some(16));
        assert_eq!(lend(ledger, SEND, 64 * 17), Some(17));
        assert_eq!(lend(ledger, SEND, 64 * 10), None);
        assert_eq!(lend(ledger, SEND, 64 * 18), None);
    }
}
