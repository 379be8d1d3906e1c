//! Reaching into a peer's memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use arc_swap::{ArcSwapOption, Guard};
use arrayvec::ArrayVec;
use softverbs_proto::ib::Shortcut;
use softverbs_proto::verbs::{Access as Rights, Buffers, Place};
use softverbs_wire::{Mtu, Qpn};

use super::access::{Access, Accesses, Announced, RANGES};
use super::gates::{Gates, Terms};
use crate::Epoch;
use crate::limits::MAX_SGE;
use crate::memory::{self, ArenaName, KeyGuard, Keys, Lease, Located, PeerArena, PublishedKeys};
use crate::os::fork::Fd;
use crate::os::lock;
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

/// How the bytes get across.
pub enum Means {
    SystemCall,
    /// A copy to or from our mapping of the peer's arena.
    Mapping(Lease, Guard<Option<Arc<PeerArena>>>),
}

/// A peer's leave to use the direct route.
pub struct Grant {
    pid: i32,
    canary: usize,
    keys: PublishedKeys,
    gates: Mapping<Gates>,
    /// Mapped when it is needed, unless that has failed for it before.
    arena: ArcSwapOption<PeerArena>,
    unmappable: Mutex<Option<ArenaName>>,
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
            keys: PublishedKeys::of_peer(keys).ok()?,
            gates: Mapping::of_peer(gates, false).ok()?,
            arena: ArcSwapOption::empty(),
            unmappable: Mutex::default(),
            denied: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn allows_system_calls(&self) -> bool {
        !self.denied.load(Relaxed)
    }

    /// The peer has died or is no longer trusted, and its memory must not live on in our mapping. A copy that is under way
    /// keeps it until its end.
    pub fn let_go(&self) {
        self.arena.store(None);
    }

    /// [`Means::Mapping`], if it would serve for the request.
    #[inline]
    pub fn mapping_for(&self, from: &Requester<'_>, request: &Shortcut<'_>) -> Option<Means> {
        let start = self.locate(from, request)?.1.arena_offset()?;
        let (lease, name, mut arena) = (Lease::take()?, self.keys.arena(), self.arena.load());
        let range = start..start + request.len as usize;
        if arena.as_ref().is_none_or(|arena| arena.address_of(name, &range).is_none()) {
            self.map_arena(name)?;
            arena = self.arena.load();
        }
        Some(Means::Mapping(lease, arena))
    }

    /// The peer's arena is new to us, or has grown.
    #[cold]
    fn map_arena(&self, name: ArenaName) -> Option<()> {
        let mut refused = lock(&self.unmappable);
        if *refused == Some(name) {
            return None;
        }
        let arena = PeerArena::map(self.pid, name).inspect_err(|_| *refused = Some(name)).ok()?;
        self.arena.store(Some(Arc::new(arena)));
        Some(())
    }

    #[inline]
    fn locate(&self, from: &Requester<'_>, request: &Shortcut<'_>) -> Option<(Terms, Located<'_>)> {
        let needs = rights_for(request);
        let terms = self.gates.of(from.peer).admits(from.qpn, from.mtu, needs)?;
        let place =
            Place { pd: terms.pd(), key: request.remote.rkey, addr: request.remote.addr, needs };
        Some((terms, self.keys.locate(&place, request.len.into())?))
    }

    /// Carries out the whole request, or returns `None`. Then its last word is still unwritten, and
    /// it can be sent through the ring.
    #[inline]
    pub fn carry_out(
        &self,
        accesses: &Accesses,
        from: &Requester<'_>,
        request: &Shortcut<'_>,
        means: &Means,
    ) -> Option<()> {
        let gate = self.gates.of(from.peer);
        let (terms, target) = self.locate(from, request).filter(|_| gate.expects(request.psn))?;
        let len = request.len as usize;

        let (mut canary, mut held, mut local) = (0_u8, ArrayVec::new(), ArrayVec::new());
        local.push(libc::iovec { iov_base: (&raw mut canary).cast(), iov_len: 1 });
        hold_local(from.keys, request, target.address(), &mut held, &mut local)?;

        let ranges = self.remote_ranges(target.address(), len, request.writes);
        let access = Access { key: request.remote.rkey, qpn: from.peer };
        let announced = accesses.announce(access, thread_id(), ranges)?;
        let admitted = gate.admits(from.qpn, from.mtu, rights_for(request));
        if !target.is_current(Relaxed) || admitted != Some(terms) || !gate.expects(request.psn) {
            return None;
        }
        let Means::Mapping(lease, arena) = means else {
            return self.call(request, &local, &announced);
        };
        let start = target.arena_offset()?;
        let mut remote = arena.as_ref()?.address_of(self.keys.arena(), &(start..start + len))?;
        let _ready = held.iter().any(KeyGuard::may_fault).then(memory::prepare_thread);
        for piece in &local[1..] {
            let (ours, len) = (piece.iov_base.cast(), piece.iov_len);
            let span =
                if request.writes { (remote, ours as _, len) } else { (ours, remote as _, len) };
            // SAFETY: the pieces add up to a range of the arena. Each is inline data that is only
            // read, or a held region with the rights that the request needs.
            unsafe { lease.copy(span, remote.addr(), announced.validity()) }.then_some(())?;
            remote = remote.wrapping_add(len);
        }
        Some(())
    }

    fn call(
        &self,
        request: &Shortcut<'_>,
        local: &[libc::iovec],
        announced: &Announced<'_>,
    ) -> Option<()> {
        let call = if request.writes { libc::process_vm_writev } else { libc::process_vm_readv };
        // SAFETY: the local ranges are a byte for the canary, inline data that is only read, and
        // held regions with the rights that the request needs. The kernel checks the remote ones.
        let moved = unsafe {
            call(self.pid, local.as_ptr(), local.len() as _, announced.iovecs(), RANGES as _, 0)
        };
        if moved < 0 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
            self.denied.store(true, Relaxed);
        }
        (moved == request.len as isize + 1).then_some(())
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

#[inline]
fn rights_for(request: &Shortcut<'_>) -> Rights {
    if request.writes { Rights::REMOTE_WRITE } else { Rights::REMOTE_READ }
}

#[inline]
fn hold_local<'a>(
    keys: &'a Keys,
    request: &Shortcut<'_>,
    mut remote: usize,
    held: &mut ArrayVec<KeyGuard<'a>, MAX_PIECES>,
    iovecs: &mut ArrayVec<libc::iovec, { MAX_PIECES + 1 }>,
) -> Option<()> {
    match request.local {
        Buffers::Inline(data) => iovecs
            .push(libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() }),
        Buffers::Registered { pd, sges } => {
            let needs = if request.writes { Rights::empty() } else { Rights::LOCAL_WRITE };
            for sge in sges.iter().filter(|sge| sge.len > 0) {
                // The kernel would copy a word that spans two entries in two halves.
                if !held.is_empty() && !remote.is_multiple_of(WORD) {
                    return None;
                }
                let guard = keys
                    .hold(&Place { pd, key: sge.lkey, addr: sge.addr, needs }, sge.len.into())
                    .ok()
                    .filter(KeyGuard::is_plain)?;
                iovecs
                    .push(libc::iovec { iov_base: guard.start.cast(), iov_len: sge.len as usize });
                held.push(guard);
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
