//! What the faults that are injected into one packet do to it, taken together.

use std::time::Duration;

use softverbs_config::fault::{CERTAIN, Direction, Effect, Occasion};
use softverbs_os::{self as os, lock};
use softverbs_proto::time::Time;
use softverbs_wire::cm::RejectReason;

use super::table::{FaultTable, Injection, Site};

/// What a rate limit lets through at once after a pause, which also makes up for a late timer.
const BURST: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, Default)]
pub struct FaultVerdict {
    pub lost: bool,
    /// It fails its checksum.
    pub corrupt: bool,
    /// It was lost or corrupted by bad luck, which a repeat may not have.
    pub unlucky: bool,
    /// Picks a bit of the payload to invert.
    pub flip: Option<u64>,
    pub duplicated: bool,
    pub reordered: bool,
    /// It says that it has met congestion.
    pub marked: bool,
    pub rejected: Option<RejectReason>,
    pub delay: Duration,
    /// The wait for its turn under a rate limit.
    pub queued: Duration,
}

impl FaultVerdict {
    /// Counts the occasion of a packet of `len` bytes.
    pub fn of(table: &FaultTable, occasion: Occasion, site: &Site, len: usize) -> Self {
        let mut verdict = Self::default();
        let mut for_good = false;
        for Injection { armed, random } in table.injections(occasion, site) {
            let (effect, trigger) = (armed.fault.effect, armed.fault.trigger);
            match effect {
                Effect::Loss | Effect::Partition | Effect::CmLoss(_) | Effect::Corrupt => {
                    verdict.corrupt |= effect == Effect::Corrupt;
                    verdict.lost |= effect != Effect::Corrupt;
                    for_good |= trigger.chance == CERTAIN && trigger.every == 1;
                }
                Effect::BitFlip => verdict.flip = Some(random),
                Effect::Duplicate => verdict.duplicated = true,
                Effect::EcnMark => verdict.marked = true,
                Effect::Reorder => verdict.reordered = true,
                Effect::CmReject(_, reason) => verdict.rejected = Some(reason),
                Effect::CmDelay(_, time) => verdict.delay += time,
                Effect::Delay { time, jitter } => {
                    let spread = Duration::from_nanos(random % (2 * jitter.as_nanos() as u64 + 1));
                    verdict.delay += (time + spread).saturating_sub(jitter);
                }
                Effect::Rate { bits_per_second } => {
                    let lane = usize::from(occasion.direction() == Some(Direction::In));
                    let takes = Duration::from_nanos(len as u64 * 8_000_000_000 / bits_per_second);
                    let wait = take_turn(&mut lock(&armed.busy_until)[lane], takes);
                    verdict.queued = verdict.queued.max(wait);
                }
                _ => {}
            }
        }
        verdict.unlucky = verdict.never_arrives() && !for_good;
        verdict
    }

    pub fn never_arrives(&self) -> bool {
        self.lost || self.corrupt
    }

    /// Whether it would explain a missing answer, so that the specified time-outs hold.
    pub fn explains_silence(&self) -> bool {
        self.never_arrives() || !self.delay.is_zero()
    }

    pub fn wait(&self) -> Duration {
        self.delay + self.queued
    }
}

/// Queues something that `takes` so long, and returns the time until it is through.
fn take_turn(busy_until: &mut Time, takes: Duration) -> Duration {
    let now = os::now();
    // `busy_until` runs ahead by the burst, since a `Time` cannot be turned back.
    *busy_until = now.max(*busy_until) + takes;
    (*busy_until - now).saturating_sub(BURST)
}
