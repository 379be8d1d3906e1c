//! The fuzz target: any packets, given to the built-in agents and to a port that has agents of its own.

use std::time::Duration;

use softverbs_proto::time::Time;

use crate::attributes::{administration, directed, id, member_record, rmpp, service_record};
use crate::layer::{Address, Layer, Registration, Sending};
use crate::mad::{Class, Mad, Method};
use crate::packet::Packet;
use crate::subnet::{EndPort, Link, Subnet};
use crate::{agents, route};

/// Three hosts with the LIDs 4, 8 and 12 and an LMC of 1, and a fourth whose link is down.
pub fn subnet() -> Subnet {
    let port = |number: u16| EndPort {
        node_guid: number.into(),
        description: format!("node{number}"),
        port_count: 1,
        number: 1,
        guid: number.into(),
        prefix: 0xfe80 << 48,
        lid: 4 * number,
        lmc: 1,
        sm_lid: 0xbfff,
        is_active: number < 4,
        physical_state: 5,
        link: Link { width: 2, speed: 32, mbps: 100_000, mtu: 5 },
        pkeys: vec![if number == 1 { 0xffff } else { 0x7fff }, 0x8000 | number.div_ceil(2)],
        ..EndPort::default()
    };
    Subnet::new(&port(1), 9, "switch".into(), (1..=4).map(|number| Some(port(number))).collect())
}

pub fn run(bytes: &[u8]) {
    let (subnet, mut layer, mut now) = (subnet(), Layer::new(0), Time::default());
    let server = Registration {
        qpn: 1,
        class: 3,
        class_version: 2,
        methods: !0,
        rmpp_version: 1,
        ..Registration::default()
    };
    let agent = layer.register(server).expect("the registration is valid");
    let peer = Address { lid: 8, qpn: 1, ..Address::default() };
    let mut long =
        Mad::request(Class::ADMINISTRATION, Method::GET_TABLE, id::NODE_RECORD, 0).0.repeat(3);
    rmpp::IS_ACTIVE.set(&mut long, true);
    let sending =
        Sending { to: peer, timeout: Duration::from_secs(1), retries: 1, context: Vec::new() };
    layer.send(agent, &long, sending, now).expect("the message is valid");

    for bytes in bytes.chunks(packet(&Mad::padded(&[])).len()) {
        let Some(packet) = Packet::parse(bytes) else { continue };
        assert_eq!(Packet::parse(&packet.encode()).as_ref(), Some(&packet));
        let ports = subnet.cables[0].as_slice();
        let mad = &packet.mad;
        let answers =
            [agents::answer_as_adapter(mad, ports, 1), agents::answer_as_switch(mad, &subnet, 1)];
        for answer in answers.iter().flatten().map(agents::Answer::mad) {
            assert!(answer.is_response() && !mad.is_response());
            assert_eq!((answer.class(), answer.transaction()), (mad.class(), mad.transaction()));
        }
        let _ = (
            mad.may_leave_by(1),
            route::follow_directed_route(&mut mad.clone(), &subnet, 1, packet.dlid),
        );
        layer.receive(peer, mad, now);
        now = now + Duration::from_millis(300);
        layer.on_timer(now);
        while layer.next_output().is_some() {}
    }
}

fn packet(mad: &Mad) -> Vec<u8> {
    let (qp, mad) = ((!mad.class().is_subnet_management()).into(), mad.clone());
    Packet {
        slid: 4,
        dlid: 8,
        pkey: 0xffff,
        sl: 0,
        source_qp: qp,
        destination_qp: qp,
        global: None,
        mad,
    }
    .encode()
}

/// A request for each attribute of each class, updates of the SA, and the steps of RMPP.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut mads = Vec::new();
    for attribute in (0x10..=0x20).chain(0x30..=0x38).chain([id::CLASS_PORT_INFO]) {
        for class in [Class::SUBNET, Class::DIRECTED, Class::PERFORMANCE, Class::ADMINISTRATION] {
            let other =
                if class == Class::ADMINISTRATION { Method::GET_TABLE } else { Method::SET };
            mads.extend(
                [Method::GET, other].map(|method| Mad::request(class, method, attribute, 0)),
            );
        }
    }
    for smp in mads.iter_mut().filter(|mad| mad.class() == Class::DIRECTED) {
        directed::HOP_COUNT.set(&mut smp.0, 2_u8);
        [directed::SLID, directed::DLID]
            .iter()
            .for_each(|lid| lid.set(&mut smp.0, route::PERMISSIVE_LID));
        smp.0[129..131].copy_from_slice(&[1, 2]);
    }
    let (gid, mut join, mut service) =
        (subnet().cables[0].as_ref().map_or(0, EndPort::gid), [0; 52], [0; 112]);
    member_record::PORT_GID.set(&mut join, gid);
    member_record::P_KEY.set(&mut join, 0xffff_u16);
    member_record::JOIN_STATE.set(&mut join, 1_u8);
    service_record::GID.set(&mut service, gid);
    for (attribute, record, mask) in
        [(id::MEMBER_RECORD, &join[..], 0x130c7_u32), (id::SERVICE_RECORD, &service, 7)]
    {
        for method in [Method::SET, Method::DELETE] {
            let mut mad =
                Mad::request(Class::ADMINISTRATION, method, attribute, 0).with_data(record);
            administration::COMPONENTS.set(&mut mad.0, mask);
            mads.push(mad);
        }
    }
    // Each has its method, type, flags, segment, and length or window.
    let step = |(method, kind, flags, segment, length): (u8, u8, u8, u8, u8)| {
        let mut mad = Mad::request(Class::ADMINISTRATION, Method(method), id::NODE_RECORD, 0);
        mad.0[11] = 1;
        mad.0[24..36].copy_from_slice(&[1, kind, flags, 0, 0, 0, 0, segment, 0, 0, 0, length]);
        packet(&mad)
    };
    let exchange =
        [(0x92, 2, 1, 1, 9), (0x92, 2, 1, 4, 9), (0x92, 1, 3, 1, 0), (0x92, 1, 5, 2, 40)];
    let request =
        [(0x12, 1, 3, 1, 0), (0x12, 1, 1, 2, 0), (0x12, 1, 5, 3, 220), (0x12, 4, 1, 0, 0)];
    let conversations = [exchange, request].map(|steps| steps.map(step).concat());
    mads.iter().map(packet).chain(conversations.iter().cycle().take(40).cloned()).collect()
}
