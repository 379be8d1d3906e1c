//! The records that repeat what the nodes' own agents say (IBTA 15.2.5).

use std::collections::BTreeSet;

use super::query::Query;
use crate::Field;
use crate::agents::sma::{Node, multicast_block};
use crate::attributes::{id, node_info, port_info, sm_info, switch_info};
use crate::subnet::{EndPort, Subnet};

/// In the modifier: a PortInfoRecord matches if it has at least the capabilities that are asked for.
const MATCH_CAPABILITIES: u32 = 1 << 31;
const PORT_KEY: [usize; 3] = [16, 8, 8];
const BLOCK: usize = 512;

/// The widths of a record's columns.
fn columns(attribute: u16) -> Option<Vec<usize>> {
    let parts: &[&[usize]] = match attribute {
        id::NODE_RECORD => &[&[16, 16], node_info::WIDTHS, &[BLOCK]],
        id::PORT_INFO_RECORD => &[&PORT_KEY, port_info::WIDTHS],
        id::SL_TO_VL_RECORD => &[&[16, 8, 8, 32, 64]],
        id::SWITCH_INFO_RECORD => &[&[16, 16], switch_info::WIDTHS],
        id::LINEAR_FORWARDING_RECORD => &[&[16, 16, 32, BLOCK]],
        id::MULTICAST_FORWARDING_RECORD => &[&[16, 4, 3, 9, 32, BLOCK]],
        id::SM_INFO_RECORD => &[&[16, 16], sm_info::WIDTHS],
        id::LINK_RECORD => &[&[16, 8, 8, 16]],
        id::GUID_INFO_RECORD => &[&[16, 8, 8, 32], &[64; 8]],
        id::PKEY_TABLE_RECORD => &[&[16, 16, 8, 24, BLOCK]],
        // A port with one lane for data has no arbitration, and nobody can subscribe to traps.
        id::VL_ARBITRATION_RECORD | id::INFORM_INFO_RECORD => &[],
        _ => return None,
    };
    Some(parts.concat())
}

/// The records of one end port, without the LID that each begins with. `cable` is its port on the switch.
fn rows(attribute: u16, subnet: &Subnet, (cable, port): (u8, &EndPort)) -> Vec<Vec<u8>> {
    let node = Node::of(subnet, port);
    let row = |key: &[u8], rest: &[u8]| [key, rest].concat();
    let numbers = if port.is_switch() { 0..=port.port_count } else { port.number..=port.number };
    let block_key = |index: u16, number: u8| row(&index.to_be_bytes(), &[number, 0, 0, 0]);
    match (attribute, port.is_switch()) {
        (id::NODE_RECORD, _) => vec![[vec![0; 2], node.node_info(), node.description()].concat()],
        (id::PORT_INFO_RECORD, _) => {
            numbers.filter_map(|it| Some(row(&[it, 0], &node.port_info(it)?))).collect()
        }
        (id::SL_TO_VL_RECORD, false) => vec![row(&[0, port.number], &[0; 12])],
        (id::SL_TO_VL_RECORD, true) => {
            let pairs = numbers.clone().flat_map(|from| numbers.clone().map(move |to| [from, to]));
            pairs.map(|pair| row(&pair, &[0; 12])).collect()
        }
        (id::GUID_INFO_RECORD, _) => node.guid_block(0).iter().map(|it| row(&[0; 6], it)).collect(),
        (id::PKEY_TABLE_RECORD, _) => {
            let block =
                |it: u16| Some(row(&block_key(it, port.number), &node.pkey_block(it.into())?));
            (0..=u16::MAX).map_while(block).collect()
        }
        (id::LINK_RECORD, false) => {
            vec![row(&[port.number, cable], &subnet.switch.lid.to_be_bytes())]
        }
        (id::LINK_RECORD, true) => subnet
            .adapters()
            .map(|(from, to)| row(&[from, to.number], &to.lid.to_be_bytes()))
            .collect(),
        (id::SWITCH_INFO_RECORD, true) => vec![row(&[0; 2], &subnet.switch_info())],
        (id::SM_INFO_RECORD, true) => vec![row(&[0; 2], &subnet.sm_info())],
        (id::LINEAR_FORWARDING_RECORD, true) => {
            let block = |it| row(&block_key(it, 0), &subnet.forwarding_block(it));
            subnet.forwarding_blocks().into_iter().map(block).collect()
        }
        (id::MULTICAST_FORWARDING_RECORD, true) => {
            let exits = subnet.multicast_exits();
            let place =
                |&(number, mlid): &(u8, u16)| (number / 16, (mlid - Subnet::FIRST_MLID) / 32);
            let block = |(position, index)| {
                let key = block_key(u16::from(position) << 12 | index, 0);
                row(&key, &multicast_block(&exits, position, index))
            };
            exits.iter().map(place).collect::<BTreeSet<_>>().into_iter().map(block).collect()
        }
        _ => Vec::new(),
    }
}

/// The records that match, or `None` if the attribute is not one of these.
pub fn find(
    attribute: u16,
    modifier: u32,
    query: Query<'_>,
    subnet: &Subnet,
) -> Option<Vec<Vec<u8>>> {
    let widths = columns(attribute)?;
    let lid = Field::nth(&[16], 0);
    let (mut rest, mut wanted) = (query.without(&[lid]), None);
    if attribute == id::PORT_INFO_RECORD && modifier & MATCH_CAPABILITIES != 0 {
        let field = port_info::CAPABILITIES.after(&PORT_KEY);
        (rest, wanted) = (rest.without(&[field]), query.get(field).map(|bits| (field, bits)));
    }
    // Any of a port's LIDs finds it.
    let ports =
        subnet.end_ports().filter(|it| query.get(lid).is_none_or(|lid| it.1.has_lid(lid as u16)));
    let records = ports.flat_map(|port| {
        let rows = rows(attribute, subnet, port).into_iter();
        rows.map(move |row| [&port.1.lid.to_be_bytes()[..], &row].concat())
    });
    let is_capable =
        |record: &[u8]| wanted.is_none_or(|(field, bits)| field.get(record) & bits == bits);
    Some(records.filter(|record| rest.matches(&widths, record) && is_capable(record)).collect())
}
