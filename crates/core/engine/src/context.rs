//! An open device, with its asynchronous events, protection domains and address handles.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use softverbs_proto::verbs::{Address, PdId, QpEvent};

use crate::fault::Call;
use crate::limits::Limits;
use crate::node::Node;
use crate::os::lock;
use crate::{Device, Error, EventQueue, Result};

/// Something that happened outside any call. `tag` is what the object was created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    Qp { tag: u64, event: QpEvent },
    CqOverrun { tag: u64 },
    SrqLimitReached { tag: u64 },
    PortActive { port: u8 },
    PortError { port: u8 },
    GidChange { port: u8 },
    DeviceFatal,
}

/// Counts the objects of one kind against their limit.
#[derive(Debug)]
pub(crate) struct Quota {
    what: &'static str,
    max: u32,
    used: AtomicU32,
}

/// One object's share of a [`Quota`].
#[derive(Debug)]
pub(crate) struct Share(Arc<Quota>);

impl Quota {
    fn new(what: &'static str, max: u32) -> Arc<Self> {
        Arc::new(Self { what, max, used: AtomicU32::new(0) })
    }

    pub fn take(self: &Arc<Self>) -> Result<Share> {
        if self.max == 0 {
            return Err(Error::Absent(self.what));
        }
        match self.used.fetch_update(Relaxed, Relaxed, |used| (used < self.max).then_some(used + 1))
        {
            Ok(_) => Ok(Share(Arc::clone(self))),
            Err(_) => Err(Error::Exhausted { what: self.what, max: self.max }),
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Quotas {
    pub cqs: Arc<Quota>,
    pub srqs: Arc<Quota>,
    pub mrs: Arc<Quota>,
    pub mws: Arc<Quota>,
    /// The bytes that an adapter would have pinned.
    pub locked: AtomicU64,
    ahs: Arc<Quota>,
    /// The ids that were given back, and how many were ever given out.
    pd_ids: Mutex<(Vec<PdId>, u32)>,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        Self {
            cqs: Quota::new("CQs", limits.max_cq),
            srqs: Quota::new("SRQs", limits.max_srq),
            mrs: Quota::new("memory regions", limits.max_mr),
            mws: Quota::new("memory windows", limits.max_mw),
            locked: AtomicU64::new(0),
            ahs: Quota::new("address handles", limits.max_ah),
            pd_ids: Mutex::default(),
        }
    }
}

#[derive(Debug)]
pub struct Context {
    device: Arc<Device>,
    pub(crate) events: Arc<EventQueue<AsyncEvent>>,
}

impl Device {
    pub fn open(self: &Arc<Self>) -> Result<Arc<Context>> {
        self.node()?.start()?;
        self.node()?.check_call(Call::OpenDevice)?;
        self.node.wire.keeper.join_early(&self.node);
        let events = Arc::new(EventQueue::new()?);
        let mut listeners = lock(&self.node()?.listeners);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(&events));
        Ok(Arc::new(Context { device: Arc::clone(self), events }))
    }
}

impl Context {
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn events(&self) -> &EventQueue<AsyncEvent> {
        &self.events
    }

    pub fn alloc_pd(self: &Arc<Self>) -> Result<Arc<Pd>> {
        self.node()?.check_call(Call::AllocPd)?;
        let max = self.device.limits().max_pd;
        let (free, issued) = &mut *lock(&self.node()?.quotas.pd_ids);
        let id = match free.pop() {
            Some(id) => id,
            None if *issued < max => PdId(std::mem::replace(issued, *issued + 1)),
            None => return Err(Error::Exhausted { what: "protection domains", max }),
        };
        Ok(Arc::new(Pd { context: Arc::clone(self), id, has_had_ud_qp: AtomicBool::new(false) }))
    }

    #[inline]
    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        self.device.node()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Ok(node) = self.node() {
            node.report_counters();
        }
    }
}

/// A protection domain.
#[derive(Debug)]
pub struct Pd {
    context: Arc<Context>,
    id: PdId,
    pub(crate) has_had_ud_qp: AtomicBool,
}

impl Pd {
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn id(&self) -> PdId {
        self.id
    }

    pub fn create_ah(self: &Arc<Self>, address: &Address) -> Result<Ah> {
        let node = self.node()?;
        node.check_call(Call::CreateAh)?;
        if node.settings.is_iwarp() {
            return Err(Error::Unsupported("iWARP has no datagrams"));
        }
        node.fresh_topology().endpoints(address)?;
        // RoCE needs a GID. Programs that know only LIDs are let off, to reach QPs of this host.
        if !address.is_global && address.dlid == 0 && !self.has_had_ud_qp.load(Relaxed) {
            return Err(Error::Invalid(
                "an address handle needs a GID: set is_global and grh.dgid",
            ));
        }
        if node.settings.strict {
            node.audit_address_handle(address);
        }
        Ok(Ah { address: *address, _share: node.quotas.ahs.take()?, _pd: Arc::clone(self) })
    }

    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        self.context.node()
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        if let Ok(node) = self.node() {
            lock(&node.quotas.pd_ids).0.push(self.id);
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
