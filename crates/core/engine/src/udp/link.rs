//! A device's share of the wire: its sending sockets, and its ties to the keeper.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use softverbs_proto::verbs::{Address, Discard};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Gid, Qpn};

use super::acks::LateAcks;
use super::peers::WirePeers;
use super::{Batch, Binding, PendingResponses};
use crate::capture::Capture;
use crate::keeper::Client;
use crate::mad::{self, MAD_LEN, MadPath};
use crate::node::Node;
use crate::os::fork::Fd;
use crate::os::lock;
use crate::{Error, GidEntry, Result};

/// For an address vector that gives none.
pub(crate) const DEFAULT_HOP_LIMIT: u8 = 64;

pub(super) struct Sender {
    pub socket: Fd,
    port: u16,
    /// Whether the kernel segments for this socket.
    pub segments: AtomicBool,
    /// Set once it has been readied for multicast.
    pub aimed: OnceLock<rustix::io::Result<()>>,
}

/// All that is needed to send to one QP.
#[derive(Clone)]
pub(crate) struct Path {
    pub(super) sender: Arc<Sender>,
    pub(super) destination: SocketAddr,
    pub envelope: Envelope,
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.sender, &other.sender) && self.envelope == other.envelope
    }
}

impl Path {
    /// Sends a CM message at once, and returns whether the kernel took it.
    pub fn send_mad(
        &self,
        batch: &mut Batch,
        capture: Option<&Capture>,
        mad: &[u8; MAD_LEN],
    ) -> bool {
        let Ok(()) = batch.push(
            (self, capture),
            &mad::header(),
            MAD_LEN,
            |mut into: VolatileSliceMut<'_>| {
                into.copy_from(mad);
                Ok::<(), Infallible>(())
            },
        );
        batch.flush(self) == 0
    }
}

/// A sending socket for each source address and each top byte of a destination QP number. A
/// receiving kernel joins packets of one source port, and delivers them to one process.
#[derive(Default)]
pub(crate) struct Senders(Mutex<HashMap<(Binding, u8), Arc<Sender>>>);

impl Senders {
    /// `ifindex` is the interface that a link-local `destination` is on.
    pub fn path(
        &self,
        from: Binding,
        ifindex: u32,
        destination: Gid,
        qpn: Qpn,
    ) -> io::Result<Path> {
        let mut senders = lock(&self.0);
        let key = (from, (qpn.get() >> 16) as u8);
        let sender = match senders.get(&key) {
            Some(sender) => Arc::clone(sender),
            None => {
                let (socket, port, segments) = from.sender()?;
                let sender = Arc::new(Sender {
                    socket,
                    port,
                    segments: segments.into(),
                    aimed: OnceLock::new(),
                });
                Arc::clone(senders.entry(key).or_insert(sender))
            }
        };
        let envelope = Envelope {
            source: from.gid,
            destination,
            source_port: sender.port,
            destination_port: from.port,
            hop_limit: DEFAULT_HOP_LIMIT,
            ..Envelope::default()
        };
        Ok(Path { sender, destination: from.peer(destination, ifindex), envelope })
    }
}

#[derive(Default)]
pub(crate) struct Wire {
    pub keeper: Arc<Client>,
    pub late_acks: LateAcks,
    pub peers: WirePeers,
    pending: OnceLock<Option<Arc<PendingResponses>>>,
    senders: Senders,
    /// Batches that are not in use. There are as many as threads have ever sent at once.
    #[expect(clippy::vec_box, reason = "a batch is handed about, and is large")]
    spare: Mutex<Vec<Box<Batch>>>,
}

impl Wire {
    /// `None` if the process is at one of its limits. No ACK is then put off.
    pub fn pending(&self) -> Option<&Arc<PendingResponses>> {
        self.pending.get_or_init(|| PendingResponses::new().ok().map(Arc::new)).as_ref()
    }

    /// The path from `source` that `address` describes.
    pub fn path(
        node: &Node,
        (source, destination): (&GidEntry, Gid),
        address: &Address,
        qpn: Qpn,
    ) -> Result<Path> {
        if source.gid.ip().is_ipv4() != destination.ip().is_ipv4() {
            return Err(Error::Invalid("one GID is an IPv4 address and the other an IPv6 address"));
        }
        let from = Binding::new(source, node.settings.udp_port);
        let mut path = node
            .wire
            .senders
            .path(from, source.ifindex, destination, qpn)
            .map_err(Error::os("open a UDP socket"))?;
        path.envelope.traffic_class = address.traffic_class;
        if address.hop_limit != 0 {
            path.envelope.hop_limit = address.hop_limit;
        }
        Ok(path)
    }

    /// Sends a CM message. Like any packet it may be lost.
    pub fn send_mad(node: &Node, to: MadPath, mad: &[u8; MAD_LEN]) {
        // A DREQ must not overtake the ACK of the last message.
        node.wire.late_acks.flush();
        let topology = node.ports.topology();
        let path = topology.entry(to.local).and_then(|source| {
            Self::path(node, (source, to.remote), &Address::default(), Qpn::GSI).ok()
        });
        let mut batch = node.wire.take_batch();
        if !path.is_some_and(|path| path.send_mad(&mut batch, node.capture.as_ref(), mad)) {
            node.counters.discard(Discard::Unsent);
        }
        lock(&node.wire.spare).push(batch);
    }

    fn take_batch(&self) -> Box<Batch> {
        lock(&self.spare).pop().unwrap_or_else(Batch::new)
    }
}

/// The packets that one QP has ready during one call.
#[derive(Default)]
pub(crate) struct Outgoing(Option<(Box<Batch>, Path)>);

impl Outgoing {
    #[inline]
    pub fn push<E>(
        &mut self,
        node: &Node,
        path: &Path,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.0.as_ref().is_some_and(|(_, current)| current != path) {
            self.flush(node);
        }
        let (batch, _) = self.0.get_or_insert_with(|| (node.wire.take_batch(), path.clone()));
        batch.push((path, node.capture.as_ref()), header, len as usize, fill)
    }

    pub fn corrupt_last(&mut self) {
        self.0.iter_mut().for_each(|(batch, _)| batch.corrupt_last());
    }

    #[inline]
    pub fn flush(&mut self, node: &Node) {
        if let Some((mut batch, path)) = self.0.take() {
            if let unsent @ 1.. = batch.flush(&path) {
                node.counters.discard_many(Discard::Unsent, unsent);
            }
            lock(&node.wire.spare).push(batch);
        }
    }
}
