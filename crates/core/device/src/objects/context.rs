//! An open device, with its asynchronous events, protection domains and address handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use softverbs_config::Call;
use softverbs_os::lock;
use softverbs_proto::explain::Subject;
use softverbs_proto::verbs::{Address, PdId};
use softverbs_queues::{AsyncEvent, EventQueue};
use softverbs_report::resources::{Listing, Resource};
use softverbs_report::{Error, Result};

use crate::device::Device;
use crate::quota::Share;
use softverbs_diagnostics::explain::check_grh;

#[derive(Debug)]
pub struct Context {
    device: Arc<Device>,
    pub(super) events: Arc<EventQueue<AsyncEvent>>,
    pub(super) listing: Listing,
}

impl Device {
    pub fn open(self: &Arc<Self>) -> Result<Arc<Context>> {
        self.start()?;
        self.check_call(Call::OpenDevice)?;
        self.join_keeper_early();
        let events = self.subscribers.subscribe()?;
        Ok(Arc::new(Context {
            device: Arc::clone(self),
            events,
            listing: self.list(Resource::Context),
        }))
    }
}

impl Context {
    #[inline]
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn events(&self) -> &EventQueue<AsyncEvent> {
        &self.events
    }

    pub fn alloc_pd(self: &Arc<Self>) -> Result<Arc<Pd>> {
        self.device.check_call(Call::AllocPd)?;
        let max = self.device.limits().max_pd;
        let (free, issued) = &mut *lock(&self.device.quotas.pd_ids);
        let id = match free.pop() {
            Some(id) => id,
            None if *issued < max => PdId(std::mem::replace(issued, *issued + 1)),
            None => return Err(Error::Exhausted { what: "protection domains", max }),
        };
        let listing = self.device.list(Resource::Pd { context: self.listing.number() });
        Ok(Arc::new(Pd { context: Arc::clone(self), id, has_had_ud_qp: false.into(), listing }))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            self.device.management.report_counters();
        }
    }
}

/// A protection domain.
#[derive(Debug)]
pub struct Pd {
    context: Arc<Context>,
    id: PdId,
    pub(super) has_had_ud_qp: AtomicBool,
    pub(super) listing: Listing,
}

impl Pd {
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn id(&self) -> PdId {
        self.id
    }

    pub fn create_ah(self: &Arc<Self>, address: &Address) -> Result<Ah> {
        let device = self.device();
        device.check_call(Call::CreateAh)?;
        if device.settings().is_iwarp() {
            return Err(Error::Unsupported("iWARP has no datagrams"));
        }
        match device.ports().fresh_topology().endpoints(address) {
            // An adapter cannot know which LIDs are in use.
            Ok(_) | Err(Error::NoSuchLid(_)) => {}
            Err(error) => return Err(error),
        }
        let is_roce = !device.settings().is_infiniband();
        // RoCE needs a GID. Programs that know only LIDs are let off, to reach QPs of this host.
        if is_roce && !address.is_global && address.dlid == 0 && !self.has_had_ud_qp.load(Relaxed) {
            return Err(Error::Invalid(
                "an address handle needs a GID: set is_global and grh.dgid",
            ));
        }
        check_grh(device.settings(), Subject::AddressHandle, address)?;
        Ok(Ah { address: *address, _share: device.quotas.ahs.take()?, _pd: Arc::clone(self) })
    }

    #[inline]
    pub(super) fn device(&self) -> &Device {
        &self.context.device
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        if let Ok(device) = self.device().live() {
            lock(&device.quotas.pd_ids).0.push(self.id);
        }
    }
}

/// An address handle: an address vector that has been checked.
#[derive(Debug)]
pub struct Ah {
    address: Address,
    _share: Share,
    _pd: Arc<Pd>,
}

impl Ah {
    #[inline]
    pub fn address(&self) -> &Address {
        &self.address
    }
}
