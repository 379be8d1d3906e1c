//! What the two ends of a connection tell each other, and what ids report.

use softverbs_proto::cm::ReadDepths;
use softverbs_proto::verbs::Address;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{self as wire, AprStatus, RejectReason, SidrStatus};

use crate::error::Result;

/// The Q_Key of every datagram id's QP.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;

/// Names an id in its events. No two ids ever have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IdKey(pub(crate) u64);

/// This end's parameters, to connect or accept with (`rdma_conn_param`).
#[derive(Clone, Copy, Debug)]
pub struct Params<'a> {
    /// At most 56 bytes to connect and 196 to accept; 180 and 136 for a datagram id; 508 on iWARP.
    pub private_data: &'a [u8],
    /// The Reads and atomics that this end serves at once (`responder_resources`). `None` is the
    /// most that the device allows and, when accepting, that the peer asked for.
    pub incoming_reads: Option<u8>,
    /// Those that it issues at once (`initiator_depth`).
    pub outgoing_reads: Option<u8>,
    /// For both QPs. Only the connecting end's counts.
    pub retry_count: u8,
    /// How often the *peer* retries when this end has no receive posted. 7 means for ever.
    pub rnr_retry_count: u8,
    pub flow_control: bool,
    /// Used when no QP is given, by a caller who moves its QP through the states itself.
    pub qpn: Qpn,
    pub srq: bool,
}

impl Default for Params<'_> {
    fn default() -> Self {
        Self {
            private_data: &[],
            incoming_reads: None,
            outgoing_reads: None,
            retry_count: 7,
            rnr_retry_count: 7,
            flow_control: false,
            qpn: Qpn::default(),
            srq: false,
        }
    }
}

impl Params<'_> {
    pub(crate) fn check_private_data(data: &[u8], room: usize) -> Result<()> {
        let len = data.len();
        if len <= room { Ok(()) } else { Err(wire::Error::PrivateData { len, room }.into()) }
    }
}

/// The peer's parameters. The depths are swapped to describe this end, so a server can accept them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnParam {
    pub depths: ReadDepths,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub flow_control: bool,
    pub remote_qpn: Qpn,
    pub remote_srq: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    AddressResolved,
    /// The destination is reached through an interface that is not a port of any device, or by a
    /// port that is down.
    AddressError,
    /// The next hop towards the destination has not answered.
    AddressTimedOut,
    RouteResolved,
    /// A datagram request carries no parameters.
    ConnectRequest(ConnParam),
    /// The peer accepted. [`Id::establish`](crate::Id::establish) completes the connection.
    ConnectResponse(ConnParam),
    /// On the accepting end: the peer has established the connection.
    Established,
    /// Where to send datagrams, in answer to [`Id::connect`](crate::Id::connect) on a datagram
    /// id.
    DatagramService {
        address: Address,
        qpn: Qpn,
        qkey: u32,
    },
    DatagramRefused(SidrStatus),
    /// Where to send datagrams for the group of [`Id::join_group`](crate::Id::join_group), with
    /// [`Qpn::MULTICAST`].
    GroupJoined(Address),
    /// The QP is left as it is: see [`Id::abandon`](crate::Id::abandon).
    Rejected(RejectReason),
    /// The peer did not answer.
    Unreachable,
    /// An iWARP connection could not be made, for another reason than those above.
    Failed {
        errno: i32,
    },
    /// Reported once. An end that did not ask for it answers with
    /// [`Id::disconnect`](crate::Id::disconnect).
    Disconnected {
        timed_out: bool,
    },
    /// Both QPs have the alternate path that this end offered.
    AlternatePathLoaded,
    /// With the peer's reason, or none if it never answered. The connection goes on as it was.
    AlternatePathRefused(Option<AprStatus>),
    /// The QP may be used for another connection.
    TimeWaitExit,
    /// From [`Id::post`](crate::Id::post). The numbers mean what the caller likes.
    Posted {
        code: u32,
        status: i32,
        value: u64,
    },
}
