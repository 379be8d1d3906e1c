//! GIDs and path records in their C form.

use softverbs_engine::cm::{Endpoint, Id};
use softverbs_engine::wire::cm::Path;
use softverbs_engine::wire::{Gid, Mtu};
use softverbs_sys::{ibv_gid, ibv_sa_path_rec};

pub(super) fn gid_to_c(gid: Gid) -> ibv_gid {
    ibv_gid { raw: gid.0 }
}

pub(super) fn path_to_c(id: &Id, from: &Endpoint, path: &Path, mtu: Mtu) -> ibv_sa_path_rec {
    const EXACTLY: u8 = 2;
    ibv_sa_path_rec {
        dgid: gid_to_c(id.gid_at(path.remote_gid)),
        sgid: gid_to_c(id.gid_at(from.lid.map_or(path.local_gid, |_| from.gid))),
        dlid: from.lid.map_or(0, |_| path.remote_lid).to_be(),
        slid: from.lid.unwrap_or_default().0.to_be(),
        flow_label: path.flow_label.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: 1,
        numb_path: 1,
        pkey: from.pkey.to_be(),
        sl: path.service_level,
        mtu_selector: EXACTLY,
        mtu: mtu.code(),
        rate_selector: EXACTLY,
        rate: path.packet_rate,
        packet_life_time_selector: EXACTLY,
        // The ACK time-out covers a round trip, and one less in its code is half of it.
        packet_life_time: path.local_ack_timeout.saturating_sub(1),
        ..ibv_sa_path_rec::default()
    }
}
