//! How a socket's buffer is shared among the senders that fill it.

use std::collections::HashMap;
use std::time::Duration;

use softverbs_wire::cm::{Grant, Probe};

use crate::time::Time;

/// The least window of a sender that has no share, which it assumes until it is told.
pub(super) const MIN_STANDING: u32 = 8 << 10;
/// More in flight than this only evicts it from the caches.
const MAX_WINDOW: u32 = 3 << 20;
/// A busy sender probes every few milliseconds, so one that is silent for this long has gone.
const SHARE_TIMEOUT: Duration = Duration::from_secs(1);
/// Anybody can send a probe, so the table has a bound.
const MAX_SHARES: usize = 4096;

/// The window of a sender that has no share of a buffer of this size. Many may start at once.
pub fn standing_window(buffer: u32) -> u32 {
    (buffer / 64).clamp(MIN_STANDING, MAX_WINDOW)
}

#[derive(Clone, Copy, Debug, Default)]
struct Share {
    /// The mark of the sender's latest probe, and how far beyond that it may go.
    mark: u64,
    window: u32,
    heard_at: Time,
}

#[derive(Debug, Default)]
pub struct Grants {
    shares: HashMap<u64, Share>,
    /// The sum of their windows.
    granted: u64,
}

impl Grants {
    /// Answers a probe from the sender `id` with a window of at most `wanted`.
    pub fn answer(
        &mut self,
        now: Time,
        buffer: u32,
        (id, probe): (u64, Probe),
        wanted: u32,
    ) -> Grant {
        let (old, standing) = (self.shares.remove(&id), standing_window(buffer));
        let old = old.unwrap_or_default();
        self.granted -= u64::from(old.window);
        if !probe.is_busy || self.shares.len() >= MAX_SHARES {
            return Grant { probe, window: standing.min(wanted), standing };
        }
        // The other half is for senders that have no share, and for Linux, which frees in batches.
        let pool = buffer / 2;
        let fair = (pool / (self.shares.len() as u32 + 1)).min(MAX_WINDOW).min(wanted);
        let free = u64::from(pool).saturating_sub(self.granted) as u32;
        // A share grows by steps, so that senders which start together are all seen in time.
        let step = old.window.max(2 * standing).saturating_mul(2);
        let window = fair.min(free.max(standing)).min(step).max(1);
        // What was granted before cannot be taken back.
        let used = u32::try_from(probe.mark.saturating_sub(old.mark)).unwrap_or(u32::MAX);
        let held = window.max(old.window.saturating_sub(used));
        self.shares.insert(id, Share { mark: probe.mark, window: held, heard_at: now });
        self.granted += u64::from(held);
        Grant { probe, window, standing }
    }

    /// Takes back the shares of senders that have gone. The socket must be empty: otherwise it may
    /// be we who have not been listening.
    pub fn expire(&mut self, now: Time) {
        self.shares.retain(|_, share| now - share.heard_at < SHARE_TIMEOUT);
        self.granted = self.shares.values().map(|share| u64::from(share.window)).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFER: u32 = 1 << 20;

    /// The windows after each of `senders` has used up its own twenty times.
    fn settled(grants: &mut Grants, now: Time, senders: &mut [u64]) -> Vec<u32> {
        let mut round = || {
            let ask = |(id, mark): (u64, &mut u64)| {
                let probe = Probe { mark: *mark, is_busy: true };
                let window = grants.answer(now, BUFFER, (id, probe), u32::MAX).window;
                *mark += u64::from(window);
                window
            };
            (0..).zip(&mut *senders).map(ask).collect()
        };
        std::iter::repeat_with(&mut round).nth(20).unwrap()
    }

    #[test]
    fn shares_shrink_as_senders_come_and_grow_when_they_leave_or_die() {
        let (mut grants, start, mut marks) = (Grants::default(), Time::default(), [0; 4]);
        assert_eq!(settled(&mut grants, start, &mut marks[..1]), [BUFFER / 2]);
        assert_eq!(settled(&mut grants, start, &mut marks), [BUFFER / 8; 4]);
        for id in [2, 3] {
            grants.answer(start, BUFFER, (id, Probe { mark: 1 << 40, is_busy: false }), u32::MAX);
        }
        let later = start + SHARE_TIMEOUT;
        assert_eq!(settled(&mut grants, later, &mut marks[..1]), [BUFFER / 4]);
        grants.expire(later);
        assert_eq!(settled(&mut grants, later, &mut marks[..1]), [BUFFER / 2]);
    }
}
