//! The options of a stream or a listener.

use std::net::SocketAddr;
use std::time::Duration;

use crate::wire::{HEADER_LEN, Terms};

pub const MIN_BUFFERS: u16 = 16;

/// How to connect or listen. A listener's streams get its options.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) terms: Terms,
    pub(crate) zero_copy: usize,
    pub(crate) timeout: Duration,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) backlog: usize,
    pub(crate) is_v6_only: bool,
    pub(crate) label: u16,
}

impl Options {
    /// The default of [`Self::zero_copy_from`].
    pub const ZERO_COPY: usize = 256 << 10;

    /// The defaults.
    pub const fn new() -> Self {
        Self {
            terms: Terms { buffers: 32, buffer_size: (32 << 10) + HEADER_LEN as u32 },
            zero_copy: Self::ZERO_COPY,
            timeout: Duration::from_secs(30),
            source: None,
            backlog: 128,
            is_v6_only: false,
            label: 0,
        }
    }

    /// How many receive buffers there are, from 16 to 1,024, and how much of the stream each holds,
    /// from 256 bytes to 1 MiB. Other values are taken to the nearest. By default, 32 of 32 KiB.
    pub fn buffers(self, count: u16, size: u32) -> Self {
        let buffer_size = size.clamp(256, 1 << 20) + HEADER_LEN as u32;
        Self { terms: Terms { buffers: count.clamp(MIN_BUFFERS, 1024), buffer_size }, ..self }
    }

    /// The shortest blocking write that the peer is invited to fetch by RDMA Read, which is at least
    /// 1 KiB. With `None`, all that this side sends is copied.
    pub fn zero_copy_from(self, len: Option<usize>) -> Self {
        Self { zero_copy: len.map_or(usize::MAX, |len| len.max(1 << 10)), ..self }
    }

    /// How long a handshake may take: 30 seconds by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The address to connect from. The port only names the stream, and is not reserved.
    pub fn source(self, address: SocketAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// How many connections a listener makes before any is accepted: 128 by default. Others wait.
    pub fn backlog(self, count: usize) -> Self {
        Self { backlog: count.max(1), ..self }
    }

    /// Has a listener on `::` refuse IPv4.
    pub fn v6_only(self, is_v6_only: bool) -> Self {
        Self { is_v6_only, ..self }
    }

    /// A number of the caller's, which [`describe`](crate::describe) gives back in any process.
    pub fn label(self, label: u16) -> Self {
        Self { label, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
