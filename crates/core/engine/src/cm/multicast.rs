//! Multicast joins. RoCEv2 has no subnet manager to ask: the MGID is the group's IP address.

use std::net::IpAddr;

use softverbs_proto::verbs::{Address, QpType};

use super::{Error, EventKind, IdKey, Phase, Result, State};
use crate::udp::DEFAULT_HOP_LIMIT;

impl State {
    pub(super) fn join_group(&mut self, id: IdKey, group: IpAddr) -> Result<()> {
        const ACTION: &str = "join a multicast group with";
        let record = self.record(id)?;
        if record.qp_type != QpType::Ud {
            return Err(Error::QpType { action: ACTION, qp_type: record.qp_type });
        }
        if !matches!(record.phase, Phase::Bound | Phase::AddressResolved) {
            return Err(record.wrong_phase(ACTION));
        }
        let (endpoint, group) = (record.endpoint(ACTION)?, group.to_canonical());
        if !group.is_multicast() {
            return Err(crate::Error::Invalid("that is not a multicast address").into());
        }
        if endpoint.gid.ip().is_ipv4() != group.is_ipv4() {
            return Err(Error::Family { from: endpoint.gid.ip(), to: group });
        }
        let address = Address {
            dgid: group.into(),
            sgid_index: endpoint.gid_index,
            hop_limit: DEFAULT_HOP_LIMIT,
            traffic_class: record.options.traffic_class,
            is_global: true,
            port: endpoint.port,
            ..Address::default()
        };
        self.report(id, EventKind::GroupJoined(address), &[]);
        Ok(())
    }
}
