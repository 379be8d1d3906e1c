//! The CM and RC together: connect, use and disconnect over one faulty network.

use std::net::IpAddr;

use fastrand::Rng;
use softverbs_proto::cm::{
    Connect, Event, Manager, Offer, Peer, ReadDepths, Route, Slot, State, Timing,
};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{QpAttr, QpEvent, QpState, QpType};
use softverbs_sim::{
    Faults, Frame, LOSSY, Node, Traffic, World, attributes, for_each_seed, random_mtu,
};
use softverbs_wire::cm::{CommId, Mad, Path, PortSpace, ServiceId, TransportType};
use softverbs_wire::roce::{Body, Deth, Header, Service};
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

use crate::reliable::drive;

const GSI_QKEY: u32 = 0x8001_0000;

/// The program at one end.
struct End {
    index: usize,
    cm: Manager,
    route: Route,
    id: Option<CommId>,
    depths: ReadDepths,
    wake: Option<Time>,
    established: u32,
    disconnected: u32,
}

impl End {
    fn new(rng: &mut Rng, index: usize) -> Self {
        let gid = |index: usize| Gid::from(IpAddr::from([192, 0, 2, index as u8 + 1]));
        let mut ids = rng.fork();
        Self {
            index,
            cm: Manager::new(Slot::new(1).unwrap(), move || ids.u32(..)),
            route: Route { peer: Peer::Network, local: gid(index), remote: gid(index ^ 1) },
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

    fn connect(&mut self, world: &World, mtu: Mtu) {
        let Route { peer, local: local_gid, remote: remote_gid } = self.route;
        let to = Connect {
            peer,
            service: ServiceId::new(PortSpace::Tcp, 7174),
            path: Path { local_gid, remote_gid, local_ack_timeout: 14, ..Path::default() },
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
            other => panic!("end {}: {other:?}", self.index),
        }
    }

    fn disconnect(&mut self, node: &mut Node, now: Time) {
        node.move_to(QpState::Error, &attributes());
        self.cm.disconnect(now, self.id.unwrap()).unwrap();
    }

    fn turn(&mut self, world: &mut World) {
        let (now, node) = (world.now(), &mut world.nodes[self.index]);
        for bytes in std::mem::take(&mut node.mads) {
            // Ignoring a message is often right here.
            let _ = self.cm.handle_mad(now, self.route, Mad::parse(&bytes).unwrap());
        }
        self.cm.handle_timeout(now);
        if node.machine.take_events().contains(&QpEvent::CommunicationEstablished)
            && let Some(id) = self.id.filter(|&id| self.cm.state(id) == Some(State::RepSent))
        {
            self.cm.notify_established(now, id).unwrap();
        }
        while let Some((id, event)) = self.cm.poll_event() {
            self.react(node, now, id, event);
        }
        while let Some(transmit) = self.cm.poll_transmit() {
            let deth = Deth { qkey: GSI_QKEY, src_qp: Qpn::GSI };
            let body = Body::Datagram { deth, immediate: None };
            let header = Header::new(Service::Ud, Qpn::GSI, Psn::new(0), body);
            node.wire.sent.push(Frame::new(&header, transmit.mad.bytes()));
        }
        let wake = self.cm.next_deadline();
        if std::mem::replace(&mut self.wake, wake) != wake {
            wake.inspect(|&time| world.wake_program_at(time));
        }
    }
}

#[test]
fn a_connection_is_made_used_and_ended_once_on_each_side() {
    for_each_seed(1500, |rng| {
        let (faults, mtu) = (Faults::random(rng), random_mtu(rng));
        let mut world = World::new(rng, 1, QpType::Rc, LOSSY, faults);
        let mut ends = [0, 1].map(|index| End::new(rng, index));
        let mut traffic = [0, 1].map(|side| Traffic::new(rng, &mut world, side, mtu));
        ends[0].connect(&world, mtu);
        world.run_until(|world| {
            ends.iter_mut().for_each(|end| end.turn(world));
            drive(&mut traffic, world)
        });
        traffic.iter().for_each(|traffic| traffic.assert_succeeded(&world));
        // One end hangs up, or both at once.
        let (who, now) = (rng.u8(1..=3), world.now());
        for end in ends.iter_mut().filter(|end| who >> end.index & 1 == 1) {
            end.disconnect(&mut world.nodes[end.index], now);
        }
        world.run_until(|world| {
            ends.iter_mut().for_each(|end| end.turn(world));
            ends.iter().all(|end| end.cm.connection_count() == 0)
        });
        assert!(ends.iter().all(|end| (end.established, end.disconnected) == (1, 1)));
    });
}
