//! Opening memory to peers.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use softverbs::{RemoteAccess, SharedRegion};

use super::{Attachment, Socket};
use crate::rdma::PAGE;
use crate::shared::requests::{Reply, SURVEYED_KEYS, SocketRequest};
use crate::{Cookie, Key, KeyUse, MAX_MESSAGE, Memory, Result, Span, Transport, errno};

/// The memory behind a socket's keys, registered on this process's private device. A key thus keeps
/// its pages, as on Linux, whatever becomes of their addresses.
#[derive(Default)]
pub(super) struct Regions {
    by_key: HashMap<u32, SharedRegion>,
    /// How many keys were alive when the keeper was last asked.
    survivors: usize,
}

impl Attachment {
    /// # Safety
    ///
    /// As for [`Socket::register_raw`].
    unsafe fn register(&mut self, Span { address, len }: Span, usage: KeyUse) -> Result<u32> {
        self.drop_dead_regions()?;
        let domain = self.session.export().domain().map_err(errno)?;
        let start = std::ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the caller's promise. Only the keeper can use the region, and only for the key.
        let region =
            unsafe { domain.register(start, len as usize, RemoteAccess::ALL) }.map_err(errno)?;
        let (private_key, is_single_use) = (region.remote().key(), usage == KeyUse::Once);
        let request = SocketRequest::Register { address, len, private_key, is_single_use };
        let Reply::Key(key) = self.ask(request)?.0 else { return Err(Errno::PROTO) };
        self.regions.by_key.insert(key, region);
        Ok(key)
    }

    /// Nobody is told when a key is used up, so the keeper is asked whenever their number has doubled.
    fn drop_dead_regions(&mut self) -> Result<()> {
        if self.regions.by_key.len() < SURVEYED_KEYS.max(2 * self.regions.survivors) {
            return Ok(());
        }
        let keys: Vec<_> = self.regions.by_key.keys().copied().collect();
        for group in keys.chunks(SURVEYED_KEYS) {
            let padded = std::array::from_fn(|index| group[index % group.len()]);
            let Reply::Alive(alive) = self.ask(SocketRequest::Survey(padded))?.0 else {
                return Err(Errno::PROTO);
            };
            for (key, _) in group.iter().zip(alive).filter(|&(_, is_alive)| !is_alive) {
                self.regions.by_key.remove(key);
            }
        }
        self.regions.survivors = self.regions.by_key.len();
        Ok(())
    }
}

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
        // SAFETY: the caller's promise.
        let key = self.0.attached(|attachment| unsafe { attachment.register(span, usage) })?;
        Ok(Cookie::new(key, offset as u32))
    }

    /// Kills a key. On return, nothing touches memory through it.
    ///
    /// # Errors
    ///
    /// `EINVAL` if it is not a live key of this socket.
    pub fn free_key(&self, cookie: Cookie) -> io::Result<()> {
        self.local_address().ok_or(Errno::INVAL)?;
        Ok(self.0.attached(|attachment| {
            let outcome = attachment.ask(SocketRequest::Free(cookie.key()));
            attachment.regions.by_key.remove(&cookie.key());
            outcome.map(drop)
        })?)
    }
}
