//! Socket addresses and routes, between C and Rust.

use std::net::{SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use softverbs_engine::wire::cm::Path;
use softverbs_engine::wire::roce::DEFAULT_PKEY;
use softverbs_engine::wire::{Gid, Mtu};
use softverbs_sys::{AF_IB, ibv_gid, ibv_sa_path_rec};

use crate::export::{Errno, Result};
use crate::reason::{invalid, null};

/// # Safety
///
/// `address` must be null, or as long as its family says.
pub(crate) unsafe fn from_c(address: *const sockaddr) -> Result<SocketAddr> {
    if address.is_null() {
        return Err(null());
    }
    // SAFETY: the caller's promise. A `sockaddr` is aligned less strictly than the other two.
    unsafe {
        match (*address).sa_family.into() {
            libc::AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            AF_IB => Err(Errno(libc::EAFNOSUPPORT).because("the device has no AF_IB addresses")),
            _ => Err(invalid("sa_family is neither AF_INET nor AF_INET6")),
        }
    }
}

pub(crate) fn store(address: SocketAddr, storage: &mut sockaddr_storage) {
    let storage = std::ptr::from_mut(storage);
    match address {
        SocketAddr::V4(address) => {
            let v4 = sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: address.port().to_be(),
                sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) },
                sin_zero: [0; 8],
            };
            // SAFETY: the storage has the size and alignment for any address.
            unsafe { storage.cast::<sockaddr_in>().write(v4) }
        }
        SocketAddr::V6(address) => {
            let v6 = sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: address.port().to_be(),
                sin6_flowinfo: address.flowinfo(),
                sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                sin6_scope_id: address.scope_id(),
            };
            // SAFETY: as above.
            unsafe { storage.cast::<sockaddr_in6>().write(v6) }
        }
    }
}

pub(super) fn gid_to_c(gid: Gid) -> ibv_gid {
    ibv_gid { raw: gid.0 }
}

pub(super) fn path_to_c(path: &Path, mtu: Mtu) -> ibv_sa_path_rec {
    const EXACTLY: u8 = 2;
    ibv_sa_path_rec {
        dgid: gid_to_c(path.remote_gid),
        sgid: gid_to_c(path.local_gid),
        flow_label: path.flow_label.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: 1,
        numb_path: 1,
        pkey: DEFAULT_PKEY,
        sl: path.service_level,
        mtu_selector: EXACTLY,
        mtu: mtu.code(),
        rate_selector: EXACTLY,
        rate: path.packet_rate,
        packet_life_time_selector: EXACTLY,
        // One way, so half the time-out.
        packet_life_time: path.local_ack_timeout.saturating_sub(1),
        ..ibv_sa_path_rec::default()
    }
}
