//! What all the links of one device work with.

use std::sync::{Arc, Weak};

use softverbs_config::Settings;
use softverbs_os::Epoch;
use softverbs_port::{Capture, Ports, Topology};
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::Diagnosis;
use softverbs_report::{Counters, Error, Result, explain};
use softverbs_wire::Gid;

use crate::agent::{Agent, AgentQueue, Notice};
use crate::progress::{Attention, Reactor, Sockets};

/// It lies below the links, and leads to no link and no QP.
pub struct Environment {
    pub settings: Arc<Settings>,
    pub epoch: Epoch,
    pub ports: Ports,
    pub counters: Arc<Counters>,
    pub capture: Option<Arc<Capture>>,
    pub reactor: Arc<Reactor>,
    pub sockets: Arc<Sockets>,
    pub attention: Attention,
    pub(crate) notices: AgentQueue,
}

impl Environment {
    pub fn new(
        settings: &Arc<Settings>,
        ports: Ports,
        counters: &Arc<Counters>,
        capture: Option<Capture>,
    ) -> Result<Arc<Self>> {
        let reactor = Reactor::new().map_err(Error::os("set up polling"))?;
        Ok(Arc::new(Self {
            settings: Arc::clone(settings),
            epoch: Epoch::current(),
            ports,
            counters: Arc::clone(counters),
            capture: capture.map(Arc::new),
            sockets: Sockets::new(&reactor).map_err(Error::os("set up polling"))?,
            reactor,
            attention: Attention::default(),
            notices: AgentQueue::default(),
        }))
    }

    /// Whether packets to `destination` go through shared memory and not over the wire.
    #[inline]
    pub fn uses_shared_memory(&self, topology: &Topology, destination: Gid) -> bool {
        !self.settings.no_shm && topology.is_local(destination)
    }

    /// Where to record an arriving packet, if anywhere. If it has come from the local process in
    /// slot `sender`, that process may have recorded it in the same file already.
    #[inline]
    pub(crate) fn capture_from(&self, sender: Option<Slot>) -> Option<&Capture> {
        self.capture.as_deref().filter(|it| sender.is_none_or(|slot| !it.has_packets_of(slot)))
    }

    /// The same for a packet on the wire, from the process in slot `sender` at the address `source`.
    pub(crate) fn capture_from_wire(&self, source: Gid, sender: Option<Slot>) -> Option<&Capture> {
        let capture = self.capture.as_deref()?;
        if self.ports.topology().is_local(source) {
            return self.capture_from(sender);
        }
        sender.is_none_or(|slot| !capture.has_packets_from(source, slot)).then_some(capture)
    }

    /// Prints a diagnosis, if that was asked for.
    pub fn explain(&self, diagnosis: &Diagnosis) {
        explain::explain(&self.settings, diagnosis);
    }

    pub fn set_agent(&self, agent: Weak<dyn Agent>) {
        self.notices.agent.get_or_init(|| agent);
    }

    pub fn agent(&self) -> Option<Arc<dyn Agent>> {
        self.notices.agent()
    }

    pub fn notify_agent(&self, notice: Notice) {
        if self.notices.push(notice) {
            self.reactor.wake();
        }
    }
}
