//! The memory of a connection: two rings of bytes, and the tables that the peer fills in.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rustix::io::Errno;
use softverbs_engine::verbs::{Access, Sge};
use softverbs_engine::{Buffer, Pd};

use crate::error::Result;
use crate::wire::{ByteOrder, IomapEntry, RemoteBuffer};

fn span(buffer: &Buffer, offset: usize, len: usize) -> RemoteBuffer {
    let Sge { addr, len, lkey } = buffer.sge(offset, len);
    RemoteBuffer { addr, key: lkey, len }
}

/// What the peer writes the stream into. It is offered a half at a time, as the halves are read.
pub struct ReceiveRing {
    buffer: Buffer,
    half: u64,
    /// Positions in the stream.
    read: u64,
    arrived: u64,
    offered: u64,
}

impl ReceiveRing {
    /// The first half is offered in the connection's private data.
    pub fn new(pd: &Arc<Pd>, len: u32) -> Result<Self> {
        let (buffer, half) = (pd.alloc_buffer(len as usize, Access::REMOTE_WRITE)?, len / 2);
        Ok(Self { buffer, half: half.into(), read: 0, arrived: 0, offered: half.into() })
    }

    /// The half that holds this position of the stream.
    pub fn half_at(&self, position: u64) -> RemoteBuffer {
        span(&self.buffer, (position / self.half % 2 * self.half) as usize, self.half as usize)
    }

    /// The next half and its number, if it is free.
    pub fn offer(&mut self) -> Option<(u64, RemoteBuffer)> {
        let start = self.offered;
        (start - self.read <= self.half).then(|| {
            self.offered += self.half;
            (start / self.half, self.half_at(start))
        })
    }

    pub fn on_arrival(&mut self, len: u32) -> Result<()> {
        if u64::from(len) > self.offered - self.arrived {
            return Err(Errno::PROTO.into());
        }
        self.arrived += u64::from(len);
        Ok(())
    }

    pub fn unread(&self) -> usize {
        (self.arrived - self.read) as usize
    }

    /// Copies unread bytes, beginning after `skip` of them.
    pub fn peek(&self, skip: usize, into: &mut [u8]) -> Result<usize> {
        let len = into.len().min(self.unread().saturating_sub(skip));
        let size = 2 * self.half as usize;
        let start = ((self.read + skip as u64) % size as u64) as usize;
        let (before_wrap, after_wrap) = into[..len].split_at_mut(len.min(size - start));
        self.buffer.read(start, before_wrap)?;
        self.buffer.read(0, after_wrap)?;
        Ok(len)
    }

    pub fn consume(&mut self, len: usize) {
        self.read += len as u64;
    }
}

/// Holds data from when the program sends it until the peer has it.
pub struct SendRing {
    buffer: Buffer,
    size: usize,
    next: usize,
    used: usize,
}

impl SendRing {
    pub fn new(pd: &Arc<Pd>, len: u32) -> Result<Self> {
        let size = len as usize;
        Ok(Self { buffer: pd.alloc_buffer(size, Access::empty())?, size, next: 0, used: 0 })
    }

    pub fn room(&self) -> usize {
        self.size - self.used
    }

    /// Takes as much of `data` as fits in one piece.
    pub fn put(&mut self, data: &[u8]) -> Result<Sge> {
        if self.used == 0 {
            // The start of the ring is likely to be cached, and has the most contiguous room.
            self.next = 0;
        }
        let (start, len) = (self.next, data.len().min(self.room()).min(self.size - self.next));
        self.buffer.write(start, &data[..len])?;
        (self.next, self.used) = ((start + len) % self.size, self.used + len);
        Ok(self.buffer.sge(start, len))
    }

    /// Frees the oldest bytes.
    pub fn release(&mut self, len: usize) {
        self.used -= len;
    }
}

/// Where the peer advertises its receive buffers and its mappings.
pub struct Tables {
    buffer: Buffer,
    iomap_size: u32,
    next_advert: usize,
}

impl Tables {
    /// librdmacm assumes this many.
    pub const ADVERTS: usize = 2;
    const IOMAP_AT: usize = Self::ADVERTS * RemoteBuffer::LEN;

    pub fn new(pd: &Arc<Pd>, iomap_size: u32) -> Result<Self> {
        let len = Self::IOMAP_AT + iomap_size as usize * IomapEntry::LEN;
        // The buffer in the private data counts as entry 0.
        Ok(Self { buffer: pd.alloc_buffer(len, Access::REMOTE_WRITE)?, iomap_size, next_advert: 1 })
    }

    pub fn adverts(&self) -> RemoteBuffer {
        span(&self.buffer, 0, Self::ADVERTS)
    }

    /// Empties the next entry, if it is filled. The peer refills it only once we have used it.
    pub fn take_advert(&mut self) -> Result<Option<RemoteBuffer>> {
        let (at, mut bytes) = (self.next_advert * RemoteBuffer::LEN, [0; RemoteBuffer::LEN]);
        // The entry may be arriving now. Its last word is stored last.
        self.buffer.read(at + 8, &mut bytes[8..])?;
        fence(Ordering::Acquire);
        self.buffer.read(at, &mut bytes[..8])?;
        let advert = RemoteBuffer::parse(&bytes, ByteOrder::NATIVE).filter(|advert| advert.len > 0);
        if advert.is_some() {
            self.buffer.write(at, &[0; RemoteBuffer::LEN])?;
            self.next_advert = (self.next_advert + 1) % Self::ADVERTS;
        }
        Ok(advert)
    }

    pub fn iomap_entry(&self, index: u32) -> Result<IomapEntry> {
        let mut bytes = [0; IomapEntry::LEN];
        if index >= self.iomap_size {
            return Err(Errno::PROTO.into());
        }
        self.buffer.read(Self::IOMAP_AT + index as usize * IomapEntry::LEN, &mut bytes)?;
        Ok(IomapEntry::parse(&bytes).ok_or(Errno::PROTO)?)
    }
}
