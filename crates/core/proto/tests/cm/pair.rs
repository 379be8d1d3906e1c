//! A client and a server whose messages the test carries, or loses.

use std::net::IpAddr;

use softverbs_proto::cm::{Connect, Event, Manager, Offer, Peer, ReadDepths, Route, Slot, Timing};
use softverbs_proto::time::Time;
use softverbs_wire::cm::{CommId, Mad, Path, PortSpace, ServiceId, TransportType};
use softverbs_wire::{Gid, Mtu, Qpn};

pub const SERVICE: ServiceId = ServiceId::new(PortSpace::Tcp, 7174);

/// SplitMix64.
pub fn random(mut state: u64) -> impl FnMut() -> u32 + Send {
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as u32
    }
}

pub fn slot(number: u8) -> Slot {
    Slot::new(number).unwrap()
}

pub struct Side {
    pub cm: Manager,
    pub route: Route,
    guid: u64,
}

impl Side {
    fn new(own: u8, other: u8, peer: fn(Slot) -> Peer) -> Self {
        let gid = |host| Gid::from(IpAddr::from([192, 0, 2, host]));
        Self {
            cm: Manager::new(slot(own), random(own.into())),
            route: Route { peer: peer(slot(other)), local: gid(own), remote: gid(other) },
            guid: own.into(),
        }
    }

    pub fn offer(&self, qpn: u32) -> Offer<'static> {
        let depths = ReadDepths { incoming: 1, outgoing: 1 };
        Offer { ca_guid: self.guid, qpn: Qpn::new(qpn), depths, ..Offer::default() }
    }

    /// Takes what it has sent, which is lost unless the test delivers it.
    pub fn sent(&mut self) -> Vec<Mad> {
        std::iter::from_fn(|| self.cm.poll_transmit()).map(|transmit| transmit.mad).collect()
    }

    pub fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.cm.poll_event()).map(|(_, event)| event).collect()
    }

    /// Hands over everything sent so far, and names it.
    fn send_to(&mut self, other: &mut Self, now: Time) -> Vec<&'static str> {
        let mads = self.sent();
        for mad in &mads {
            // Duplicates are ignored on purpose; the tests look at what follows.
            let _ = other.cm.handle_mad(now, other.route, mad);
        }
        names(&mads)
    }
}

pub fn names(mads: &[Mad]) -> Vec<&'static str> {
    mads.iter().map(|mad| mad.message().unwrap().name()).collect()
}

pub struct Pair {
    pub now: Time,
    pub client: Side,
    pub server: Side,
}

impl Pair {
    fn new(peer: fn(Slot) -> Peer) -> Self {
        Self { now: Time::default(), client: Side::new(1, 2, peer), server: Side::new(2, 1, peer) }
    }

    pub fn on_two_hosts() -> Self {
        Self::new(|_| Peer::Network)
    }

    pub fn on_one_host() -> Self {
        Self::new(Peer::Process)
    }

    pub fn destination(&self) -> Connect {
        let Route { peer, local: local_gid, remote: remote_gid } = self.client.route;
        Connect {
            pkey: 0xffff,
            peer,
            service: SERVICE,
            path: Path { local_gid, remote_gid, local_ack_timeout: 17, ..Path::default() },
            alternate: None,
            transport: TransportType::RC,
            mtu: Mtu::B1024,
            retry_count: 9,
            timing: Timing::default(),
        }
    }

    pub fn connect(&mut self, qpn: u32) -> CommId {
        self.client.cm.connect(self.now, self.destination(), &self.client.offer(qpn)).unwrap()
    }

    /// Delivers messages until none is left, and names them in order.
    pub fn exchange(&mut self) -> Vec<&'static str> {
        let mut all = Vec::new();
        loop {
            let before = all.len();
            all.extend(self.client.send_to(&mut self.server, self.now));
            all.extend(self.server.send_to(&mut self.client, self.now));
            if all.len() == before {
                return all;
            }
        }
    }

    /// Jumps to the next deadline, if there is one.
    pub fn wait(&mut self) -> bool {
        let deadlines = [self.client.cm.next_deadline(), self.server.cm.next_deadline()];
        let Some(next) = deadlines.into_iter().flatten().min() else { return false };
        self.now = self.now.max(next);
        self.client.cm.handle_timeout(self.now);
        self.server.cm.handle_timeout(self.now);
        true
    }

    /// Up to the server's event. This and the following return the client's id and the server's.
    pub fn requested(&mut self, qpn: u32) -> (CommId, CommId) {
        let client = self.connect(qpn);
        assert_eq!(self.exchange(), ["REQ"]);
        let Some((server, Event::Request(..))) = self.server.cm.poll_event() else {
            panic!("no request")
        };
        (client, server)
    }

    pub fn replied(&mut self, qpn: u32) -> (CommId, CommId) {
        let (client, server) = self.requested(qpn);
        self.server.cm.accept(self.now, server, &self.server.offer(qpn + 1)).unwrap();
        assert_eq!(self.exchange(), ["REP"]);
        assert!(matches!(self.client.events()[..], [Event::Reply(_)]));
        (client, server)
    }

    pub fn established(&mut self, qpn: u32) -> (CommId, CommId) {
        let (client, server) = self.replied(qpn);
        self.client.cm.confirm(client).unwrap();
        assert_eq!(self.exchange(), ["RTU"]);
        assert_eq!(self.server.events(), [Event::Established]);
        (client, server)
    }
}
