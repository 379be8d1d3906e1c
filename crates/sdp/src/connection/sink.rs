//! Receiving: Data, and the Reads that a SrcAvail invites.

use std::collections::VecDeque;
use std::io::IoSliceMut;

use softverbs::{Buffer, Payload, RemoteRegion, SharedRegion, Work};

use super::{Connection, copy};
use crate::wire::Message;

/// The buffer that Reads land in when the program's own cannot be lent.
const LANDING_LEN: usize = 256 << 10;

struct Chunk {
    /// Its range is what is unread.
    buffer: Buffer,
    is_landing: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Reading {
    #[default]
    No,
    /// So many bytes are on their way.
    Pending(u32),
    /// They are in a program's buffer, and its call has yet to learn of it.
    Placed(u32),
}

#[derive(Default)]
pub(super) struct Sink {
    inbox: VecDeque<Chunk>,
    /// What is left of the source's buffer.
    advert: Option<RemoteRegion>,
    is_cancelled: bool,
    reading: Reading,
    landing: Option<Buffer>,
    /// What the source has yet to be told.
    unreported: u32,
    owes_send_sm: bool,
    /// Whether bytes have come since [`Connection::take_news`].
    has_news: bool,
}

impl Sink {
    pub fn has_advert(&self) -> bool {
        self.advert.is_some()
    }

    /// Whether any of the stream is here, or on offer.
    pub fn has_bytes(&self) -> bool {
        !self.inbox.is_empty() || self.has_advert()
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.reading, Reading::Pending(_))
    }

    pub fn on_data(&mut self, buffer: Buffer) {
        self.inbox.push_back(Chunk { buffer, is_landing: false });
        self.has_news = true;
    }

    pub fn on_advert(&mut self, region: RemoteRegion, inline: usize) {
        self.advert = region.slice(inline as u64, region.len() - inline as u64);
        (self.is_cancelled, self.has_news) = (false, true);
    }

    /// It may have crossed our last RdmaRdCompl, and then means nothing.
    pub fn on_cancel(&mut self) {
        self.is_cancelled = true;
        if !self.is_reading() && self.advert.take().is_some() {
            self.owes_send_sm = true;
        }
    }

    pub fn on_read(&mut self, landing: Option<Buffer>) {
        let (Reading::Pending(len), Some(advert)) = (self.reading, self.advert) else { return };
        self.unreported = self.unreported.saturating_add(len);
        let rest = advert.slice(len.into(), advert.len() - u64::from(len));
        self.advert = rest.filter(|rest| !rest.is_empty());
        self.reading = if landing.is_some() { Reading::No } else { Reading::Placed(len) };
        self.has_news |= landing.is_some();
        self.inbox.extend(landing.map(|buffer| Chunk { buffer, is_landing: true }));
        if self.is_cancelled {
            self.on_cancel();
        }
    }

    pub fn next_answer(&mut self) -> Option<Message> {
        match std::mem::take(&mut self.unreported) {
            0 => std::mem::take(&mut self.owes_send_sm).then_some(Message::SendSm),
            len => Some(Message::RdmaRdCompl(len)),
        }
    }

    pub fn on_failure(&mut self) {
        self.advert = None;
        if self.is_reading() {
            self.reading = Reading::No;
        }
    }

    pub fn discard(&mut self) {
        self.inbox.clear();
        self.advert = None;
    }
}

impl Connection {
    /// The oldest bytes that are unread.
    pub fn front(&self) -> Option<&[u8]> {
        self.sink.inbox.front().map(|chunk| &chunk.buffer[..])
    }

    /// How many bytes can be read at once.
    pub fn available(&self) -> usize {
        self.sink.inbox.iter().map(|chunk| chunk.buffer.len()).sum()
    }

    /// Whether a read would get anywhere.
    pub fn is_readable(&self) -> bool {
        !self.sink.inbox.is_empty()
            || self.readable_advert().is_some()
            || self.end_of_input().is_some()
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.sink.has_news)
    }

    /// Copies bytes out, and leaves them unread.
    pub fn peek(&self, into: &mut [IoSliceMut<'_>]) -> usize {
        let mut chunks = self.sink.inbox.iter().map(|chunk| &chunk.buffer[..]);
        let (mut chunk, mut total): (&[u8], _) = (&[], 0);
        for mut part in into.iter_mut().map(|part| &mut part[..]) {
            while !part.is_empty() {
                if chunk.is_empty() {
                    let Some(next) = chunks.next() else { return total };
                    chunk = next;
                }
                let len = copy(chunk, part);
                (chunk, part, total) = (&chunk[len..], &mut part[len..], total + len);
            }
        }
        total
    }

    /// Counts bytes as read, and gives the peer the room.
    pub fn consume(&mut self, mut len: usize) {
        while let Some(Chunk { buffer, .. }) = self.sink.inbox.front_mut().filter(|_| len > 0) {
            if len < buffer.len() {
                let range = buffer.range();
                buffer.set_range(range.start + len..range.end);
                break;
            }
            len -= buffer.len();
            match (self.sink.inbox.pop_front(), &mut self.link) {
                (Some(Chunk { buffer, is_landing: true }), _) => self.sink.landing = Some(buffer),
                (Some(Chunk { buffer, .. }), Some(link)) => {
                    if let Err(error) = link.post_receive(buffer) {
                        self.fail(error.into());
                    }
                }
                _ => {}
            }
        }
        self.transmit();
    }

    fn readable_advert(&self) -> Option<RemoteRegion> {
        self.sink.advert.filter(|_| self.sink.reading == Reading::No)
    }

    /// How many bytes a Read could put straight into a program's buffer now.
    pub fn on_offer(&self) -> usize {
        let advert = self.readable_advert().filter(|_| self.sink.inbox.is_empty());
        advert.map_or(0, |advert| advert.len() as usize)
    }

    fn start_read(&mut self, into: Payload, len: usize) {
        let from = self.sink.advert.and_then(|advert| advert.slice(0, len as u64));
        let (Some(link), Some(from)) = (&mut self.link, from) else { return };
        self.sink.reading = Reading::Pending(len as u32);
        if let Err(failure) = link.post(Work::read(into, from)) {
            self.fail(failure);
        }
    }

    /// Starts to read what is on offer into a buffer of ours, if that is free.
    pub fn prefetch(&mut self) {
        let (Some(link), Some(advert)) = (&self.link, self.readable_advert()) else { return };
        if self.sink.inbox.iter().any(|chunk| chunk.is_landing) {
            return;
        }
        let new = || link.qp.domain().create_buffer(LANDING_LEN);
        match self.sink.landing.take().map_or_else(new, Ok) {
            Ok(mut buffer) => {
                let len = LANDING_LEN.min(advert.len() as usize);
                buffer.set_len(len);
                self.start_read(buffer.into(), len);
            }
            Err(_) => {
                self.sink.on_cancel();
                self.transmit();
            }
        }
    }

    /// Starts to fill a program's buffer, which is no longer than [`Self::on_offer`].
    pub fn start_direct_read(&mut self, into: SharedRegion) {
        let len = into.len();
        self.start_read(into.into(), len);
    }

    /// How many bytes that has placed, once the device has let go of the buffer.
    pub fn finish_direct_read(&mut self) -> Option<usize> {
        match self.sink.reading {
            Reading::Pending(_) => None,
            Reading::No => Some(0),
            Reading::Placed(len) => {
                self.sink.reading = Reading::No;
                Some(len as usize)
            }
        }
    }
}
