//! The formats against bytes written out from their specifications, and against themselves.

use std::net::Ipv4Addr;

use softverbs::Qpn;
use zerocopy::IntoBytes;

use super::icmp::{IcmpError, report};
use super::ip::{Segments, set_length as seal, set_word, word};
use super::link::{CONNECTED_FRAME, UdQp, encapsulation};
use super::offload::Offload;
use super::*;

const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;
const OFFSET: u16 = 0x1fff;

mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const TCP: u8 = 6;
    pub const FRAGMENT: u8 = 44;
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn link() -> LinkAddress {
    let ud_qp = UdQp { qpn: Qpn(0x01_0203), gid: address("192.0.2.1") };
    LinkAddress { ud_qp, takes_connections: true }
}

const LINK: [u8; 20] = [0x80, 1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1];

fn ipv4(protocol: u8, flags: u16, options: &[u8], payload: &[u8]) -> Vec<u8> {
    let start = [0x45 + options.len() as u8 / 4, 0, 0, 0, 0, 7, 0, 0, 64, protocol, 0, 0];
    let mut header = [&start[..], &[10, 0, 0, 1, 10, 0, 0, 2], options].concat();
    set_word(&mut header, 6, flags);
    seal(&mut header, 20 + options.len() + payload.len());
    [&header, payload].concat()
}

fn ipv6(protocol: u8, payload: &[u8]) -> Vec<u8> {
    let mut header = [&[0x60, 0, 0, 0, 0, 0, protocol, 64][..], &[0xfd; 16], &[0xfc; 16]].concat();
    seal(&mut header, 40 + payload.len());
    [&header, payload].concat()
}

fn data(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn pieces(packet: &[u8], mtu: usize) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    split::split(&Packet::parse(packet).unwrap(), mtu, 99, |it| all.push(it.concat())).unwrap();
    assert!(all.iter().all(|it| it.len() <= mtu && Packet::parse(it).unwrap().bytes == &it[..]));
    all
}

/// A TCP segment with FIN, PSH, ACK and CWR, whose sequence numbers wrap.
fn tcp(wrap: impl Fn(&[u8]) -> Vec<u8>, options: [u8; 4]) -> Vec<u8> {
    let header = [0, 1, 0, 2, 0xff, 0xff, 0xff, 0, 0, 0, 0, 1, 0x60, 0x99, 1, 0, 0, 0, 0, 0];
    let mut segment = [&header[..], &options, &data(1201)].concat();
    let sum = Packet::parse(&wrap(&segment)).unwrap().transport_checksum(&[], &segment);
    set_word(&mut segment, 16, sum);
    wrap(&segment)
}

#[test]
fn the_checksum_is_that_of_rfc_1071() {
    assert_eq!(ip::checksum(&[&[0x00, 0x01, 0xf2, 0x03], &[0xf4, 0xf5, 0xf6, 0xf7]]), !0xddf2);
}

#[test]
fn the_checksum_is_right_at_every_length() {
    for bytes in (0..70).chain([65_535]).flat_map(|len| [data(len), vec![0xff; len]]) {
        let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&bytes);
        assert_eq!(ip::checksum(&[&bytes]), u16::from_be(sum.ones_complement()));
    }
}

#[test]
fn connections_have_the_service_id_and_private_data_of_linux() {
    assert_eq!(link().ud_qp.service_id(), 0x1000_0000_0001_0203);
    let private = PrivateData { qpn: Qpn(0x01_0203), receive_size: CONNECTED_FRAME as u32 };
    assert_eq!(private.to_bytes(), [0, 1, 2, 3, 0, 0, 0xff, 0xf4]);
    assert_eq!(PrivateData::parse(&[0xff, 1, 2, 3, 0, 0, 0xff, 0xf4, 0, 0]), Ok(private));
    assert_eq!(PrivateData::parse(&[0, 1, 2, 3, 0, 0, 0, 4]), Err(Malformed));
}

#[test]
fn an_arp_request_is_laid_out_as_specified() {
    let (sender, target) = (address("10.0.0.1"), address("10.0.0.2"));
    let head = [8, 6, 0, 0, 0, 32, 8, 0, 20, 4, 0, 1];
    let frame = [&head[..], &LINK, &[10, 0, 0, 1], &[0; 20], &[10, 0, 0, 2]].concat();
    assert_eq!(request(link(), sender, target, false), frame);
    let expected = Resolution::Request { target, sender, link: Some(link()) };
    assert!(matches!(Frame::parse(&frame), Ok(Frame::Resolution(it)) if it == expected));
}

#[test]
fn a_solicitation_has_the_padded_option_and_the_solicited_group() {
    let frame = request(link(), address("fd00::1"), address("fd00::1234:5678"), false);
    assert_eq!(frame[..4], [0x86, 0xdd, 0, 0]);
    assert_eq!(Packet::parse(&frame[4..]).unwrap().destination, address("ff02::1:ff34:5678"));
    assert_eq!(frame[4 + 40 + 24..], [&[1, 3, 0, 0][..], &LINK].concat());
}

#[test]
fn replies_say_what_they_were_given() {
    for (owner, asker) in [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")] {
        let (owner, asker) = (address(owner), address(asker));
        let frame = reply(link(), owner, Some((link(), asker)));
        let expected =
            Resolution::Reply { owner, link: Some(link()), to: Some(asker), overrides: true };
        assert!(matches!(Frame::parse(&frame), Ok(Frame::Resolution(it)) if it == expected));
        assert!((0..frame.len()).all(|len| Frame::parse(&frame[..len]).is_err()));
    }
}

#[test]
fn ipv4_fragments_of_fragments_join_up() {
    // Record Route is not copied, and Router Alert is.
    let (options, payload) = ([7, 3, 4, 1, 0x94, 4, 0, 0], data(5001));
    let packet = ipv4(17, DONT_FRAGMENT, &options, &payload);
    let all: Vec<_> = pieces(&packet, 2044).iter().flat_map(|it| pieces(it, 508)).collect();
    let mut joined = Vec::new();
    for (index, piece) in all.iter().enumerate() {
        let more = if index + 1 < all.len() { MORE_FRAGMENTS } else { 0 };
        assert_eq!((word(piece, 4), word(piece, 6) & !OFFSET), (99, more));
        assert_eq!(usize::from(word(piece, 6) & OFFSET) * 8, joined.len());
        assert_eq!(piece[20..28], if index == 0 { options } else { [1, 1, 1, 1, 0x94, 4, 0, 0] });
        joined.extend_from_slice(&piece[28..]);
    }
    assert_eq!(joined, payload);
}

#[test]
fn ipv6_fragments_of_fragments_repeat_the_hop_by_hop_header() {
    let payload = data(5001);
    let packet = ipv6(protocol::HOP_BY_HOP, &[&[17, 0, 1, 4, 0, 0, 0, 0][..], &payload].concat());
    let all: Vec<_> = pieces(&packet, 1280).iter().flat_map(|it| pieces(it, 1020)).collect();
    let mut joined = Vec::new();
    for (index, piece) in all.iter().enumerate() {
        assert_eq!([piece[6], piece[40], piece[48], piece[55]], [0, protocol::FRAGMENT, 17, 99]);
        assert_eq!(word(piece, 50), joined.len() as u16 | u16::from(index + 1 < all.len()));
        joined.extend_from_slice(&piece[56..]);
    }
    assert_eq!(joined, payload);
}

#[test]
fn tcp_is_cut_into_segments_unless_it_is_signed() {
    let wrap = |segment: &[u8]| ipv6(protocol::TCP, segment);
    let mut joined = Vec::new();
    for (piece, flags) in pieces(&tcp(wrap, [1; 4]), 508).iter().zip([0x90, 0x10, 0x19]) {
        let packet = Packet::parse(piece).unwrap();
        let segment = packet.payload();
        assert_eq!((packet.transport_checksum(&[], segment), segment[13]), (0, flags));
        assert_eq!(segment[4..8], 0xffff_ff00_u32.wrapping_add(joined.len() as u32).to_be_bytes());
        joined.extend_from_slice(&segment[24..]);
    }
    assert_eq!(joined, data(1201));
    assert_eq!(pieces(&tcp(wrap, [29, 4, 0, 0]), 508)[0][6], protocol::FRAGMENT);
}

/// What the host hands over for 5,000 bytes of TCP with ACK and PSH, in segments of 900.
fn offloaded(is_ipv4: bool) -> (Offload, Vec<u8>) {
    let header = [0, 1, 0, 2, 0xff, 0xff, 0xff, 0, 0, 0, 0, 1, 0x60, 0x18, 1, 0, 0, 0, 0, 0];
    let segment = [&header[..], &[1; 4], &data(5000)].concat();
    let mut bytes = if is_ipv4 {
        ipv4(protocol::TCP, DONT_FRAGMENT, &[], &segment)
    } else {
        ipv6(protocol::TCP, &segment)
    };
    let tcp_at = bytes.len() - segment.len();
    let sum = !Packet::parse(&bytes).unwrap().transport_checksum(&[], &vec![0; segment.len()]);
    set_word(&mut bytes, tcp_at + 16, sum);
    (Offload::of_segments(is_ipv4, Segments { tcp_at, data_at: tcp_at + 24, data_len: 900 }), bytes)
}

fn cut((offload, mut bytes): (Offload, Vec<u8>), mtu: usize) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    split::split(&offload.complete(&mut bytes).unwrap(), mtu, 0, |it| all.push(it.concat()))
        .unwrap();
    for piece in &all {
        let packet = Packet::parse(piece).unwrap();
        assert!(piece.len() <= mtu && packet.transport_checksum(&[], packet.payload()) == 0);
    }
    all
}

fn coalesce(packets: &[Vec<u8>]) -> Vec<(Offload, Vec<u8>)> {
    let (mut coalescer, mut all) = (coalesce::Coalescer::default(), Vec::new());
    let mut deliver = |offload, bytes: &[u8], _| all.push((offload, bytes.to_vec()));
    packets.iter().for_each(|it| coalescer.push(&Packet::parse(it).unwrap(), &mut deliver));
    coalescer.flush(deliver);
    all
}

#[test]
fn what_is_cut_for_the_link_is_joined_as_the_host_gave_it() {
    for whole in [true, false].map(offloaded) {
        let segments = cut(whole.clone(), 1020);
        assert_eq!((segments.len(), coalesce(&segments)), (6, vec![whole.clone()]));
        assert_eq!(coalesce(&cut(whole.clone(), 508))[0].1, whole.1);
    }
}

#[test]
fn joining_loses_no_difference_between_segments() {
    for is_ipv4 in [true, false] {
        let (segments, tcp_at) = (cut(offloaded(is_ipv4), 1020), if is_ipv4 { 20 } else { 40 });
        for (at, bit, has_checksum) in
            (0..tcp_at + 30).flat_map(|at| [(at, 1, true), (at, 8, true), (at, 1, false)])
        {
            let mut sent = segments.clone();
            let changed = &mut sent[2];
            changed[at] ^= bit;
            let len = changed.len();
            seal(&mut changed[..tcp_at], len);
            set_word(changed, tcp_at + 16, 0);
            let Ok(packet) = Packet::parse(changed) else { continue };
            let sum = packet.transport_checksum(&[], packet.payload());
            set_word(changed, tcp_at + 16, sum ^ u16::from(!has_checksum));
            let again = coalesce(&sent)
                .into_iter()
                .flat_map(|it| if it.0 == Offload::default() { vec![it.1] } else { cut(it, 1020) });
            assert!(again.eq(sent), "byte {at}");
        }
    }
}

#[test]
fn a_packet_of_one_segment_gets_its_checksum() {
    let (_, mut bytes) = offloaded(true);
    let offload = Offload::of_segments(true, Segments { tcp_at: 20, data_at: 44, data_len: 5000 });
    let packet = offload.complete(&mut bytes).unwrap();
    assert!(packet.segments.is_none() && packet.transport_checksum(&[], packet.payload()) == 0);
}

#[test]
fn errors_quote_their_packet_and_are_never_about_errors() {
    let ask =
        |packet: &[u8]| report(&Packet::parse(packet).unwrap(), IcmpError::TooBig { mtu: 2044 });
    let packet = ipv4(17, 0, &[], &data(3000));
    let error = ask(&packet).unwrap();
    assert_eq!(Packet::parse(&error).unwrap().destination, Ipv4Addr::new(10, 0, 0, 1));
    assert_eq!((&error[20..22], word(&error, 26)), (&[3, 4][..], 2044));
    assert_eq!((ip::checksum(&[&error[20..]]), &error[28..]), (0, &packet[..548]));
    let error6 = ask(&ipv6(17, &data(3000))).unwrap();
    assert_eq!((error6.len(), error6[40], word(&error6, 46)), (1280, 2, 2044));
    let later6 = ipv6(protocol::FRAGMENT, &[17, 0, 0, 8, 0, 0, 0, 1, 0]);
    for exempt in [error, error6, ipv4(17, 1, &[], &data(8)), later6] {
        assert_eq!(ask(&exempt), None);
    }
}

#[test]
fn damaged_frames_never_make_it_panic() {
    let framed = |kind: EtherType, packet: Vec<u8>| [&encapsulation(kind)[..], &packet].concat();
    let chain = [[43, 0, 1, 4, 0, 0, 0, 0], [44, 0, 0, 0, 0, 0, 0, 0], [58, 0, 0, 1, 0, 0, 0, 1]];
    let samples = [
        request(link(), address("10.0.0.1"), address("10.0.0.2"), false),
        reply(link(), address("fd00::1"), None),
        framed(EtherType::IPV4, ipv4(1, 0, &[7, 3, 4, 0], &data(300))),
        framed(EtherType::IPV4, tcp(|it| ipv4(protocol::TCP, 0, &[], it), [1; 4])),
        framed(EtherType::IPV6, ipv6(0, &[chain.as_flattened(), &data(300)].concat())),
        [offloaded(true).0.as_bytes(), &offloaded(true).1].concat(),
    ];
    let mut random = fastrand::Rng::with_seed(4391);
    for _ in 0..50_000 {
        let mut frame = random.choice(&samples).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..frame.len().min(96));
            frame[at] = random.u8(..);
        }
        // Damage that a checksum reveals would reach little code.
        if let [8, 0, _, _, first @ 0x45..=0x4f, ..] = frame[..]
            && frame.len() > 64
        {
            let len = random.usize(20..=frame.len() - 4);
            seal(&mut frame[4..][..usize::from(first & 0xf) * 4], len);
        }
        crate::fuzz(&frame);
    }
}
