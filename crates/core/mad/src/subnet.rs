//! A view of a subnet: one switch, which has the subnet manager, and the ports that are cabled to it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use softverbs_proto::verbs::Discard;
use softverbs_wire::infiniband::{FULL_MEMBER, pkeys_match};
use softverbs_wire::{Gid, Lid};

use crate::attributes::{member_record, service_record};

const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;

/// A link's width, speed and MTU, in the codes of `ibv_port_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub width: u8,
    pub speed: u32,
    pub mbps: u32,
    pub mtu: u8,
}

/// A port's counters, by the names of their files in sysfs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters(pub BTreeMap<String, u64>);

impl Counters {
    /// These two belong to PortInfo, and have no file.
    pub const PKEY_VIOLATIONS: &str = Discard::BadPkey.name();
    pub const QKEY_VIOLATIONS: &str = Discard::BadQkey.name();

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}

/// Which optional fields of an [`EndPort`] are filled in. Only the running programs know the counters
/// and the groups, so asking for those takes longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    Basic,
    Counters,
    Groups,
}

/// A port that has a LID, with what it says of its node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndPort {
    pub node_guid: u64,
    pub description: String,
    pub port_count: u8,
    pub vendor_id: u32,
    pub device_id: u16,
    pub revision: u32,

    /// It is 0 for the switch's own port.
    pub number: u8,
    pub guid: u64,
    pub prefix: u64,
    pub lid: u16,
    pub lmc: u8,
    pub sm_lid: u16,
    pub capabilities: u32,
    pub is_active: bool,
    /// The code of PortPhysicalState.
    pub physical_state: u8,
    pub link: Link,
    pub pkeys: Vec<u16>,

    pub counters: Counters,
    /// Those of the switch's port at the other end of the cable.
    pub switch_counters: Counters,
    /// The MGIDs to which its QPs are attached.
    pub attached: Vec<u128>,
    /// The MCMemberRecords and ServiceRecords that the subnet's database has for it.
    pub memberships: Vec<Vec<u8>>,
    pub services: Vec<Vec<u8>>,
}

impl EndPort {
    pub const MAX_MEMBERSHIPS: usize = 128;
    pub const MAX_SERVICES: usize = 32;
    /// A ServiceRecord, with the service's own data.
    pub const SERVICE_LEN: usize = service_record::LEN + 64;

    /// Whether the agents can use a description that has come from another host.
    pub fn is_well_formed(&self) -> bool {
        self.number > 0
            && self.lmc < 8
            && self.lid < Subnet::FIRST_MLID
            && self.lid.trailing_zeros() >= self.lmc.into()
            && self.memberships.iter().all(|it| it.len() == member_record::LEN)
            && self.services.iter().all(|it| it.len() == Self::SERVICE_LEN)
    }

    pub fn is_switch(&self) -> bool {
        self.number == 0
    }

    pub fn gid(&self) -> u128 {
        u128::from(self.prefix) << 64 | u128::from(self.guid)
    }

    /// A port also has its GUID under the link-local prefix (IBTA 4.1.1).
    pub fn has_gid(&self, gid: u128) -> bool {
        gid as u64 == self.guid && [self.prefix, LINK_LOCAL_PREFIX].contains(&((gid >> 64) as u64))
    }

    pub fn has_lid(&self, lid: u16) -> bool {
        lid >> self.lmc == self.lid >> self.lmc
    }

    /// The index of the entry that admits a packet with this P_Key: one of its partition, where the
    /// two are not both limited members (IBTA 10.9.3).
    pub fn pkey_index(&self, pkey: u16) -> Option<u16> {
        self.pkeys.iter().position(|&own| pkeys_match(own, pkey)).map(|index| index as u16)
    }

    pub(crate) fn is_in_partition(&self, pkey: u16) -> bool {
        self.pkey_index(pkey | FULL_MEMBER).is_some()
    }
}

/// What a request changes at a port. Its host keeps the result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// These counters begin again at 0.
    Clear(Vec<String>),
    /// Likewise, at the switch's end of the cable.
    ClearAtSwitch(Vec<String>),
    /// Replaces the port's MCMemberRecord for the group. One with no JoinState only removes it.
    Membership(Vec<u8>),
    /// Replaces the port's ServiceRecord with the same ID and P_Key. One with no lease only removes it.
    Service(Vec<u8>),
}

#[derive(Clone, Debug, Default)]
pub struct Subnet {
    /// The switch's port 0.
    pub switch: EndPort,
    /// What is at the other end of each of its cables, from port 1 on, if that has power.
    pub cables: Vec<Option<EndPort>>,
    /// The subnet manager's ActCount.
    pub activity: u32,
}

impl Subnet {
    pub const MAX_CABLES: usize = 254;
    pub const FIRST_MLID: u16 = 0xc000;

    /// The subnet of the port `own`, with a switch that is a full member of every partition.
    pub fn new(
        own: &EndPort,
        guid: u64,
        description: String,
        cables: Vec<Option<EndPort>>,
    ) -> Self {
        const IS_SM: u32 = 0x2;
        const HAS_SYSTEM_GUID: u32 = 0x800;
        const OWN_VENDOR_ID: u32 = 0x02_5356;
        let cables: Vec<_> = cables.into_iter().take(Self::MAX_CABLES).collect();
        let ports = || cables.iter().flatten().chain([own]);
        let partitions = ports().flat_map(|port| &port.pkeys).map(|pkey| pkey | FULL_MEMBER);
        let mut pkeys: Vec<_> =
            partitions.chain([0xffff]).filter(|&it| it != FULL_MEMBER).collect();
        pkeys.sort_by_key(|&pkey| (pkey != 0xffff, pkey));
        pkeys.dedup();
        let switch = EndPort {
            node_guid: guid,
            description,
            port_count: cables.len() as u8,
            vendor_id: OWN_VENDOR_ID,
            guid,
            prefix: own.prefix,
            lid: own.sm_lid,
            sm_lid: own.sm_lid,
            capabilities: IS_SM | HAS_SYSTEM_GUID,
            is_active: true,
            physical_state: 5,
            link: ports().map(|port| port.link).max_by_key(|link| link.mbps).unwrap_or(own.link),
            pkeys,
            ..EndPort::default()
        };
        Self { switch, cables, activity: 0 }
    }

    pub(crate) fn mlid_of(mgid: u128) -> u16 {
        Lid::of_group(Gid(mgid.to_be_bytes())).0
    }

    /// The port at the other end of a cable, whether or not the link is up.
    pub fn cabled_to(&self, number: u8) -> Option<&EndPort> {
        self.cables.get(usize::from(number).checked_sub(1)?)?.as_ref()
    }

    /// The adapters' ports whose links are up, each with the number of its port on the switch.
    pub fn adapters(&self) -> impl Iterator<Item = (u8, &EndPort)> + Clone {
        let numbered = (1..=u8::MAX).zip(&self.cables);
        numbered
            .filter_map(|(number, port)| Some((number, port.as_ref().filter(|it| it.is_active)?)))
    }

    /// The switch's port 0, and then [`Self::adapters`].
    pub fn end_ports(&self) -> impl Iterator<Item = (u8, &EndPort)> + Clone {
        std::iter::once((0, &self.switch)).chain(self.adapters())
    }
}
