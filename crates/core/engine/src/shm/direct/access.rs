//! Taking back an access that is under way.
//!
//! An initiator may be stopped between checking a key and making its system call, and go on long
//! after the key has died. So the call's remote ranges lie in memory that both share. The owner
//! zeroes their lengths, and then need wait only for a call that is already in the kernel.

use std::fmt::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::Duration;

use arrayvec::ArrayString;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, read};
use rustix::thread::{Timespec, nanosleep};
use softverbs_wire::{Key, Qpn};

use crate::atomic::{AtomicU64, fence};
use crate::os;

/// The canary, the bulk, the last whole word and the bytes after it.
pub const RANGES: usize = 4;
/// Threads of one initiator that may be in one owner's memory at once. Others use the ring.
const ENTRIES: usize = 8;

/// How long to wait for a thread of which it cannot be told whether it is stopped.
const LONGEST_CALL: Duration = Duration::from_secs(3);

const CLAIMED: u64 = 1;
/// The ranges are filled in, and the rest of the word says what they go through.
const ARMED: u64 = 2;
/// The owner is zeroing the ranges, so the entry must not be filled again yet.
const REVOKING: u64 = 4;

/// What an access goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub key: Key,
    pub qpn: Qpn,
}

/// Laid out as a `struct iovec`.
#[repr(C)]
struct Range {
    start: AtomicUsize,
    len: AtomicUsize,
}

#[repr(C, align(128))]
struct Entry {
    state: AtomicU64,
    thread: AtomicI32,
    ranges: [Range; RANGES],
}

#[repr(C)]
pub struct Accesses {
    entries: [Entry; ENTRIES],
    /// Not 0 once the owner has ceased to trust the initiator.
    withdrawn: AtomicI32,
}

/// An announced access. It ends when this is dropped.
pub struct Announced<'a>(&'a Entry);

impl Announced<'_> {
    /// The remote ranges, for the system call.
    pub fn iovecs(&self) -> *const libc::iovec {
        self.0.ranges.as_ptr().cast()
    }

    /// A word that is 0 once the access has been revoked.
    #[inline]
    pub fn validity(&self) -> &AtomicUsize {
        &self.0.ranges[0].len
    }
}

impl Drop for Announced<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_and(REVOKING, Release);
    }
}

impl Accesses {
    /// For the owner. Accesses that are under way go on, and can still be revoked.
    pub fn withdraw(&self) {
        self.withdrawn.store(1, SeqCst);
    }

    #[inline]
    pub fn are_withdrawn(&self) -> bool {
        self.withdrawn.load(Relaxed) != 0
    }

    /// For the initiator, which must check the key and the gate again afterwards.
    #[inline]
    pub fn announce(
        &self,
        access: Access,
        thread: i32,
        ranges: [(usize, usize); RANGES],
    ) -> Option<Announced<'_>> {
        let claim =
            |entry: &&Entry| entry.state.compare_exchange(0, CLAIMED, Acquire, Relaxed).is_ok();
        let entry = self.entries.iter().find(claim)?;
        entry.thread.store(thread, Relaxed);
        for (range, (start, len)) in entry.ranges.iter().zip(ranges) {
            range.start.store(start, Relaxed);
            range.len.store(len, Relaxed);
        }
        let names = u64::from(access.key.0) << 32 | u64::from(access.qpn.get()) << 8;
        entry.state.store(names | ARMED | CLAIMED, Release);
        // Either the owner sees that, or our second check sees what it has withdrawn.
        fence(SeqCst);
        Some(Announced(entry))
    }

    /// For the owner, after withdrawing a key or closing a gate: ends the accesses of process `pid`
    /// that `concerns` picks. Only one thread may do this at a time.
    pub fn revoke(&self, pid: i32, concerns: impl Fn(Access) -> bool) {
        for entry in &self.entries {
            let seize = |state: u64| {
                let access =
                    Access { key: Key((state >> 32) as u32), qpn: Qpn::new(state as u32 >> 8) };
                (state & ARMED != 0 && concerns(access)).then_some(state | REVOKING)
            };
            if entry.state.fetch_update(SeqCst, SeqCst, seize).is_err() {
                continue;
            }
            // Last first: the kernel reads forwards, so it can only ever see a prefix.
            for range in entry.ranges.iter().rev() {
                range.len.store(0, SeqCst);
            }
            let deadline = os::now() + LONGEST_CALL;
            while entry.state.load(Acquire) & ARMED != 0
                && may_be_in_kernel(pid, entry.thread.load(Relaxed)).unwrap_or(os::now() < deadline)
            {
                let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 20_000 });
            }
            entry.state.fetch_and(!REVOKING, Release);
        }
    }
}

/// The copy runs, or waits for a page, until it is done. So a thread that is stopped, frozen,
/// asleep or gone is not in it. `None` if a change of user or root has hidden its state.
fn may_be_in_kernel(pid: i32, thread: i32) -> Option<bool> {
    // A key may be revoked from inside `malloc`, so this does not allocate.
    let mut path = ArrayString::<64>::new();
    let _ = write!(path, "/proc/{pid}/task/{thread}/stat");
    // The state comes early, and only numbers follow it.
    let mut stat = [0; 128];
    let file = open(path.as_str(), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    match file.and_then(|file| read(file, &mut stat)) {
        // The state follows the name, which is in parentheses and may hold anything.
        Ok(len) => Some(matches!(
            stat[..len].rsplit(|&byte| byte == b')').next(),
            Some([b' ', b'R' | b'D', ..])
        )),
        Err(_) if !os::process::has_thread(pid, thread) => Some(false),
        Err(Errno::NOENT | Errno::ACCESS | Errno::PERM) => None,
        Err(_) => Some(true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::mapping::Mapping;
    use crate::shm::ring::Ring;

    #[test]
    fn revoking_empties_a_stalled_access_and_spares_others() {
        let ring = Mapping::<Ring>::private().unwrap();
        let access = |key| Access { key: Key(key), qpn: Qpn::new(0x1_0002) };
        let lens = |announced: &Announced<'_>| {
            announced.0.ranges.each_ref().map(|range| range.len.load(Relaxed))
        };
        // No thread has id 0, so this one counts as gone.
        let doomed = ring.accesses.announce(access(1), 0, [(0, 5); RANGES]).unwrap();
        let spared = ring.accesses.announce(access(2), 0, [(0, 5); RANGES]).unwrap();
        ring.accesses.revoke(std::process::id() as i32, |seen| seen == access(1));
        assert_eq!((lens(&doomed), lens(&spared)), ([0; RANGES], [5; RANGES]));
        drop(doomed);
        assert_eq!(ring.accesses.entries[0].state.load(Relaxed), 0);
    }
}
