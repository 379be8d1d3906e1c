//! A device's ties to the keeper. All that the keeper knows of us is kept here too, for the next one.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::Gid;
use softverbs_wire::cm::{CommId, Mad, ServiceId};

use super::admission;
use super::group::is_parked;
use super::message::{Letter, Listener, Message};
use super::{Task, launch};
use crate::mad::{self, MAD_LEN, MadPath, Notice};
use crate::node::Node;
use crate::os::fork::Fd;
use crate::os::{self, lock, unix};
use crate::progress::{Wake, Watch};
use crate::shm::Slot;
use crate::udp::{Binding, Endpoint};
use crate::{Error, GidEntry, Result};
use softverbs_os::keeper::connect_or_launch;

/// How long a call waits for the keeper, which on an idle machine answers in milliseconds.
const ANSWER_PATIENCE: Duration = Duration::from_secs(20);
/// Keepers that may fail to answer, by exiting just as we call or by not starting, in one call.
const ATTEMPTS: u32 = 5;
/// A keeper that is stopped must not hold up a program that has no need of it yet.
const TICKET_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const MAD_HEADER_LEN: usize = 24;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Whoever has a port may go, but asking for a taken one is slow.
const REFUSAL_LIFE: Duration = Duration::from_secs(1);

enum Port {
    Asked,
    /// It was open, and its group has ended with the last keeper.
    AskedAgain,
    Open {
        endpoint: Arc<Endpoint>,
        anchor: Option<Fd>,
    },
    Refused(i32),
}

#[derive(Default)]
struct State {
    node: Weak<Node>,
    socket: Option<Watch>,
    /// The user in whose name we last reached a keeper.
    keeper_user: u32,
    /// We have called the keeper of a user that we were, which has not let us in.
    is_turned_away: bool,
    /// The listener of a [`Message::Alias`] that has not been sent.
    alias: Option<Fd>,
    /// What the socket has had no room for.
    unsent: VecDeque<Message>,
    ports: HashMap<Binding, Port>,
    listeners: HashSet<Listener>,
    farewells: HashMap<CommId, Vec<Letter>>,
    /// Something here may be addressed at any address, also at one that appears later.
    wants_every_address: bool,
    /// When we last looked for a keeper.
    connected_at: Time,
    /// When to ask again for every port that was taken.
    refusals_expire: Time,
    /// Ports whose failure the user has been told of.
    warned: HashSet<Binding>,
}

#[derive(Default)]
pub(crate) struct Client(Mutex<State>);

impl Client {
    /// If local peers use the wire, root joins its keeper before it needs a port. Should it become
    /// another user first, that user's keeper would hold the port against root's other programs.
    pub fn join_early(self: &Arc<Self>, node: &Arc<Node>) {
        if !node.settings.no_shm || node.settings.is_iwarp() || os::user() != 0 {
            return;
        }
        let mut state = lock(&self.0);
        if state.connected_at != Time::default() {
            return;
        }
        state.node = Arc::downgrade(node);
        for _ in 0..ATTEMPTS {
            if state.socket.is_some() || state.connect(self, node).is_err() {
                return;
            }
            if let Some(socket) = &state.socket {
                let _ = poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&TICKET_TIMEOUT));
            }
            state.exchange(node);
        }
    }

    /// Opens the RoCE port of an address, for a peer that can be reached in no other way.
    pub fn require(
        self: &Arc<Self>,
        node: &Arc<Node>,
        address: &GidEntry,
    ) -> Result<Arc<Endpoint>> {
        let binding = Binding::new(address, node.settings.udp_port);
        let mut state = lock(&self.0);
        // Whoever had the port may have gone since.
        if let Some(Port::Refused(_)) = state.ports.get(&binding) {
            state.ports.remove(&binding);
        }
        let outcome =
            state.open(self, node, &[binding]).and_then(|()| match &state.ports[&binding] {
                Port::Open { endpoint, .. } => Ok(Arc::clone(endpoint)),
                &Port::Refused(libc::EADDRINUSE) => {
                    Err(Error::PortTaken { address: binding.address() })
                }
                &Port::Refused(errno) => {
                    Err(Error::os("open the RoCE port")(io::Error::from_raw_os_error(errno)))
                }
                Port::Asked | Port::AskedAgain => unreachable!("`open` waits for every answer"),
            });
        // A C program sees only an errno, which would send its user the wrong way.
        if let Err(error) = &outcome
            && state.warned.insert(binding)
        {
            os::warn(format_args!("{error}"));
        }
        outcome
    }

    /// Opens the RoCE port of every address at which the wire may bring something, now and later.
    /// Local peers need none of them, so it is an error only if none opens and the wire is the
    /// only way.
    pub fn open_all(self: &Arc<Self>, node: &Arc<Node>) -> Result<()> {
        let topology = node.ports.topology();
        let bindings = wire_bindings(node);
        let mut state = lock(&self.0);
        (state.wants_every_address, state.node) = (true, Arc::downgrade(node));
        if os::now() >= state.refusals_expire {
            state.ports.retain(|_, port| !matches!(port, Port::Refused(libc::EADDRINUSE)));
        }
        if state.ask(&bindings) {
            state.refusals_expire = os::now() + REFUSAL_LIFE;
        }
        let _ = state.open(self, node, &bindings);
        let any_open = bindings
            .iter()
            .any(|binding| matches!(state.ports.get(binding), Some(Port::Open { .. })));
        drop(state);
        match topology.entries().next() {
            Some(first) if node.settings.no_shm && !any_open => self.require(node, first).map(drop),
            _ => Ok(()),
        }
    }

    pub fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        let endpoint = |port: &Port| match port {
            Port::Open { endpoint, .. } => Some(Arc::clone(endpoint)),
            _ => None,
        };
        lock(&self.0).ports.values().filter_map(endpoint).collect()
    }

    /// The addresses have changed. This does not wait for the keeper.
    pub fn follow_addresses(self: &Arc<Self>, node: &Arc<Node>) {
        let mut state = lock(&self.0);
        if state.wants_every_address && state.ask(&wire_bindings(node)) {
            state.keep_in_touch(self);
        }
    }

    /// The process has become another user.
    pub fn follow_user(&self, node: &Node) {
        lock(&self.0).offer_alias(node);
    }

    /// Has requests for `service` at `address` brought to us, or no longer.
    pub fn set_listening(&self, service: ServiceId, address: Gid, listening: bool) {
        let (mut state, listener) = (lock(&self.0), Listener { service, address });
        if listening && state.listeners.insert(listener) {
            state.send(Message::Listen(listener));
        } else if !listening && state.listeners.remove(&listener) {
            state.send(Message::Unlisten(listener));
        }
    }

    /// Sets what the peer of a connection is told if this process dies, and by which paths.
    pub fn set_farewell<'a>(
        &self,
        node: &Node,
        id: CommId,
        farewells: impl Iterator<Item = (MadPath, &'a [u8; MAD_LEN])>,
    ) {
        let topology = node.ports.topology();
        let letter = |(path, &mad): (MadPath, _)| {
            let local = Binding::new(topology.entry(path.local)?, node.settings.udp_port);
            Some(Letter { local, remote: path.remote, mad })
        };
        let letters: Vec<_> = farewells.filter_map(letter).collect();
        let mut state = lock(&self.0);
        if !letters.is_empty() {
            farewell_messages(id, &letters).for_each(|message| state.send(message));
            state.farewells.insert(id, letters);
        } else if state.farewells.remove(&id).is_some() {
            state.send(Message::NoFarewell(id));
        }
    }
}

pub(super) fn farewell_messages(id: CommId, letters: &[Letter]) -> impl Iterator<Item = Message> {
    (0..).zip(letters).map(move |(place, letter)| Message::Farewell(id, place, letter.clone()))
}

/// With shared memory, nothing comes over the wire to a loopback address.
fn wire_bindings(node: &Node) -> Vec<Binding> {
    let topology = node.ports.topology();
    let reachable =
        topology.entries().filter(|entry| node.settings.no_shm || !entry.gid.ip().is_loopback());
    reachable.map(|entry| Binding::new(entry, node.settings.udp_port)).collect()
}

impl State {
    /// Asks for those of `bindings` that are new, and returns whether there were any.
    fn ask(&mut self, bindings: &[Binding]) -> bool {
        let new: HashSet<_> =
            bindings.iter().filter(|binding| !self.ports.contains_key(binding)).collect();
        for &&binding in &new {
            self.ports.insert(binding, Port::Asked);
            self.send(Message::Open(binding));
        }
        !new.is_empty()
    }

    /// Waits until each of `bindings` is open or refused.
    fn open(&mut self, client: &Arc<Client>, node: &Arc<Node>, bindings: &[Binding]) -> Result<()> {
        self.node = Arc::downgrade(node);
        self.ask(bindings);
        let (deadline, mut attempts) = (os::now() + ANSWER_PATIENCE, 0);
        while bindings
            .iter()
            .any(|binding| matches!(self.ports[binding], Port::Asked | Port::AskedAgain))
        {
            let left = Timespec::try_from(deadline - os::now()).unwrap_or_default();
            let outcome = match &self.socket {
                _ if left == Timespec::default() => Err(Errno::TIMEDOUT.into()),
                None if attempts == ATTEMPTS => Err(Errno::CONNRESET.into()),
                None => {
                    attempts += 1;
                    self.connect(client, node)
                }
                Some(socket) => {
                    let writing =
                        if self.unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
                    let _ = poll(&mut [PollFd::new(socket, PollFlags::IN | writing)], Some(&left));
                    self.exchange(node);
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                for port in self.ports.values_mut().filter(|port| matches!(port, Port::Asked)) {
                    *port = Port::Refused(error.raw_os_error().unwrap_or(libc::EIO));
                }
                return Err(Error::os("reach the keeper of the RoCE port")(error));
            }
        }
        if self.leave_former_keeper() {
            return self.open(client, node, bindings);
        }
        // The keeper may have gone right after its answer.
        self.keep_in_touch(client);
        Ok(())
    }

    /// If the keeper of a user that we were finds every port taken, our present user's may have them.
    fn leave_former_keeper(&mut self) -> bool {
        let is_taken = |port: &Port| matches!(port, Port::Refused(libc::EADDRINUSE));
        let leaves = self.socket.is_some()
            && self.keeper_user != os::user()
            && self.ports.values().all(is_taken);
        if leaves {
            (self.socket, self.alias, self.is_turned_away) = (None, None, true);
            self.ports.values_mut().for_each(|port| *port = Port::Asked);
        }
        leaves
    }

    /// Finds or starts a keeper, and tells it all.
    fn connect(&mut self, client: &Arc<Client>, node: &Arc<Node>) -> io::Result<()> {
        let slot = node.join().map_err(|error| io::Error::from_raw_os_error(error.errno()))?.slot();
        let fabric = &node.settings.fabric;
        self.connected_at = os::now();
        let former =
            (!self.is_turned_away).then(|| admission::connect_as_former_user(node)).flatten();
        self.is_turned_away |= former.is_some();
        let mut launched = None;
        let (user, socket) = match former {
            Some(found) => found,
            None => {
                let start = |listener| {
                    launch(Task::Wire(fabric), listener)
                        .map(|()| launched = Some(Message::Launched))
                };
                (os::user(), connect_or_launch(&super::own_socket_name(fabric), start)?)
            }
        };
        let socket = node.reactor.watch(socket);
        socket.start(client)?;
        self.socket = Some(socket);
        // Only sockets of one user can join a group.
        let is_same_user = std::mem::replace(&mut self.keeper_user, user) == user;
        let ports = self.ports.iter_mut().filter_map(|(&binding, port)| match port {
            Port::Asked => Some(Message::Open(binding)),
            Port::Open { anchor: Some(anchor), .. } if is_same_user && is_parked(anchor) => {
                Some(Message::Adopt(binding))
            }
            Port::Open { .. } | Port::AskedAgain => {
                *port = Port::AskedAgain;
                Some(Message::Reopen(binding))
            }
            Port::Refused(_) => None,
        });
        let ticket = admission::ticket_for(fabric, user);
        self.unsent = std::iter::once(Message::Hello { slot: slot.get(), ticket })
            .chain(launched)
            .chain(self.listeners.iter().copied().map(Message::Listen))
            .chain(ports)
            .chain(self.farewells.iter().flat_map(|(&id, letters)| farewell_messages(id, letters)))
            .collect();
        self.flush();
        self.offer_alias(node);
        Ok(())
    }

    /// If the keeper is another user's, has it serve our present user too, who could otherwise not
    /// have the ports that it holds for us.
    fn offer_alias(&mut self, node: &Node) {
        if self.socket.is_some()
            && self.keeper_user != os::user()
            && let Ok(listener) = unix::listen(&super::own_socket_name(&node.settings.fabric))
        {
            self.alias = Some(listener);
            self.send(Message::Alias);
        }
    }

    fn start_successor(&mut self, node: &Node) -> io::Result<()> {
        let fabric = &node.settings.fabric;
        if self.keeper_user == os::user() {
            launch(Task::NextWire(fabric), unix::connect(&super::own_socket_name(fabric))?)?;
            self.send(Message::Launched);
        }
        Ok(())
    }

    /// Gets a keeper if there is none and we need one, or tries again later.
    fn keep_in_touch(&mut self, client: &Arc<Client>) {
        let needed = self.ports.values().any(|port| !matches!(port, Port::Refused(_)));
        let Some(node) = self.node.upgrade().filter(|_| needed && self.socket.is_none()) else {
            return;
        };
        // A keeper that cannot start must not be started in a tight loop.
        let (now, earliest) = (os::now(), self.connected_at + RETRY_PAUSE);
        if now < earliest || self.connect(client, &node).is_err() {
            node.reactor.wake_at(
                if now < earliest { earliest } else { now + RETRY_PAUSE },
                Arc::<Client>::downgrade(client),
            );
        }
    }

    /// Without a keeper the message is dropped: the next one is told everything anyway.
    fn send(&mut self, message: Message) {
        if self.socket.is_some() {
            self.unsent.push_back(message);
            self.flush();
        }
    }

    fn flush(&mut self) {
        let Some(socket) = &self.socket else { return };
        let node = self.node.upgrade();
        while let Some(message) = self.unsent.front() {
            let fd = match message {
                Message::Hello { .. } => {
                    node.as_ref().and_then(|node| node.wire.pending()).map(|it| &it.file)
                }
                Message::Adopt(binding) => match self.ports.get(binding) {
                    Some(Port::Open { anchor, .. }) => anchor.as_ref(),
                    _ => None,
                },
                Message::Alias => self.alias.as_ref(),
                _ => None,
            };
            if message.send(socket, fd) == Err(Errno::AGAIN) {
                return socket.set_interest(EventFlags::IN | EventFlags::OUT);
            }
            if self.unsent.pop_front() == Some(Message::Alias) {
                self.alias = None;
            }
        }
    }

    /// Sends what waits, and acts on what the keeper has said.
    fn exchange(&mut self, node: &Node) {
        self.flush();
        while let Some(socket) = &self.socket {
            match Message::receive(socket) {
                Err(Errno::AGAIN) if self.unsent.is_empty() => {
                    return socket.set_interest(EventFlags::IN);
                }
                Err(Errno::AGAIN) => return,
                Ok((message, fd)) => self.hear(node, message, fd),
                Err(_) => {
                    (self.socket, self.alias) = (None, None);
                    // Clients that are still the keeper's user should be the ones to replace it.
                    if self.keeper_user != os::user() {
                        self.connected_at = os::now();
                    }
                }
            }
        }
    }

    fn hear(&mut self, node: &Node, message: Message, fd: Option<Fd>) {
        match message {
            Message::Ticket(ticket) => {
                self.is_turned_away = false;
                admission::remember(&node.settings.fabric, self.keeper_user, ticket);
            }
            Message::Succeed => drop(self.start_successor(node)),
            Message::Parked(binding) => {
                if let Some(Port::Open { anchor, .. }) = self.ports.get_mut(&binding) {
                    *anchor = fd;
                }
            }
            Message::Opened(binding) => {
                let socket = fd.ok_or_else(|| Errno::MFILE.into());
                let started = socket.and_then(|socket| Endpoint::start(node, binding, socket));
                let started = started.map(|endpoint| Port::Open { endpoint, anchor: None });
                let refused =
                    |error: io::Error| Port::Refused(error.raw_os_error().unwrap_or(libc::EIO));
                self.ports.insert(binding, started.unwrap_or_else(refused));
            }
            Message::Refused(binding, errno) => {
                drop(self.ports.insert(binding, Port::Refused(errno)))
            }
            Message::Mad(Letter { local, remote, mad }) => {
                let path = MadPath { local: local.gid, remote };
                if let Ok(parsed) = Mad::parse(&mad)
                    && let Some(notice) = parsed.exit_notice()
                {
                    return node.wire.peers.hear(path, parsed.transaction_id(), notice);
                }
                // Every CM message begins with its sender's id, whose top byte is its slot.
                let sender = Slot::new(mad[MAD_HEADER_LEN])
                    .filter(|_| node.ports.topology().is_local(remote));
                mad::capture(node, sender, (remote, local.gid), &mad);
                node.notify_agent(Notice::Mad { from: None, path, mad: Box::new(mad) });
            }
            Message::Dropped { reason, count } => {
                Discard::ALL
                    .get(usize::from(reason))
                    .inspect(|&&reason| node.counters.discard_many(reason, count.into()));
            }
            _ => {}
        }
    }
}

impl Wake for Client {
    fn on_ready(self: Arc<Self>) {
        let mut state = lock(&self.0);
        if let Some(node) = state.node.upgrade() {
            state.exchange(&node);
            state.keep_in_touch(&self);
        }
    }

    fn on_timer(self: Arc<Self>) {
        lock(&self.0).keep_in_touch(&self);
    }
}
