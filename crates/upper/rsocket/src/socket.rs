//! What stream and datagram sockets have in common.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::task::Waker;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use softverbs_engine::limits::{Limits, MAX_INLINE_DATA};

use crate::error::Result;
use crate::wire;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) fn wildcard(self) -> SocketAddr {
        match self {
            Self::V4 => (Ipv4Addr::UNSPECIFIED, 0).into(),
            Self::V6 => (Ipv6Addr::UNSPECIFIED, 0).into(),
        }
    }

    /// An IPv6 socket sees an IPv4 peer at a mapped address.
    pub(crate) fn present(self, address: SocketAddr) -> SocketAddr {
        match (self, address.ip()) {
            (Self::V6, IpAddr::V4(ip)) => (ip.to_ipv6_mapped(), address.port()).into(),
            _ => address,
        }
    }

    pub(crate) fn check(self, address: SocketAddr) -> Result<SocketAddr> {
        let suits = address.is_ipv4() == (self == Self::V4);
        if suits { Ok(address) } else { Err(Errno::AFNOSUPPORT.into()) }
    }
}

/// A socket's settings. Sizes take effect when its queues are made, on connecting or first use. An
/// accepted socket starts with its listener's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// In bytes.
    pub send_buffer: u32,
    pub receive_buffer: u32,
    /// In messages.
    pub send_queue: u32,
    pub receive_queue: u32,
    /// Data up to this size skips the send buffer.
    pub inline: u32,
    /// How many [`Mapping`](crate::Mapping)s the peer may offer at once.
    pub mappings: u32,
    pub reuse_address: bool,
    /// `None` leaves it to the system.
    pub v6_only: Option<bool>,
    pub traffic_class: u8,
    pub keepalive: bool,
    pub keepalive_period: Duration,
    /// How long closing waits for the peer to have all data.
    pub linger: Option<Duration>,
    /// For a caller that blocks.
    pub send_timeout: Option<Duration>,
    pub receive_timeout: Option<Duration>,
    /// These two change nothing: data is never held back, and there is no urgent data.
    pub no_delay: bool,
    pub urgent_inline: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            send_buffer: 128 << 10,
            receive_buffer: 128 << 10,
            send_queue: 384,
            receive_queue: 384,
            inline: 64,
            mappings: 0,
            reuse_address: false,
            v6_only: None,
            traffic_class: 0,
            keepalive: false,
            keepalive_period: Duration::from_secs(7200),
            linger: None,
            send_timeout: None,
            receive_timeout: None,
            no_delay: false,
            urgent_inline: false,
        }
    }
}

impl Options {
    /// Shrinks the queues so that, with `spare` more entries each, they fit a device's `limits`.
    pub(crate) fn within(self, limits: &Limits, spare: u32) -> Self {
        let most = limits.max_qp_wr.min(limits.max_cqe / 2).saturating_sub(spare).max(1);
        Self {
            send_queue: self.send_queue.min(most),
            receive_queue: self.receive_queue.min(most),
            inline: self.inline.min(limits.max_inline_data),
            ..self
        }
    }

    /// The nearest settings that the protocol and the device allow.
    pub(crate) fn granted(self) -> Self {
        let buffer = |bytes: u32| bytes.clamp(4 << 10, 1 << 30);
        // Credits are counted in 16 bits.
        let queue = |entries: u32| entries.clamp(16, 0xff00);
        Self {
            send_buffer: buffer(self.send_buffer),
            receive_buffer: buffer(self.receive_buffer),
            send_queue: queue(self.send_queue),
            receive_queue: queue(self.receive_queue),
            inline: self.inline.min(MAX_INLINE_DATA),
            mappings: wire::table_size(wire::table_code(self.mappings)),
            ..self
        }
    }
}

pub trait Socket: Send + Sync {
    fn options(&self) -> Options;

    fn set_options(&self, options: Options) -> Result<()>;

    fn bind(&self, address: SocketAddr) -> Result<()>;

    /// Sets a datagram socket's peer, or starts to connect a stream: see [`Self::connected`].
    fn connect(&self, address: SocketAddr) -> Result<()>;

    /// The outcome of [`Self::connect`].
    fn connected(&self) -> Result<()> {
        Ok(())
    }

    fn local_address(&self) -> Result<SocketAddr>;

    fn peer_address(&self) -> Result<SocketAddr>;

    fn shutdown(&self, how: Shutdown) -> Result<()>;

    /// Acts on what has arrived, and says what `poll` would of a kernel socket.
    fn readiness(&self) -> PollFlags;

    /// A count for edge-triggered epoll, which rises with each arrival and with each send that
    /// fills the buffer. It reveals an edge between two calls of [`Self::readiness`] that agree.
    fn changes(&self) -> u64;

    /// Has `waker` woken once, at the next change. What happened before the call does not count, so
    /// check the socket again after it.
    fn watch(&self, waker: &Waker);

    /// Succeeds once all that was sent has left, or never can.
    fn flush(&self) -> Result<()>;

    /// Frees the socket's queues and a stream's port at once, and wakes those who wait.
    fn close(&self);
}
