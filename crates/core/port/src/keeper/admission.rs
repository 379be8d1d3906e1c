//! Who may be the keeper's client.
//!
//! A keeper serves its own user. But a port can have only one keeper, so it also serves a program
//! that has become another user:
//!
//! - A device that was opened before the change shows a socket that it made then.
//! - Later devices, and those of forks, show a *ticket* that an earlier one was given.
//! - Other programs of the new user come by an *alias*, a listener that a client has made as that
//!   user.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, getsockname, sockopt};
use softverbs_os::{self as os, Fd, unix};

use super::message::{Message, Ticket};
use crate::names;

/// Callers of other users that have yet to show anything. The oldest is dropped for a new one.
const MAX_UNPROVEN: usize = 16;
/// Those of earlier keepers hold too, for clients that have outlived them.
const MAX_TICKETS: usize = 16;
const MAX_LISTENERS: usize = 64;

/// For each fabric, the user and the ticket of our last keeper. Forks keep it, so it has no lock.
static LAST_KEEPERS: ArcSwapOption<HashMap<String, (u32, Ticket)>> = ArcSwapOption::const_empty();

pub fn remember(fabric: &str, user: u32, ticket: Ticket) {
    LAST_KEEPERS.rcu(|old| {
        let mut new = old.as_deref().cloned().unwrap_or_default();
        new.insert(fabric.into(), (user, ticket));
        Some(Arc::new(new))
    });
}

fn last_keeper(fabric: &str) -> Option<(u32, Ticket)> {
    LAST_KEEPERS.load().as_ref()?.get(fabric).copied()
}

/// What to show to a keeper of `user`.
pub fn ticket_for(fabric: &str, user: u32) -> Ticket {
    last_keeper(fabric).filter(|last| last.0 == user).unwrap_or_default().1
}

/// Connects to the keeper of a user that this process has been, if there is one. `control` is the
/// device's listener for commands.
pub fn connect_as_former_user(fabric: &str, control: Option<BorrowedFd<'_>>) -> Option<(u32, Fd)> {
    let connect = |user| {
        let socket = (user != os::user()).then(|| unix::connect(&names::keeper_of(fabric, user)));
        socket?.ok().filter(|socket| uid(socket) == Some(user)).map(|socket| (user, socket))
    };
    let with_proof = control.and_then(|listener| {
        let (user, socket) = connect(opener(listener)?)?;
        Message::Proof.send(&socket, Some(&listener)).ok().map(|()| (user, socket))
    });
    with_proof.or_else(|| connect(last_keeper(fabric)?.0))
}

/// The user who has opened the device whose control listener this is. Its callers' sockets have its
/// name too, but do not listen.
fn opener(socket: impl AsFd) -> Option<u32> {
    let name = SocketAddrUnix::try_from(getsockname(&socket).ok()?).ok()?;
    names::fabric_of(std::str::from_utf8(name.abstract_name()?).ok()?)?;
    listens(&socket).then_some(rustix::fs::fstat(&socket).ok()?.st_uid)
}

fn listens(socket: impl AsFd) -> bool {
    sockopt::socket_acceptconn(socket) == Ok(true)
}

/// That of the other end, or for a listener its own.
fn uid(socket: &Fd) -> Option<u32> {
    unix::credentials(socket).ok().map(|peer| peer.uid)
}

/// A message that has been read already, with its descriptor.
type Hello = (Message, Option<Fd>);

#[derive(Default)]
pub(super) struct Admission {
    pub listeners: Vec<Fd>,
    /// The first is given out.
    pub tickets: Vec<Ticket>,
    pub unproven: VecDeque<Fd>,
}

impl Admission {
    pub fn add_listener(&mut self, listener: Fd) {
        // Any other descriptor would be ready for ever.
        if listens(&listener) && self.listeners.len() < MAX_LISTENERS {
            self.listeners.push(listener);
        }
    }

    pub fn has_alias(&self) -> bool {
        self.listeners.len() > 1
    }

    pub fn add_ticket(&mut self, ticket: Ticket) {
        let is_new = ticket != Ticket::default() && !self.tickets.contains(&ticket);
        if is_new && self.tickets.len() < MAX_TICKETS {
            self.tickets.push(ticket);
        }
    }

    pub fn ticket(&mut self) -> Ticket {
        if self.tickets.is_empty() {
            let secret = u128::from(os::random()) << 64 | u128::from(os::random());
            self.tickets.push(Ticket(secret.to_ne_bytes()));
        }
        self.tickets[0]
    }

    /// Those on which a caller may make itself known.
    pub fn sockets(&self) -> impl Iterator<Item = &Fd> {
        self.listeners.iter().chain(&self.unproven)
    }

    /// The callers that have just got in.
    pub fn admit(&mut self) -> Vec<(Fd, Option<Hello>)> {
        let mut admitted = Vec::new();
        for listener in &self.listeners {
            while let Ok(socket) = unix::accept(listener) {
                if uid(&socket).is_some_and(|caller| Some(caller) == uid(listener)) {
                    admitted.push((socket, None));
                } else {
                    self.unproven.push_back(socket);
                }
            }
        }
        for socket in std::mem::take(&mut self.unproven) {
            match Message::receive(&socket) {
                Ok(hello @ (Message::Hello { ticket, .. }, _))
                    if self.tickets.contains(&ticket) =>
                {
                    admitted.push((socket, Some(hello)));
                }
                Ok((Message::Proof, Some(proof))) if opener(&proof) == Some(os::user()) => {
                    admitted.push((socket, None));
                }
                Err(Errno::AGAIN) => self.unproven.push_back(socket),
                _ => {}
            }
        }
        self.unproven.drain(..self.unproven.len().saturating_sub(MAX_UNPROVEN));
        admitted
    }
}
