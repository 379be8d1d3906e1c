//! Following the state of a device's ports, for its QPs, its links and its program.

use std::sync::{Arc, OnceLock};

use arc_swap::Guard;
use softverbs_config::LinkRate;
use softverbs_link::progress::{Wake, Watch};
use softverbs_link::{Links, Notice};
use softverbs_os::Fd;
use softverbs_port::{PortEvent, Topology};
use softverbs_proto::explain::{Cause, Diagnosis, Subject, Symptom};
use softverbs_queues::{AsyncEvent, Subscribers};
use softverbs_report::Result;

use crate::qp::{QpContext, QpTable};

pub struct PortMonitor {
    links: Arc<Links>,
    qps: Arc<QpTable>,
    subscribers: Arc<Subscribers>,
    watch: OnceLock<Watch>,
}

impl PortMonitor {
    pub(crate) fn new(
        links: &Arc<Links>,
        qps: &Arc<QpTable>,
        subscribers: &Arc<Subscribers>,
    ) -> Arc<Self> {
        let (links, qps, subscribers) = (links.clone(), qps.clone(), subscribers.clone());
        Arc::new(Self { links, qps, subscribers, watch: OnceLock::new() })
    }

    /// Has the progress thread follow the interfaces, where the kernel tells of their changes.
    pub(crate) fn start(self: &Arc<Self>) -> Option<()> {
        let subscription = self.links.env.ports.subscription()?;
        let copy = Fd::open(|| rustix::io::fcntl_dupfd_cloexec(subscription, 0)).ok()?;
        self.watch.get_or_init(|| self.links.env.reactor.watch(copy)).start(self).ok()
    }

    /// The ports as they are now. No QP may be locked.
    pub fn fresh_topology(&self) -> Guard<Arc<Topology>> {
        self.links.env.ports.refresh().inspect(|events| self.follow(events));
        self.links.env.ports.topology()
    }

    /// Takes a port down in this process, as if its cable were pulled, or lets it follow its
    /// interfaces again. No QP or link may be locked.
    pub(crate) fn set_enabled(&self, port: u8, enabled: bool) -> Result<()> {
        self.links.env.ports.set_enabled(port, enabled).map(|events| self.follow(&events))
    }

    /// Changes the rate that a port claims. No QP or link may be locked.
    pub(crate) fn set_rate(&self, port: u8, rate: LinkRate) -> Result<()> {
        self.links.env.ports.set_rate(port, rate).map(|events| self.follow(&events))
    }

    /// Has everything act on a change of the ports, and then tells the program.
    fn follow(&self, events: &[(u8, PortEvent)]) {
        let env = &self.links.env;
        self.qps.for_each(QpContext::follow_ports);
        if env.settings.failover {
            env.notify_agent(Notice::Ports);
        }
        if let Some(wire) = self.links.wire().filter(|_| !events.is_empty()) {
            wire.keeper.follow_addresses();
        }
        for &(port, event) in events {
            // A device that is not open only catches up with what happened earlier.
            if self.watch.get().is_some() && matches!(event, PortEvent::Active | PortEvent::Error) {
                env.counters.note_port_state(port, event == PortEvent::Error);
            }
            self.subscribers.announce(match event {
                PortEvent::Active => AsyncEvent::PortActive { port },
                PortEvent::GidChange => AsyncEvent::GidChange { port },
                PortEvent::LidChange => AsyncEvent::LidChange { port },
                PortEvent::RateChange => AsyncEvent::SpeedChange { port },
                PortEvent::Error => {
                    let symptom = Symptom::Event("IBV_EVENT_PORT_ERR");
                    let cause = Cause::PortDown { port };
                    env.explain(&Diagnosis::new(Subject::Port(port), symptom, cause));
                    AsyncEvent::PortError { port }
                }
            });
        }
    }
}

/// The interfaces have changed.
impl Wake for PortMonitor {
    fn on_ready(self: Arc<Self>) {
        self.fresh_topology();
    }
}
