//! Management datagrams (MADs), which connection managers send to each other's QP 1.

use softverbs_proto::cm::Slot;
use softverbs_proto::verbs::Discard;
use softverbs_wire::cm::{GSI_QKEY, Mad};
use softverbs_wire::roce::{Body, DEFAULT_PKEY, Deth, Header, Service};
use softverbs_wire::{Gid, Psn, Qpn};

pub const MAD_LEN: usize = Mad::LEN;

/// The addresses of a MAD, as seen from this end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MadPath {
    pub local: Gid,
    pub remote: Gid,
}

/// The transport headers of every MAD.
pub fn header() -> Header {
    let body = Body::Datagram { deth: Deth { qkey: GSI_QKEY, src_qp: Qpn::GSI }, immediate: None };
    Header::new(Service::Ud, Qpn::GSI, Psn::new(0), body)
}

/// The QP number at which a process gets the MADs of flow control, in line with its other packets.
/// No QP has it.
pub const fn control_qpn(slot: Slot) -> Qpn {
    slot.qpn(0)
}

/// The MAD in a packet from the wire, which must be for the QP `to`.
pub fn parse(packet: &[u8], to: Qpn) -> Result<&[u8; MAD_LEN], Discard> {
    let (header, payload) = Header::parse(packet).map_err(|_| Discard::Malformed)?;
    match header.body {
        _ if header.dest_qp != to => Err(Discard::NoSuchQp),
        _ if header.pkey | 0x8000 != DEFAULT_PKEY => Err(Discard::BadPkey),
        Body::Datagram { deth, .. } if deth.qkey != GSI_QKEY => Err(Discard::BadQkey),
        Body::Datagram { .. } => payload.try_into().map_err(|_| Discard::BadLength),
        _ => Err(Discard::BadOpcode),
    }
}
