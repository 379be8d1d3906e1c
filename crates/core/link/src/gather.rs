//! Gathering the posts of a stream, on RoCE and iWARP alike.
//!
//! A trip through the kernel costs as much for one small packet as for dozens. So posts that come
//! faster than they could be sent stay in the send queue, and leave together when there are enough
//! or the QP is [resumed](crate::roce). The first few of a burst leave at once.

use std::time::Duration;

use softverbs_os as os;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Core;

use crate::links::Links;

/// A burst of up to this many posts is no stream, unless the burst before it was.
const SHORT_BURST: u32 = 8;
/// Posts that are further apart are no stream, however long sending takes.
const MAX_GAP: Duration = Duration::from_micros(20);
const MAX_REQUESTS: u32 = 64;
const MAX_BYTES: u64 = 256 << 10;

/// One QP's recent posts.
#[derive(Debug, Default)]
pub struct Gatherer {
    /// The posts of the present burst, and whether the one before it was a stream.
    burst: u32,
    follows_stream: bool,
    /// What has been posted since the QP last sent, and when that began.
    requests: u32,
    bytes: u64,
    began: Time,
    /// Until when a post continues the burst.
    burst_ends: Time,
}

impl Gatherer {
    /// Requests have been posted, from number `first` on. Returns whether they wait. If not, the
    /// caller transmits and then calls [`Self::note_sent`].
    #[inline]
    pub fn holds(&mut self, links: &Links, core: &Core, first: u64) -> bool {
        let is_first = self.requests == 0;
        if is_first {
            self.began = os::now();
            if self.began > self.burst_ends {
                (self.follows_stream, self.burst) = (self.burst > SHORT_BURST, 0);
            }
        }
        self.burst = self.burst.saturating_add(1);
        for number in first..core.sq.posted() {
            self.requests += 1;
            self.bytes += u64::from(core.sq.wqe(number).len);
        }
        let is_stream = self.burst > if self.follows_stream { 1 } else { SHORT_BURST };
        let holds = is_stream && self.requests < MAX_REQUESTS && self.bytes < MAX_BYTES;
        if holds && is_first {
            links.wire().inspect(|wire| wire.deferred.defer(core.spec().qpn));
        }
        holds
    }

    #[inline]
    pub fn note_sent(&mut self) {
        let now = os::now();
        self.burst_ends = now + ((now - self.began) / 2).min(MAX_GAP);
        self.release();
    }

    /// The caller is about to transmit. Returns whether any requests were waiting for that.
    #[inline]
    pub fn release(&mut self) -> bool {
        self.bytes = 0;
        std::mem::take(&mut self.requests) > 0
    }
}
