//! A socket's settings.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use super::Socket;
use crate::Result;

/// Linux's usual limit would rule out long messages for anyone but root.
const ALWAYS_GRANTED: usize = 4 << 20;

/// What carries a socket's messages to other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// A reliable connection of a RoCE or InfiniBand device, as Linux's `rds_rdma` makes.
    Rdma,
    /// A TCP connection, as Linux's `rds_tcp` makes. It has no keys or operations.
    Tcp,
}

impl Transport {
    /// Set to `rdma` or `tcp`, it chooses for sockets that do not. Otherwise they use RDMA if a
    /// device that is not iWARP has their address.
    pub const VARIABLE: &str = "SOFTVERBS_RDS_TRANSPORT";

    /// The inverse of `as u64`.
    pub(crate) fn from_code(code: u64) -> Option<Self> {
        [Self::Rdma, Self::Tcp].into_iter().find(|&it| it as u64 == code)
    }

    pub(super) fn from_env() -> Result<Option<Self>> {
        let value = std::env::var_os(Self::VARIABLE).unwrap_or_default();
        match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" => Ok(None),
            "rdma" => Ok(Some(Self::Rdma)),
            "tcp" => Ok(Some(Self::Tcp)),
            _ => Err(Errno::NOPROTOOPT),
        }
    }
}

/// One of a socket's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// Holds messages until they are acknowledged, and bounds the length of each.
    Send,
    /// Once it is full the socket's port is congested, until half of it is free.
    Receive,
}

/// Something that is off until it is turned on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    /// `RDS_RECVERR`: every operation that fails gives a notification.
    ReportErrors,
    /// `RDS_CONG_MONITOR`: see [`Received::Uncongested`](crate::Received::Uncongested).
    CongestionMonitor,
    /// `SO_TIMESTAMP`: messages tell when they arrived.
    Timestamps,
}

impl Socket {
    /// Whether `flag` is on.
    pub fn flag(&self, flag: Flag) -> bool {
        self.0.mailbox.options.has(flag)
    }

    /// Turns `flag` on or off.
    pub fn set_flag(&self, flag: Flag, is_on: bool) {
        self.0.mailbox.options.flags[flag as usize].store(is_on, SeqCst);
    }

    /// How many bytes of messages a buffer holds. `getsockopt` reports twice this.
    pub fn buffer_size(&self, buffer: Buffer) -> usize {
        self.0.mailbox.options.limits[buffer as usize].load(SeqCst) as usize
    }

    /// Sets that, to at most 4 MiB or, if it is more, `net.core.wmem_max` or `rmem_max`.
    ///
    /// # Errors
    ///
    /// `EBADF` in a forked child.
    pub fn set_buffer_size(&self, buffer: Buffer, size: usize) -> io::Result<()> {
        let (far, size) = (&self.0.far, size.min(i32::MAX as usize));
        match buffer {
            Buffer::Send => sockopt::set_socket_send_buffer_size(far, size),
            Buffer::Receive => sockopt::set_socket_recv_buffer_size(far, size),
        }?;
        Ok(self.note_buffer_size(buffer, size)?)
    }

    /// Like [`Self::set_buffer_size`], with no limit.
    ///
    /// # Errors
    ///
    /// `EPERM` without `CAP_NET_ADMIN`.
    pub fn force_buffer_size(&self, buffer: Buffer, size: usize) -> io::Result<()> {
        let (far, size) = (&self.0.far, size.min(i32::MAX as usize));
        match buffer {
            Buffer::Send => sockopt::set_socket_send_buffer_size_force(far, size),
            Buffer::Receive => sockopt::set_socket_recv_buffer_size_force(far, size),
        }?;
        Ok(self.note_buffer_size(buffer, size)?)
    }

    /// Sizes are set on the far end, where they do no harm, so that Linux's own rules apply.
    pub(super) fn note_buffer_size(&self, buffer: Buffer, asked: usize) -> Result<()> {
        let (mailbox, far) = (self.0.mailbox()?, self.0.far.as_fd());
        let _sending = mailbox.sending.hold()?;
        let doubled = match buffer {
            Buffer::Send => sockopt::socket_send_buffer_size(far),
            Buffer::Receive => sockopt::socket_recv_buffer_size(far),
        }?;
        let size = (doubled / 2).max(asked.min(ALWAYS_GRANTED));
        mailbox.options.limits[buffer as usize].store(size as u32, SeqCst);
        mailbox.plug(self.as_fd(), far);
        Ok(())
    }

    /// The transport that was chosen, by the program or by binding.
    pub fn transport(&self) -> Option<Transport> {
        self.0.mailbox.options.transport()
    }

    /// Chooses it, before binding.
    ///
    /// # Errors
    ///
    /// `EOPNOTSUPP` if it has one.
    pub fn set_transport(&self, transport: Transport) -> io::Result<()> {
        let _sending = self.0.mailbox()?.sending.hold()?;
        if self.transport().is_some() {
            return Err(Errno::OPNOTSUPP.into());
        }
        self.0.mailbox.options.set_transport(transport);
        Ok(())
    }

    /// Its type of service.
    pub fn service_type(&self) -> u8 {
        self.0.mailbox.options.service_type.load(SeqCst)
    }

    /// Sets that. Over RDMA each type has a connection of its own, and TCP has only type 0.
    ///
    /// # Errors
    ///
    /// `ENOTTY` if it has no transport yet, and `EINVAL` once it has a type or has sent.
    pub fn set_service_type(&self, service_type: u8) -> io::Result<()> {
        let options = &self.0.mailbox()?.options;
        let is_rdma = self.transport().ok_or(Errno::NOTTY)? == Transport::Rdma;
        if self.service_type() != 0 || options.has_sent.load(SeqCst) {
            return Err(Errno::INVAL.into());
        }
        options.service_type.store(if is_rdma { service_type } else { 0 }, SeqCst);
        Ok(())
    }
}
