//! The unreliable datagram service (IBTA 9.8.3).

use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Deth, Envelope, Extra, GRH_LEN, Header, Service, icrc, pad_len};

use super::{Context, Link, Packet, SendError};
use crate::explain::{Cause, Symptom};
use crate::verbs::{
    Core, Delivery, Discard, Host, Network, Opcode, Operation, PlaceError, QpEvent, SendFlags,
    Status,
};

/// A request with this bit in its Q_Key uses the QP's own instead (IBTA C10-15).
const CONTROLLED_QKEY: u32 = 1 << 31;
/// A BTH and a DETH.
const HEADER_LEN: usize = 20;

#[derive(Debug, Default)]
pub(super) struct Sender {
    psn: Psn,
}

impl Sender {
    pub fn start(&mut self, psn: Psn) {
        self.psn = psn;
    }

    #[inline]
    pub fn skip(&mut self) {
        self.psn += 1;
    }

    pub const fn psn(&self) -> Psn {
        self.psn
    }

    pub fn transmit(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        while let Some(number) = cx.core.startable() {
            let (wqe, attr) = (cx.core.sq.wqe(number), cx.core.attr());
            let Operation::Datagram { to, immediate } = wqe.operation else {
                unreachable!("a UD QP takes only datagrams");
            };
            if let Some(status) = wqe.failure.filter(|_| wqe.is_injected) {
                return cx.core.fail_send(cx.host, status);
            }
            let max = cx.link.datagram_mtu(attr.port).bytes();
            if wqe.len > max {
                cx.host.blame(Cause::MessageTooLong { max });
                return cx.core.fail_send(cx.host, Status::LocalLength);
            }
            let qkey = if to.qkey & CONTROLLED_QKEY == 0 { to.qkey } else { attr.qkey };
            let body =
                Body::Datagram { deth: Deth { qkey, src_qp: cx.core.spec().qpn }, immediate };
            let header = Header {
                solicited: wqe.flags.contains(SendFlags::SOLICITED),
                pkey: cx.core.pkey(),
                ..Header::new(Service::Ud, to.qpn, self.psn, body)
            };
            let buffers = cx.core.sq.buffers(number);
            let fill = |into: VolatileSliceMut<'_>| buffers.gather(cx.host, 0, into);
            match cx.link.send_to(&to.address, &header, wqe.len, fill) {
                Ok(()) => cx.core.complete_send(cx.host),
                Err(SendError::Full) => return,
                Err(SendError::Key(_)) => {
                    return cx.core.fail_send(cx.host, Status::LocalProtection);
                }
            }
            self.psn += 1;
        }
    }
}

pub(super) fn receive(
    core: &mut Core,
    host: &impl Host,
    packet: &Packet<'_>,
) -> Result<(), Discard> {
    let (Body::Datagram { deth, immediate }, Some(envelope)) =
        (packet.header.body, packet.envelope)
    else {
        return Err(Discard::Malformed);
    };
    if deth.qkey != core.attr().qkey {
        host.explain_drop(Cause::Qkey { expected: core.attr().qkey, sent: deth.qkey });
        return Err(Discard::BadQkey);
    }
    if !core.claim_receive(host) {
        host.explain_drop(Cause::NoReceive);
        return Err(Discard::NoReceive);
    }
    let grh = grh_of(envelope, packet.payload.len(), immediate);
    let placed = core
        .fill_receive(host, GRH_LEN as u32, packet.payload)
        .and_then(|()| grh.map_or(Ok(()), |grh| core.fill_receive(host, 0, grh[..].into())));
    match placed {
        Ok(()) => {}
        // Anyone may send to a UD QP, so a long datagram must not take it out of service.
        Err(PlaceError::TooLong) => {
            host.explain(Symptom::Dropped);
            return Err(Discard::BadLength);
        }
        Err(PlaceError::Key(_)) => {
            core.fail_responder(host, Status::LocalProtection, QpEvent::Fatal);
            return Err(Discard::BadAccess);
        }
    }
    let (len, solicited) = (packet.payload.len() as u32, packet.header.solicited);
    envelope.infiniband.inspect(|routing| core.note_lrh(&routing.lrh));
    core.deliver(host, &datagram_delivery(envelope, (deth, immediate), len, solicited));
    Ok(())
}

/// What a receive holds before a datagram's payload of `len` bytes, if anything.
pub fn grh_of(envelope: &Envelope, len: usize, immediate: Option<u32>) -> Option<[u8; GRH_LEN]> {
    envelope.grh(HEADER_LEN + immediate.map_or(0, |_| 4) + len + pad_len(len) + icrc::LEN)
}

#[inline(always)]
pub fn datagram_delivery(
    envelope: &Envelope,
    (deth, immediate): (Deth, Option<u32>),
    len: u32,
    solicited: bool,
) -> Delivery {
    Delivery {
        opcode: Opcode::Receive,
        len: GRH_LEN as u32 + len,
        extra: immediate.map_or(Extra::None, Extra::Immediate),
        solicited,
        src_qp: deth.src_qp,
        network: Some(match &envelope.infiniband {
            Some(routing) if routing.grh.is_some() => Network::Global,
            Some(_) => Network::Local,
            None if envelope.is_ipv4() => Network::Ipv4,
            None => Network::Ipv6,
        }),
    }
}
