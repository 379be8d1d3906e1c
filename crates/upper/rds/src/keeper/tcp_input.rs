//! What has come by a TCP link. The peer never sends again what TCP has acknowledged, so the input
//! outlives its link, and each byte is at every moment in the socket or in the journal.

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::Shutdown;
use softverbs_os::Fd;
use softverbs_volatile::VolatileSlice;

use super::journal::entries::StreamEntry;
use super::journal::{Journal, MAX_RECORD, Record};
use crate::wire::{self, HEADER_LEN, Header};
use crate::{Result, errno};

/// The record's bytes begin with the argument of `recvmmsg`.
const CALL_LEN: usize = size_of::<libc::mmsghdr>();
const MIN_BUFFER: usize = 256 << 10;
const MAX_BUFFER: usize = MAX_RECORD - CALL_LEN;

/// The socket of a link, which the store keeps open.
pub struct Stream {
    pub socket: Rc<Fd>,
    /// Whether the peer has taken the link, which it shows by sending its congestion map. Before
    /// that Linux may still refuse it, and discard what its TCP has acknowledged.
    pub is_taken: Cell<bool>,
}

impl Stream {
    pub fn new(socket: Rc<Fd>) -> Rc<Self> {
        Rc::new(Self { socket, is_taken: Cell::new(false) })
    }

    /// Ends the link. What has come can still be read, and anything more draws a reset.
    pub fn shut_down(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // What is still unsent must not arrive after what the next link carries. A keeper that
        // panics leaves the socket, with what is unread, to its successor.
        if !std::thread::panicking() {
            let _ = rustix::net::connect_unspec(&self.socket);
        }
    }
}

/// What is known of the generation of the peer that has sent a link's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    Unknown,
    /// A probe has been sent.
    AwaitedUntil(Instant),
    Settled,
}

pub struct Input {
    /// `None` once all has been read.
    stream: Option<Rc<Stream>>,
    pub may_have_more: bool,
    pub generation: Cell<Generation>,
    record: Record<StreamEntry>,
}

impl Input {
    /// `entry` says whose it is.
    pub fn create(journal: &Rc<Journal>, entry: StreamEntry) -> Result<Self> {
        Ok(Self::new(journal.add(entry, CALL_LEN + MIN_BUFFER)?))
    }

    pub fn new(record: Record<StreamEntry>) -> Self {
        let generation = Cell::new(Generation::Unknown);
        let this = Self { stream: None, may_have_more: true, generation, record };
        this.count_read();
        this
    }

    /// Gives it the socket to read.
    pub fn open(&mut self, socket: Rc<Fd>) -> Rc<Stream> {
        self.stream.insert(Stream::new(socket)).clone()
    }

    pub fn has_ended(&self) -> bool {
        self.stream.is_none()
    }

    pub fn entry(&self) -> StreamEntry {
        self.record.get()
    }

    /// Where the bytes that have not been dealt with lie in the record.
    fn pending(&self) -> Range<usize> {
        let StreamEntry { start, end, .. } = self.record.get();
        CALL_LEN + start as usize..CALL_LEN + end as usize
    }

    /// The headers that have been read, each with where its frame ends.
    pub fn headers(&self) -> impl Iterator<Item = Result<(Header, usize)>> {
        let bytes = self.record.bytes().slice(self.pending());
        let read = move |start| {
            let mut header = [0; HEADER_LEN];
            bytes.slice(start..start + HEADER_LEN).copy_to(&mut header);
            header
        };
        wire::headers(bytes.len(), read).map(|header| header.or(Err(Errno::PROTO)))
    }

    /// The first frame, if all of it has been read.
    pub fn frame(&self) -> Result<Option<(Header, VolatileSlice<'_>)>> {
        let bytes = self.record.bytes().slice(self.pending());
        let first = self.headers().next().transpose()?.filter(|&(_, end)| end <= bytes.len());
        Ok(first.map(|(header, end)| (header, bytes.slice(HEADER_LEN..end))))
    }

    /// Records that the first frame has been dealt with.
    pub fn consume(&self, header: &Header) {
        self.record.update(|entry| {
            entry.start += HEADER_LEN as u64 + u64::from(header.len);
            if entry.start == entry.end {
                (entry.start, entry.end) = (0, 0);
            }
        });
    }

    /// Whether nothing more can be read until a frame has been consumed.
    pub fn is_exhausted(&self) -> bool {
        self.has_ended() || self.pending().len() == MAX_BUFFER
    }

    /// Reads once. It fails only if the journal has no room.
    pub fn read(&mut self) -> Result<()> {
        let Some(stream) = self.stream.clone().filter(|_| !self.is_exhausted()) else {
            return Ok(());
        };
        if self.pending().end == self.record.bytes().len() {
            self.make_room()?;
        }
        // The call reports a reset once, ahead of the bytes that came before it.
        let outcome = self.receive(&stream).or_else(|error| match error {
            Errno::AGAIN => Err(error),
            _ => self.receive(&stream),
        });
        match outcome {
            Ok(1..) => stream.is_taken.set(true),
            Err(Errno::AGAIN) => self.may_have_more = false,
            _ => self.stream = None,
        }
        Ok(())
    }

    /// Moves what is pending to a new record, as a move within one could not be taken back.
    fn make_room(&mut self) -> Result<()> {
        let (journal, pending) = (self.record.journal().clone(), self.pending());
        let frame = self.headers().next().and_then(Result::ok).map_or(0, |(_, end)| end);
        let wanted = if frame > pending.len() { frame } else { 2 * pending.len() };
        let entry = StreamEntry { start: 0, end: pending.len() as u64, ..self.record.get() };
        journal.atomically(|| {
            let record = journal.add(entry, CALL_LEN + wanted.clamp(MIN_BUFFER, MAX_BUFFER))?;
            record.write(CALL_LEN, self.record.bytes().slice(pending));
            self.record = record;
            Ok(())
        })
    }

    fn call(&self) -> *mut libc::mmsghdr {
        self.record.pointer(0..CALL_LEN).cast()
    }

    /// Unlike `recv`, `recvmmsg` stores its count in memory, where it is found even if the keeper is
    /// killed before the call has returned.
    fn receive(&self, stream: &Stream) -> Result<usize> {
        let room = self.pending().end..self.record.bytes().len();
        let mut part =
            libc::iovec { iov_len: room.len(), iov_base: self.record.pointer(room).cast() };
        let fd = stream.socket.as_fd().as_raw_fd();
        // SAFETY: all zeros is a valid argument. It lies, aligned, in the record, as does the part.
        let status = unsafe {
            let mut call: libc::mmsghdr = std::mem::zeroed();
            (call.msg_hdr.msg_iov, call.msg_hdr.msg_iovlen) = (&raw mut part, 1);
            self.call().write(call);
            self.record.update(|entry| entry.is_reading = 1);
            libc::syscall(libc::SYS_recvmmsg, fd, self.call(), 1, libc::MSG_DONTWAIT, 0_usize)
        };
        let outcome = if status < 0 { Err(errno(std::io::Error::last_os_error())) } else { Ok(()) };
        let len = self.count_read();
        outcome.map(|()| len)
    }

    fn count_read(&self) -> usize {
        if self.record.get().is_reading == 0 {
            return 0;
        }
        // SAFETY: the argument lies, aligned, in the record.
        let len = unsafe { (&raw const (*self.call()).msg_len).read() };
        self.record.update(|entry| (entry.end, entry.is_reading) = (entry.end + u64::from(len), 0));
        len as usize
    }
}
