//! PathRecords (IBTA 15.2.5.16).

use super::groups;
use super::query::{EXACTLY, Query, rate_of, rates_up_to};
use crate::Field;
use crate::agents::sma::PACKET_LIFE;
use crate::attributes::member_record as member;
use crate::attributes::path_record::{self, *};
use crate::field::record;
use crate::subnet::{EndPort, Subnet};

/// What a path takes from its query, since any value will do.
const ECHOED: [Field; 7] =
    [SERVICE_ID_HIGH, SERVICE_ID_LOW, FLOW_LABEL, HOP_LIMIT, TRAFFIC_CLASS, QOS_CLASS, SL];

fn is_meant(query: Query<'_>, [gid, lid]: [Field; 2], port: &EndPort) -> bool {
    query.get(gid).is_none_or(|gid| port.has_gid(gid))
        && query.get(lid).is_none_or(|lid| port.has_lid(lid as u16))
}

/// The source's P_Key for the first partition in which the two can talk.
fn common_pkey(query: Query<'_>, source: &EndPort, destination: &EndPort) -> Option<u16> {
    let wanted = query.get(P_KEY).map(|pkey| pkey as u16);
    let is_wanted = |pkey: u16| wanted.is_none_or(|wanted| (wanted ^ pkey) << 1 == 0);
    let suits = |&&pkey: &&u16| is_wanted(pkey) && destination.pkey_index(pkey).is_some();
    source.pkeys.iter().find(suits).copied()
}

/// The path between two ports' first LIDs.
fn between(query: Query<'_>, source: &EndPort, destination: &EndPort) -> Option<Vec<u8>> {
    let rates = rates_up_to(source.link.mbps.min(destination.link.mbps));
    let mut path = record!(path_record {
        DGID: query.get(DGID).unwrap_or(destination.gid()),
        SGID: query.get(SGID).unwrap_or(source.gid()),
        IS_REVERSIBLE: true,
        P_KEY: common_pkey(query, source, destination)?,
        MTU_SELECTOR: EXACTLY,
        MTU: query.select(
            [MTU_SELECTOR, MTU],
            (1..=source.link.mtu.min(destination.link.mtu)).rev(),
            u32::from
        )?,
        RATE_SELECTOR: EXACTLY,
        RATE: query.select([RATE_SELECTOR, RATE], rates, rate_of)?,
        LIFE_SELECTOR: EXACTLY,
        LIFE: query.select([LIFE_SELECTOR, LIFE], (0..=PACKET_LIFE).rev(), u32::from)?,
    });
    ECHOED.iter().for_each(|field| field.set(&mut path, query.get(*field).unwrap_or(0)));
    Some(path)
}

/// One path for each LID of the two ports, as far as the query leaves the LIDs open.
fn by_each_lid(query: Query<'_>, source: &EndPort, destination: &EndPort) -> Vec<Vec<u8>> {
    let Some(first) = between(query, source, destination) else { return Vec::new() };
    let ends = [(SLID, source), (DLID, destination)];
    let choices =
        |(field, port): &(Field, &EndPort)| 1_u16 << query.get(*field).map_or(port.lmc, |_| 0);
    let path = |index: u16| {
        let mut path = first.clone();
        for end @ (field, port) in &ends {
            let lid = port.lid + index % choices(end);
            field.set(&mut path, query.get(*field).unwrap_or(lid.into()));
        }
        path
    };
    (0..ends.iter().map(choices).max().unwrap_or(1)).map(path).collect()
}

pub fn is_to_group(query: Query<'_>) -> bool {
    query.get(DGID).is_some_and(groups::is_multicast)
        || query.get(DLID).is_some_and(|lid| lid >= Subnet::FIRST_MLID.into())
}

fn to_group(query: Query<'_>, source: &EndPort, group: &[u8]) -> Option<Vec<u8>> {
    let mut path = record!(path_record { SGID: source.gid(), SLID: source.lid });
    for (to, from) in [
        (DGID, member::MGID),
        (DLID, member::MLID),
        (FLOW_LABEL, member::FLOW_LABEL),
        (HOP_LIMIT, member::HOP_LIMIT),
        (TRAFFIC_CLASS, member::TRAFFIC_CLASS),
        (P_KEY, member::P_KEY),
        (SL, member::SL),
        (MTU_SELECTOR, member::MTU_SELECTOR),
        (MTU, member::MTU),
        (RATE_SELECTOR, member::RATE_SELECTOR),
        (RATE, member::RATE),
        (LIFE_SELECTOR, member::LIFE_SELECTOR),
        (LIFE, member::LIFE),
    ] {
        to.set(&mut path, from.get(group));
    }
    let is_kept = |field: Field| query.get(field).is_none_or(|value| value == field.get(&path));
    let is_member = source.is_in_partition(P_KEY.get(&path) as u16);
    (is_member && [DGID, DLID, SL].into_iter().all(is_kept)).then_some(path)
}

/// `wants_one` takes a single path for each pair of ports, whatever NumbPath says.
pub fn find(query: Query<'_>, subnet: &Subnet, wants_one: bool) -> Vec<Vec<u8>> {
    let ports = |fields| {
        subnet.end_ports().map(|it| it.1).filter(move |port| is_meant(query, fields, port))
    };
    if query.get(IS_RAW) == Some(1) {
        return Vec::new();
    } else if is_to_group(query) {
        let groups = groups::all(subnet);
        let paths =
            |source| groups.values().filter_map(move |group| to_group(query, source, group));
        return ports([SGID, SLID]).flat_map(paths).collect();
    }
    let asked = query.get(PATH_COUNT).filter(|&count| count > 0);
    let most = if wants_one { 1 } else { asked.map_or(usize::MAX, |count| count as usize) };
    let destinations: Vec<_> = ports([DGID, DLID]).collect();
    let pairs =
        ports([SGID, SLID]).flat_map(|source| destinations.iter().map(move |&to| (source, to)));
    pairs.flat_map(|(source, to)| by_each_lid(query, source, to).into_iter().take(most)).collect()
}
