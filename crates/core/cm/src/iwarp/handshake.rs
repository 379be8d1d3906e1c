//! The frames of MPA's start-up, at either end. To injected faults, its request and reply stand for
//! the IB CM's REQ and REP.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::net::{self, SendFlags};
use softverbs_config::fault::Direction;
use softverbs_link::progress::Wake;
use softverbs_link::tcp::{self, Tap, Tcp};
use softverbs_os::{self as os, Fd, lock};
use softverbs_proto::cm::ReadDepths;
use softverbs_proto::iwarp::{Depths, Pipe};
use softverbs_proto::time::Time;
use softverbs_wire::iwarp::{Frame, FrameError, Kind, MAX_PRIVATE_DATA};

use crate::common::{ConnParam, Params, Record, WatchedFd};
use crate::error::Result;
use crate::host::Host;

/// The room for a program's private data, after the IRD and ORD of RFC 6581.
pub(super) const PRIVATE_DATA: usize = MAX_PRIVATE_DATA - 4;

/// A connection during the start-up.
pub(super) struct Handshake {
    pub socket: WatchedFd,
    pub tap: Tap,
    /// The peer's frame, as far as it has come.
    pub frame: Vec<u8>,
    /// What injected faults do to that frame, once it is whole.
    pub verdict: FrameVerdict,
}

pub(super) enum FrameStatus<'a> {
    Waiting,
    Whole(Frame<'a>),
    Closed,
    NotMpa,
}

impl Handshake {
    pub fn new(socket: WatchedFd, tap: Tap) -> Self {
        Self { socket, tap, frame: Vec::new(), verdict: FrameVerdict::default() }
    }

    pub fn tcp(&mut self) -> Tcp<'_> {
        Tcp { socket: self.socket.as_fd(), tap: &mut self.tap }
    }

    /// Applies the faults to the whole frame that has arrived. If they hold it back, `timer` is set
    /// for the time to call this again.
    pub fn apply_faults(
        &mut self,
        host: &Host,
        name: &'static str,
        timer: &Arc<impl Wake + 'static>,
    ) -> FrameVerdict {
        let before = self.verdict;
        self.verdict.update(host, Direction::In, name, || tcp::ends(&self.socket));
        if let FrameVerdict::Delay(until) | FrameVerdict::Lost(until) = self.verdict
            && self.verdict != before
        {
            self.socket.set_interest(EventFlags::ONESHOT);
            host.wake_at(until, timer);
        }
        self.verdict
    }

    /// Reads no further than the frame's end: what follows is the stream's.
    pub fn read(&mut self, kind: Kind) -> FrameStatus<'_> {
        let mut bytes = [0; MAX_PRIVATE_DATA];
        while let Err(FrameError::Incomplete(missing)) = Frame::parse(kind, &self.frame) {
            match self.tcp().receive(&mut bytes[..missing]) {
                Ok(0) => return FrameStatus::Waiting,
                Ok(len) => self.frame.extend(&bytes[..len]),
                Err(_) => return FrameStatus::Closed,
            }
        }
        Frame::parse(kind, &self.frame).map_or(FrameStatus::NotMpa, FrameStatus::Whole)
    }
}

/// The depths that `params` give, with `wanted` for those that they leave open.
pub(super) fn depths(record: &Record, params: &Params, wanted: Depths) -> Result<Depths> {
    let depths = record.read_depths(params, conn_param_of(wanted).depths)?;
    Ok(Depths { ird: depths.incoming, ord: depths.outgoing })
}

pub(super) fn conn_param_of(Depths { ird, ord }: Depths) -> ConnParam {
    ConnParam { depths: ReadDepths { incoming: ird, outgoing: ord }, ..ConnParam::default() }
}

/// TCP's first wait before it sends again what was lost.
const RETRANSMIT: Duration = Duration::from_millis(200);

/// What injected faults do to a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum FrameVerdict {
    #[default]
    Unchecked,
    Pass,
    Reject,
    Delay(Time),
    /// TCP sends it again at that time, when the faults apply anew.
    Lost(Time),
}

impl FrameVerdict {
    /// Consults the faults about a new or retransmitted frame, or ends a delay that is over.
    pub fn update(
        &mut self,
        host: &Host,
        direction: Direction,
        name: &'static str,
        ends: impl FnOnce() -> Option<(SocketAddr, SocketAddr)>,
    ) {
        let now = os::now();
        match *self {
            Self::Delay(until) if until <= now => return *self = Self::Pass,
            Self::Lost(until) if until <= now => {}
            Self::Unchecked => {}
            _ => return,
        }
        let verdict = host.has_faults().then(ends).flatten().map(|(local, remote)| {
            host.verdict(direction, name, [local.ip().into(), remote.ip().into()], 0)
        });
        *self = match verdict.unwrap_or_default() {
            verdict if verdict.lost => Self::Lost(now + RETRANSMIT),
            verdict if verdict.rejected.is_some() => Self::Reject,
            verdict if !verdict.wait().is_zero() => Self::Delay(now + verdict.wait()),
            _ => Self::Pass,
        };
    }

    /// The verdict on a reply that accepts, over as many retransmissions as the peer will wait for.
    pub fn of_reply(host: &Host, socket: impl AsFd) -> Self {
        let mut lost = Duration::ZERO;
        loop {
            let mut verdict = Self::Unchecked;
            verdict.update(host, Direction::Out, "REP", || tcp::ends(&socket));
            match verdict {
                // The wait doubles, so this ends soon.
                Self::Lost(_) if lost < host.mpa_timeout => lost = lost * 2 + RETRANSMIT,
                Self::Pass if !lost.is_zero() => return Self::Delay(os::now() + lost),
                Self::Delay(until) => return Self::Delay(until + lost),
                verdict => return verdict,
            }
        }
    }
}

/// A reply that a fault has delayed. Dropping this cancels it.
pub(super) struct DelayedReply(Mutex<Option<(Fd, Vec<u8>)>>);

impl DelayedReply {
    pub fn send_at(host: &Host, at: Time, socket: impl AsFd, frame: Vec<u8>) -> Result<Arc<Self>> {
        let reply = Arc::new(Self(Mutex::new(Some((tcp::duplicate(socket)?, frame)))));
        host.wake_at(at, &reply);
        Ok(reply)
    }
}

impl Wake for DelayedReply {
    fn on_timer(self: Arc<Self>) {
        if let Some((socket, frame)) = lock(&self.0).take() {
            let _ = net::send(socket, &frame, SendFlags::NOSIGNAL);
        }
    }
}

/// Puts off a `deadline` that has been noticed late, and returns whether so. This process has then been
/// paused, and in a paused container or virtual machine the peer has not run either.
pub(super) fn extend_after_pause(deadline: &mut Time, now: Time) -> bool {
    const LATE: Duration = Duration::from_millis(250);
    const EXTENSION: Duration = Duration::from_secs(2);
    let was_paused = now > *deadline + LATE;
    if was_paused {
        *deadline = now + EXTENSION;
    }
    was_paused
}
