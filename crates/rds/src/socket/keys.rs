//! Opening memory to peers.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;

use super::{Socket, Transport};
use crate::rdma::PAGE;
use crate::shared::requests::{Reply, SocketRequest};
use crate::{Cookie, Key, KeyUse, MAX_MESSAGE, Memory, Span};

impl Socket {
    /// Lets any peer that has the key's cookie read and write `memory`, and change it by atomics.
    ///
    /// # Errors
    ///
    /// `ENOTCONN` if it is not bound, `EOPNOTSUPP` over TCP, `EINVAL` for no bytes, and `EMSGSIZE`
    /// if they lie in more than 257 pages of 4 KiB.
    pub fn register(&self, memory: &Memory, usage: KeyUse) -> io::Result<Key> {
        // SAFETY: the key keeps the memory until it has been freed, and that is never borrowed.
        let cookie = unsafe { self.register_raw(memory.span(), usage) }?;
        Ok(Key { socket: self.clone(), cookie, _memory: memory.clone() })
    }

    /// Like [`Self::register`], for any memory.
    ///
    /// # Safety
    ///
    /// It may be read and written until the key has been freed or the socket dropped.
    ///
    /// # Errors
    ///
    /// Those of [`Self::register`], and `EFAULT`.
    pub unsafe fn register_raw(&self, span: Span, usage: KeyUse) -> io::Result<Cookie> {
        let (Span { address, len }, offset) = (span, span.address % PAGE);
        self.local_address().ok_or(Errno::NOTCONN)?;
        if self.transport() != Some(Transport::Rdma) {
            return Err(Errno::OPNOTSUPP.into());
        }
        if len > u32::MAX.into() || address.checked_add(len + PAGE).is_none() {
            return Err(Errno::INVAL.into());
        }
        if offset + len > MAX_MESSAGE as u64 + PAGE {
            return Err(Errno::MSGSIZE.into());
        }
        span.check(true)?;
        self.0.has_lent.store(true, SeqCst);
        let is_single_use = usage == KeyUse::Once;
        match self.0.ask(SocketRequest::Register { address, len, is_single_use })? {
            Reply::Key(key) => Ok(Cookie::new(key, offset as u32)),
            _ => Err(Errno::PROTO.into()),
        }
    }

    /// Kills a key. On return, nothing touches memory through it.
    ///
    /// # Errors
    ///
    /// `EINVAL` if it is not a live key of this socket.
    pub fn free_key(&self, cookie: Cookie) -> io::Result<()> {
        self.local_address().ok_or(Errno::INVAL)?;
        Ok(self.0.ask(SocketRequest::Free(cookie.key())).map(drop)?)
    }

    /// Whether it is a live key of this socket. The keeper first catches up with all local senders.
    pub(crate) fn has_key(&self, cookie: Cookie) -> io::Result<bool> {
        match self.0.ask(SocketRequest::Sync(cookie.key())) {
            Err(Errno::INVAL) => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }
}
