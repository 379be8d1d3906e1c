//! What a socket sends, and what it receives.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::time::SystemTime;

use crate::{Cookie, Operation, Status};

#[derive(Debug)]
enum Data<'a> {
    One([IoSlice<'a>; 1]),
    Many(&'a [IoSlice<'a>]),
}

/// A datagram to send, and what goes with it.
#[derive(Debug)]
#[must_use]
pub struct Message<'a> {
    data: Data<'a>,
    pub(crate) to: Option<SocketAddr>,
    pub(crate) cookie: Option<Cookie>,
    pub(crate) operations: Vec<Operation>,
}

impl<'a> Message<'a> {
    /// These bytes, which may be none, for the socket's [peer](crate::Socket::connect).
    pub fn new(data: &'a [u8]) -> Self {
        Self { data: Data::One([IoSlice::new(data)]), ..Self::gathered(&[]) }
    }

    /// Like [`Self::new`], from several pieces.
    pub fn gathered(data: &'a [IoSlice<'a>]) -> Self {
        Self { data: Data::Many(data), to: None, cookie: None, operations: Vec::new() }
    }

    /// Addresses it. Port 0 is a ping, which the host answers with an empty message.
    pub fn to(self, address: impl Into<SocketAddr>) -> Self {
        Self { to: Some(address.into()), ..self }
    }

    /// Tells the receiver of one of the sending socket's keys. It cannot have operations as well.
    pub fn with_cookie(self, cookie: Cookie) -> Self {
        Self { cookie: Some(cookie), ..self }
    }

    /// Has `operation` carried out first. A message takes one Read or Write, and one atomic.
    pub fn with(mut self, operation: Operation) -> Self {
        self.operations.push(operation);
        self
    }

    pub(crate) fn pieces(&self) -> &[IoSlice<'a>] {
        match &self.data {
            Data::One(piece) => piece,
            Data::Many(pieces) => pieces,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.pieces().iter().fold(0, |sum, piece| sum.saturating_add(piece.len()))
    }
}

/// A message that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram {
    /// Its whole length. What did not fit the buffer is lost.
    pub len: usize,
    /// The socket that sent it.
    pub from: SocketAddr,
    /// The key that came with it.
    pub cookie: Option<Cookie>,
    /// When it arrived, under [`Flag::Timestamps`](crate::Flag::Timestamps).
    pub time: Option<SystemTime>,
}

/// The end of an [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notification {
    /// The operation's token.
    pub token: u64,
    /// How it ended.
    pub status: Status,
}

/// What a socket has for its program. Messages come last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// An operation has ended.
    Notification(Notification),
    /// Under [`Flag::CongestionMonitor`](crate::Flag::CongestionMonitor): ports that refused a
    /// message may take one now. Bit `port % 64` stands for a port.
    Uncongested(u64),
    /// A message, whose bytes are in the buffer.
    Message(Datagram),
}
