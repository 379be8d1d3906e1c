//! The memory of a QP's peer on this host, as messages that go by reference reach it.

use std::sync::Arc;

use softverbs_memory::Keys;
use softverbs_memory::direct::{DirectCopy, Means, Requester};
use softverbs_proto::verbs::Core;
use softverbs_wire::{Key, Qpn};

use super::outbound::Outbound;

pub struct PeerMemory {
    outbound: Arc<Outbound>,
    peer: Qpn,
}

impl PeerMemory {
    pub(super) fn new(outbound: &Arc<Outbound>, peer: Qpn) -> Self {
        Self { outbound: Arc::clone(outbound), peer }
    }

    /// Makes the whole copy, or returns `None`. `proceeds` has the last say, once the peer could
    /// revoke the access.
    pub fn copy(
        &self,
        (core, keys): (&Core, &Keys),
        copy: &DirectCopy<'_>,
        proceeds: impl FnOnce() -> bool,
    ) -> Option<()> {
        let (grant, from) = (self.outbound.grant()?, self.requester(core, keys));
        let target = grant.locate(&from, copy)?;
        let by_call = || grant.allows_system_calls().then_some(Means::SystemCall);
        let means = grant.mapping_for(&target, copy).or_else(by_call)?;
        grant.carry_out(self.outbound.accesses(), &from, (copy, &target), &means, proceeds)
    }

    /// See [`Grant::scatter`](softverbs_memory::direct::Grant::scatter).
    pub fn scatter(
        &self,
        (core, keys): (&Core, &Keys),
        writes: (Key, &[(u64, usize)]),
        data: &[u8],
    ) -> Option<usize> {
        let grant = self.outbound.grant().filter(|grant| grant.allows_system_calls())?;
        grant.scatter(self.outbound.accesses(), &self.requester(core, keys), writes, data)
    }

    fn requester<'a>(&self, core: &Core, keys: &'a Keys) -> Requester<'a> {
        Requester { qpn: core.spec().qpn, peer: self.peer, mtu: core.attr().path_mtu, keys }
    }
}
