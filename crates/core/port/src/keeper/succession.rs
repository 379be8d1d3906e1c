//! Handing a keeper's work to a new process, so that the keeper keeps nobody waiting.
//!
//! A keeper is the child of the process that has adopted it, which may wait for all its children.
//! That does no harm while a client descends from that process, which then has a child anyway. Once
//! none does, a client starts a successor, and the keeper passes all it has to that one and ends.

use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use softverbs_os::keeper::keeps_parent_waiting;
use softverbs_os::wait::Countdown;
use softverbs_os::{self as os, Fd, unix};
use softverbs_proto::time::Time;

use super::group::Group;
use super::message::{Message, Ticket, exit_mad_messages};
use super::serve::{Client, Keeper};

/// The other processes of a job often end just after the first.
const DELAY: Duration = Duration::from_millis(250);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(5);
/// This keeps the descriptors that are in flight few.
const TRANSFER_BUFFER_BYTES: usize = 4 << 10;

/// When to look whether a successor is needed.
#[derive(Default)]
pub(super) struct Succession(Option<Time>);

impl Succession {
    pub fn note_departure(&mut self) {
        self.0.get_or_insert(os::now() + DELAY);
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.0.map(|due| due - os::now())
    }

    /// Asks one more client for a successor, if that is due and needed.
    pub fn seek(&mut self, clients: &mut [Client]) {
        let justifies = |client: &Client| {
            client.has_launched
                || unix::credentials(&client.socket).is_ok_and(|it| keeps_parent_waiting(it.pid))
        };
        if self.0.take_if(|due| *due <= os::now()).is_none() || clients.iter().any(justifies) {
            return;
        }
        let is_able = |it: &&mut Client| !it.is_asked_to_launch && unix::is_own_user(&it.socket);
        if let Some(client) = clients.iter_mut().find(is_able) {
            client.is_asked_to_launch = true;
            let _ = client.tell(&Message::Succeed, None);
            // It may be stopped.
            self.0 = Some(os::now() + DELAY);
        }
    }
}

/// Repeats `call` for as long as `socket` would block, within a limit.
fn retry_blocked<T>(socket: &Fd, ready: PollFlags, call: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match call() {
            Err(Errno::AGAIN) if Countdown::new(TRANSFER_TIMEOUT).wait_for(socket, ready) => {}
            outcome => return outcome,
        }
    }
}

impl Keeper {
    /// Returns whether a successor has taken everything.
    pub fn hand_over(&mut self) -> bool {
        let Some(index) = self.clients.iter().position(|client| client.is_successor) else {
            return false;
        };
        let successor = self.clients.remove(index).socket;
        let _ =
            rustix::net::sockopt::set_socket_send_buffer_size(&successor, TRANSFER_BUFFER_BYTES);
        self.describe().into_iter().all(|(message, fd)| {
            retry_blocked(&successor, PollFlags::OUT, || message.send(&successor, fd)).is_ok()
        })
    }

    fn describe(&self) -> Vec<(Message, Option<&Fd>)> {
        let mut all = Vec::new();
        all.extend(self.admission.listeners.iter().map(|it| (Message::Alias, Some(it))));
        all.extend(self.admission.tickets.iter().map(|&ticket| (Message::Ticket(ticket), None)));
        for (&binding, Group { sockets, store, stored }) in &self.groups {
            all.push((Message::Group(binding, *stored as u32), Some(store)));
            all.extend(
                sockets.iter().map(|(slot, it)| (Message::Member(binding, *slot), Some(it))),
            );
        }
        for client in self.clients.iter().filter(|client| !client.is_successor) {
            all.push((Message::Client, Some(&client.socket)));
            if client.slot == 0 {
                continue;
            }
            let hello = Message::Hello { slot: client.slot, ticket: Ticket::default() };
            all.push((hello, client.pending.as_ref()));
            let exit_mads = client.exit_mads.iter().flat_map(|(&id, it)| exit_mad_messages(id, it));
            let said = (client.has_launched.then_some(Message::Launched).into_iter())
                .chain(client.is_strict.then_some(Message::Strict))
                .chain(client.bindings.iter().copied().map(Message::Adopt))
                .chain(client.listeners.iter().copied().map(Message::Listen))
                .chain(exit_mads)
                .chain(client.undelivered.iter().cloned().map(Message::Mad));
            all.extend(said.map(|message| (message, None)));
        }
        all.push((Message::Complete, None));
        all
    }

    pub fn take_over(&mut self, predecessor: Fd) -> Result<()> {
        Message::TakeOver.send(&predecessor, None::<&Fd>)?;
        let mut clients = Vec::new();
        loop {
            let receive = || Message::receive(&predecessor);
            match (retry_blocked(&predecessor, PollFlags::IN, receive)?, clients.last_mut()) {
                ((Message::Complete, _), _) => break,
                ((Message::Client, Some(socket)), _) => clients.push(Client::new(socket)),
                ((message, fd), Some(client)) => self.take_message(client, message, fd),
                ((Message::Alias, Some(listener)), None) => self.admission.add_listener(listener),
                ((Message::Ticket(ticket), _), None) => self.admission.add_ticket(ticket),
                ((Message::Group(binding, stored), Some(store)), None) => {
                    let group = Group { sockets: Vec::new(), store, stored: stored as usize };
                    self.groups.insert(binding, group);
                }
                ((Message::Member(binding, slot), Some(socket)), None) => {
                    let group = self.groups.get_mut(&binding).ok_or(Errno::BADMSG)?;
                    group.sockets.push((slot, socket));
                }
                _ => return Err(Errno::BADMSG),
            }
        }
        self.clients = clients;
        // The client that has started us may have gone already.
        self.succession.note_departure();
        Ok(())
    }
}
