//! What the device and its ports say of themselves.

use std::ffi::c_int;
use std::mem::offset_of;

use softverbs_engine::limits::MAX_DM_SIZE;
use softverbs_engine::verbs::Discard;
use softverbs_engine::wire::Lid;
use softverbs_engine::{Call, Device, GidEntry, HostCounts, Profile, Subnet};
use softverbs_sys::*;
use softverbs_sysfs::Adapter;

use super::context::{device_for, device_profile, engine_device};
use super::convert::c_text;
use crate::errno::{Errno, Result, invalid, null, require};
use crate::export::{guarded, or_errno, or_minus_one, output};

/// The time-out code of the longest wait before an acknowledgement: 134 ms.
const ACK_DELAY: u8 = 15;
/// What `active_speed` says of lanes whose code does not fit it.
const FASTEST_SHORT_SPEED: u8 = 128;
/// The clock counts nanoseconds.
const CLOCK_IN_KHZ: u64 = 1_000_000;

/// Stores `value` in a structure of `size` bytes, which may be from an older or a newer release.
unsafe fn output_sized<T>(pointer: *mut T, size: usize, value: T) -> Result<()> {
    if pointer.is_null() {
        return Err(null());
    }
    let bytes = pointer.cast::<u8>();
    // SAFETY: the caller passes room for `size` bytes.
    unsafe {
        bytes.write_bytes(0, size);
        bytes.copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

fn device_attr(device: &Profile) -> ibv_device_attr {
    let (limits, settings) = (device.limits(), device.settings());
    let has_atomics = limits.atomics && (!settings.is_iwarp() || settings.iwarp.options.extensions);
    let mut attr = ibv_device_attr {
        fw_ver: c_text(&settings.identity.fw_ver),
        node_guid: device.guid().to_be(),
        sys_image_guid: device.guid().to_be(),
        max_mr_size: limits.max_mr_size,
        page_size_cap: !0xfff,
        vendor_id: settings.identity.vendor_id,
        vendor_part_id: settings.identity.vendor_part_id,
        hw_ver: settings.identity.hw_ver,
        max_qp: limits.max_qp as c_int,
        max_qp_wr: limits.max_qp_wr as c_int,
        device_cap_flags: Adapter::capabilities(settings),
        max_sge: limits.max_sge as c_int,
        max_sge_rd: limits.max_sge_rd.min(limits.max_sge) as c_int,
        max_cq: limits.max_cq as c_int,
        max_cqe: limits.max_cqe as c_int,
        max_mr: limits.max_mr as c_int,
        max_mw: limits.max_mw as c_int,
        max_pd: limits.max_pd as c_int,
        max_qp_rd_atom: limits.max_qp_rd_atom.into(),
        max_res_rd_atom: c_int::from(limits.max_qp_rd_atom) * limits.max_qp as c_int,
        max_qp_init_rd_atom: limits.max_qp_init_rd_atom.into(),
        atomic_cap: if has_atomics { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
        max_mcast_grp: limits.max_mcast_grp as c_int,
        max_mcast_qp_attach: limits.max_mcast_qp_attach as c_int,
        max_total_mcast_qp_attach: (limits.max_mcast_grp * limits.max_mcast_qp_attach) as c_int,
        max_ah: limits.max_ah as c_int,
        max_srq: limits.max_srq as c_int,
        max_srq_wr: limits.max_srq_wr as c_int,
        max_srq_sge: limits.max_srq_sge as c_int,
        max_pkeys: settings.pkeys().len() as u16,
        local_ca_ack_delay: ACK_DELAY,
        phys_port_cnt: device.port_count(),
        ..ibv_device_attr::default()
    };
    if settings.is_iwarp() {
        (attr.max_ah, attr.max_mcast_grp) = (0, 0);
        (attr.max_mcast_qp_attach, attr.max_total_mcast_qp_attach) = (0, 0);
    }
    if limits.max_srq == 0 {
        (attr.max_srq_wr, attr.max_srq_sge) = (0, 0);
    }
    attr
}

fn extended_attr(device: &Profile) -> ibv_device_attr_ex {
    let orig_attr = device_attr(device);
    // Nothing is pinned, so every operation that a service has works on demand.
    let ud_odp_caps = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    let uc_odp_caps = ud_odp_caps | IBV_ODP_SUPPORT_WRITE;
    let placement = IBV_ODP_SUPPORT_FLUSH | IBV_ODP_SUPPORT_ATOMIC_WRITE;
    let rc_odp_caps = uc_odp_caps | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC | placement;
    let general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
    ibv_device_attr_ex {
        orig_attr,
        odp_caps: ibv_odp_caps { general_caps, rc_odp_caps, uc_odp_caps, ud_odp_caps },
        xrc_odp_caps: rc_odp_caps & !IBV_ODP_SUPPORT_RECV,
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: CLOCK_IN_KHZ,
        device_cap_flags_ex: orig_attr.device_cap_flags.into(),
        cq_mod_caps: ibv_cq_moderation_caps { max_cq_count: u16::MAX, max_cq_period: u16::MAX },
        max_dm_size: MAX_DM_SIZE as u64,
        phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
        ..ibv_device_attr_ex::default()
    }
}

pub(crate) unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attr: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the caller passes a context and room for the result.
    or_errno(|| unsafe { output(attr, device_attr(&*device_for(Call::QueryDevice, context)?)) })
}

pub(super) unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    request: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // SAFETY: the caller passes a context, a request or null, and room for `size` bytes.
    or_errno(|| unsafe {
        let is_plain = request.as_ref().is_none_or(|request| request.comp_mask == 0);
        require(
            is_plain && size >= size_of::<ibv_device_attr>(),
            "comp_mask must be 0, and the result must have room for ibv_device_attr",
        )?;
        // A forked child may ask too, although it has no use of the device.
        engine_device(context).map_or(Ok(()), |device| device.check_call(Call::QueryDevice))?;
        output_sized(attr, size, extended_attr(device_profile(context)?))
    })
}

fn port_attr(device: &Device, number: u8) -> Result<ibv_port_attr> {
    let (port, settings) = (device.port(number)?, device.settings());
    let attr = ibv_port_attr {
        state: if port.active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        max_mtu: device.limits().max_mtu.code().into(),
        active_mtu: port.mtu.code().into(),
        gid_tbl_len: port.gid_table_len() as c_int,
        port_cap_flags: Adapter::port_capabilities(settings),
        max_msg_sz: device.limits().max_msg_sz,
        pkey_tbl_len: settings.pkeys().len() as u16,
        max_vl_num: 1,
        active_width: port.rate.width_code,
        active_speed: u8::try_from(port.rate.speed.code).unwrap_or(FASTEST_SHORT_SPEED),
        active_speed_ex: port.rate.speed.code,
        phys_state: Adapter::physical_state(&port).0,
        link_layer: IBV_LINK_LAYER_ETHERNET,
        flags: if settings.is_iwarp() { 0 } else { IBV_QPF_GRH_REQUIRED },
        ..ibv_port_attr::default()
    };
    let Some(own) = port.infiniband else { return Ok(attr) };
    // The violations are the host's, and stop at the most that a port's counters hold.
    device.counters().save();
    let counts = HostCounts::load(settings).unwrap_or_default().port(number);
    let violations = |kind: Discard| {
        counts.since_cleared(kind.name(), counts.get(kind.name())).min(u16::MAX.into()) as u32
    };
    Ok(ibv_port_attr {
        link_layer: IBV_LINK_LAYER_INFINIBAND,
        flags: 0,
        lid: own.lid.0,
        lmc: settings.subnet.lmc,
        sm_lid: Lid::SM.0,
        sm_sl: Subnet::SM_SL,
        subnet_timeout: Subnet::TIMEOUT,
        bad_pkey_cntr: violations(Discard::BadPkey),
        qkey_viol_cntr: violations(Discard::BadQkey),
        ..attr
    })
}

pub(super) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the caller passes a context and room for `size` bytes.
    or_errno(|| unsafe {
        output_sized(attr, size, port_attr(&*device_for(Call::QueryPort, context)?, port)?)
    })
}

/// The exported function writes only the fields that the structure had before it was extended.
pub(crate) unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller's promise is passed on.
    unsafe { query_port(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

fn port_number(port: u32) -> Result<u8> {
    u8::try_from(port).map_err(|_| invalid(format_args!("there is no port {port}")))
}

pub(crate) unsafe extern "C" fn ibv_query_port_speed(
    context: *mut ibv_context,
    port: u32,
    speed: *mut u64,
) -> c_int {
    // SAFETY: the caller passes a context and room for the result.
    or_errno(|| unsafe {
        let port = device_for(Call::QueryPort, context)?.port(port_number(port)?)?;
        // The unit is 100 Mb/s.
        output(speed, if port.active { u64::from(port.rate.mbps() / 100) } else { 0 })
    })
}

fn gid_type(device: &Device, entry: &GidEntry) -> u32 {
    match entry.is_roce_v1 {
        _ if device.settings().is_iwarp() || device.settings().is_infiniband() => IBV_GID_TYPE_IB,
        true => IBV_GID_TYPE_ROCE_V1,
        false => IBV_GID_TYPE_ROCE_V2,
    }
}

fn gid_entry(device: &Device, port: u8, index: u32, entry: &GidEntry) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: ibv_gid { raw: entry.gid.0 },
        gid_index: index,
        port_num: port.into(),
        gid_type: gid_type(device, entry),
        ndev_ifindex: entry.ifindex,
    }
}

/// An empty entry reads as zeros.
pub(crate) unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the caller passes a context and room for a GID, which is often a plain byte array.
    or_minus_one(|| unsafe {
        let entry = device_for(Call::QueryGid, context)?.gid(port, index)?;
        output(gid.cast(), entry.map_or([0; 16], |entry| entry.gid.0))
    })
}

/// Gives 1 for RoCEv2, as sysfs numbers the types, and 0 for any other or an empty entry.
pub(crate) unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    kind: *mut u32,
) -> c_int {
    // SAFETY: the caller passes a context and room for the result.
    or_minus_one(|| unsafe {
        let device = device_for(Call::QueryGid, context)?;
        let found = device.gid(port, index)?.map(|entry| gid_type(&device, &entry));
        output(kind, (found == Some(IBV_GID_TYPE_ROCE_V2)).into())
    })
}

pub(crate) unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    // SAFETY: the caller passes a context and room for `size` bytes.
    or_errno(|| unsafe {
        require(flags == 0, "flags must be 0")?;
        let port = port_number(port)?;
        let device = device_for(Call::QueryGid, context)?;
        let found = device.gid(port, index)?.ok_or(Errno(libc::ENODATA))?;
        output_sized(entry, size, gid_entry(&device, port, index, &found))
    })
}

/// Returns the number of entries, or a negative error number.
pub(crate) unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let count = guarded(|| {
        // SAFETY: the caller passes a context.
        let device = unsafe { device_for(Call::QueryGid, context) }?;
        let mut table = Vec::new();
        for port in 1..=device.port_count() {
            let gids = (0..).zip(device.port(port)?.gid_table());
            table.extend(
                gids.filter_map(|(index, entry)| Some(gid_entry(&device, port, index, &entry?))),
            );
        }
        let fits = size > 0 && table.len() <= room;
        require(flags == 0 && fits, "flags must be 0, and the table must have room for every GID")?;
        for (position, entry) in table.iter().enumerate() {
            // SAFETY: the caller has room for this many entries of `size` bytes.
            unsafe { output_sized(entries.wrapping_byte_add(position * size), size, *entry) }?;
        }
        Ok(table.len() as isize)
    });
    count.unwrap_or_else(|errno| -errno.0 as isize)
}

/// The index and the P_Key that `picks` selects. What does not exist is reported as the missing
/// sysfs file would be.
fn find_pkey(
    device: &Device,
    port: u8,
    picks: impl Fn(c_int, u16) -> bool,
) -> Result<(c_int, u16)> {
    let pkeys = device.settings().pkeys();
    let found = (0..).zip(pkeys.iter().copied()).find(|&(index, pkey)| picks(index, pkey));
    found.filter(|_| device.port(port).is_ok()).ok_or_else(|| {
        Errno(libc::ENOENT)
            .because(format_args!("ports count from 1, and the P_Keys of each are {pkeys:04x?}"))
    })
}

pub(crate) unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    pkey: *mut be16,
) -> c_int {
    // SAFETY: the caller passes a context and room for the result.
    or_minus_one(|| unsafe {
        let device = device_for(Call::QueryPkey, context)?;
        output(pkey, find_pkey(&device, port, |at, _| at == index)?.1.to_be())
    })
}

pub(crate) unsafe extern "C" fn ibv_get_pkey_index(
    context: *mut ibv_context,
    port: u8,
    pkey: be16,
) -> c_int {
    // SAFETY: the caller passes a context.
    let found = guarded(|| unsafe {
        find_pkey(&*device_for(Call::QueryPkey, context)?, port, |_, it| it.to_be() == pkey)
    });
    found.map_or(-1, |(index, _)| index)
}
