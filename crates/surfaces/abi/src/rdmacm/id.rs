//! Ids: their making, addresses and options.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use libc::sockaddr;
use softverbs_engine::Qp;
use softverbs_engine::cm::{self, Ece, Id, IdOption, PortSpace};
use softverbs_engine::explain::Holding;
use softverbs_engine::verbs::QpType;
use softverbs_engine::wire::roce::DEFAULT_PKEY;
use softverbs_sys::*;

use super::channel::{IdPointer, Membership};
use super::event::{self, Unacknowledged, then_complete};
use super::{address, devices, lock};
use crate::export::{Errno, Result, guarded, input, or_minus_one, output};
use crate::handle::Handle;
use crate::reason::{invalid, null, unsupported};
use crate::verbs::{engine_qp, refresh_state};

pub(super) type CmId = Handle<rdma_cm_id, IdState>;

pub(crate) struct IdState {
    pub(super) engine: Id,
    pub(super) membership: Mutex<Membership>,
    pub(super) unacknowledged: Arc<Unacknowledged>,
    /// CONNECT_ERROR was reported, which is the last word on the connection.
    pub(super) failed: AtomicBool,
    /// For the ids that a listening endpoint accepts.
    pub(super) qp_template: Mutex<Option<ibv_qp_init_attr>>,
    pub(super) joins: Mutex<Vec<super::multicast::Join>>,
    pub(super) found: Mutex<Option<super::lookup::Found>>,
    _holding: Holding,
    /// What `route.path_rec` points to.
    path: UnsafeCell<ibv_sa_path_rec>,
}

impl CmId {
    /// The caller enters it in its channel's table.
    pub(super) fn wrap(engine: Id, membership: Membership, public: rdma_cm_id) -> *mut rdma_cm_id {
        let public = rdma_cm_id { channel: membership.public, ..public };
        let state = IdState {
            engine,
            membership: Mutex::new(membership),
            unacknowledged: Arc::default(),
            failed: AtomicBool::new(false),
            qp_template: Mutex::default(),
            joins: Mutex::default(),
            found: Mutex::default(),
            _holding: Holding::object("rdma_cm_id"),
            path: UnsafeCell::default(),
        };
        Self::create(public, state)
    }

    pub(super) fn membership(&self) -> Membership {
        lock(&self.membership).clone()
    }

    /// Copies what the engine has settled into the public structure.
    pub(super) fn show_route(&self) -> Result<()> {
        self.show(self.engine.route())
    }

    fn show(&self, route: softverbs_engine::cm::Route) -> Result<()> {
        // SAFETY: as with librdmacm, a program leaves an id alone while a call sets it up.
        let (public, path_rec) = unsafe { (&mut *self.public(), &mut *self.path.get()) };
        let addr = &mut public.route.addr;
        if let Some(source) = route.source {
            address::store(source, &mut addr.src_storage);
            addr.dst_storage.ss_family = addr.src_storage.ss_family;
        }
        if let Some(destination) = route.destination {
            address::store(destination, &mut addr.dst_storage);
            addr.ibaddr.dgid = address::gid_to_c(destination.ip().into());
        }
        if let Some(endpoint) = route.endpoint {
            (addr.ibaddr.sgid, addr.ibaddr.pkey) = (address::gid_to_c(endpoint.gid), DEFAULT_PKEY);
            if public.verbs.is_null() {
                let device = devices::with_guid(endpoint.guid)?;
                (public.verbs, public.pd, public.port_num) =
                    (device.context, device.pd, endpoint.port);
            }
        }
        if let Some((path, mtu)) = route.path {
            *path_rec = address::path_to_c(&path, mtu);
            (public.route.path_rec, public.route.num_paths) = (self.path.get(), 1);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The public `qp` field must be null or a live QP.
    pub(super) unsafe fn qp(&self) -> Result<Option<&Qp>> {
        // SAFETY: the caller's promise.
        unsafe {
            let qp = (*self.public()).qp;
            (!qp.is_null()).then(|| engine_qp(qp)).transpose()
        }
    }

    /// Lends the id's QP, if it has one, to a call that moves it to `state`.
    ///
    /// # Safety
    ///
    /// As for [`Self::qp`].
    pub(super) unsafe fn with_qp<T>(
        &self,
        state: u32,
        call: impl FnOnce(Option<&Qp>) -> cm::Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller's promise.
        unsafe {
            let (public, Some(qp)) = ((*self.public()).qp, self.qp()?) else {
                return Ok(call(None)?);
            };
            // Shown first: once the peer has been told, another thread may destroy the QP.
            (*public).state = state;
            Ok(call(Some(qp)).inspect_err(|_| _ = refresh_state(public))?)
        }
    }

    /// Acknowledges the event that a synchronous call left in the id.
    pub(super) fn release_event(&self) {
        // SAFETY: only we fill the field, with an event that the program does not acknowledge.
        let _ =
            unsafe { event::acknowledge((&raw mut (*self.public()).event).replace(null_mut())) };
    }
}

/// # Safety
///
/// `channel` must be null or a live channel.
pub(super) unsafe fn create_id(
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    ps: u32,
    qp_type: u32,
) -> Result<*mut rdma_cm_id> {
    let space = PortSpace::from_code(ps.into())
        .ok_or_else(|| invalid(format_args!("{ps:#x} is no port space")))?;
    let engine_type = match (space, qp_type) {
        (PortSpace::Tcp, _) | (PortSpace::Ib, 0 | IBV_QPT_RC) => QpType::Rc,
        (PortSpace::Ib, IBV_QPT_UC) => QpType::Uc,
        (PortSpace::Ib, IBV_QPT_XRC_SEND) => QpType::XrcSend,
        (PortSpace::Ib, IBV_QPT_XRC_RECV) => QpType::XrcRecv,
        (PortSpace::Udp | PortSpace::Ipoib, _) | (PortSpace::Ib, IBV_QPT_UD) => QpType::Ud,
        _ => return Err(invalid("the port space does not take that type of QP")),
    };
    // SAFETY: the caller's promise.
    let membership = unsafe { Membership::new(channel) }?;
    let source = membership.source.clone();
    match Id::new(&source.channel, space, engine_type) {
        Ok(engine) => {
            let key = engine.key();
            let public =
                rdma_cm_id { context, ps, qp_type: engine_type as u32, ..Default::default() };
            let id = CmId::wrap(engine, membership, public);
            lock(&source.ids).insert(key, IdPointer(id));
            Ok(id)
        }
        Err(error) => {
            // SAFETY: it has no clone.
            unsafe { membership.leave() };
            Err(error.into())
        }
    }
}

/// # Safety
///
/// `public` must be null or a live id, which is not used again.
pub(super) unsafe fn destroy_id(public: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: the caller's promise. Other threads reach the id only through its channel's table
    // and through unacknowledged events.
    unsafe {
        let id = CmId::get(public)?;
        let membership = id.membership();
        let mut ids = lock(&membership.source.ids);
        id.engine.close();
        ids.remove(&id.engine.key());
        drop(ids);
        id.release_event();
        id.unacknowledged.wait_for_none();
        membership.leave();
        CmId::destroy(public);
    }
    Ok(())
}

pub(crate) unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe {
        if id.is_null() {
            return Err(null());
        }
        output(id, create_id(channel, context, ps, 0)?)
    })
}

pub(crate) unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the C caller passes an id that it will not use again.
    or_minus_one(|| unsafe { destroy_id(id) })
}

pub(crate) unsafe extern "C" fn rdma_bind_addr(
    id: *mut rdma_cm_id,
    address: *mut sockaddr,
) -> c_int {
    // SAFETY: the C caller passes a live id and a whole address.
    or_minus_one(|| unsafe { bind(CmId::get(id)?, address) })
}

/// # Safety
///
/// As for [`address::from_c`].
pub(super) unsafe fn bind(id: &CmId, address: *const sockaddr) -> Result<()> {
    // SAFETY: the caller's promise.
    let address = unsafe { address::from_c(address) }?;
    id.engine.bind(address)?;
    // Linux gives an id on loopback no device. Libraries bind "localhost" with no port to mean "any
    // address", and given a device they would offer loopback to other hosts. So on a port with
    // better addresses, the device shows only once the id listens or resolves.
    let mut route = id.engine.route();
    if address.ip().is_loopback() && address.port() == 0 {
        route.endpoint.take_if(|endpoint| endpoint.gid_index != 0);
    }
    id.show(route)
}

pub(crate) unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C caller passes a live id.
        let id = unsafe { CmId::get(id) }?;
        id.engine.listen(backlog.try_into().unwrap_or(0))?;
        id.show_route()
    })
}

/// # Safety
///
/// As for [`address::from_c`], twice.
pub(super) unsafe fn resolve_address(
    id: &CmId,
    source: *const sockaddr,
    destination: *const sockaddr,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let source = (!source.is_null()).then(|| address::from_c(source)).transpose()?;
        let destination = address::from_c(destination)?;
        // Written first: another thread may act on the event before this call returns.
        address::store(destination, &mut (*id.public()).route.addr.dst_storage);
        Ok(id.engine.resolve_address(source, destination)?)
    }
}

pub(crate) unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *mut sockaddr,
    destination: *mut sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: the C caller passes a live id, and null or whole addresses.
    unsafe { then_complete(id, |id| resolve_address(id, source, destination)) }
}

pub(crate) unsafe extern "C-unwind" fn rdma_resolve_route(
    id: *mut rdma_cm_id,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: the C caller passes a live id.
    unsafe { then_complete(id, |id| Ok(id.engine.resolve_route()?)) }
}

/// # Safety
///
/// `id` must be null or a live id.
unsafe fn port_of(id: *mut rdma_cm_id, end: fn(&rdma_addr) -> &libc::sockaddr_storage) -> be16 {
    // SAFETY: the caller's promise, and the storage holds any address.
    let address = guarded(|| unsafe {
        Ok(address::from_c(std::ptr::from_ref(end(&input(id)?.route.addr)).cast()))
    });
    address.flatten().map_or(0, |address| address.port().to_be())
}

pub(crate) unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> be16 {
    // SAFETY: the C caller passes a live id.
    unsafe { port_of(id, |addr| &addr.src_storage) }
}

pub(crate) unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> be16 {
    // SAFETY: the C caller passes a live id.
    unsafe { port_of(id, |addr| &addr.dst_storage) }
}

/// # Safety
///
/// `value` must be null or `len` bytes long, and any bytes must be a valid `T`.
unsafe fn option_value<T>(value: *const c_void, len: usize) -> Result<T> {
    if value.is_null() || len != size_of::<T>() {
        return Err(invalid(format_args!("the option takes {} bytes, not {len}", size_of::<T>())));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { value.cast::<T>().read_unaligned() })
}

pub(crate) unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the C caller passes a live id and a value of `len` bytes.
    or_minus_one(|| unsafe {
        let flag = || option_value::<c_int>(value, len).map(|flag| flag != 0);
        let option = match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => {
                IdOption::TrafficClass(option_value(value, len)?)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => IdOption::ReuseAddress(flag()?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => IdOption::FamilyOnly(flag()?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                IdOption::AckTimeout(option_value(value, len)?)
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => {
                return Err(unsupported("RoCE and iWARP have no path records"));
            }
            _ => {
                return Err(Errno(libc::ENOSYS)
                    .because(format_args!("there is no option {name} at level {level}")));
            }
        };
        Ok(CmId::get(id)?.engine.set_option(option)?)
    })
}

pub(crate) unsafe extern "C" fn rdma_set_local_ece(
    id: *mut rdma_cm_id,
    ece: *mut ibv_ece,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe {
        let &ibv_ece { vendor_id, options, comp_mask } = input(ece)?;
        if !input(id)?.qp.is_null() || vendor_id == 0 || comp_mask != 0 {
            return Err(invalid("the id must have no QP, and the ECE a vendor and no comp_mask"));
        }
        Ok(CmId::get(id)?.engine.set_option(IdOption::Ece(Ece { vendor_id, options }))?)
    })
}

pub(crate) unsafe extern "C" fn rdma_get_remote_ece(
    id: *mut rdma_cm_id,
    ece: *mut ibv_ece,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe {
        if !input(id)?.qp.is_null() {
            return Err(invalid("the id must have no QP"));
        }
        let Ece { vendor_id, options } = CmId::get(id)?.engine.remote_ece();
        output(ece, ibv_ece { vendor_id, options, comp_mask: 0 })
    })
}
