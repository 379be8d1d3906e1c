//! Finds the local process that holds a port, without making the caller wait for it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use softverbs_proto::cm::{Peer, Slot};
use softverbs_proto::time::Time;
use softverbs_wire::cm::PortSpace;

use crate::cm::host::Watched;
use crate::cm::names::{self, Asked, Name};
use crate::cm::{GRACE, GRACE_TO_REOPEN, IdKey, State};
use crate::os;

/// How soon to ask again.
const RETRY: Duration = Duration::from_millis(5);

type Target = (PortSpace, SocketAddr);

/// The questions under way. Ids with the same target share one, and so one descriptor.
#[derive(Default)]
pub(in crate::cm) struct Finder {
    searches: HashMap<Target, Search>,
    last_found: Option<Target>,
    pub retry_at: Option<Time>,
}

#[derive(Default)]
struct Search {
    /// Each with the end of its grace.
    ids: Vec<(IdKey, Time)>,
    socket: Option<Watched>,
}

impl Finder {
    /// Waits for the answer on `socket` or, without one, for the time to ask again.
    fn wait(&mut self, target: Target, socket: Option<Watched>) {
        if socket.is_none() {
            self.retry_at.get_or_insert(os::now() + RETRY);
        }
        self.searches.entry(target).or_default().socket = socket;
    }
}

impl State {
    /// Ends in `send_request`, now or later.
    pub(super) fn find_listener(&mut self, id: IdKey, space: PortSpace, address: SocketAddr) {
        let target = (space, SocketAddr::new(address.ip().to_canonical(), address.port()));
        let grace = if self.finder.last_found == Some(target) { GRACE_TO_REOPEN } else { GRACE };
        let search = self.finder.searches.entry(target).or_default();
        search.ids.push((id, os::now() + grace));
        if search.socket.is_none() {
            self.search(target);
        }
    }

    fn search(&mut self, target: Target) {
        let (space, address) = target;
        // Another device of this process may listen beside a wildcard of ours.
        if self.listener(space, address).is_some() && self.host.has(address.ip()) {
            return self.conclude(target, self.host.slot().ok());
        }
        for ip in [address.ip(), names::wildcard_like(address.ip())] {
            let socket =
                match names::ask(&self.host, Name::Port(space, (ip, address.port()).into())) {
                    Ok(Asked::Nobody) => continue,
                    Ok(Asked::Waiting(socket)) => self
                        .host
                        .watch(socket, move |state, socket| state.on_answer(target, socket))
                        .ok(),
                    Ok(Asked::Busy) | Err(_) => None,
                };
            return self.finder.wait(target, socket);
        }
        self.conclude(target, None);
    }

    fn on_answer(&mut self, target: Target, socket: BorrowedFd) -> bool {
        if let Some(listener) = names::read_answer(socket) {
            self.conclude(target, listener);
        }
        true
    }

    /// With no listener, a request whose grace is over goes to this process, which rejects it.
    fn conclude(&mut self, target: Target, listener: Option<Slot>) {
        let Some(Search { mut ids, .. }) = self.finder.searches.remove(&target) else { return };
        let Some(slot) = listener.or(self.host.slot().ok()) else { return };
        let now = os::now();
        for (id, _) in ids.extract_if(.., |(_, grace_end)| listener.is_some() || *grace_end <= now)
        {
            self.send_request(id, Peer::Process(slot));
            self.finder.last_found = listener.map(|_| target);
        }
        if !ids.is_empty() {
            self.finder.searches.insert(target, Search { ids, socket: None });
            self.finder.wait(target, None);
        }
    }

    pub(super) fn retry_searches(&mut self, now: Time) {
        if self.finder.retry_at.take_if(|at| *at <= now).is_some() {
            let stalled = self.finder.searches.iter().filter(|(_, search)| search.socket.is_none());
            for target in stalled.map(|(&target, _)| target).collect::<Vec<_>>() {
                self.search(target);
            }
        }
    }
}
