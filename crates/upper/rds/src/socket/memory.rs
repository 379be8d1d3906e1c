//! Memory that peers reach, and the operations that reach theirs.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{fmt, io};

use rustix::io::Errno;
use softverbs::{RemoteAccess, SharedRegion};

use super::Socket;
use super::session::{Session, with_any_keeper};
use crate::rdma::{Atomic, Cookie, Span, Verb};
use crate::shared::requests::SocketRequest;

/// Bytes that the program and peers may use at once, and that are thus never lent as a slice.
/// Clones and slices refer to the same ones.
#[derive(Clone)]
pub struct Memory {
    region: SharedRegion,
    /// While this lasts, further memory comes from the same device.
    session: Arc<Session>,
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(&self.region).finish()
    }
}

impl Memory {
    /// Allocates `len` zero bytes at the start of a page.
    ///
    /// # Errors
    ///
    /// If there is no memory, or the keeper cannot be started.
    pub fn new(len: usize) -> io::Result<Self> {
        let session = with_any_keeper(|| Session::find_or_begin(None))?;
        let region = session.export().domain()?.create_shared_region(len, RemoteAccess::NONE)?;
        Ok(Self { region, session })
    }

    /// A handle to part of it. It panics, like the calls below, if that lies outside.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { region: self.region.slice(range), session: self.session.clone() }
    }

    /// Copies out the bytes at `offset`. Each aligned word is either old or new.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) {
        self.region.read_at(offset, into);
    }

    /// Copies `data` in at `offset`.
    pub fn write_at(&self, offset: usize, data: &[u8]) {
        self.region.write_at(offset, data);
    }

    /// A copy of all its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        self.region.to_vec()
    }

    /// The aligned word at `offset`, such as a flag that a peer writes last.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.region.word(offset)
    }

    pub(crate) fn span(&self) -> Span {
        Span {
            address: self.region.as_ptr().expose_provenance() as u64,
            len: self.region.len() as u64,
        }
    }
}

/// How long a key lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyUse {
    /// Until it is dropped or freed.
    Many,
    /// At most until the message that follows a Read or Write arrives at its socket. Silent
    /// operations and atomics do not use it up.
    Once,
}

/// Opens a [`Memory`] to peers until it is dropped, and keeps its socket open.
#[derive(Debug)]
pub struct Key {
    pub(crate) socket: Socket,
    pub(crate) cookie: Cookie,
    pub(crate) _memory: Memory,
}

impl Key {
    /// What a peer needs.
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }

    /// Makes the work of silent operations visible to this thread: of all that a peer has been
    /// notified of, and all that were sent from this host, before the call. Returns whether the key
    /// is still alive.
    ///
    /// # Errors
    ///
    /// If the keeper cannot be reached.
    pub fn sync(&self) -> io::Result<bool> {
        let is_alive = match self.socket.0.ask(SocketRequest::Sync(self.cookie.key())) {
            Err(Errno::INVAL) => false,
            outcome => outcome.map(|_| true)?,
        };
        fence(Ordering::Acquire);
        Ok(is_alive)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        let _ = self.socket.free_key(self.cookie);
    }
}

/// RDMA on a peer's memory, which goes [with](crate::Message::with) a message to that peer.
///
/// The message arrives only once the operation is done, and not at all if that fails.
#[derive(Clone, Debug)]
#[must_use]
pub struct Operation {
    pub(crate) verb: Verb,
    pub(crate) local: Vec<Span>,
    pub(crate) cookie: Cookie,
    pub(crate) offset: u64,
    pub(crate) token: u64,
    pub(crate) notifies: bool,
    pub(crate) is_silent: bool,
    pub(crate) memory: Option<Memory>,
}

impl Operation {
    fn new(verb: Verb, local: Vec<Span>, cookie: Cookie, offset: u64) -> Self {
        let (notifies, is_silent) = (false, false);
        Self { verb, local, cookie, offset, token: 0, notifies, is_silent, memory: None }
    }

    fn on(verb: Verb, memory: &Memory, cookie: Cookie, offset: u64) -> Self {
        Self {
            memory: Some(memory.clone()),
            ..Self::new(verb, vec![memory.span()], cookie, offset)
        }
    }

    /// Writes what `from` holds when the message is sent, at `offset` in the peer's region.
    pub fn write(from: &Memory, cookie: Cookie, offset: u64) -> Self {
        Self::on(Verb::Write, from, cookie, offset)
    }

    /// Fills `into` from `offset` in the peer's region.
    pub fn read(into: &Memory, cookie: Cookie, offset: u64) -> Self {
        Self::on(Verb::Read, into, cookie, offset)
    }

    /// Changes the word at `offset`. `old` is one aligned word, and gets what that held.
    pub fn atomic(change: Atomic, old: &Memory, cookie: Cookie, offset: u64) -> Self {
        Self::on(Verb::Atomic(change), old, cookie, offset)
    }

    /// Like [`Self::write`], or if not `writes` like [`Self::read`], on any memory.
    ///
    /// # Safety
    ///
    /// The spans may be read while the message is sent. Those of a Read may be written until it has
    /// ended or the socket has been dropped.
    pub unsafe fn transfer_raw(
        writes: bool,
        local: Vec<Span>,
        cookie: Cookie,
        offset: u64,
    ) -> Self {
        Self::new(if writes { Verb::Write } else { Verb::Read }, local, cookie, offset)
    }

    /// Like [`Self::atomic`], on any memory.
    ///
    /// # Safety
    ///
    /// The word at `old` may be written until it has ended or the socket has been dropped.
    pub unsafe fn atomic_raw(change: Atomic, old: u64, cookie: Cookie, offset: u64) -> Self {
        Self::new(Verb::Atomic(change), vec![Span { address: old, len: 8 }], cookie, offset)
    }

    /// Names it in its [`Notification`](crate::Notification).
    pub fn token(self, token: u64) -> Self {
        Self { token, ..self }
    }

    /// Asks for a notification, however it ends.
    pub fn notify(self) -> Self {
        Self { notifies: true, ..self }
    }

    /// Leaves out the message, if that is empty and all its operations are silent. The target's
    /// program is then not told. See [`Key::sync`].
    pub fn silent(self) -> Self {
        Self { is_silent: true, ..self }
    }

    pub(crate) fn len(&self) -> u64 {
        self.local.iter().fold(0, |sum, span| sum.saturating_add(span.len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_keep_fields_apart() {
        let add = |no_carry| Atomic::FetchAdd { add: 0x0101, no_carry };
        assert_eq!(add(0).apply(0x00ff), 0x0200);
        assert_eq!(add(0x80).apply(0x00ff), 0x0100);
        let swap =
            Atomic::CompareSwap { compare: 1, swap: !0, compare_mask: 0xf, swap_mask: 0xf00 };
        assert_eq!((swap.apply(0x31), swap.apply(0x32)), (0xf31, 0x32));
    }
}
