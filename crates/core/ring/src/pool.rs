//! The rings from this process to one other, and who has each.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs_os::reactor::{Reactor, Wake};
use softverbs_os::{self as os, lock};
use softverbs_wire::{Psn, Qpn};

use crate::data_area::{Lap, free_pages};
use crate::end::End;
use crate::layout::{Progress, QpRing, RingRef, Rings};
use crate::signal::{RingIndex, Side};

/// The most rings that a process writes to, over all its peers.
const MAX_RINGS: usize = 1024;
/// While a process has more rings than this, long laps would crowd each other out of the shared cache.
const MAX_RINGS_FOR_LONG_LAP: usize = 8;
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

pub struct Pool {
    rings: Rings,
    /// Those that have been opened so far.
    opened: Mutex<Vec<(State, RingRef)>>,
    has_lost_readers: AtomicBool,
    reactor: Arc<Reactor>,
}

/// A writer's claim on its ring.
pub struct Lease {
    pub(crate) end: Arc<End>,
    pool: Arc<Pool>,
    _counted: Arc<()>,
}

fn has_stopped(ring: &QpRing) -> bool {
    Progress::decode(ring.placed.progress.load(Acquire)).has_stopped
}

fn has_returned(opened: &[(State, RingRef)]) -> bool {
    opened.iter().any(|(state, _)| *state == State::Returned)
}

impl Pool {
    pub fn new(rings: Rings, reactor: &Arc<Reactor>) -> Arc<Self> {
        let (opened, has_lost_readers) = Default::default();
        Arc::new(Self { rings, opened, has_lost_readers, reactor: Arc::clone(reactor) })
    }

    /// A ring for the requests of `qpn` from `psn` on, unless all are taken.
    pub fn lease(self: &Arc<Self>, qpn: Qpn, psn: Psn) -> Option<Lease> {
        let opened = &mut *lock(&self.opened);
        // A QP that got a ring after `lose_readers` would never be told.
        let count = Arc::strong_count(&RINGS_IN_USE);
        if self.has_lost_readers.load(Relaxed) || count > MAX_RINGS {
            return None;
        }
        let is_usable = |(state, ring): &(State, RingRef)| {
            *state == State::Free || *state == State::Returned && has_stopped(ring)
        };
        let at = opened.iter().position(is_usable).unwrap_or(opened.len());
        let index = RingIndex(at.try_into().ok()?);
        let lap = if count <= MAX_RINGS_FOR_LONG_LAP { Lap::Long } else { Lap::Short };
        if at == opened.len() {
            opened.push((State::Free, self.rings.open(index.0, lap).ok()?));
        }
        let (state, ring) = &mut opened[at];
        (*state, ring.lap) = (State::Leased(qpn), lap);
        ring.reset(Progress::running(0, psn));
        let end = End::new(ring.clone(), index, Side::Writer);
        Some(Lease { end, pool: Arc::clone(self), _counted: Arc::clone(&RINGS_IN_USE) })
    }

    /// The other process has ended. Returns the QPs that have a ring.
    pub fn lose_readers(&self) -> Vec<Qpn> {
        self.has_lost_readers.store(true, Relaxed);
        let holder =
            |&(state, _): &_| if let State::Leased(qpn) = state { Some(qpn) } else { None };
        lock(&self.opened).iter().filter_map(holder).collect()
    }

    fn trim_later(self: &Arc<Self>) {
        self.reactor.wake_at(os::now() + TRIM_DELAY, Arc::<Self>::downgrade(self));
    }
}

impl Lease {
    pub fn index(&self) -> RingIndex {
        self.end.index
    }

    pub fn lap(&self) -> Lap {
        self.end.ring.lap
    }

    pub(crate) fn give_back(self) {
        let mut opened = lock(&self.pool.opened);
        if !has_returned(&opened) {
            self.pool.trim_later();
        }
        opened[usize::from(self.index().0)].0 = State::Returned;
    }
}

impl Wake for Pool {
    fn on_timer(self: Arc<Self>) {
        let mut opened = lock(&self.opened);
        for (state, ring) in opened.iter_mut() {
            if *state == State::Returned
                && (self.has_lost_readers.load(Relaxed) || has_stopped(ring))
            {
                *state = State::Free;
                let start = std::ptr::from_ref::<QpRing>(ring).cast_mut().cast::<u8>();
                // SAFETY: the writer has given the ring back, and the reader has stopped or ended.
                unsafe {
                    free_pages(std::ptr::slice_from_raw_parts_mut(start, size_of::<QpRing>()))
                };
            }
        }
        if has_returned(&opened) {
            self.trim_later();
        }
    }
}
