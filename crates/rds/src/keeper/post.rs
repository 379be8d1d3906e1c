//! The way of messages through the keeper: from sockets to connections, and back.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rustix::io::Errno;
use softverbs::ConnectRequest;
use softverbs::keeper::lock;

use super::Keeper;
use super::connection::{Connection, Ends, PeerMap};
use super::home::{Home, is_of_this_host};
use super::letter::{Claim, Letter};
use super::port::Port;
use crate::shared::{Shared, port_bit};
use crate::wire::{CONGESTION_MAP, Extension, Frame, Greeting, Header, MAP_LEN, PROBE_PORT};
use crate::{LinkState, Result, Status, Transport};

const MAX_CONNECTIONS: usize = 4096;
/// Pings go unanswered while a connection has this much queued.
const MAX_QUEUED_FOR_PONG: usize = 1 << 16;
/// What one socket, or one device, gets done before the others have their turn.
const LETTERS_PER_TURN: usize = 256;
const COMPLETIONS_PER_TURN: usize = 1024;

impl Keeper {
    /// Looks at the mailboxes that ask for it.
    pub(super) fn answer_calls(&mut self) {
        for slot in self.board.0.take_calls() {
            if let Some(port) = self.ports.get(slot).cloned() {
                if self.collect(&port, LETTERS_PER_TURN) {
                    self.board.0.call(slot);
                }
                port.refill();
                self.review_congestion(&port);
            }
        }
    }

    /// Takes up to `most` letters from a socket. Returns whether it has more.
    pub(super) fn collect(&mut self, port: &Rc<Port>, most: usize) -> bool {
        for _ in 0..most {
            let Some(mut record) = port.mailbox.outbox().front() else { break };
            let letter = Letter::parse(&mut record, port, |client| self.window(client, 0).ok());
            record.remove();
            match letter {
                Some(letter) if letter.is_local => self.pass_on(port, letter),
                Some(letter) => self.send(port, letter),
                None => {}
            }
        }
        port.mailbox.unplug(port.far.as_fd());
        !port.mailbox.outbox().is_empty()
    }

    fn pass_on(&mut self, sender: &Port, mut letter: Letter) {
        while let Some(mut task) = letter.tasks.pop_front() {
            let region = self.regions.get(&(letter.to.ip(), task.key));
            let window = region.and_then(|region| region.window_for(task.address, task.len()));
            if !task.run(window) {
                return letter.give_up(Status::Dropped);
            }
        }
        let Some(home) = self.homes.get(&letter.to.ip()).cloned() else {
            // The host answers a ping at any of its addresses.
            return if letter.to.port() == 0 && is_of_this_host(letter.to) {
                sender.pong(letter.to)
            };
        };
        match home.port(letter.to.port()) {
            _ if letter.is_silent => {}
            Some(port) => self.deliver(
                &port,
                sender.address,
                letter.extension,
                Rc::unwrap_or_clone(letter.data),
            ),
            None if letter.to.port() == 0 => sender.pong(letter.to),
            None => {}
        }
    }

    fn deliver(&mut self, port: &Port, from: SocketAddr, extension: Extension, data: Vec<u8>) {
        if let Extension::UsedKey(key) = extension {
            let name = (port.address.ip(), key);
            if self.regions.get(&name).is_some_and(|region| region.is_used_up_at(port)) {
                self.regions.remove(&name);
            }
        }
        let cookie = if let Extension::Cookie(cookie) = extension { cookie.0 } else { 0 };
        port.deliver(from, cookie, data);
    }

    fn send(&mut self, port: &Port, mut letter: Letter) {
        // The device would refuse it at once, and no peer could accept it.
        if letter.tasks.iter().any(|task| task.is_misaligned()) {
            return letter.give_up(Status::RemoteError);
        }
        match self.connection(port.ends_towards(letter.to.ip())) {
            Ok(index) => {
                self.counters.send_queued += 1;
                self.connections[index].flow.push(letter);
            }
            Err(_) => letter.give_up(Status::OtherError),
        }
    }

    /// Finds or makes a connection, and has it looked at.
    pub(super) fn connection(&mut self, ends: Ends) -> Result<usize> {
        let index = match self.by_ends.get(&ends) {
            Some(&index) => index,
            None if self.connections.len() >= MAX_CONNECTIONS => return Err(Errno::NOMEM),
            None => {
                let home = self.homes.get(&ends.local).cloned().ok_or(Errno::ADDRNOTAVAIL)?;
                let (index, map) = (self.connections.len(), self.peer_map(ends.remote)?);
                self.connections.push(Connection::new(index, ends, home, map));
                self.by_ends.insert(ends, index);
                index
            }
        };
        self.active.insert(index);
        Ok(index)
    }

    fn peer_map(&mut self, remote: IpAddr) -> Result<Rc<PeerMap>> {
        let map = self
            .peer_maps
            .get(&remote)
            .cloned()
            .map_or_else(|| Shared::create().map(Rc::new), Ok)?;
        self.peer_maps.insert(remote, map.clone());
        Ok(map)
    }

    /// Cancels all of which `picks` takes a claim, given where it goes.
    pub(super) fn withdraw(&mut self, picks: impl Fn(SocketAddr, &Claim) -> bool) {
        for (index, connection) in self.connections.iter_mut().enumerate() {
            let remote = connection.ends.remote;
            connection.withdraw(|port, claim| picks((remote, port).into(), claim));
            self.active.insert(index);
        }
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
            let due = self.connections[index].advance(&self.poller);
            self.take_frames(index);
            self.note_changes(index);
            if let Some(due) = due {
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

    fn take_frames(&mut self, index: usize) {
        for frame in std::mem::take(&mut self.connections[index].frames) {
            if self.on_frame(index, frame).is_err() {
                self.connections[index].end_link(false);
                self.active.insert(index);
                return;
            }
        }
    }

    fn on_frame(&mut self, index: usize, Frame { header, data }: Frame) -> Result<()> {
        let connection = &mut self.connections[index];
        let Header { source, destination, extension, .. } = header;
        if header.flags == CONGESTION_MAP {
            let Ok(map) = data[..].try_into() else { return Ok(()) };
            let freed = connection.peer_map.0.replace(map);
            connection.flow.is_barred = *map != [0; MAP_LEN];
            self.counters.cong_update_received += 1;
            self.relieve(freed);
            return Ok(());
        }
        let (port, from) = (
            connection.home.port(destination),
            connection.home.peer(connection.ends.remote, source),
        );
        if port.as_ref().is_some_and(|port| port.is_flooded()) {
            return Err(Errno::NOBUFS);
        }
        if !connection.flow.accept(&header) {
            self.counters.recv_drop_old_seq += 1;
        } else if let Some(port) = port {
            self.counters.recv_queued += 1;
            self.deliver(&port, from, extension, data);
            if port.mailbox.congestion.is_congested.load(SeqCst) && !port.is_marked.replace(true) {
                port.mailbox.congestion.is_known.store(true, SeqCst);
                self.announce_map(port.address.ip());
                self.review_congestion(&port);
            }
        } else if destination == 0 && source != 0 && connection.flow.len() < MAX_QUEUED_FOR_PONG {
            let is_probe = source == PROBE_PORT && connection.ends.transport == Transport::Tcp;
            connection.flow.push(Letter::pong(
                from,
                if is_probe { Extension::Paths(1) } else { Extension::None },
            ));
            self.counters.recv_ping += 1;
            self.active.insert(index);
        } else {
            self.counters.recv_drop_no_sock += 1;
        }
        Ok(())
    }

    /// Tells all who wait for a port if it is no longer congested.
    pub(super) fn review_congestion(&mut self, port: &Port) {
        let (congestion, is_closed) = (&port.mailbox.congestion, &port.mailbox.options.is_closed);
        if (is_closed.load(SeqCst) || !congestion.is_congested.load(SeqCst))
            && congestion.is_known.swap(false, SeqCst)
        {
            if port.is_marked.replace(false) {
                self.announce_map(port.address.ip());
            }
            self.relieve(port_bit(port.address.port()));
        }
    }

    fn announce_map(&mut self, local: IpAddr) {
        for (index, connection) in self.connections.iter_mut().enumerate() {
            if connection.ends.local == local {
                connection.flow.is_map_due = true;
                self.active.insert(index);
            }
        }
    }

    fn relieve(&mut self, ports: u64) {
        if ports != 0 {
            self.sleepers.clear();
            self.ports.iter().for_each(|(_, port)| port.relieve(ports));
        }
    }

    /// Takes the events of all devices, and the requests at all listeners.
    pub(super) fn hear_network(&mut self) {
        for adapter in &self.adapters {
            while let Some(event) = adapter.events.poll() {
                let mut connections = self.connections.iter_mut();
                self.active.extend(connections.position(|it| it.on_event(adapter, &event)));
            }
        }
        for home in self.homes.values().cloned().collect::<Vec<_>>() {
            while let Some(request) = home.rdma.get().and_then(|(_, listener)| listener.poll()) {
                self.on_request(&home, request);
            }
            while let Some((stream, from)) = home.tcp.get().and_then(|it| it.accept().ok()) {
                let (local, remote) = (home.address.ip(), from.ip().to_canonical());
                let ends = Ends { local, remote, transport: Transport::Tcp, service_type: 0 };
                if let Ok(index) = self.connection(ends) {
                    self.connections[index].on_call(stream.into(), &self.poller);
                    self.take_frames(index);
                    self.note_changes(index);
                }
            }
        }
    }

    fn on_request(&mut self, home: &Home, request: ConnectRequest) {
        let (local, remote) = (home.address.ip(), request.peer().address.ip().to_canonical());
        let greeting = Greeting::parse(&request.peer().private_data, local.is_ipv6());
        let found = greeting.filter(|it| it.common_version().is_some()).and_then(|greeting| {
            let ends = Ends {
                local,
                remote,
                transport: Transport::Rdma,
                service_type: greeting.service_type,
            };
            Some((self.connection(ends).ok()?, greeting))
        });
        match found {
            Some((index, greeting)) if !self.connections[index].outranks_request() => {
                // Linux would not send again a message that follows RDMA.
                self.connections[index].interrupt();
                self.poll_adapters();
                self.connections[index].accept(request, greeting);
                self.note_changes(index);
            }
            _ => _ = request.reject(&Greeting::REFUSAL),
        }
    }
}
