//! RoCEv2 headers and the ICRC, against packets that Linux's rxe and an adapter sent.

mod common;

use std::collections::BTreeSet;

use fastrand::Rng;
use softverbs_wire::roce::{
    Body, Envelope, Feth, GRH_LEN, Header, MAX_HEADER_LEN, ParseError, Reth, Service, icrc,
    pad_len, parse_grh,
};

/// The one capture whose sender is not rxe.
const FROM_SOCKETS: &str = "udp-socket-to-rxe";
const BTH_LEN: usize = 12;

fn roce_packets(capture: &str) -> Vec<Vec<u8>> {
    let mut packets = common::ip_packets(capture);
    packets.retain(|ip| common::roce_payload(ip).is_some());
    packets
}

fn from_rxe() -> Vec<Vec<u8>> {
    let captures = common::captures().into_iter().filter(|name| name != FROM_SOCKETS);
    let packets: Vec<_> = captures.flat_map(|name| roce_packets(&name)).collect();
    assert!(packets.len() > 500);
    packets
}

/// From the BTH to the padding.
fn encode(header: &Header, payload: &[u8]) -> Vec<u8> {
    let (mut headers, pad) = ([0; MAX_HEADER_LEN], pad_len(payload.len()));
    let len = header.encode(pad, &mut headers);
    [&headers[..len], payload, &[0; 3][..pad]].concat()
}

/// Builds an IP packet anew from its parsed values alone.
fn rebuild(ip: &[u8]) -> Vec<u8> {
    let (envelope, datagram) = Envelope::parse(ip).unwrap();
    let (header, payload) = Header::parse(&datagram[..datagram.len() - icrc::LEN]).unwrap();
    let packet = encode(&header, payload);
    let mut headers = [0; Envelope::MAX_LEN];
    let len = envelope.encode(packet.len() + icrc::LEN, &mut headers);
    [&headers[..len], &packet, &icrc::compute(&envelope, &packet)].concat()
}

#[test]
fn every_packet_of_rxe_is_rebuilt_byte_for_byte() {
    let mut opcodes = BTreeSet::new();
    for ip in from_rxe() {
        assert_eq!(rebuild(&ip), ip);
        opcodes.insert(common::roce_payload(&ip).unwrap()[0]);
    }
    let expected = (0x00..=0x14).filter(|op| ![0x03, 0x0b].contains(op)).chain([0x64, 0x65]);
    assert!(opcodes.is_superset(&expected.collect()), "{opcodes:x?}");
}

#[test]
fn one_flow_serves_packets_of_any_ends_and_lengths() {
    let mut flow = icrc::Flow::default();
    for ip in from_rxe() {
        let (envelope, datagram) = Envelope::parse(&ip).unwrap();
        let (packet, stored) = datagram.split_last_chunk().unwrap();
        for _fresh_then_remembered in 0..2 {
            assert_eq!(flow.compute(&envelope, packet), *stored);
        }
    }
}

#[test]
fn the_identification_is_recovered_from_any_guess() {
    let mut rng = Rng::with_seed(1);
    for ip in from_rxe() {
        let (envelope, datagram) = Envelope::parse(&ip).unwrap();
        for guess in [envelope.identification, 0, 0xffff, rng.u16(..)] {
            let identification = if envelope.is_ipv4() { guess } else { 0 };
            let mut seen = Envelope { identification, ..envelope };
            let packet = icrc::verify(&mut seen, datagram).unwrap();
            assert_eq!((seen, packet.len()), (envelope, datagram.len() - icrc::LEN));
        }
    }
}

#[test]
fn the_identification_is_recovered_at_every_length() {
    let (envelope, _) = Envelope::parse(&roce_packets("rxe-rping")[0]).unwrap();
    for len in (BTH_LEN..4200).chain([32_768, 65_000]) {
        let mut datagram = vec![len as u8; len];
        datagram.extend(icrc::compute(&envelope, &datagram));
        let mut seen = Envelope { identification: len as u16, ..envelope };
        assert!(icrc::verify(&mut seen, &datagram).is_some() && seen == envelope, "{len} bytes");
    }
}

#[test]
fn a_flipped_bit_is_noticed_except_in_the_congestion_marks() {
    for capture in ["rxe-rping", "rxe-rping-ipv6"] {
        for ip in roce_packets(capture) {
            let (envelope, datagram) = Envelope::parse(&ip).unwrap();
            for bit in 0..8 * datagram.len() {
                let mut damaged = datagram.to_vec();
                damaged[bit / 8] ^= 1 << (bit % 8);
                let passes = icrc::verify(&mut envelope.clone(), &damaged).is_some();
                assert_eq!(passes, bit / 8 == 4, "{capture}, bit {bit}");
            }
        }
    }
}

#[test]
fn routers_may_change_the_hop_limit_and_class_but_not_ports_or_addresses() {
    for capture in ["rxe-rping", "rxe-rping-ipv6"] {
        let packets = roce_packets(capture);
        let (sent, datagram) = Envelope::parse(&packets[0]).unwrap();
        let passes = |mut seen| icrc::verify(&mut seen, datagram).is_some();
        assert!(passes(Envelope { hop_limit: 1, traffic_class: 3, flow_label: 77, ..sent }));
        assert!(!passes(Envelope { source_port: sent.source_port ^ 1, ..sent }));
        assert!(!passes(Envelope { source: sent.destination, ..sent }));
    }
}

/// Each payload begins with the name of its case. Case 3 has the ICRC of a packet without DF; the
/// other wrong ones have that of another identification, which a socket cannot tell from a right one.
#[test]
fn wrong_icrcs_are_refused_or_give_another_identification() {
    let mut verdicts = Vec::new();
    for ip in roce_packets(FROM_SOCKETS) {
        let (envelope, datagram) = Envelope::parse(&ip).unwrap();
        let packet = &datagram[..datagram.len() - icrc::LEN];
        let (header, payload) = Header::parse(packet).unwrap();
        assert_eq!(encode(&header, payload), packet);
        let mut seen = envelope;
        let verdict = match icrc::verify(&mut seen, datagram) {
            None => "refused".to_owned(),
            Some(_) if seen == envelope => "right".to_owned(),
            Some(_) => format!("as {}", seen.identification),
        };
        let case = str::from_utf8(payload).unwrap().split(' ').next().unwrap();
        verdicts.push(format!("{case} {verdict}"));
    }
    assert_eq!(
        verdicts.join(", "),
        "1 right, 2 as 1, 3 refused, 4.0 right, 4.1 right, 4.2 right, \
         5.0 right, 5.1 as 0, 5.2 as 0, 6 as 0, 7 right"
    );
}

#[test]
fn a_congestion_notification_of_a_connectx_4_is_recognised() {
    let words: [u32; 15] = [
        0x45c2003c, 0x718c4000, 0x40119161, 0x0a001101, 0x0a001201, 0x000012b7, 0x00280000,
        0x8100ffff, 0x40000118, 0, 0, 0, 0, 0, 0x82fd002a,
    ];
    let ip = words.map(u32::to_be_bytes).concat();
    let (envelope, datagram) = Envelope::parse(&ip).unwrap();
    let mut headers = [0; Envelope::MAX_LEN];
    let len = envelope.encode(datagram.len(), &mut headers);
    assert_eq!(headers[..len], ip[..28]);
    let mut seen = Envelope { identification: 0, ..envelope };
    let packet = icrc::verify(&mut seen, datagram).unwrap();
    assert_eq!(seen.identification, 0x718c);
    assert_eq!(Header::parse(packet), Err(ParseError::CongestionNotification));
}

#[test]
fn a_grh_is_the_ip_header_and_reads_back() {
    for ip in from_rxe() {
        let (envelope, datagram) = Envelope::parse(&ip).unwrap();
        let grh = envelope.grh(datagram.len()).unwrap();
        let len = if envelope.is_ipv4() { 20 } else { GRH_LEN };
        assert_eq!(grh[GRH_LEN - len..], ip[..len]);
        let portless = Envelope { source_port: 0, destination_port: 0, ..envelope };
        assert_eq!(parse_grh(&grh), Some(portless));
    }
}

#[test]
fn exactly_the_opcodes_of_rc_uc_ud_and_xrc_parse() {
    let parses = |opcode| {
        let mut packet = [0; MAX_HEADER_LEN];
        packet[0] = opcode;
        Header::parse(&packet).is_ok_and(|(header, payload)| encode(&header, payload) == packet)
    };
    let rc = || (0..=0x14).chain(0x16..=0x17).chain(0x1c..=0x1d);
    let xrc = rc().map(|operation| 0xa0 | operation);
    let known: Vec<u8> = rc().chain(0x20..=0x2b).chain(0x64..=0x65).chain(xrc).collect();
    assert_eq!((0..=255).filter(|&opcode| parses(opcode)).collect::<Vec<_>>(), known);
}

#[test]
fn the_xrceth_and_the_feth_follow_the_bth() {
    use softverbs_wire::{Key, Psn, Qpn, Srqn};

    let reth = Reth { addr: 1, rkey: Key(2), len: 8 };
    let after_bth = |service, body| {
        let plain = Header::new(service, Qpn::new(9), Psn::new(0), body);
        encode(&Header { srq: Srqn::new(0x0a_0b0c), ..plain }, &[])[12..].to_vec()
    };
    let reth_bytes = [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 8].as_slice();
    let feth = Feth { global: false, persistent: true, whole_region: true };
    assert_eq!(
        after_bth(Service::Rc, Body::Flush { feth, reth }),
        [&[0, 0, 0, 0x12], reth_bytes].concat()
    );
    assert_eq!(
        after_bth(Service::Xrc, Body::AtomicWrite { reth, word: *b"one word" }),
        [&[0, 0x0a, 0x0b, 0x0c], reth_bytes, b"one word"].concat()
    );
}

#[test]
fn damaged_packets_never_panic_and_what_parses_survives_encoding() {
    let (packets, mut rng) = (from_rxe(), Rng::with_seed(2));
    let mut parsed = 0;
    for _ in 0..100_000 {
        let mut ip = packets[rng.usize(..packets.len())].clone();
        for _ in 0..rng.u8(1..6) {
            let at = rng.usize(..ip.len().min(90));
            ip[at] = rng.u8(..);
        }
        if rng.bool() {
            ip.truncate(rng.usize(..100));
        }
        ip.first_chunk().and_then(parse_grh);
        let (mut envelope, datagram) =
            Envelope::parse(&ip).unwrap_or((Envelope::default(), ip.get(28..).unwrap_or_default()));
        icrc::verify(&mut envelope, datagram);
        if let Ok((header, payload)) = Header::parse(datagram) {
            assert_eq!(Header::parse(&encode(&header, payload)), Ok((header, payload)));
            parsed += 1;
        }
    }
    assert!(parsed > 10_000);
}
