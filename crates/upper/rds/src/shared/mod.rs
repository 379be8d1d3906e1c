//! What programs and the keeper share: the layout of their memory files, and their requests.

mod mapping;
pub mod records;
pub mod requests;
mod ring;
mod sock;

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::io::Errno;
use softverbs_os::mapping::Shareable;

pub use self::mapping::{
    SharedBytes, create_file, create_mapping, extend_file, file_len, split_off, take,
};
pub use self::ring::{Reader, Ring, Writer};
pub use self::sock::{Queue, SharedSock, socket_name};
use crate::Result;
use crate::wire::MAP_LEN;

/// The most sockets that a keeper has bound at once.
pub const MAX_SOCKETS: usize = 16384;

/// A mutex for the processes that have one socket, which the death of its holder frees.
#[repr(C, align(64))]
pub struct Lock(UnsafeCell<libc::pthread_mutex_t>);

pub struct Held<'a>(&'a Lock);

impl Lock {
    /// # Safety
    ///
    /// Nobody else may have it yet.
    unsafe fn initialise(&self) {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call initialises the attributes.
        unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutexattr_settype(attributes, libc::PTHREAD_MUTEX_ERRORCHECK);
            libc::pthread_mutex_init(self.0.get(), attributes);
        }
    }

    /// Fails in a signal handler that has interrupted its holder.
    pub fn hold(&self) -> Result<Held<'_>> {
        // SAFETY: it is initialised. What it guards changes by single stores, and so is whole.
        match unsafe { libc::pthread_mutex_lock(self.0.get()) } {
            0 => {}
            // SAFETY: as above.
            libc::EOWNERDEAD => _ = unsafe { libc::pthread_mutex_consistent(self.0.get()) },
            other => return Err(Errno::from_raw_os_error(other)),
        }
        Ok(Held(self))
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread holds it, as a `Held` cannot be sent.
        unsafe { libc::pthread_mutex_unlock(self.0.0.get()) };
    }
}

/// The sockets that have work for the keeper, as a bitmap that all programs map.
#[repr(C)]
pub struct PendingSlots {
    /// The keeper must be woken by its doorbell.
    pub is_asleep: AtomicBool,
    /// A bit for each slot.
    bits: [AtomicU64; MAX_SOCKETS / 64],
}

// SAFETY: atomics only.
unsafe impl Shareable for PendingSlots {}

impl PendingSlots {
    /// Marks a socket's slot. Returns whether the keeper sleeps, so that its doorbell must be rung
    /// too.
    pub fn mark_pending(&self, slot: usize) -> bool {
        let (word, bit) = (&self.bits[slot % MAX_SOCKETS / 64], 1 << (slot % 64));
        if word.load(SeqCst) & bit == 0 {
            word.fetch_or(bit, SeqCst);
        }
        self.is_asleep.load(SeqCst)
    }

    pub fn is_any(&self) -> bool {
        self.bits.iter().any(|word| word.load(SeqCst) != 0)
    }

    pub fn take_all(&self) -> Vec<usize> {
        let mut slots = Vec::new();
        for (index, word) in self.bits.iter().enumerate().filter(|(_, it)| it.load(SeqCst) != 0) {
            let bits = word.swap(0, SeqCst);
            slots.extend((0..64).filter(|bit| bits >> bit & 1 != 0).map(|bit| index * 64 + bit));
        }
        slots
    }
}

/// The congested ports of another host.
#[repr(C)]
pub struct CongestionMap([AtomicU64; MAP_LEN / 8]);

// SAFETY: atomics only.
unsafe impl Shareable for CongestionMap {}

impl CongestionMap {
    pub fn has(&self, port: u16) -> bool {
        self.0[usize::from(port) / 64].load(SeqCst) & port_bit(port) != 0
    }

    /// Takes a map from the wire, and returns the [`port_bit`]s of the ports that it frees.
    pub fn replace(&self, map: &[u8; MAP_LEN]) -> u64 {
        let words = self.0.iter().zip(map.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)));
        let changed = words.filter(|(word, new)| word.load(Relaxed) != *new);
        changed.fold(0, |freed, (word, new)| freed | word.swap(new, SeqCst) & !new)
    }
}

/// A port's bit in the 64-bit mask of an `RDS_CMSG_CONG_UPDATE`, which ports share modulo 64.
pub fn port_bit(port: u16) -> u64 {
    1 << (port % 64)
}
