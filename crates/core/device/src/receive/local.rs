//! Packets and messages from shared memory.

use softverbs_link::ArrivalPath;
use softverbs_link::shm::{Arrival, LocalRoute, Message, Receiver, Run};
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::{Cause, Diagnosis, Note, Subject, Symptom};
use softverbs_proto::ib::{Packet, Transport};
use softverbs_proto::verbs::{Core, Discard, QpType};
use softverbs_report::Carrier;
use softverbs_ring::{Offer, Reader, RingIndex, Side};
use softverbs_wire::Qpn;
use softverbs_wire::infiniband::FULL_MEMBER;
use softverbs_wire::roce::{Envelope, Header};

use super::{Dispatcher, deliver_datagram};
use crate::qp::{self, Cx, subnet};

impl Receiver for Dispatcher {
    fn receive_run(&self, qpn: Qpn, run: &mut Run<'_, '_>) -> bool {
        let Some(qp) = self.qps.get(qpn) else { return false };
        let taken = qp.enter_ib(|transport, cx| {
            run.for_each(
                #[inline(always)]
                |arrival| take(transport, cx, arrival),
            );
            transport.acknowledge(cx);
        });
        taken.is_some()
    }

    fn receive_datagram(&self, packet: &Packet<'_>) -> Result<(), Discard> {
        if packet.envelope.is_some_and(|envelope| envelope.destination.ip().is_multicast()) {
            return self.deliver_to_group(packet, Carrier::Ring);
        }
        let Some(qp) = self.qps.get(packet.header.dest_qp) else {
            let subject = Subject::Qp(packet.header.dest_qp);
            self.env.explain(&Diagnosis::new(subject, Symptom::Dropped, Cause::NoSuchQp));
            return Err(Discard::NoSuchQp);
        };
        deliver_datagram(&qp, packet, Carrier::Ring)
    }

    fn receive_message(&self, slot: Slot, qpn: Qpn, message: Message) {
        let Some(qp) = self.qps.get(qpn) else { return };
        qp.enter_ib(|transport, cx| {
            let route =
                cx.link.tx.local().filter(|route| Slot::of_qp(route.peer()) == Some(slot))?;
            match message {
                Message::Refused => route.note_refusal(),
                Message::InjectedLoss => cx.host.faults.note_injected_loss(),
                Message::Note { from, note } if from == route.peer() => {
                    route.trusted_pid()?;
                    let note = match note {
                        Note::Dropped(cause) => {
                            Note::Dropped(subnet::cause_on(&cx.link.tx.routes.current, cause))
                        }
                        other => other,
                    };
                    cx.link.tx.tell(&cx.host.diagnostics.take_note(cx.core, note)?);
                }
                Message::LastResponse { from, header } if from == route.peer() => {
                    // Only a responder that has taken our P_Key records a response.
                    let header = Header { pkey: cx.core.pkey() | FULL_MEMBER, ..header };
                    let payload = [].as_slice().into();
                    let packet = Packet { header, payload, burst_mtu: None, envelope: None };
                    // The ring may have brought the same response, so a refusal is not counted.
                    qp::receive(transport, cx, &packet).ok()?;
                }
                Message::Note { .. } | Message::LastResponse { .. } => {}
            }
            Some(())
        });
    }

    fn receive_offer(
        &self,
        slot: Slot,
        qpn: Qpn,
        offer: (&Offer, Option<(Envelope, Header)>),
        reader: Reader,
    ) {
        match self.qps.get(qpn) {
            Some(qp) => qp.receive_offer(slot, offer, reader),
            None => reader.stop(),
        }
    }

    fn close_ring(&self, slot: Slot, qpn: Qpn, ring: RingIndex) {
        self.qps.get(qpn).inspect(|qp| qp.close_ring(slot, ring));
    }

    fn receive_doorbell(&self, qpn: Qpn, side: Side) {
        self.qps.get(qpn).inspect(|qp| qp.watch(side));
    }

    fn resume(&self, qpn: Qpn) {
        self.qps.get(qpn).and_then(|qp| qp.enter_ib(|transport, cx| transport.transmit(cx)));
    }
}

#[inline(always)]
fn take(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    arrival: &Arrival<'_>,
) -> Result<(), Discard> {
    cx.core.note_service_level(arrival.service_level);
    let outcome = match cx.link.tx.admit_local(arrival) {
        ArrivalPath::Current => qp::receive(transport, cx, &arrival.packet),
        _ if !cx.core.state().receives() => Err(Discard::QpState),
        path => {
            qp::receive_off_path(transport, cx, &arrival.packet, path == ArrivalPath::Alternate)
        }
    };
    match outcome {
        Ok(()) if cx.core.attr().dest_qp == arrival.source => {}
        Err(Discard::BehindRnr) => {}
        Err(Discard::UnexpectedResponse) => {
            cx.link.tx.local().into_iter().for_each(LocalRoute::note_refusal)
        }
        // The peer has answered to a LID that is not ours, and will do so again.
        Err(Discard::WrongPath)
            if cx.core.is_on_infiniband() && arrival.packet.header.body.is_response() =>
        {
            cx.link.tx.local().into_iter().for_each(LocalRoute::note_refusal)
        }
        // Either it was dropped, or its answer goes to another QP than the one that asked.
        _ => arrival.refuse(cause_of(outcome, cx.core, arrival)),
    }
    outcome
}

/// Why a request gets no answer. A wrong PSN shows in the NAK.
#[cold]
fn cause_of(outcome: Result<(), Discard>, core: &Core, arrival: &Arrival<'_>) -> Option<Cause> {
    let (source, sent) = (arrival.source, arrival.packet.header.pkey);
    let (state, connected_to) = (core.state(), core.attr().dest_qp);
    Some(match outcome {
        _ if !state.receives() => Cause::NotReady { state },
        _ if core.spec().kind == QpType::Ud => Cause::OtherService,
        _ if connected_to != source => Cause::OtherPeer { connected_to },
        Err(Discard::BadPkey) => Cause::Pkey { own: core.pkey(), sent },
        Err(Discard::BadOpcode) => Cause::OtherService,
        Err(Discard::WrongPath) => Cause::OtherPath,
        Err(Discard::PortDown) => Cause::PathDown,
        _ => return None,
    })
}
