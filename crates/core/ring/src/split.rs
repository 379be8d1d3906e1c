//! How much of a large copy the reader keeps, so that it and the writer finish together.
//!
//! Pinning pages to write to them costs more than to read them, and processors differ. So the split
//! follows how long the reader has had to wait.

use std::time::Duration;

/// The reader copies about this much while its offer and the answer are under way.
const HEAD_START: u64 = 6 << 10;
const PAGE: u64 = 4096;
/// The split moves by one in this many parts of the copy, and at most [`MAX_LEAD`] from the middle.
const PARTS: u32 = 128;
const MAX_LEAD: i32 = 24;

#[derive(Default)]
pub struct Split {
    /// How many parts more than half the reader keeps.
    lead: i32,
}

impl Split {
    /// A shorter copy is over before the writer could join in.
    pub const SHORTEST: u32 = 32 << 10;

    /// How many of the `len` bytes at `addr` the reader keeps. They end with a page.
    pub fn kept(&self, addr: u64, len: u32) -> u32 {
        let parts = (PARTS / 2).saturating_add_signed(self.lead);
        let end = addr.wrapping_add(u64::from(len / PARTS * parts) + (HEAD_START + PAGE) / 2);
        (end - end % PAGE).wrapping_sub(addr) as u32
    }

    /// The reader has `worked` on the `kept` of `len` bytes, and then `waited` for the writer.
    pub fn note(&mut self, (kept, len): (u32, u32), worked: Duration, waited: Duration) {
        // Bytes that change sides change caches too, so the split stays if a step would overshoot.
        // A step lengthens one end's work, and shortens the other's by as much or a little more.
        let step = (len / PARTS).max(PAGE as u32);
        let change =
            if waited.is_zero() { -1 } else { i32::from(waited * kept > worked * (step * 5 / 2)) };
        self.lead = (self.lead + change).clamp(-MAX_LEAD, MAX_LEAD);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_come_to_finish_together_and_the_split_then_stays() {
        for (len, writer_cost) in [(1 << 20, 13), (1 << 20, 8), (64 << 10, 13), (40_001, 10)] {
            let mut split = Split::default();
            let mut copy = || {
                let kept = split.kept(100, len);
                let worked = Duration::from_nanos(u64::from(kept) * 10);
                let theirs = Duration::from_nanos(u64::from(len - kept) * writer_cost);
                split.note((kept, len), worked, theirs.saturating_sub(worked));
                (kept, theirs.saturating_sub(worked).as_secs_f64() / worked.as_secs_f64())
            };
            let history: Vec<_> = (0..100).map(|_| copy()).collect();
            assert_eq!(history[90..], [history[99]; 10]);
            assert!(history[99].1 <= if len < 1 << 20 { 0.65 } else { 0.04 }, "{history:?}");
        }
    }

    #[test]
    fn each_end_gets_some_of_the_shortest_copy() {
        for (lead, addr) in
            [-MAX_LEAD, MAX_LEAD].into_iter().flat_map(|it| [(it, 0), (it, u64::MAX)])
        {
            assert!((1..Split::SHORTEST).contains(&Split { lead }.kept(addr, Split::SHORTEST)));
        }
    }
}
