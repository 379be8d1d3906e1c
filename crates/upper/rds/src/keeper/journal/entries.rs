//! What the journal's records say. Every field is made of whole words, and one record names another
//! by its serial number, with 0 for none.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::shared::records::{Address, Notice};

pub trait Entry: Copy + FromBytes + IntoBytes + Immutable {
    const KIND: u8;
}

/// A bound socket, or a closed one whose messages are still tried.
///
/// The last four fields belong to its shared memory too. They change here first, together with whatever
/// else the step changes, and a new keeper copies them to the shared memory again.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SocketEntry {
    pub address: Address,
    pub transport: u64,
    pub inode: u64,
    pub is_closed: u64,
    pub receive_limit: u64,
    /// How far the keeper has read the outbox.
    pub collected: u64,
    /// How far it has written the ring of messages.
    pub delivered: u64,
    /// How far it has written the ring of notices.
    pub notified: u64,
    /// The weight of all the messages that it has had for the socket.
    pub admitted: u64,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnectionEntry {
    pub local: Address,
    pub remote: Address,
    pub transport: u64,
    pub service_type: u64,
    pub next_sequence: u64,
    /// The last sequence number that has arrived, or 0.
    pub received: u64,
    /// The peer's generation number to which `received` belongs, or 0 if that is not known.
    pub generation: u64,
    pub is_up: u64,
}

/// A message on its way out has the bytes of its record in the outbox. One that has arrived, and for
/// which the socket's receive ring has no room, has its data from `offset` on.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct MessageEntry {
    /// The sender, or once it has arrived the receiver.
    pub socket: u64,
    pub from: Address,
    pub connection: u64,
    pub sequence: u64,
    /// How many of its operations have begun, and how many have succeeded. It can be taken up again
    /// only if those are equal.
    pub begun: u64,
    pub succeeded: u64,
    pub has_arrived: u64,
    pub offset: u64,
    pub cookie: u64,
    pub time: u64,
}

/// The notification of an operation. Until that has ended, it says what a new keeper is to report if
/// it cannot take the message up again.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NoticeEntry {
    pub socket: u64,
    /// 0 once the operation has ended.
    pub message: u64,
    /// Which of the message's operations it is.
    pub index: u64,
    pub notice: Notice,
}

/// The input of a TCP link. Its bytes from `start` to `end` have been read and not yet dealt with.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct StreamEntry {
    pub connection: u64,
    /// Rises from each link of the connection to the next.
    pub order: u64,
    /// That of the socket.
    pub inode: u64,
    pub start: u64,
    pub end: u64,
    /// The count that the kernel has stored is not yet part of `end`.
    pub is_reading: u64,
}

impl Entry for SocketEntry {
    const KIND: u8 = 1;
}

impl Entry for ConnectionEntry {
    const KIND: u8 = 2;
}

impl Entry for MessageEntry {
    const KIND: u8 = 3;
}

impl Entry for NoticeEntry {
    const KIND: u8 = 4;
}

impl Entry for StreamEntry {
    const KIND: u8 = 5;
}
