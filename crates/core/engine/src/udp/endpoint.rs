//! The socket on which this process receives the packets for one of its addresses.

use std::io;
use std::sync::{Arc, Mutex};

use softverbs_proto::ib::{Context, Packet, Transport};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Discard, Host, QpType};
use softverbs_wire::roce::{Body, Envelope, Header, ParseError, Part};
use softverbs_wire::{Mtu, Psn};

use super::inbox::Arrivals;
use super::{Arrival, Binding, Inbox};
use crate::explain::Cause;
use crate::fault;
use crate::node::Node;
use crate::os::fork::Fd;
use crate::os::lock;
use crate::progress::{Contention, Polled, Socket};
use crate::qp::{self, QpLink, QpShared, Route};
use crate::shm::Slot;

/// More in flight than this only evicts it from the caches.
const MAX_WINDOW: usize = 1 << 20;
/// An ACK goes out after this much even if more packets wait, so that the sender never stalls.
const ACK_BYTES: usize = 128 << 10;
const DRAIN_BATCHES: u32 = 256;

pub(crate) struct Endpoint {
    binding: Binding,
    socket: Socket,
    inbox: Mutex<Inbox>,
    window: u32,
}

/// A packet that is sound enough to say which QP it is for.
enum Content<'a> {
    Known(Header, &'a [u8]),
    Unknown { opcode: u8, psn: Psn },
}

impl Endpoint {
    pub fn start(node: &Node, binding: Binding, socket: Fd) -> io::Result<Arc<Self>> {
        // The kernel charges a small packet about twice its size.
        let window =
            (rustix::net::sockopt::socket_recv_buffer_size(&socket)? / 2).min(MAX_WINDOW) as u32;
        let endpoint = Arc::new(Self {
            binding,
            socket: node.sockets.add(socket),
            inbox: Mutex::new(Inbox::new()),
            window,
        });
        endpoint.socket.start(&endpoint)?;
        Ok(endpoint)
    }

    /// The bytes that a peer can probably buffer, if its host is set up like ours.
    pub(super) fn window(&self) -> u32 {
        self.window
    }
}

impl Polled for Endpoint {
    fn poll(&self, node: &Node, contention: Contention) -> bool {
        contention.lock(&self.inbox).is_some_and(|mut inbox| self.receive(node, &mut inbox))
    }
}

impl Endpoint {
    /// Acts on what waits, within a bound in case more keeps coming.
    pub fn drain(&self, node: &Node) {
        let mut inbox = lock(&self.inbox);
        let _ = (0..DRAIN_BATCHES).all(|_| self.receive(node, &mut inbox));
    }

    pub fn await_batch(&self, limit: Time) {
        crate::os::await_release(&self.inbox, limit);
    }

    fn receive(&self, node: &Node, inbox: &mut Inbox) -> bool {
        if !inbox.fill(&self.socket, &self.binding) {
            return false;
        }
        let mut arrivals = inbox.arrivals();
        if self.binding.gid.ip().is_multicast() {
            arrivals.for_each(|arrival| deliver_to_group(node, &arrival));
            return true;
        }
        let mut more = arrivals.advance();
        while more {
            let arrival = &arrivals.current;
            if let Some(qp) = arrival.dest_qp().and_then(|qpn| node.qps.get(qpn)) {
                more = deliver(&qp, &mut arrivals);
                continue;
            }
            if parse(node, arrival).is_some() {
                record(node, &arrival.envelope, arrival.datagram, None);
                node.counters.discard(Discard::NoSuchQp);
            }
            more = arrivals.advance();
        }
        true
    }
}

/// Counts and captures what it cannot parse.
#[inline(always)]
fn parse<'a>(node: &Node, arrival: &Arrival<'a>) -> Option<Content<'a>> {
    let Arrival { envelope, datagram, packet } = arrival;
    let reason = match packet.map(Header::parse) {
        Ok(Ok((header, payload))) => return Some(Content::Known(header, payload)),
        Ok(Err(ParseError::Opcode { opcode, psn, .. })) => {
            return Some(Content::Unknown { opcode, psn });
        }
        Ok(Err(ParseError::CongestionNotification)) => Discard::BadOpcode,
        Ok(Err(_)) => Discard::Malformed,
        Err(reason) => reason,
    };
    record(node, envelope, datagram, None);
    node.counters.discard(reason);
    None
}

fn deliver_to_group(node: &Node, arrival @ Arrival { envelope, datagram, .. }: &Arrival<'_>) {
    let Some(content) = parse(node, arrival) else { return };
    let (source, outcome) = match content {
        Content::Known(_, payload) if payload.len() > Mtu::B4096.bytes() as usize => {
            (None, Err(Discard::BadLength))
        }
        Content::Known(header @ Header { body: Body::Datagram { deth, .. }, .. }, payload) => {
            let packet = Packet {
                header,
                payload: payload.into(),
                burst_mtu: None,
                envelope: Some(envelope),
            };
            (Slot::of_qp(deth.src_qp), node.groups.deliver(node, &packet, crate::Carrier::Roce))
        }
        _ => (None, Err(Discard::BadOpcode)),
    };
    record(node, envelope, datagram, source);
    if let Err(reason) = outcome {
        node.counters.discard(reason);
    }
}

/// Acts on the current packet, and on those for the same QP that follow it. Returns whether another
/// is left.
#[inline]
fn deliver(qp: &QpShared, arrivals: &mut Arrivals<'_>) -> bool {
    qp.enter(|transport, cx| {
        let (mut bytes, mut tally) = (0, Tally::default());
        let more = loop {
            take(transport, cx, &arrivals.current, &mut tally);
            bytes += arrivals.current.datagram.len();
            if bytes >= ACK_BYTES {
                transport.acknowledge(cx);
                cx.link.flush();
                bytes = 0;
            }
            let more = arrivals.advance();
            if !more || arrivals.current.dest_qp() != Some(qp.qpn) {
                break more;
            }
        };
        let waits = tally.sends == 1
            && transport.owes_acknowledgement()
            && cx.link.wire().is_some_and(|route| route.defers_ack());
        if !(waits && qp.node.wire.late_acks.defer(qp)) {
            transport.acknowledge(cx);
        }
        more
    })
}

/// The requests in a run of packets. Reads and atomics are counted only under `--strict`.
#[derive(Default)]
struct Tally {
    sends: u32,
    reads: u32,
}

#[inline(always)]
fn take(
    transport: &mut Transport,
    cx: &mut Context<'_, QpShared, QpLink<'_>>,
    arrival @ Arrival { envelope, datagram, .. }: &Arrival<'_>,
    tally: &mut Tally,
) {
    let (qp, node) = (cx.host, &cx.host.node);
    let Some(content) = parse(node, arrival) else { return };
    let source = match content {
        Content::Known(Header { body: Body::Datagram { deth, .. }, .. }, _) => deth.src_qp,
        _ => cx.core.attr().dest_qp,
    };
    record(node, envelope, datagram, Slot::of_qp(source));
    let on_path = (cx.core.spec().kind == QpType::Ud && !cx.link.is_down())
        || cx.link.wire().is_some_and(|route| route.brought(envelope));
    let outcome = match content {
        _ if !on_path && cx.core.state().receives() => off_path(transport, cx, envelope, content),
        Content::Known(_, payload) if payload.len() > Mtu::B4096.bytes() as usize => {
            Err(Discard::BadLength)
        }
        Content::Known(header, payload) => {
            tally.sends +=
                u32::from(matches!(header.body, Body::Send { part: Part::Only | Part::Last, .. }));
            if node.settings.strict
                && matches!(header.body, Body::ReadRequest(_) | Body::Atomic(_))
                && header.psn == transport.psns(cx.core).1
            {
                tally.reads += 1;
                qp.audit_arrived_reads(cx.core, tally.reads);
            }
            qp.meter.switch_to(crate::Carrier::Roce);
            let packet = Packet {
                header,
                payload: payload.into(),
                burst_mtu: None,
                envelope: Some(envelope),
            };
            fault::receive(transport, cx, &packet)
        }
        Content::Unknown { opcode, psn } => {
            transport.receive_unknown(cx, opcode, psn);
            Err(Discard::BadOpcode)
        }
    };
    if let Err(reason) = outcome {
        node.counters.discard(reason);
        if reason == Discard::WrongPath {
            qp.explain_drop(Cause::OtherPath);
        }
    }
}

#[cold]
fn off_path(
    transport: &mut Transport,
    cx: &mut Context<'_, QpShared, QpLink<'_>>,
    envelope: &Envelope,
    content: Content<'_>,
) -> Result<(), Discard> {
    match content {
        Content::Known(header, payload) if payload.len() <= Mtu::B4096.bytes() as usize => {
            let by_alternate =
                matches!(cx.link.alternate(), Route::Wire(route) if route.brought(envelope));
            let packet = Packet {
                header,
                payload: payload.into(),
                burst_mtu: None,
                envelope: Some(envelope),
            };
            qp::receive_off_path(transport, cx, &packet, by_alternate)
        }
        _ => Err(Discard::WrongPath),
    }
}

/// Captures a packet, unless its sender, the local process in `slot`, has done so in the same file.
#[inline]
fn record(node: &Node, envelope: &Envelope, datagram: &[u8], slot: Option<Slot>) {
    if let Some(capture) = node.capture_from(
        slot.filter(|_| node.capture.is_some() && node.ports.topology().is_local(envelope.source)),
    ) {
        capture.write_udp(envelope, datagram);
    }
}
