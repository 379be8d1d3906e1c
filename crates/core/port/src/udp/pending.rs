//! The [responses](crate::pending) that a process owes on the wire, which its keeper sends if it
//! ends first.

use std::convert::Infallible;
use std::io;

use softverbs_os::Fd;
use softverbs_os::mapping::Mapping;
use softverbs_wire::infiniband::{Lrh, Routing};
use softverbs_wire::roce::Header;
use softverbs_wire::{Gid, Lid};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::outbound::OutboundBatch;
use super::path::{Path, Senders};
use super::socket::Binding;
use crate::pending::{Response, Table};

const PATH_WORDS: usize = size_of::<StoredPath>() / size_of::<u64>();

/// A QP holds entries while a thread is answering it, or while its ACK is put off or delayed.
type WireTable = Table<1023, PATH_WORDS>;

/// What the keeper needs in order to send as the QP would have.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct StoredPath {
    source: [u8; 16],
    destination: [u8; 16],
    /// The interface, if either address is link-local.
    scope: u32,
    port: u16,
    traffic_class: u8,
    hop_limit: u8,
    pkey: u16,
    /// 0 on RoCE.
    source_lid: u16,
    destination_lid: u16,
    service_level: u16,
}

impl Path {
    #[inline]
    pub fn to_words(&self, scope: u32, pkey: u16) -> [u64; PATH_WORDS] {
        let lrh = self.envelope.infiniband.as_ref().map(|it| it.lrh).unwrap_or_default();
        transmute!(StoredPath {
            source: self.envelope.source.0,
            destination: self.envelope.destination.0,
            scope,
            port: self.envelope.destination_port,
            traffic_class: self.envelope.traffic_class,
            hop_limit: self.envelope.hop_limit,
            pkey,
            source_lid: lrh.source.0,
            destination_lid: lrh.destination.0,
            service_level: lrh.service_level.into(),
        })
    }
}

pub struct PendingResponses {
    pub table: Mapping<WireTable>,
    /// Kept for the next keeper.
    pub file: Fd,
}

impl PendingResponses {
    pub fn new() -> io::Result<Self> {
        Mapping::shared("softverbs-responses").map(|(table, file)| Self { table, file })
    }

    /// For the keeper: sends what a client that has ended has left in its `file`. Each goes once,
    /// since a late copy could meet a QP that has been connected anew.
    pub fn send_left(file: &Fd, senders: &Senders, batch: &mut OutboundBatch) {
        let Ok(table) = Mapping::<WireTable>::of_peer(file, true) else { return };
        for Response { header, path, .. } in table.drain() {
            let stored: StoredPath = transmute!(path);
            let from = Binding::on_interface(Gid(stored.source), stored.scope, stored.port);
            let to = (Gid(stored.destination), header.dest_qp);
            if let Ok(mut path) = senders.path(from, stored.scope, to, stored.hop_limit) {
                path.envelope.traffic_class = stored.traffic_class;
                let (source, destination) = (Lid(stored.source_lid), Lid(stored.destination_lid));
                let service_level = stored.service_level as u8;
                let lrh = Lrh { source, destination, service_level, virtual_lane: 0 };
                path.envelope.infiniband =
                    source.is_unicast().then_some(Routing { lrh, grh: None });
                let header = Header { pkey: stored.pkey, ..header };
                let Ok(()) = batch.push((&path, None), &header, 0, |_| Ok::<(), Infallible>(()));
                batch.flush(&path);
            }
        }
    }
}
