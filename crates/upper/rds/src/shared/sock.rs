//! A socket's state, like Linux's `struct rds_sock`, in a memory file that its programs, the keeper
//! and local senders all map.
//!
//! The program's descriptor is the *near* end of a pair of Unix sockets. It is readable while a
//! byte from the *far* end waits in it, and stops being writable while a large filler message waits
//! in the other direction. The far end hangs up when the last copy of the descriptor has been
//! closed.

use std::net::SocketAddr;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, SendFlags, recv, send};
use softverbs_os::mapping::{Mapping, Shareable};
use softverbs_os::{Fd, now};

use super::mapping::MAPPING_ALIGN;
use super::records::{Address, Charge, MAX_OUTGOING, RecvHeader, weight};
use super::ring::Positions;
use super::{Lock, Reader, Ring, SharedBytes, Writer, create_file, extend_file};
use crate::{Flag, Result, Transport};

/// How many local sockets can deliver to one without the keeper.
const LANES: usize = 32;
const QUEUES: usize = 3 + LANES;
const LANE_LEN: usize = 512 << 10;
const OUTBOX_LEN: usize = 4 << 20;
/// Bounds what the keeper holds for a socket beyond its send buffer: headers, and RDMA.
const MAX_HELD: u64 = 16 << 20;
/// How long senders trust that a receiver is polling. The limit covers one that dies meanwhile.
const WATCH_NANOS: u64 = 1_000_000;
/// How long to wait for a sender that is about to signal input, in case it has been stopped.
const SIGNALLER_TIMEOUT: Duration = Duration::from_millis(20);
/// More than a quarter of the least send buffer, which is when Linux stops reporting room.
const FILLER: [u8; 2048] = [0; _];
const SIGNALLED: u32 = 1;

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
    /// By [`Flag`].
    pub flags: [AtomicBool; 3],
    transport: AtomicU8,
    pub service_type: AtomicU8,
    pub has_sent: AtomicBool,
    pub is_closed: AtomicBool,
    /// The keeper to which it was last attached.
    pub keeper: AtomicU64,
}

impl Options {
    pub fn send_limit(&self) -> u32 {
        self.limits[0].load(Relaxed)
    }

    pub fn receive_limit(&self) -> u32 {
        self.limits[1].load(Relaxed)
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.flags[flag as usize].load(Relaxed)
    }

    pub fn transport(&self) -> Option<Transport> {
        Transport::from_code(self.transport.load(SeqCst).checked_sub(1)?.into())
    }

    pub fn set_transport(&self, transport: Transport) {
        self.transport.store(transport as u8 + 1, SeqCst);
    }
}

/// What the socket's unfinished messages and operations take of its send buffer and other limits.
#[repr(C, align(64))]
pub struct Account {
    /// The words of a [`Charge`].
    counts: [AtomicU64; 4],
    has_filler: AtomicBool,
}

impl Account {
    #[inline]
    pub fn get(&self) -> Charge {
        zerocopy::transmute!(self.counts.each_ref().map(|count| count.load(SeqCst)))
    }

    fn shares(&self, charge: Charge) -> impl Iterator<Item = (&AtomicU64, u64)> {
        self.counts.iter().zip(charge.words()).filter(|&(_, share)| share > 0)
    }

    pub fn add(&self, charge: Charge) {
        self.shares(charge).for_each(|(count, share)| _ = count.fetch_add(share, SeqCst));
    }

    pub fn subtract(&self, charge: Charge) {
        for (count, share) in self.shares(charge) {
            let _ = count.fetch_update(SeqCst, SeqCst, |count| Some(count.saturating_sub(share)));
        }
    }
}

#[repr(C, align(64))]
pub struct Congestion {
    /// The weight of all that has come by the lanes, less that of all that has been received.
    balance: AtomicU64,
    /// The weight of all that has come by the keeper. Unlike an addition, a store to this can be
    /// repeated by the next keeper.
    relayed: AtomicU64,
    arrivals: AtomicU64,
    pub is_congested: AtomicBool,
    /// Somebody waits for the congestion to end, so the keeper must be told when it does.
    pub is_known: AtomicBool,
    /// The keeper has more than the rings hold, and is to be told of room.
    pub overflows: AtomicBool,
}

impl Congestion {
    /// The weight of the messages that wait to be received.
    fn queued(&self) -> u64 {
        let sum = self.balance.load(SeqCst).wrapping_add(self.relayed.load(SeqCst));
        sum.cast_signed().max(0).cast_unsigned()
    }
}

#[repr(C, align(64))]
struct Readiness {
    /// [`SIGNALLED`] if a byte surely waits in the near end, and above that how often it was drained.
    state: AtomicU32,
    signallers: AtomicU32,
    /// Until this time a receiver is polling, so senders need not make the descriptor readable.
    watched_until: AtomicU64,
}

/// The start of a socket's memory file.
#[repr(C)]
pub struct Control {
    pub options: Options,
    pub account: Account,
    pub congestion: Congestion,
    readiness: Readiness,
    pub sending: Lock,
    pub receiving: Lock,
    /// The bits of ports that have refused this socket a message, and of those that since would not.
    pub awaited: AtomicU64,
    pub relieved: AtomicU64,
    /// The bits that the keeper is moving from the one to the other.
    pub relieving: AtomicU64,
    lanes_used: AtomicUsize,
    /// The inode of the socket that may write to each lane, or 0.
    lane_owners: [AtomicU64; LANES],
    positions: [Positions; QUEUES],
}

// SAFETY: atomics, and mutexes that are made to be shared.
unsafe impl Shareable for Control {}
const _: () = assert!(size_of::<Control>() <= MAPPING_ALIGN);

/// One of a socket's rings. Each has one writer.
#[derive(Clone, Copy)]
pub enum Queue {
    /// Notifications that RDMA operations have ended.
    Notices,
    /// Messages for the keeper to send.
    Outbox,
    /// Messages that the keeper delivers.
    Relayed,
    /// Messages from one local socket.
    Lane(usize),
}

impl Queue {
    #[inline]
    fn index(self) -> usize {
        match self {
            Self::Notices => 0,
            Self::Outbox => 1,
            Self::Relayed => 2,
            Self::Lane(lane) => 3 + lane % LANES,
        }
    }

    /// Where its bytes lie in the file, which grows as lanes are lent.
    fn range(self) -> Range<usize> {
        let (start, len) = match self {
            Self::Notices => (MAPPING_ALIGN, 64 << 10),
            Self::Outbox => (Self::Notices.range().end, OUTBOX_LEN),
            Self::Relayed => (Self::Outbox.range().end, 2 << 20),
            Self::Lane(lane) => (Self::Relayed.range().end + lane % LANES * LANE_LEN, LANE_LEN),
        };
        start..start + len
    }
}

/// One process's mapping of a socket's memory file. It maps only the rings that it uses.
pub struct SharedSock {
    control: Mapping<Control>,
    rings: [OnceLock<SharedBytes>; QUEUES],
}

impl Deref for SharedSock {
    type Target = Control;

    #[inline]
    fn deref(&self) -> &Control {
        &self.control
    }
}

/// The name of the near end that has `inode`. It is taken for as long as the socket is open, which
/// is how a keeper that lacks the far end can tell.
pub fn socket_name(inode: u64) -> String {
    format!("softverbs/rds-socket/{inode}")
}

impl SharedSock {
    pub fn create() -> Result<(Self, Fd)> {
        let file = create_file(Queue::Relayed.range().end)?;
        let this = Self::open(&file)?;
        // SAFETY: nobody else has the file yet.
        unsafe {
            this.sending.initialise();
            this.receiving.initialise();
        }
        Ok((this, file))
    }

    pub fn open(file: impl AsFd) -> Result<Self> {
        Ok(Self { control: Mapping::inheritable(file)?, rings: [const { OnceLock::new() }; _] })
    }

    /// A ring, if it has been [mapped](Self::map).
    #[inline]
    pub fn mapped(&self, queue: Queue) -> Option<Ring<'_>> {
        Some(Ring { positions: self.positions(queue), bytes: self.rings[queue.index()].get()? })
    }

    /// A ring, which is mapped from the socket's file if this is its first use.
    #[inline]
    pub fn map(&self, queue: Queue, file: impl AsFd) -> Result<Ring<'_>> {
        if let Some(ring) = self.mapped(queue) {
            return Ok(ring);
        }
        let mapping = SharedBytes::open(file, queue.range())?;
        let bytes = self.rings[queue.index()].get_or_init(|| mapping);
        Ok(Ring { positions: self.positions(queue), bytes })
    }

    /// The oldest message, for the holder of `receiving`.
    pub fn oldest(&self, file: BorrowedFd<'_>) -> Result<Option<(RecvHeader, Reader<'_>)>> {
        let look = || {
            let mut oldest = None::<(RecvHeader, Reader<'_>)>;
            for inbox in self.inboxes().filter(|&inbox| !self.positions(inbox).is_empty()) {
                let front = self.map(inbox, file)?.front();
                let marked = front.and_then(|mut it| Some((it.take::<RecvHeader>()?, it)));
                oldest = oldest.into_iter().chain(marked).min_by_key(|(it, _)| it.arrival);
            }
            Ok(oldest)
        };
        // An earlier message of the same sender may have come after the first look passed its ring.
        look()?.map_or(Ok(None), |_| look())
    }
}

impl Control {
    #[inline]
    pub fn positions(&self, queue: Queue) -> &Positions {
        &self.positions[queue.index()]
    }

    #[inline]
    fn inboxes(&self) -> impl Iterator<Item = Queue> {
        (0..self.lanes_used.load(SeqCst).min(LANES)).map(Queue::Lane).chain([Queue::Relayed])
    }

    /// For the keeper: the lane of the socket with this inode, if it has one or one can be made.
    pub fn lend_lane(&self, inode: u64, file: impl AsFd) -> Option<usize> {
        let owned_by = |owner| self.lane_owners.iter().position(|it| it.load(Relaxed) == owner);
        let lane = owned_by(inode).or_else(|| owned_by(0))?;
        extend_file(file, Queue::Lane(lane).range().end).ok()?;
        self.lane_owners[lane].store(inode, Relaxed);
        self.lanes_used.fetch_max(lane + 1, SeqCst);
        Some(lane)
    }

    /// For the keeper: frees the lanes of the sockets whose inodes `is_closed` picks.
    pub fn reclaim_lanes(&self, is_closed: impl Fn(u64) -> bool) {
        for owner in &self.lane_owners {
            if let inode @ 1.. = owner.load(Relaxed)
                && is_closed(inode)
            {
                owner.store(0, Relaxed);
            }
        }
    }

    /// Counts a message in a lane as waiting. This comes before it can be received, so that
    /// receiving it ends any congestion that it causes.
    pub fn admit(&self, len: usize) {
        self.congestion.balance.fetch_add(weight(len), SeqCst);
        self.check_congestion();
    }

    /// Like [`Self::admit`], for the keeper, which gives the weight of all that it ever had.
    pub fn admit_relayed(&self, total: u64) {
        if self.congestion.relayed.load(Relaxed) != total {
            self.congestion.relayed.store(total, SeqCst);
            self.check_congestion();
        }
    }

    /// For a keeper that has no record of the socket: counts nothing as waiting, since it may be
    /// lost. Returns the total for [`Self::admit_relayed`] to go on from.
    pub fn reset_queued(&self) -> u64 {
        let total = self.congestion.balance.load(SeqCst).wrapping_neg();
        self.congestion.relayed.store(total, SeqCst);
        self.congestion.is_congested.store(false, SeqCst);
        total
    }

    fn check_congestion(&self) {
        if self.congestion.queued() > self.options.receive_limit().into() {
            self.congestion.is_congested.store(true, SeqCst);
        }
    }

    /// Frees `weight` of the receive buffer. Returns whether the keeper must be told.
    pub fn uncharge(&self, weight: u64) -> bool {
        let Congestion { balance, is_congested, is_known, overflows, .. } = &self.congestion;
        balance.fetch_sub(weight, SeqCst);
        let is_relieved = is_congested.load(SeqCst)
            && self.congestion.queued() < (self.options.receive_limit() / 2).into();
        if is_relieved {
            is_congested.store(false, SeqCst);
        }
        is_relieved && is_known.load(SeqCst) || overflows.load(SeqCst)
    }

    /// Begins a message of `len` bytes in one of its inboxes, if there is room. `time` gives the
    /// moment of its arrival.
    pub fn begin_message<'a>(
        &self,
        inbox: Ring<'a>,
        (from, cookie): (Address, u64),
        time: impl FnOnce() -> u64,
        len: usize,
    ) -> Option<Writer<'a>> {
        let mut writer = inbox.reserve(size_of::<RecvHeader>() + len)?;
        let arrival = self.congestion.arrivals.fetch_add(1, Relaxed);
        let time = if self.options.has(Flag::Timestamps) { time() } else { 0 };
        writer.put(&RecvHeader { arrival, from, cookie, time });
        Some(writer)
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        self.inboxes().any(|inbox| !self.positions(inbox).is_empty())
            || !self.positions(Queue::Notices).is_empty()
            || self.relieved.load(SeqCst) != 0
    }

    /// Tells senders that the caller polls for input, until [`Self::update_readable`].
    pub fn watch(&self) {
        if self.readiness.watched_until.load(Relaxed) == 0 {
            self.readiness.watched_until.store(now().as_nanos() + WATCH_NANOS, SeqCst);
        }
    }

    /// Makes the descriptor readable, after adding input.
    pub fn signal_input(&self, far: BorrowedFd<'_>) {
        let Readiness { state, signallers, watched_until } = &self.readiness;
        let until = watched_until.load(SeqCst);
        if state.load(SeqCst) & SIGNALLED != 0 || until != 0 && now().as_nanos() < until {
            return;
        }
        signallers.fetch_add(1, SeqCst);
        let seen = state.load(SeqCst);
        if self.has_input() {
            let _ = send(far, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            // If it has been drained meanwhile, the byte may be gone.
            let _ = state.compare_exchange(seen, seen | SIGNALLED, SeqCst, SeqCst);
        }
        let _ = signallers.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    /// For the holder of `receiving`: makes the descriptor readable exactly if there is input.
    /// `thorough` also looks for a byte that a sender which was stopped has left.
    pub fn update_readable(&self, near: BorrowedFd<'_>, far: BorrowedFd<'_>, thorough: bool) {
        let Readiness { state, signallers, watched_until } = &self.readiness;
        if watched_until.load(Relaxed) != 0 {
            watched_until.store(0, SeqCst);
        }
        if !self.has_input() {
            let mut since = None;
            while signallers.load(SeqCst) != 0 {
                if since.get_or_insert_with(Instant::now).elapsed() > SIGNALLER_TIMEOUT {
                    signallers.store(0, SeqCst);
                }
                std::thread::yield_now();
            }
            if thorough || state.load(SeqCst) & SIGNALLED != 0 {
                while recv(near, &mut [0], RecvFlags::DONTWAIT).is_ok_and(|(len, _)| len > 0) {}
                let drained = |state: u32| Some((state | SIGNALLED).wrapping_add(1));
                let _ = state.fetch_update(SeqCst, SeqCst, drained);
            }
        }
        if self.has_input() {
            self.signal_input(far);
        }
    }

    /// Whether sending must wait.
    pub fn is_full(&self) -> bool {
        let Charge { bytes, held, .. } = self.account.get();
        bytes >= self.options.send_limit().into()
            || held >= MAX_HELD
            || !self.positions(Queue::Outbox).has_room(OUTBOX_LEN, MAX_OUTGOING)
    }

    /// For the holder of `sending`: makes the descriptor writable exactly if there is room.
    pub fn update_writable(&self, near: BorrowedFd<'_>, far: BorrowedFd<'_>) {
        if self.is_full()
            && !self.account.has_filler.load(SeqCst)
            && send(near, &FILLER, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok()
        {
            self.account.has_filler.store(true, SeqCst);
        }
        self.raise_writable(far);
    }

    /// Makes the descriptor writable, after making room.
    pub fn raise_writable(&self, far: BorrowedFd<'_>) {
        let has_filler = &self.account.has_filler;
        if has_filler.load(SeqCst) && !self.is_full() && has_filler.swap(false, SeqCst) {
            let _ = recv(far, &mut [0], RecvFlags::DONTWAIT);
        }
    }

    /// For a new keeper, while the program holds `sending`: sets the account, and finishes what an
    /// earlier keeper may have been killed in the middle of.
    pub fn take_over(&self, charge: Charge, far: BorrowedFd<'_>) {
        let Account { counts, has_filler } = &self.account;
        counts.iter().zip(charge.words()).for_each(|(count, word)| count.store(word, SeqCst));
        if !has_filler.load(SeqCst) {
            let _ = recv(far, &mut [0], RecvFlags::DONTWAIT);
        }
        self.raise_writable(far);
        self.relieved.fetch_or(self.relieving.load(SeqCst), SeqCst);
    }
}
