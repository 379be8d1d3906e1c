//! All that there is to a socket, in memory that its programs, the keeper and local senders share.
//!
//! Its descriptor is the *near* end of a pair of Unix sockets. It is readable while a byte from the
//! *far* end waits in it, and stops being writable while a large message, the plug, waits in the
//! other direction. The far end hangs up when the last copy of the descriptor has been closed.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant, SystemTime};

use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::time::{ClockId, clock_gettime};

use super::records::{Address, MAX_LETTER, Postmark};
use super::{Layout, Lock, Reader, Ring, Shared};
use crate::{Result, Transport};

/// How many local sockets can deliver to one without the keeper.
const LANES: usize = 32;
/// Bounds what the keeper holds for a socket beyond its send buffer: headers, and RDMA.
const MAX_HELD: u64 = 16 << 20;
/// How long a receiver's promise to keep looking holds, in case it dies.
const WATCH_NANOS: u64 = 1_000_000;
/// How long to wait for a sender that is about to ring, in case it has been stopped.
const RINGER_PATIENCE: Duration = Duration::from_millis(20);
/// More than a quarter of the least send buffer, which is when Linux stops reporting room.
const PLUG: [u8; 2048] = [0; _];
const RUNG: u32 = 1;

#[repr(C)]
pub struct AddressCell([AtomicU64; 3]);

impl AddressCell {
    pub fn get(&self) -> Option<SocketAddr> {
        let address: Address = zerocopy::transmute!(self.0.each_ref().map(|it| it.load(SeqCst)));
        address.get()
    }

    pub fn set(&self, address: SocketAddr) {
        let words: [u64; 3] = zerocopy::transmute!(Address::from(address));
        self.0.iter().zip(words).rev().for_each(|(cell, word)| cell.store(word, SeqCst));
    }
}

#[repr(C, align(64))]
pub struct Options {
    pub address: AddressCell,
    pub peer: AddressCell,
    /// Half of `SO_SNDBUF` and of `SO_RCVBUF`, as in Linux.
    pub limits: [AtomicU32; 2],
    /// By [`crate::Flag`].
    pub flags: [AtomicBool; 3],
    transport: AtomicU8,
    pub service_type: AtomicU8,
    pub has_sent: AtomicBool,
    pub is_closed: AtomicBool,
}

impl Options {
    pub fn send_limit(&self) -> u32 {
        self.limits[0].load(Relaxed)
    }

    pub fn receive_limit(&self) -> u32 {
        self.limits[1].load(Relaxed)
    }

    pub fn has(&self, flag: crate::Flag) -> bool {
        self.flags[flag as usize].load(Relaxed)
    }

    pub fn transport(&self) -> Option<Transport> {
        let code = self.transport.load(SeqCst);
        [Transport::Rdma, Transport::Tcp].into_iter().find(|&it| it as u8 + 1 == code)
    }

    pub fn set_transport(&self, transport: Transport) {
        self.transport.store(transport as u8 + 1, SeqCst);
    }
}

/// What the socket has given to the keeper and not yet got back.
#[repr(C, align(64))]
pub struct Account {
    /// The bytes of messages, which count against the send buffer.
    pub charged: AtomicU64,
    /// What else they take up.
    pub held: AtomicU64,
    /// Messages for local sockets, which one that takes a lane must not overtake.
    pub relayed: AtomicU64,
    /// Reads and atomics, which will write to the program's memory.
    pub fetches: AtomicU64,
    is_plugged: AtomicBool,
}

#[repr(C, align(64))]
pub struct Congestion {
    /// The bytes that wait to be received.
    queued: AtomicU64,
    tickets: AtomicU64,
    pub is_congested: AtomicBool,
    /// The keeper is to be told when it no longer is.
    pub is_known: AtomicBool,
    /// The keeper has more than the rings hold, and is to be told of room.
    pub overflows: AtomicBool,
    /// How much of `queued` that is.
    pub spilled: AtomicU64,
}

#[repr(C, align(64))]
struct Bell {
    /// [`RUNG`] if a byte surely waits in the near end, and above that how often it was drained.
    state: AtomicU32,
    ringers: AtomicU32,
    /// Until then a receiver keeps looking, and needs no byte.
    watched_until: AtomicU64,
}

#[repr(C)]
pub struct Mailbox {
    pub options: Options,
    pub account: Account,
    pub congestion: Congestion,
    bell: Bell,
    pub sending: Lock,
    pub receiving: Lock,
    /// The bits of ports that have refused this socket a message, and of those that since would not.
    pub awaited: AtomicU64,
    pub relieved: AtomicU64,
    lanes_used: AtomicUsize,
    /// The inode of the socket that may write to each lane, or 0.
    lane_owners: [AtomicU64; LANES],
    notices: Ring<[u8; 64 << 10]>,
    outbox: Ring<[u8; 4 << 20]>,
    relayed: Ring<[u8; 2 << 20]>,
    lanes: [Ring<[u8; 512 << 10]>; LANES],
}

// SAFETY: atomics, bytes in cells, and mutexes that are made to be shared.
unsafe impl Layout for Mailbox {}

/// Where messages for a socket wait. Each has one writer.
#[derive(Clone, Copy)]
pub enum Inbox {
    Keeper,
    Lane(usize),
}

fn nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl Mailbox {
    pub fn create() -> Result<(Shared<Self>, OwnedFd)> {
        let (this, file) = Shared::<Self>::create()?;
        // SAFETY: nobody else has the file yet.
        unsafe {
            this.sending.initialise();
            this.receiving.initialise();
        }
        Ok((this, file))
    }

    pub fn notices(&self) -> &Ring {
        &self.notices
    }

    pub fn outbox(&self) -> &Ring {
        &self.outbox
    }

    fn inboxes(&self) -> impl Iterator<Item = &Ring> {
        let lanes = self.lanes.iter().take(self.lanes_used.load(SeqCst));
        lanes.map(|lane| lane as &Ring).chain([&self.relayed as &Ring])
    }

    /// For the keeper: the lane of the socket with this inode, if it has one or one is free.
    pub fn lend_lane(&self, inode: u64) -> Option<usize> {
        let owned_by = |owner| self.lane_owners.iter().position(|it| it.load(Relaxed) == owner);
        let lane = owned_by(inode).or_else(|| owned_by(0))?;
        self.lane_owners[lane].store(inode, Relaxed);
        self.lanes_used.fetch_max(lane + 1, SeqCst);
        Some(lane)
    }

    pub fn reclaim_lane(&self, inode: u64) {
        let owned = self.lane_owners.iter().filter(|owner| owner.load(Relaxed) == inode);
        owned.for_each(|owner| owner.store(0, Relaxed));
    }

    /// Counts a message as waiting. One that is empty counts too, or a flood would have no end.
    pub fn admit(&self, len: usize) {
        let weight = len.max(1) as u64;
        let queued = self.congestion.queued.fetch_add(weight, SeqCst).wrapping_add(weight);
        if queued > self.options.receive_limit().into() {
            self.congestion.is_congested.store(true, SeqCst);
        }
    }

    /// Counts `weight` bytes as gone. Returns whether the keeper must be told.
    pub fn discharge(&self, weight: u64) -> bool {
        let Congestion { queued, is_congested, is_known, overflows, .. } = &self.congestion;
        let left =
            queued.update(SeqCst, SeqCst, |it| it.saturating_sub(weight)).saturating_sub(weight);
        let is_relieved =
            is_congested.load(SeqCst) && left < (self.options.receive_limit() / 2).into();
        if is_relieved {
            is_congested.store(false, SeqCst);
        }
        is_relieved && is_known.load(SeqCst) || overflows.load(SeqCst)
    }

    pub fn postmark(&self, from: SocketAddr, cookie: u64) -> Postmark {
        let now = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
        Postmark {
            ticket: self.congestion.tickets.fetch_add(1, Relaxed),
            from: from.into(),
            cookie,
            time: if self.options.has(crate::Flag::Timestamps) { now() } else { 0 },
        }
    }

    /// Adds a message if there is room. `is_new` is false for one that has been admitted already.
    pub fn deliver(
        &self,
        inbox: Inbox,
        postmark: &Postmark,
        data: &[IoSlice<'_>],
        is_new: bool,
    ) -> bool {
        let ring: &Ring = match inbox {
            Inbox::Keeper => &self.relayed,
            Inbox::Lane(lane) => &self.lanes[lane % LANES],
        };
        let len = data.iter().map(|piece| piece.len()).sum();
        let Some(mut writer) = ring.reserve(size_of::<Postmark>() + len) else { return false };
        writer.put(postmark);
        data.iter().for_each(|piece| writer.put(&**piece));
        // Before it can be received, so that receiving it ends any congestion that it causes.
        if is_new {
            self.admit(len);
        }
        writer.commit();
        true
    }

    /// The oldest message, for the holder of `receiving`.
    pub fn oldest(&self) -> Option<(Postmark, Reader<'_>)> {
        let look = || {
            let fronts = self.inboxes().filter_map(Ring::front);
            let marked = fronts.filter_map(|mut it| Some((it.take::<Postmark>()?, it)));
            marked.min_by_key(|(postmark, _)| postmark.ticket)
        };
        // An earlier message of the same sender may have come after the first look passed its ring.
        look().and_then(|_| look())
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        self.inboxes().any(|inbox| !inbox.is_empty())
            || !self.notices().is_empty()
            || self.relieved.load(SeqCst) != 0
    }

    /// Promises to keep looking for input, until [`Self::settle`].
    pub fn watch(&self) {
        if self.bell.watched_until.load(Relaxed) == 0 {
            self.bell.watched_until.store(nanos() + WATCH_NANOS, SeqCst);
        }
    }

    /// Makes the descriptor readable, after adding input.
    pub fn ring(&self, far: BorrowedFd<'_>) {
        let Bell { state, ringers, watched_until } = &self.bell;
        let until = watched_until.load(SeqCst);
        if state.load(SeqCst) & RUNG != 0 || until != 0 && nanos() < until {
            return;
        }
        ringers.fetch_add(1, SeqCst);
        let seen = state.load(SeqCst);
        if self.has_input() {
            let _ = send(far, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            // If it has been drained meanwhile, the byte may be gone.
            let _ = state.compare_exchange(seen, seen | RUNG, SeqCst, SeqCst);
        }
        ringers.update(SeqCst, SeqCst, |count| count.saturating_sub(1));
    }

    /// For the holder of `receiving`: makes the descriptor readable exactly if there is input.
    /// `thorough` also looks for a byte that a sender which was stopped has left.
    pub fn settle(&self, near: BorrowedFd<'_>, far: BorrowedFd<'_>, thorough: bool) {
        let Bell { state, ringers, watched_until } = &self.bell;
        if watched_until.load(Relaxed) != 0 {
            watched_until.store(0, SeqCst);
        }
        if !self.has_input() {
            let mut since = None;
            while ringers.load(SeqCst) != 0 {
                if since.get_or_insert_with(Instant::now).elapsed() > RINGER_PATIENCE {
                    ringers.store(0, SeqCst);
                }
                std::thread::yield_now();
            }
            if !thorough && state.load(SeqCst) & RUNG == 0 {
                return if self.has_input() {
                    self.ring(far)
                };
            }
            while recv(near, &mut [0], RecvFlags::DONTWAIT).is_ok_and(|(len, _)| len > 0) {}
            state.update(SeqCst, SeqCst, |it| (it | RUNG).wrapping_add(1));
        }
        if self.has_input() {
            self.ring(far);
        }
    }

    /// Whether sending must wait.
    pub fn is_full(&self) -> bool {
        self.account.charged.load(SeqCst) >= self.options.send_limit().into()
            || self.account.held.load(SeqCst) >= MAX_HELD
            || !self.outbox().has_room(MAX_LETTER)
    }

    /// For the holder of `sending`: makes the descriptor writable exactly if there is room.
    pub fn plug(&self, near: BorrowedFd<'_>, far: BorrowedFd<'_>) {
        if self.is_full()
            && !self.account.is_plugged.load(SeqCst)
            && send(near, &PLUG, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok()
        {
            self.account.is_plugged.store(true, SeqCst);
        }
        self.unplug(far);
    }

    /// Makes the descriptor writable, after making room.
    pub fn unplug(&self, far: BorrowedFd<'_>) {
        let is_plugged = &self.account.is_plugged;
        if is_plugged.load(SeqCst) && !self.is_full() && is_plugged.swap(false, SeqCst) {
            let _ = recv(far, &mut [0], RecvFlags::DONTWAIT);
        }
    }

    /// For a new keeper, while the program holds `sending`: writes off what an earlier one had.
    pub fn start_afresh(&self) {
        let Account { charged, held, relayed, fetches, .. } = &self.account;
        self.outbox().clear();
        [charged, held, relayed, fetches].iter().for_each(|count| count.store(0, SeqCst));
        self.congestion.overflows.store(false, SeqCst);
        self.discharge(self.congestion.spilled.swap(0, SeqCst));
    }
}
