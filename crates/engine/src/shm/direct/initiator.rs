//! Reaching into a peer's memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrayvec::ArrayVec;
use softverbs_proto::ib::Shortcut;
use softverbs_proto::verbs::{Access as Rights, Buffers, Place};
use softverbs_wire::{Mtu, Qpn};

use super::access::{Access, Accesses, RANGES};
use super::gates::Gates;
use crate::Epoch;
use crate::limits::MAX_SGE;
use crate::memory::{Keys, Pinned, PublishedKeys};
use crate::os::fork::Fd;
use crate::os::mapping::Mapping;

const WORD: usize = 8;
const MAX_PIECES: usize = MAX_SGE as usize;

/// The QP that asks.
pub struct Requester<'a> {
    pub qpn: Qpn,
    pub peer: Qpn,
    pub mtu: Mtu,
    pub keys: &'a Keys,
}

/// A peer's leave to use the direct route.
pub struct Grant {
    pid: i32,
    canary: usize,
    keys: Mapping<PublishedKeys>,
    gates: Mapping<Gates>,
    /// The kernel has said no, as it does under Yama or seccomp.
    denied: AtomicBool,
}

impl Grant {
    /// From the message that [`super::Owner::grant`] sends.
    pub fn parse(pid: i32, message: &[u8], fds: &[Fd]) -> Option<Self> {
        let [keys, gates] = fds else { return None };
        Some(Self {
            pid,
            canary: usize::from_ne_bytes(message.try_into().ok()?),
            keys: Mapping::of_peer(keys, false).ok()?,
            gates: Mapping::of_peer(gates, false).ok()?,
            denied: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn is_usable(&self) -> bool {
        !self.denied.load(Relaxed)
    }

    /// Carries out the whole request, or returns `None`. Then its last word is still unwritten, and
    /// it can be sent through the ring.
    pub fn carry_out(
        &self,
        accesses: &Accesses,
        from: &Requester<'_>,
        request: &Shortcut<'_>,
    ) -> Option<()> {
        let needs = if request.writes { Rights::REMOTE_WRITE } else { Rights::REMOTE_READ };
        let gate = self.gates.of(from.peer);
        let admitted = || gate.admits(from.qpn, from.mtu, needs, request.psn);
        let terms = admitted()?;
        let place =
            Place { pd: terms.pd(), key: request.remote.rkey, addr: request.remote.addr, needs };
        let target = self.keys.locate(&place, request.len.into()).ok()?;
        let len = request.len as usize;

        let mut canary = 0_u8;
        let mut pins = ArrayVec::new();
        let mut local =
            ArrayVec::from_iter([libc::iovec { iov_base: (&raw mut canary).cast(), iov_len: 1 }]);
        pin_local(from.keys, request, target.address, &mut pins, &mut local)?;

        let ranges = self.remote_ranges(target.address, len, request.writes);
        let announced =
            accesses.announce(Access { key: place.key, qpn: from.peer }, thread_id(), ranges)?;
        if !target.is_current() || admitted() != Some(terms) {
            return None;
        }
        let call = if request.writes { libc::process_vm_writev } else { libc::process_vm_readv };
        // SAFETY: the local ranges are `canary`, inline data that is only read, and pinned regions
        // with the rights that the request needs. The kernel checks the remote ones.
        let moved = unsafe {
            call(self.pid, local.as_ptr(), local.len() as _, announced.iovecs(), RANGES as _, 0)
        };
        if moved < 0 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
            self.denied.store(true, Relaxed);
        }
        (moved == len as isize + 1).then_some(())
    }

    /// The kernel copies range by range, so a Write's last word gets a range of its own.
    fn remote_ranges(&self, start: usize, len: usize, writes: bool) -> [(usize, usize); RANGES] {
        let end = start + len;
        let words_end = if writes { (end - end % WORD).max(start) } else { end };
        let last_word = if writes { words_end.saturating_sub(WORD).max(start) } else { end };
        [
            (self.canary, 1),
            (start, last_word - start),
            (last_word, words_end - last_word),
            (words_end, end - words_end),
        ]
    }
}

fn pin_local<'a>(
    keys: &'a Keys,
    request: &Shortcut<'_>,
    mut remote: usize,
    pins: &mut ArrayVec<Pinned<'a>, MAX_PIECES>,
    iovecs: &mut ArrayVec<libc::iovec, { MAX_PIECES + 1 }>,
) -> Option<()> {
    match request.local {
        Buffers::Inline(data) => iovecs
            .push(libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() }),
        Buffers::Registered { pd, sges } => {
            let needs = if request.writes { Rights::empty() } else { Rights::LOCAL_WRITE };
            for sge in sges.iter().filter(|sge| sge.len > 0) {
                // The kernel would copy a word that spans two entries in two halves.
                if !pins.is_empty() && !remote.is_multiple_of(WORD) {
                    return None;
                }
                let pinned = keys
                    .pin(&Place { pd, key: sge.lkey, addr: sge.addr, needs }, sge.len.into())
                    .ok()?;
                iovecs
                    .push(libc::iovec { iov_base: pinned.start.cast(), iov_len: sge.len as usize });
                pins.push(pinned);
                remote += sge.len as usize;
            }
        }
    }
    Some(())
}

/// The kernel's id of this thread, without a system call each time.
fn thread_id() -> i32 {
    thread_local!(static CACHED: std::cell::Cell<Option<(Epoch, i32)>> = const { std::cell::Cell::new(None) });
    match CACHED.get() {
        Some((epoch, id)) if !epoch.is_inherited() => id,
        _ => {
            let id = rustix::thread::gettid().as_raw_nonzero().get();
            CACHED.set(Some((Epoch::current(), id)));
            id
        }
    }
}
