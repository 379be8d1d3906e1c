//! Writing MADs to the file of `--capture`.

use std::collections::HashMap;
use std::path::PathBuf;

use softverbs_engine::wire::cm::GSI_QKEY;
use softverbs_engine::wire::infiniband::{Grh, Lrh, Routing};
use softverbs_engine::wire::roce::{Body, Deth, Envelope, Header, Service};
use softverbs_engine::wire::{Gid, Lid, Mtu, Psn, Qpn};
use softverbs_mad::{Class, GlobalRoute, PERMISSIVE_LID, Packet};
use softverbs_port::Capture;

use super::port::Port;

const MANAGEMENT_LANE: u8 = 15;

#[derive(Default)]
pub struct Captures(HashMap<PathBuf, Option<Capture>>);

fn routing(port: &Port, packet: &Packet) -> Routing {
    let is_directed = packet.mad.class() == Class::DIRECTED;
    let [source, destination] =
        [packet.slid, packet.dlid].map(|lid| Lid(if is_directed { PERMISSIVE_LID } else { lid }));
    let virtual_lane = if packet.source_qp == 0 { MANAGEMENT_LANE } else { 0 };
    let grh = |GlobalRoute { gid, hop_limit, traffic_class, flow_label }| {
        let (source, destination) = (Gid(gid.to_be_bytes()), port.gid_at(packet.dlid));
        Grh { source, destination, flow_label, traffic_class, hop_limit }
    };
    let lrh = Lrh { source, destination, service_level: packet.sl, virtual_lane };
    Routing { lrh, grh: packet.global.map(grh) }
}

impl Captures {
    pub fn record(&mut self, port: &Port, packet: &Packet) {
        let Some(path) = &port.settings.capture else { return };
        let Some(capture) = self.0.entry(path.clone()).or_insert_with(|| Capture::open(path).ok())
        else {
            return;
        };
        let [src_qp, to] =
            [packet.source_qp, packet.destination_qp].map(|qpn| Qpn::new(qpn.into()));
        let deth = Deth { qkey: if src_qp == Qpn::GSI { GSI_QKEY } else { 0 }, src_qp };
        let mut header =
            Header::new(Service::Ud, to, Psn::new(0), Body::Datagram { deth, immediate: None });
        header.pkey = packet.pkey;
        let envelope = Envelope { infiniband: Some(routing(port, packet)), ..Envelope::default() };
        capture.write_burst(&envelope, &header, Mtu::B256, packet.mad.0[..].into());
    }
}
