//! UD multicast (IBTA 10.5): every attached QP gets one copy of a datagram sent to its group.
//!
//! The sender gives one copy to each local process that the [`roster`] lists, through shared
//! memory, and one to the link of its source address, by IP multicast. The receiving process makes
//! the copies for its QPs. Without shared memory, the kernel loops the link's copy back instead.

mod roster;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use softverbs_proto::ib::Packet;
use softverbs_proto::verbs::{Discard, QpType};
use softverbs_wire::{Gid, Qpn};

use self::roster::{Listing, Roster};
use crate::fault::Call;
use crate::limits::Limits;
use crate::node::Node;
use crate::os::lock;
use crate::udp::Endpoint;
use crate::{Carrier, Error, Qp, Result};

struct Group {
    qps: Arc<[Qpn]>,
    _listing: Listing,
    _wire: Option<Arc<Endpoint>>,
}

/// The groups to which this process's QPs are attached.
#[derive(Default)]
pub(crate) struct Groups {
    joined: Mutex<HashMap<Gid, Group>>,
    pub roster: Roster,
}

impl Groups {
    /// Hands a datagram to each QP of the group that it is addressed to. No QP may be locked.
    pub fn deliver(&self, node: &Node, packet: &Packet<'_>, by: Carrier) -> Result<(), Discard> {
        let group = packet.envelope.filter(|_| packet.header.dest_qp == Qpn::MULTICAST);
        let qps = group.and_then(|to| Some(lock(&self.joined).get(&to.destination)?.qps.clone()));
        for qp in qps.ok_or(Discard::NoSuchQp)?.iter().filter_map(|&qpn| node.qps.get(qpn)) {
            let outcome = qp.enter(|transport, cx| {
                if cx.link.is_down() {
                    return Err(Discard::PortDown);
                }
                qp.meter.switch_to(by);
                crate::fault::receive(transport, cx, packet)
            });
            if let Err(reason) = outcome {
                node.counters.discard(reason);
            }
        }
        Ok(())
    }

    /// Takes a QP out of the groups that `picks` selects, and returns whether it was in any.
    pub fn remove(&self, qpn: Qpn, picks: impl Fn(Gid) -> bool) -> bool {
        let mut found = false;
        lock(&self.joined).retain(|&mgid, group| {
            if picks(mgid) && group.qps.contains(&qpn) {
                group.qps = group.qps.iter().copied().filter(|&other| other != qpn).collect();
                found = true;
            }
            !group.qps.is_empty()
        });
        found
    }
}

impl Qp {
    /// Has the QP receive what is sent to `mgid`. Attaching it again changes nothing.
    pub fn attach(&self, mgid: Gid) -> Result<()> {
        let node = self.pd().node()?;
        node.check_call(Call::AttachMcast)?;
        if self.init().kind != QpType::Ud || !mgid.ip().is_multicast() {
            return Err(Error::Invalid("only a UD QP can be attached, and to a multicast GID"));
        }
        let (fabric, topology) = (node.join()?, node.fresh_topology());
        let mut joined = lock(&node.groups.joined);
        let Limits { max_mcast_grp, max_mcast_qp_attach, .. } = node.settings.limits;
        if max_mcast_grp == 0 || max_mcast_qp_attach == 0 {
            return Err(Error::Absent("multicast groups"));
        }
        let is_full = joined.len() >= max_mcast_grp as usize;
        match joined.get_mut(&mgid) {
            Some(group) if group.qps.contains(&self.qpn()) => {}
            Some(group) if group.qps.len() >= max_mcast_qp_attach as usize => {
                let what = "places in the multicast group";
                return Err(Error::Exhausted { what, max: max_mcast_qp_attach });
            }
            Some(group) => group.qps = group.qps.iter().copied().chain([self.qpn()]).collect(),
            None if is_full => {
                return Err(Error::Exhausted { what: "multicast groups", max: max_mcast_grp });
            }
            None => {
                let _wire = Endpoint::for_group(node, &topology, mgid)?;
                let _listing = Listing::new(fabric, mgid).map_err(Error::os("join a group"))?;
                joined.insert(mgid, Group { qps: [self.qpn()].into(), _listing, _wire });
            }
        }
        Ok(())
    }

    pub fn detach(&self, mgid: Gid) -> Result<()> {
        let node = self.pd().node()?;
        // An adapter would have delivered all that has arrived by now.
        node.drain_links();
        let found = node.groups.remove(self.qpn(), |group| group == mgid);
        if found { Ok(()) } else { Err(Error::Invalid("the QP is not attached to that group")) }
    }

    /// Whether it is attached to any group.
    pub fn is_attached(&self) -> bool {
        self.pd().node().is_ok_and(|node| {
            lock(&node.groups.joined).values().any(|group| group.qps.contains(&self.qpn()))
        })
    }
}
