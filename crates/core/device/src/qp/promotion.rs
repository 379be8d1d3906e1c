//! When a QP's requests change from packets to a ring of its own, and back.

use std::ops::Range;
use std::time::Duration;

use softverbs_config::Promote;
use softverbs_os as os;
use softverbs_proto::time::Time;

/// A QP is busy if it posts this many requests with no longer than [`BUSY_INTERVAL`] for each.
const BUSY_REQUESTS: u32 = 32;
const BUSY_INTERVAL: Duration = Duration::from_micros(100);
/// A large request counts as one more for each so many bytes.
const BYTES_PER_REQUEST: u32 = 64 << 10;
/// One Send or Read of this many bytes earns a ring, since it can then go by reference. Many such Reads
/// could otherwise start as packets, and the ring would have to wait for them all.
const EARNING_BYTES: u32 = 256 << 10;
/// A ring that carried fewer requests was not worth having, and the next takes twice as many to earn.
const WORTHWHILE_REQUESTS: u64 = 256;
const MAX_DOUBLINGS: u32 = 10;
/// A QP that posts nothing for this long gives its ring back.
const IDLE_PERIOD: Duration = Duration::from_millis(250);
/// Under [`Promote::Random`], each end leaves a ring after fewer requests than this.
const RANDOM_REQUESTS: u64 = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Wish {
    #[default]
    None,
    /// As soon as no request is outstanding.
    WhenIdle,
    /// New requests wait until none is, since in a stream that would never come about.
    Now,
}

/// Requests go by their numbers in the send queue.
#[derive(Debug, Default)]
pub(super) struct Promotion {
    pub wish: Wish,
    /// With packets, the request at which to look at the clock again.
    next_look: u64,
    /// With a ring, how many requests had been posted at the last look.
    posted_then: u64,
    looked_at: Time,
    doublings: u32,
    /// The last ring has left requests to the packets.
    has_failed: bool,
    /// The first request of the present ring. After a ring, the first that may start a new one.
    pub boundary: u64,
}

/// How many requests an end of a new ring takes at most.
pub(super) fn lifetime(mode: Promote) -> u64 {
    if mode == Promote::Random { os::random() % RANDOM_REQUESTS } else { u64::MAX }
}

/// Under [`Promote::Random`], whether a large request takes the first of two ways.
pub(super) fn choose_at_random(mode: Promote) -> Option<bool> {
    (mode == Promote::Random).then(|| os::random().is_multiple_of(2))
}

impl Promotion {
    /// The QP has no ring, and these requests are `outstanding`, the last of `len` bytes.
    #[inline]
    pub fn note_posted(&mut self, outstanding: Range<u64>, len: u32, mode: Promote) {
        self.next_look = self.next_look.saturating_sub((len / BYTES_PER_REQUEST).into());
        if outstanding.end >= self.next_look {
            self.look(outstanding, mode);
        }
    }

    /// The QP has no ring, and has posted a Send or Read of `len` bytes to a peer that could follow a reference.
    #[inline]
    pub fn note_referable(&mut self, len: u32, mode: Promote) {
        if len >= EARNING_BYTES
            && mode != Promote::Never
            && !self.has_failed
            && self.wish == Wish::None
        {
            self.wish = Wish::WhenIdle;
        }
    }

    fn look(&mut self, Range { start: completed, end: posted }: Range<u64>, mode: Promote) {
        if let Promote::Always | Promote::Random = mode {
            self.wish = Wish::Now;
            return;
        }
        let (now, requests) = (os::now(), BUSY_REQUESTS << self.doublings);
        self.wish = match self.wish {
            // Requests are being held back, and only acting on the wish lets them go.
            Wish::Now => Wish::Now,
            _ if mode == Promote::Never || now - self.looked_at > BUSY_INTERVAL * requests => {
                Wish::None
            }
            Wish::None if posted - completed < BUSY_REQUESTS.into() => Wish::WhenIdle,
            Wish::None | Wish::WhenIdle => Wish::Now,
        };
        (self.next_look, self.looked_at) = (posted + u64::from(requests), now);
    }

    /// The requests so far do not count towards a ring.
    pub fn restart(&mut self, posted: u64) {
        (self.wish, self.looked_at) = (Wish::None, Time::default());
        self.next_look = posted + u64::from(BUSY_REQUESTS << self.doublings);
    }

    /// The ring begins with request `first`. Returns when to call [`Self::is_idle`].
    pub fn note_promoted(&mut self, first: u64) -> Time {
        (self.wish, self.boundary, self.posted_then) = (Wish::None, first, first);
        self.looked_at = os::now();
        self.looked_at + IDLE_PERIOD
    }

    /// Whether nothing was posted in a whole period, and when to ask again. `None` if it is too soon.
    pub fn is_idle(&mut self, posted: u64) -> Option<(bool, Time)> {
        let now = os::now();
        (now >= self.looked_at + IDLE_PERIOD).then(|| {
            self.looked_at = now;
            (std::mem::replace(&mut self.posted_then, posted) == posted, now + IDLE_PERIOD)
        })
    }

    /// What has been posted by now goes by packets, since one of those requests may need them.
    pub fn note_demoted(&mut self, posted: u64, has_failed: bool) {
        self.has_failed = has_failed;
        let was_worthwhile = posted - self.boundary >= WORTHWHILE_REQUESTS;
        self.doublings = if was_worthwhile { 0 } else { MAX_DOUBLINGS.min(self.doublings + 1) };
        (self.boundary, self.next_look, self.looked_at) = (posted, posted, Time::default());
    }
}
