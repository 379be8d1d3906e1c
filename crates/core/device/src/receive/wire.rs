//! Packets from the wire.

use softverbs_link::ArrivalPath;
use softverbs_link::roce::{Arrival, Content, Receiver, Run};
use softverbs_proto::ib::{Packet, Transport};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Counter, Discard, Host, QpType};
use softverbs_report::{Carrier, Congestion};
use softverbs_wire::Qpn;
use softverbs_wire::roce::{Body, Ecn, Envelope, Part};

use super::Dispatcher;
use crate::qp::{self, Cx, subnet};

/// An ACK goes out after this much even if more packets wait, so that the sender never stalls.
const ACK_BYTES: usize = 256 << 10;

/// What a run of packets has brought. Reads and atomics are counted only under `--strict`.
#[derive(Default)]
struct Tally {
    /// Packets of requests, and the Writes of one packet with no immediate data among them.
    requests: u32,
    short_writes: u32,
    sends: u32,
    reads: u32,
    unacknowledged_bytes: usize,
    /// The newest packet with a mark, and the QP that has sent it.
    marked: Option<(Envelope, Qpn)>,
}

impl Receiver for Dispatcher {
    fn receive_run(&self, qpn: Qpn, run: &mut Run<'_>) -> bool {
        let Some(qp) = self.qps.get(qpn) else { return false };
        let taken = qp.enter_ib(|transport, cx| {
            let mut tally = Tally::default();
            run.for_each(
                (cx.core.attr().dest_qp, cx.core.attr().path_mtu),
                #[inline(always)]
                |arrival| {
                    let outcome = take(transport, cx, arrival, &mut tally);
                    if outcome == Err(Discard::WrongPath) {
                        let route = &cx.link.tx.routes.current;
                        cx.host.explain_drop(subnet::wrong_path(route, arrival.envelope));
                    }
                    tally.unacknowledged_bytes += arrival.len;
                    if tally.unacknowledged_bytes >= ACK_BYTES {
                        transport.acknowledge(cx);
                        cx.link.tx.flush();
                        tally.unacknowledged_bytes = 0;
                    }
                    outcome
                },
            );
            let (tx, owes_ack) = (&mut cx.link.tx, transport.owes_acknowledgement());
            let ack_waits = if (tally.requests, tally.short_writes) == (1, 1) {
                owes_ack && tx.hold_ack()
            } else {
                if tally.requests > 0 {
                    tx.note_other_requests();
                }
                tally.sends == 1 && owes_ack && tx.defer_ack()
            };
            if ack_waits {
                cx.host.meter.add(Counter::AckDeferred, 1);
            } else {
                transport.acknowledge(cx);
            }
            // One notification answers all the marks of a run.
            if let (Some((envelope, sender)), Some(wire)) = (&tally.marked, cx.host.links.wire()) {
                wire.send_cnp(envelope, *sender);
            }
        });
        taken.is_some()
    }

    fn receive_multicast(&self, packet: &Packet<'_>) -> Result<(), Discard> {
        self.deliver_to_group(packet, Carrier::Roce)
    }

    fn send_pending(&self, qpn: Qpn, limit: Option<Time>) {
        let qp = self.qps.get(qpn).filter(|qp| limit.is_none_or(|limit| qp.await_release(limit)));
        qp.inspect(|qp| qp.send_pending());
    }
}

#[inline(always)]
fn take(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    Arrival { envelope, content, .. }: &Arrival<'_>,
    tally: &mut Tally,
) -> Result<(), Discard> {
    let (host, path) = (cx.host, cx.link.tx.path_of(envelope));
    host.meter.add(Counter::PacketsReceived, content.count().into());
    let takes_any_path = cx.core.spec().kind == QpType::Ud
        && !cx.link.tx.is_down()
        && subnet::reaches(envelope, cx.core);
    if path != ArrivalPath::Current && !takes_any_path && cx.core.state().receives() {
        let Content::Packet(packet) = content else { return Err(Discard::WrongPath) };
        // The first packet of a burst may have the QP migrate to that path.
        for packet in packet.packets(0..packet.count()) {
            let outcome = match cx.link.tx.path_of(envelope) {
                ArrivalPath::Current => qp::receive(transport, cx, &packet),
                path => {
                    qp::receive_off_path(transport, cx, &packet, path == ArrivalPath::Alternate)
                }
            };
            if outcome == Err(Discard::WrongPath) {
                cx.host.explain_drop(subnet::wrong_path(&cx.link.tx.routes.current, envelope));
            }
            outcome.unwrap_or_else(|reason| host.links.env.counters.discard(reason));
        }
        return Ok(());
    }
    match content {
        Content::Packet(packet @ Packet { header, .. }) => {
            tally.requests += if header.body.is_response() { 0 } else { packet.count() };
            tally.short_writes += u32::from(matches!(
                header.body,
                Body::Write { part: Part::Only, immediate: None, .. }
            ));
            tally.sends +=
                u32::from(matches!(header.body, Body::Send { part: Part::Only | Part::Last, .. }));
            if host.is_strict()
                && matches!(header.body, Body::ReadRequest(_) | Body::Atomic(_))
                && header.psn == transport.psns(cx.core).1
            {
                tally.reads += 1;
                host.diagnostics.audit_arrived_reads(cx.core, tally.reads);
            }
            // An ACK cannot be slowed down.
            if envelope.ecn() == Ecn::CongestionExperienced
                && !matches!(header.body, Body::Acknowledge(_))
                && cx.core.state().receives()
            {
                let counters = &host.links.env.counters;
                (0..packet.count()).for_each(|_| counters.count_congestion(Congestion::Marked));
                tally.marked =
                    Some((**envelope, content.sender().unwrap_or(cx.core.attr().dest_qp)));
            }
            envelope.infiniband.as_ref().inspect(|routing| cx.core.note_lrh(&routing.lrh));
            host.meter.switch_to(Carrier::Roce);
            if packet.burst_mtu.is_none() {
                return qp::receive(transport, cx, packet);
            }
            qp::receive_burst(transport, cx, packet);
            Ok(())
        }
        Content::CongestionNotification => {
            cx.link.tx.slow_down();
            Ok(())
        }
        Content::TooLong => Err(Discard::BadLength),
        &Content::UnknownOpcode { opcode, psn } => {
            transport.receive_unknown(cx, opcode, psn);
            Err(Discard::BadOpcode)
        }
    }
}
