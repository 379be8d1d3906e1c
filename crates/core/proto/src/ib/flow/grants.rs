//! How a socket's buffer is shared among the senders that fill it.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use softverbs_wire::cm::{Grant, Probe};

use super::turns::TurnPolicy;
use crate::time::Time;

/// The least window of a sender that has no share, which it assumes until it is told.
pub(super) const MIN_STANDING: u32 = 8 << 10;
/// More in flight than this only evicts it from the caches.
const MAX_WINDOW: u32 = 3 << 20;
/// A busy sender probes every few milliseconds, so one that is silent for this long has gone.
const SHARE_TIMEOUT: Duration = Duration::from_secs(1);
/// Anybody can send a probe, so the table has a bound.
const MAX_SHARES: usize = 4096;
/// Fewer senders have large shares anyway.
const MIN_TURN_TAKERS: usize = 4;
/// A turn is up to this many fair shares, which bounds the wait for the next.
const TURN_SHARES: u32 = 8;
/// Nobody waits for a sender that has had its turn for this long.
const TURN_TIMEOUT: Duration = Duration::from_millis(4);

/// The window of a sender that has no share of a buffer of this size. Many may start at once.
pub fn standing_window(buffer: u32) -> u32 {
    (buffer / 64).clamp(MIN_STANDING, MAX_WINDOW)
}

/// What is shared out. The rest is for senders that have no share, and for Linux, which frees in batches.
const fn pool(buffer: u32) -> u32 {
    buffer / 2
}

#[derive(Clone, Copy, Debug, Default)]
struct Share {
    /// The mark of the sender's latest probe, and how far beyond that it may go.
    mark: u64,
    window: u32,
    heard_at: Time,
    is_turn: bool,
    /// The sender has given up waiting, and so comes first when it has spent this.
    is_overdue: bool,
}

/// `T` says where a grant goes.
#[derive(Debug)]
pub struct Grants<T> {
    shares: HashMap<u64, Share>,
    /// The sum of their windows.
    granted: u64,
    /// Probes that are still to be answered. Their senders' shares have no window.
    waiting: VecDeque<(u64, Probe, T)>,
    policy: TurnPolicy,
}

impl<T> Default for Grants<T> {
    fn default() -> Self {
        let (shares, granted, waiting, policy) = Default::default();
        Self { shares, granted, waiting, policy }
    }
}

impl<T> Grants<T> {
    /// Takes a probe from the sender `id`, and calls `send` for each probe that is answered now. One
    /// of many senders that has used up its window may have to wait for its turn.
    pub fn on_probe(
        &mut self,
        (now, buffer): (Time, u32),
        (id, probe, from): (u64, Probe, T),
        mut send: impl FnMut(u64, T, Grant),
    ) {
        // A sender that asks again has waited for long enough.
        let has_waited = self.waiting.iter().position(|&(other, ..)| other == id);
        let has_waited = has_waited.and_then(|index| self.waiting.remove(index)).is_some();
        let competes = probe.is_busy && !has_waited && self.shares.len() >= MIN_TURN_TAKERS;
        let share = self.shares.get_mut(&id).filter(|_| competes);
        let spent = share.filter(|it| probe.mark.saturating_sub(it.mark) >= it.window.into());
        spent.as_ref().inspect(|share| self.policy.note(now, share.window, pool(buffer)));
        if let Some(share) = spent.filter(|_| self.policy.takes_turns()) {
            self.granted -= u64::from(share.window);
            let place = if share.is_overdue { 0 } else { self.waiting.len() };
            *share = Share { mark: probe.mark, heard_at: now, ..Share::default() };
            self.waiting.insert(place, (id, probe, from));
        } else {
            let grant = self.answer(now, buffer, (id, probe), None);
            self.shares.entry(id).and_modify(|share| share.is_overdue = has_waited);
            send(id, from, grant);
        }
        while let Some(window) = self.next_turn(now, buffer)
            && let Some((id, probe, to)) = self.waiting.pop_front()
        {
            let is_turn = self.policy.takes_turns();
            let share =
                Share { mark: probe.mark, window, heard_at: now, is_turn, is_overdue: false };
            self.granted += u64::from(window);
            self.granted -= self.shares.insert(id, share).map_or(0, |old| old.window.into());
            send(id, to, Grant { probe, window, standing: standing_window(buffer), is_turn });
        }
    }

    /// The window of the first sender that waits, if it is to have one now.
    fn next_turn(&self, now: Time, buffer: u32) -> Option<u32> {
        self.waiting.front()?;
        let (pool, takes_turns) = (pool(buffer), self.policy.takes_turns());
        let fair = pool / self.shares.len().max(1) as u32;
        // Two at a time keep the receiver busy.
        let turn = if takes_turns { fair.saturating_mul(TURN_SHARES).min(pool / 2) } else { fair };
        let free = u64::from(pool).saturating_sub(self.granted) as u32;
        let will_end = |share: &Share| share.is_turn && now - share.heard_at < TURN_TIMEOUT;
        let waits = takes_turns && free < turn - turn / 4 && self.shares.values().any(will_end);
        (!waits).then(|| turn.min(free.max(fair.min(standing_window(buffer)))).clamp(1, MAX_WINDOW))
    }

    /// Cuts a grant for our flow `id` down to what this buffer can take of the responses.
    pub fn limit_to_responses(
        &mut self,
        (now, buffer): (Time, u32),
        id: u64,
        theirs: Grant,
    ) -> Grant {
        let ours = self.answer(now, buffer, (id, theirs.probe), Some(theirs));
        Grant { window: ours.window, standing: ours.standing.min(theirs.standing), ..theirs }
    }

    /// Answers a probe from the sender `id` at once, with no more than the peer has granted it.
    fn answer(
        &mut self,
        now: Time,
        buffer: u32,
        (id, probe): (u64, Probe),
        theirs: Option<Grant>,
    ) -> Grant {
        let (wanted, is_turn) = theirs.map_or((u32::MAX, false), |it| (it.window, it.is_turn));
        let (old, standing) = (self.shares.remove(&id), standing_window(buffer));
        let old = old.unwrap_or_default();
        self.granted -= u64::from(old.window);
        if !probe.is_busy || self.shares.len() >= MAX_SHARES {
            return Grant { probe, window: standing.min(wanted), standing, is_turn: false };
        }
        let pool = pool(buffer);
        let fair = (pool / (self.shares.len() as u32 + 1)).min(MAX_WINDOW).min(wanted);
        let free = u64::from(pool).saturating_sub(self.granted) as u32;
        // A share grows by steps, so that senders which start together are all seen in time.
        let step = if is_turn { wanted } else { old.window.max(2 * standing).saturating_mul(2) };
        let window = fair.min(free.max(standing)).min(step).max(1);
        // What was granted before cannot be taken back.
        let used = u32::try_from(probe.mark.saturating_sub(old.mark)).unwrap_or(u32::MAX);
        let held = window.max(old.window.saturating_sub(used));
        self.shares.insert(
            id,
            Share { mark: probe.mark, window: held, heard_at: now, ..Share::default() },
        );
        self.granted += u64::from(held);
        Grant { probe, window, standing, is_turn: false }
    }

    /// Takes back the shares of senders that have gone. The socket must be empty: otherwise it may
    /// be we who have not been listening.
    pub fn expire(&mut self, now: Time) {
        self.shares.retain(|_, share| now - share.heard_at < SHARE_TIMEOUT);
        self.waiting.retain(|(id, ..)| self.shares.contains_key(id));
        self.granted = self.shares.values().map(|share| u64::from(share.window)).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFER: u32 = 1 << 20;

    /// The windows after each of `senders` has used up its own twenty times.
    fn settled(grants: &mut Grants<()>, now: Time, senders: &mut [u64]) -> Vec<u32> {
        let mut round = || {
            let ask = |(id, mark): (u64, &mut u64)| {
                let probe = Probe { mark: *mark, is_busy: true };
                let window = grants.answer(now, BUFFER, (id, probe), None).window;
                *mark += u64::from(window);
                window
            };
            (0..).zip(&mut *senders).map(ask).collect()
        };
        std::iter::repeat_with(&mut round).nth(20).unwrap()
    }

    /// Sixteen senders on one processor, where each grant costs as much as sending 128 KiB. Returns how
    /// much each has sent in a second. From half time on, `stopped` of them spend nothing.
    fn on_one_processor(stopped: u64) -> [u64; 16] {
        let (mut grants, mut now, mut marks) = (Grants::default(), Time::default(), [0; 16]);
        let mut ready = VecDeque::from_iter((0..16).map(|id| (id, MIN_STANDING)));
        while now - Time::default() < Duration::from_secs(1) {
            let Some((id, window)) = ready.pop_front() else {
                // Those that wait ask again.
                now = now + Duration::from_millis(12);
                ready.extend((stopped..16).map(|id| (id, 0)));
                continue;
            };
            if id < stopped && now - Time::default() > Duration::from_millis(500) {
                continue;
            }
            now = now + Duration::from_nanos(u64::from(window) + (128 << 10));
            marks[id as usize] += u64::from(window) + 1;
            let probe = Probe { mark: marks[id as usize], is_busy: true };
            grants.on_probe((now, BUFFER), (id, probe, ()), |id, (), grant| {
                ready.push_back((id, grant.window));
            });
            assert!(grants.granted <= u64::from(BUFFER) * 3 / 4);
        }
        marks
    }

    #[test]
    fn senders_that_share_a_processor_take_fair_turns_and_outlast_a_stopped_one() {
        // With equal shares each would send 12 MB.
        let sent = on_one_processor(0);
        assert!(sent.iter().all(|sent| (35_000_000..45_000_000).contains(sent)), "{sent:?}");
        let sent = on_one_processor(2);
        assert!(sent[2..].iter().all(|&sent| sent > 21_000_000), "{sent:?}");
    }

    #[test]
    fn shares_shrink_as_senders_come_and_grow_when_they_leave_or_die() {
        let (mut grants, start, mut marks) = (Grants::default(), Time::default(), [0; 4]);
        assert_eq!(settled(&mut grants, start, &mut marks[..1]), [BUFFER / 2]);
        assert_eq!(settled(&mut grants, start, &mut marks), [BUFFER / 8; 4]);
        for id in [2, 3] {
            grants.answer(start, BUFFER, (id, Probe { mark: 1 << 40, is_busy: false }), None);
        }
        let later = start + SHARE_TIMEOUT;
        assert_eq!(settled(&mut grants, later, &mut marks[..1]), [BUFFER / 4]);
        grants.expire(later);
        assert_eq!(settled(&mut grants, later, &mut marks[..1]), [BUFFER / 2]);
    }
}
