//! What goes into and comes out of the [`Manager`](super::Manager).

use std::fmt;

use softverbs_wire::cm::{
    self, AprStatus, CommId, Mad, Path, Rej, Rep, Req, ServiceId, SidrRep, SidrReq, TransportType,
};
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

/// Which process of a host owns an id or a QP number: its top byte, from 1 to 254.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slot(u8);

impl Slot {
    pub const fn new(slot: u8) -> Option<Self> {
        if matches!(slot, 1..=254) { Some(Self(slot)) } else { None }
    }

    pub const fn of(id: CommId) -> Option<Self> {
        Self::new((id.0 >> 24) as u8)
    }

    #[inline]
    pub const fn of_qp(qpn: Qpn) -> Option<Self> {
        Self::new((qpn.get() >> 16) as u8)
    }

    pub const fn qpn(self, low_bits: u16) -> Qpn {
        Qpn::new((self.0 as u32) << 16 | low_bits as u32)
    }

    pub const fn get(self) -> u8 {
        self.0
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Who is at the other end, as the link that carries the messages vouches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Peer {
    /// A process of this host, perhaps this one, whose death will be reported.
    Process(Slot),
    /// Anybody on the wire.
    #[default]
    Network,
}

/// The way that messages take, always as this end sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Route {
    pub peer: Peer,
    pub local: Gid,
    pub remote: Gid,
}

/// A message to send.
#[derive(Clone, Debug)]
pub struct Transmit {
    pub route: Route,
    /// Set while the peer's id is unknown, so that only its listener identifies it.
    pub service: Option<ServiceId>,
    pub mad: Mad,
    /// It has been sent before.
    pub is_repeat: bool,
}

/// How many RDMA Reads and atomics may be under way at once, as this end sees them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadDepths {
    /// Those that this end serves: `responder_resources`, `max_dest_rd_atomic`, IRD.
    pub incoming: u8,
    /// Those that this end issues: `initiator_depth`, `max_rd_atomic`, ORD.
    pub outgoing: u8,
}

impl ReadDepths {
    /// From the two fields of a message, which describe its sender.
    pub const fn from_peer(responder_resources: u8, initiator_depth: u8) -> Self {
        Self { incoming: initiator_depth, outgoing: responder_resources }
    }
}

/// Vendor options for enhanced connection establishment. The CM only carries them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    pub vendor_id: u32,
    pub options: u32,
}

/// What one end says of itself in its REQ or REP.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer<'a> {
    pub ca_guid: u64,
    pub qpn: Qpn,
    pub depths: ReadDepths,
    /// How often the *peer* retries when this end has no receive posted.
    pub rnr_retry_count: u8,
    pub flow_control: bool,
    pub srq: bool,
    pub ece: Ece,
    pub private_data: &'a [u8],
}

/// How long to wait for an answer, and how often to ask again.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// A time-out code.
    pub response_timeout: u8,
    /// At most 15.
    pub retries: u8,
}

impl Default for Timing {
    /// Linux's: 4.3 s, 15 times.
    fn default() -> Self {
        Self { response_timeout: 20, retries: 15 }
    }
}

/// What the active side decides for both ends.
#[derive(Clone, Debug)]
pub struct Connect {
    pub peer: Peer,
    pub service: ServiceId,
    pub path: Path,
    pub alternate: Option<Path>,
    pub pkey: u16,
    pub transport: TransportType,
    pub mtu: Mtu,
    pub retry_count: u8,
    pub timing: Timing,
}

/// The attributes of this end's QP. The passive side knows them from the REQ, and the active side
/// from the REP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Agreement {
    /// As this end sees it.
    pub path: Path,
    /// The one that the REQ offered.
    pub alternate: Option<Path>,
    pub mtu: Mtu,
    pub remote_qpn: Qpn,
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub depths: ReadDepths,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub remote_ece: Ece,
}

/// The states of IBTA 12.9.5 and 12.9.6. Having received an MRA changes only the timer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Idle,
    ReqSent,
    ReqReceived,
    MraReqSent,
    RepSent,
    RepReceived,
    MraRepSent,
    Established,
    DreqSent,
    DreqReceived,
    TimeWait,
    SidrReqSent,
    SidrReqReceived,
    SidrRepSent,
}

impl State {
    /// Between the REQ and the RTU.
    pub const fn is_pending(self) -> bool {
        use State::{MraRepSent, MraReqSent, RepReceived, RepSent, ReqReceived, ReqSent};
        matches!(self, ReqSent | ReqReceived | MraReqSent | RepSent | RepReceived | MraRepSent)
    }
}

/// News of one connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A new connection. Accept, reject or discard it; release it in the end.
    Request(Route, Box<Req>),
    /// The peer accepted. Ready the QP and confirm, or reject.
    Reply(Box<Rep>),
    /// The passive side heard the RTU, or was told that data had arrived.
    Established,
    Rejected(Box<Rej>),
    /// The REQ, REP or SIDR_REQ went unanswered.
    TimedOut,
    /// Given once: on the peer's DREQ, or when ours is answered or given up.
    Disconnected {
        timed_out: bool,
    },
    TimeWaitExit,
    /// What became of the alternate path that this end offered. `None` if the peer never answered.
    AlternatePath(Option<AprStatus>),
    /// A new SIDR request. Answer or discard it; release it in the end.
    ResolutionRequest(Route, Box<SidrReq>),
    Resolved(Box<SidrRep>),
}

/// A caller's mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("there is no connection {0}")]
    Unknown(CommId),
    #[error("cannot {action} in state {state:?}")]
    State { action: &'static str, state: State },
    #[error("the peer has yet to answer for another alternate path")]
    LapOutstanding,
    #[error(transparent)]
    Message(#[from] cm::Error),
}

/// Why a received message changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Ignored {
    #[error(transparent)]
    Malformed(#[from] cm::Error),
    #[error("it names no connection with its sender")]
    Unknown,
    #[error("it repeats an earlier one")]
    Duplicate,
    #[error("it is not expected in state {0:?}")]
    State(State),
}
