//! A QP's way to one region of a local peer, which it reaches through a mapping.

use std::sync::Arc;
use std::time::Duration;

use softverbs_memory::BusyKeys;
use softverbs_memory::direct::MappedRegion;
use softverbs_os as os;
use softverbs_proto::ib::Shortcut;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Remote;
use softverbs_wire::Qpn;

use super::outbound::Outbound;

/// Its mapped memory outlives a peer, so we ask this often whether the peer has gone.
const DEATH_CHECK: Duration = Duration::from_micros(50);

/// When a peer was last seen alive.
#[derive(Default)]
pub(super) struct LastSeen(Time);

impl LastSeen {
    #[inline]
    pub fn is_alive(&mut self, outbound: &Outbound) -> bool {
        let now = os::now();
        if now - self.0 >= DEATH_CHECK {
            if outbound.has_hung_up() {
                return false;
            }
            self.0 = now;
        }
        true
    }
}

pub struct MappedRoute {
    outbound: Arc<Outbound>,
    peer: Qpn,
    /// It is taken only to be closed.
    region: Option<MappedRegion>,
    last_seen: LastSeen,
}

impl MappedRoute {
    pub(super) fn new(outbound: &Arc<Outbound>, peer: Qpn, region: MappedRegion) -> Self {
        Self {
            outbound: Arc::clone(outbound),
            peer,
            region: Some(region),
            last_seen: LastSeen::default(),
        }
    }

    /// Carries out a request, if it is for this region and all is well. The program learns of one that
    /// `is_signaled`, so then the peer must still be alive.
    #[inline(always)]
    pub fn carry_out(
        &mut self,
        keys: BusyKeys<'_>,
        request: &Shortcut<'_>,
        is_signaled: bool,
    ) -> Option<()> {
        let region = self.region.as_ref().filter(|region| region.key() == request.remote.rkey)?;
        self.outbound.grant()?.copy(
            (region, self.outbound.accesses()),
            self.peer,
            keys,
            request,
        )?;
        (!is_signaled || self.last_seen.is_alive(&self.outbound)).then_some(())
    }

    #[inline(always)]
    pub fn prefetch(&self, to: Remote) {
        self.region.as_ref().inspect(|region| region.prefetch(to));
    }

    /// Whether it can carry no more requests.
    pub fn is_revoked(&self) -> bool {
        let accesses = self.outbound.accesses();
        self.outbound.grant().is_none()
            || self.region.as_ref().is_none_or(|it| it.is_revoked(accesses))
    }
}

impl Drop for MappedRoute {
    fn drop(&mut self) {
        if !self.outbound.is_inherited() {
            self.region.take().into_iter().for_each(|it| it.close(self.outbound.accesses()));
        }
    }
}
