//! Alternate paths: the one in a REQ, LAP and APR (IBTA 12.8), and messages that follow their QP.
//!
//! All of this needs a look at the QP, which the manager does not have. So it keeps a list of
//! tasks until [`Manager::run_path_tasks`] is given an [`Adapter`].

use std::time::Duration;

use softverbs_wire::cm::{Apr, AprStatus, CommId, Failover, Lap, Mad, Path, Spares};
use softverbs_wire::{Gid, Mtu, Qpn};

use super::connection::Connection;
use super::failover::FailoverState;
use super::receive::{Outcome, expect};
use super::{Error, Event, Ignored, Manager, Route, State, Timing};
use crate::time::Time;
use crate::verbs::PathOwner;

/// How long a DREQ goes unanswered before it takes the other path too. At once, it could overtake
/// the last ACK.
const SECOND_DREQ: Duration = Duration::from_millis(50);

/// How a QP's paths stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpPaths {
    /// The ends of the current one.
    pub local: Gid,
    pub remote: Gid,
    /// It is armed, with a path that is not known to be down.
    pub protected: bool,
    /// Its requests have gone unanswered for a while.
    pub stalled: bool,
}

/// The QPs and ports of the device.
pub trait Adapter {
    /// `None` unless `qpn` is in service and connected to `peer`.
    fn paths(&mut self, qpn: Qpn, peer: Qpn) -> Option<QpPaths>;

    /// Makes `path` the QP's alternate one.
    fn load(&mut self, qpn: Qpn, path: &Path, path_owner: PathOwner) -> Result<(), AprStatus>;

    /// Has the QP migrate, if it is armed.
    fn migrate(&mut self, qpn: Qpn);

    /// The addresses that could stand in for the local one of `route`, or `None` if failover is off.
    fn spares(&mut self, route: Route, mtu: Mtu) -> Option<Spares>;

    /// Whether `route` is worth trying just now, for a connection that began on `first`.
    fn can_try(&mut self, route: Route, first: Route) -> bool;
}

/// What the caller of [`Manager::run_path_tasks`] lends to each task.
pub(super) struct PathCx<'a> {
    pub now: Time,
    pub adapter: &'a mut dyn Adapter,
}

#[derive(Default)]
pub(super) struct Paths {
    /// This end sent the REQ, and has its way when both ask at once.
    pub is_active: bool,
    /// The alternate path or, after a migration, the old one.
    pub other: Option<Route>,
    /// That of the LAP whose APR we would take.
    pub transaction: Option<u64>,
    /// The path that the user has asked for, until the peer answers.
    pub loading: Option<Box<Path>>,
    pub watch: Option<Box<FailoverState>>,
}

impl Paths {
    pub fn knows(&self, route: Route) -> bool {
        self.other == Some(route) || self.watch.as_ref().is_some_and(|watch| watch.has(route))
    }
}

pub(super) enum PathTask {
    Start,
    Lap(Route, u64, Box<Lap>),
    Apr(Route, u64, Box<Apr>),
    /// The QP has migrated or stalled, or a port has changed.
    Review,
    Timer,
}

impl Route {
    /// The route to the same peer that `path` describes.
    #[must_use]
    pub fn along(self, path: &Path) -> Self {
        Self { local: path.local_gid, remote: path.remote_gid, ..self }
    }
}

impl Connection {
    /// Has messages take `route` from now on. Returns whether that is a change.
    pub fn move_to(&mut self, route: Route) -> bool {
        let old = std::mem::replace(&mut self.route, route);
        if old != route {
            self.set_other(old);
        }
        old != route
    }

    fn set_other(&mut self, route: Route) {
        if self.paths.other.replace(route) != Some(route) {
            // No connection that has an exit MAD is idle, so this has it reported again.
            self.exit_mad_state = State::Idle;
        }
    }

    /// Looks at the QP, and has messages follow it. Also returns whether it has moved.
    pub fn follow_qp(&mut self, adapter: &mut dyn Adapter) -> Option<(QpPaths, bool)> {
        let qp = adapter.paths(self.qpn, self.agreement.remote_qpn)?;
        Some((qp, self.move_to(Route { local: qp.local, remote: qp.remote, ..self.route })))
    }

    pub fn load(
        &mut self,
        adapter: &mut dyn Adapter,
        path: &Path,
        path_owner: PathOwner,
    ) -> AprStatus {
        if let Err(status) = adapter.load(self.qpn, path, path_owner) {
            return status;
        }
        self.set_other(self.route.along(path));
        if path_owner != PathOwner::Failover {
            self.paths.watch = None;
        }
        AprStatus::LOADED
    }

    pub fn lap(&self, path: &Path) -> Lap {
        Lap {
            local_comm_id: self.id,
            remote_comm_id: self.remote_id,
            remote_qpn: self.agreement.remote_qpn,
            remote_cm_response_timeout: Timing::default().response_timeout,
            ..Lap::for_path(path)
        }
    }
}

impl Manager {
    /// Sends a LAP. [`Event::AlternatePath`] follows, and by then both QPs have loaded the path.
    pub fn load_alternate(&mut self, now: Time, id: CommId, path: Path) -> Result<(), Error> {
        self.call(id, |manager, connection| {
            connection.require(State::Established, "load an alternate path")?;
            if connection.paths.loading.is_some() {
                return Err(Error::LapOutstanding);
            }
            manager.send_lap(now, connection, path);
            Ok(())
        })
    }

    /// The QP has migrated or stalled.
    pub fn handle_path_news(&mut self, qpn: Qpn) {
        self.tasks.extend(self.by_qpn.get(&qpn).map(|&id| (id, PathTask::Review)));
    }

    /// The same, from the user.
    pub fn notify_migrated(&mut self, id: CommId) -> Result<(), Error> {
        self.call(id, |manager, connection| {
            connection.require(State::Established, "follow a migration")?;
            manager.tasks.push_back((id, PathTask::Review));
            Ok(())
        })
    }

    /// A port has come or gone.
    pub fn handle_port_change(&mut self) {
        let watched = self.connections.values().filter(|c| c.paths.watch.is_some());
        let mut ids: Vec<_> = watched.map(|connection| connection.id).collect();
        ids.sort_unstable();
        self.tasks.extend(ids.into_iter().map(|id| (id, PathTask::Review)));
    }

    /// Does what has been waiting for a look at the QPs.
    pub fn run_path_tasks(&mut self, now: Time, adapter: &mut impl Adapter) {
        let cx = &mut PathCx { now, adapter };
        while let Some((id, task)) = self.tasks.pop_front() {
            self.with(id, |manager, connection| match task {
                _ if connection.state != State::Established => {}
                PathTask::Start => manager.begin(cx, connection),
                PathTask::Lap(route, transaction, lap) => {
                    let (local_comm_id, remote_comm_id) = (connection.id, connection.remote_id);
                    let apr = manager.answer_lap(cx, connection, (route, &lap));
                    let apr = Apr { local_comm_id, remote_comm_id, ..apr };
                    manager.transmit(route, None, Mad::new(transaction, apr));
                }
                PathTask::Apr(route, transaction, apr) => {
                    // Looking first, since a migration voids the question.
                    manager.look(cx, connection);
                    if connection.paths.transaction == Some(transaction) {
                        manager.take_apr(cx, connection, (route, &apr));
                    }
                }
                PathTask::Review => manager.review(cx, connection),
                PathTask::Timer => manager.probe(cx, connection),
            });
        }
    }

    pub(super) fn start_paths(&mut self, connection: &Connection) {
        self.by_qpn.insert(connection.qpn, connection.id);
        self.tasks.push_back((connection.id, PathTask::Start));
    }

    pub(super) fn on_lap(&mut self, now: Time, route: Route, mad: &Mad, lap: Lap) -> Outcome {
        self.addressed(route, lap.remote_comm_id, lap.local_comm_id, |manager, connection| {
            // The RTU was lost, and its repetition is seconds away.
            if connection.state == State::RepSent {
                manager.establish(now, connection);
            }
            expect(connection, State::Established)?;
            let task = PathTask::Lap(route, mad.transaction_id(), Box::new(lap));
            manager.tasks.push_back((connection.id, task));
            Ok(())
        })
    }

    pub(super) fn on_apr(&mut self, route: Route, mad: &Mad, apr: Apr) -> Outcome {
        self.addressed(route, apr.remote_comm_id, apr.local_comm_id, |manager, connection| {
            expect(connection, State::Established)?;
            if connection.paths.transaction.is_none() {
                return Err(Ignored::Duplicate);
            }
            let task = PathTask::Apr(route, mad.transaction_id(), Box::new(apr));
            manager.tasks.push_back((connection.id, task));
            Ok(())
        })
    }

    pub(super) fn on_path_timer(&mut self, connection: &mut Connection) {
        self.end_loading(connection, None);
        self.tasks.push_back((connection.id, PathTask::Timer));
    }

    pub(super) fn schedule_second_dreq(&mut self, now: Time, connection: &mut Connection) {
        if let (Some(_), Some(resend)) = (connection.paths.other, &mut connection.resend) {
            resend.retries_left += 1;
            self.set_deadline(connection, now + SECOND_DREQ);
        }
    }

    fn begin(&mut self, cx: &mut PathCx, connection: &mut Connection) {
        let is_active = connection.paths.is_active;
        match (connection.agreement.alternate.clone(), connection.failover) {
            (None, _) if is_active => self.begin_discovery(cx, connection),
            // Linux says "accepted" and loads nothing, so only an APR is believed.
            (Some(path), Failover::ACCEPTED) if is_active => {
                self.send_lap(cx.now, connection, path)
            }
            (Some(path), Failover::ACCEPTED) => {
                _ = connection.load(cx.adapter, &path, PathOwner::Cm)
            }
            (Some(_), refusal) if is_active => {
                let unsupported = refusal == Failover::UNSUPPORTED;
                let status = if unsupported { AprStatus::UNSUPPORTED } else { AprStatus::REJECTED };
                self.report(connection, Event::AlternatePath(Some(status)));
            }
            _ => {}
        }
    }

    fn send_lap(&mut self, now: Time, connection: &mut Connection, path: Path) {
        let transaction = self.new_transaction(connection.id);
        self.ask(now, connection, Mad::new(transaction, connection.lap(&path)));
        (connection.paths.transaction, connection.paths.loading) =
            (Some(transaction), Some(Box::new(path)));
    }

    fn end_loading(&mut self, connection: &mut Connection, status: Option<AprStatus>) {
        if connection.paths.loading.take().is_some() {
            connection.paths.transaction = None;
            self.stop_timer(connection);
            self.report(connection, Event::AlternatePath(status));
        }
    }

    fn answer_lap(
        &mut self,
        cx: &mut PathCx,
        connection: &mut Connection,
        (route, lap): (Route, &Lap),
    ) -> Apr {
        let path = lap.path().reversed();
        let status = match Spares::parse(&lap.private_data) {
            _ if lap.remote_qpn != connection.qpn => AprStatus::INVALID_QPN,
            _ if self.look(cx, connection).is_none() => AprStatus::REJECTED,
            Some(spares) if path.local_gid == Gid::ZERO => {
                return self.answer_discovery(cx, connection, (route, &spares));
            }
            Some(_) => Self::answer_probe(connection, cx.adapter, route),
            None if connection.route.along(&path) == connection.route => AprStatus::SAME_AS_CURRENT,
            // Each would load the other's path, and then its own.
            None if connection.paths.is_active && connection.paths.loading.is_some() => {
                AprStatus::REJECTED
            }
            None => connection.load(cx.adapter, &path, PathOwner::Cm),
        };
        Apr { status, ..Apr::default() }
    }

    fn take_apr(
        &mut self,
        cx: &mut PathCx,
        connection: &mut Connection,
        (route, apr): (Route, &Apr),
    ) {
        let Some(path) = connection.paths.loading.clone() else {
            return self.take_failover_apr(cx, connection, (route, apr));
        };
        let status = match apr.status {
            AprStatus::LOADED => connection.load(cx.adapter, &path, PathOwner::Cm),
            refusal => refusal,
        };
        self.end_loading(connection, Some(status));
        self.review(cx, connection);
    }
}
