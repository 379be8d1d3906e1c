//! The targets for RoCEv2, the CM and iWARP.

use std::time::Duration;

use softverbs_proto::verbs::{Data, Operation, PdId, QpType, Remote, SendFlags, SendRequest, Sge};
use softverbs_sim::{ALL_RIGHTS, Frame, LOSSY, Node, QKEY, attributes};
use softverbs_wire::cm::{IpHeader, Mad, Spares};
use softverbs_wire::infiniband::{Piece, Routing};
use softverbs_wire::roce::{
    Aeth, AtomicEth, AtomicOp, Body, Deth, Envelope, Extra, Header, Part, Reth, Service, Syndrome,
    detach_ack, icrc, parse_grh,
};
use softverbs_wire::{Psn, iwarp};

const BTH_LEN: usize = 12;
const SECRET: [u8; 1024] = [0xee; 1024];

/// An IP packet, with RoCE or a piece of InfiniBand in it. Its ICRC is checked, but need not be right.
pub fn roce(bytes: &[u8]) {
    bytes.first_chunk().and_then(parse_grh);
    let Some((mut envelope, datagram)) = Envelope::parse(bytes) else { return };
    icrc::verify(&mut envelope, datagram);
    if let Some((_, packet)) = Piece::parse(datagram)
        && let Some((routing, _)) = Routing::parse(packet)
    {
        routing.verify(packet);
    }
    let packet = &datagram[..datagram.len().saturating_sub(icrc::LEN)];
    detach_ack(packet);
    if let Ok((header, payload)) = Header::parse(packet) {
        assert_eq!(Frame::new(&header, payload).parse(), (header, payload));
    }
}

/// A QP with work of each kind under way, its region, and memory that it has no right to.
fn busy_qp(kind: u8) -> (Node, Sge, [Sge; 3]) {
    let kind = [QpType::Rc, QpType::Uc, QpType::Ud][usize::from(kind % 3)];
    let mut node = Node::new(0, kind, LOSSY);
    let region = node.machine.register(&[0; 1024], 0, ALL_RIGHTS);
    let secret = node.machine.register_in(PdId(2), &SECRET, 0, ALL_RIGHTS);
    node.connect(&attributes());
    let there = Remote { addr: region.addr, rkey: region.lkey };
    let operations = [
        (Operation::Send { immediate: None }, 300),
        (Operation::Read { from: there }, 300),
        (Operation::Atomic { at: there, op: AtomicOp::FetchAdd { add: 1 } }, 8),
    ];
    for (operation, len) in operations {
        let data = Data::Registered(&[Sge { len, ..region }]);
        // Not every type of QP takes each.
        let _ =
            node.post_send(&SendRequest { wr_id: 0, operation, flags: SendFlags::SIGNALED, data });
        node.post_recv(0, &[Sge { len: 600, ..region }]);
    }
    let edge = |addr| Sge { addr, len: 16, ..region };
    (node, region, [edge(region.addr - 16), edge(region.addr + 1024), secret])
}

/// The type of a QP, and then packets for it. One that is too short lets time pass.
pub fn qp(bytes: &[u8]) {
    let Some((&kind, packets)) = bytes.split_first() else { return };
    let (mut node, _, forbidden) = busy_qp(kind);
    let before = node.machine.contents(&forbidden);
    for packet in crate::pieces(packets) {
        if packet.len() < BTH_LEN {
            node.machine.now = node.machine.now + Duration::from_millis(1 << packet.len());
            node.on_timer();
        } else {
            let _ = node.receive(&Frame::seal(packet.to_vec()));
            node.acknowledge();
        }
    }
    assert!(node.machine.contents(&forbidden) == before);
}

/// Seeds for [`qp`].
pub fn conversations() -> Vec<Vec<u8>> {
    let conversation = |(kind, service)| {
        let (node, region, _) = busy_qp(kind);
        let reth = Reth { addr: region.addr, rkey: region.lkey, len: 300 };
        let aeth = Aeth { syndrome: Syndrome::ACK, msn: 0 };
        let add =
            AtomicEth { addr: region.addr, rkey: region.lkey, op: AtomicOp::FetchAdd { add: 1 } };
        let deth = Deth { qkey: QKEY, src_qp: node.peer_qpn() };
        let mut packets = vec![
            (0, Body::Write { part: Part::First, reth, immediate: None }, 256),
            (1, Body::Write { part: Part::Last, reth, immediate: Some(9) }, 44),
            (2, Body::Send { part: Part::Only, extra: Extra::None }, 8),
        ];
        match service {
            Service::Ud => packets = vec![(0, Body::Datagram { deth, immediate: None }, 8)],
            Service::Uc => {}
            _ => packets.extend([
                (3, Body::ReadRequest(reth), 0),
                (5, Body::Atomic(add), 0),
                (1, Body::Acknowledge(aeth), 0),
                (2, Body::ReadResponse { part: Part::First, aeth }, 256),
                (3, Body::ReadResponse { part: Part::Last, aeth }, 44),
                (4, Body::AtomicAcknowledge { aeth, original: 7 }, 0),
            ]),
        }
        let encode = |(psn, body, len)| {
            let header = Header::new(service, node.qpn(), Psn::new(psn), body);
            Frame::new(&header, &vec![1; len]).without_icrc().to_vec()
        };
        [vec![kind], crate::joined(&packets.into_iter().map(encode).collect::<Vec<_>>())].concat()
    };
    [(0, Service::Rc), (1, Service::Uc), (2, Service::Ud)].map(conversation).into()
}

/// A management datagram, and any part of it as private data.
pub fn cm(bytes: &[u8]) {
    for start in (0..bytes.len()).step_by(4) {
        let _ = IpHeader::parse(&bytes[start..]).map(|(header, _)| header.encode());
        Spares::parse(&bytes[start..]);
    }
    let Ok(Ok(message)) = Mad::parse(bytes).map(Mad::message) else { return };
    assert_eq!(Mad::new(0, message.clone()).message(), Ok(message));
}

/// A TCP stream: as a request, as a reply, and as FPDUs in each framing.
pub fn mpa(bytes: &[u8]) {
    for kind in [iwarp::Kind::Request, iwarp::Kind::Reply] {
        if let Ok(frame) = iwarp::Frame::parse(kind, bytes) {
            assert_eq!(iwarp::Frame::parse(kind, &frame.to_bytes()), Ok(frame));
        }
    }
    for (crc, markers) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut framing, mut stream) = (iwarp::Framing::new(crc, markers), bytes.to_vec());
        while let Ok(Some((ulpdu, len))) = framing.open(&mut stream) {
            segment(ulpdu);
            stream.drain(..len);
        }
    }
}

fn segment(ulpdu: &[u8]) {
    match iwarp::Header::parse(ulpdu) {
        Ok((_, payload)) => {
            iwarp::ReadRequest::parse(payload);
            iwarp::AtomicRequest::parse(payload);
            iwarp::AtomicResponse::parse(payload);
            iwarp::Terminate::parse(payload);
        }
        Err(cause) => {
            assert!(iwarp::Terminate::parse(&iwarp::Terminate::payload(cause, ulpdu)).is_some())
        }
    }
}
