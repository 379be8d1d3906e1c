//! The services that programs announce (IBTA 15.2.5.14).

use super::query::Query;
use crate::attributes::service_record::{GID, ID, KEY, LEASE, P_KEY, WIDTHS};
use crate::mad::Status;
use crate::subnet::{Change, EndPort, Subnet};

/// Each record that matches, with the port on the switch that leads to it.
fn matching<'a>(query: Query<'a>, subnet: &'a Subnet) -> impl Iterator<Item = (u8, &'a Vec<u8>)> {
    let widths = [WIDTHS, &[8; 16], &[16; 8], &[32; 4], &[64; 2]].concat();
    let all =
        subnet.adapters().flat_map(|(cable, port)| port.services.iter().map(move |it| (cable, it)));
    all.filter(move |(_, record)| query.without(&[LEASE]).matches(&widths, record))
}

/// The key protects a record, so only its owner may know it.
fn without_key(record: &[u8]) -> Vec<u8> {
    let mut record = record.to_vec();
    KEY.set(&mut record, 0_u8);
    record
}

pub fn find(query: Query<'_>, subnet: &Subnet) -> Vec<Vec<u8>> {
    matching(query, subnet).map(|(_, record)| without_key(record)).collect()
}

fn may_change(query: Query<'_>, record: &[u8]) -> bool {
    KEY.get(record) == query.get(KEY).unwrap_or(0)
}

pub fn register(query: Query<'_>, subnet: &Subnet) -> Result<(Vec<u8>, (u8, Change)), Status> {
    if !query.has_all(&[ID, GID, P_KEY]) {
        return Err(Status::INSUFFICIENT_COMPONENTS);
    }
    let mut record = query.record[..EndPort::SERVICE_LEN].to_vec();
    LEASE.set(&mut record, query.get(LEASE).unwrap_or(u32::MAX.into()));
    KEY.set(&mut record, query.get(KEY).unwrap_or(0));
    let owner = subnet.adapters().find(|it| it.1.has_gid(GID.get(&record)));
    let (cable, port) = owner.ok_or(Status::INVALID_GID)?;
    let is_same = |old: &&Vec<u8>| ID.is_equal(old, &record) && P_KEY.is_equal(old, &record);
    match (port.services.iter().find(is_same), P_KEY.get(&record) as u16) {
        (_, pkey @ 1..) if !port.is_in_partition(pkey) => Err(Status::INVALID_REQUEST),
        (Some(old), _) if !may_change(query, old) => Err(Status::INVALID_REQUEST),
        (None, _) if port.services.len() >= EndPort::MAX_SERVICES => Err(Status::NO_RESOURCES),
        _ => Ok((record.clone(), (cable, Change::Service(record)))),
    }
}

pub fn delete(query: Query<'_>, subnet: &Subnet) -> Result<(Vec<u8>, (u8, Change)), Status> {
    match matching(query, subnet).collect::<Vec<_>>()[..] {
        [] => Err(Status::NO_RECORDS),
        [(cable, record)] if may_change(query, record) => {
            let mut ended = record.clone();
            LEASE.set(&mut ended, 0_u8);
            Ok((without_key(record), (cable, Change::Service(ended))))
        }
        [_] => Err(Status::INVALID_REQUEST),
        _ => Err(Status::TOO_MANY_RECORDS),
    }
}
