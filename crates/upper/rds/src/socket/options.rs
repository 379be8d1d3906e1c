//! A socket's settings.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::net::sockopt;

use super::Socket;
use crate::{Buffer, Flag, Result, Transport};

/// Linux's usual limit would rule out long messages for anyone but root.
const ALWAYS_GRANTED: usize = 4 << 20;

impl Socket {
    /// Whether `flag` is on.
    pub fn flag(&self, flag: Flag) -> bool {
        self.0.sock.options.has(flag)
    }

    /// Turns `flag` on or off.
    pub fn set_flag(&self, flag: Flag, is_on: bool) {
        self.0.sock.options.flags[flag as usize].store(is_on, SeqCst);
    }

    /// How many bytes of messages a buffer holds. `getsockopt` reports twice this.
    pub fn buffer_size(&self, buffer: Buffer) -> usize {
        self.0.sock.options.limits[buffer as usize].load(SeqCst) as usize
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
        let (sock, far) = (self.0.sock()?, self.0.far.as_fd());
        let _sending = sock.sending.hold()?;
        let doubled = match buffer {
            Buffer::Send => sockopt::socket_send_buffer_size(far),
            Buffer::Receive => sockopt::socket_recv_buffer_size(far),
        }?;
        let size = (doubled / 2).max(asked.min(ALWAYS_GRANTED));
        sock.options.limits[buffer as usize].store(size as u32, SeqCst);
        sock.update_writable(self.as_fd(), far);
        Ok(())
    }

    /// The transport that was chosen, by the program or by binding.
    pub fn transport(&self) -> Option<Transport> {
        self.0.sock.options.transport()
    }

    /// Chooses it, before binding.
    ///
    /// # Errors
    ///
    /// `EOPNOTSUPP` if it has one.
    pub fn set_transport(&self, transport: Transport) -> io::Result<()> {
        let _sending = self.0.sock()?.sending.hold()?;
        if self.transport().is_some() {
            return Err(Errno::OPNOTSUPP.into());
        }
        self.0.sock.options.set_transport(transport);
        Ok(())
    }

    /// Its type of service.
    pub fn service_type(&self) -> u8 {
        self.0.sock.options.service_type.load(SeqCst)
    }

    /// Sets that. Over RDMA each type has a connection of its own, and TCP has only type 0.
    ///
    /// # Errors
    ///
    /// `ENOTTY` if it has no transport yet, and `EINVAL` once it has a type or has sent.
    pub fn set_service_type(&self, service_type: u8) -> io::Result<()> {
        let options = &self.0.sock()?.options;
        let is_rdma = self.transport().ok_or(Errno::NOTTY)? == Transport::Rdma;
        if self.service_type() != 0 || options.has_sent.load(SeqCst) {
            return Err(Errno::INVAL.into());
        }
        options.service_type.store(if is_rdma { service_type } else { 0 }, SeqCst);
        Ok(())
    }
}
