//! What one process may send to another, and what it knows of why that one is silent.

use std::time::Duration;

use softverbs_wire::cm::{Grant, Presence, Probe};
use softverbs_wire::roce::Service;
use softverbs_wire::{Mtu, Qpn};

use super::buffer_cost;
use super::grants::MIN_STANDING;
use super::queue::QpQueue;
use crate::time::Time;

/// What a QP may send in one turn while others wait.
const TURN: u32 = buffer_cost(64 << 10, 64);
/// A share of up to this many standing windows is about one of four or more.
const SMALL_SHARE: u32 = 8;
const PROBE_COST: u32 = buffer_cost(256, 1);

/// The timer's period, which doubles with each tick that brings no grant.
const TICK: Duration = Duration::from_millis(4);
/// The period while a share is hardly used. Each tick takes the processor from a program that polls.
const SLOW_TICK: Duration = Duration::from_millis(16);
/// The period while we wait for our turn.
const TURN_TICK: Duration = Duration::from_millis(12);
/// Others wait while we have a turn, so what is left of it after this long is given back.
const TURN_LIMIT: Duration = Duration::from_millis(1);
const MAX_DOUBLINGS: u32 = 5;
/// How often the keeper of a peer that is not paced is asked again, while there is traffic.
const UNPACED_TICK: Duration = Duration::from_secs(1);

// Silences are counted in ticks, since a clock would also count the time in which we did not run.
/// 28 ms with no sign of life. The QPs that wait for credit then start their own timers.
const DOUBT_TICKS: u32 = 3;
/// 124 ms, after which a peer that has never answered is taken for another stack.
const UNKNOWN_TICKS: u32 = 5;
/// 252 ms with no grant. Datagrams wait no longer, since they hold up those for other peers.
const DATAGRAM_TICKS: u32 = 6;
/// 764 ms with no sign of life, after which nothing waits for a softverbs peer.
const LAPSE_TICKS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Peer {
    Unknown,
    Softverbs,
    /// It does not answer, so it is another stack or dead.
    Unpaced,
}

/// A message for the link to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inquiry {
    /// To the peer's keeper.
    Query,
    /// To the peer, behind all that has been [settled](Credit::settle).
    Probe(Probe),
}

/// What the link must do when the timer has run.
#[derive(Debug, Default)]
pub struct Tick {
    pub inquiries: Vec<Inquiry>,
    /// QPs to resume, although there may be no credit.
    pub resumed: Vec<Qpn>,
}

/// Credit that one QP has taken, to spend with no further lock. Its last packet may overdraw it.
#[derive(Debug, Default)]
pub struct Allowance {
    reserved: u32,
    used: u32,
    /// Other QPs wait, or little credit is left.
    is_scarce: bool,
}

impl Allowance {
    #[inline]
    pub const fn is_spent(&self) -> bool {
        self.used >= self.reserved
    }

    /// Whether it is spent, and the QP may have to wait for another.
    #[inline]
    pub const fn may_be_last(&self) -> bool {
        self.is_spent() && self.is_scarce
    }

    /// How many full packets spend it.
    #[inline]
    pub const fn packets(&self, mtu: Mtu) -> u32 {
        self.reserved.saturating_sub(self.used).div_ceil(buffer_cost(mtu.bytes(), 1))
    }

    #[inline]
    pub const fn spend(&mut self, cost: u32) {
        self.used = self.used.saturating_add(cost);
    }
}

/// How things stood when a QP last sent a new request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    mark: u64,
    grants: u32,
}

/// After each call, ask for [`Self::start_timer`]. After all but those of a sending QP, resume
/// each QP that [`Self::next_turn`] names.
#[derive(Debug)]
pub struct Credit {
    peer: Peer,
    // Sums of costs, with `read <= probed <= sent`.
    read: u64,
    probed: u64,
    sent: u64,
    limit: u64,
    /// The sum of the allowances that are out.
    reserved: u32,
    standing: u32,
    /// Our latest probe has asked for a share.
    has_share: bool,
    /// The latest grant was [a turn](Grant::is_turn).
    takes_turns: bool,
    waiting: QpQueue,
    /// The QP that was last resumed, and what is left of its turn.
    turn: Option<(Qpn, u32)>,
    is_serving: bool,
    deadline: Option<Time>,
    /// How many grants have come, and how many had by the last tick.
    grants: u32,
    grants_at_tick: u32,
    /// Ticks since a grant was due, and since the peer or its keeper has given a sign of life.
    ungranted_ticks: u32,
    silent_ticks: u32,
    /// Since the last grant, the peer's keeper has said that the peer lives and is behind.
    is_vouched_for: bool,
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            peer: Peer::Unknown,
            read: 0,
            probed: 0,
            sent: 0,
            limit: MIN_STANDING.into(),
            reserved: 0,
            standing: MIN_STANDING,
            has_share: false,
            takes_turns: false,
            waiting: QpQueue::default(),
            turn: None,
            is_serving: false,
            deadline: None,
            grants: 0,
            grants_at_tick: 0,
            ungranted_ticks: 0,
            silent_ticks: 0,
            is_vouched_for: false,
        }
    }
}

/// Sending.
impl Credit {
    #[inline]
    pub fn peer_is_softverbs(&self) -> bool {
        self.peer == Peer::Softverbs
    }

    /// How much may be unread at the peer.
    #[inline]
    pub fn window(&self) -> u32 {
        match self.peer {
            Peer::Unpaced => u32::MAX,
            _ => self.limit.saturating_sub(self.read) as u32,
        }
    }

    #[inline]
    fn room(&self) -> u32 {
        self.limit.saturating_sub(self.sent + u64::from(self.reserved)) as u32
    }

    /// Takes credit for a QP, or puts the QP in the queue.
    #[inline]
    pub fn reserve(&mut self, qpn: Qpn, service: Service) -> Option<Allowance> {
        let is_free = self.peer == Peer::Unpaced
            || (service == Service::Ud && self.ungranted_ticks >= DATAGRAM_TICKS);
        // Half is left for a QP that another thread may be posting to.
        let reserved = if is_free { TURN } else { self.room().div_ceil(2).min(TURN) };
        match &mut self.turn {
            _ if is_free => {}
            Some((owner, 1..)) if *owner == qpn && reserved == 0 => {
                self.waiting.push_front(qpn);
                return None;
            }
            Some((owner, left @ 1..)) if *owner == qpn => *left = left.saturating_sub(reserved),
            _ if reserved > 0 && self.waiting.is_empty() => {}
            _ => {
                self.waiting.push_back(qpn);
                return None;
            }
        }
        self.reserved += reserved;
        let is_scarce = !is_free && (!self.waiting.is_empty() || self.room() < 4 * TURN);
        Some(Allowance { reserved, used: 0, is_scarce })
    }

    /// Takes back an allowance whose packets have left, or are about to.
    #[inline]
    pub fn settle(&mut self, allowance: Allowance) -> (Position, Option<Inquiry>) {
        self.reserved -= allowance.reserved;
        self.sent += u64::from(allowance.used);
        (Position { mark: self.sent, grants: self.grants }, self.due_inquiry())
    }

    /// Whether QPs wait for credit that is there, and nobody has been told to resume them.
    #[inline]
    pub fn needs_serving(&mut self) -> bool {
        let needs = !self.waiting.is_empty() && !self.is_serving && self.room() > 0;
        self.is_serving |= needs;
        needs
    }

    /// The QP to resume next, while there is credit.
    pub fn next_turn(&mut self) -> Option<Qpn> {
        let next = (self.room() > 0).then(|| self.waiting.pop_front()).flatten();
        self.is_serving = next.is_some();
        let qpn = next?;
        self.turn =
            self.turn.filter(|&(owner, left)| owner == qpn && left > 0).or(Some((qpn, TURN)));
        Some(qpn)
    }

    #[inline]
    fn is_awaiting(&self) -> bool {
        self.read < self.probed
    }

    #[inline]
    fn due_inquiry(&mut self) -> Option<Inquiry> {
        let window = self.window();
        // A small share shows that others keep the receiver busy, so it is spent in one piece.
        let is_small_share =
            self.has_share && (self.takes_turns || window / SMALL_SHARE <= self.standing);
        let step = if is_small_share { window } else { (window / 4).max((window / 2).min(TURN)) };
        let is_stuck = self.room() == 0 && !self.is_awaiting();
        if is_stuck || self.sent - self.probed >= step.into() { self.inquire() } else { None }
    }

    /// Asks after what has been sent since the last probe, if anything has.
    pub fn inquire(&mut self) -> Option<Inquiry> {
        match self.peer {
            _ if self.sent == self.probed => None,
            // A second probe within one tick shows a stream.
            Peer::Softverbs => {
                Some(self.probe(self.is_busy() || self.takes_turns || self.room() == 0))
            }
            Peer::Unknown if !self.is_awaiting() => {
                self.probed = self.sent;
                Some(Inquiry::Query)
            }
            Peer::Unknown | Peer::Unpaced => None,
        }
    }

    fn has_turn(&self) -> bool {
        self.takes_turns && self.has_share && !self.is_awaiting()
    }

    fn has_ample_share(&self) -> bool {
        let is_unhindered = self.has_share && self.ungranted_ticks == 0 && self.waiting.is_empty();
        is_unhindered && self.room() > TURN.max(self.window() - self.window() / 8)
    }

    fn awaits_turn(&self) -> bool {
        self.takes_turns && self.ungranted_ticks == 0 && self.is_awaiting() && self.room() == 0
    }

    fn probe(&mut self, is_busy: bool) -> Inquiry {
        self.sent += u64::from(PROBE_COST);
        (self.probed, self.has_share) = (self.sent, is_busy);
        let awaits_turn = self.awaits_turn();
        self.deadline.take_if(|_| awaits_turn);
        Inquiry::Probe(Probe { mark: self.sent, is_busy })
    }
}

/// What the peer and its keeper say.
impl Credit {
    pub fn on_grant(&mut self, grant: Grant) -> Option<Inquiry> {
        let mark = grant.probe.mark;
        if self.peer != Peer::Softverbs || mark <= self.read || mark > self.probed {
            return None;
        }
        let changes_period = self.awaits_turn() || grant.is_turn;
        self.deadline.take_if(|_| changes_period);
        (self.read, self.standing, self.takes_turns) = (mark, grant.standing.max(1), grant.is_turn);
        self.limit = self.limit.max(mark + u64::from(grant.window.max(1)));
        self.grants = self.grants.wrapping_add(1);
        self.end_silence();
        self.due_inquiry()
    }

    pub fn on_presence(&mut self, presence: Presence) -> Option<Inquiry> {
        if self.peer != Peer::Softverbs {
            self.on_first_sign(presence.standing);
            self.is_vouched_for = presence.has_unread;
        } else if !self.is_awaiting() {
            return None;
        } else if presence.has_unread {
            (self.silent_ticks, self.is_vouched_for) = (0, true);
            return None;
        } else {
            // The socket is empty, so the probe or its answer is lost.
            self.is_vouched_for = false;
        }
        Some(self.probe(self.has_share || self.room() == 0))
    }

    /// The peer has sent a probe of its own.
    pub fn on_probe(&mut self) -> Option<Inquiry> {
        (self.peer != Peer::Softverbs).then(|| {
            self.on_first_sign(self.standing);
            self.probe(false)
        })
    }

    fn on_first_sign(&mut self, standing: u32) {
        if std::mem::replace(&mut self.peer, Peer::Softverbs) == Peer::Unpaced {
            (self.read, self.probed) = (self.sent, self.sent);
        }
        self.standing = standing.max(1);
        (self.limit, self.deadline) = (self.read + u64::from(self.standing), None);
        self.end_silence();
    }

    fn end_silence(&mut self) {
        // A timer that has backed off would be late for the next loss.
        self.deadline.take_if(|_| self.ungranted_ticks > 0);
        (self.ungranted_ticks, self.silent_ticks, self.is_vouched_for) = (0, 0, false);
    }

    /// Whether neither the peer nor its keeper has answered for a while.
    pub fn is_in_doubt(&self) -> bool {
        self.silent_ticks >= DOUBT_TICKS
    }

    /// Whether the QP's requests may yet have to be read, for all that is known.
    pub fn may_be_unread(&self, qpn: Qpn, position: Position) -> bool {
        self.peer_is_softverbs()
            && !self.is_in_doubt()
            && (self.is_vouched_for || self.has_yet_to_read(qpn, position))
    }

    /// Whether they are known to wait for a peer that lives. A peer that has read them is not
    /// excused by anything that it reads later.
    pub fn is_unread(&self, qpn: Qpn, position: &mut Position) -> bool {
        if std::mem::replace(&mut position.grants, self.grants) == self.grants {
            // Under load, a short time-out can pass many times between two grants.
            let is_paced = self.peer_is_softverbs() && (self.has_share || !self.waiting.is_empty());
            (self.is_vouched_for || is_paced && self.has_yet_to_read(qpn, *position))
                && !self.is_in_doubt()
        } else {
            self.has_yet_to_read(qpn, *position)
        }
    }

    fn has_yet_to_read(&self, qpn: Qpn, position: Position) -> bool {
        self.read < position.mark || self.waiting.contains(qpn)
    }
}

/// The timer.
impl Credit {
    /// Whether the timer runs. If not, nothing waits.
    pub fn is_busy(&self) -> bool {
        self.deadline.is_some()
    }

    /// When to call [`Self::on_timer`], if that has changed.
    #[inline]
    pub fn start_timer(&mut self, now: impl FnOnce() -> Time) -> Option<Time> {
        let wait = match self.peer {
            _ if self.deadline.is_some() => return None,
            Peer::Unpaced if self.sent > self.probed => UNPACED_TICK,
            _ if self.awaits_turn() => TURN_TICK,
            _ if self.has_turn() => TURN_LIMIT,
            _ if self.has_ample_share() => SLOW_TICK,
            _ if self.is_awaiting() || self.has_share || !self.waiting.is_empty() => {
                TICK * (1 << self.ungranted_ticks.min(MAX_DOUBLINGS))
            }
            _ => return None,
        };
        (self.deadline, self.grants_at_tick) = (Some(now() + wait), self.grants);
        self.deadline
    }

    pub fn on_timer(&mut self, now: Time) -> Tick {
        let mut tick = Tick::default();
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return tick;
        }
        if self.peer == Peer::Unpaced {
            (self.read, self.probed) = (self.sent, self.sent);
            tick.inquiries.push(Inquiry::Query);
        } else if self.is_awaiting() && self.grants == self.grants_at_tick {
            self.on_silence(&mut tick);
        } else if self.has_share
            && self.sent > self.probed
            && !(self.has_turn() && self.waiting.is_empty())
        {
            tick.inquiries.push(self.probe(true));
        } else if self.has_share && !self.is_awaiting() && self.waiting.is_empty() {
            tick.inquiries.push(self.probe(false));
            self.limit = self.limit.min(self.sent + u64::from(self.standing));
        }
        tick
    }

    fn on_silence(&mut self, tick: &mut Tick) {
        self.ungranted_ticks = self.ungranted_ticks.saturating_add(1);
        self.silent_ticks += 1;
        tick.inquiries.push(Inquiry::Query);
        let lapses = self.silent_ticks
            >= if self.peer == Peer::Unknown { UNKNOWN_TICKS } else { LAPSE_TICKS };
        if lapses || self.silent_ticks == DOUBT_TICKS || self.ungranted_ticks == DATAGRAM_TICKS {
            tick.resumed = self.waiting.take_all();
        }
        // Probes would fill the buffer of a stopped peer, so they go at ticks 1, 4, 16 and so on.
        let is_due = self.ungranted_ticks == 4_u32.pow(self.ungranted_ticks.ilog(4));
        if lapses {
            (self.peer, self.read, self.probed) = (Peer::Unpaced, self.sent, self.sent);
            self.has_share = false;
            self.end_silence();
        } else if self.peer_is_softverbs() && (is_due || self.is_in_doubt()) {
            tick.inquiries.push(self.probe(self.has_share));
        }
    }
}
