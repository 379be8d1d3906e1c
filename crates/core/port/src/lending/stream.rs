//! Lending to TCP, whose peer says how far it has read.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::pipe::{self, SpliceFlags};
use softverbs_os::signals::without_sigpipe;
use softverbs_proto::iwarp::Positions;

use super::{Lender, Pages};

/// A slot holds all that a stream sends at once.
const SLOT_BYTES: usize = 292 << 10;
/// Where the first begins. The receiver's buffer begins just beyond a page, and AMD's processors copy
/// several times more slowly to an address that is just beyond the source's within a page.
const START: usize = 2 << 10;
const SLOTS: usize = (Pages::LEN - START) / SLOT_BYTES;

pub struct StreamLender {
    pages: Pages,
    /// For each slot, how far the peer must have read.
    free_at: [usize; SLOTS],
    /// The part of the stream that is in the pipe, for which the socket has had no room.
    queued: std::ops::Range<usize>,
    is_closed: bool,
}

impl Lender for StreamLender {
    fn new() -> Option<Box<Self>> {
        let pages = Pages::new(SLOT_BYTES)?;
        Some(Box::new(Self { pages, free_at: [0; SLOTS], queued: 0..0, is_closed: false }))
    }

    fn is_closed(&self) -> bool {
        self.is_closed
    }
}

impl StreamLender {
    /// Returns how many of the stream's next `bytes` the socket has taken, or `None` if they must be copied.
    pub fn send(&mut self, socket: BorrowedFd<'_>, bytes: &[u8], at: Positions) -> Option<usize> {
        if self.queued.is_empty() {
            let slot = self.free_at.iter().position(|&free_at| free_at <= at.read)?;
            let bytes = &bytes[..bytes.len().min(SLOT_BYTES)];
            self.pages.fill(START + slot * SLOT_BYTES, bytes);
            self.is_closed |= !self.pages.queue(START + slot * SLOT_BYTES, bytes.len());
            (self.free_at[slot], self.queued) =
                (at.sent + bytes.len(), at.sent..at.sent + bytes.len());
        }
        // What is in the pipe may have been copied meanwhile.
        self.is_closed |= self.queued.start != at.sent || self.queued.len() > bytes.len();
        if self.is_closed {
            return None;
        }
        let len = self.queued.len();
        let splice =
            || pipe::splice(&self.pages.reader, None, socket, None, len, SpliceFlags::NONBLOCK);
        let taken = match without_sigpipe(splice) {
            Ok(taken) => Some(taken),
            Err(Errno::AGAIN | Errno::INTR) => Some(0),
            Err(_) => None,
        };
        (self.queued.start, self.is_closed) = (at.sent + taken.unwrap_or(0), taken.is_none());
        taken
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn what_is_lent_stays_as_it_was_until_it_has_been_read() {
        let Some(mut lender) = StreamLender::new() else { return };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut receiver, _) = listener.accept().unwrap();
        sender.set_nonblocking(true).unwrap();
        let stream = Vec::from_iter((0..251).cycle().take(12 << 20));
        let (mut at, mut arrived) = (Positions { sent: 0, read: 0 }, vec![0; 100_000]);
        while at.read < stream.len() {
            let bytes = &stream[at.sent..stream.len().min(at.sent + 300_001)];
            if !bytes.is_empty() {
                let lent = lender.send(sender.as_fd(), bytes, at);
                at.sent += lent.unwrap_or_else(|| sender.write(bytes).unwrap_or(0));
            }
            let len = receiver.read(&mut arrived).unwrap();
            assert!(arrived[..len] == stream[at.read..][..len]);
            at.read += len;
        }
        assert!(!lender.is_closed());
    }
}
