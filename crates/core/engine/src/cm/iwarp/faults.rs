//! Faults in MPA's start-up, whose request and reply stand for the IB CM's REQ and REP.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use softverbs_proto::time::Time;

use super::{Alarm, Opening};
use crate::cm::State;
use crate::fault::{Direction, Fate, Occasion, Site};
use crate::iwarp::tcp;
use crate::os::{self, fork::Fd, lock};
use crate::progress::Wake;

/// TCP's first wait before it sends again what was lost.
const RETRANSMIT: Duration = Duration::from_millis(200);

/// What the faults say of a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Verdict {
    #[default]
    Unjudged,
    Pass,
    Reject,
    Delay(Time),
    /// It is judged again then.
    Lost(Time),
}

/// A reply that a fault has held up.
pub(super) struct LateReply(Mutex<Option<(Fd, Vec<u8>)>>);

impl Wake for LateReply {
    fn on_timer(self: Arc<Self>) {
        if let Some((socket, frame)) = lock(&self.0).take() {
            let _ = net::send(socket, &frame, SendFlags::NOSIGNAL);
        }
    }
}

impl State {
    /// Brings `verdict` up to date.
    pub(super) fn judge_frame(
        &self,
        verdict: &mut Verdict,
        (direction, name): (Direction, &'static str),
        ends: impl FnOnce() -> Option<(SocketAddr, SocketAddr)>,
    ) {
        let now = os::now();
        match *verdict {
            Verdict::Delay(until) if until <= now => return *verdict = Verdict::Pass,
            Verdict::Lost(until) if until <= now => {}
            Verdict::Unjudged => {}
            _ => return,
        }
        let node = self.host.node().ok().filter(|node| node.faults.any());
        let fate = node.and_then(|node| Some((node, ends()?))).map(|(node, (local, remote))| {
            let site = Site::between(&node, local.ip().into(), remote.ip().into());
            Fate::of(&node, Occasion::Cm(direction, name), &site, 0)
        });
        *verdict = match fate.unwrap_or_default() {
            fate if fate.lost => Verdict::Lost(now + RETRANSMIT),
            fate if fate.rejected.is_some() => Verdict::Reject,
            fate if !fate.wait().is_zero() => Verdict::Delay(now + fate.wait()),
            _ => Verdict::Pass,
        };
    }

    /// Judges the whole frame that has arrived on `opening`. `alarm` rings when it may have changed.
    pub(super) fn judge_arrival(
        &self,
        opening: &mut Opening,
        name: &'static str,
        alarm: &Arc<Alarm>,
    ) -> Verdict {
        let before = opening.verdict;
        self.judge_frame(&mut opening.verdict, (Direction::In, name), || {
            tcp::ends(&opening.socket)
        });
        if let Verdict::Delay(until) | Verdict::Lost(until) = opening.verdict
            && opening.verdict != before
        {
            opening.socket.set_interest(EventFlags::ONESHOT);
            self.ring_at(until, alarm);
        }
        opening.verdict
    }

    /// Judges a reply that accepts, with as many of TCP's tries as the peer will wait for.
    pub(super) fn judge_reply(&self, opening: &Opening) -> Verdict {
        let timeout = self.host.node().map_or(Duration::ZERO, |node| node.settings.iwarp.timeout);
        let mut lost = Duration::ZERO;
        loop {
            let mut verdict = Verdict::Unjudged;
            self.judge_frame(&mut verdict, (Direction::Out, "REP"), || tcp::ends(&opening.socket));
            match verdict {
                // The wait doubles, so this ends soon.
                Verdict::Lost(_) if lost < timeout => lost = lost * 2 + RETRANSMIT,
                Verdict::Pass if !lost.is_zero() => return Verdict::Delay(os::now() + lost),
                Verdict::Delay(until) => return Verdict::Delay(until + lost),
                verdict => return verdict,
            }
        }
    }

    /// Sends `frame` at `time`, if the result still exists.
    pub(super) fn reply_at(
        &self,
        time: Time,
        opening: &Opening,
        frame: Vec<u8>,
    ) -> Result<Arc<LateReply>, Errno> {
        let late = Arc::new(LateReply(Mutex::new(Some((tcp::duplicate(&opening.socket)?, frame)))));
        self.host.reactor.wake_at(time, Arc::<LateReply>::downgrade(&late));
        Ok(late)
    }
}
