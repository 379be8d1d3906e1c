//! Revoking a direct access that is under way.
//!
//! An initiator may be stopped between checking a key and making its system call, and go on long
//! after the key has died. So the call's remote ranges lie in memory that both share. The owner
//! spoils the first, and then need wait only for a call that is already in the kernel.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::Duration;

use rustix::io::Errno;
use softverbs_os::barrier::Scope;
use softverbs_os::{self as os, Epoch};
use softverbs_wire::{Key, Qpn};

use crate::atomic::{AtomicU64, fence, heavy_barrier, light_barrier};

/// A call names the probe page, the bulk of the data, its last whole word and the bytes after that.
pub const RANGES: usize = 4;
/// The ranges of a call that carries several Writes, with the probe page.
pub const SCATTERED_RANGES: usize = 127;
/// Threads of one initiator that may be in one owner's memory at once. Others use the ring.
const PASSING_ENTRIES: usize = 8;
/// Its accesses that may stand at once.
const STANDING_ENTRIES: usize = 8;

/// How long to wait for an initiator's thread whose state cannot be read from `/proc`.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// No process can map this address, so a call whose first range lies there fails and copies nothing.
pub(crate) const UNMAPPABLE: usize = 0xffff << 48;

const CLAIMED: u64 = 1;
/// The ranges are filled in, and the upper bits of the state hold the key and the QP number.
const ARMED: u64 = 2;
/// The owner is spoiling the ranges, so the entry must not be filled again yet.
const REVOKING: u64 = 4;

/// The R_Key and the responder's QP that a direct access uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectAccess {
    pub key: Key,
    pub qpn: Qpn,
}

/// Laid out as a `struct iovec`.
#[repr(C)]
struct SharedIovec {
    start: AtomicUsize,
    len: AtomicUsize,
}

#[repr(C, align(128))]
struct AccessEntry<const N: usize = RANGES> {
    state: AtomicU64,
    /// The thread that makes the access. For one that stands, it is 0 between copies.
    thread: AtomicU64,
    /// It is 0 once the access has been revoked. A plain copy looks here, and the kernel at the ranges.
    validity: AtomicUsize,
    ranges: [SharedIovec; N],
}

/// The accesses that one initiator has under way in one owner's memory. Both processes map this.
#[repr(C)]
pub struct DirectAccesses {
    entries: [AccessEntry; PASSING_ENTRIES + STANDING_ENTRIES],
    scattered: AccessEntry<SCATTERED_RANGES>,
    /// Not 0 once the owner has ceased to trust the initiator.
    withdrawn: AtomicI32,
}

// SAFETY: atomics only.
unsafe impl softverbs_os::mapping::Shareable for DirectAccesses {}

/// An announced access. It ends when this is dropped.
pub struct AnnouncedAccess<'a, const N: usize = RANGES>(&'a AccessEntry<N>);

impl<const N: usize> AnnouncedAccess<'_, N> {
    /// The remote ranges, for the system call.
    #[inline]
    pub fn iovecs(&self) -> *const libc::iovec {
        self.0.ranges.as_ptr().cast()
    }

    /// A word that is 0 once the access has been revoked.
    #[inline]
    pub fn validity(&self) -> &AtomicUsize {
        &self.0.validity
    }
}

impl<const N: usize> Drop for AnnouncedAccess<'_, N> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.fetch_and(REVOKING, Release);
    }
}

/// An access that serves many copies. It is the index of its entry.
pub struct StandingAccess(usize);

/// One copy under a standing access. It ends when this is dropped.
pub struct Copying<'a>(&'a AccessEntry);

impl Copying<'_> {
    /// A word that is 0 once the access has been revoked.
    #[inline(always)]
    pub fn validity(&self) -> &AtomicUsize {
        &self.0.validity
    }
}

impl Drop for Copying<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.thread.store(0, Release);
    }
}

impl<const N: usize> AccessEntry<N> {
    #[inline]
    fn claim(&self) -> bool {
        self.state.compare_exchange(0, CLAIMED, Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn arm(&self, access: DirectAccess, thread: i32, ranges: &[(usize, usize)]) {
        self.thread.store(thread.cast_unsigned().into(), Relaxed);
        self.validity.store(1, Relaxed);
        for (range, &(start, len)) in self.ranges.iter().zip(ranges) {
            range.start.store(start, Relaxed);
            range.len.store(len, Relaxed);
        }
        let names = u64::from(access.key.0) << 32 | u64::from(access.qpn.get()) << 8;
        self.state.store(names | ARMED | CLAIMED, Release);
        // Either the owner sees this entry, or our second check sees the withdrawn key or QP.
        fence(SeqCst);
    }

    /// The thread that may be copying.
    fn copier(&self) -> Option<i32> {
        let thread = self.thread.load(Acquire) as i32;
        (self.state.load(Acquire) & ARMED != 0 && thread != 0).then_some(thread)
    }

    fn revoke(&self, pid: i32, concerns: impl Fn(DirectAccess) -> bool, stands: bool) {
        let mark = |state: u64| {
            let (key, qpn) = (Key((state >> 32) as u32), Qpn::new(state as u32 >> 8));
            (state & ARMED != 0 && concerns(DirectAccess { key, qpn })).then_some(state | REVOKING)
        };
        if self.state.fetch_update(SeqCst, SeqCst, mark).is_err() {
            return;
        }
        // Only one word of the ranges changes, since the kernel may load them in any order.
        self.ranges[0].start.store(UNMAPPABLE, Relaxed);
        self.validity.store(0, Relaxed);
        if stands {
            heavy_barrier(Scope::AnyProcess)
        } else {
            fence(SeqCst)
        }
        let deadline = os::now() + CALL_TIMEOUT;
        while let Some(thread) = self.copier()
            && may_be_in_kernel(pid, thread).unwrap_or(os::now() < deadline)
        {
            os::sleep(Duration::from_micros(20));
        }
        self.state.fetch_and(!REVOKING, Release);
    }
}

impl DirectAccesses {
    /// The owner ceases to trust the initiator. Accesses under way go on, and can still be revoked.
    pub fn withdraw(&self) {
        self.withdrawn.store(1, SeqCst);
    }

    #[inline]
    pub fn are_withdrawn(&self) -> bool {
        self.withdrawn.load(Relaxed) != 0
    }

    /// The initiator records an access here, and must then check the key and the QP again.
    #[inline]
    pub fn announce(
        &self,
        access: DirectAccess,
        thread: i32,
        ranges: [(usize, usize); RANGES],
    ) -> Option<AnnouncedAccess<'_>> {
        let entry = self.entries[..PASSING_ENTRIES].iter().find(|entry| entry.claim())?;
        entry.arm(access, thread, &ranges);
        Some(AnnouncedAccess(entry))
    }

    /// Like [`Self::announce`], for up to [`SCATTERED_RANGES`].
    pub(crate) fn announce_scattered(
        &self,
        access: DirectAccess,
        thread: i32,
        ranges: &[(usize, usize)],
    ) -> Option<AnnouncedAccess<'_, SCATTERED_RANGES>> {
        self.scattered.claim().then(|| {
            self.scattered.arm(access, thread, ranges);
            AnnouncedAccess(&self.scattered)
        })
    }

    /// Like [`Self::announce`], for an access that stands until it is revoked or given up. Heavy
    /// barriers must reach this process.
    pub(crate) fn announce_standing(&self, access: DirectAccess) -> Option<StandingAccess> {
        let index = (PASSING_ENTRIES..self.entries.len()).find(|&at| self.entries[at].claim())?;
        self.entries[index].arm(access, 0, &[(0, 0); RANGES]);
        Some(StandingAccess(index))
    }

    /// One thread at a time may copy under an access.
    #[inline(always)]
    pub(crate) fn begin_copy(&self, access: &StandingAccess, thread: i32) -> Copying<'_> {
        let entry = &self.entries[access.0];
        entry.thread.store(thread.cast_unsigned().into(), Relaxed);
        // Either the owner sees the thread, or the copy sees that it is revoked.
        light_barrier();
        Copying(entry)
    }

    pub(crate) fn is_revoked(&self, access: &StandingAccess) -> bool {
        self.entries[access.0].validity.load(Relaxed) == 0
    }

    pub(crate) fn give_up(&self, access: StandingAccess) {
        drop(AnnouncedAccess(&self.entries[access.0]));
    }

    /// Ends the accesses of process `pid` for which `concerns` holds. The owner calls this after
    /// withdrawing a key or a QP, from one thread at a time.
    pub fn revoke(&self, pid: i32, concerns: impl Fn(DirectAccess) -> bool) {
        for (index, entry) in self.entries.iter().enumerate() {
            entry.revoke(pid, &concerns, index >= PASSING_ENTRIES);
        }
        self.scattered.revoke(pid, &concerns, false);
    }
}

/// The copy runs, or waits for a page, until it is done. So a thread that is stopped, frozen,
/// asleep or gone is not in it. `None` if a change of user or root has hidden its state.
fn may_be_in_kernel(pid: i32, thread: i32) -> Option<bool> {
    match os::process::thread_state(pid, thread) {
        Ok(state) => Some(matches!(state, b'R' | b'D')),
        Err(_) if !os::process::has_thread(pid, thread) => Some(false),
        Err(Errno::NOENT | Errno::ACCESS | Errno::PERM) => None,
        Err(_) => Some(true),
    }
}

/// The kernel's id of this thread, without a system call each time.
#[inline(always)]
pub(super) fn thread_id() -> i32 {
    thread_local!(static CACHED: Cell<Option<(Epoch, i32)>> = const { Cell::new(None) });
    match CACHED.get() {
        Some((epoch, id)) if !epoch.is_inherited() => id,
        _ => {
            let id = rustix::thread::gettid().as_raw_nonzero().get();
            CACHED.set(Some((Epoch::current(), id)));
            id
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use softverbs_os::mapping::Mapping;

    #[test]
    fn revoking_does_not_wait_for_an_access_that_only_stands() {
        let accesses = Mapping::<DirectAccesses>::private().unwrap();
        let access = DirectAccess { key: Key(1), qpn: Qpn::new(0x1_0002) };
        let standing = accesses.announce_standing(access).unwrap();
        drop(accesses.begin_copy(&standing, thread_id()));
        assert!(!accesses.is_revoked(&standing));
        accesses.revoke(std::process::id() as i32, |seen| seen == access);
        assert_eq!(accesses.begin_copy(&standing, thread_id()).validity().load(Relaxed), 0);
    }

    #[test]
    fn revoking_spoils_a_stalled_access_and_spares_others() {
        let accesses = Mapping::<DirectAccesses>::private().unwrap();
        let access = |key| DirectAccess { key: Key(key), qpn: Qpn::new(0x1_0002) };
        let (mut from, mut to) = ([7_u8; RANGES], [0_u8; RANGES]);
        let ranges = std::array::from_fn(|at| (to.as_mut_ptr().expose_provenance() + at, 1));
        let local = libc::iovec { iov_base: from.as_mut_ptr().cast(), iov_len: RANGES };
        // SAFETY: both arrays are ours, and have that many bytes.
        let write = |announced: &AnnouncedAccess<'_>| unsafe {
            libc::process_vm_writev(libc::getpid(), &local, 1, announced.iovecs(), RANGES as _, 0)
        };
        // No thread has id 0, so this one counts as gone.
        let doomed = accesses.announce(access(1), 0, ranges).unwrap();
        let spared = accesses.announce(access(2), 0, ranges).unwrap();
        accesses.revoke(std::process::id() as i32, |seen| seen == access(1));
        assert_eq!((write(&doomed), doomed.validity().load(Relaxed), to), (-1, 0, [0; RANGES]));
        assert_eq!((write(&spared), spared.validity().load(Relaxed), to), (RANGES as _, 1, from));
        drop(doomed);
        assert_eq!(accesses.entries[0].state.load(Relaxed), 0);
    }
}
