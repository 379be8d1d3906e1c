//! A connection's queue pair, with its buffers and credits.

use std::task::Waker;

use rustix::io::Errno;
use softverbs::{
    Buffer, CompletionQueue, ErrorKind, ProtectionDomain, QueuePair, QueuePairOptions,
    RemoteRegion, Work,
};

use crate::credits::{Credits, Purpose};
use crate::wire::{HEADER_LEN, Message, SRC_AVAIL_LEN, Terms};

/// These bound what a write can leave behind while the peer does not read.
const SEND_BUFFERS: usize = 16;
/// The send queue holds the send buffers, messages without payload, and one Read.
const SEND_DEPTH: usize = 48;
const LONG_MESSAGE: usize = 16 << 10;

/// Why a connection has ended, or was never made.
#[derive(Clone, Debug)]
pub struct Failure {
    pub errno: Errno,
    pub cause: String,
}

impl Failure {
    pub fn reset(cause: impl ToString) -> Self {
        Self { errno: Errno::CONNRESET, cause: cause.to_string() }
    }

    /// With the number that a socket gives for it before it is connected.
    pub fn of_set_up(error: &softverbs::Error) -> Self {
        let errno = match error.kind() {
            ErrorKind::Rejected => Errno::CONNREFUSED,
            ErrorKind::TimedOut => Errno::TIMEDOUT,
            ErrorKind::Unreachable => Errno::HOSTUNREACH,
            ErrorKind::AddressInUse => Errno::ADDRINUSE,
            ErrorKind::Exhausted => Errno::NOBUFS,
            ErrorKind::InvalidInput => Errno::INVAL,
            _ => Errno::IO,
        };
        Self { errno, cause: error.to_string() }
    }
}

/// Any error of the device or the peer resets the connection.
impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::reset(error)
    }
}

/// Once this is dropped, the device touches none of the connection's memory, and the peer is told.
pub struct StreamLink {
    pub qp: QueuePair,
    pub completions: CompletionQueue,
    pub credits: Credits,
    /// Send buffers, of which the last is used next.
    pub spare: Vec<Buffer>,
    /// Sends and Reads that have not completed.
    pub in_flight: usize,
    /// The lengths of the buffers that those Sends hold.
    pub bytes_in_flight: usize,
}

impl StreamLink {
    pub fn new(domain: &ProtectionDomain, terms: Terms, waker: Waker) -> softverbs::Result<Self> {
        let (sends, receives) = (SEND_DEPTH as u32, u32::from(terms.buffers));
        let completions = domain.device().create_waking_queue(sends + receives, waker)?;
        let options = QueuePairOptions::reliable(&completions).sends(sends).receives(receives);
        let qp = domain.create_queue_pair(&options)?;
        let count = SEND_BUFFERS + usize::from(terms.buffers);
        let pool = domain.create_pool(count, terms.buffer_size as usize)?;
        let mut buffers = std::iter::from_fn(|| pool.take());
        let spare = buffers.by_ref().take(SEND_BUFFERS).collect();
        let credits = Credits::new(terms.buffers);
        let mut link = Self { qp, completions, credits, spare, in_flight: 0, bytes_in_flight: 0 };
        buffers.try_for_each(|buffer| link.post_receive(buffer))?;
        Ok(link)
    }

    pub fn post_receive(&mut self, buffer: Buffer) -> Result<(), softverbs::PostError> {
        self.qp.post(Work::receive(buffer)).map(|()| self.credits.posted += 1)
    }

    /// Takes back a send buffer. A local peer has read a long message straight from it, and writing to it
    /// is faster once its lines have left the peer's cache. After a short one it is still in ours.
    pub fn put_back(&mut self, buffer: Buffer) {
        let place = if buffer.len() < LONG_MESSAGE { self.spare.len() } else { 0 };
        self.spare.insert(place, buffer);
    }

    pub fn may_send(&self, purpose: Purpose) -> bool {
        // The last place is kept for a Read.
        self.in_flight < SEND_DEPTH - 1 && self.credits.allow(purpose)
    }

    /// Whether half of the send buffers are taken, and some work has yet to complete.
    pub fn is_short_of_buffers(&self) -> bool {
        self.spare.len() < SEND_BUFFERS / 2 && self.in_flight > 0
    }

    pub fn post(&mut self, work: Work<'_>) -> Result<(), Failure> {
        Ok(self.qp.post(work).map(|()| self.in_flight += 1)?)
    }

    /// Sends a message that has no payload.
    pub fn signal(&mut self, message: Message) -> Result<(), Failure> {
        let mut bytes = [0; SRC_AVAIL_LEN];
        let len = message.encode(self.credits.spend(), 0, &mut bytes);
        self.post(Work::send_inline(&bytes[..len]))
    }

    /// Posts an empty Write, which fails if the peer's host has gone and otherwise goes unnoticed.
    pub fn probe(&mut self) -> Result<(), Failure> {
        self.post(Work::write_inline(&[], RemoteRegion::new(0, 0, 0)))
    }

    /// Sends a Data or a SrcAvail, whose buffer has room for the headers before the payload.
    pub fn send(&mut self, message: Message, mut buffer: Buffer) -> Result<(), Failure> {
        let headers =
            if matches!(message, Message::SrcAvail(_)) { SRC_AVAIL_LEN } else { HEADER_LEN };
        self.bytes_in_flight += buffer.len();
        message.encode(self.credits.spend(), buffer.len() - headers, &mut buffer);
        self.post(Work::send(buffer))
    }
}
