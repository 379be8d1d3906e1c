//! UD multicast (IBTA 10.5): every attached QP gets one copy of a datagram sent to its group.
//!
//! The sender gives one copy to each local process in the group, through shared memory, and one to
//! the interface of its source address, by IP multicast. The receiving process makes the copies for
//! its QPs. Without shared memory, the kernel loops the interface's copy back instead.

use std::sync::Arc;

use softverbs_config::limits::Limits;
use softverbs_link::{Links, Membership};
use softverbs_os::lock;
use softverbs_proto::ib::Packet;
use softverbs_proto::verbs::Discard;
use softverbs_report::{Carrier, Error, Result};
use softverbs_wire::{Gid, Qpn};

use super::{Dispatcher, deliver_datagram};

pub(super) struct Group {
    qps: Arc<[Qpn]>,
    _membership: Membership,
}

impl Dispatcher {
    /// Hands a datagram to each QP of the group that it is addressed to. No QP may be locked.
    pub(super) fn deliver_to_group(&self, packet: &Packet<'_>, by: Carrier) -> Result<(), Discard> {
        let group = packet.envelope.filter(|_| packet.header.dest_qp == Qpn::MULTICAST);
        let qps =
            group.and_then(|to| Some(lock(&self.groups).get(&to.destination_gid())?.qps.clone()));
        for qp in qps.ok_or(Discard::NoSuchQp)?.iter().filter_map(|&qpn| self.qps.get(qpn)) {
            if let Err(reason) = deliver_datagram(&qp, packet, by) {
                self.env.counters.discard(reason);
            }
        }
        Ok(())
    }

    /// Attaching a QP again changes nothing.
    pub fn attach(&self, links: &Links, qpn: Qpn, mgid: Gid) -> Result<()> {
        let Limits { max_mcast_grp, max_mcast_qp_attach, .. } = self.env.settings.limits;
        if max_mcast_grp == 0 || max_mcast_qp_attach == 0 {
            return Err(Error::Absent("multicast groups"));
        }
        let mut groups = lock(&self.groups);
        let is_full = groups.len() >= max_mcast_grp as usize;
        match groups.get_mut(&mgid) {
            Some(group) if group.qps.contains(&qpn) => {}
            Some(group) if group.qps.len() >= max_mcast_qp_attach as usize => {
                let what = "places in the multicast group";
                return Err(Error::Exhausted { what, max: max_mcast_qp_attach });
            }
            Some(group) => group.qps = group.qps.iter().copied().chain([qpn]).collect(),
            None if is_full => {
                return Err(Error::Exhausted { what: "multicast groups", max: max_mcast_grp });
            }
            None => {
                let _membership = links.join_group(mgid)?;
                groups.insert(mgid, Group { qps: [qpn].into(), _membership });
            }
        }
        Ok(())
    }

    /// Takes a QP out of the groups that `picks` selects, and returns whether it was in any.
    pub fn detach(&self, qpn: Qpn, picks: impl Fn(Gid) -> bool) -> bool {
        let mut found = false;
        lock(&self.groups).retain(|&mgid, group| {
            if picks(mgid) && group.qps.contains(&qpn) {
                group.qps = group.qps.iter().copied().filter(|&other| other != qpn).collect();
                found = true;
            }
            !group.qps.is_empty()
        });
        found
    }

    pub fn groups(&self) -> Vec<(Gid, Arc<[Qpn]>)> {
        lock(&self.groups).iter().map(|(&mgid, group)| (mgid, group.qps.clone())).collect()
    }

    pub fn is_attached(&self, qpn: Qpn) -> bool {
        lock(&self.groups).values().any(|group| group.qps.contains(&qpn))
    }
}
