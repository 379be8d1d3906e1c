//! A device's faults, and the occasions at which they are injected.

use std::cell::LazyCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use softverbs_config::fault::{
    CERTAIN, Direction, Effect, Fault, MAX_FAULTS, Occasion, Scope, Victim,
};
use softverbs_config::{Call, Settings};
use softverbs_link::progress::Wake;
use softverbs_link::{Environment, Links};
use softverbs_os::{self as os, lock, stable_hash};
use softverbs_proto::explain::{Cause, Diagnosis, Subject, Symptom};
use softverbs_proto::time::Time;
use softverbs_queues::{AsyncEvent, Dice, Subscribers, mix};
use softverbs_report::{Error, Result, explain};
use softverbs_wire::{Gid, Qpn};

/// The QP's work and packets are shown to the faults, and none takes the direct route.
pub(super) const ENGAGED: u8 = 1;
/// Its link may lose packets, even if it is shared memory.
pub(super) const LOSSY: u8 = 2;

/// How a fault stands in one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FaultReport {
    pub fault: String,
    pub seed: u64,
    /// `waiting` for its time, `active`, or `spent`.
    pub state: String,
    /// The packets, calls or requests in its scope so far, and how many of them it was injected into.
    pub seen: u64,
    pub struck: u64,
}

/// A fault that a device has.
pub(super) struct Armed {
    pub fault: Fault,
    seed: u64,
    /// Stands for the seed and the text together, so that two faults are not injected in step.
    salt: u64,
    added: Time,
    /// The occasions in each direction, whose interleaving would differ from run to run.
    seen: [AtomicU64; 2],
    injected: AtomicU64,
    /// A fatal fault has yet to be injected, when its time comes, into whatever exists then.
    is_timed: AtomicBool,
    /// When a rate limit has passed all that it has been given in each direction.
    pub busy_until: Mutex<[Time; 2]>,
}

pub(super) struct Injection {
    pub armed: Arc<Armed>,
    /// For the choices within the effect.
    pub random: u64,
}

/// Small enough to type, and for any reader of JSON.
pub fn random_seed() -> u64 {
    os::random() >> 32
}

impl Armed {
    fn new(fault: &Fault, seed: u64, added: Time, is_timed: bool) -> Arc<Self> {
        Arc::new(Self {
            fault: fault.clone(),
            seed,
            salt: mix(seed) ^ stable_hash(fault.text.bytes()),
            added,
            seen: Default::default(),
            injected: AtomicU64::new(0),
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
        self.injected.load(Relaxed) >= self.fault.trigger.count
            || self.end().is_some_and(|end| now >= end)
    }

    fn is_active(&self, now: Time) -> bool {
        now >= self.start() && !self.is_spent(now)
    }

    /// Whether it is active whatever the time.
    fn is_always_active(&self) -> bool {
        let trigger = &self.fault.trigger;
        trigger.after.is_zero()
            && trigger.lasts.is_none()
            && self.injected.load(Relaxed) < trigger.count
    }

    /// Counts an occasion, and gives a random number if the fault is injected.
    fn decide(&self, direction: Option<Direction>) -> Option<u64> {
        let lane = usize::from(direction == Some(Direction::In));
        self.picks(lane, self.seen[lane].fetch_add(1, Relaxed)).filter(|_| self.spend()).map(mix)
    }

    /// A random number, if the trigger picks the occasion that follows so many.
    #[inline]
    fn picks(&self, lane: usize, seen: u64) -> Option<u64> {
        let trigger = &self.fault.trigger;
        let nth = seen.checked_sub(trigger.skip)? + 1;
        let random = mix(self.salt ^ mix(nth << 1 | lane as u64));
        (random % CERTAIN < trigger.chance && nth.is_multiple_of(trigger.every)).then_some(random)
    }

    /// Counts up to `most` occasions, as long as none is picked, and returns how many.
    fn pass(&self, direction: Option<Direction>, most: u32) -> u32 {
        let (lane, mut passed) = (usize::from(direction == Some(Direction::In)), 0);
        let _ = self.seen[lane].fetch_update(Relaxed, Relaxed, |seen| {
            passed = (0..most)
                .find(|&i| self.picks(lane, seen + u64::from(i)).is_some())
                .unwrap_or(most);
            Some(seen + u64::from(passed))
        });
        passed
    }

    fn spend(&self) -> bool {
        let more = |count| (count < self.fault.trigger.count).then(|| count + 1);
        self.injected.fetch_update(Relaxed, Relaxed, more).is_ok()
    }
}

/// The faults and their counts, which outlast the closing of a device.
#[derive(Default)]
pub struct FaultHistory {
    dead: AtomicBool,
    seed: u64,
    armed: ArcSwap<Vec<Arc<Armed>>>,
    qps_made: AtomicU32,
    dice_made: AtomicU64,
}

pub struct FaultTable {
    /// Some fault is not spent, the device is dead, or `--strict` or `--shake` must see each call.
    any: AtomicBool,
    /// What the active faults ask of every QP.
    mode: AtomicU8,
    history: Arc<FaultHistory>,
    /// Held while the list or the flags change. It has the sweep that was last asked for.
    changing: Mutex<Option<Time>>,
    links: Arc<Links>,
    subscribers: Arc<Subscribers>,
    targets: Arc<dyn FaultTargets>,
    me: Weak<Self>,
}

/// A device's QPs, as its faults see them. No QP is locked when these are called.
pub trait FaultTargets: Send + Sync {
    /// Injects a fatal fault into the QPs in service whose sites `picks`. Returns whether any did.
    fn inject_fatal(&self, victim: Victim, picks: &dyn Fn(&Site) -> bool) -> bool;

    /// The faults have changed.
    fn follow_faults(&self);

    /// Lets go at once of all that faults have delayed.
    fn release_delayed(&self);
}

/// Where an occasion is, as far as that can be said.
#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    pub port: Option<u8>,
    /// The number, and the ordinal among the QPs that the device has had, from 1.
    pub qp: Option<(Qpn, u32)>,
    pub peer: Option<Gid>,
}

impl Wake for FaultTable {
    fn on_timer(self: Arc<Self>) {
        self.sweep();
    }
}

impl FaultHistory {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let (seed, now) = (settings.seed.unwrap_or_else(random_seed), os::now());
        let arm = |fault: &Fault| Armed::new(fault, seed, now, !fault.trigger.after.is_zero());
        let is_ours =
            |fault: &&Fault| fault.scope.device.as_ref().is_none_or(|name| *name == settings.name);
        let armed: Vec<_> = settings.faults.iter().filter(is_ours).map(arm).collect();
        Arc::new(Self { seed, armed: ArcSwap::from_pointee(armed), ..Self::default() })
    }
}

impl FaultTable {
    pub fn new(
        history: &Arc<FaultHistory>,
        links: &Arc<Links>,
        subscribers: &Arc<Subscribers>,
        targets: Arc<dyn FaultTargets>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            any: AtomicBool::new(
                !history.armed.load().is_empty()
                    || history.dead.load(SeqCst)
                    || links.env.settings.watches_program(),
            ),
            mode: AtomicU8::new(0),
            history: Arc::clone(history),
            changing: Mutex::default(),
            links: Arc::clone(links),
            subscribers: Arc::clone(subscribers),
            targets,
            me: Weak::clone(me),
        })
    }

    pub(super) fn env(&self) -> &Environment {
        &self.links.env
    }

    /// The site of a packet between two addresses.
    pub fn site_between(&self, local: Gid, remote: Gid) -> Site {
        Site { port: self.env().ports.topology().port_with(local), qp: None, peer: Some(remote) }
    }

    /// Whether the device and the port that `fault` names, if any, are ours.
    pub fn suits(&self, Fault { scope, .. }: &Fault) -> bool {
        scope.device.as_ref().is_none_or(|name| *name == self.env().settings.name)
            && scope.port.as_ref().is_none_or(|name| self.env().ports.named(name).next().is_some())
    }

    fn covers(&self, scope: &Scope, site: &Site) -> bool {
        let is_qp = |wanted| site.qp.is_some_and(|(qpn, nth)| wanted == qpn.get() || wanted == nth);
        let is_port = |name| self.env().ports.named(name).any(|port| site.port == Some(port));
        scope.qp.is_none_or(is_qp)
            && scope.peer.is_none_or(|peer| site.peer == Some(peer))
            && scope.port.as_ref().is_none_or(is_port)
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

    pub fn is_dead(&self) -> bool {
        self.history.dead.load(SeqCst)
    }

    /// Under `--shake`, the decisions of a new object. Processes that share a seed would be late in
    /// step, so it is mixed with what tells a client from its server and stays the same in each run.
    pub fn dice(&self) -> Option<Dice> {
        self.env().settings.shake.then(|| {
            let host = std::env::var("SOFTVERBS_HOST").unwrap_or_default();
            let role = stable_hash(host.bytes().chain([std::env::args_os().count() as u8]));
            let earlier = self.history.dice_made.fetch_add(1, Relaxed);
            Dice::new(mix(mix(self.history.seed) ^ role) ^ earlier).after(earlier)
        })
    }

    pub(super) fn next_ordinal(&self) -> u32 {
        self.history.qps_made.fetch_add(1, Relaxed).saturating_add(1).min(u16::MAX.into())
    }

    /// Adds those of `faults` that are for this device, or none, and returns how many. One that was
    /// `added` at the same moment is the same one, told twice. No QP may be locked.
    pub fn add(&self, faults: &[Fault], seed: Option<u64>, added: Time) -> Result<usize> {
        let ours: Vec<_> = faults.iter().filter(|fault| self.suits(fault)).collect();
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
        self.sweep();
        Ok(ours.len())
    }

    /// Revives the device if what killed it goes. No QP may be locked.
    pub fn clear(&self, which: Option<&str>) -> usize {
        // What has arrived by now has met the faults.
        self.links.drain();
        let alone = lock(&self.changing);
        let mut kept = Vec::clone(&self.history.armed.load());
        let gone: Vec<_> = kept.extract_if(.., |armed| armed.fault.is_meant_by(which)).collect();
        self.history.armed.store(Arc::new(kept));
        let kills = |armed: &Arc<Armed>| {
            matches!(armed.fault.effect, Effect::Fatal(Victim::Device) | Effect::AckAndDie { .. })
        };
        if which.is_none() || gone.iter().any(kills) {
            self.history.dead.store(false, SeqCst);
        }
        drop(alone);
        self.sweep();
        if gone.iter().any(|armed| armed.fault.effect.concerns_packets()) {
            self.targets.release_delayed();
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
            struck: armed.injected.load(Relaxed),
        };
        self.history.armed.load().iter().map(report).collect()
    }

    /// Counts an occasion with each fault that it concerns, and returns those to inject.
    pub(super) fn injections(&self, occasion: Occasion, site: &Site) -> Vec<Injection> {
        // Most faults have no times, and the clock would cost each packet more than the rest.
        let now = LazyCell::new(os::now);
        let mut injections = Vec::new();
        for armed in self.history.armed.load().iter() {
            if self.concerns(armed, (occasion, site), || *now)
                && let Some(random) = armed.decide(occasion.direction())
            {
                if armed.is_spent(*now) {
                    self.sweep_at(*now);
                }
                injections.push(Injection { armed: Arc::clone(armed), random });
            }
        }
        injections
    }

    /// Counts up to `most` occasions into which nothing is injected, and returns how many. That is
    /// none if several faults concern them, since those cannot be counted in one step.
    pub(super) fn pass(&self, occasion: Occasion, site: &Site, most: u32) -> u32 {
        let all = self.history.armed.load();
        let mut concerned = all.iter().filter(|it| self.concerns(it, (occasion, site), os::now));
        match (concerned.next(), concerned.next()) {
            (None, _) => most,
            (Some(armed), None) => armed.pass(occasion.direction(), most),
            _ => 0,
        }
    }

    fn concerns(
        &self,
        armed: &Armed,
        (occasion, site): (Occasion, &Site),
        now: impl FnOnce() -> Time,
    ) -> bool {
        let Fault { effect, scope, .. } = &armed.fault;
        effect.applies_to(occasion)
            && scope.direction.is_none_or(|only| Some(only) == occasion.direction())
            && (armed.is_always_active() || armed.is_active(now()))
            && !armed.is_timed.load(Relaxed)
            && self.covers(scope, site)
    }

    /// Tells the program. Its QPs fail in the next sweep.
    pub fn kill_device(&self) {
        if !self.history.dead.swap(true, SeqCst) {
            self.any.store(true, SeqCst);
            let symptom = Symptom::Event("IBV_EVENT_DEVICE_FATAL");
            self.env().explain(&Diagnosis::new(Subject::Device, symptom, Cause::Injected));
            self.subscribers.announce(AsyncEvent::DeviceFatal);
            self.sweep_at(os::now());
        }
    }

    pub fn sweep_at(&self, time: Time) {
        self.env().reactor.wake_at(time, Weak::<Self>::clone(&self.me));
    }

    /// Does what the time calls for, and brings the flags and the QPs up to date.
    pub fn sweep(&self) {
        let mut asked = lock(&self.changing);
        let (now, all) = (os::now(), self.history.armed.load_full());
        for armed in all.iter().filter(|armed| now >= armed.start()) {
            if armed.is_timed.swap(false, Relaxed) && self.inject_fatal(&armed.fault) {
                armed.spend();
            }
        }
        let mode = |it: &Arc<Armed>| {
            if it.fault.effect.concerns_packets() { ENGAGED | LOSSY } else { ENGAGED }
        };
        let active = all.iter().filter(|armed| armed.is_active(now));
        self.mode.store(active.map(mode).max().unwrap_or(0), SeqCst);
        let has_faults = all.iter().any(|armed| !armed.is_spent(now));
        self.any.store(has_faults || self.env().settings.watches_program(), SeqCst);
        self.any.fetch_or(self.is_dead(), SeqCst);
        self.targets.follow_faults();
        let times = all.iter().flat_map(|armed| [Some(armed.start()), armed.end()]).flatten();
        let next = times.filter(|&time| time > now).min();
        if std::mem::replace(&mut *asked, next) != next {
            next.inspect(|&time| self.sweep_at(time));
        }
    }

    /// Returns whether there was anything to inject a fatal fault into.
    fn inject_fatal(&self, Fault { effect, scope, .. }: &Fault) -> bool {
        let &Effect::Fatal(victim) = effect else { return false };
        let kills = victim == Victim::Device && self.covers(scope, &Site::default());
        if kills {
            self.kill_device();
        }
        self.targets.inject_fatal(victim, &|site| self.covers(scope, site)) | kills
    }

    /// Counts a call, and fails if a fault says so or the device is dead.
    #[inline]
    pub fn check_call(&self, call: Call) -> Result<()> {
        if self.any() { self.judge_call(call, &Site::default()) } else { Ok(()) }
    }

    #[cold]
    pub fn judge_call(&self, call: Call, site: &Site) -> Result<()> {
        let injections = self.injections(Occasion::Call(call), site);
        match injections.first().map(|it| &it.armed.fault) {
            Some(fault @ &Fault { effect: Effect::Fail { errno, .. }, .. }) => {
                if self.env().settings.explains() {
                    explain::injected_call(fault);
                }
                Err(Error::Injected { call, errno })
            }
            _ if self.is_dead() && !call.outlasts_the_device() => Err(Error::DeviceDead),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The occasions, from 1, at which the fault is injected among the first `count`.
    fn injected(text: &str, seed: u64, count: u64) -> Vec<u64> {
        let armed = Armed::new(&text.parse().unwrap(), seed, Time::default(), false);
        (1..=count).filter(|_| armed.decide(None).is_some()).collect()
    }

    #[test]
    fn counts_pick_their_occasions() {
        assert_eq!(injected("loss,nth=3", 0, 20), [3]);
        assert_eq!(injected("loss,nth=3,count=2", 0, 20), [3, 4]);
        assert_eq!(injected("loss,every=5,skip=2", 0, 20), [7, 12, 17]);
        assert_eq!(injected("loss=0%", 0, 1000), [0; 0]);
        assert_eq!(injected("loss=100%", 0, 1000).len(), 1000);
    }

    #[test]
    fn passing_many_occasions_at_once_changes_no_decision() {
        for text in ["loss=3%", "loss,every=70,skip=2", "loss,nth=64,count=2"] {
            let armed = Armed::new(&text.parse().unwrap(), 7, Time::default(), false);
            let (mut nth, mut found) = (0, Vec::new());
            while nth < 5000 {
                nth += u64::from(armed.pass(None, 61)) + 1;
                found.extend(armed.decide(None).map(|_| nth));
            }
            assert_eq!(found, injected(text, 7, nth), "{text}");
        }
    }

    #[test]
    fn the_seed_alone_decides_a_rate() {
        let first = injected("loss=1%", 7, 100_000);
        assert!((900..1100).contains(&first.len()));
        assert_eq!(first, injected("loss=1%", 7, 100_000));
        assert_ne!(first, injected("loss=1%", 8, 100_000));
    }
}
