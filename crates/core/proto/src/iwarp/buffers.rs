//! The bytes on their way to and from TCP. Both buffers grow with the traffic and are reused.

use softverbs_wire::iwarp::{Cause, Framing, Header};

use crate::verbs::KeyError;

/// The most payload in a segment that we send: the largest power of two that an FPDU holds.
pub(super) const SEGMENT: u32 = 32 << 10;
/// How much goes to or comes from TCP at once. More would fall out of the processor's cache.
const BATCH: usize = 256 << 10;
const FIRST_READ: usize = 4 << 10;

/// The connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closed {
    Orderly,
    Broken,
}

/// A TCP connection that never blocks: both calls return 0 instead.
pub trait Pipe {
    fn send(&mut self, bytes: &[u8]) -> Result<usize, Closed>;

    fn receive(&mut self, into: &mut [u8]) -> Result<usize, Closed>;
}

/// Whole FPDUs, of which `sent..end` are still to be taken by TCP.
#[derive(Debug)]
pub(super) struct SendBuffer {
    framing: Framing,
    bytes: Vec<u8>,
    sent: usize,
    end: usize,
    total: usize,
}

impl SendBuffer {
    pub const fn new(framing: Framing) -> Self {
        Self { framing, bytes: Vec::new(), sent: 0, end: 0, total: 0 }
    }

    /// How much TCP has ever taken. It wraps.
    pub const fn total(&self) -> usize {
        self.total
    }

    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..self.end]
    }

    pub const fn is_empty(&self) -> bool {
        self.end == 0
    }

    pub const fn has_room(&self) -> bool {
        self.end < BATCH
    }

    /// Adds a segment with `len` bytes of payload that `fill` supplies, or changes nothing.
    #[inline]
    pub fn push_with(
        &mut self,
        header: Header,
        len: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), KeyError>,
    ) -> Result<(), KeyError> {
        let ulpdu_len = header.size() + len as usize;
        let end = self.end + self.framing.wire_len(ulpdu_len);
        if self.bytes.len() < end {
            self.bytes.resize(end, 0);
        }
        let fpdu = &mut self.bytes[self.end..end];
        fill(header.write(Framing::ulpdu(fpdu, ulpdu_len)))?;
        self.framing.seal(fpdu, ulpdu_len);
        self.end = end;
        Ok(())
    }

    #[inline]
    pub fn push(&mut self, header: Header, payload: &[u8]) {
        let pushed = self.push_with(header, payload.len() as u32, |into| {
            into.copy_from_slice(payload);
            Ok(())
        });
        debug_assert!(pushed.is_ok());
    }

    /// Returns whether TCP has now taken everything.
    #[inline]
    pub fn drain(&mut self, pipe: &mut impl Pipe) -> Result<bool, Closed> {
        if self.sent < self.end {
            let len = pipe.send(self.unsent())?;
            (self.sent, self.total) = (self.sent + len, self.total.wrapping_add(len));
        }
        if self.sent == self.end {
            self.clear();
        }
        Ok(self.is_empty())
    }

    pub const fn clear(&mut self) {
        (self.sent, self.end) = (0, 0);
    }
}

/// What has arrived, of which `start..end` is still to be acted on. No byte of an FPDU is placed
/// before all of it is here and its CRC is right.
#[derive(Debug)]
pub(super) struct ReceiveBuffer {
    framing: Framing,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl ReceiveBuffer {
    pub const fn new(framing: Framing) -> Self {
        Self { framing, bytes: Vec::new(), start: 0, end: 0 }
    }

    /// Reads once, and returns whether anything came.
    #[inline]
    pub fn fill(&mut self, pipe: &mut impl Pipe) -> Result<bool, Closed> {
        if self.end == self.bytes.len() && self.end < BATCH {
            self.bytes.resize((self.end * 4).max(FIRST_READ), 0);
        }
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let len = pipe.receive(&mut self.bytes[self.end..])?;
        self.end += len;
        Ok(len > 0)
    }

    #[inline]
    pub fn next_ulpdu(&mut self) -> Result<Option<&[u8]>, Cause> {
        let opened = self.framing.open(&mut self.bytes[self.start..self.end])?;
        Ok(opened.map(|(ulpdu, len)| {
            self.start += len;
            ulpdu
        }))
    }

    pub const fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub const fn clear(&mut self) {
        (self.start, self.end) = (0, 0);
    }
}
