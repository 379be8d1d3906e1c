//! Sending: by copying into Data, or by offering the program's buffer in a SrcAvail.

use std::io::IoSlice;

use rustix::io::Errno;
use softverbs::{Buffer, RemoteRegion};

use super::redirect::Phase;
use super::{Connection, Output, copy};
use crate::credits::Purpose;
use crate::wire::{HEADER_LEN, Message, SRC_AVAIL_LEN, Violation};

/// In the combined mode, a SrcAvail carries the start of its buffer.
const INLINE_LEN: usize = 64;
/// How many free buffers make a stream writable.
const WRITABLE: usize = 4;
/// After an offer that was not taken up, this much is copied before the next.
const BACK_OFF: usize = 8 << 20;

/// A Data that waits for credits. Its buffer has room for the header.
pub(super) struct Queued {
    pub buffer: Buffer,
    pub message: Message,
}

impl Queued {
    /// An urgent byte ends its message.
    pub fn room(&self, message_size: usize) -> usize {
        if self.message == Message::Urgent { 0 } else { message_size - self.buffer.len() }
    }
}

/// A SrcAvail whose buffer the program has not got back.
#[derive(Default)]
struct Offer {
    taken: usize,
    left: usize,
    is_refused: bool,
    /// Whether a SrcAvailCancel is wanted, and whether it has been sent.
    is_cancelled: bool,
    has_sent_cancel: bool,
}

impl Offer {
    fn is_open(&self) -> bool {
        self.left > 0 && !self.is_refused
    }
}

#[derive(Default)]
pub(super) struct Source {
    threshold: usize,
    back_off: usize,
    offer: Option<Offer>,
}

impl Source {
    pub fn new(threshold: usize) -> Self {
        Self { threshold, back_off: 0, offer: None }
    }

    /// Whether the stream must wait for an offer's end.
    pub fn is_busy(&self) -> bool {
        self.offer.is_some()
    }

    fn open_offer(&mut self) -> Result<&mut Offer, Violation> {
        let offer = self.offer.as_mut().filter(|offer| offer.is_open());
        offer.ok_or(Violation("it answers a SrcAvail that was not sent"))
    }

    pub fn on_send_sm(&mut self) -> Result<(), Violation> {
        self.open_offer().map(|offer| offer.is_refused = true)
    }

    pub fn on_read(&mut self, len: u32) -> Result<(), Violation> {
        let (offer, too_much) = (self.open_offer()?, Violation("it read more than was offered"));
        offer.left = offer.left.checked_sub(len as usize).ok_or(too_much)?;
        offer.taken += len as usize;
        Ok(())
    }

    pub fn next_request(&mut self) -> Option<Message> {
        let offer = self.open_offer().ok().filter(|offer| offer.is_cancelled)?;
        (!std::mem::replace(&mut offer.has_sent_cancel, true)).then_some(Message::SrcAvailCancel)
    }
}

impl Connection {
    /// Why no write can succeed, if that is so.
    fn write_error(&self) -> Option<Errno> {
        match &self.failure {
            Some(failure) if !self.has_dis_conn && !self.has_reported => Some(failure.errno),
            Some(_) => Some(Errno::PIPE),
            None => (self.output != Output::Open).then_some(Errno::PIPE),
        }
    }

    fn payload_size(&self) -> usize {
        self.message_size.saturating_sub(HEADER_LEN)
    }

    /// Whether a write of some length would not have to wait.
    pub fn is_writable(&self) -> bool {
        self.write_error().is_some() || self.room() >= (WRITABLE * self.payload_size()).max(1)
    }

    /// How many bytes a write is sure to take.
    pub fn room(&self) -> usize {
        let is_open = !self.source.is_busy() && !self.is_output_shut() && !self.is_leaving();
        let link = self.link.as_ref().filter(|_| is_open);
        let in_last = self.outbox.back().map_or(0, |last| last.room(self.message_size));
        link.map_or(0, |link| link.spare.len() * self.payload_size() + in_last)
    }

    /// How many bytes have been written and not yet sent.
    pub fn queued(&self) -> usize {
        self.outbox.iter().map(|queued| queued.buffer.len() - HEADER_LEN).sum()
    }

    /// Copies as much as there is room for.
    pub fn write(&mut self, data: &[IoSlice<'_>]) -> Result<usize, Errno> {
        let wanted: usize = data.iter().map(|part| part.len()).sum();
        if let Some(errno) = self.write_error() {
            let vanishes = !self.is_output_shut() && std::mem::take(&mut self.swallows_write);
            self.has_reported |= errno != Errno::PIPE;
            return if vanishes { Ok(wanted.min(self.message_size)) } else { Err(errno) };
        }
        // Only a handshake tells how long a message may be.
        if self.message_size == 0 || self.source.is_busy() {
            return Err(Errno::AGAIN);
        }
        self.has_written = true;
        let mut total = 0;
        'parts: for mut part in data.iter().map(|part| &part[..]) {
            while !part.is_empty() {
                let len = self.append(part);
                if len == 0 {
                    break 'parts;
                }
                (part, total) = (&part[len..], total + len);
                // The peer can start on a full message while the next is being copied.
                if !part.is_empty() {
                    self.transmit();
                }
            }
        }
        self.source.back_off = self.source.back_off.saturating_sub(total);
        self.transmit();
        if total == 0 && wanted > 0 {
            if self.write_error().is_some() { self.write(data) } else { Err(Errno::AGAIN) }
        } else {
            Ok(total)
        }
    }

    /// Writes an urgent byte. Returns whether there was room.
    pub fn write_urgent(&mut self, byte: u8) -> bool {
        if self.room() == 0 || self.append(&[byte]) == 0 {
            return false;
        }
        self.outbox.back_mut().into_iter().for_each(|last| last.message = Message::Urgent);
        self.transmit();
        true
    }

    /// Small writes that wait for credits share a message.
    fn append(&mut self, bytes: &[u8]) -> usize {
        if self.outbox.back().is_none_or(|last| last.room(self.message_size) == 0) {
            let Some(mut buffer) = self.link.as_mut().and_then(|it| it.spare.pop()) else {
                return 0;
            };
            buffer.set_len(HEADER_LEN);
            self.outbox.push_back(Queued { buffer, message: Message::Data });
        }
        let Some(Queued { buffer, .. }) = self.outbox.back_mut() else { return 0 };
        let filled = buffer.len();
        buffer.set_len(self.message_size.min(filled + bytes.len()));
        copy(bytes, &mut buffer[filled..])
    }

    /// Whether a buffer of this length should be offered now.
    pub fn would_offer(&self, len: usize) -> bool {
        len >= self.source.threshold
            && self.source.back_off == 0
            && self.room() > 0
            && self.outbox.is_empty()
            && self.phase == Phase::Settled
            && self.link.as_ref().is_some_and(|link| link.may_send(Purpose::Payload))
    }

    /// Offers `data`, which `region` opens to the peer. Ask [`Self::would_offer`] first.
    pub fn start_offer(&mut self, data: &[u8], region: RemoteRegion) {
        let Some(link) = &mut self.link else { return };
        let Some(mut buffer) = link.spare.pop() else { return };
        buffer.set_len(self.message_size.min(SRC_AVAIL_LEN + INLINE_LEN));
        let taken = copy(data, &mut buffer[SRC_AVAIL_LEN..]);
        self.has_written = true;
        self.source.offer = Some(Offer { taken, left: data.len() - taken, ..Offer::default() });
        if let Err(failure) = link.send(Message::SrcAvail(region), buffer) {
            self.fail(failure);
        }
    }

    /// How much the peer has taken, while it may still take more.
    pub fn offer_progress(&self) -> Option<usize> {
        let offer = self.source.offer.as_ref().filter(|it| it.is_open() && self.link.is_some());
        offer.map(|offer| offer.taken)
    }

    pub fn cancel_offer(&mut self) {
        self.source.offer.iter_mut().for_each(|offer| offer.is_cancelled = true);
        self.transmit();
    }

    /// Returns how much of the buffer has been sent.
    pub fn finish_offer(&mut self) -> usize {
        let Some(offer) = self.source.offer.take() else { return 0 };
        if offer.is_refused {
            self.source.back_off = BACK_OFF;
        }
        self.transmit();
        offer.taken
    }
}
