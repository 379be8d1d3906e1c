//! CM messages against those that Linux sent.

mod common;

use std::collections::BTreeSet;

use softverbs_wire::cm::{
    Error, IpHeader, Mad, Message, PortSpace, RejectReason, Rep, Req, SidrStatus, Subject,
};
use softverbs_wire::{Mtu, Psn, Qpn};

fn mads(capture: &str) -> Vec<Mad> {
    const BTH_AND_DETH: usize = 20;
    let packets = common::ip_packets(capture);
    let roce = packets.iter().filter_map(|ip| common::roce_payload(ip));
    roce.filter(|bth| bth[5..8] == [0, 0, 1])
        .map(|bth| Mad::parse(&bth[BTH_AND_DETH..bth.len() - 4]).unwrap().clone())
        .collect()
}

fn messages(capture: &str) -> Vec<Message> {
    mads(capture).iter().map(|mad| mad.message().unwrap()).collect()
}

fn handshake(capture: &str) -> (Req, Rep) {
    match &messages(capture)[..] {
        [Message::Req(req), Message::Rep(rep), ..] => (req.clone(), rep.clone()),
        other => panic!("{capture} begins with {other:?}"),
    }
}

fn encode_again(mad: &Mad) -> Mad {
    Mad::new(mad.transaction_id(), mad.message().unwrap())
        .with_attribute_modifier(mad.attribute_modifier())
}

#[test]
fn every_captured_message_encodes_to_the_same_bytes() {
    let mut seen = BTreeSet::new();
    for capture in common::captures() {
        for mad in mads(&capture) {
            assert_eq!(encode_again(&mad).bytes(), mad.bytes(), "{capture}: {mad:?}");
            seen.insert(mad.message().unwrap().name());
        }
    }
    let expected = ["DREP", "DREQ", "REJ", "REP", "REQ", "RTU", "SIDR_REP", "SIDR_REQ"];
    assert!(seen.is_superset(&expected.into()), "{seen:?}");
}

/// The captures leave many fields zero. This finds fields that overlap, or leave a gap.
#[test]
fn every_bit_is_in_one_field_or_reserved() {
    let template = *mads("rxe-rping")[0].bytes();
    let reserved_bits = [64, 9, 7, 4, 0, 8, 0, 16, 0, 79, 16];
    for (attribute, reserved) in (0x10..).zip(reserved_bits) {
        let mut lost = 0;
        for bit in 24 * 8..256 * 8 {
            let mut bytes = template;
            bytes[17] = attribute;
            bytes[24..].fill(0);
            bytes[bit / 8] = 0x80 >> (bit % 8);
            let again = encode_again(Mad::parse(&bytes).unwrap());
            if again.bytes() != &bytes {
                assert_eq!(again.bytes()[24..], [0; 232], "bit {bit} of {attribute:#x} moved");
                lost += 1;
            }
        }
        assert_eq!(lost, reserved, "attribute {attribute:#x}");
    }
}

#[test]
fn a_handshake_has_the_values_that_linux_chose() {
    let (req, rep) = handshake("rxe-rping");
    assert_eq!(req.service_id.port(), Some((PortSpace::Tcp, 7174)));
    assert_eq!((req.local_qpn, req.starting_psn), (Qpn::new(0x11), Psn::new(0x52521a)));
    assert_eq!((req.path_mtu, req.retry_count, req.max_cm_retries), (Some(Mtu::B1024), 7, 15));
    assert_eq!((req.local_cm_response_timeout, req.remote_cm_response_timeout), (20, 20));
    assert_eq!(req.primary.remote_gid.to_string(), "198.51.100.12");
    assert_eq!((req.primary.flow_label, req.primary.local_ack_timeout), (0x8331, 19));
    assert!(req.primary.is_present() && !req.alternate.is_present());
    assert_eq!((rep.remote_comm_id, rep.starting_psn), (req.local_comm_id, Psn::new(0x33039)));
    assert_eq!((rep.target_ack_delay, rep.rnr_retry_count), (15, 7));
    assert_eq!(rep.with_vendor_id(0x12_3456).vendor_id(), 0x12_3456);
}

#[test]
fn read_depths_describe_the_sender() {
    let (req, rep) = handshake("rxe-asymmetric-depths");
    assert_eq!((req.responder_resources, req.initiator_depth), (3, 7));
    assert_eq!((rep.responder_resources, rep.initiator_depth), (5, 2));
}

#[test]
fn ip_headers_name_the_ends_of_the_path() {
    for capture in ["rxe-rping", "rxe-rping-ipv6"] {
        let (req, _) = handshake(capture);
        let (header, rest) = IpHeader::parse(&req.private_data).unwrap();
        assert_eq!(header.source.ip(), req.primary.local_gid.ip());
        assert_eq!(header.destination, req.primary.remote_gid.ip());
        assert_eq!(rest.len(), 56);
        assert_eq!(header.encode(), req.private_data[..IpHeader::LEN]);
    }
    assert_eq!(IpHeader::parse(&[0; 92]), Err(Error::IpHeader));
    assert_eq!(IpHeader::parse(&[0, 0x40]), Err(Error::IpHeader));
}

#[test]
fn a_closed_port_and_a_datagram_service_answer() {
    let Message::Rej(rej) = &messages("rxe-closed-port")[1] else { panic!("no REJ") };
    assert_eq!((rej.reason, rej.subject), (RejectReason::INVALID_SERVICE_ID, Subject::REQ));
    let Message::SidrRep(rep) = &messages("rxe-ud-sidr")[1] else { panic!("no SIDR_REP") };
    assert_eq!((rep.status, rep.qkey), (SidrStatus::SUCCESS, 0x0123_4567));
}

#[test]
fn other_datagrams_are_refused_with_the_reason() {
    let good = *mads("rxe-rping")[0].bytes();
    assert_eq!(Mad::parse(&good[1..]), Err(Error::Length(255)));
    let with = |at: usize, value| {
        let mut bytes = good;
        bytes[at] = value;
        Mad::parse(&bytes).unwrap().message().unwrap_err()
    };
    assert_eq!(with(1, 3), Error::Class(3));
    assert_eq!(with(2, 1), Error::Version { base: 1, class: 1 });
    assert_eq!(with(3, 1), Error::Method(1));
    assert_eq!(with(17, 1), Error::Attribute(1));
}
