//! The send path: routing messages from sockets to connections, and driving those connections.

use std::collections::hash_map::Entry;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rustix::io::Errno;
use softverbs::ConnectRequest;
use softverbs_os::lock;

use super::Keeper;
use super::connection::{Connection, Ends, PeerMap};
use super::flow::Flow;
use super::local_address::{LocalAddress, is_of_this_host};
use super::message::Message;
use super::port::Port;
use super::task::Claim;
use crate::shared::{Queue, create_mapping, port_bit};
use crate::wire::{Extension, MAP_LEN, PrivateData};
use crate::{LinkState, Result, Status, Transport};

const MAX_CONNECTIONS: usize = 4096;
/// What one socket, or one device, gets done before the others have their turn.
const MESSAGES_PER_TURN: usize = 256;
const COMPLETIONS_PER_TURN: usize = 1024;

/// What is left to do with a message once it is in the journal.
enum FollowUp {
    Nothing,
    PassOn(Message),
    GiveUp(Message, Status),
}

impl Keeper {
    /// Serves the sockets whose slots are marked as pending. Returns whether there were any.
    pub(super) fn serve_pending(&mut self) -> bool {
        let slots = self.pending.0.take_all();
        for &slot in &slots {
            if let Some(port) = self.ports.get(slot).cloned() {
                if self.collect(&port, MESSAGES_PER_TURN) {
                    self.pending.0.mark_pending(slot);
                }
                port.refill();
                self.review_congestion(&port);
            }
        }
        !slots.is_empty()
    }

    /// Takes all that a socket has sent so far, if the journal has room.
    pub(super) fn collect_all(&mut self, port: &Rc<Port>) {
        self.collect(port, port.attached().map_or(0, |it| it.ring(Queue::Outbox).most_records()));
    }

    /// Takes about `most` messages from a socket. Returns whether more can be taken at once.
    fn collect(&mut self, port: &Rc<Port>, most: usize) -> bool {
        let Some(attached) = port.attached() else { return false };
        let (outbox, mut has_room) = (attached.ring(Queue::Outbox), true);
        let (mut taken, mut may_scatter) = (0, true);
        while taken < most {
            match may_scatter.then(|| self.write_silently(port, outbox)).flatten() {
                Some(0) => may_scatter = false,
                Some(count) => {
                    taken += count;
                    continue;
                }
                None => {}
            }
            taken += 1;
            let Some(mut record) = outbox.front() else { break };
            let Ok(rest) = port.journal().atomically(|| {
                let message = Message::collect(&mut record, port)?;
                port.note_collected(record.end());
                Result::<_>::Ok(message.map_or(FollowUp::Nothing, |it| self.dispatch(port, it)))
            }) else {
                has_room = false;
                self.starved.insert(port.serial(), port.clone());
                break;
            };
            record.remove();
            match rest {
                FollowUp::Nothing => {}
                FollowUp::PassOn(message) => self.pass_on(port, message),
                FollowUp::GiveUp(mut message, status) => message.give_up(status),
            }
        }
        attached.sock.raise_writable(attached.far.as_fd());
        has_room && !outbox.positions.is_empty()
    }

    /// Queues a message on its connection, if it is to have one.
    fn dispatch(&mut self, port: &Port, mut message: Message) -> FollowUp {
        for task in &mut message.tasks {
            if let Some(client) = task.claim.as_ref().and_then(|claim| claim.fetcher) {
                match self.view(client, 0) {
                    Ok(view) => task.view = Some(view),
                    // Its process has ended, or has sent it to an earlier keeper.
                    Err(_) => return FollowUp::GiveUp(message, Status::Dropped),
                }
            }
        }
        if message.is_local {
            return FollowUp::PassOn(message);
        }
        // The device would refuse it at once, and no peer could accept it.
        if message.tasks.iter().any(|task| task.is_misaligned()) {
            return FollowUp::GiveUp(message, Status::RemoteError);
        }
        let Ok(index) = self.connection(port.ends_towards(message.to.ip())) else {
            return FollowUp::GiveUp(message, Status::OtherError);
        };
        self.counters.send_queued += 1;
        self.connections[index].flow.push(message);
        FollowUp::Nothing
    }

    /// Carries out and delivers a message for this host.
    pub(super) fn pass_on(&mut self, sender: &Port, mut message: Message) {
        while let Some(mut task) = message.tasks.pop_front() {
            let region = self.regions.get(&(message.to.ip(), task.key));
            let view = region.and_then(|region| region.view_for(task.address, task.len));
            if !task.run(view) {
                return message.give_up(Status::Dropped);
            }
        }
        // The claim goes last, or the sender's next message could overtake by a lane.
        let Message { record, offset, to, extension, is_silent, claim: _claim, .. } = message;
        let Some(record) = Rc::into_inner(record).filter(|_| !is_silent) else { return };
        let laddr = self.laddrs.get(&to.ip());
        if to.port() == 0 {
            // The host answers a ping at any of its addresses. Like Linux, it spares a congested port.
            if (laddr.is_some() || is_of_this_host(to))
                && !sender.is_congested()
                && !sender.is_closed()
            {
                let end = record.bytes().len();
                sender.relay(record, (to, 0), end);
            }
        } else if let Some(port) = laddr.and_then(|laddr| laddr.port(to.port())) {
            let cookie = self.take_extension(&port, extension);
            port.relay(record, (sender.address, cookie), offset);
        }
    }

    /// Uses up the key that a message for `port` names. Returns its cookie, or 0.
    pub(super) fn take_extension(&mut self, port: &Port, extension: Extension) -> u64 {
        if let Extension::UsedKey(key) = extension {
            let name = (port.address.ip(), key);
            if self.regions.get(&name).is_some_and(|region| region.is_used_up_at(port)) {
                self.regions.remove(&name);
            }
        }
        if let Extension::Cookie(cookie) = extension { cookie.0 } else { 0 }
    }

    /// Finds or makes a connection, and has it looked at.
    pub(super) fn connection(&mut self, ends: Ends) -> Result<usize> {
        let index = match self.by_ends.get(&ends) {
            Some(&index) => index,
            None if self.connections.len() >= MAX_CONNECTIONS => return Err(Errno::NOMEM),
            None => {
                let laddr = self.laddrs.get(&ends.local).cloned().ok_or(Errno::ADDRNOTAVAIL)?;
                let (map, state) = (self.peer_map(ends.remote)?, self.state()?);
                let flow = Flow::create(&state.journal, ends, laddr.address)?;
                self.add_connection(Connection::new(ends, flow, (laddr, map), state.store.clone()))
            }
        };
        self.active.insert(index);
        Ok(index)
    }

    pub(super) fn add_connection(&mut self, mut connection: Connection) -> usize {
        let index = self.connections.len();
        connection.index = index;
        self.by_ends.insert(connection.ends, index);
        self.connections.push(connection);
        index
    }

    pub(super) fn peer_map(&mut self, remote: IpAddr) -> Result<Rc<PeerMap>> {
        Ok(match self.peer_maps.entry(remote) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => place.insert(Rc::new(create_mapping()?)).clone(),
        })
    }

    /// Changes each connection whose ends `picks` selects, and has it looked at.
    pub(super) fn change_connections(
        &mut self,
        picks: impl Fn(Ends) -> bool,
        change: impl Fn(&mut Connection),
    ) {
        for connection in self.connections.iter_mut().filter(|it| picks(it.ends)) {
            change(connection);
            self.active.insert(connection.index);
        }
    }

    /// Cancels each message or operation for which `picks` holds, given its destination and its
    /// claim.
    pub(super) fn withdraw(&mut self, picks: impl Fn(SocketAddr, &Claim) -> bool) {
        let withdraw = |connection: &mut Connection| {
            let remote = connection.ends.remote;
            connection.withdraw(|port, claim| picks((remote, port).into(), claim));
        };
        self.change_connections(|_| true, withdraw);
    }

    /// Returns whether a device has more.
    pub(super) fn poll_adapters(&mut self) -> bool {
        let (mut is_behind, mut completions) = (false, Vec::new());
        for adapter in self.adapters.clone() {
            let _ = adapter.completions.arm();
            let mut taken = 0;
            while taken < COMPLETIONS_PER_TURN
                && let Ok(count @ 1..) = adapter.completions.poll_many(&mut completions, 64)
            {
                taken += count;
                for completion in completions.drain(..) {
                    let index = completion.id() as usize;
                    self.connections[index].on_completion(completion);
                    self.active.insert(index);
                }
                // Before a link can end, or acknowledge what is not yet delivered.
                let arrived =
                    self.active.iter().filter(|&&it| !self.connections[it].frames.is_empty());
                for index in arrived.copied().collect::<Vec<_>>() {
                    self.take_frames(index);
                }
            }
            is_behind |= taken >= COMPLETIONS_PER_TURN;
        }
        is_behind
    }

    /// Returns when the first of them must be looked at again.
    pub(super) fn advance_connections(&mut self) -> Option<Instant> {
        let (mut first, mut waiting) = (None::<Instant>, Vec::new());
        for index in std::mem::take(&mut self.active) {
            self.take_frames(index);
            let input_due = self.take_input(index);
            let link_due = self.connections[index].advance(&self.poller);
            self.note_changes(index);
            if let Some(due) = input_due.into_iter().chain(link_due).min() {
                first = Some(first.map_or(due, |first| first.min(due)));
                waiting.push(index);
            }
        }
        // Whatever has been added meanwhile has something to do now.
        let first = if self.active.is_empty() { first } else { Some(Instant::now()) };
        self.active.extend(waiting);
        first
    }

    fn note_changes(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        let now = (connection.state(), connection.resets);
        let (_, earlier_resets) = match std::mem::replace(&mut connection.noted, now) {
            earlier if earlier == now => return,
            earlier => earlier,
        };
        connection.flow.set_up(now.0 == LinkState::Up);
        if now.1 != earlier_resets {
            self.counters.conn_reset += now.1 - earlier_resets;
            let map = connection.peer_map.clone();
            let keeps_it_fresh = |(other, it): (usize, &Connection)| {
                other != index && it.state() == LinkState::Up && Rc::ptr_eq(&it.peer_map, &map)
            };
            // Otherwise a peer that never comes back would hold senders up for ever.
            if !self.connections.iter().enumerate().any(keeps_it_fresh) {
                self.relieve(map.0.replace(&[0; MAP_LEN]));
            }
        }
        let row = |connection: &Connection| {
            let it = connection.report();
            serde_json::json!({
                "local": it.local, "remote": it.remote, "transport": it.transport,
                "tos": it.service_type, "state": it.state, "connects": it.connects,
            })
        };
        *lock(&self.status) =
            serde_json::Value::from_iter(self.connections.iter().map(row)).to_string();
    }

    /// Tells all who wait for a port if it is no longer congested.
    pub(super) fn review_congestion(&mut self, port: &Port) {
        let is_awaited = || port.sock().is_none_or(|it| it.congestion.is_known.swap(false, SeqCst));
        if !port.is_congested() && is_awaited() {
            if port.is_marked.replace(false) {
                self.announce_map(port.address.ip());
            }
            self.relieve(port_bit(port.address.port()));
        }
    }

    pub(super) fn announce_map(&mut self, local: IpAddr) {
        self.change_connections(|ends| ends.local == local, |it| it.flow.is_map_due = true);
    }

    pub(super) fn relieve(&mut self, ports: u64) {
        if ports != 0 {
            self.congestion_waiters.clear();
            self.ports.iter().for_each(|(_, port)| port.relieve(ports));
        }
    }

    /// Takes the events of all devices, and the requests at all listeners.
    pub(super) fn on_network(&mut self) {
        for adapter in &self.adapters {
            while let Some(event) = adapter.events.poll() {
                let mut connections = self.connections.iter_mut();
                self.active.extend(connections.position(|it| it.on_event(adapter, &event)));
            }
        }
        for laddr in self.laddrs.values().cloned().collect::<Vec<_>>() {
            while let Some(request) = laddr.rdma.get().and_then(|(_, listener)| listener.poll()) {
                self.on_request(&laddr, request);
            }
            while let Some((socket, remote)) = laddr.accept_tcp() {
                let local = laddr.address.ip();
                let ends = Ends { local, remote, transport: Transport::Tcp, service_type: 0 };
                if let Ok(index) = self.connection(ends) {
                    self.connections[index].on_accepted(socket, &self.poller);
                    self.note_changes(index);
                }
            }
        }
    }

    fn on_request(&mut self, laddr: &LocalAddress, request: ConnectRequest) {
        let (local, remote) = (laddr.address.ip(), request.peer().address.ip().to_canonical());
        let private = PrivateData::parse(&request.peer().private_data, local.is_ipv6());
        let found = private.filter(|it| it.common_version().is_some()).and_then(|private| {
            let service_type = private.service_type;
            let ends = Ends { local, remote, transport: Transport::Rdma, service_type };
            Some((self.connection(ends).ok()?, private))
        });
        match found {
            Some((index, private)) if !self.connections[index].outranks_request() => {
                // Linux would not send again a message that follows RDMA.
                self.connections[index].interrupt();
                self.poll_adapters();
                self.connections[index].accept(request, private);
                self.note_changes(index);
            }
            _ => _ = request.reject(&PrivateData::REFUSAL),
        }
    }
}
