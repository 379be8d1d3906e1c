//! Multicast groups and their members (IBTA 15.2.5.17).

use std::collections::BTreeMap;

use super::query::{EXACTLY, Query, rate_of, rates_up_to};
use crate::Field;
use crate::agents::sma::PACKET_LIFE;
use crate::attributes::member_record::{self, *};
use crate::field::record;
use crate::mad::Status;
use crate::subnet::{Change, EndPort, Subnet};

const FULL_MEMBER: u128 = 0b0001;
/// Full members, and those that only send but keep the group in being as full members do.
const CREATORS: u128 = 0b1001;
const LINK_LOCAL: u128 = 2;
/// The Q_Keys of IPoIB's groups, and of those that rdma_cm joins.
const IPOIB_QKEY: u32 = 0x0b1b;
const RDMA_CM_QKEY: u32 = 0x0123_4567;
/// The signatures in an MGID: of IPoIB's groups for IPv4 and IPv6, and of one that the SA has chosen.
const IPOIB_SIGNATURES: [u128; 2] = [0x401b, 0x601b];
const SA_SIGNATURE: u128 = 0xa01b;
/// What sets rdma_cm's groups apart from IPoIB's.
const RDMA_CM_MARK: u128 = 1 << 64;
const NEEDED_TO_CREATE: [Field; 5] = [Q_KEY, P_KEY, SL, FLOW_LABEL, TRAFFIC_CLASS];
const SELECTED: [[Field; 2]; 3] =
    [[MTU_SELECTOR, MTU], [RATE_SELECTOR, RATE], [LIFE_SELECTOR, LIFE]];

pub fn is_multicast(gid: u128) -> bool {
    gid >> 120 == 0xff
}

/// The record of a group with no member, whose values hold unless its creator gives others.
fn default_group(subnet: &Subnet, mgid: u128) -> Vec<u8> {
    let is_for_ip = IPOIB_SIGNATURES.contains(&(mgid >> 96 & 0xffff));
    let slowest = subnet.end_ports().map(|it| it.1.link.mbps).min().unwrap_or(0);
    record!(member_record {
        MGID: mgid,
        Q_KEY: if is_for_ip && mgid & RDMA_CM_MARK == 0 { IPOIB_QKEY } else { RDMA_CM_QKEY },
        MLID: Subnet::mlid_of(mgid),
        MTU_SELECTOR: EXACTLY,
        MTU: subnet.adapters().map(|it| it.1.link.mtu).min().unwrap_or(0),
        P_KEY: if is_for_ip { (mgid >> 80) as u16 } else { 0xffff },
        RATE_SELECTOR: EXACTLY,
        RATE: rates_up_to(slowest).first().copied().unwrap_or(0),
        LIFE_SELECTOR: EXACTLY,
        LIFE: PACKET_LIFE,
        SCOPE: mgid >> 112 & 0xf,
    })
}

fn member(group: &[u8], gid: u128, state: u128) -> Vec<u8> {
    let mut record = group.to_vec();
    PORT_GID.set(&mut record, gid);
    JOIN_STATE.set(&mut record, state);
    record
}

/// The groups whose values are settled: IPoIB's broadcast group in each partition (RFC 4391, section
/// 4), and those that have been joined here.
fn settled(subnet: &Subnet) -> BTreeMap<u128, Vec<u8>> {
    let broadcast = |&pkey: &u16| 0xff12_401b << 96 | u128::from(pkey) << 80 | 0xffff_ffff;
    let well_known = subnet.switch.pkeys.iter().map(broadcast).map(|it| default_group(subnet, it));
    let joined = subnet.adapters().flat_map(|it| &it.1.memberships).map(|it| member(it, 0, 0));
    well_known.chain(joined).map(|group| (MGID.get(&group), group)).collect()
}

/// The settled groups, and those to which a QP is attached without having joined through the SA.
pub fn all(subnet: &Subnet) -> BTreeMap<u128, Vec<u8>> {
    let mut groups = settled(subnet);
    for &mgid in subnet.adapters().flat_map(|it| &it.1.attached) {
        groups.entry(mgid).or_insert_with(|| default_group(subnet, mgid));
    }
    groups
}

/// The JoinState that the port has got from the SA, or 0.
fn joined_state(port: &EndPort, mgid: u128) -> u128 {
    port.memberships.iter().find(|it| MGID.get(it) == mgid).map_or(0, |it| JOIN_STATE.get(it))
}

fn suits(query: Query<'_>, record: &[u8]) -> bool {
    let sizes: [fn(u8) -> u32; 3] = [u32::from, rate_of, u32::from];
    let is_selected = |(fields, size): ([Field; 2], _)| {
        query.select(fields, [fields[1].get(record) as u8], size).is_some()
    };
    query.without(SELECTED.as_flattened()).without(&[P_KEY]).matches(WIDTHS, record)
        && query.get(P_KEY).is_none_or(|pkey| (pkey ^ P_KEY.get(record)) & 0x7fff == 0)
        && std::iter::zip(SELECTED, sizes).all(is_selected)
}

/// A record for each member, or one for the group if it has none. `wants_one` takes one for each group.
pub fn find(query: Query<'_>, subnet: &Subnet, wants_one: bool) -> Vec<Vec<u8>> {
    let records = |(mgid, group): (u128, Vec<u8>)| {
        let membership = |(_, port): (u8, &EndPort)| match joined_state(port, mgid) {
            0 => port.attached.contains(&mgid).then(|| member(&group, port.gid(), FULL_MEMBER)),
            state => Some(member(&group, port.gid(), state)),
        };
        let members: Vec<_> = subnet.adapters().filter_map(membership).collect();
        let is_about_group = wants_one && !query.has_all(&[PORT_GID]);
        if members.is_empty() || is_about_group { vec![group] } else { members }
    };
    all(subnet).into_iter().flat_map(records).filter(|record| suits(query, record)).collect()
}

fn create(query: Query<'_>, subnet: &Subnet, mgid: u128) -> Result<Vec<u8>, Status> {
    let mut group = default_group(subnet, mgid);
    let is_attached = subnet.adapters().any(|it| it.1.attached.contains(&mgid));
    if !is_attached && !query.has_all(&NEEDED_TO_CREATE) {
        return Err(Status::INSUFFICIENT_COMPONENTS);
    } else if !is_attached && JOIN_STATE.get(query.record) & CREATORS == 0 {
        return Err(Status::INVALID_REQUEST);
    }
    for field in NEEDED_TO_CREATE.into_iter().chain([HOP_LIMIT]) {
        query.get(field).into_iter().for_each(|value| field.set(&mut group, value));
    }
    let rates = rates_up_to(rate_of(RATE.get(&group) as u8));
    for (field, code) in [
        (MTU, query.select(SELECTED[0], (1..=MTU.get(&group) as u8).rev(), u32::from)),
        (RATE, query.select(SELECTED[1], rates, rate_of)),
        (LIFE, query.select(SELECTED[2], (0..=PACKET_LIFE).rev(), u32::from)),
    ] {
        field.set(&mut group, code.ok_or(Status::INVALID_REQUEST)?);
    }
    Ok(group)
}

/// An MGID that no group has. It holds the port's LID, since other hosts choose at the same time.
fn fresh_mgid(query: Query<'_>, subnet: &Subnet, port: &EndPort) -> u128 {
    let flags = 0xff10 | query.get(SCOPE).unwrap_or(LINK_LOCAL);
    let first = flags << 112
        | SA_SIGNATURE << 96
        | u128::from(port.prefix) << 32
        | u128::from(port.lid) << 16;
    let groups = all(subnet);
    (first..).find(|mgid| !groups.contains_key(mgid)).unwrap_or(first)
}

/// The port that joins or leaves, with its number on the switch, and the bits of JoinState.
fn applicant<'a>(query: Query<'_>, subnet: &'a Subnet) -> Result<(u8, &'a EndPort, u128), Status> {
    let (gid, state) =
        query.get(PORT_GID).zip(query.get(JOIN_STATE)).ok_or(Status::INSUFFICIENT_COMPONENTS)?;
    let (cable, port) =
        subnet.adapters().find(|it| it.1.has_gid(gid)).ok_or(Status::INVALID_GID)?;
    if state == 0 { Err(Status::INVALID_REQUEST) } else { Ok((cable, port, state)) }
}

pub fn join(query: Query<'_>, subnet: &Subnet) -> Result<(Vec<u8>, (u8, Change)), Status> {
    let (cable, port, state) = applicant(query, subnet)?;
    let mgid = match query.get(MGID) {
        None | Some(0) => fresh_mgid(query, subnet, port),
        Some(mgid) if is_multicast(mgid) => mgid,
        Some(_) => return Err(Status::INVALID_REQUEST),
    };
    let group = match settled(subnet).remove(&mgid) {
        None => create(query, subnet, mgid)?,
        Some(group) if suits(query.without(&[PORT_GID, JOIN_STATE, IS_PROXY]), &group) => group,
        Some(_) => return Err(Status::INVALID_REQUEST),
    };
    let before = joined_state(port, mgid);
    if !port.is_in_partition(P_KEY.get(&group) as u16) {
        return Err(Status::INVALID_REQUEST);
    } else if before == 0 && port.memberships.len() >= EndPort::MAX_MEMBERSHIPS {
        return Err(Status::NO_RESOURCES);
    }
    let record = member(&group, port.gid(), before | state);
    Ok((record.clone(), (cable, Change::Membership(record))))
}

pub fn leave(query: Query<'_>, subnet: &Subnet) -> Result<(Vec<u8>, (u8, Change)), Status> {
    let mgid = query.get(MGID).ok_or(Status::INSUFFICIENT_COMPONENTS)?;
    let (cable, port, state) = applicant(query, subnet)?;
    let before = joined_state(port, mgid);
    let group = settled(subnet).remove(&mgid).filter(|_| before & state != 0);
    let with = |state| group.as_ref().map(|group| member(group, port.gid(), state));
    let (left, kept) =
        with(before & state).zip(with(before & !state)).ok_or(Status::INVALID_REQUEST)?;
    Ok((left, (cable, Change::Membership(kept))))
}
