//! A device's faults, and which occasions they strike.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use softverbs_proto::time::Time;

use super::ScopeExt;
use super::Site;
use super::spec::{CERTAIN, Direction, Effect, Fault, MAX_FAULTS, Occasion, Victim};
use super::{Call, qp};
use crate::device::fingerprint;
use crate::explain::{Cause, Diagnosis, Subject, Symptom};
use crate::node::Node;
use crate::os::{self, lock};
use crate::progress::Wake;
use crate::qp::QpShared;
use crate::{AsyncEvent, Error, Result, Settings};

/// How a fault stands in one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FaultReport {
    pub fault: String,
    pub seed: u64,
    /// `waiting` for its time, `active`, or `spent`.
    pub state: String,
    /// The packets, calls or requests in its scope so far, and how many of them it has struck.
    pub seen: u64,
    pub struck: u64,
}

/// A fault that a device has.
pub(super) struct Armed {
    pub fault: Fault,
    seed: u64,
    /// Stands for the seed and the text together, so that two faults do not strike in step.
    salt: u64,
    added: Time,
    /// The occasions in each direction, whose interleaving would differ from run to run.
    seen: [AtomicU64; 2],
    struck: AtomicU64,
    /// A fatal fault has yet to strike, when its time comes, whatever exists then.
    is_timed: AtomicBool,
    /// When a rate limit has passed all that it has been given in each direction.
    pub busy_until: Mutex<[Time; 2]>,
}

pub(super) struct Strike {
    pub armed: Arc<Armed>,
    /// For the choices within the effect.
    pub dice: u64,
}

/// Small enough to type, and for any reader of JSON.
pub(crate) fn random_seed() -> u64 {
    os::random() >> 32
}

/// One step of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

impl Armed {
    fn new(fault: &Fault, seed: u64, added: Time, is_timed: bool) -> Arc<Self> {
        Arc::new(Self {
            fault: fault.clone(),
            seed,
            salt: mix(seed) ^ fingerprint(fault.text.bytes()),
            added,
            seen: Default::default(),
            struck: AtomicU64::new(0),
            is_timed: AtomicBool::new(is_timed && fault.is_event()),
            busy_until: Mutex::default(),
        })
    }

    fn start(&self) -> Time {
        self.added + self.fault.trigger.after
    }

    fn end(&self) -> Option<Time> {
        self.fault.trigger.lasts.map(|lasts| self.start() + lasts)
    }

    fn is_spent(&self, now: Time) -> bool {
        self.struck.load(Relaxed) >= self.fault.trigger.count
            || self.end().is_some_and(|end| now >= end)
    }

    fn is_active(&self, now: Time) -> bool {
        now >= self.start() && !self.is_spent(now)
    }

    /// Counts an occasion, and gives the dice if it is struck.
    fn decide(&self, direction: Option<Direction>) -> Option<u64> {
        let (trigger, lane) = (&self.fault.trigger, usize::from(direction == Some(Direction::In)));
        let nth = self.seen[lane].fetch_add(1, Relaxed).checked_sub(trigger.skip)? + 1;
        let dice = mix(self.salt ^ mix(nth << 1 | lane as u64));
        let picked = nth.is_multiple_of(trigger.every) && dice % CERTAIN < trigger.chance;
        (picked && self.spend()).then(|| mix(dice))
    }

    fn spend(&self) -> bool {
        let more = |struck| (struck < self.fault.trigger.count).then(|| struck + 1);
        self.struck.fetch_update(Relaxed, Relaxed, more).is_ok()
    }
}

/// The faults and their counts, which outlast the closing of a device.
pub(crate) struct FaultHistory {
    dead: AtomicBool,
    seed: u64,
    armed: ArcSwap<Vec<Arc<Armed>>>,
    qps_made: AtomicU32,
}

pub(crate) struct Faults {
    /// Some fault is not spent, or the device is dead.
    any: AtomicBool,
    /// What the active faults ask of every QP.
    mode: AtomicU8,
    history: Arc<FaultHistory>,
    /// Held while the list or the flags change. It has the sweep that was last asked for.
    changing: Mutex<Option<Time>>,
    sweeper: OnceLock<Arc<Sweeper>>,
}

struct Sweeper(Weak<Node>);

impl Wake for Sweeper {
    fn on_timer(self: Arc<Self>) {
        self.0.upgrade().inspect(|node| node.faults.sweep(node));
    }
}

impl FaultHistory {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let (seed, now) = (settings.seed.unwrap_or_else(random_seed), os::now());
        let arm = |fault: &Fault| Armed::new(fault, seed, now, !fault.trigger.after.is_zero());
        let is_ours =
            |fault: &&Fault| fault.scope.device.as_ref().is_none_or(|name| *name == settings.name);
        let armed: Vec<_> = settings.faults.iter().filter(is_ours).map(arm).collect();
        Arc::new(Self {
            dead: AtomicBool::new(false),
            seed,
            armed: ArcSwap::from_pointee(armed),
            qps_made: AtomicU32::new(0),
        })
    }
}

impl Faults {
    pub fn new(history: &Arc<FaultHistory>) -> Self {
        Self {
            any: AtomicBool::new(!history.armed.load().is_empty() || history.dead.load(SeqCst)),
            mode: AtomicU8::new(0),
            history: Arc::clone(history),
            changing: Mutex::default(),
            sweeper: OnceLock::new(),
        }
    }

    /// Sets the timers going.
    pub fn start(&self, node: &Arc<Node>) {
        self.sweeper.get_or_init(|| Arc::new(Sweeper(Arc::downgrade(node))));
        self.sweep(node);
    }

    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub fn were_used(&self) -> bool {
        !self.history.armed.load().is_empty()
    }

    pub(super) fn mode(&self) -> u8 {
        self.mode.load(SeqCst)
    }

    pub(super) fn is_dead(&self) -> bool {
        self.history.dead.load(SeqCst)
    }

    pub(super) fn next_ordinal(&self) -> u32 {
        self.history.qps_made.fetch_add(1, Relaxed).saturating_add(1).min(u16::MAX.into())
    }

    /// Adds those of `faults` that are for this device, or none, and returns how many. One that was
    /// `added` at the same moment is the same one, told twice. No QP may be locked.
    pub fn add(
        &self,
        node: &Node,
        faults: &[Fault],
        seed: Option<u64>,
        added: Time,
    ) -> Result<usize> {
        let ours: Vec<_> = faults.iter().filter(|fault| fault.scope.suits(node)).collect();
        let alone = lock(&self.changing);
        let mut all = Vec::clone(&self.history.armed.load());
        for &fault in &ours {
            if all.iter().any(|armed| armed.added == added && armed.fault == *fault) {
                continue;
            } else if all.len() >= MAX_FAULTS {
                let spent = all.iter().position(|armed| armed.is_spent(os::now()));
                all.remove(
                    spent.ok_or(Error::Exhausted { what: "faults", max: MAX_FAULTS as u32 })?,
                );
            }
            all.push(Armed::new(fault, seed.unwrap_or(self.history.seed), added, true));
        }
        self.history.armed.store(Arc::new(all));
        drop(alone);
        self.sweep(node);
        Ok(ours.len())
    }

    /// Revives the device if what killed it goes. No QP may be locked.
    pub fn clear(&self, node: &Node, which: Option<&str>) -> usize {
        // What has arrived by now has met the faults.
        node.drain_links();
        let alone = lock(&self.changing);
        let (gone, kept): (Vec<_>, Vec<_>) = self
            .history
            .armed
            .load()
            .iter()
            .cloned()
            .partition(|armed| armed.fault.is_meant_by(which));
        self.history.armed.store(Arc::new(kept));
        let kills = |armed: &Arc<Armed>| {
            matches!(armed.fault.effect, Effect::Fatal(Victim::Device) | Effect::AckAndDie { .. })
        };
        if which.is_none() || gone.iter().any(kills) {
            self.history.dead.store(false, SeqCst);
        }
        drop(alone);
        self.sweep(node);
        if gone.iter().any(|armed| armed.fault.effect.concerns_packets()) {
            node.qps.for_each(QpShared::release_held);
        }
        gone.len()
    }

    pub fn reports(&self) -> Vec<FaultReport> {
        let now = os::now();
        let report = |armed: &Arc<Armed>| FaultReport {
            fault: armed.fault.to_string(),
            seed: armed.seed,
            state: match (armed.is_active(now), armed.is_spent(now)) {
                (true, _) => "active".into(),
                (_, true) => "spent".into(),
                _ => "waiting".into(),
            },
            seen: armed.seen.iter().map(|seen| seen.load(Relaxed)).sum(),
            struck: armed.struck.load(Relaxed),
        };
        self.history.armed.load().iter().map(report).collect()
    }

    /// Counts an occasion with each fault that it concerns, and returns those that strike.
    pub(super) fn strikes(&self, node: &Node, occasion: Occasion, site: &Site) -> Vec<Strike> {
        let (now, direction, mut strikes) = (os::now(), occasion.direction(), Vec::new());
        for armed in self.history.armed.load().iter() {
            let Fault { effect, scope, .. } = &armed.fault;
            if effect.applies_to(occasion)
                && scope.direction.is_none_or(|only| Some(only) == direction)
                && armed.is_active(now)
                && !armed.is_timed.load(Relaxed)
                && scope.covers(node, site)
                && let Some(dice) = armed.decide(direction)
            {
                if armed.is_spent(now) {
                    self.sweep_at(node, now);
                }
                strikes.push(Strike { armed: Arc::clone(armed), dice });
            }
        }
        strikes
    }

    /// Tells the program. Its QPs fail in the next sweep.
    pub(super) fn kill_device(&self, node: &Node) {
        if !self.history.dead.swap(true, SeqCst) {
            self.any.store(true, SeqCst);
            let symptom = Symptom::Event("IBV_EVENT_DEVICE_FATAL");
            node.explain(&Diagnosis::new(Subject::Device, symptom, Cause::Injected));
            node.announce(AsyncEvent::DeviceFatal);
            self.sweep_at(node, os::now());
        }
    }

    pub(super) fn sweep_at(&self, node: &Node, time: Time) {
        if let Some(sweeper) = self.sweeper.get() {
            node.reactor.wake_at(time, Arc::<Sweeper>::downgrade(sweeper));
        }
    }

    /// Does what the time calls for, and brings the flags and the QPs up to date.
    fn sweep(&self, node: &Node) {
        let mut asked = lock(&self.changing);
        let (now, all) = (os::now(), self.history.armed.load_full());
        for armed in all.iter().filter(|armed| now >= armed.start()) {
            if armed.is_timed.swap(false, Relaxed) && strike_what_exists(node, &armed.fault) {
                armed.spend();
            }
        }
        let mode = all
            .iter()
            .filter(|armed| armed.is_active(now))
            .fold(0, |mode, armed| mode | qp::mode_for(armed.fault.effect));
        self.mode.store(mode, SeqCst);
        self.any.store(all.iter().any(|armed| !armed.is_spent(now)), SeqCst);
        self.any.fetch_or(self.is_dead(), SeqCst);
        node.qps.for_each(QpShared::follow_faults);
        let times = all.iter().flat_map(|armed| [Some(armed.start()), armed.end()]).flatten();
        let next = times.filter(|&time| time > now).min();
        if self.sweeper.get().is_some() && std::mem::replace(&mut *asked, next) != next {
            next.inspect(|&time| self.sweep_at(node, time));
        }
    }
}

/// Returns whether there was anything for a fatal fault to strike.
fn strike_what_exists(node: &Node, Fault { effect, scope, .. }: &Fault) -> bool {
    let &Effect::Fatal(victim) = effect else { return false };
    let mut any = victim == Victim::Device && scope.covers(node, &Site::default());
    if any {
        node.faults.kill_device(node);
    }
    node.qps.for_each(|qp| any |= qp.strike_if(victim, |site| scope.covers(node, site)));
    any
}

impl Node {
    /// Counts a call, and fails if a fault says so or the device is dead.
    #[inline]
    pub fn check_call(&self, call: Call) -> Result<()> {
        if self.faults.any() { self.judge_call(call, &Site::default()) } else { Ok(()) }
    }

    #[cold]
    pub(super) fn judge_call(&self, call: Call, site: &Site) -> Result<()> {
        let strikes = self.faults.strikes(self, Occasion::Call(call), site);
        match strikes.first().map(|strike| strike.armed.fault.effect) {
            Some(Effect::Fail { errno, .. }) => Err(Error::Injected { call, errno }),
            _ if self.faults.is_dead() && !call.outlasts_the_device() => Err(Error::DeviceDead),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The occasions, from 1, that are struck among the first `count`.
    fn struck(text: &str, seed: u64, count: u64) -> Vec<u64> {
        let armed = Armed::new(&text.parse().unwrap(), seed, Time::default(), false);
        (1..=count).filter(|_| armed.decide(None).is_some()).collect()
    }

    #[test]
    fn counts_pick_their_occasions() {
        assert_eq!(struck("loss,nth=3", 0, 20), [3]);
        assert_eq!(struck("loss,nth=3,count=2", 0, 20), [3, 4]);
        assert_eq!(struck("loss,every=5,skip=2", 0, 20), [7, 12, 17]);
        assert_eq!(struck("loss=0%", 0, 1000), [0; 0]);
        assert_eq!(struck("loss=100%", 0, 1000).len(), 1000);
    }

    #[test]
    fn the_seed_alone_decides_a_rate() {
        let first = struck("loss=1%", 7, 100_000);
        assert!((900..1100).contains(&first.len()));
        assert_eq!(first, struck("loss=1%", 7, 100_000));
        assert_ne!(first, struck("loss=1%", 8, 100_000));
    }
}
