//! The system's libibverbs and librdmacm.
//!
//! Every object keeps alive what it was made from. In a forked child each call fails and nothing is
//! destroyed, because the kernel's objects are still the parent's.

mod cm;
mod library;
mod queue_pair;
mod queues;

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use softverbs_engine::verbs::{Access, Address};
use softverbs_engine::wire::{Key, Mtu};
use softverbs_os::Epoch;
use softverbs_sys::*;

pub use self::cm::{Channel, Id, name_for};
use self::library::{Handle, Owned, Verbs, check, make_nonblocking, verbs};
pub use self::queue_pair::{QueuePair, post_receive};
pub use self::queues::{Queue, SharedQueue};
use super::{Notice, engine_error, queue_pair_notice};
use crate::{Capabilities, DeviceInfo, Error, ErrorKind, Event, PortInfo, Qpn, Result, Transport};

struct Context {
    raw: Owned<ibv_context>,
    verbs: &'static Verbs,
    name: String,
    transport_type: c_int,
    epoch: Epoch,
}

impl Context {
    /// The library, unless this is a forked child.
    #[inline]
    fn verbs(&self) -> Result<&'static Verbs> {
        let inherited = || engine_error(softverbs_engine::Error::Inherited);
        (!self.epoch.is_inherited()).then_some(self.verbs).ok_or_else(inherited)
    }

    /// The provider's functions, which the C header calls inline.
    #[inline]
    fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table is not changed.
        unsafe { &(*self.raw.get()).ops }
    }

    fn is_iwarp(&self) -> bool {
        self.transport_type == IBV_TRANSPORT_IWARP
    }

    fn attributes(&self) -> Result<ibv_device_attr> {
        let mut attr = ibv_device_attr::default();
        // SAFETY: the context is open.
        check(unsafe { (self.verbs()?.ibv_query_device)(self.raw.get(), &raw mut attr) })?;
        Ok(attr)
    }

    fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the context is open.
        check(unsafe { (self.verbs()?.ibv_query_port)(self.raw.get(), number, &raw mut attr) })?;
        Ok(attr)
    }

    fn gid(&self, port: u8, index: u8) -> Option<IpAddr> {
        let (mut entry, query) = (ibv_gid_entry::default(), self.verbs._ibv_query_gid_ex);
        let (port, index, size) = (port.into(), index.into(), size_of_val(&entry));
        // SAFETY: the context is open, and the entry has that size.
        check(unsafe { query(self.raw.get(), port, index, &raw mut entry, 0, size) }).ok()?;
        let address = Ipv6Addr::from(entry.gid.raw);
        let is_usable = entry.gid_type != IBV_GID_TYPE_ROCE_V1 && !address.is_unspecified();
        is_usable.then(|| address.to_canonical())
    }
}

/// # Safety
///
/// `device` must be live.
unsafe fn name_of(verbs: &Verbs, device: *mut ibv_device) -> String {
    // SAFETY: the caller's promise. A device always has a name.
    unsafe { CStr::from_ptr((verbs.ibv_get_device_name)(device)) }.to_string_lossy().into()
}

/// Opens the devices whose names `picks` selects.
fn open_each(picks: impl Fn(&str) -> bool) -> Result<Vec<Result<Device>>> {
    let (verbs, mut count) = (verbs()?, 0);
    // SAFETY: the list has `count` devices, which live until it is freed or for as long as they
    // are open.
    unsafe {
        let list = match Handle::new((verbs.ibv_get_device_list)(&raw mut count)) {
            // The kernel has no RDMA subsystem.
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(Vec::new()),
            list => list?,
        };
        let open = |(device, name): (*mut ibv_device, String)| {
            let raw = Owned::new((verbs.ibv_open_device)(device), verbs.ibv_close_device)?;
            let (transport_type, epoch) = ((*device).transport_type, Epoch::current());
            let context = Context { raw, verbs, name, transport_type, epoch };
            make_nonblocking((*context.raw.get()).async_fd)?;
            Ok(Device(Arc::new(context)))
        };
        let all = (0..count as usize).map(|at| *list.get().add(at));
        let named = all.map(|device| (device, name_of(verbs, device)));
        let opened = named.filter(|(_, name)| picks(name)).map(open).collect();
        (verbs.ibv_free_device_list)(list.get());
        Ok(opened)
    }
}

/// Devices that this user cannot open are left out.
pub fn list() -> Result<Vec<DeviceInfo>> {
    open_each(|_| true)?.into_iter().flatten().map(|device| device.info()).collect()
}

pub fn open(name: &str) -> Result<Device> {
    let missing = || Error::new(ErrorKind::NotFound, "the system has no such device");
    open_each(|other| other == name)?.pop().ok_or_else(missing)?
}

pub struct Device(Arc<Context>);

impl Device {
    pub fn info(&self) -> Result<DeviceInfo> {
        let attr = self.0.attributes()?;
        let transport = match self.0.transport_type {
            IBV_TRANSPORT_IWARP => Transport::Iwarp,
            _ if self.0.port(1)?.link_layer == IBV_LINK_LAYER_ETHERNET => Transport::Roce,
            _ => Transport::InfiniBand,
        };
        let ports = (1..=attr.phys_port_cnt).map(|it| self.port(it)).collect::<Result<_>>()?;
        let (name, guid) = (self.0.name.clone(), u64::from_be(attr.node_guid));
        Ok(DeviceInfo { name, guid, transport, ports })
    }

    pub fn port(&self, number: u8) -> Result<PortInfo> {
        let attr = self.0.port(number)?;
        // iWARP's one GID holds a MAC address.
        let len = if self.0.is_iwarp() { 0 } else { attr.gid_tbl_len };
        let indexes = (0..=u8::MAX).take(len as usize);
        let gids = indexes.filter_map(|index| Some((self.0.gid(number, index)?, index)));
        let (addresses, gid_indexes) = gids.unzip();
        let mtu = Mtu::from_code(attr.active_mtu).unwrap_or_default().bytes();
        let active = attr.state == IBV_PORT_ACTIVE;
        Ok(PortInfo { number, active, mtu, lid: attr.lid, addresses, gid_indexes })
    }

    pub fn capabilities(&self) -> Result<Capabilities> {
        let attr = self.0.attributes()?;
        let count = |limit: c_int| limit.max(0) as u32;
        // librdmacm takes 255 to mean "the most".
        let depth = |limit: c_int| limit.clamp(0, 254) as u8;
        let windows = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        Ok(Capabilities {
            max_work: count(attr.max_qp_wr),
            max_segments: count(attr.max_sge).min(softverbs_engine::limits::MAX_SGE),
            max_completions: count(attr.max_cqe),
            max_shared_receives: if attr.max_srq > 0 { count(attr.max_srq_wr) } else { 0 },
            max_outgoing_reads: depth(attr.max_qp_init_rd_atom),
            max_incoming_reads: depth(attr.max_qp_rd_atom),
            atomics: attr.atomic_cap != IBV_ATOMIC_NONE,
            memory_windows: attr.device_cap_flags & windows != 0 && attr.max_mw > 0,
            multicast: attr.max_mcast_grp > 0,
            service_ids: false,
            alternate_paths: attr.device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG != 0,
        })
    }

    pub fn create_domain(&self) -> Result<Domain> {
        let Verbs { ibv_alloc_pd, ibv_dealloc_pd, .. } = *self.0.verbs()?;
        // SAFETY: the context is open, and the domain keeps it so.
        let raw = unsafe { Owned::new(ibv_alloc_pd(self.0.raw.get()), ibv_dealloc_pd) }?;
        Ok(Domain(Arc::new(Pd { raw, context: self.0.clone() })))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.0.raw.get()).async_fd) }
    }

    pub fn next_notice(&self) -> Option<Notice> {
        let verbs = self.0.verbs().ok()?;
        let mut event = ibv_async_event::default();
        // SAFETY: an event's object cannot be destroyed until the event has been acknowledged.
        unsafe {
            while (verbs.ibv_get_async_event)(self.0.raw.get(), &raw mut event) == 0 {
                let notice = notice(&event);
                (verbs.ibv_ack_async_event)(&raw mut event);
                if notice.is_some() {
                    return notice;
                }
            }
        }
        None
    }
}

/// # Safety
///
/// The event must not have been acknowledged.
unsafe fn notice(ibv_async_event { element, event_type }: &ibv_async_event) -> Option<Notice> {
    // SAFETY: the type says which kind of object the event is about. We gave each its id.
    unsafe {
        Some(Notice::Event(match *event_type {
            IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                return queue_pair_notice(Qpn((*element.qp).qp_num), *event_type, None);
            }
            IBV_EVENT_CQ_ERR => Event::CompletionQueueFailed((*element.cq).cq_context as u64),
            IBV_EVENT_SRQ_ERR => Event::SharedReceiveQueueFailed((*element.srq).srq_context as u64),
            IBV_EVENT_SRQ_LIMIT_REACHED => Event::ReceivesLow((*element.srq).srq_context as u64),
            IBV_EVENT_PORT_ACTIVE => Event::PortUp(element.port_num as u8),
            IBV_EVENT_PORT_ERR => Event::PortDown(element.port_num as u8),
            IBV_EVENT_DEVICE_SPEED_CHANGE => Event::SpeedChanged,
            IBV_EVENT_GID_CHANGE | IBV_EVENT_LID_CHANGE => {
                Event::AddressesChanged(element.port_num as u8)
            }
            IBV_EVENT_DEVICE_FATAL => Event::DeviceFailed,
            _ => return None,
        }))
    }
}

struct Pd {
    raw: Owned<ibv_pd>,
    context: Arc<Context>,
}

pub struct Domain(Arc<Pd>);

impl Domain {
    /// # Safety
    ///
    /// The memory must outlive the keys, and not be borrowed while work or a peer may use it.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<Region> {
        let (register, pd) = (self.0.context.verbs()?.ibv_reg_mr_iova2, self.0.clone());
        if len == 0 {
            // Linux refuses this, and no request for 0 bytes needs a key.
            return Ok(Region { raw: None, keys: [Key(0); 2], pd });
        }
        // SAFETY: the caller's promise.
        unsafe {
            let raw = Handle::new(register(pd.raw.get(), start.cast(), len, iova, access.bits()))?;
            let keys = [(*raw.get()).lkey, (*raw.get()).rkey].map(Key);
            Ok(Region { raw: Some(raw), keys, pd })
        }
    }

    pub fn create_window(&self) -> Result<Window> {
        self.0.context.verbs()?;
        let ops = self.0.context.ops();
        let missing = || Error::unsupported("the device has no memory windows");
        let (allocate, free) = ops.alloc_mw.zip(ops.dealloc_mw).ok_or_else(missing)?;
        // SAFETY: the domain is live, and a window that it returns keeps it so.
        unsafe {
            let raw = Owned::new(allocate(self.0.raw.get(), IBV_MW_TYPE_2), free)?;
            Ok(Window { key: Key((*raw.get()).rkey), raw, _pd: self.0.clone() })
        }
    }

    pub fn create_address_handle(&self, address: &Address) -> Result<AddressHandle> {
        let Verbs { ibv_create_ah, ibv_destroy_ah, .. } = *self.0.context.verbs()?;
        let (pd, mut attr) = (self.0.raw.get(), address.into());
        // SAFETY: the handle keeps the domain live, and a request in flight keeps the handle.
        let raw = unsafe { Owned::new(ibv_create_ah(pd, &raw mut attr), ibv_destroy_ah) }?;
        Ok(AddressHandle { raw, _pd: self.0.clone() })
    }
}

pub struct Region {
    raw: Option<Handle<ibv_mr>>,
    keys: [Key; 2],
    pd: Arc<Pd>,
}

impl Region {
    pub fn keys(&self) -> [Key; 2] {
        self.keys
    }

    fn pointer(&self) -> *mut ibv_mr {
        self.raw.as_ref().map_or(null_mut(), Handle::get)
    }

    pub fn deregister(&mut self) -> Result<()> {
        if let Some(raw) = &self.raw {
            // SAFETY: it is live, and is not used again if this succeeds.
            check(unsafe { (self.pd.context.verbs()?.ibv_dereg_mr)(raw.get()) })?;
        }
        self.raw = None;
        Ok(())
    }
}

pub struct Window {
    raw: Owned<ibv_mw>,
    key: Key,
    _pd: Arc<Pd>,
}

impl Window {
    pub fn key(&self) -> Key {
        self.key
    }
}

pub struct AddressHandle {
    raw: Owned<ibv_ah>,
    _pd: Arc<Pd>,
}
