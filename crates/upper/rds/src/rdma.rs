//! Memory that peers reach, and the operations that reach theirs.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{fmt, io};

use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use softverbs::{RemoteAccess, SharedRegion};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::session::Session;
use crate::{Result, Socket};

/// Cookies count in pages of this size, whatever the machine's.
pub(crate) const PAGE: u64 = 4096;

/// Names registered memory to a peer: its key in the low half, and above that its offset in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cookie(pub u64);

impl Cookie {
    pub(crate) fn new(key: u32, offset: u32) -> Self {
        Self(u64::from(offset) << 32 | u64::from(key))
    }

    pub(crate) fn key(self) -> u32 {
        self.0 as u32
    }

    /// The address on the wire of the byte at `offset`. Regions are zero-based.
    pub(crate) fn address(self, offset: u64) -> u64 {
        (self.0 >> 32).wrapping_add(offset)
    }
}

/// A range of this process's addresses, laid out as `struct rds_iovec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Span {
    /// Its first byte.
    pub address: u64,
    /// Its length in bytes.
    pub len: u64,
}

impl Span {
    /// Finds out whether it can be read, or written, without touching it.
    ///
    /// # Errors
    ///
    /// `EINVAL` if it is empty or wraps around, and otherwise `EFAULT`.
    pub fn probe(self, for_writing: bool) -> io::Result<()> {
        Ok(self.check(for_writing)?)
    }

    pub(crate) fn check(self, for_writing: bool) -> Result<()> {
        let end =
            self.address.checked_add(self.len).filter(|_| self.len > 0).ok_or(Errno::INVAL)?;
        let first = self.address - self.address % rustix::param::page_size() as u64;
        let (start, len) =
            (std::ptr::without_provenance_mut(first as usize), (end - first) as usize);
        let advice =
            if for_writing { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        // SAFETY: none of these changes what the memory holds.
        unsafe {
            match madvise(start, len, advice) {
                // Before Linux 5.14, which refuses even an empty range, rights cannot be asked for.
                Err(_) if madvise(start, 0, advice).is_err() => {
                    msync(start, len, MsyncFlags::ASYNC)
                }
                outcome => outcome,
            }
        }
        .or(Err(Errno::FAULT))
    }
}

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
        let session = Session::current()?;
        let region = session.opening().domain()?.create_shared_region(len, RemoteAccess::NONE)?;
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
        let is_alive = self.socket.has_key(self.cookie)?;
        fence(Ordering::Acquire);
        Ok(is_alive)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        let _ = self.socket.free_key(self.cookie);
    }
}

/// A change to an aligned 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds.
    FetchAdd {
        /// The addend.
        add: u64,
        /// The bits out of which nothing is carried: 0 for a plain sum.
        no_carry: u64,
    },
    /// Stores if the word holds what is expected.
    CompareSwap {
        /// What it must hold.
        compare: u64,
        /// What it is then to hold.
        swap: u64,
        /// The bits that are compared.
        compare_mask: u64,
        /// The bits that are stored.
        swap_mask: u64,
    },
}

impl Atomic {
    /// A plain [`Self::FetchAdd`].
    pub const fn fetch_add(add: u64) -> Self {
        Self::FetchAdd { add, no_carry: 0 }
    }

    /// A plain [`Self::CompareSwap`].
    pub const fn compare_swap(compare: u64, swap: u64) -> Self {
        Self::CompareSwap { compare, swap, compare_mask: u64::MAX, swap_mask: u64::MAX }
    }

    /// What it makes of a word.
    pub(crate) fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd { add, no_carry } => {
                (old & !no_carry).wrapping_add(add & !no_carry) ^ ((old ^ add) & no_carry)
            }
            Self::CompareSwap { compare, compare_mask, .. }
                if (old ^ compare) & compare_mask != 0 =>
            {
                old
            }
            Self::CompareSwap { swap, swap_mask, .. } => old & !swap_mask | swap & swap_mask,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Write,
    Read,
    Atomic(Atomic),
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
