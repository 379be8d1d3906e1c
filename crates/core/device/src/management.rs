//! What commands may see of a device and do to it, while the program does not call it.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use serde_json::Value;
use softverbs_config::{LinkRate, PortName};
use softverbs_link::{Environment, Links};
use softverbs_os::{self as os, lock};
use softverbs_proto::verbs::Discard;
use softverbs_report::resources::{Inventory, Resource, ResourcePage};
use softverbs_report::{CountersFile, Result};
use softverbs_wire::{Gid, Qpn};

use crate::ports::PortMonitor;
use crate::qp::QpTable;
use crate::receive::Dispatcher;
use crate::status::{DeviceStatus, Page, PortStatus, by_carrier, describe_qp, qp_attributes};
use softverbs_diagnostics::fault::FaultTable;

/// The QPs in one answer. The progress thread makes it, and packets wait meanwhile.
const PAGE: usize = 256;

type Describe = dyn Fn() -> Value + Send + Sync;

/// It does not keep the device open, so the progress thread may hold it.
pub struct Management {
    pub(crate) links: Arc<Links>,
    pub(crate) ports: Arc<PortMonitor>,
    pub faults: Arc<FaultTable>,
    pub inventory: Arc<Inventory>,
    pub(crate) qps: Arc<QpTable>,
    dispatcher: Arc<Dispatcher>,
    pub(crate) counters_file: OnceLock<CountersFile>,
    /// See [`Page::id`].
    id: u64,
    sections: Mutex<Vec<(String, Weak<Describe>)>>,
}

/// Keeps a section in the device's status until it is dropped.
#[must_use]
pub struct StatusSection {
    _describe: Arc<Describe>,
}

impl Management {
    pub(crate) fn new(
        links: Arc<Links>,
        ports: Arc<PortMonitor>,
        faults: Arc<FaultTable>,
        qps: Arc<QpTable>,
        dispatcher: Arc<Dispatcher>,
    ) -> Arc<Self> {
        let (counters_file, sections) = Default::default();
        let (inventory, id) = (Inventory::new(), os::random());
        Arc::new(Self {
            links,
            ports,
            faults,
            inventory,
            qps,
            dispatcher,
            counters_file,
            id,
            sections,
        })
    }

    pub fn env(&self) -> &Environment {
        &self.links.env
    }

    /// Switches the ports that `name` stands for off or on, and returns how many there are.
    pub fn set_ports_enabled(&self, name: &PortName, enabled: bool) -> Result<usize> {
        self.env()
            .ports
            .named(name)
            .map(|port| self.ports.set_enabled(port, enabled).map(|()| 1))
            .sum()
    }

    /// Gives the ports that `name` stands for this rate, and returns how many there are.
    pub fn set_ports_rate(&self, name: &PortName, rate: LinkRate) -> Result<usize> {
        self.env().ports.named(name).map(|port| self.ports.set_rate(port, rate).map(|()| 1)).sum()
    }

    /// The multicast groups to which QPs on `port` are attached.
    pub fn groups(&self, port: u8) -> Vec<Gid> {
        let is_on_port = |&qpn: &Qpn| self.qps.get(qpn).is_some_and(|qp| qp.query().port == port);
        let groups = self.dispatcher.groups().into_iter();
        groups.filter(|(_, qps)| qps.iter().any(is_on_port)).map(|(mgid, _)| mgid).collect()
    }

    /// Brings the ports' counters up to date, and the counters file if there is one.
    pub fn report_counters(&self) {
        self.env().counters.save();
        self.counters_file.get().inspect(|file| file.report());
    }

    pub(crate) fn add_section(&self, name: &str, describe: Arc<Describe>) -> StatusSection {
        let mut sections = lock(&self.sections);
        sections.retain(|(_, describe)| describe.strong_count() > 0);
        sections.push((name.into(), Arc::downgrade(&describe)));
        StatusSection { _describe: describe }
    }

    /// Describes the QPs whose numbers' low bits are `from` or more.
    pub fn status(&self, from: u16) -> Page {
        let mut qps = self.qps.starting_at(from);
        let listed = qps.by_ref().take(PAGE).map(|qp| describe_qp(&qp)).collect();
        let next = qps.next().map(|qp| qp.host.qpn.get() as u16);
        let mut page = Page { id: self.id, pid: std::process::id(), next, ..Page::default() };
        if from == 0 {
            page.process = process_name().unwrap_or_default();
            page.device = self.describe_device();
        }
        page.device.qps = listed;
        page
    }

    /// The first page has the ids of rdma_cm too.
    pub fn resources(&self, number: u32) -> ResourcePage {
        let mut page = self.inventory.page(number, &self.env().settings.name);
        for (_, resource) in &mut page.resources {
            if let Resource::Qp { qpn, attributes, .. } = resource {
                *attributes = self.qps.get(Qpn::new(*qpn)).map(|qp| qp_attributes(&qp).into());
            }
        }
        let ids = self.env().agent().filter(|_| number == 0).into_iter().flat_map(|cm| cm.ids());
        let listed = |(index, id)| (self.inventory.number(index), Resource::CmId(Box::new(id)));
        page.resources.extend(ids.map(listed));
        page
    }

    fn describe_device(&self) -> DeviceStatus {
        let (env, topology) = (self.env(), self.env().ports.topology());
        let ports = (1..).zip(&topology.ports).map(|(number, port)| PortStatus {
            number,
            state: if port.active { "active" } else { "down" }.into(),
        });
        let sections = lock(&self.sections).clone().into_iter().filter_map(|(name, describe)| {
            let describe = describe.upgrade()?;
            // Another layer's bug must not end the progress thread.
            let said = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| describe()));
            Some((name, said.unwrap_or_default()))
        });
        DeviceStatus {
            name: env.settings.name.clone(),
            transport: env.settings.transport.name().into(),
            ports: ports.collect(),
            listeners: env.agent().map(|cm| cm.listeners()).unwrap_or_default(),
            traffic: by_carrier(env.counters.all_traffic()).collect(),
            dropped: Discard::ALL.map(|it| (it.name().into(), env.counters.discarded(it))).into(),
            faults: self.faults.reports(),
            qp_count: self.qps.len(),
            qps: Vec::new(),
            sections: sections.collect(),
        }
    }
}

fn process_name() -> Option<String> {
    if let Ok(name) = std::fs::read("/proc/self/comm") {
        return Some(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into());
    }
    Some(Path::new(&std::env::args_os().next()?).file_name()?.to_string_lossy().into())
}
