//! The subnet management agent of an adapter or of the switch (IBTA 14.2.5).

use std::collections::BTreeSet;

use super::answer::{Answer, RESPONSE_TIME};
use crate::attributes::{id, member_record, node_info, port_info, sm_info, switch_info};
use crate::field::record;
use crate::mad::{Mad, Method, Status};
use crate::subnet::{Change, Counters, EndPort, Link, Subnet};

/// The length of an SMP's attribute, and so of a block of any table.
pub(super) const BLOCK_LEN: usize = 64;
/// A packet lives for at most 4.096 µs × 2^this.
pub(super) const PACKET_LIFE: u8 = 18;
const HAS_EXTENDED_SPEEDS: u32 = 0x4000;
const MLID_COUNT: u16 = 0x3fff;
const NO_PORT: u8 = 0xff;

#[derive(Clone, Copy)]
pub(super) enum Node<'a> {
    /// The request has come in by the port `own`.
    Adapter {
        ports: &'a [EndPort],
        own: &'a EndPort,
    },
    Switch {
        subnet: &'a Subnet,
        arrival: u8,
    },
}

impl<'a> Node<'a> {
    /// The node of one of the subnet's end ports, as the subnet manager sees it.
    pub fn of(subnet: &'a Subnet, port: &'a EndPort) -> Self {
        match port.is_switch() {
            true => Self::Switch { subnet, arrival: 0 },
            false => Self::Adapter { ports: std::slice::from_ref(port), own: port },
        }
    }

    /// The end port that has been addressed.
    pub fn own(self) -> &'a EndPort {
        match self {
            Self::Adapter { own, .. } => own,
            Self::Switch { subnet, .. } => &subnet.switch,
        }
    }

    fn arrival(self) -> u8 {
        match self {
            Self::Adapter { own, .. } => own.number,
            Self::Switch { arrival, .. } => arrival,
        }
    }

    /// The end port that `number` stands for. On an adapter, 0 is the one that has been addressed.
    pub fn end_port(self, number: u8) -> Option<&'a EndPort> {
        match self {
            _ if number == 0 => Some(self.own()),
            Self::Adapter { ports, .. } => ports.iter().find(|port| port.number == number),
            Self::Switch { .. } => None,
        }
    }

    pub fn description(self) -> Vec<u8> {
        block(self.own().description.as_bytes(), 0, 0)
    }

    pub fn node_info(self) -> Vec<u8> {
        let own = self.own();
        record!(node_info {
            BASE_VERSION: Mad::BASE_VERSION,
            CLASS_VERSION: 1_u8,
            NODE_TYPE: if own.is_switch() { 2_u8 } else { 1 },
            PORT_COUNT: own.port_count,
            SYSTEM_GUID: own.node_guid,
            NODE_GUID: own.node_guid,
            PORT_GUID: own.guid,
            PARTITION_CAP: own.pkeys.len() as u16,
            DEVICE_ID: own.device_id,
            REVISION: own.revision,
            LOCAL_PORT: self.arrival(),
            VENDOR_ID: own.vendor_id,
        })
    }

    pub fn port_info(self, number: u8) -> Option<Vec<u8>> {
        const DOWN: u8 = 1;
        const ACTIVE: u8 = 4;
        const POLLING: u8 = 2;
        const LINK_UP: u8 = 5;
        let (mut info, link, is_active, physical_state) = match (self.end_port(number), self) {
            (Some(port), _) => {
                (end_port_info(port), port.link, port.is_active, port.physical_state)
            }
            (None, Self::Switch { subnet, .. }) if number <= subnet.switch.port_count => {
                let peer = subnet.cabled_to(number);
                let is_up = peer.is_some_and(|peer| peer.is_active);
                let link = peer.unwrap_or(&subnet.switch).link;
                (vec![0; port_info::LEN], link, is_up, if is_up { LINK_UP } else { POLLING })
            }
            (None, _) => return None,
        };
        set_link(&mut info, link);
        for (field, value) in [
            (port_info::LOCAL_PORT, self.arrival()),
            (port_info::STATE, if is_active { ACTIVE } else { DOWN }),
            (port_info::PHYSICAL_STATE, physical_state),
            (port_info::DOWN_DEFAULT_STATE, POLLING),
            (port_info::NEIGHBOUR_MTU, link.mtu),
            (port_info::MTU_CAP, link.mtu),
            (port_info::VL_CAP, 1),
            (port_info::OPERATIONAL_VLS, 1),
        ] {
            field.set(&mut info, value);
        }
        Some(info)
    }

    pub fn guid_block(self, index: u32) -> Option<Vec<u8>> {
        (index == 0).then(|| block(&self.own().guid.to_be_bytes(), 0, 0))
    }

    pub fn pkey_block(self, index: usize) -> Option<Vec<u8>> {
        let table: Vec<u8> = self.own().pkeys.iter().flat_map(|pkey| pkey.to_be_bytes()).collect();
        (index * BLOCK_LEN < table.len()).then(|| block(&table, index, 0))
    }
}

/// Block `index` of a table, which is filled up with `filler`.
fn block(table: &[u8], index: usize, filler: u8) -> Vec<u8> {
    let mut block = table.chunks(BLOCK_LEN).nth(index).unwrap_or_default().to_vec();
    block.resize(BLOCK_LEN, filler);
    block
}

fn end_port_info(port: &EndPort) -> Vec<u8> {
    let mut info = record!(port_info {
        GID_PREFIX: port.prefix,
        LID: port.lid,
        SM_LID: port.sm_lid,
        CAPABILITIES: port.capabilities | HAS_EXTENDED_SPEEDS,
        LMC: port.lmc,
        GUID_CAP: 1_u8,
        SUBNET_TIMEOUT: PACKET_LIFE,
        RESPONSE_TIME: RESPONSE_TIME,
    });
    for (field, name) in VIOLATIONS {
        field.set_saturating(&mut info, port.counters.get(name));
    }
    info
}

const VIOLATIONS: [(crate::Field, &str); 2] = [
    (port_info::P_KEY_VIOLATIONS, Counters::PKEY_VIOLATIONS),
    (port_info::Q_KEY_VIOLATIONS, Counters::QKEY_VIOLATIONS),
];

/// Speeds from FDR on are extended ones, beside which the older field says QDR.
fn set_link(info: &mut [u8], Link { width, speed, .. }: Link) {
    use port_info::*;
    const ONE_LANE: u8 = 1;
    let (basic, extended) = (speed.clamp(1, 4) as u8, (speed >> 4).min(8) as u8);
    let up_to = |speed: u8| (speed << 1).saturating_sub(1);
    for (fields, active, all) in [
        ([WIDTH_ACTIVE, WIDTH_SUPPORTED, WIDTH_ENABLED], width, width | ONE_LANE),
        ([SPEED_ACTIVE, SPEED_SUPPORTED, SPEED_ENABLED], basic, up_to(basic)),
        (
            [EXTENDED_SPEED_ACTIVE, EXTENDED_SPEED_SUPPORTED, EXTENDED_SPEED_ENABLED],
            extended,
            up_to(extended),
        ),
    ] {
        std::iter::zip(fields, [active, all, all])
            .for_each(|(field, value)| field.set(info, value));
    }
}

impl Subnet {
    fn highest_lid(&self) -> u16 {
        self.end_ports().map(|(_, port)| port.lid | ((1 << port.lmc) - 1)).max().unwrap_or(0)
    }

    pub(super) fn switch_info(&self) -> Vec<u8> {
        record!(switch_info {
            LINEAR_CAP: Self::FIRST_MLID,
            MULTICAST_CAP: MLID_COUNT,
            LINEAR_TOP: self.highest_lid(),
            LIFE_TIME: PACKET_LIFE,
            ENHANCED_PORT_0: true,
        })
    }

    pub(super) fn sm_info(&self) -> Vec<u8> {
        const MASTER: u8 = 3;
        record!(sm_info { GUID: self.switch.guid, ACTIVITY: self.activity, STATE: MASTER })
    }

    /// The blocks of the linear forwarding table that have any entry.
    pub(super) fn forwarding_blocks(&self) -> BTreeSet<u16> {
        let lids = self.end_ports().flat_map(|(_, port)| port.lid..port.lid + (1 << port.lmc));
        lids.map(|lid| lid / BLOCK_LEN as u16).collect()
    }

    /// The port for each of 64 LIDs.
    pub(super) fn forwarding_block(&self, index: u16) -> Vec<u8> {
        let exit = |lid| self.end_ports().find(|it| it.1.has_lid(lid)).map_or(NO_PORT, |it| it.0);
        (0..BLOCK_LEN as u16).map(|offset| exit(index * BLOCK_LEN as u16 + offset)).collect()
    }

    /// Each port on the switch that leads to a member which receives, with the group's MLID.
    pub(super) fn multicast_exits(&self) -> Vec<(u8, u16)> {
        const RECEIVES: u128 = 0b11;
        let exits = self.adapters().flat_map(|(number, port)| {
            let joined = port.memberships.iter();
            let joined = joined.filter(|it| member_record::JOIN_STATE.get(it) & RECEIVES != 0);
            let mgids = joined.map(|it| member_record::MGID.get(it)).chain(port.attached.clone());
            mgids.map(move |mgid| (number, Self::mlid_of(mgid)))
        });
        exits.collect()
    }
}

/// For each of 32 MLIDs, a mask of the 16 ports at `position`.
pub(super) fn multicast_block(exits: &[(u8, u16)], position: u8, index: u16) -> Vec<u8> {
    let mut masks = [0_u16; BLOCK_LEN / 2];
    for &(number, mlid) in exits {
        let place = mlid - Subnet::FIRST_MLID;
        if (number / 16, place / 32) == (position, index) {
            masks[usize::from(place % 32)] |= 1 << (number % 16);
        }
    }
    masks.iter().flat_map(|mask| mask.to_be_bytes()).collect()
}

fn get(request: &Mad, node: Node<'_>) -> Result<Vec<u8>, Status> {
    let modifier = request.modifier();
    let ([.., second, low], port_count) = (modifier.to_be_bytes(), node.own().port_count);
    let data = match (request.attribute(), node) {
        (id::NODE_DESCRIPTION, _) => (modifier == 0).then(|| node.description()),
        (id::NODE_INFO, _) => (modifier == 0).then(|| node.node_info()),
        // The top bit says that the asker knows the extended speeds.
        (id::PORT_INFO, _) => {
            u8::try_from(modifier << 1 >> 1).ok().and_then(|it| node.port_info(it))
        }
        (id::GUID_INFO, _) => node.guid_block(modifier),
        // The switch enforces no partitions, so its other ports have no table.
        (id::PKEY_TABLE, Node::Switch { .. }) if modifier >> 16 != 0 => None,
        (id::PKEY_TABLE, _) => node.pkey_block(usize::from(modifier as u16)),
        // There is one lane for data, which every service level takes.
        (id::SL_TO_VL_TABLE, _) => (second.max(low) <= port_count).then(Vec::new),
        (id::SWITCH_INFO, Node::Switch { subnet, .. }) => {
            (modifier == 0).then(|| subnet.switch_info())
        }
        (id::SM_INFO, Node::Switch { subnet, .. }) => Some(subnet.sm_info()),
        (id::LINEAR_FORWARDING_TABLE, Node::Switch { subnet, .. }) => {
            let is_unicast = modifier < u32::from(Subnet::FIRST_MLID) / BLOCK_LEN as u32;
            is_unicast.then(|| subnet.forwarding_block(modifier as u16))
        }
        (id::MULTICAST_FORWARDING_TABLE, Node::Switch { subnet, .. }) => {
            let (position, index) = ((modifier >> 28) as u8, modifier as u16 & 0x1ff);
            (position <= port_count / 16)
                .then(|| multicast_block(&subnet.multicast_exits(), position, index))
        }
        _ => return Err(Status::BAD_ATTRIBUTE),
    };
    data.ok_or(Status::BAD_VALUE)
}

/// The configuration decides what a port is, so a Set may change nothing but the counts of violations.
fn set_port_info(request: &Mad, node: Node<'_>) -> Result<Answer, Status> {
    use port_info::*;
    let (mut info, wanted) = (get(request, node)?, request.data());
    let port = node.end_port(request.modifier() as u8);
    let is_kept = |field: &crate::Field| field.is_equal(&info, wanted);
    let of_end_port = [M_KEY, GID_PREFIX, LID, SM_LID, LMC, SM_SL];
    // In these, 0 asks for no change.
    let optional = [STATE, PHYSICAL_STATE, WIDTH_ENABLED, SPEED_ENABLED, EXTENDED_SPEED_ENABLED];
    if port.is_some() && !of_end_port.iter().all(is_kept)
        || !optional.iter().all(|field| field.get(wanted) == 0 || is_kept(field))
        || !is_kept(&NEIGHBOUR_MTU)
    {
        return Err(Status::BAD_VALUE);
    }
    let mut cleared = Vec::new();
    for (field, name) in VIOLATIONS.into_iter().filter(|(field, _)| field.get(wanted) == 0) {
        field.set(&mut info, 0_u8);
        cleared.push(name.into());
    }
    let change = port.filter(|it| !it.is_switch()).map(|it| (it.number, Change::Clear(cleared)));
    Ok(Answer::success(request, &info).after(change))
}

pub(super) fn answer(request: &Mad, node: Node<'_>) -> Result<Answer, Status> {
    match (request.method(), request.attribute()) {
        (Method::GET, _) => get(request, node).map(|data| Answer::success(request, &data)),
        (_, id::PORT_INFO) => set_port_info(request, node),
        (_, id::NODE_DESCRIPTION | id::NODE_INFO) => Err(Status::BAD_ATTRIBUTE),
        // A table may be set to what it is.
        _ => match Answer::success(request, &get(request, node)?) {
            same if same.mad().data() == request.data() => Ok(same),
            _ => Err(Status::BAD_VALUE),
        },
    }
}
