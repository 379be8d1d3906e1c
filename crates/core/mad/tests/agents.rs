//! The built-in agents, on a small subnet.

use softverbs_mad::agents::{Answer, answer_as_switch};
use softverbs_mad::attributes::{
    administration, directed, id, member_record as member, path_record as path,
};
use softverbs_mad::fuzz::subnet;
use softverbs_mad::{
    Change, Class, Destination, Field, Mad, Method, Status, Subnet, follow_directed_route,
};

fn gid(host: u128) -> u128 {
    0xfe80 << 112 | host
}

fn ask(subnet: &Subnet, method: Method, attribute: u16, components: &[(Field, u128)]) -> Answer {
    let mut record = [0; 200];
    components.iter().for_each(|&(field, value)| field.set(&mut record, value));
    let mut request = Mad::request(Class::ADMINISTRATION, method, attribute, 0).with_data(&record);
    let mask: u64 = components.iter().map(|it| it.0.component()).sum();
    administration::COMPONENTS.set(&mut request.0, mask);
    answer_as_switch(&request, subnet, 1).unwrap()
}

/// These fields of each path that is found.
fn paths<const N: usize>(components: &[(Field, u128)], fields: [Field; N]) -> Vec<[u128; N]> {
    let table = ask(&subnet(), Method::GET_TABLE, id::PATH_RECORD, components).message;
    table[administration::LEN..]
        .chunks(path::LEN)
        .map(|it| fields.map(|field| field.get(it)))
        .collect()
}

#[test]
fn a_path_needs_a_link_and_a_partition_with_a_full_member() {
    let pkeys = |from, to| paths(&[(path::SLID, from), (path::DLID, to)], [path::P_KEY]);
    assert_eq!(pkeys(4, 8), [[0xffff]]);
    assert_eq!(pkeys(8, 4), [[0x7fff]]);
    assert_eq!(pkeys(8, 8), [[0x8001]]);
    assert!(pkeys(8, 12).is_empty() && pkeys(4, 16).is_empty());
    let within =
        |pkey| paths(&[(path::SLID, 4), (path::DLID, 8), (path::P_KEY, pkey)], [path::P_KEY]);
    assert_eq!((within(1), within(0x8002)), (vec![[0x8001]], vec![]));
}

#[test]
fn each_lid_of_a_port_has_a_path() {
    let (ends, lids) = ([(path::SGID, gid(1)), (path::DGID, gid(2))], [path::SLID, path::DLID]);
    assert_eq!(paths(&ends, lids), [[4, 8], [5, 9]]);
    assert_eq!(paths(&[ends[0], ends[1], (path::PATH_COUNT, 1)], lids), [[4, 8]]);
    assert_eq!(paths(&[ends[0], (path::DLID, 9)], lids), [[4, 9], [5, 9]]);
}

#[test]
fn selectors_choose_the_mtu_and_the_rate() {
    let chosen = |[selector, field]: [Field; 2], how, value| {
        paths(&[(path::SLID, 4), (path::DLID, 8), (selector, how), (field, value)], [field])
    };
    let (mtu, rate) = ([path::MTU_SELECTOR, path::MTU], [path::RATE_SELECTOR, path::RATE]);
    assert_eq!([0, 1, 2, 3].map(|how| chosen(mtu, how, 3)[0][0]), [5, 2, 3, 5]);
    // The codes of 40, 100 and 30 Gbit/s are 7, 16 and 4.
    assert_eq!([0, 1, 2].map(|how| chosen(rate, how, 7)[0][0]), [16, 4, 7]);
    assert!(chosen(mtu, 0, 5).is_empty() && chosen(rate, 0, 16).is_empty());
}

#[test]
fn the_first_member_creates_a_group_and_later_ones_must_agree() {
    let mut subnet = subnet();
    let of = |host, state| {
        vec![
            (member::MGID, 0xff12 << 112 | 7),
            (member::PORT_GID, gid(host)),
            (member::JOIN_STATE, state),
        ]
    };
    let values = [
        (member::Q_KEY, 9),
        (member::P_KEY, 0x8001),
        (member::SL, 0),
        (member::FLOW_LABEL, 0),
        (member::TRAFFIC_CLASS, 0),
    ];
    let status = |subnet: &Subnet, method, components: &[_]| {
        ask(subnet, method, id::MEMBER_RECORD, components).mad().status()
    };
    assert_eq!(status(&subnet, Method::SET, &of(1, 1)), Status::INSUFFICIENT_COMPONENTS);
    assert_eq!(
        status(&subnet, Method::SET, &[&of(1, 2), &values[..]].concat()),
        Status::INVALID_REQUEST
    );
    let created = ask(&subnet, Method::SET, id::MEMBER_RECORD, &[&of(1, 1), &values[..]].concat());
    let [(1, Change::Membership(record))] = &created.changes[..] else { panic!("{created:?}") };
    subnet.cables[0].as_mut().unwrap().memberships.push(record.clone());

    let joined = ask(&subnet, Method::SET, id::MEMBER_RECORD, &of(2, 1)).mad();
    assert_eq!(member::Q_KEY.get(joined.data()), 9);
    assert!(
        member::MLID.get(record) >= 0xc000
            && member::MLID.get(joined.data()) == member::MLID.get(record)
    );
    assert_eq!(
        status(&subnet, Method::SET, &[of(2, 1), vec![(member::Q_KEY, 8)]].concat()),
        Status::INVALID_REQUEST
    );
    assert_eq!(
        status(&subnet, Method::SET, &of(3, 1)),
        Status::INVALID_REQUEST,
        "it is in another partition"
    );
    assert_eq!(status(&subnet, Method::SET, &of(4, 1)), Status::INVALID_GID, "its link is down");
    assert_eq!(
        [1, 2].map(|host| status(&subnet, Method::DELETE, &of(host, 1))),
        [Status::OK, Status::INVALID_REQUEST]
    );
}

#[test]
fn a_directed_route_ends_at_a_dead_link_or_an_adapter() {
    let follow = |ports: &[u8], slid: u16, dlid| {
        let mut smp = Mad::request(Class::DIRECTED, Method::GET, id::NODE_INFO, 0);
        directed::HOP_COUNT.set(&mut smp.0, ports.len() as u8);
        directed::SLID.set(&mut smp.0, slid);
        directed::DLID.set(&mut smp.0, 0xffff_u16);
        smp.0[129..][..ports.len()].copy_from_slice(ports);
        follow_directed_route(&mut smp, &subnet(), 2, dlid)
            .map(|end| (end, [smp.0[193], smp.0[194]]))
    };
    assert_eq!(follow(&[1], 0xffff, 0xffff), Some((Destination::Switch, [2, 0])));
    assert_eq!(follow(&[1, 3], 0xffff, 0xffff), Some((Destination::Lid(12), [2, 1])));
    assert_eq!(follow(&[3], 8, 0xbfff), Some((Destination::Lid(12), [1, 0])));
    assert_eq!(follow(&[], 8, 12), Some((Destination::Lid(12), [0, 0])));
    for ports in [&[1, 4][..], &[1, 5], &[1, 0], &[1, 3, 1]] {
        assert_eq!(follow(ports, 0xffff, 0xffff), None);
    }
}
