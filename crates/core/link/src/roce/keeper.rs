//! A device's ties to the keeper. All that the keeper knows of us is kept here too, for the next one.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use softverbs_os::keeper::connect_or_launch;
use softverbs_os::wait::Countdown;
use softverbs_os::{self as os, Fd, lock, unix};
use softverbs_port::keeper::message::{AddressedMad, Listener, Message, exit_mad_messages};
use softverbs_port::keeper::{admission, has_sockets, launch, launch_successor};
use softverbs_port::mad::{MAD_LEN, MadPath};
use softverbs_port::udp::{Binding, PendingResponses};
use softverbs_port::{GidEntry, names};
use softverbs_proto::cm::Slot;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_report::explain::Leniency;
use softverbs_report::{Error, Result};
use softverbs_wire::Gid;
use softverbs_wire::cm::{CommId, Mad, ServiceId};

use super::endpoint::Endpoint;
use super::flows::Flows;
use super::peers::WirePeers;
use super::receiver::Receiver;
use crate::agent::Notice;
use crate::environment::Environment;
use crate::progress::{Wake, Watch};

/// How long a call waits for the keeper, which on an idle machine answers in milliseconds.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// Keepers that may fail to answer, by exiting just as we call or by not starting, in one call.
const ATTEMPTS: u32 = 5;
/// A keeper that is stopped must not hold up a program that has no need of it yet.
const TICKET_TIMEOUT: Duration = Duration::from_secs(1);
const MAD_HEADER_LEN: usize = 24;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Whoever has a port may go, but asking for a taken one is slow.
const REFUSAL_LIFE: Duration = Duration::from_secs(1);

enum PortState {
    Asked,
    /// It was open, and its group has ended with the last keeper.
    AskedAgain,
    Open {
        endpoint: Arc<Endpoint>,
        store: Option<Fd>,
    },
    Refused(i32),
}

impl PortState {
    fn failed(error: &io::Error) -> Self {
        Self::Refused(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

#[derive(Default)]
struct State {
    socket: Option<Watch>,
    /// The user in whose name we last reached a keeper.
    keeper_user: u32,
    /// We have called the keeper of a user that we were, which has not let us in.
    is_turned_away: bool,
    /// The listener of a [`Message::Alias`] that has not been sent.
    alias: Option<Fd>,
    /// What the socket has had no room for.
    unsent: VecDeque<Message>,
    ports: HashMap<Binding, PortState>,
    listeners: HashSet<Listener>,
    exit_mads: HashMap<CommId, Vec<AddressedMad>>,
    /// Something here may be addressed at any address, also at one that appears later.
    wants_every_address: bool,
    /// When we last looked for a keeper.
    connected_at: Time,
    /// When to ask again for every port that was taken.
    refusals_expire: Time,
    /// Ports whose failure the user has been told of.
    warned: HashSet<Binding>,
}

pub struct KeeperClient {
    pub(super) env: Arc<Environment>,
    pub(super) receiver: Arc<dyn Receiver>,
    flows: Arc<Flows>,
    pub(super) slot: Slot,
    pub(super) peers: WirePeers,
    /// Shows the keeper of a user that we were that we opened the device as that user.
    control: Option<Arc<dyn AsFd + Send + Sync>>,
    pending: OnceLock<Option<Arc<PendingResponses>>>,
    state: Mutex<State>,
}

impl KeeperClient {
    pub(super) fn new(
        env: &Arc<Environment>,
        (receiver, flows): (&Arc<dyn Receiver>, &Arc<Flows>),
        slot: Slot,
        control: Option<&Arc<dyn AsFd + Send + Sync>>,
    ) -> Arc<Self> {
        let (env, receiver, control) = (Arc::clone(env), Arc::clone(receiver), control.cloned());
        let (peers, pending, state) = Default::default();
        Arc::new(Self {
            env,
            receiver,
            flows: Arc::clone(flows),
            slot,
            peers,
            control,
            pending,
            state,
        })
    }

    /// `None` if the process is at one of its limits. No ACK is then put off.
    pub(super) fn pending(&self) -> Option<&Arc<PendingResponses>> {
        self.pending.get_or_init(|| PendingResponses::new().ok().map(Arc::new)).as_ref()
    }

    /// Connects to the keeper before any port is needed, unless that has been tried.
    pub fn connect_early(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if state.connected_at != Time::default() {
            return;
        }
        for _ in 0..ATTEMPTS {
            if state.socket.is_some() || state.connect(self).is_err() {
                return;
            }
            if let Some(socket) = &state.socket {
                Countdown::new(TICKET_TIMEOUT).wait_for(socket, PollFlags::IN);
            }
            state.exchange(self);
        }
    }

    /// Opens the RoCE port of an address, for a peer that can be reached in no other way.
    pub fn require(self: &Arc<Self>, address: &GidEntry) -> Result<()> {
        self.endpoint_at(address).map(drop)
    }

    pub(super) fn endpoint_at(self: &Arc<Self>, address: &GidEntry) -> Result<Arc<Endpoint>> {
        let binding = Binding::new(address, self.env.settings.udp_port);
        let mut state = lock(&self.state);
        // Whoever had the port may have gone since.
        if let Some(PortState::Refused(_)) = state.ports.get(&binding) {
            state.ports.remove(&binding);
        }
        let outcome = state.open(self, &[binding]).and_then(|()| match &state.ports[&binding] {
            PortState::Open { endpoint, .. } => Ok(Arc::clone(endpoint)),
            &PortState::Refused(libc::EADDRINUSE) => {
                Err(Error::PortTaken { address: binding.address() })
            }
            &PortState::Refused(errno) => {
                Err(Error::os("open the RoCE port")(io::Error::from_raw_os_error(errno)))
            }
            PortState::Asked | PortState::AskedAgain => {
                unreachable!("`open` waits for every answer")
            }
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
    pub fn open_all(self: &Arc<Self>) -> Result<()> {
        let topology = self.env.ports.topology();
        let bindings = self.wire_bindings();
        let mut state = lock(&self.state);
        state.wants_every_address = true;
        if os::now() >= state.refusals_expire {
            state.ports.retain(|_, port| !matches!(port, PortState::Refused(libc::EADDRINUSE)));
        }
        if state.ask(self, &bindings) {
            state.refusals_expire = os::now() + REFUSAL_LIFE;
        }
        let _ = state.open(self, &bindings);
        let any_open = bindings
            .iter()
            .any(|binding| matches!(state.ports.get(binding), Some(PortState::Open { .. })));
        drop(state);
        match topology.entries().next() {
            Some(first) if self.env.settings.no_shm && !any_open => self.require(first),
            _ => Ok(()),
        }
    }

    /// With shared memory, nothing comes over the wire to a loopback address.
    fn wire_bindings(&self) -> Vec<Binding> {
        let topology = self.env.ports.topology();
        let reachable = topology
            .entries()
            .filter(|entry| self.env.settings.no_shm || !entry.gid.ip().is_loopback());
        reachable.map(|entry| Binding::new(entry, self.env.settings.udp_port)).collect()
    }

    pub(super) fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        let endpoint = |port: &PortState| match port {
            PortState::Open { endpoint, .. } => Some(Arc::clone(endpoint)),
            _ => None,
        };
        lock(&self.state).ports.values().filter_map(endpoint).collect()
    }

    /// The addresses have changed. This does not wait for the keeper.
    pub fn follow_addresses(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if state.wants_every_address && state.ask(self, &self.wire_bindings()) {
            state.keep_in_touch(self);
        }
    }

    /// The process has become another user.
    pub(crate) fn follow_user(self: &Arc<Self>) {
        lock(&self.state).offer_alias(self);
    }

    /// Has requests for `service` at `address` brought to us, or no longer.
    pub fn set_listening(self: &Arc<Self>, service: ServiceId, address: Gid, listening: bool) {
        let (mut state, listener) = (lock(&self.state), Listener { service, address });
        if listening && state.listeners.insert(listener) {
            state.send(self, Message::Listen(listener));
        } else if !listening && state.listeners.remove(&listener) {
            state.send(self, Message::Unlisten(listener));
        }
    }

    /// Sets what the peer of a connection is told if this process dies, and by which paths.
    pub fn set_exit_mads<'a>(
        self: &Arc<Self>,
        id: CommId,
        exit_mads: impl Iterator<Item = (MadPath, &'a [u8; MAD_LEN])>,
    ) {
        let topology = self.env.ports.topology();
        let addressed = |(path, &mad): (MadPath, _)| {
            let local = Binding::new(topology.entry(path.local)?, self.env.settings.udp_port);
            Some(AddressedMad { local, remote: path.remote, mad })
        };
        let mads: Vec<_> = exit_mads.filter_map(addressed).collect();
        let mut state = lock(&self.state);
        if !mads.is_empty() {
            exit_mad_messages(id, &mads).for_each(|message| state.send(self, message));
            state.exit_mads.insert(id, mads);
        } else if state.exit_mads.remove(&id).is_some() {
            state.send(self, Message::NoExitMads(id));
        }
    }
}

impl State {
    /// Asks for those of `bindings` that are new, and returns whether there were any.
    fn ask(&mut self, client: &Arc<KeeperClient>, bindings: &[Binding]) -> bool {
        let new: HashSet<_> =
            bindings.iter().filter(|binding| !self.ports.contains_key(binding)).collect();
        for &&binding in &new {
            self.ports.insert(binding, PortState::Asked);
            self.send(client, Message::Open(binding));
        }
        !new.is_empty()
    }

    /// Waits until each of `bindings` is open or refused.
    fn open(&mut self, client: &Arc<KeeperClient>, bindings: &[Binding]) -> Result<()> {
        self.ask(client, bindings);
        let (mut countdown, mut attempts) = (Countdown::new(ANSWER_TIMEOUT), 0);
        while bindings
            .iter()
            .any(|binding| matches!(self.ports[binding], PortState::Asked | PortState::AskedAgain))
        {
            let outcome = match &self.socket {
                _ if countdown.has_run_out() => Err(Errno::TIMEDOUT.into()),
                None if attempts == ATTEMPTS => Err(Errno::CONNRESET.into()),
                None => {
                    attempts += 1;
                    self.connect(client)
                }
                Some(socket) => {
                    let writing =
                        if self.unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
                    countdown.wait_for(socket, PollFlags::IN | writing);
                    self.exchange(client);
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                for port in self.ports.values_mut().filter(|port| matches!(port, PortState::Asked))
                {
                    *port = PortState::failed(&error);
                }
                return Err(Error::os("reach the keeper of the RoCE port")(error));
            }
        }
        if self.leave_former_keeper() {
            return self.open(client, bindings);
        }
        // The keeper may have gone right after its answer.
        self.keep_in_touch(client);
        Ok(())
    }

    /// If the keeper of a user that we were finds every port taken, our present user's may have them.
    fn leave_former_keeper(&mut self) -> bool {
        let is_taken = |port: &PortState| matches!(port, PortState::Refused(libc::EADDRINUSE));
        let leaves = self.socket.is_some()
            && self.keeper_user != os::user()
            && self.ports.values().all(is_taken);
        if leaves {
            (self.socket, self.alias, self.is_turned_away) = (None, None, true);
            self.ports.values_mut().for_each(|port| *port = PortState::Asked);
        }
        leaves
    }

    /// Finds or starts a keeper, and tells it all.
    fn connect(&mut self, client: &Arc<KeeperClient>) -> io::Result<()> {
        let fabric = &client.env.settings.fabric;
        self.connected_at = os::now();
        let control = client.control.as_ref().map(|socket| socket.as_fd());
        let former = (!self.is_turned_away)
            .then(|| admission::connect_as_former_user(fabric, control))
            .flatten();
        self.is_turned_away |= former.is_some();
        let mut launched = None;
        let (user, socket) = match former {
            Some(found) => found,
            None => {
                let start = |listener| {
                    launch(fabric, listener).map(|()| launched = Some(Message::Launched))
                };
                (os::user(), connect_or_launch(&names::own_keeper(fabric), start)?)
            }
        };
        let socket = client.env.reactor.watch(socket);
        socket.start(client)?;
        self.socket = Some(socket);
        // Only sockets of one user can join a group.
        let is_same_user = std::mem::replace(&mut self.keeper_user, user) == user;
        let ports = self.ports.iter_mut().filter_map(|(&binding, port)| match port {
            PortState::Asked => Some(Message::Open(binding)),
            PortState::Open { store: Some(store), .. } if is_same_user && has_sockets(store) => {
                Some(Message::Adopt(binding))
            }
            PortState::Open { .. } | PortState::AskedAgain => {
                *port = PortState::AskedAgain;
                Some(Message::Reopen(binding))
            }
            PortState::Refused(_) => None,
        });
        let ticket = admission::ticket_for(fabric, user);
        let is_lenient = Leniency::LateListener.is_granted(&client.env.settings);
        self.unsent = std::iter::once(Message::Hello { slot: client.slot.get(), ticket })
            .chain(launched)
            .chain((!is_lenient).then_some(Message::Strict))
            .chain(self.listeners.iter().copied().map(Message::Listen))
            .chain(ports)
            .chain(self.exit_mads.iter().flat_map(|(&id, mads)| exit_mad_messages(id, mads)))
            .collect();
        self.flush(client);
        self.offer_alias(client);
        Ok(())
    }

    /// If the keeper is another user's, has it serve our present user too, who could otherwise not
    /// have the ports that it holds for us.
    fn offer_alias(&mut self, client: &Arc<KeeperClient>) {
        if self.socket.is_some()
            && self.keeper_user != os::user()
            && let Ok(listener) = unix::listen(&names::own_keeper(&client.env.settings.fabric))
        {
            self.alias = Some(listener);
            self.send(client, Message::Alias);
        }
    }

    fn start_successor(&mut self, client: &Arc<KeeperClient>) -> io::Result<()> {
        let fabric = &client.env.settings.fabric;
        if self.keeper_user == os::user() {
            launch_successor(fabric, unix::connect(&names::own_keeper(fabric))?)?;
            self.send(client, Message::Launched);
        }
        Ok(())
    }

    /// Gets a keeper if there is none and we need one, or tries again later.
    fn keep_in_touch(&mut self, client: &Arc<KeeperClient>) {
        let needed = self.ports.values().any(|port| !matches!(port, PortState::Refused(_)));
        if !needed || self.socket.is_some() {
            return;
        }
        // A keeper that cannot start must not be started in a tight loop.
        let (now, earliest) = (os::now(), self.connected_at + RETRY_PAUSE);
        if now < earliest || self.connect(client).is_err() {
            let retry_at = if now < earliest { earliest } else { now + RETRY_PAUSE };
            client.env.reactor.wake_at(retry_at, Arc::<KeeperClient>::downgrade(client));
        }
    }

    /// Without a keeper the message is dropped: the next one is told everything anyway.
    fn send(&mut self, client: &Arc<KeeperClient>, message: Message) {
        if self.socket.is_some() {
            self.unsent.push_back(message);
            self.flush(client);
        }
    }

    fn flush(&mut self, client: &Arc<KeeperClient>) {
        let Some(socket) = &self.socket else { return };
        while let Some(message) = self.unsent.front() {
            let fd = match message {
                Message::Hello { .. } => client.pending().map(|it| &it.file),
                Message::Adopt(binding) => match self.ports.get(binding) {
                    Some(PortState::Open { store, .. }) => store.as_ref(),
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
    fn exchange(&mut self, client: &Arc<KeeperClient>) {
        self.flush(client);
        while let Some(socket) = &self.socket {
            match Message::receive(socket) {
                Err(Errno::AGAIN) if self.unsent.is_empty() => {
                    return socket.set_interest(EventFlags::IN);
                }
                Err(Errno::AGAIN) => return,
                Ok((message, fd)) => self.take_message(client, message, fd),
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

    fn take_message(&mut self, client: &Arc<KeeperClient>, message: Message, fd: Option<Fd>) {
        let env = &client.env;
        match message {
            Message::Ticket(ticket) => {
                self.is_turned_away = false;
                admission::remember(&env.settings.fabric, self.keeper_user, ticket);
            }
            Message::Succeed => drop(self.start_successor(client)),
            Message::Stored(binding) => {
                if let Some(PortState::Open { store, .. }) = self.ports.get_mut(&binding) {
                    *store = fd;
                }
            }
            Message::Opened(binding) => {
                let start = |socket| {
                    Endpoint::start(env, (&client.receiver, &client.flows), binding, socket)
                };
                let port = match fd.ok_or_else(|| Errno::MFILE.into()).and_then(start) {
                    Ok(endpoint) => PortState::Open { endpoint, store: None },
                    Err(error) => PortState::failed(&error),
                };
                self.ports.insert(binding, port);
            }
            Message::Refused(binding, errno) => {
                drop(self.ports.insert(binding, PortState::Refused(errno)))
            }
            Message::Mad(AddressedMad { local, remote, mad }) => {
                let path = MadPath { local: local.gid, remote };
                if let Ok(parsed) = Mad::parse(&mad)
                    && let Some(notice) = parsed.vendor_message()
                {
                    return client.peers.take_notice(path, parsed.transaction_id(), notice.sender);
                }
                // Every CM message begins with its sender's id, whose top byte is its slot.
                let capture = env.capture_from_wire(remote, Slot::new(mad[MAD_HEADER_LEN]));
                capture.inspect(|it| it.write_mad((remote, local.gid), &mad));
                env.notify_agent(Notice::Mad { from: None, path, mad: Box::new(mad) });
            }
            Message::ListenedLate => Leniency::LateListener.note(),
            Message::Dropped { reason, count } => {
                let reason = Discard::ALL.get(usize::from(reason));
                reason.inspect(|&&reason| env.counters.discard_many(reason, count.into()));
            }
            _ => {}
        }
    }
}

impl Wake for KeeperClient {
    fn on_ready(self: Arc<Self>) {
        let mut state = lock(&self.state);
        state.exchange(&self);
        state.keep_in_touch(&self);
    }

    fn on_timer(self: Arc<Self>) {
        lock(&self.state).keep_in_touch(&self);
    }
}
