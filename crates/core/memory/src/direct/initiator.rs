//! The initiator's side of the direct route, which reads and writes a peer's memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use arc_swap::{ArcSwapOption, Guard};
use arrayvec::ArrayVec;
use softverbs_config::limits::MAX_SGE;
use softverbs_os::mapping::Mapping;
use softverbs_os::{Fd, barrier, lock};
use softverbs_proto::ib::Shortcut;
use softverbs_proto::verbs::{Access, Buffers, Place, Region};
use softverbs_wire::{Key, Mtu, Psn, Qpn};

use super::access::{DirectAccess, DirectAccesses, RANGES, SCATTERED_RANGES, thread_id};
use super::copy::DirectCopy;
use super::mapped::MappedRegion;
use super::qps::{PublishedQps, QpAccess};
use crate::arena::{ArenaName, PeerArena};
use crate::guard::{WORD, handler, rseq::RseqCopier};
use crate::keys::{KeyGuard, Keys, entry::Located, published::PublishedKeys};
use crate::regions::access::BusyKeys;

const MAX_PIECES: usize = MAX_SGE as usize;

/// The QP that makes the copy.
pub struct Requester<'a> {
    pub qpn: Qpn,
    pub peer: Qpn,
    pub mtu: Mtu,
    pub keys: &'a Keys,
}

/// Where a request leads in the peer, which allowed it a moment ago.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    qp_access: QpAccess,
    located: Located<'a>,
}

/// How the bytes are copied.
pub enum Means {
    SystemCall,
    /// A copy to or from our mapping of the peer's arena.
    Mapping(RseqCopier, Guard<Option<Arc<PeerArena>>>),
}

/// What a peer that trusts us shares for the direct route: its keys, its QPs and its arena.
pub struct Grant {
    pid: i32,
    probe: usize,
    keys: PublishedKeys,
    qps: Mapping<PublishedQps>,
    /// It is mapped on first use.
    arena: ArcSwapOption<PeerArena>,
    /// The last arena that could not be mapped, which is not tried again.
    unmappable: Mutex<Option<ArenaName>>,
    /// The kernel has refused a `process_vm` call, as it does under Yama or seccomp.
    denied: AtomicBool,
}

impl Grant {
    /// Parses the message that `Owner::grant` sends.
    pub fn parse(pid: i32, message: &[u8], fds: &[Fd]) -> Option<Self> {
        let [keys, qps] = fds else { return None };
        Some(Self {
            pid,
            probe: usize::from_ne_bytes(message.try_into().ok()?),
            keys: PublishedKeys::of_peer(keys).ok()?,
            qps: Mapping::of_peer(qps, false).ok()?,
            arena: ArcSwapOption::empty(),
            unmappable: Mutex::default(),
            denied: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn allows_system_calls(&self) -> bool {
        !self.denied.load(Relaxed)
    }

    /// Unmaps the arena of a peer that has died or is no longer trusted, so that our mapping does
    /// not keep its memory allocated. A copy that is under way keeps the mapping until it ends.
    pub fn unmap(&self) {
        self.arena.store(None);
    }

    /// [`Means::Mapping`], if the request's target lies in an arena that we can map.
    #[inline]
    pub fn mapping_for(&self, target: &Target<'_>, request: &DirectCopy<'_>) -> Option<Means> {
        let start = target.located.arena_offset()?;
        let (copier, name, mut arena) =
            (RseqCopier::for_thread()?, self.keys.arena(), self.arena.load());
        let range = start..start + request.len as usize;
        if arena.as_ref().is_none_or(|arena| arena.address_of(name, &range).is_none()) {
            self.map_arena(name)?;
            arena = self.arena.load();
        }
        Some(Means::Mapping(copier, arena))
    }

    /// Maps an arena that is new to us, or has grown.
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

    /// `None` if the peer's QP or key would refuse the request.
    #[inline]
    pub fn locate(&self, from: &Requester<'_>, request: &DirectCopy<'_>) -> Option<Target<'_>> {
        let (needs, remote) = (request.remote_needs, &request.remote);
        let qp_access = self.qps.of(from.peer).admits(from.qpn, from.mtu, request.qp_needs())?;
        let place = Place { pd: qp_access.pd(), key: remote.rkey, addr: remote.addr, needs };
        Some(Target { qp_access, located: self.keys.locate(&place, request.len.into())? })
    }

    /// Whether the QP `peer` has executed all requests before this PSN, and no others.
    #[inline(always)]
    pub fn expects(&self, peer: Qpn, psn: Psn) -> bool {
        self.qps.of(peer).expects(psn)
    }

    /// Whether an InfiniBand QP takes requests with this P_Key by the path that has this tag.
    pub fn admits_path(&self, peer: Qpn, tag: u16, pkey: u16) -> bool {
        self.qps.of(peer).admits_path(tag, pkey)
    }

    /// Carries out the whole request, or returns `None`. Then its last word is still unwritten, and
    /// it can be sent through the ring. `proceeds` has the last say, once the peer could revoke the access.
    #[inline]
    pub fn carry_out(
        &self,
        accesses: &DirectAccesses,
        from: &Requester<'_>,
        (request, target): (&DirectCopy<'_>, &Target<'_>),
        means: &Means,
        proceeds: impl FnOnce() -> bool,
    ) -> Option<()> {
        let qp = self.qps.of(from.peer);
        let &Target { qp_access, located: target } = target;
        let len = request.len as usize;

        let (mut probe, mut held, mut local) = (0_u8, ArrayVec::new(), ArrayVec::new());
        local.push(iovec(&raw mut probe, 1));
        hold_local(from.keys, request, target.address(), &mut held, &mut local)?;

        let ranges = self.remote_ranges(target.address(), len, request.ends_write);
        let access = DirectAccess { key: request.remote.rkey, qpn: from.peer };
        let announced = accesses.announce(access, thread_id(), ranges)?;
        let admitted = qp.admits(from.qpn, from.mtu, request.qp_needs());
        if !target.is_current() || admitted != Some(qp_access) || !proceeds() {
            return None;
        }
        let Means::Mapping(copier, arena) = means else {
            let pieces = local[1..].iter().map(|piece| piece.iov_base.addr());
            if cfg!(target_arch = "aarch64")
                && !suits_copy_by_words(request, pieces, target.address())
            {
                return None;
            }
            // SAFETY: the local ranges are a byte for the probe page, inline data that is only read,
            // and held regions with the rights that the request needs.
            let moved = unsafe { self.call(request.writes, &local, (announced.iovecs(), RANGES)) };
            return (moved == Some(len)).then_some(());
        };
        let start = target.arena_offset()?;
        let mut remote = arena.as_ref()?.address_of(self.keys.arena(), &(start..start + len))?;
        let _ready = held.iter().any(KeyGuard::may_fault).then(handler::prepare_thread);
        for piece in &local[1..] {
            let (ours, len) = (piece.iov_base.cast(), piece.iov_len);
            let span =
                if request.writes { (remote, ours as _, len) } else { (ours, remote as _, len) };
            // SAFETY: the pieces add up to a range of the arena. Each is inline data that is only
            // read, or a held region with the rights that the request needs.
            unsafe { copier.copy(span, remote.addr(), announced.validity()) }.then_some(())?;
            remote = remote.wrapping_add(len);
        }
        Some(())
    }

    /// Carries out several Writes through one key with one system call, in order. Each is an address
    /// and a length, and `data` has their bytes end to end. Returns how many are whole, from the first.
    pub fn scatter(
        &self,
        accesses: &DirectAccesses,
        from: &Requester<'_>,
        (key, writes): (Key, &[(u64, usize)]),
        data: &[u8],
    ) -> Option<usize> {
        // Elsewhere the kernel's copy may split the words of unaligned ranges.
        if !cfg!(target_arch = "x86_64") {
            return None;
        }
        let first = writes.iter().map(|&(addr, _)| addr).min()?;
        let end = writes
            .iter()
            .try_fold(first, |end, &(addr, len)| Some(end.max(addr.checked_add(len as u64)?)))?;
        let (qp, needs) = (self.qps.of(from.peer), Access::REMOTE_WRITE);
        let qp_access = qp.admits(from.qpn, from.mtu, needs)?;
        let place = Place { pd: qp_access.pd(), key, addr: first, needs };
        let target = self.keys.locate(&place, end - first)?;

        let mut ranges = ArrayVec::<_, SCATTERED_RANGES>::from_iter([(self.probe, 1)]);
        for &(addr, len) in writes {
            let start = target.address() + (addr - first) as usize;
            let [_, parts @ ..] = self.remote_ranges(start, len, true);
            if ranges.remaining_capacity() < parts.len() {
                break;
            }
            ranges.extend(parts.into_iter().filter(|&(_, len)| len > 0));
        }
        let access = DirectAccess { key, qpn: from.peer };
        let announced = accesses.announce_scattered(access, thread_id(), &ranges)?;
        if !target.is_current() || qp.admits(from.qpn, from.mtu, needs) != Some(qp_access) {
            return None;
        }
        let mut probe = 0_u8;
        let local = [iovec(&raw mut probe, 1), iovec(data.as_ptr().cast_mut(), data.len())];
        // SAFETY: the local ranges are ours, and are only read.
        let mut moved = unsafe { self.call(true, &local, (announced.iovecs(), ranges.len())) }?;
        let is_whole = |&&(_, len): &&_| moved.checked_sub(len).map(|left| moved = left).is_some();
        Some(writes.iter().take_while(is_whole).count())
    }

    /// Announces a standing access to the whole of the target's region, which lies in a mapped arena.
    pub fn open(
        &self,
        accesses: &DirectAccesses,
        from: &Requester<'_>,
        (request, target): (&DirectCopy<'_>, &Target<'_>),
    ) -> Option<MappedRegion> {
        let (key, region) = (request.remote.rkey, target.located.region());
        let region = Region { access: region.access & target.qp_access.serves(), ..region };
        let first = target.located.arena_offset()?.checked_sub(target.located.offset as usize)?;
        let _arena = self.arena.load_full().filter(|_| barrier::is_registered())?;
        let start = _arena
            .address_of(self.keys.arena(), &(first..first.checked_add(region.len as usize)?))?;
        let access = accesses.announce_standing(DirectAccess { key, qpn: from.peer })?;
        let mapped = MappedRegion { access, key, region, start: start.expose_provenance(), _arena };
        let admitted = self.qps.of(from.peer).admits(from.qpn, from.mtu, request.qp_needs());
        if target.located.is_current() && admitted == Some(target.qp_access) {
            return Some(mapped);
        }
        mapped.close(accesses);
        None
    }

    /// Like [`Self::carry_out`], for a region that has been [opened](Self::open) through the QP `peer`.
    #[inline(always)]
    pub fn copy(
        &self,
        (region, accesses): (&MappedRegion, &DirectAccesses),
        peer: Qpn,
        keys: BusyKeys<'_>,
        request: &Shortcut<'_>,
    ) -> Option<()> {
        self.expects(peer, request.psn).then(
            #[inline(always)]
            || region.carry_out(accesses, keys, &request.into()),
        )?
    }

    /// Returns how many bytes were moved after the probe's.
    ///
    /// # Safety
    /// The `local` ranges must allow the copy, and the `count` remote ones be announced.
    #[inline]
    unsafe fn call(
        &self,
        writes: bool,
        local: &[libc::iovec],
        (remote, count): (*const libc::iovec, usize),
    ) -> Option<usize> {
        let call = if writes { libc::process_vm_writev } else { libc::process_vm_readv };
        // SAFETY: the caller's promise. The kernel checks the remote ranges.
        let moved =
            unsafe { call(self.pid, local.as_ptr(), local.len() as _, remote, count as _, 0) };
        if moved < 0 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
            self.denied.store(true, Relaxed);
        }
        usize::try_from(moved - 1).ok()
    }

    /// The kernel copies range by range, so a Write's last word gets a range of its own. Between two
    /// ranges it unpins pages, which is a full barrier.
    #[inline]
    fn remote_ranges(&self, start: usize, len: usize, writes: bool) -> [(usize, usize); RANGES] {
        let end = start + len;
        let words_end = if writes { (end - end % WORD).max(start) } else { end };
        let last_word = if writes { words_end.saturating_sub(WORD).max(start) } else { end };
        [
            (self.probe, 1),
            (start, last_word - start),
            (last_word, words_end - last_word),
            (words_end, end - words_end),
        ]
    }
}

/// On aarch64 the kernel's copy splits words unless both of its addresses are aligned, and the stores
/// after the last whole word may be seen in any order. Such requests are left to the ring.
fn suits_copy_by_words(
    request: &DirectCopy<'_>,
    local: impl Iterator<Item = usize>,
    remote: usize,
) -> bool {
    let has_long_tail = request.ends_write && request.len as usize % WORD > 1;
    let is_aligned = local.chain([remote]).all(|start| start.is_multiple_of(WORD));
    !request.is_one_sided() || is_aligned && !has_long_tail
}

#[inline]
fn iovec(start: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast(), iov_len: len }
}

#[inline]
fn hold_local<'a>(
    keys: &'a Keys,
    request: &DirectCopy<'_>,
    mut remote: usize,
    held: &mut ArrayVec<KeyGuard<'a>, MAX_PIECES>,
    iovecs: &mut ArrayVec<libc::iovec, { MAX_PIECES + 1 }>,
) -> Option<()> {
    match request.local {
        Buffers::Inline(data) => iovecs.push(iovec(data.as_ptr().cast_mut(), data.len())),
        Buffers::InlineParts(_) => return None,
        Buffers::Registered { pd, sges } => {
            let needs = request.local_needs;
            for sge in sges.iter().filter(|sge| sge.len > 0) {
                // The kernel would copy a word that spans two entries in two halves.
                if !held.is_empty() && !remote.is_multiple_of(WORD) {
                    return None;
                }
                let guard = keys
                    .hold(&Place { pd, key: sge.lkey, addr: sge.addr, needs }, sge.len.into())
                    .ok()
                    .filter(KeyGuard::is_plain)?;
                guard.count_use();
                iovecs.push(iovec(guard.start, sge.len as usize));
                held.push(guard);
                remote += sge.len as usize;
            }
        }
    }
    Some(())
}
