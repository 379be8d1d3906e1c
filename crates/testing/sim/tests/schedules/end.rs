//! A program that connects one node through the CM, and the ports of its device.

use std::net::IpAddr;

use fastrand::Rng;
use softverbs_proto::cm::{
    Adapter, Connect, Event, Manager, Offer, Peer, QpPaths, ReadDepths, Route, Slot, State, Timing,
};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{PathOwner, QpAttr, QpEvent, QpState};
use softverbs_sim::{Frame, Node, World, attributes};
use softverbs_wire::cm::{
    AprStatus, CommId, Mad, Path, PortSpace, ServiceId, Spares, TransportType,
};
use softverbs_wire::roce::{Body, Deth, Header, Service};
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

const GSI_QKEY: u32 = 0x8001_0000;

/// The way from node `index` to its peer by one of the paths.
fn route(index: usize, path: u8) -> Route {
    let gid = |index: usize| Gid::from(IpAddr::from([10, 0, path, index as u8 + 1]));
    Route { peer: Peer::Network, local: gid(index), remote: gid(index ^ 1) }
}

fn path_of(gid: Gid) -> u8 {
    gid.0[14]
}

pub fn path(index: usize, number: u8) -> Path {
    let Route { local: local_gid, remote: remote_gid, .. } = route(index, number);
    let local_lid = Path::PERMISSIVE_LID;
    Path { local_lid, local_gid, remote_gid, local_ack_timeout: 17, ..Path::default() }
}

/// A device with a port on each of paths 0 to 2.
struct Device<'a> {
    node: &'a mut Node,
    index: usize,
    spares: Option<u8>,
}

impl Adapter for Device<'_> {
    fn paths(&mut self, qpn: Qpn, peer: Qpn) -> Option<QpPaths> {
        assert_eq!((qpn, peer), (self.node.qpn(), self.node.peer_qpn()));
        let Route { local, remote, .. } = route(self.index, self.node.wire.path);
        let stalled = self.node.enter(|transport, cx| transport.is_stalled(cx.host));
        let protected = self.node.core.is_armed();
        self.node.core.state().receives().then_some(QpPaths { local, remote, protected, stalled })
    }

    fn load(&mut self, _: Qpn, path: &Path, path_owner: PathOwner) -> Result<(), AprStatus> {
        let number = Some(path_of(path.local_gid)).filter(|&number| number <= 2);
        let path = self.node.offer_path(number.ok_or(AprStatus::INVALID_GID)?);
        self.node.enter(|transport, cx| transport.load_alternate(cx, path, path_owner));
        Ok(())
    }

    fn migrate(&mut self, _: Qpn) {
        self.node.enter(|transport, cx| transport.migrate(cx));
    }

    fn spares(&mut self, _: Route, _: Mtu) -> Option<Spares> {
        Some(Spares((1..=self.spares?).map(|path| route(self.index, path).local).collect()))
    }

    fn can_try(&mut self, _: Route, _: Route) -> bool {
        true
    }
}

/// The program at one end.
pub struct End {
    pub index: usize,
    pub cm: Manager,
    /// Under failover, how many paths it has besides the first.
    pub spares: Option<u8>,
    /// The path that its REQ offers.
    pub alternate: Option<u8>,
    /// The messages that it has sent, and the place of one that is lost.
    pub sent: Vec<&'static str>,
    pub loses: Option<usize>,
    /// It says nothing to a LAP, as Linux does.
    pub ignores_laps: bool,
    /// What became of the alternate paths that it offered.
    pub answers: Vec<Option<AprStatus>>,
    pub id: Option<CommId>,
    depths: ReadDepths,
    wake: Option<Time>,
    pub established: u32,
    pub disconnected: u32,
}

impl End {
    pub fn new(rng: &mut Rng, index: usize) -> Self {
        let mut ids = rng.fork();
        Self {
            index,
            cm: Manager::new(Slot::new(1).unwrap(), move || ids.u32(..)),
            spares: None,
            alternate: None,
            sent: Vec::new(),
            loses: None,
            ignores_laps: false,
            answers: Vec::new(),
            id: None,
            depths: ReadDepths { incoming: rng.u8(1..=16), outgoing: rng.u8(1..=16) },
            wake: None,
            established: 0,
            disconnected: 0,
        }
    }

    fn offer(&self, node: &Node) -> Offer<'static> {
        let (ca_guid, qpn, depths) = (self.index as u64 + 1, node.qpn(), self.depths);
        Offer { ca_guid, qpn, depths, rnr_retry_count: 7, ..Offer::default() }
    }

    pub fn connect(&mut self, world: &World, mtu: Mtu) {
        let to = Connect {
            pkey: 0xffff,
            peer: Peer::Network,
            service: ServiceId::new(PortSpace::Tcp, 7174),
            path: Path { local_ack_timeout: 14, ..path(self.index, 0) },
            alternate: self.alternate.map(|number| path(self.index, number)),
            transport: TransportType::RC,
            mtu,
            retry_count: 7,
            timing: Timing { response_timeout: 16, ..Timing::default() },
        };
        let offer = self.offer(&world.nodes[self.index]);
        self.id = Some(self.cm.connect(world.now(), to, &offer).unwrap());
    }

    /// The QP's attributes, taken from the CM alone.
    fn agreed(&self, id: CommId, node: &Node) -> QpAttr {
        let agreement = self.cm.agreement(id).unwrap();
        assert_eq!(agreement.remote_qpn, node.peer_qpn());
        QpAttr {
            path_mtu: agreement.mtu,
            sq_psn: agreement.send_psn,
            rq_psn: agreement.receive_psn,
            max_rd_atomic: agreement.depths.outgoing,
            max_dest_rd_atomic: agreement.depths.incoming,
            retry_cnt: agreement.retry_count,
            rnr_retry: agreement.rnr_retry_count,
            // As rdma_cm has it: far too long to notice a silent path by.
            timeout: if self.spares.is_some() { 17 } else { attributes().timeout },
            ..attributes()
        }
    }

    /// The server's QP waits in RTR until the RTU or the first request arrives.
    fn react(&mut self, node: &mut Node, now: Time, id: CommId, event: Event) {
        match event {
            Event::Request(..) if self.id.is_none() => {
                self.id = Some(id);
                self.depths = self.cm.agreement(id).unwrap().depths;
                self.cm.accept(now, id, &self.offer(node)).unwrap();
                node.move_to(QpState::Init, &attributes());
                node.move_to(QpState::Rtr, &self.agreed(id, node));
            }
            Event::Request(..) => {
                assert_eq!(self.disconnected, 1, "a repeated REQ made a second connection");
                self.cm.discard(id);
            }
            Event::Reply(_) => {
                self.established += 1;
                node.connect(&self.agreed(id, node));
                self.cm.confirm(id).unwrap();
            }
            Event::Established => {
                self.established += 1;
                node.move_to(QpState::Rts, &self.agreed(id, node));
            }
            Event::Disconnected { .. } => {
                self.disconnected += 1;
                self.disconnect(node, now);
            }
            Event::TimeWaitExit => self.cm.release(now, id),
            Event::AlternatePath(status) => self.answers.push(status),
            other => panic!("end {}: {other:?}", self.index),
        }
    }

    pub fn disconnect(&mut self, node: &mut Node, now: Time) {
        node.move_to(QpState::Error, &attributes());
        self.cm.disconnect(now, self.id.unwrap()).unwrap();
    }

    pub fn turn(&mut self, world: &mut World) {
        let (now, node) = (world.now(), &mut world.nodes[self.index]);
        for frame in std::mem::take(&mut node.mads) {
            let mad = Mad::parse(frame.parse().1).unwrap();
            if !(self.ignores_laps && mad.message().unwrap().name() == "LAP") {
                // Ignoring a message is often right here.
                let _ = self.cm.handle_mad(now, route(self.index, frame.path), mad);
            }
        }
        self.cm.handle_timeout(now);
        if node.machine.take_events().contains(&QpEvent::CommunicationEstablished)
            && let Some(id) = self.id.filter(|&id| self.cm.state(id) == Some(State::RepSent))
        {
            self.cm.notify_established(now, id).unwrap();
        }
        if std::mem::take(&mut node.wire.has_news) {
            self.cm.handle_path_news(node.qpn());
        }
        loop {
            self.cm
                .run_path_tasks(now, &mut Device { node, index: self.index, spares: self.spares });
            let Some((id, event)) = self.cm.poll_event() else { break };
            self.react(node, now, id, event);
        }
        while let Some(transmit) = self.cm.poll_transmit() {
            self.sent.push(transmit.mad.message().unwrap().name());
            if self.loses == Some(self.sent.len() - 1) {
                continue;
            }
            let deth = Deth { qkey: GSI_QKEY, src_qp: Qpn::GSI };
            let body = Body::Datagram { deth, immediate: None };
            let header = Header::new(Service::Ud, Qpn::GSI, Psn::new(0), body);
            let frame = Frame::new(&header, transmit.mad.bytes());
            node.wire.sent.push(frame.by(path_of(transmit.route.local)));
        }
        let wake = self.cm.next_deadline();
        if std::mem::replace(&mut self.wake, wake) != wake {
            wake.inspect(|&time| world.wake_program_at(time));
        }
    }
}
