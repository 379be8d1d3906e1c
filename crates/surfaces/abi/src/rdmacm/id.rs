//! Creating and destroying ids, their addresses and options, and their ties to channels.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use libc::sockaddr;
use softverbs_engine::cm::{Ece, Id, IdOption, PortSpace};
use softverbs_engine::verbs::QpType;
use softverbs_os::lock;
use softverbs_sys::*;

use super::channel::{ChannelRef, CmChannel, IdPointer, retire};
use super::event::then_complete;
use super::state::CmId;
use crate::address;
use crate::errno::{Errno, Result, invalid, null, require, unsupported};
use crate::export::{guarded, input, or_minus_one, output, quietly};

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
    let channel = unsafe { ChannelRef::new(channel) }?;
    let state = channel.state.clone();
    // SAFETY: after a failure nothing uses the channel.
    let release = |_: &_| unsafe { channel.clone().release() };
    let engine = Id::new(&state.channel, space, engine_type).inspect_err(release)?;
    let key = engine.key();
    let public = rdma_cm_id { context, ps, qp_type: engine_type as u32, ..Default::default() };
    let id = CmId::wrap(engine, channel, public);
    lock(&state.ids).insert(key, IdPointer(id));
    Ok(id)
}

/// # Safety
///
/// `public` must be null or a live id, which is not used again.
pub(super) unsafe fn destroy_id(public: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: the caller's promise. Other threads reach the id only through its channel's table
    // and through unacknowledged events.
    unsafe {
        let id = CmId::get(public)?;
        let channel = id.channel();
        let mut ids = lock(&channel.state.ids);
        id.engine.close();
        ids.remove(&id.engine.key());
        drop(ids);
        id.release_event();
        id.unacknowledged.wait_for_none();
        channel.release();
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
        let first_gid = |port| Some(id.engine.device().gid(port, 0).ok()??.gid);
        route.endpoint.take_if(|it| it.gid_index != 0 && first_gid(it.port) != Some(it.gid));
    }
    id.publish(route)
}

pub(crate) unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C caller passes a live id.
        let id = unsafe { CmId::get(id) }?;
        id.engine.listen(backlog.try_into().unwrap_or(0))?;
        id.publish_route()
    })
}

/// # Safety
///
/// As for [`address::from_c`], twice.
pub(super) unsafe fn resolve_address(
    id: &CmId,
    source: *const sockaddr,
    destination: *const sockaddr,
    timeout: Option<Duration>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let source = (!source.is_null()).then(|| address::from_c(source)).transpose()?;
        let destination = address::from_c(destination)?;
        // Written first: another thread may act on the event before this call returns.
        address::store(destination, &mut (*id.public()).route.addr.dst_storage);
        Ok(id.engine.resolve_address_within(source, destination, timeout)?)
    }
}

pub(crate) unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *mut sockaddr,
    destination: *mut sockaddr,
    timeout_ms: c_int,
) -> c_int {
    let timeout = Duration::from_millis(timeout_ms.cast_unsigned().into());
    // SAFETY: the C caller passes a live id, and null or whole addresses.
    unsafe { then_complete(id, |id| resolve_address(id, source, destination, Some(timeout))) }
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
        require(input(id)?.qp.is_null(), "the id must have no QP")?;
        let Ece { vendor_id, options } = CmId::get(id)?.engine.remote_ece();
        output(ece, ibv_ece { vendor_id, options, comp_mask: 0 })
    })
}

pub(crate) unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: the C caller passes a channel that it will not use again.
    quietly(|| unsafe {
        let handle = CmChannel::get(channel)?;
        let state = lock(handle).take().ok_or_else(|| handle.refuse_destroyed())?;
        retire(channel);
        // On Linux, closing the descriptor ends the connections of the ids that are left.
        for id in lock(&state.ids).values() {
            CmId::get(id.0)?.engine.close();
        }
        Ok(())
    });
}

pub(crate) unsafe extern "C" fn rdma_migrate_id(
    public: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    // SAFETY: the C caller passes a live id, and a live channel or null.
    or_minus_one(|| unsafe {
        let id = CmId::get(public)?;
        let old = id.channel();
        if old.synchronous && channel.is_null() {
            return Err(invalid("the id is synchronous already"));
        }
        if old.public != channel {
            let (new, key) = (ChannelRef::new(channel)?, id.engine.key());
            lock(&new.state.ids).insert(key, IdPointer(public));
            (*public).channel = new.public;
            *lock(&id.channel) = new.clone();
            let mut old_ids = lock(&old.state.ids);
            id.engine.migrate(&new.state.channel)?;
            old_ids.remove(&key);
            drop(old_ids);
            id.release_event();
            old.release();
        }
        id.unacknowledged.wait_for_none();
        Ok(())
    })
}
