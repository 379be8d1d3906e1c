//! The rings from this process to one other, and who has each.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs_os::mapping::Mapping;
use softverbs_os::{self as os, lock};
use softverbs_wire::{Psn, Qpn};

use super::end::{End, Side};
use super::layout::{Progress, QpRing, Rings};
use super::signal::{Peer, RingIndex};
use super::writer::Writer;
use crate::data_area::free_pages;
use crate::progress::{Reactor, Wake};

/// The most rings that a process writes to, over all its peers.
const MAX_RINGS: usize = 1024;
/// How long a ring that was given back keeps its pages, in case it is needed again.
const TRIM_DELAY: Duration = Duration::from_millis(250);

/// Each ring in use holds a reference.
static RINGS_IN_USE: std::sync::LazyLock<Arc<()>> = std::sync::LazyLock::new(Arc::default);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It has no pages.
    Free,
    Leased(Qpn),
    /// Its reader may not have stopped yet.
    Returned,
}

pub(crate) struct Pool {
    rings: Arc<Mapping<Rings>>,
    states: Mutex<[State; 256]>,
    has_lost_readers: AtomicBool,
    reactor: Arc<Reactor>,
}

/// A writer's claim on its ring.
pub(super) struct Lease {
    pool: Arc<Pool>,
    _counted: Arc<()>,
}

fn has_stopped(ring: &QpRing) -> bool {
    Progress::decode(ring.placed.load(Acquire)).has_stopped
}

impl Pool {
    pub fn new(rings: Mapping<Rings>, reactor: &Arc<Reactor>) -> Arc<Self> {
        let (rings, states) = (Arc::new(rings), Mutex::new([State::Free; _]));
        Arc::new(Self {
            rings,
            states,
            has_lost_readers: false.into(),
            reactor: Arc::clone(reactor),
        })
    }

    /// A ring for the requests of `qpn` from `psn` on, unless all are taken.
    pub fn lease(self: &Arc<Self>, qpn: Qpn, peer: Peer, psn: Psn) -> Option<(RingIndex, Writer)> {
        let states = &mut *lock(&self.states);
        let is_usable = |(&state, ring): (&State, &QpRing)| {
            state == State::Free || state == State::Returned && has_stopped(ring)
        };
        // A QP that got a ring after `lose_readers` would never be told.
        (!self.has_lost_readers.load(Relaxed)).then_some(())?;
        let index = states.iter().zip(&self.rings.0).position(is_usable)?;
        (Arc::strong_count(&RINGS_IN_USE) <= MAX_RINGS).then(|| {
            states[index] = State::Leased(qpn);
            self.rings.0[index].reset(Progress::running(0, psn));
            let lease = Lease { pool: Arc::clone(self), _counted: Arc::clone(&RINGS_IN_USE) };
            let index = RingIndex(index as u8);
            (index, Writer::new(End::new(&self.rings, index, Side::Writer), Some(lease), peer, psn))
        })
    }

    /// The other process has ended. Returns the QPs that have a ring.
    pub fn lose_readers(&self) -> Vec<Qpn> {
        self.has_lost_readers.store(true, Relaxed);
        let holder = |state| if let State::Leased(qpn) = state { Some(qpn) } else { None };
        lock(&self.states).into_iter().filter_map(holder).collect()
    }

    fn trim_later(self: &Arc<Self>) {
        self.reactor.wake_at(os::now() + TRIM_DELAY, Arc::<Self>::downgrade(self));
    }
}

impl Lease {
    pub fn give_back(self, index: RingIndex) {
        let mut states = lock(&self.pool.states);
        if !states.contains(&State::Returned) {
            self.pool.trim_later();
        }
        states[usize::from(index.0)] = State::Returned;
    }
}

impl Wake for Pool {
    fn on_timer(self: Arc<Self>) {
        let mut states = lock(&self.states);
        for (state, ring) in states.iter_mut().zip(&self.rings.0) {
            if *state == State::Returned
                && (self.has_lost_readers.load(Relaxed) || has_stopped(ring))
            {
                *state = State::Free;
                let start = std::ptr::from_ref(ring).cast_mut().cast::<u8>();
                // SAFETY: the writer has given the ring back, and the reader has stopped or ended.
                unsafe {
                    free_pages(std::ptr::slice_from_raw_parts_mut(start, size_of::<QpRing>()))
                };
            }
        }
        if states.contains(&State::Returned) {
            self.trim_later();
        }
    }
}
