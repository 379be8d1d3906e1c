//! Every cause, with its words and its likely fix.

use std::{fmt, io};

use softverbs_wire::cm::{AprStatus, RejectReason};
use softverbs_wire::{Gid, Key, Lid, Mtu, Psn, Qpn, iwarp};

use super::{KeyFault, Request};
use crate::verbs::{Access, QpState, Status};

/// In a row's words, `$who` is the QP that the cause lies at.
macro_rules! causes {
    ($who:ident; $(
        $(#[$doc:meta])*
        $variant:ident $({ $($field:ident: $type:ty),* })? => ($($words:tt)*), $fix:expr;
    )*) => {
        /// Why something failed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[$doc])* $variant $({ $($field: $type),* })?,)*
        }

        impl Cause {
            pub(super) fn describe(&self, $who: &str) -> String {
                match *self {
                    $(Self::$variant $({ $($field),* })? => format!($($words)*),)*
                }
            }

            /// What most likely puts it right.
            #[allow(unused_variables, reason = "few fixes depend on the values")]
            pub fn fix(&self) -> &'static str {
                match *self {
                    $(Self::$variant $({ $($field),* })? => $fix,)*
                }
            }
        }
    };
}

causes! { who;
    /// A key did not allow an access.
    Key { fault: KeyFault } => ("at {who}, {fault}"), fault.fix();
    NoReceive => ("{who} has no receive posted"),
        "post receives before the sender can send: before connecting, and again as they complete";
    /// `len` counts the message as far as it had arrived.
    ReceiveTooShort { len: u64, room: u64 } =>
        ("{who} has a receive of {room} B for a message of at least {len} B"),
        "post receives as long as the longest message";
    DatagramTooLong { len: u32, room: u64 } =>
        ("{who} has a receive of {room} B for a datagram of {len} B and its GRH of 40 B"),
        "make each UD receive 40 bytes longer than the longest datagram";
    NotServed { needs: Access } => ("{who} lacks {needs} in its qp_access_flags"),
        "set the flag in qp_access_flags on the way to INIT; with rdma_cm, Reads and atomics need \
         responder_resources above 0";
    /// More Reads and atomics arrived than the responder serves at once.
    TooManyReads { depth: u8 } =>
        ("{who} has max_dest_rd_atomic {depth}, and got more Reads or atomics than that at once"),
        MATCH_DEPTHS;
    NoReadDepth => ("{who} has max_rd_atomic 0, and so may issue no Read or atomic"),
        "set max_rd_atomic (with rdma_cm, initiator_depth) and the peer's max_dest_rd_atomic \
         (responder_resources) to at least 1";
    ReadDepths { issues: u8, serves: u8 } =>
        ("the read depths differ: max_rd_atomic is {issues}, but {who} has max_dest_rd_atomic \
          {serves}"), MATCH_DEPTHS;
    PathMtu { receiver: Mtu, sender: Mtu } =>
        ("{who} has path MTU {}, and the sender has {}", receiver.bytes(), sender.bytes()),
        MATCH_MTUS;
    /// On the wire the sender's path MTU shows only in its packets.
    PacketLength { len: u32, mtu: Mtu } =>
        ("{who} has path MTU {}, which a packet of {len} B does not fit", mtu.bytes()), MATCH_MTUS;
    Psn { expected: Psn, sent: Psn } => ("{who} expects PSN {expected}, {} sent {sent}", if who == THE_QP { "its peer" } else { "we" }),
        "each side's rq_psn must equal the other's sq_psn";
    NotReady { state: QpState } =>
        ("{who} is {}in {state}", if state == QpState::Init { "still " } else { "" }),
        match state {
            QpState::Error => "it has failed or disconnected: look for its first error",
            _ => "take both QPs to RTR before either sends",
        };
    NoSuchQp => ("{who} does not exist"),
        "check dest_qp_num, and that the peer keeps its QP until our requests have completed";
    OtherPeer { connected_to: Qpn } => ("{who} is connected to QP {connected_to}, not to us"),
        "each side's dest_qp_num must be the other's qp_num";
    OtherPath => ("{who} is connected by another path than the packet took"),
        "each side's dgid must be the GID at the other's sgid_index, or on InfiniBand its dlid the \
         other's LID, and --no-shm and --transport the same on both";
    OtherService => ("{who} is of another type than the sender"),
        "create both QPs with the same qp_type";
    NoSuchSrq => ("{who} has no such SRQ in its XRC domain"),
        "set remote_srqn to what ibv_get_srq_num gives the peer";
    Qkey { expected: u32, sent: u32 } =>
        ("{who} has Q_Key {expected:#x}, and the datagram has {sent:#x}"),
        "set wr.ud.remote_qkey to the receiver's qkey";
    Pkey { own: u16, sent: u16 } =>
        ("P_Key violation: {who} has P_Key {own:#06x}, and the packet has {sent:#06x}"),
        if (own ^ sent) << 1 == 0 {
            "two limited members of a partition cannot talk: give one the P_Key with its top bit set"
        } else {
            "give both QPs a pkey_index at which --pkey has the same partition"
        };
    NoSuchLid { lid: Lid } => ("LID {lid} leads to no port, or not to the one with that GID"),
        "set dlid to the lid that ibv_query_port gives the peer; list hosts outside this IP subnet \
         with --lid";
    /// A QP that is connected to its own host's LID finds no peer there.
    OwnLid { lid: Lid } => ("LID {lid} is this host's, and {who} does not exist here"),
        "check dest_qp_num, and that the peer keeps its QP; if the peer is on another host, the two \
         LIDs clash: list both hosts with --lid";
    LidClash { lid: Lid, first: Gid, second: Gid } =>
        ("the ports at {first} and {second} both have LID {lid}"),
        "give them different LIDs with --lid ADDRESS=LID, on every host";
    InvalidRequest => ("{who} got a request that is malformed, out of order or not supported"),
        CAPTURE;
    BadResponse => ("the peer's response does not fit the request"), CAPTURE;
    MessageTooLong { max: u32 } => ("the message is longer than the limit of {max} B"),
        "split it: a datagram must fit the port's active MTU, and any other message 2 GiB";
    ShortAtomic => ("an atomic needs a local buffer of 8 B"), "give it one entry of 8 bytes";
    /// A NAK, of which no more is known.
    Refused { status: Status } => ("{who} refused it: {}", status.suspects()), ASK_THE_PEER;
    /// A local peer that does not trust us has dropped the request.
    Undisclosed => ("{who} dropped the request; its reason is kept from other users"), ASK_THE_PEER;
    PeerGone => ("the process of {who} has exited, or there never was one"),
        "keep the peer running until our requests have completed, and check dest_qp_num and --fabric";
    PeerStopped => ("the process of {who} reads nothing: it is stopped or starved"),
        "continue it, or raise the QP's timeout and retry_cnt";
    Lost => ("the request or its answer was lost on the way to {who}"),
        "raise the QP's timeout and retry_cnt, and look for loss on the path";
    Undeliverable { to: Qpn } => ("no process has QP {to}, or there is no way to its address"),
        "check wr.ud.remote_qpn and the address handle";
    Silent { address: Gid } => ("nothing came back from {who} at {address}"),
        "check dest_qp_num and dgid, that the peer is in RTR, and that the RoCE port (UDP 4791) is \
         open both ways";
    /// Like `Silent`, for packets that an ordinary Ethernet link could not carry.
    SilentToLongPackets { address: Gid, len: u32 } =>
        ("nothing came back from {who} at {address}, with {len} B of payload in each packet"),
        "check that path_mtu fits the peer's active_mtu and every link on the way; then dest_qp_num \
         and dgid, that the peer is in RTR, and that UDP 4791 is open";
    MtuAboveLink { path: Mtu, link: u32 } =>
        ("path MTU {} does not fit the MTU of the link, which is {link} B", path.bytes()),
        "use at most the active_mtu that ibv_query_port reports at either end, or raise the link's MTU";
    NoRoute { address: Gid } => ("there is no route to {address} from the source address"),
        "add a route, or use the GID of an interface that reaches the peer";
    NoNeighbour { address: Gid } =>
        ("nothing came back from {address}: its next hop does not answer ARP or neighbour discovery"),
        "check the address, and that its host or the gateway is up";
    /// The peer is not on this host, and the address could lead nowhere else.
    NoGid { to: Qpn } =>
        ("the address has no GID, so it reaches only this host, where QP {to} is not our peer"),
        "for a peer on another host set is_global, grh.dgid and grh.sgid_index (ibv_rc_pingpong: -g); \
         for one on this host check its QP number, and that it still runs";
    SentTerminate { reason: iwarp::Cause } => ("we ended the iWARP stream: {reason}"), CAPTURE;
    ReceivedTerminate { reason: iwarp::Cause } => ("the peer ended the iWARP stream: {reason}"),
        match reason {
            iwarp::Cause::NO_BUFFER => "iWARP has no RNR: post receives before the sender can send",
            iwarp::Cause::TOO_LONG => "post receives as long as the longest message",
            _ if reason.is_protection() => "check rkey, remote_addr and the region's access flags",
            _ => ASK_THE_PEER,
        };
    AwaitingFirstFpdu => ("the client sent no ready-to-receive message, so it must speak first"),
        SPEAK_FIRST;
    PeerClosed => ("the peer closed the connection"), EXPECTED;
    ConnectionBroken => ("the TCP connection broke"), "the peer has died, or the path to it is down";
    /// By `ibv_modify_qp` or through the connection manager.
    Requested => ("the program moved the QP to ERR, or its connection ended"), EXPECTED;
    CqOverrun { capacity: u32 } => ("CQ overrun: a completion found all {capacity} entries in use"),
        "give the CQ room for every receive and signalled send that can be outstanding";
    Injected => ("the failure was injected"), "`softverbs fault` and --fault say what is injected";
    PortDown { port: u8 } => ("port {port} is down"), BRING_UP;
    WrongAlternatePath => ("the peer migrates by a path that is not the alternate one of {who}"),
        "each side's alt_ah_attr must lead to the other's alternate port";
    /// With the peer's status, or none if it never answered.
    AlternatePathRefused { status: Option<AprStatus> } =>
        ("the peer did not load it: {}", status.map_or("no answer".into(), |it| it.to_string())),
        "offer a path between other active ports than those in use";
    PathDown => ("the port of {who} is down"), BRING_UP;

    Rejected { reason: RejectReason } => ("rejected for reason {}: {reason}", reason.0),
        match reason {
            RejectReason::CONSUMER => "the server rejected or destroyed the request, or listens \
                at another address of that port",
            RejectReason::INVALID_GID => "the server's device lacks the address, or on InfiniBand \
                our first P_Key matches none of its own: run it with --explain",
            RejectReason::INVALID_LID => "the two ends differ in --transport, or their LIDs clash",
            _ => ASK_THE_PEER,
        };
    NoListener => ("nothing listens on that port"),
        "start the server first, and check its address, port, port space, --fabric and --transport";
    /// A listener has refused a request by itself.
    OtherListener => ("the port's listener has another address or QP type than the request"),
        "listen on the wildcard address, and use one QP type at both ends";
    OtherLinkLayer => ("one end is on InfiniBand, and the other on RoCE"),
        "give both the same --transport";
    Backlog => ("its backlog is full"), "fetch its events sooner, or listen with a larger backlog";
    NotMpa => ("the client does not speak MPA, or not in time"),
        "run the client with --transport iwarp too";
    NoAnswer => ("the peer did not answer in time"),
        "check that the peer runs and fetches its events, and that no firewall is in between";
    PeerDied => ("the peer's process ended without disconnecting"),
        "unless it crashed, have it call rdma_disconnect first";
    NoDevice => ("the route to the destination leaves by no active port of the device"),
        "add its interface with --port, or bind to an address that `softverbs devices` lists";
    /// An iWARP connection could not be made.
    System { errno: i32 } => ("cannot connect: {}", io::Error::from_raw_os_error(errno)),
        "check the route, and that the server speaks iWARP with matching MPA options";

    BufferChanged { request: Request, addr: u64 } =>
        ("the buffer at {addr:#x} was changed while {request} was using it"), KEEP_THE_BUFFER;
    BufferUnmapped { request: Request, addr: u64 } =>
        ("the buffer at {addr:#x} was unmapped while {request} was using it"), KEEP_THE_BUFFER;
    BufferDeregistered { request: Request, key: Key } =>
        ("region {key} was deregistered while {request} was using it"), KEEP_THE_BUFFER;
    SinkChanged { request: Request, addr: u64 } =>
        ("the program wrote to the buffer at {addr:#x} before {request} had completed"),
        "leave the buffer of a receive, a Read or an atomic alone until its completion has been polled";
    StaleKey { key: Key, addr: u64 } =>
        ("key {key} is used at {addr:#x} after that memory was freed or mapped anew"),
        "a region keeps the pages that it was registered with: deregister it, and drop it from any \
         cache of registrations, before freeing its memory";
    Destroyed { object: &'static str } => ("an {object} is used after it was destroyed"),
        "destroy an object only once no thread, event or other object will use it again";
    Jammed { depth: u32 } =>
        ("the send queue is jammed: all of its {depth} requests are unsignalled"),
        "set IBV_SEND_SIGNALED at least once in max_send_wr requests, and poll that completion";
    InlineTooLong { len: usize, max: u32 } =>
        ("{len} B of inline data were posted, and max_inline_data is {max}"),
        "ask for enough max_inline_data when creating the QP: adapters need not grant more";
    NoGrh => ("the address has no GRH with a destination GID, which RoCE requires"),
        "set is_global to 1, and fill in grh.dgid, grh.sgid_index and grh.hop_limit";
    MtuAbovePort { path: Mtu, port: Mtu } =>
        ("path MTU {} is above the port's active MTU of {}", path.bytes(), port.bytes()),
        "use at most the active_mtu that ibv_query_port reports at either end";
    ReadSink { key: Key } =>
        ("the sink of an iWARP Read, region {key}, lacks IBV_ACCESS_REMOTE_WRITE"),
        "register it with IBV_ACCESS_REMOTE_WRITE: on iWARP the response arrives as a remote write";
    SpeaksFirst =>
        ("the passive iWARP side speaks first, and there is no ready-to-receive message"),
        SPEAK_FIRST;
}

pub(super) const THE_QP: &str = "the QP";
const MATCH_DEPTHS: &str = "keep max_rd_atomic (with rdma_cm, initiator_depth) at or below the \
                            peer's max_dest_rd_atomic (responder_resources)";
const BRING_UP: &str = "bring its link or interface up: `softverbs devices` shows the ports";
const MATCH_MTUS: &str = "give both QPs the same path_mtu";
const CAPTURE: &str = "the peer breaks the protocol: --capture shows its packets";
const ASK_THE_PEER: &str = "run the peer with --explain to see its side";
const SPEAK_FIRST: &str =
    "have the client send first, or use MPA revision 2 with --mpa-rtr at both ends";
const EXPECTED: &str = "that is normal at the end of a connection; else see who ended it early";
const KEEP_THE_BUFFER: &str = "leave a buffer alone until its completion, or a later one of the \
                               QP, has been polled; or send it with IBV_SEND_INLINE";

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(THE_QP))
    }
}
