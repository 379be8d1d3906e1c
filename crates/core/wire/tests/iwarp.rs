//! MPA, DDP and RDMAP against the RFC's vectors and against what Linux's siw sends.

#[expect(dead_code, reason = "each test program uses a part")]
mod common;

use std::collections::BTreeMap;

use softverbs_wire::Key;
use softverbs_wire::iwarp::{
    AtomicRequest, AtomicResponse, Cause, Enhanced, Frame, FrameError, Framing, Header, Kind,
    MAX_ULPDU, Opcode, ReadRequest, Rtr, Terminate,
};

fn ulpdu(header: Header, payload: &[u8]) -> Vec<u8> {
    let mut ulpdu = vec![0; header.size() + payload.len()];
    header.write(&mut ulpdu).copy_from_slice(payload);
    ulpdu
}

fn seal(framing: &mut Framing, ulpdu: &[u8]) -> Vec<u8> {
    let mut fpdu = vec![0xee; framing.wire_len(ulpdu.len())];
    Framing::ulpdu(&mut fpdu, ulpdu.len()).copy_from_slice(ulpdu);
    framing.seal(&mut fpdu, ulpdu.len());
    fpdu
}

fn send_of_zeros(msn: u32, len: usize) -> Vec<u8> {
    ulpdu(Header::untagged(Opcode::Send, msn, 0, true), &vec![0; len])
}

#[test]
fn rfc_5044_figure_5() {
    let mut expected = [0; 0x34];
    expected[5..8].copy_from_slice(&[0x2a, 0x41, 0x43]);
    expected[0x13] = 1;
    expected[0x30..].copy_from_slice(&[0x52, 0x23, 0x99, 0x83]);
    assert_eq!(seal(&mut Framing::new(true, true), &send_of_zeros(1, 24)), expected);
    let opened = Framing::new(true, true).open(&mut expected);
    assert_eq!(opened, Ok(Some((&send_of_zeros(1, 24)[..], 0x34))));
}

#[test]
fn rfc_5044_figure_6() {
    let mut expected = [0; 0x34];
    expected[1..4].copy_from_slice(&[0x2a, 0x41, 0x43]);
    (expected[0xf], expected[0x17]) = (2, 0x14);
    expected[0x30..].copy_from_slice(&[0x84, 0x92, 0x58, 0x98]);
    let mut framing = Framing::new(true, true);
    assert_eq!(seal(&mut framing, &send_of_zeros(1, 464)).len(), 0x1ec);
    let mut receiver = framing;
    assert_eq!(seal(&mut framing, &send_of_zeros(2, 24)), expected);
    assert_eq!(receiver.open(&mut expected), Ok(Some((&send_of_zeros(2, 24)[..], 0x34))));
}

#[test]
fn markers_fall_every_512_bytes_and_point_at_their_fpdu() {
    let (mut sender, mut position) = (Framing::new(true, true), 0);
    for len in (0..1600).chain([MAX_ULPDU]) {
        let ulpdu: Vec<u8> = (0..len).map(|at| at as u8 | 1).collect();
        let mut receiver = sender;
        let mut fpdu = seal(&mut sender, &ulpdu);
        let (total, length_field) = (fpdu.len(), if position % 512 == 0 { 4 } else { 0 });
        for at in (0..total).filter(|at| (position + at) % 512 == 0) {
            assert_eq!(fpdu[at..at + 4], (at.saturating_sub(length_field) as u32).to_be_bytes());
        }
        assert_eq!(receiver.open(&mut fpdu[..total - 1]), Ok(None));
        assert_eq!(receiver.open(&mut fpdu), Ok(Some((&ulpdu[..], total))));
        position += total;
    }
}

#[test]
fn damaged_fpdus_are_refused() {
    let open = |crc, damage: fn(&mut [u8])| {
        let mut fpdu = seal(&mut Framing::new(crc, true), &send_of_zeros(1, 600));
        damage(&mut fpdu);
        Framing::new(crc, true).open(&mut fpdu).map(|opened| opened.is_some())
    };
    assert_eq!(open(true, |fpdu| fpdu[100] ^= 1), Err(Cause::CRC));
    assert_eq!(open(false, |fpdu| fpdu[515] ^= 4), Err(Cause::MARKER_OR_LENGTH));
    assert_eq!(open(true, |fpdu| fpdu[4] = 0xff), Err(Cause::MARKER_OR_LENGTH));
    // Reserved bits of a marker, and a CRC that was not agreed on, are not looked at.
    assert_eq!(open(false, |fpdu| (fpdu[512], fpdu[515]) = (9, fpdu[515] | 3)), Ok(true));
    assert_eq!(open(false, |fpdu| *fpdu.last_mut().unwrap() = 7), Ok(true));
}

#[test]
fn enhanced_words_have_the_layout_of_rfc_6581() {
    let enhanced = Enhanced { peer_to_peer: true, rtr: Rtr::SEND | Rtr::READ, ird: 3, ord: 0x107 };
    let frame = Frame {
        kind: Kind::Reply,
        revision: 2,
        markers: true,
        crc: true,
        reject: true,
        enhanced: Some(enhanced),
        private_data: b"no",
    };
    let bytes = b"MPA ID Rep Frame\xf0\x02\x00\x06\xc0\x03\x41\x07no";
    assert_eq!(frame.to_bytes(), bytes);
    assert_eq!(Frame::parse(Kind::Reply, bytes), Ok(frame));
    for len in 0..bytes.len() {
        let missing = if len < 20 { 20 - len } else { bytes.len() - len };
        assert_eq!(Frame::parse(Kind::Reply, &bytes[..len]), Err(FrameError::Incomplete(missing)));
    }
}

#[test]
fn bad_frames_are_refused_without_waiting_for_more() {
    let parse = |bytes| Frame::parse(Kind::Request, bytes).unwrap_err();
    assert_eq!(parse(b"G"), FrameError::Key);
    assert_eq!(parse(b"MPA ID Rep"), FrameError::Key);
    assert_eq!(parse(b"MPA ID Req Frame\x40\x03\x00\x00"), FrameError::Revision(3));
    assert_eq!(parse(b"MPA ID Req Frame\x40\x01\x02\x01"), FrameError::Length(513));
    assert_eq!(parse(b"MPA ID Req Frame\x50\x02\x00\x03"), FrameError::Length(3));
}

#[test]
fn every_opcode_has_its_code_and_queue() {
    let queues = [None, Some(1), None, Some(0), Some(0), Some(0), Some(0), Some(2)];
    let queues = queues.into_iter().chain([Some(0), Some(0), Some(1), Some(3)]);
    for (code, (opcode, queue)) in (0..).zip(Opcode::ALL.into_iter().zip(queues)) {
        let header = match queue {
            Some(_) => Header::untagged(opcode, 5, 6, false),
            None => Header::tagged(opcode, Key(5), 6, false),
        };
        let bytes = ulpdu(header, b"x");
        assert_eq!(bytes[1], 0x40 + code);
        assert!(queue.is_none_or(|queue| bytes[9] == queue));
        assert_eq!(Header::parse(&bytes), Ok((header, &b"x"[..])));
        assert!((0..header.size()).all(|len| Header::parse(&bytes[..len]).is_err()));
    }
    assert_eq!((size_of::<AtomicRequest>(), size_of::<AtomicResponse>()), (52, 12));
}

#[test]
fn bad_headers_name_their_cause() {
    let cases = [
        (0, 0x42, Cause::UNTAGGED_VERSION),
        (0, 0xc0, Cause::TAGGED_VERSION),
        (0, 0xc1, Cause::OPCODE),
        (1, 0x83, Cause::RDMAP_VERSION),
        (1, 0x4c, Cause::OPCODE),
        (9, 1, Cause::OPCODE),
        (9, 4, Cause::QUEUE),
    ];
    for (at, value, cause) in cases {
        let mut bytes = send_of_zeros(1, 0);
        bytes[at] = value;
        assert_eq!(Header::parse(&bytes), Err(cause));
    }
}

#[test]
fn a_terminate_carries_the_headers_at_fault() {
    let header = Header::untagged(Opcode::ReadRequest, 9, 0, true);
    let read = ulpdu(header, ReadRequest { len: 64.into(), ..ReadRequest::default() }.bytes());
    let payload = Terminate::payload(Cause::BOUNDS, &read);
    assert_eq!(payload, [&[0x01, 0x01, 0xe0, 0, 0, 46][..], &read].concat());
    let parsed = Terminate { cause: Cause::BOUNDS, culprit: Some(header) };
    assert_eq!(Terminate::parse(&payload), Some(parsed));
    assert_eq!(Terminate::payload(Cause::CRC, &[]), [0x20, 2, 0, 0]);
}

/// Each direction of each TCP connection in a capture, which has no loss or reordering.
fn streams(capture: &str) -> Vec<Vec<u8>> {
    let mut streams = BTreeMap::<_, Vec<u8>>::new();
    for ip in common::ip_packets(capture).iter().filter(|ip| ip[0] == 0x45 && ip[9] == 6) {
        let tcp = &ip[20..];
        let payload = &tcp[usize::from(tcp[12] >> 4) * 4..];
        streams.entry(tcp[..4].to_vec()).or_default().extend(payload);
    }
    streams.into_values().filter(|stream| !stream.is_empty()).collect()
}

/// Parses a stream from siw, checks that it encodes to the same bytes, and returns its segments.
fn segments(mut stream: Vec<u8>) -> Vec<(Header, Vec<u8>)> {
    let frame = Frame::parse(Kind::Request, &stream).or(Frame::parse(Kind::Reply, &stream));
    let (original, mut encoded) = (stream.clone(), frame.unwrap().to_bytes());
    let (mut framing, mut segments) = (Framing::new(false, false), Vec::new());
    while let Some((bytes, _)) = framing.open(&mut stream[encoded.len()..]).unwrap() {
        let (header, payload) = Header::parse(bytes).unwrap();
        encoded.extend(seal(&mut framing, &ulpdu(header, payload)));
        segments.push((header, payload.to_vec()));
    }
    assert_eq!(encoded, original);
    segments
}

#[test]
fn siw_traffic_encodes_to_the_same_bytes() {
    let captures = common::captures().into_iter().filter(|name| name.starts_with("siw-"));
    let all: Vec<_> = captures.flat_map(|name| streams(&name)).flat_map(segments).collect();
    for opcode in [Opcode::Write, Opcode::ReadRequest, Opcode::ReadResponse, Opcode::Send] {
        assert!(all.iter().any(|(header, _)| header.opcode == opcode), "{opcode:?}");
    }
    let reads = all.iter().filter(|(header, _)| header.opcode == Opcode::ReadRequest);
    let lengths: Vec<_> = reads.map(|(_, read)| ReadRequest::parse(read).unwrap().len).collect();
    assert!(lengths.contains(&3001.into()), "{lengths:?}");
}

#[test]
fn siws_reversed_terminate_is_understood() {
    let mut all = streams("siw-terminate").into_iter().flat_map(segments);
    let (_, payload) = all.find(|(header, _)| header.opcode == Opcode::Terminate).unwrap();
    let terminate = Terminate::parse(&payload).unwrap();
    assert_eq!(terminate.cause, Cause::STAG);
    assert_eq!(terminate.culprit.unwrap().opcode, Opcode::ReadRequest);
}
