//! When to send again, and when to give up (IBTA 9.7.6.1.3 and 9.7.5.2.8).
//!
//! The timer is not restarted by each ACK, which would need the clock on the fast path. It runs
//! on, and on expiry looks whether there was progress meanwhile. So a time-out takes between one
//! and two periods, within the four that the specification allows.

use std::time::Duration;

use softverbs_wire::Psn;

use crate::ib::{Context, Link, Shape, Silence};
use crate::time::{Time, rnr_wait_from_code, timeout_from_code};
use crate::verbs::{Counter, Host, PathOwner, QpAttr, Status};

/// The count of RNR retries that means "for ever".
const UNLIMITED_RNR: u8 = 7;
/// The longest wait between tries once only [`Host::rnr_grace`] keeps a request alive.
const RNR_GRACE_WAIT: Duration = Duration::from_millis(1);
/// The shortest wait before a lossy link is probed: longer than a scheduler usually keeps a
/// runnable peer waiting.
const MIN_PROBE: Duration = Duration::from_millis(4);
/// The same until the QP has had to resend. Each expiry takes the processor from a program that polls.
const MIN_FIRST_PROBE: Duration = Duration::from_millis(16);
/// The wait for the link to find out whether the peer has read our requests.
const RECHECK: Duration = Duration::from_micros(500);
/// Keeps the tiniest time-out codes from spinning while a peer is stopped.
const MIN_PERIOD: Duration = Duration::from_micros(500);
/// Assumed until a round trip has been measured.
const INITIAL_ROUND_TRIP: Duration = Duration::from_millis(16);
/// Under failover, a silence as long as this has the other paths tried. Trying is harmless, so it
/// need not outlast every pause of a busy peer.
const STALL: Duration = Duration::from_millis(40);

/// What to do when the timer fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Expiry {
    Wait,
    /// The wait after an RNR NAK is over.
    Resume,
    Resend,
    GiveUp,
}

/// How often a requester has gone back, since its QP became ready to send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retries {
    /// After a time-out, or a sign of loss.
    pub resends: u64,
    pub rnr_waits: u64,
}

#[derive(Debug, Default)]
pub(super) struct Retry {
    pub counts: Retries,
    deadline: Option<Time>,
    rnr_deadline: Option<Time>,
    /// Something was acknowledged since the timer last ran.
    progressed: bool,
    /// When progress was last seen, and when a retry was last spent or progress seen.
    quiet_since: Time,
    period_since: Time,
    /// How much of the time since `quiet_since` the peer was known to be alive and behind.
    excused: Duration,
    /// Expiries in a row at which it was thought to be; each doubles the wait for the next.
    rechecks: u8,
    retries_spent: u8,
    rnr_retries_spent: u8,
    /// Something was acknowledged since the last RNR NAK, and the end of the grace that this earned.
    was_served: bool,
    rnr_grace_until: Time,
    /// Resends since a round trip was last measured or a loss proved; each doubles the wait for the
    /// next probe. Mere progress does not count: a path that has become slower than the wait would
    /// never be measured again (RFC 6298, section 5).
    probes: u8,
    round_trip: Option<Duration>,
    /// The packet whose round trip is being measured.
    sample: Option<(Psn, Time)>,
    /// The QP is under failover, and so looks out for stalls.
    watchful: bool,
    /// When the path last changed, and when the last stall that was reported began.
    path_since: Time,
    reported_stall: Option<Time>,
    /// The peer has not answered since a migration renewed the retries.
    reloaded: bool,
}

impl Retry {
    pub fn new(path_owner: PathOwner) -> Self {
        Self { watchful: path_owner == PathOwner::Failover, ..Self::default() }
    }

    pub fn follow(
        &mut self,
        host: &impl Host,
        (attr, shape): (&QpAttr, Shape),
        path_owner: PathOwner,
    ) {
        let was_watchful = std::mem::replace(&mut self.watchful, path_owner == PathOwner::Failover);
        if self.watchful && !was_watchful && self.deadline.is_some() {
            self.arm(host, host.now(), attr, shape);
        }
    }

    /// Failover rearms without end. So that a QP whose peer never answers still fails, only the
    /// first migration of a silence renews its retries.
    pub const fn may_reload(&self) -> bool {
        !(self.watchful && self.reloaded)
    }

    pub fn on_migration(
        &mut self,
        host: &impl Host,
        (attr, shape): (&QpAttr, Shape),
        outstanding: bool,
    ) {
        let now = host.now();
        (self.sample, self.probes, self.path_since) = (None, 0, now);
        if self.may_reload() {
            (self.retries_spent, self.reloaded) = (0, outstanding);
            self.restart(now);
        }
        self.deadline = None;
        if outstanding && !self.waits_for_receiver() {
            self.arm(host, now, attr, shape);
        }
    }

    /// Another transport has had the QP's timer meanwhile, and may have made progress.
    pub fn on_resumption(&mut self, has_progressed: bool) {
        (self.deadline, self.sample) = (None, None);
        self.was_served |= has_progressed;
    }

    /// When the present silence counts as a stall.
    fn stall_at(&self) -> Time {
        self.quiet_since.max(self.path_since) + STALL
    }

    /// Meaningful only while requests are outstanding.
    pub fn is_stalled(&self, now: Time) -> bool {
        self.deadline.is_some() && !self.progressed && now >= self.stall_at()
    }

    /// True once for each stall.
    pub fn has_just_stalled(&mut self, host: &impl Host) -> bool {
        let stall = self.stall_at();
        self.watchful
            && self.is_stalled(host.now())
            && self.reported_stall.replace(stall) != Some(stall)
    }

    #[inline]
    pub const fn waits_for_receiver(&self) -> bool {
        self.rnr_deadline.is_some()
    }

    /// A packet was sent. `sample` is its PSN if it is new and asks for an answer.
    #[inline]
    pub fn on_sent(&mut self, host: &impl Host, attr: &QpAttr, shape: Shape, sample: Option<Psn>) {
        if let (Shape::Lossy { .. }, Some(psn), None) = (shape, sample, self.sample) {
            self.sample = Some((psn, host.now()));
        }
        if self.deadline.is_none() && attr.timeout != 0 {
            let now = host.now();
            self.restart(now);
            self.arm(host, now, attr, shape);
        }
    }

    /// Everything before `next` has been acknowledged, some of it just now.
    #[inline]
    pub fn on_progress(&mut self, host: &impl Host, attr: &QpAttr, shape: Shape, next: Psn) {
        (self.progressed, self.was_served, self.reloaded) = (true, true, false);
        (self.retries_spent, self.rnr_retries_spent) = (0, 0);
        if let Some((_, sent)) = self.sample.take_if(|(psn, _)| next - *psn > 0) {
            let measured = host.now() - sent;
            let mean = self.round_trip.map_or(measured, |old| (old * 7 + measured) / 8);
            if self.round_trip.replace(mean).is_none() && self.deadline.is_some() {
                // The timer has been set for a long path, and would be late for the first loss.
                self.probes = 0;
                self.arm(host, host.now(), attr, shape);
            }
            self.end_backoff(host, attr, shape);
        }
    }

    /// A timer that has backed off would be late for the next loss.
    #[inline]
    pub fn end_backoff(&mut self, host: &impl Host, attr: &QpAttr, shape: Shape) {
        if std::mem::take(&mut self.probes) > 0 {
            self.arm(host, host.now(), attr, shape);
        }
    }

    /// A NAK, or a response beyond a missing one, shows a loss. Returns whether to try again.
    pub fn on_loss(&mut self, host: &impl Host, attr: &QpAttr, silence: Silence) -> bool {
        let now = host.now();
        self.counts.resends += 1;
        host.add(Counter::Resend, 1);
        self.sample = None;
        if self.progressed {
            (self.quiet_since, self.excused) = (now, Duration::ZERO);
        }
        match silence {
            Silence::Unread | Silence::Alive => true,
            Silence::Unexplained { floor } => self.spend(attr, now, floor + self.excused),
            Silence::Lost => self.spend(attr, now, Duration::ZERO),
        }
    }

    /// A gap has been repaired. That costs no retry, since one window may have many.
    pub fn on_repair(&mut self, host: &impl Host, attr: &QpAttr, shape: Shape) {
        self.counts.resends += 1;
        host.add(Counter::Resend, 1);
        self.sample = None;
        self.end_backoff(host, attr, shape);
    }

    /// Starts the wait that an RNR NAK asks for, or says that the retries have run out.
    pub fn on_rnr(&mut self, host: &impl Host, attr: &QpAttr, timer: u8) -> Result<(), Status> {
        let (now, mut wait) = (host.now(), rnr_wait_from_code(timer));
        if std::mem::take(&mut self.was_served) {
            self.rnr_grace_until = now + host.rnr_grace();
        }
        if attr.rnr_retry != UNLIMITED_RNR {
            if self.rnr_retries_spent < attr.rnr_retry {
                self.rnr_retries_spent += 1;
            } else if now < self.rnr_grace_until {
                host.note_rnr_grace();
                wait = wait.min(RNR_GRACE_WAIT);
            } else {
                return Err(Status::RnrRetryExceeded);
            }
        }
        self.counts.rnr_waits += 1;
        // The peer has answered, so it is not the path that fails.
        (self.deadline, self.sample, self.retries_spent, self.probes) = (None, None, 0, 0);
        self.reloaded = false;
        let deadline = now + wait;
        self.rnr_deadline = Some(deadline);
        host.wake_at(deadline);
        Ok(())
    }

    /// The link is asked only if requests are `outstanding` and a whole wait has brought nothing.
    pub fn on_timer(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        outstanding: bool,
        may_migrate: bool,
    ) -> Expiry {
        let (attr, now) = (cx.core.attr(), cx.host.now());
        if self.rnr_deadline.take_if(|deadline| *deadline <= now).is_some() {
            return Expiry::Resume;
        }
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() || !outstanding {
            return Expiry::Wait;
        }
        let expiry = if self.progressed {
            self.restart(now);
            Expiry::Wait
        } else {
            self.on_silence(cx.link, attr, now, may_migrate)
        };
        if expiry == Expiry::Resend {
            self.counts.resends += 1;
            cx.host.add(Counter::Resend, 1);
            (self.sample, self.rechecks) = (None, 0);
            self.probes = self.probes.saturating_add(1);
        }
        self.arm(cx.host, now, attr, cx.link.shape());
        expiry
    }

    fn on_silence(
        &mut self,
        link: &mut impl Link,
        attr: &QpAttr,
        now: Time,
        may_migrate: bool,
    ) -> Expiry {
        self.rechecks = self.rechecks.saturating_add(1);
        // An early probe is free: retries are spent at the rate that the program chose.
        if now < self.period_since + period(attr) {
            let probes = matches!(link.shape(), Shape::Lossy { .. }) && !link.may_be_unread();
            return if probes { Expiry::Resend } else { Expiry::Wait };
        }
        let waited = now - std::mem::replace(&mut self.period_since, now);
        let floor = match link.silence().unless(may_migrate) {
            Silence::Unread => {
                self.excused += waited;
                return Expiry::Wait;
            }
            Silence::Alive => return Expiry::Resend,
            Silence::Unexplained { floor } => floor + self.excused,
            Silence::Lost => Duration::ZERO,
        };
        if self.spend(attr, now, floor) { Expiry::Resend } else { Expiry::GiveUp }
    }

    fn spend(&mut self, attr: &QpAttr, now: Time, floor: Duration) -> bool {
        let left = self.retries_spent < attr.retry_cnt;
        self.retries_spent += u8::from(left);
        left || now - self.quiet_since < floor
    }

    fn restart(&mut self, now: Time) {
        (self.progressed, self.quiet_since, self.period_since) = (false, now, now);
        (self.excused, self.rechecks) = (Duration::ZERO, 0);
    }

    fn arm(&mut self, host: &impl Host, now: Time, attr: &QpAttr, shape: Shape) {
        if attr.timeout == 0 {
            return;
        }
        let mut deadline = self.period_since + period(attr);
        if let Shape::Lossy { .. } = shape {
            let least =
                if self.counts.resends > 0 || self.watchful { MIN_PROBE } else { MIN_FIRST_PROBE };
            let probe = (self.round_trip.unwrap_or(INITIAL_ROUND_TRIP) * 4).max(least);
            let (wait, doublings) =
                if self.rechecks > 0 { (RECHECK, self.rechecks) } else { (probe, self.probes) };
            deadline = deadline.min(now + wait.saturating_mul(1 << doublings.min(16)));
        }
        if self.watchful && (self.progressed || now < self.stall_at()) {
            deadline = deadline.min(self.stall_at().max(now));
        }
        self.deadline = Some(deadline);
        debug_assert!(!self.waits_for_receiver(), "the host keeps only one deadline");
        host.wake_at(deadline);
    }
}

fn period(attr: &QpAttr) -> Duration {
    timeout_from_code(attr.timeout).max(MIN_PERIOD)
}
