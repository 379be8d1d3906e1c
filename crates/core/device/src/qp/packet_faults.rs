//! Faults between a QP's transport and its link, the same for shared memory and for the wire.

use std::time::Duration;

use softverbs_config::fault::{Direction, Occasion};
use softverbs_os as os;
use softverbs_proto::explain::Cause;
use softverbs_proto::ib::{Link, Packet, SendError, Transport};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Counter, Discard, Host, KeyError, QpState, QpType};
use softverbs_report::{Carrier, Congestion};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Aeth, Body, Header, Nak, Syndrome};
use softverbs_wire::{Gid, Psn, Qpn};

use super::host::QpHost;
use super::ib::{Cx, QpLink};
use softverbs_diagnostics::fault::{DelayedPacket, FaultVerdict};

/// The IP, UDP and transport headers and the ICRC of an ordinary packet, for a rate limit.
const OVERHEAD: usize = 44;
/// Under a rate limit a QP stops sending once its packets wait as long as this.
const MAX_QUEUED: Duration = Duration::from_millis(2);

/// Decides what happens to a packet, and tells whoever will miss its answer.
pub(super) fn judge(
    link: &mut QpLink<'_>,
    direction: Direction,
    ends: Option<(Gid, Gid)>,
    header: &Header,
    len: usize,
) -> FaultVerdict {
    let qp = link.host;
    let verdict = qp.faults.judge(Occasion::Packet(direction), ends, len + OVERHEAD);
    if verdict.explains_silence() && header.service.is_reliable() {
        if header.body.is_response() == (direction == Direction::In) {
            qp.faults.note_injected_loss();
        } else if let Some(route) = link.tx.local() {
            route.report_injected_loss();
        }
    }
    if verdict.lost {
        qp.links.env.counters.discard(Discard::Injected);
    }
    verdict
}

/// Stands in for the link's `send`, or with `to` its `send_to`, while the QP has faults.
#[cold]
#[inline(never)]
pub(super) fn send(
    link: &mut QpLink<'_>,
    (ref header, to): (Header, Option<&Address>),
    len: u32,
    fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
) -> Result<(), SendError> {
    let (qp, is_ack) = (link.host, matches!(header.body, Body::Acknowledge(_)));
    let is_clear = qp.faults.state().is_clear();
    if !(is_ack || is_clear) && (!send_due(link) || qp.faults.state().holds_back_sender()) {
        return Err(SendError::Full);
    }
    link.tx.admit(header)?;
    let ends = match to {
        Some(address) => qp.faults.ends_of(address),
        None => link.tx.routes.current.ends(),
    };
    let verdict = judge(link, Direction::Out, ends, header, len as usize);
    let mut state = qp.faults.state();
    if matches!(header.body, Body::Acknowledge(Aeth { syndrome: Syndrome::Ack { .. }, .. })) {
        state.lost_ack = verdict.unlucky.then_some(*header);
    }
    // A ring may be full, and the packet must not then be judged again. The wire has admitted it.
    if link.tx.wire().is_some() && state.outgoing.lets_pass(&verdict) {
        drop(state);
        return link.tx.send(header, len, fill);
    }
    drop(state);
    let mut payload = vec![0; len as usize];
    fill(payload.as_mut_slice().into()).map_err(SendError::Key)?;
    let (now, mut state) = (os::now(), qp.faults.state());
    if verdict.queued > MAX_QUEUED {
        state.paced_until = Some(now + (verdict.queued - MAX_QUEUED / 2));
    }
    if verdict.lost {
        return Ok(());
    }
    if verdict.corrupt && !link.tx.can_corrupt(to) {
        qp.links.env.counters.discard(Discard::BadIcrc);
    } else if !(is_ack && state.outgoing.is_full()) {
        let packet = DelayedPacket {
            to: to.copied(),
            corrupt: verdict.corrupt,
            marked: verdict.marked,
            ..DelayedPacket::new(*header, payload)
        };
        state.outgoing.admit(packet, &verdict, now);
    }
    drop(state);
    send_due(link);
    Ok(())
}

/// Stands in for the link's `admit_burst` while the QP has faults: only packets that they spare go together.
#[cold]
pub(super) fn admit_burst(
    link: &mut QpLink<'_>,
    header: &Header,
    len: u32,
) -> Result<u32, SendError> {
    let faults = &link.host.faults;
    let is_clear = faults.state().is_clear();
    Ok(match if is_clear { link.tx.admit_burst(header, len)? } else { 0 } {
        0 => 0,
        most => faults.pass(Occasion::Packet(Direction::Out), link.tx.routes.current.ends(), most),
    })
}

/// Hands the link the packets that are due. Returns `false` if it is full, and so will resume the QP.
pub(super) fn send_due(link: &mut QpLink<'_>) -> bool {
    let (now, qp) = (os::now(), link.host);
    let queue = &mut qp.faults.state().outgoing;
    while let Some((position, packet)) = queue.take_due(now) {
        let (header, len) = (&packet.header, packet.payload.len() as u32);
        let fill = |mut into: VolatileSliceMut<'_>| {
            into.copy_from(&packet.payload);
            Ok(())
        };
        // What has been hastened gets no second chance.
        link.tx.set_urgent(position.0 == Time::default());
        link.tx.set_marking(packet.marked);
        let sent = match &packet.to {
            Some(address) => link.send_datagram(address, (header, len), fill),
            None => link.tx.send(header, len, fill),
        };
        link.tx.set_urgent(false);
        link.tx.set_marking(false);
        if sent.is_err() {
            queue.put_back(position, packet);
            return false;
        } else if packet.corrupt {
            link.tx.corrupt_last();
        }
    }
    true
}

/// [`Transport::receive`], by way of the QP's faults.
#[inline(always)]
pub(crate) fn receive(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    packet: &Packet<'_>,
) -> Result<(), Discard> {
    if cx.host.faults.are_engaged() {
        receive_amid_faults(transport, cx, packet)
    } else {
        transport.receive(cx, packet)
    }
}

/// Like [`receive`], for packets that the wire has joined. It counts those that it drops.
pub(crate) fn receive_burst(transport: &mut Transport, cx: &mut Cx<'_, '_>, burst: &Packet<'_>) {
    let (qp, count) = (cx.host, burst.count());
    let spared = if !transport.takes_whole(burst) {
        0
    } else if !qp.faults.are_lossy() {
        count
    } else if qp.faults.state().incoming.next_due().is_none() {
        qp.faults.pass(Occasion::Packet(Direction::In), cx.link.tx.routes.current.ends(), count)
    } else {
        0
    };
    if spared > 0 {
        let front = burst.slice(0..spared);
        let is_engaged = qp.faults.are_engaged();
        let outcome =
            if is_engaged { take(transport, cx, &front) } else { transport.receive(cx, &front) };
        outcome.unwrap_or_else(|reason| qp.links.env.counters.discard_many(reason, spared.into()));
    }
    for packet in burst.packets(spared..count) {
        receive(transport, cx, &packet)
            .unwrap_or_else(|reason| qp.links.env.counters.discard(reason));
    }
}

/// Like [`receive`], for a datagram that has come `by` any link.
pub(crate) fn receive_datagram(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    packet: &Packet<'_>,
    by: Carrier,
) -> Result<(), Discard> {
    match cx.core.spec().kind {
        QpType::Ud if cx.link.tx.is_down() => Err(Discard::PortDown),
        QpType::Ud if packet.envelope.is_some_and(|it| !super::subnet::reaches(it, cx.core)) => {
            cx.host.explain_drop(Cause::OtherPath);
            Err(Discard::WrongPath)
        }
        QpType::Ud => {
            let is_multicast = packet.header.dest_qp == Qpn::MULTICAST;
            cx.host.meter.switch_to(by);
            cx.host.meter.add(Counter::MulticastReceived, is_multicast.into());
            cx.host.meter.add(Counter::PacketsReceived, (by == Carrier::Roce).into());
            receive(transport, cx, packet)
        }
        _ => Err(Discard::BadOpcode),
    }
}

#[cold]
#[inline(never)]
fn receive_amid_faults(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    burst: &Packet<'_>,
) -> Result<(), Discard> {
    let qp = cx.host;
    if !qp.faults.are_lossy() {
        return take(transport, cx, burst);
    }
    let ends = burst
        .envelope
        .map(|it| (it.destination, it.source))
        .or_else(|| cx.link.tx.routes.current.ends());
    if let Some(mtu) = burst.burst_mtu {
        for (header, payload) in burst.header.split(mtu, &burst.payload.to_vec()) {
            let verdict = judge(cx.link, Direction::In, ends, &header, payload.len());
            hold(qp, &Packet { header, payload: payload.into(), ..*burst }, &verdict);
        }
    } else {
        let verdict = judge(cx.link, Direction::In, ends, &burst.header, burst.payload.len());
        if verdict.marked && !verdict.never_arrives() {
            answer_mark(cx, burst);
        }
        if !cx.link.tx.is_down() && qp.faults.state().incoming.lets_pass(&verdict) {
            return take(transport, cx, burst);
        }
        hold(qp, burst, &verdict);
    }
    take_due(transport, cx).map_err(|(reason, _)| reason)
}

/// Acts as if the packet had come from the wire with a congested switch's mark.
fn answer_mark(cx: &mut Cx<'_, '_>, packet: &Packet<'_>) {
    let (links, is_from_wire) = (&cx.host.links, cx.host.meter.carrier() == Carrier::Roce);
    let sender = match packet.header.body {
        Body::Acknowledge(_) => return,
        Body::Datagram { deth, .. } => deth.src_qp,
        _ => cx.core.attr().dest_qp,
    };
    if let (Some(envelope), Some(wire), true) = (packet.envelope, links.wire(), is_from_wire) {
        links.env.counters.count_congestion(Congestion::Marked);
        wire.send_cnp(envelope, sender);
    }
}

/// Puts an arriving packet in the delay queue, unless it never gets that far.
fn hold(qp: &QpHost, packet: &Packet<'_>, verdict: &FaultVerdict) {
    let queue = &mut qp.faults.state().incoming;
    if verdict.lost {
        return;
    }
    if verdict.corrupt {
        qp.links.env.counters.discard(Discard::BadIcrc);
    } else if queue.is_full() {
        qp.links.env.counters.discard(Discard::Injected);
    } else {
        let came = (packet.burst_mtu, packet.envelope.copied());
        let delayed = DelayedPacket::new(packet.header, packet.payload.to_vec());
        queue.admit(DelayedPacket { came, ..delayed }, verdict, os::now());
    }
}

/// Hands the transport the packets that have come due since they arrived.
pub(super) fn receive_late(transport: &mut Transport, cx: &mut Cx<'_, '_>) {
    let Err((reason, header)) = take_due(transport, cx) else { return };
    cx.host.links.env.counters.discard(reason);
    // The link was told that the packet had been taken, so the refusal is ours to report.
    if let Some(route) = cx.link.tx.local()
        && reason != Discard::BehindRnr
        && header.service.is_reliable()
        && !header.body.is_response()
    {
        route.report_injected_loss();
    }
}

/// Returns the last packet that was dropped, which is left to the caller to count.
fn take_due(transport: &mut Transport, cx: &mut Cx<'_, '_>) -> Result<(), (Discard, Header)> {
    let (now, qp, mut dropped) = (os::now(), cx.host, None);
    let next = || qp.faults.state().incoming.take_due(now);
    while let Some((_, DelayedPacket { header, payload, came: (burst_mtu, envelope), .. })) = next()
    {
        let packet =
            Packet { header, payload: payload[..].into(), burst_mtu, envelope: envelope.as_ref() };
        let outcome = if cx.link.tx.is_down() {
            Err(Discard::PortDown)
        } else {
            take(transport, cx, &packet)
        };
        if let Some((earlier, _)) = outcome.err().and_then(|why| dropped.replace((why, header))) {
            qp.links.env.counters.discard(earlier);
        }
    }
    dropped.map_or(Ok(()), Err)
}

/// A packet has got through to the adapter.
fn take(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    packet: &Packet<'_>,
) -> Result<(), Discard> {
    let header = &packet.header;
    let is_request = header.service.is_reliable() && !header.body.is_response();
    if is_request && cx.core.state().receives() && swallow(transport, cx, packet) {
        return Ok(());
    }
    let outcome = transport.receive(cx, packet);
    let has_failed = std::mem::take(&mut cx.host.faults.state().has_failed_receive);
    if has_failed && is_request && cx.core.state() == QpState::Error {
        answer(cx, header, header.psn, Syndrome::Nak(Nak::RemoteOperation));
    }
    outcome
}

/// Plays the adapter that acknowledges what it has not placed. Returns whether it took the request.
fn swallow(transport: &mut Transport, cx: &mut Cx<'_, '_>, packet: &Packet<'_>) -> bool {
    let (qp, header) = (cx.host, &packet.header);
    let part = match header.body {
        Body::Send { part, .. } | Body::Write { part, .. } => Some(part),
        _ => None,
    };
    let swallowed = qp.faults.state().swallowed;
    let mut next = match swallowed {
        Some(next) => next,
        None if part.is_some_and(|part| part.starts())
            && header.psn == transport.psns(cx.core).1
            && qp.faults.begins_to_lie(cx.core) =>
        {
            transport.acknowledge(cx);
            header.psn
        }
        None => return false,
    };
    if part.is_none() {
        // Whatever else is asked, the answer would show that the data is missing.
        qp.kill_device(cx.core);
        return true;
    }
    if header.psn == next {
        next += cx.core.attr().path_mtu.packets(packet.payload.len() as u32);
    }
    qp.faults.state().swallowed = Some(next);
    if header.ack_req {
        answer(cx, header, next.previous(), Syndrome::ACK);
    }
    true
}

fn answer(cx: &mut Cx<'_, '_>, request: &Header, psn: Psn, syndrome: Syndrome) {
    let body = Body::Acknowledge(Aeth { syndrome, msn: 0 });
    let header = Header::new(request.service, cx.core.attr().dest_qp, psn, body);
    let _ = cx.link.send(
        &Header { mig_req: request.mig_req, pkey: cx.core.pkey(), ..header },
        0,
        |_| Ok(()),
    );
}
