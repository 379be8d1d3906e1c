//! Address handles.

use std::ffi::c_int;

use softverbs_engine as engine;
use softverbs_engine::verbs::Address;
use softverbs_engine::wire::roce::{GRH_LEN, parse_grh};
use softverbs_sys::*;

use super::context::{destroy_as, engine_device};
use super::objects::{Ah, Pd};
use crate::errno::{Errno, Result, invalid};
use crate::export::{input, or_minus_one, or_null, output};

fn create(pd: &Pd, address: Address) -> Result<*mut ibv_ah> {
    pd.context()?.create_object(&[Some(&pd.uobj)], |uobj| {
        let public = ibv_ah { context: uobj.context, pd: pd.public(), handle: uobj.id };
        let engine = pd.engine.create_ah(&address)?;
        // Linux does this for programs, and not for its own protocols.
        pd.engine.context().device().resolve_address(&address)?;
        Ok(Ah::parts(public, engine, (), uobj))
    })
}

pub(crate) unsafe extern "C" fn ibv_create_ah(
    pd: *mut ibv_pd,
    attr: *mut ibv_ah_attr,
) -> *mut ibv_ah {
    // SAFETY: the caller passes a PD and an address.
    or_null(|| unsafe { create(Pd::get(pd)?, Address::from(input(attr)?)) })
}

/// The address that leads back to a datagram's sender.
unsafe fn reply_address(
    context: *mut ibv_context,
    port: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
) -> Result<Address> {
    // SAFETY: the caller passes a context and a completion.
    let (device, wc) = unsafe { (engine_device(context)?, input(wc)?) };
    let local = Address {
        dlid: wc.slid,
        sl: wc.sl,
        src_path_bits: wc.dlid_path_bits,
        port,
        ..Address::default()
    };
    if wc.wc_flags & IBV_WC_GRH == 0 {
        return Ok(local);
    }
    // SAFETY: with that flag, the caller passes the start of the receive, at any alignment.
    let grh = unsafe { input(grh.cast::<[u8; GRH_LEN]>()) }?;
    let envelope = parse_grh(grh).ok_or_else(|| {
        Errno(libc::EPROTONOSUPPORT).because("the receive does not begin with a GRH")
    })?;
    let engine::PortAttr { gids, infiniband, .. } = device.port(port)?;
    let is_ours = |entry: &Option<engine::GidEntry>| {
        let to = envelope.destination.ip();
        // Any address of its family may answer for a group.
        entry.as_ref().filter(|entry| !entry.is_roce_v1).map(|entry| entry.gid.ip()).is_some_and(
            |ip| ip == to || to.is_multicast() && ip.is_ipv4() == envelope.source.ip().is_ipv4(),
        )
    };
    let is_to_port = |own: &engine::InfinibandPort| {
        envelope.destination == own.gid || envelope.destination.ip().is_multicast()
    };
    let index = (infiniband.filter(is_to_port).map(|_| 0))
        .or_else(|| gids.iter().position(is_ours))
        .ok_or_else(|| invalid("the datagram was not sent to a GID of that port"))?;
    Ok(Address {
        dgid: envelope.source,
        flow_label: envelope.flow_label,
        sgid_index: index as u8,
        hop_limit: envelope.hop_limit,
        traffic_class: envelope.traffic_class,
        is_global: true,
        ..local
    })
}

pub(crate) unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    attr: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the caller's promise is passed on, and it passes room for an address.
    or_minus_one(|| unsafe {
        output(attr, ibv_ah_attr::from(&reply_address(context, port, wc, grh)?))
    })
}

pub(crate) unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    port: u8,
) -> *mut ibv_ah {
    // SAFETY: the caller passes a PD, and the rest of its promise is passed on.
    or_null(|| unsafe {
        let pd = Pd::get(pd)?;
        create(pd, reply_address(pd.uobj.context, port, wc, grh)?)
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the caller gives up an address handle.
    unsafe { destroy_as(engine::Call::DestroyAh, ah.cast::<Ah>()) }
}
