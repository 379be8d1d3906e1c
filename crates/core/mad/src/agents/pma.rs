//! The performance management agent of an adapter or of the switch (IBTA 16.1).

use super::answer::Answer;
use super::sma::Node;
use crate::Field;
use crate::attributes::{extended_counters as wide, id, port_counters as narrow};
use crate::mad::{Mad, Method, Status};
use crate::subnet::{Change, EndPort};

const ALL_PORTS: u8 = 0xff;
/// AllPortSelect, IsExtendedWidthSupported and PortCountersXmitWaitSupported.
const CAPABILITIES: u16 = 0x0100 | 0x0200 | 0x1000;
/// PortCountersExtended has the error counters too.
const CAPABILITIES_2: u32 = 0x2;

/// These come in the order of their bits in CounterSelect, with their fields in both attributes.
const ERRORS: [(&str, Field, Field); 12] = [
    ("symbol_error", narrow::SYMBOL_ERRORS, wide::SYMBOL_ERRORS),
    ("link_error_recovery", narrow::LINK_RECOVERIES, wide::LINK_RECOVERIES),
    ("link_downed", narrow::LINK_DOWNED, wide::LINK_DOWNED),
    ("port_rcv_errors", narrow::RCV_ERRORS, wide::RCV_ERRORS),
    ("port_rcv_remote_physical_errors", narrow::RCV_REMOTE_ERRORS, wide::RCV_REMOTE_ERRORS),
    ("port_rcv_switch_relay_errors", narrow::RCV_RELAY_ERRORS, wide::RCV_RELAY_ERRORS),
    ("port_xmit_discards", narrow::XMIT_DISCARDS, wide::XMIT_DISCARDS),
    ("port_xmit_constraint_errors", narrow::XMIT_CONSTRAINT_ERRORS, wide::XMIT_CONSTRAINT_ERRORS),
    ("port_rcv_constraint_errors", narrow::RCV_CONSTRAINT_ERRORS, wide::RCV_CONSTRAINT_ERRORS),
    ("local_link_integrity_errors", narrow::INTEGRITY_ERRORS, wide::INTEGRITY_ERRORS),
    ("excessive_buffer_overrun_errors", narrow::OVERRUN_ERRORS, wide::OVERRUN_ERRORS),
    ("VL15_dropped", narrow::VL15_DROPPED, wide::VL15_DROPPED),
];
const TRAFFIC: [(&str, Field, Field); 4] = [
    ("port_xmit_data", narrow::XMIT_DATA, wide::XMIT_DATA),
    ("port_rcv_data", narrow::RCV_DATA, wide::RCV_DATA),
    ("port_xmit_packets", narrow::XMIT_PACKETS, wide::XMIT_PACKETS),
    ("port_rcv_packets", narrow::RCV_PACKETS, wide::RCV_PACKETS),
];
/// Each with the counter of which it is a part.
const PARTS: [(&str, &str, Field); 4] = [
    ("unicast_xmit_packets", "port_xmit_packets", wide::UNICAST_XMIT),
    ("unicast_rcv_packets", "port_rcv_packets", wide::UNICAST_RCV),
    ("multicast_xmit_packets", "port_xmit_packets", wide::MULTICAST_XMIT),
    ("multicast_rcv_packets", "port_rcv_packets", wide::MULTICAST_RCV),
];
const XMIT_WAIT: (&str, Field, Field) = ("port_xmit_wait", narrow::XMIT_WAIT, wide::XMIT_WAIT);

/// The attribute's counters, each with its bit in CounterSelect, or 16 on in CounterSelect2.
fn counters(is_extended: bool) -> Vec<(u8, (&'static str, Field))> {
    let field = |(name, narrow, wide)| (name, if is_extended { wide } else { narrow });
    let [errors, traffic] = [&ERRORS[..], &TRAFFIC].map(|rows| rows.iter().copied().map(field));
    if is_extended {
        let first = traffic.chain(PARTS.map(|(name, _, field)| (name, field)));
        (0..).zip(first).chain((16..).zip(errors.chain([field(XMIT_WAIT)]))).collect()
    } else {
        (0..).zip(errors.chain(traffic).chain([field(XMIT_WAIT)])).collect()
    }
}

/// The ports that PortSelect stands for, each with the adapter's port that keeps its counts.
fn selected(node: Node<'_>, select: u8) -> Option<Vec<(u8, &EndPort)>> {
    match node {
        Node::Adapter { ports, .. } if select == ALL_PORTS => {
            Some(ports.iter().map(|port| (port.number, port)).collect())
        }
        Node::Adapter { .. } => node.end_port(select).map(|port| vec![(port.number, port)]),
        Node::Switch { subnet, .. } => {
            let numbers = 1..=subnet.switch.port_count;
            let picked = numbers.filter(|&number| select == ALL_PORTS || select == number);
            let ports = picked.filter_map(|number| Some((number, subnet.cabled_to(number)?)));
            (select == ALL_PORTS || select <= subnet.switch.port_count).then(|| ports.collect())
        }
    }
}

pub(super) fn answer(request: &Mad, node: Node<'_>) -> Result<Answer, Status> {
    let is_extended = match (request.attribute(), request.method()) {
        (id::CLASS_PORT_INFO, Method::GET) => {
            return Ok(Answer::class_port_info(request, CAPABILITIES, CAPABILITIES_2));
        }
        (id::PORT_COUNTERS, _) => false,
        (id::PORT_COUNTERS_EXTENDED, _) => true,
        _ => return Err(Status::BAD_ATTRIBUTE),
    };
    let (given, is_switch) = (request.data(), node.own().is_switch());
    let ports = selected(node, narrow::PORT.get(given) as u8).ok_or(Status::BAD_VALUE)?;
    let second = if is_extended { wide::SELECT_2 } else { narrow::SELECT_2 };
    let mut data = vec![0; wide::LEN];
    for field in [narrow::PORT, narrow::SELECT, second] {
        field.set(&mut data, field.get(given));
    }
    let select = narrow::SELECT.get(given) | second.get(given) << 16;
    let mut cleared = Vec::new();
    for (bit, (name, field)) in counters(is_extended) {
        if request.method() == Method::SET && select >> bit & 1 != 0 {
            // The two attributes show the same counters, and a part must not exceed its whole.
            let parts = PARTS.iter().filter(|part| !is_extended && part.1 == name);
            cleared.extend(parts.map(|part| part.0).chain([name]).map(String::from));
        } else {
            let count = |port: &EndPort| {
                if is_switch { port.switch_counters.get(name) } else { port.counters.get(name) }
            };
            let sum = ports.iter().map(|(_, port)| count(port)).fold(0, u64::saturating_add);
            field.set_saturating(&mut data, sum);
        }
    }
    let clear = if is_switch { Change::ClearAtSwitch } else { Change::Clear };
    let changed = ports.iter().filter(|_| !cleared.is_empty());
    Ok(Answer::success(request, &data).after(changed.map(|it| (it.0, clear(cleared.clone())))))
}
