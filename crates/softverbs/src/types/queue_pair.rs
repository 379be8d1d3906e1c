//! A queue pair's number and its kind.

use std::fmt;

/// A queue pair number, of 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Qpn(pub u32);

impl Qpn {
    /// Stands for every queue pair that has joined a group.
    pub const MULTICAST: Self = Self(0xff_ffff);
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The kinds of queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Service {
    /// Reliable connected (RC): every operation, in order and exactly once.
    Reliable,
    /// Unreliable connected (UC): Sends and Writes, which may be lost.
    Unreliable,
    /// Unreliable datagram (UD): Sends of one packet to any number of peers, which may be lost.
    Datagram,
}
