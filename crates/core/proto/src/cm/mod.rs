//! The InfiniBand connection manager (IBTA chapter 12), for local and remote peers alike.
//!
//! A [`Manager`] takes input from its user's calls and from [`Manager::handle_mad`],
//! [`Manager::handle_timeout`] and [`Manager::handle_peer_death`]. After any of them, drain
//! [`Manager::poll_transmit`] and [`Manager::poll_event`], and note [`Manager::next_deadline`].
//! Before that, call [`Manager::run_path_tasks`], which does all that needs a look at a QP.
//!
//! It knows no listeners: every new REQ or SIDR_REQ is an event, and the user decides.
//!
//! It behaves as Linux's does, but recovers from more losses:
//! - a released connection goes on resending its DREQ;
//! - crossing DREQs are answered at once;
//! - a repeated SIDR_REQ gets the same reply, and a REQ repeated during time-wait is ignored;
//! - a disconnect asked for before the RTU arrives is carried out once it has;
//! - a QP number may be offered again from the DREQ on, whether or not that is answered.

mod calls;
mod connection;
mod failover;
mod paths;
mod receive;
mod resolution;
mod timers;
mod types;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad, ServiceId};

use self::connection::Connection;
use self::paths::PathTask;
pub use self::paths::{Adapter, QpPaths};
pub use self::types::{
    Agreement, Connect, Ece, Error, Event, Ignored, Offer, Peer, ReadDepths, Route, Slot, State,
    Timing, Transmit,
};
use crate::time::Time;

/// The longest time-wait of a connection that has been released.
const RELEASED_TIME_WAIT: Duration = Duration::from_secs(1);

/// A name that a peer chose. One peer cannot speak for another, so the peer is part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum RemoteName {
    Connection(Peer, u64, CommId),
    Qp(Peer, u64, Qpn),
    Resolution(Route, CommId),
}

/// The connections and SIDR exchanges of one process.
pub struct Manager {
    slot: Slot,
    random: Box<dyn FnMut() -> u32 + Send>,
    connections: HashMap<CommId, Connection>,
    by_remote_name: HashMap<RemoteName, CommId>,
    deadlines: BTreeSet<(Time, CommId)>,
    transmits: VecDeque<Transmit>,
    events: VecDeque<(CommId, Event)>,
    exit_mads: HashMap<CommId, Vec<Transmit>>,
    /// The established connections, by their QPs.
    by_qpn: HashMap<Qpn, CommId>,
    tasks: VecDeque<(CommId, PathTask)>,
}

impl Manager {
    /// `random` gives the ids and starting PSNs, which an outsider must not be able to guess.
    pub fn new(slot: Slot, random: impl FnMut() -> u32 + Send + 'static) -> Self {
        Self {
            slot,
            random: Box::new(random),
            connections: HashMap::new(),
            by_remote_name: HashMap::new(),
            deadlines: BTreeSet::new(),
            transmits: VecDeque::new(),
            events: VecDeque::new(),
            exit_mads: HashMap::new(),
            by_qpn: HashMap::new(),
            tasks: VecDeque::new(),
        }
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    pub fn poll_event(&mut self) -> Option<(CommId, Event)> {
        self.events.pop_front()
    }

    /// The connections on the wire whose *exit MAD* has changed: the message that a kernel would
    /// send if this process died now, once for each of up to two paths. Hand these on before what
    /// there is to transmit.
    pub fn drain_exit_mads(&mut self) -> impl Iterator<Item = (CommId, Vec<Transmit>)> {
        std::mem::take(&mut self.exit_mads).into_iter()
    }

    /// `None` once the connection is released and over.
    pub fn state(&self, id: CommId) -> Option<State> {
        self.connections.get(&id).map(|connection| connection.state)
    }

    /// What to program the QP with, as far as it is known yet.
    pub fn agreement(&self, id: CommId) -> Option<&Agreement> {
        self.connections.get(&id).map(|connection| &connection.agreement)
    }

    /// The connections held, including released ones that are still winding down.
    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// A patient connection resends on schedule but never gives up. Those with a
    /// [`Peer::Process`] begin so, since a process at a breakpoint is not dead.
    pub fn set_patient(&mut self, id: CommId, patient: bool) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.patient = patient;
        }
    }

    fn unused_id(&mut self) -> CommId {
        let mut low = (self.random)();
        loop {
            let id = CommId(u32::from(self.slot.get()) << 24 | low & 0xff_ffff);
            if !self.connections.contains_key(&id) {
                return id;
            }
            low = low.wrapping_add(1);
        }
    }

    fn new_transaction(&mut self, id: CommId) -> u64 {
        u64::from((self.random)()) << 32 | u64::from(id.0)
    }

    /// Runs `step` with the connection out of the table, so that it can use both.
    fn with<T>(
        &mut self,
        id: CommId,
        step: impl FnOnce(&mut Self, &mut Connection) -> T,
    ) -> Option<T> {
        let mut connection = self.connections.remove(&id)?;
        let result = step(self, &mut connection);
        self.store(connection);
        Some(result)
    }

    fn store(&mut self, mut connection: Connection) {
        if connection.route.peer == Peer::Network && connection.exit_mad_state != connection.state {
            connection.exit_mad_state = connection.state;
            let mad = connection.exit_mad();
            let routes = std::iter::once(connection.route).chain(connection.paths.other);
            let transmit = |route| {
                Some(Transmit { route, service: None, mad: mad.clone()?, is_repeat: false })
            };
            self.exit_mads.insert(connection.id, routes.filter_map(transmit).collect());
        }
        if connection.state != State::Established
            && self.by_qpn.get(&connection.qpn) == Some(&connection.id)
        {
            self.by_qpn.remove(&connection.qpn);
        }
        if !(connection.released && connection.state == State::Idle) {
            self.connections.insert(connection.id, connection);
        }
    }

    fn remember(&mut self, connection: &mut Connection, name: RemoteName) {
        self.by_remote_name.insert(name, connection.id);
        connection.remote_names.push(name);
    }

    fn forget(&mut self, connection: &mut Connection, which: impl Fn(&RemoteName) -> bool) {
        for name in connection.remote_names.extract_if(.., |name| which(name)) {
            self.by_remote_name.remove(&name);
        }
    }

    /// The connection is ending, so the peer may offer its QP number again. Our program may never
    /// answer the DREQ, and numbers come round far sooner here than on an adapter.
    fn forget_remote_qp(&mut self, connection: &mut Connection) {
        self.forget(connection, |name| matches!(name, RemoteName::Qp(..)));
    }

    fn report(&mut self, connection: &Connection, event: Event) {
        if !connection.released {
            self.events.push_back((connection.id, event));
        }
    }

    fn send(&mut self, connection: &Connection, mad: Mad) {
        let service = (connection.remote_id == CommId::UNKNOWN).then_some(connection.service);
        if !connection.peer_is_dead {
            self.transmit(connection.route, service, mad);
        }
    }

    fn transmit(&mut self, route: Route, service: Option<ServiceId>, mad: Mad) {
        self.transmits.push_back(Transmit { route, service, mad, is_repeat: false });
    }

    fn enter_idle(&mut self, connection: &mut Connection) {
        connection.state = State::Idle;
        self.stop_timer(connection);
        self.forget(connection, |_| true);
    }

    /// Lets the old connection's packets drain before its QP is used again (IBTA 12.9.8.4).
    fn enter_time_wait(&mut self, now: Time, connection: &mut Connection) {
        connection.state = State::TimeWait;
        self.stop_timer(connection);
        self.forget_remote_qp(connection);
        self.set_deadline(connection, now + connection.round_trip());
        self.limit_time_wait(now, connection);
    }

    /// The QP's time-out may be hours, and a released connection has no program left to tell when
    /// the QP may be used again. It stays only to recognise the peer's repeated messages.
    fn limit_time_wait(&mut self, now: Time, connection: &mut Connection) {
        let limit = now + RELEASED_TIME_WAIT;
        if connection.released && connection.deadline.is_some_and(|deadline| deadline > limit) {
            self.set_deadline(connection, limit);
        }
    }
}
