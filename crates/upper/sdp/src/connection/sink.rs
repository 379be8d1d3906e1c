//! Receiving: Data, and the Reads that a SrcAvail invites.

use std::collections::VecDeque;
use std::io::IoSliceMut;

use softverbs::{Buffer, Payload, RemoteRegion, Work};

use super::{Connection, copy};
use crate::link::Failure;
use crate::wire::Message;

/// The length of the bounce buffer that RDMA Reads fill when the program's own cannot be
/// registered.
const BOUNCE_LEN: usize = 256 << 10;

/// The most unread input that is copied out of the receive buffers. It is more than a sender's own
/// buffers and its relay's socket can hold.
const MAX_COPIED: usize = 8 << 20;
/// What a copy is charged beyond its bytes, so that short ones cannot take much more.
const COPY_COST: usize = 64;
/// With this many receives unread, a reader that waits for more input frees them.
const MAX_HELD_RECEIVES: usize = 4;

/// Unread bytes. A buffer's range is what is unread of it.
enum Bytes {
    Receive(Buffer),
    Bounce(Buffer),
    Copied(VecDeque<u8>),
}

struct Chunk {
    bytes: Bytes,
    /// Whether the last byte is urgent.
    is_urgent: bool,
}

impl Chunk {
    fn unread(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Receive(buffer) | Bytes::Bounce(buffer) => buffer,
            // Nothing is ever added, so the bytes do not wrap.
            Bytes::Copied(bytes) => bytes.as_slices().0,
        }
    }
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
    /// The part of the source's SrcAvail that has not been read.
    advert: Option<RemoteRegion>,
    is_cancelled: bool,
    reading: Reading,
    bounce: Option<Buffer>,
    /// Bytes that have been read and not yet reported in an RdmaRdCompl.
    unreported: u32,
    owes_send_sm: bool,
    /// Whether bytes have come since [`Connection::take_new_input`].
    has_new_input: bool,
    /// Whether urgent data has ever come.
    has_urgent: bool,
    /// Whether the peer has asked that its stream be taken at once.
    pub makes_room: bool,
    /// What the copies in the inbox are charged.
    copied: usize,
    /// How many bytes make it readable.
    low_water: usize,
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

    pub fn on_data(&mut self, buffer: Buffer, is_urgent: bool) {
        self.inbox.push_back(Chunk { bytes: Bytes::Receive(buffer), is_urgent });
        (self.has_new_input, self.has_urgent) = (true, self.has_urgent || is_urgent);
    }

    /// Whether the source is owed nothing, and no Read is under way.
    pub fn is_quiet(&self) -> bool {
        !self.is_reading() && self.unreported == 0 && !self.owes_send_sm
    }

    /// The source will send the rest of its offer again, by another connection.
    pub fn forget_advert(&mut self) {
        self.advert = None;
    }

    pub fn on_advert(&mut self, region: RemoteRegion, inline: usize) {
        self.advert = region.slice(inline as u64, region.len() - inline as u64);
        (self.is_cancelled, self.has_new_input) = (false, true);
    }

    /// It may have crossed our last RdmaRdCompl, and then means nothing.
    pub fn on_cancel(&mut self) {
        self.is_cancelled = true;
        if !self.is_reading() && self.advert.take().is_some() {
            self.owes_send_sm = true;
        }
    }

    pub fn on_read(&mut self, bounce: Option<Buffer>) {
        let (Reading::Pending(len), Some(advert)) = (self.reading, self.advert) else { return };
        self.unreported = self.unreported.saturating_add(len);
        let rest = advert.slice(len.into(), advert.len() - u64::from(len));
        self.advert = rest.filter(|rest| !rest.is_empty());
        self.reading = if bounce.is_some() { Reading::No } else { Reading::Placed(len) };
        self.has_new_input |= bounce.is_some();
        let chunk = |buffer| Chunk { bytes: Bytes::Bounce(buffer), is_urgent: false };
        self.inbox.extend(bounce.map(chunk));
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
        (self.advert, self.copied) = (None, 0);
    }
}

impl Connection {
    /// The pieces of the input that are unread, and whether each ends in an urgent byte.
    pub fn unread(&self) -> impl Iterator<Item = (&[u8], bool)> {
        self.sink.inbox.iter().map(|chunk| (chunk.unread(), chunk.is_urgent))
    }

    /// Adds input that another process has received.
    pub fn add_input(&mut self, bytes: Vec<u8>, is_urgent: bool) {
        self.sink.copied += bytes.len() + COPY_COST;
        self.sink.inbox.push_back(Chunk { bytes: Bytes::Copied(bytes.into()), is_urgent });
    }

    /// Copies input out of the receive buffers, up to a `limit` on all copies, and posts them again.
    pub(super) fn free_receives(&mut self, limit: usize) -> Result<(), Failure> {
        let Sink { inbox, copied, .. } = &mut self.sink;
        // Copies are made in order, so only a few chunks follow the last.
        let is_copy = |chunk: &Chunk| matches!(chunk.bytes, Bytes::Copied(_));
        let first = inbox.iter().rposition(is_copy).map_or(0, |last| last + 1);
        for chunk in inbox.range_mut(first..).filter(|it| matches!(it.bytes, Bytes::Receive(_))) {
            if *copied >= limit {
                break;
            }
            *copied += chunk.unread().len() + COPY_COST;
            let copy = Bytes::Copied(chunk.unread().to_vec().into());
            if let (Bytes::Receive(buffer), Some(link)) =
                (std::mem::replace(&mut chunk.bytes, copy), &mut self.link)
            {
                link.post_receive(buffer)?;
            }
        }
        Ok(())
    }

    /// Frees the receives if the peer has asked for that, or they hold less than a reader needs.
    pub(super) fn make_room(&mut self) -> Result<(), Failure> {
        let is_wanted = self.sink.makes_room || self.holds_receives_below(self.sink.low_water);
        if is_wanted { self.free_receives(MAX_COPIED) } else { Ok(()) }
    }

    fn holds_receives_below(&self, len: usize) -> bool {
        len > 1 && self.sink.inbox.len() >= MAX_HELD_RECEIVES && self.available() < len
    }

    /// A reader leaves the input unread until there are `len` bytes. Short messages must then not
    /// use up the credits.
    pub fn await_input(&mut self, len: usize) {
        if self.holds_receives_below(len) {
            match self.free_receives(MAX_COPIED) {
                Ok(()) => self.transmit(),
                Err(failure) => self.fail(failure),
            }
        }
    }

    pub fn set_low_water(&mut self, len: usize) {
        self.sink.low_water = len.min(MAX_COPIED / COPY_COST / 2);
        self.await_input(self.sink.low_water);
    }

    /// Whether there are at least `len` bytes, or as many as there will ever be.
    pub fn has_input(&self, len: usize) -> bool {
        let is_full = self.sink.copied >= MAX_COPIED;
        len <= 1 || self.ending().is_some() || is_full || self.available() >= len
    }

    pub fn low_water(&self) -> usize {
        self.sink.low_water
    }

    pub fn has_urgent(&self) -> bool {
        self.sink.has_urgent
    }

    /// How many bytes can be read at once.
    pub fn available(&self) -> usize {
        self.sink.inbox.iter().map(|chunk| chunk.unread().len()).sum()
    }

    /// Whether a read would get anywhere.
    pub fn is_readable(&self) -> bool {
        (!self.sink.inbox.is_empty() && self.has_input(self.sink.low_water))
            || self.readable_advert().is_some()
            || self.end_of_input().is_some()
    }

    pub fn take_new_input(&mut self) -> bool {
        std::mem::take(&mut self.sink.has_new_input)
    }

    /// Copies bytes out, and leaves them unread.
    pub fn peek(&self, into: &mut [IoSliceMut<'_>]) -> usize {
        let mut chunks = self.sink.inbox.iter().map(Chunk::unread);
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
        while let Some(chunk) = self.sink.inbox.front_mut().filter(|_| len > 0) {
            let (taken, is_whole) = (len.min(chunk.unread().len()), len >= chunk.unread().len());
            len -= taken;
            match &mut chunk.bytes {
                Bytes::Receive(buffer) | Bytes::Bounce(buffer) => {
                    let range = buffer.range();
                    buffer.set_range(range.start + taken..range.end);
                }
                Bytes::Copied(bytes) => {
                    bytes.drain(..taken);
                    self.sink.copied -= taken + if is_whole { COPY_COST } else { 0 };
                }
            }
            match (self.sink.inbox.pop_front_if(|_| is_whole).map(|it| it.bytes), &mut self.link) {
                (Some(Bytes::Bounce(buffer)), _) => self.sink.bounce = Some(buffer),
                (Some(Bytes::Receive(buffer)), Some(link)) => {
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

    /// Starts to read the next `len` bytes of the advertised buffer, which must have that many.
    pub fn start_read(&mut self, into: Payload, len: usize) {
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
        // If the bounce buffer stays full, the source cancels its SrcAvail and sends Data.
        if self.sink.inbox.iter().any(|chunk| matches!(chunk.bytes, Bytes::Bounce(_))) {
            return;
        }
        let new = || link.qp.domain().create_buffer(BOUNCE_LEN);
        match self.sink.bounce.take().map_or_else(new, Ok) {
            Ok(mut buffer) => {
                let len = BOUNCE_LEN.min(advert.len() as usize);
                buffer.set_len(len);
                self.start_read(buffer.into(), len);
            }
            Err(_) => {
                self.sink.on_cancel();
                self.transmit();
            }
        }
    }

    /// How many bytes a Read has put in a program's buffer, once the device has let go of that.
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
