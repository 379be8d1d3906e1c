//! A ring that has fallen silent gives back the pages of its data area, so that a process with many
//! peers pays only for those that it is talking to. The writer does it, since it alone knows that
//! no record is on its way.

use std::sync::{Arc, Weak};
use std::time::Duration;

use softverbs_os as os;
use softverbs_ring::data_area::free_pages;

use super::outbound::Outbound;
use super::ring::{Ring, Writer};
use crate::progress::{Reactor, Wake};

/// Getting the pages again takes about a thousandth of this.
const SILENCE: Duration = Duration::from_millis(250);
/// As much as this is not worth a timer.
const KEPT_BYTES: u64 = 16 << 10;

pub(super) struct Trim {
    /// The writer's position at which to start the timer. Out of reach while that runs.
    threshold: u64,
    /// Its position when the timer was started.
    seen: u64,
    timer: Arc<TrimTimer>,
}

impl Trim {
    pub fn new(outbound: Weak<Outbound>, reactor: &Arc<Reactor>) -> Self {
        let timer = Arc::new(TrimTimer { outbound, reactor: Arc::clone(reactor) });
        Self { threshold: KEPT_BYTES, seen: 0, timer }
    }

    #[inline(always)]
    pub fn note_write(&mut self, writer: &Writer) {
        if writer.position() > self.threshold {
            self.start_timer(writer);
        }
    }

    #[cold]
    fn start_timer(&mut self, writer: &Writer) {
        (self.threshold, self.seen) = (u64::MAX, writer.position());
        self.timer.reactor.wake_at(os::now() + SILENCE, Arc::<TrimTimer>::downgrade(&self.timer));
    }

    /// The timer has run out.
    pub fn look(&mut self, writer: &mut Writer, ring: &Ring) {
        let is_silent = writer.position() == self.seen;
        let Some(data) = writer.vacant_data(ring).filter(|_| is_silent) else {
            return self.start_timer(writer);
        };
        // SAFETY: no record uses the data area.
        unsafe { free_pages(data) };
        self.threshold = self.seen + KEPT_BYTES;
    }
}

struct TrimTimer {
    outbound: Weak<Outbound>,
    reactor: Arc<Reactor>,
}

impl Wake for TrimTimer {
    fn on_timer(self: Arc<Self>) {
        self.outbound.upgrade().inspect(|outbound| outbound.trim());
    }
}
