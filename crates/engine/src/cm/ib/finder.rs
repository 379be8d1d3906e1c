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
use crate::cm::{IdKey, State};
use crate::os;

/// How soon to ask again when the question could not even be put.
const RETRY: Duration = Duration::from_millis(50);

type Target = (PortSpace, SocketAddr);

/// The questions under way. Ids with the same target share one, and so one descriptor.
#[derive(Default)]
pub(in crate::cm) struct Finder {
    searches: HashMap<Target, Search>,
    pub retry_at: Option<Time>,
}

#[derive(Default)]
struct Search {
    ids: Vec<IdKey>,
    socket: Option<Watched>,
}

impl State {
    /// Ends in `send_request`, now or later.
    pub(super) fn find_listener(&mut self, id: IdKey, space: PortSpace, address: SocketAddr) {
        let target = (space, SocketAddr::new(address.ip().to_canonical(), address.port()));
        let search = self.finder.searches.entry(target).or_default();
        search.ids.push(id);
        if search.ids.len() == 1 {
            self.search(target);
        }
    }

    fn search(&mut self, target: Target) {
        let (space, address) = target;
        if self.listener(space, address).is_some() {
            return self.conclude(target, None);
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
            if socket.is_none() {
                self.finder.retry_at.get_or_insert(os::now() + RETRY);
            }
            self.finder.searches.entry(target).or_default().socket = socket;
            return;
        }
        self.conclude(target, None);
    }

    fn on_answer(&mut self, target: Target, socket: BorrowedFd) -> bool {
        match names::read_answer(socket) {
            Some(Some(slot)) => self.conclude(target, Some(slot)),
            Some(None) => {
                self.finder.searches.entry(target).or_default().socket = None;
                self.finder.retry_at.get_or_insert(os::now() + RETRY);
            }
            None => {}
        }
        true
    }

    /// With no other owner the request goes to this process, which serves or refuses it.
    fn conclude(&mut self, target: Target, owner: Option<Slot>) {
        let Some(search) = self.finder.searches.remove(&target) else { return };
        let Some(slot) = owner.or(self.host.slot().ok()) else { return };
        for id in search.ids {
            self.send_request(id, Peer::Process(slot));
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
