//! Failover for programs that have never heard of it: finding other paths, and keeping one loaded.
//!
//! Once established, the two ends swap their spare addresses in a LAP and its APR, and pair them
//! up alike. From then on an end whose QP is unprotected or stalled sends *probes*: LAPs that go
//! by the very path that they propose. An answer proves that the path works both ways and that the
//! peer is awake, so a stalled QP moves to it, and a QP whose peer is merely slow stays put.

use std::cmp::Reverse;
use std::time::Duration;

use softverbs_wire::Gid;
use softverbs_wire::cm::{Apr, AprStatus, Lap, Mad, Path, Spares};

use super::connection::Connection;
use super::paths::PathCx;
use super::{Adapter, Manager, QpPaths, Route};
use crate::time::Time;
use crate::verbs::PathOwner;

/// The wait after the first message of a series. Each further one doubles it, up to a limit.
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT_IF_STALLED: Duration = Duration::from_millis(100);
/// Linux drops a LAP on RoCE in silence, so discovery must end: after about 25 s.
const DISCOVERY_TRIES: u8 = 32;

pub(super) struct FailoverState {
    /// The connection's first path. The peer's probes may move it off that during discovery.
    first: Route,
    /// Every path of the connection. Empty during discovery.
    routes: Vec<Route>,
    /// What we offer besides the first path's address.
    spares: Spares,
    tries_left: u8,
    /// The index of the route that was tried last.
    turn: usize,
    wait: Duration,
}

impl FailoverState {
    fn new(first: Route, spares: Spares) -> Box<Self> {
        let (routes, tries_left) = (Vec::new(), DISCOVERY_TRIES);
        Box::new(Self { first, routes, spares, tries_left, turn: 0, wait: FIRST_WAIT })
    }

    fn learn(&mut self, theirs: &Spares, is_active: bool) {
        self.routes = pair_up(self.first, &self.spares, theirs, is_active);
        self.wait = FIRST_WAIT;
    }

    pub fn has(&self, route: Route) -> bool {
        self.routes.contains(&route)
    }

    /// The next of the other routes that is worth trying.
    fn next_route(&mut self, current: Route, adapter: &mut dyn Adapter) -> Option<Route> {
        let (count, first) = (self.routes.len(), self.first);
        self.turn = (1..=count).map(|step| (self.turn + step) % count).find(|&turn| {
            self.routes[turn] != current && adapter.can_try(self.routes[turn], first)
        })?;
        Some(self.routes[self.turn])
    }
}

/// Pairs each address with at most one of the other end's, those of one network first. An end
/// that has no spare lends its first address. Both ends reach the same result.
fn pair_up(first: Route, ours: &Spares, theirs: &Spares, is_active: bool) -> Vec<Route> {
    let or_first = |spares: &Spares, first| match &spares.0[..] {
        [] => vec![first],
        gids => gids.iter().copied().take(Spares::MAX).collect(),
    };
    let (ours, theirs) = (or_first(ours, first.local), or_first(theirs, first.remote));
    let mut pairs = Vec::new();
    for (i, &local) in ours.iter().enumerate() {
        for (j, &remote) in theirs.iter().enumerate() {
            let places = if is_active { (i, j) } else { (j, i) };
            let rank = (Reverse(common_bits(local, remote)), places);
            pairs.push((rank, Route { local, remote, ..first }));
        }
    }
    pairs.sort_by_key(|&(rank, _)| rank);
    let mut routes = vec![first];
    for (_, route) in pairs {
        let shares = |taken: &Route| taken.local == route.local || taken.remote == route.remote;
        if route != first && !routes[1..].iter().any(shares) {
            routes.push(route);
        }
    }
    routes
}

fn common_bits(a: Gid, b: Gid) -> u32 {
    (u128::from_be_bytes(a.0) ^ u128::from_be_bytes(b.0)).leading_zeros()
}

impl Connection {
    /// The connection's first path, between other addresses.
    fn path_by(&self, route: Route) -> Path {
        Path { local_gid: route.local, remote_gid: route.remote, ..self.agreement.path.clone() }
    }
}

impl Manager {
    pub(super) fn begin_discovery(&mut self, cx: &mut PathCx, connection: &mut Connection) {
        if connection.paths.loading.is_none()
            && let Some(spares) = cx.adapter.spares(connection.route, connection.agreement.mtu)
        {
            connection.paths.watch = Some(FailoverState::new(connection.route, spares));
            self.probe(cx, connection);
        }
    }

    /// Nothing is loaded, so the status is a refusal even when the spares come with it.
    pub(super) fn answer_discovery(
        &mut self,
        cx: &mut PathCx,
        connection: &mut Connection,
        (route, theirs): (Route, &Spares),
    ) -> Apr {
        if connection.paths.watch.is_none()
            && route == connection.route
            && let Some(ours) = cx.adapter.spares(route, connection.agreement.mtu)
        {
            connection.paths.watch.insert(FailoverState::new(route, ours)).learn(theirs, false);
            // The peer will probe first, unless its messages are lost.
            self.restart_probing(cx.now + FIRST_WAIT, connection);
        }
        match &connection.paths.watch {
            Some(watch) => {
                let private_data = watch.spares.encode();
                Apr { status: AprStatus::REJECTED, private_data, ..Apr::default() }
            }
            None => Apr { status: AprStatus::UNSUPPORTED, ..Apr::default() },
        }
    }

    pub(super) fn answer_probe(
        connection: &mut Connection,
        adapter: &mut dyn Adapter,
        route: Route,
    ) -> AprStatus {
        if connection.paths.watch.is_none() {
            return AprStatus::UNSUPPORTED;
        }
        if route != connection.route {
            return connection.load(adapter, &connection.path_by(route), PathOwner::Failover);
        }
        // The ends are on different paths, and the peer will now come to ours. If we went to its
        // as well, they still would be.
        if connection.paths.is_active && connection.paths.loading.is_none() {
            connection.paths.transaction = None;
        }
        AprStatus::SAME_AS_CURRENT
    }

    pub(super) fn take_failover_apr(
        &mut self,
        cx: &mut PathCx,
        connection: &mut Connection,
        (route, apr): (Route, &Apr),
    ) {
        let Some(watch) = &mut connection.paths.watch else { return };
        connection.paths.transaction = None;
        if watch.routes.is_empty() {
            match Spares::parse(&apr.private_data) {
                Some(theirs) => watch.learn(&theirs, true),
                None => connection.paths.watch = None,
            }
            return self.probe(cx, connection);
        }
        match apr.status {
            AprStatus::UNSUPPORTED => connection.paths.watch = None,
            AprStatus::LOADED | AprStatus::SAME_AS_CURRENT if watch.has(route) => {
                let path = connection.path_by(route);
                let loaded = route != connection.route
                    && connection.load(cx.adapter, &path, PathOwner::Failover) == AprStatus::LOADED;
                let peer_is_there = apr.status == AprStatus::SAME_AS_CURRENT;
                let qp = self.look(cx, connection).filter(|_| loaded);
                if qp.is_some_and(|qp| qp.stalled || peer_is_there) {
                    cx.adapter.migrate(connection.qpn);
                    self.look(cx, connection);
                }
            }
            _ => {}
        }
    }

    /// Looks at the QP, and acts on a migration if there has been one.
    pub(super) fn look(&mut self, cx: &mut PathCx, connection: &mut Connection) -> Option<QpPaths> {
        let (qp, moved) = connection.follow_qp(cx.adapter)?;
        if moved && connection.paths.loading.is_some() {
            self.send_again(connection);
        } else if moved {
            connection.paths.transaction = None;
            // The peer gets a moment to follow before it is asked about the old path.
            self.restart_probing(cx.now + FIRST_WAIT, connection);
        }
        Some(qp)
    }

    pub(super) fn review(&mut self, cx: &mut PathCx, connection: &mut Connection) {
        let before = connection.route;
        if self.look(cx, connection).is_some() && connection.route == before {
            self.restart_probing(cx.now, connection);
        }
    }

    fn restart_probing(&mut self, at: Time, connection: &mut Connection) {
        if let (Some(watch), None) = (&mut connection.paths.watch, &connection.paths.loading) {
            watch.wait = FIRST_WAIT;
            self.set_deadline(connection, at);
        }
    }

    /// Sends the next message of discovery or the next probe, if one is called for.
    pub(super) fn probe(&mut self, cx: &mut PathCx, connection: &mut Connection) {
        if connection.paths.loading.is_some() {
            return;
        }
        let qp = self.look(cx, connection);
        self.stop_timer(connection);
        let (Some(qp), Some(watch)) = (qp, &mut connection.paths.watch) else { return };
        let wait = watch.wait;
        let hurries = qp.stalled && !watch.routes.is_empty();
        watch.wait = (wait * 2).min(if hurries { LONGEST_WAIT_IF_STALLED } else { LONGEST_WAIT });
        let (route, spares, path) = if watch.routes.is_empty() {
            let Some(left) = watch.tries_left.checked_sub(1) else { return };
            watch.tries_left = left;
            let other = connection.paths.other.filter(|_| left % 2 == 0);
            (other.unwrap_or(connection.route), watch.spares.clone(), Path::default())
        } else {
            let wanted = qp.stalled || !qp.protected;
            let next = wanted.then(|| watch.next_route(connection.route, cx.adapter)).flatten();
            let Some(route) = next else { return };
            (route, Spares::default(), connection.path_by(route))
        };
        // One number for the whole series, since an answer may take longer than a wait.
        let new = self.new_transaction(connection.id);
        let transaction = *connection.paths.transaction.get_or_insert(new);
        let lap = Lap { private_data: spares.encode(), ..connection.lap(&path) };
        self.transmit(route, None, Mad::new(transaction, lap));
        self.set_deadline(connection, cx.now + wait);
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::cm::Peer;

    /// The other paths between hosts 1 and 2 that have spares on these networks.
    fn paired(ours: &[u8], theirs: &[u8]) -> Vec<(u8, u8)> {
        let gid = |network, host| Gid::from(IpAddr::from([10, network, 0, host]));
        let spares =
            |networks: &[u8], host| Spares(networks.iter().map(|&n| gid(n, host)).collect());
        let turned = |route: Route| Route { local: route.remote, remote: route.local, ..route };
        let first = Route { peer: Peer::Network, local: gid(0, 1), remote: gid(0, 2) };
        let (ours, theirs) = (spares(ours, 1), spares(theirs, 2));
        let routes = pair_up(first, &ours, &theirs, true);
        let at_peer = pair_up(turned(first), &theirs, &ours, false);
        assert_eq!(routes, at_peer.into_iter().map(turned).collect::<Vec<_>>());
        routes[1..].iter().map(|route| (route.local.0[13], route.remote.0[13])).collect()
    }

    #[test]
    fn both_ends_pair_addresses_of_one_network() {
        assert_eq!(paired(&[1, 2, 7], &[2, 1]), [(1, 1), (2, 2)]);
        assert_eq!(paired(&[128, 129], &[1, 2]), [(128, 1), (129, 2)]);
        assert_eq!(paired(&[], &[5]), [(0, 5)]);
        assert_eq!(paired(&[], &[]), []);
    }
}
