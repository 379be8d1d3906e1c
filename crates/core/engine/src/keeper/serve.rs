//! The keeper's own loop.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad};

use super::admission::Admission;
use super::cm::{self, Addressee};
use super::group::{Group, Obstacle};
use super::message::{Letter, Listener, Message};
use super::succession::Succession;
use crate::mad;
use crate::os::fork::Fd;
use crate::os::{self, unix};
use crate::udp::{Batch, Binding, Inbox, PendingResponses, Senders};

/// How often things that wait are looked at.
const TICK: Duration = Duration::from_millis(10);
/// A port that someone else holds may be about to close, as when one job follows another.
const TAKEN_PATIENCE: Duration = Duration::from_millis(100);
/// How long the clients of a killed keeper get to come back.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(3);
/// How long a request waits for its listener. An adapter takes milliseconds to set a client up, and
/// programs rely on it: perftest tells its client to connect, and only then listens.
const LISTENER_PATIENCE: Duration = Duration::from_millis(250);
/// How long we wait for a program that has changed its user to open its device afresh. It could not
/// start a keeper that serves our user too.
const REOPEN_PATIENCE: Duration = Duration::from_secs(1);
/// A client gets no further socket while its unread messages take this much of the kernel's memory,
/// since each counts as a descriptor in flight.
const MAX_UNREAD_BYTES: usize = 8 << 10;
const MAX_HELD: usize = 1024;
/// Nobody listens for the answer to a farewell, so it is simply said several times.
const FAREWELL_REPEATS: u32 = 4;
const FAREWELL_INTERVAL: Duration = Duration::from_millis(100);
/// Farewells in one tick, which a peer's socket can take.
const FAREWELLS_PER_TICK: usize = 128;

pub(super) struct Client {
    pub socket: Fd,
    pub slot: u8,
    pub bindings: HashSet<Binding>,
    /// Ports that it has asked for and we could not open yet, with when it asked. There is no time
    /// for one that it reopens.
    pub asked: Vec<(Binding, Option<Time>)>,
    pub listeners: HashSet<Listener>,
    pub farewells: HashMap<CommId, Vec<Letter>>,
    pub pending: Option<Fd>,
    pub has_launched: bool,
    /// It has been asked to start our successor, or is one.
    pub is_asked_to_launch: bool,
    pub is_successor: bool,
    pub gone: bool,
}

impl Client {
    pub fn new(socket: Fd) -> Self {
        let (bindings, asked, listeners, farewells, pending) = Default::default();
        Self {
            socket,
            slot: 0,
            bindings,
            asked,
            listeners,
            farewells,
            pending,
            has_launched: false,
            is_asked_to_launch: false,
            is_successor: false,
            gone: false,
        }
    }

    /// A client that does not read, being stopped, loses the message, as it would a packet.
    pub fn tell(&self, message: &Message, fd: Option<&Fd>) -> rustix::io::Result<()> {
        message.send(&self.socket, fd)
    }
}

pub(super) struct Keeper {
    name: String,
    pub admission: Admission,
    pub clients: Vec<Client>,
    pub groups: HashMap<Binding, Group>,
    pub succession: Succession,
    /// Until then a listener may be unknown only because its process has not come back yet.
    recovering_until: Time,
    /// We do not end before then.
    stays_until: Time,
    /// Messages that have no addressee yet, each with when to give up.
    held: Vec<(Time, Letter)>,
    /// Each with when it is due and how often it has been said, earliest first.
    farewells: VecDeque<(Time, u32, Letter)>,
    senders: Senders,
    batch: Box<Batch>,
}

pub fn run(fabric: &str, listener: Fd) {
    let mut keeper = Keeper::new(fabric);
    keeper.admission.add_listener(listener);
    keeper.serve();
}

/// Takes the place of the keeper at the other end of `predecessor`.
pub fn succeed(fabric: &str, predecessor: Fd) {
    let mut keeper = Keeper::new(fabric);
    if keeper.take_over(predecessor).is_ok() {
        keeper.serve();
    }
}

/// Clients may give up their privileges, and some capabilities lift the limit that parking heeds.
fn drop_capabilities() {
    if let Ok(mut sets) = capabilities(None) {
        sets.effective &= CapabilitySet::NET_BIND_SERVICE | CapabilitySet::SYS_NICE;
        (sets.permitted, sets.inheritable) = (sets.effective, CapabilitySet::empty());
        let _ = set_capabilities(None, sets);
    }
}

impl Keeper {
    fn new(fabric: &str) -> Self {
        drop_capabilities();
        Self {
            name: super::own_socket_name(fabric),
            admission: Admission::default(),
            clients: Vec::new(),
            groups: HashMap::new(),
            succession: Succession::default(),
            recovering_until: Time::default(),
            stays_until: Time::default(),
            held: Vec::new(),
            farewells: VecDeque::new(),
            senders: Senders::default(),
            batch: Batch::new(),
        }
    }

    /// Serves until no client is left and every farewell has been said, or a successor has come.
    fn serve(&mut self) {
        let mut inbox = Inbox::new();
        loop {
            self.accept();
            self.hear_clients();
            self.open_ports();
            self.route_mads(&mut inbox);
            self.say_farewells();
            self.succession.seek(&mut self.clients);
            if self.clients.is_empty() && self.farewells.is_empty() && os::now() >= self.stays_until
                || !self.is_busy() && self.hand_over()
            {
                return;
            }
            self.wait();
        }
    }

    /// Whether anything waits for its time.
    fn is_busy(&self) -> bool {
        self.clients.is_empty()
            || !self.held.is_empty()
            || !self.farewells.is_empty()
            || self.clients.iter().any(|client| !client.asked.is_empty())
    }

    fn wait(&self) {
        let clients = self.clients.iter().map(|client| &client.socket);
        let groups = self.groups.values().map(Group::management);
        let fds = clients.chain(groups).chain(self.admission.sockets()).map(AsFd::as_fd);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = if self.is_busy() { Some(TICK) } else { self.succession.time_left() };
        let _ = os::sched::idle(timeout, |timeout| poll(&mut fds, timeout));
    }

    fn accept(&mut self) {
        for (socket, hello) in self.admission.admit() {
            let mut client = Client::new(socket);
            hello.into_iter().for_each(|(message, fd)| self.hear(&mut client, message, fd));
            self.clients.push(client);
        }
    }

    /// Reads all that the clients have said, and sees off those that are gone.
    fn hear_clients(&mut self) {
        let mut clients = std::mem::take(&mut self.clients);
        for client in &mut clients {
            while !client.gone {
                match Message::receive(&client.socket) {
                    Ok((message, fd)) => self.hear(client, message, fd),
                    Err(Errno::AGAIN) => break,
                    Err(_) => client.gone = true,
                }
            }
        }
        let now = os::now();
        for client in clients.extract_if(.., |client| client.gone) {
            self.succession.note_departure();
            if self.admission.has_alias() {
                self.stays_until = now + REOPEN_PATIENCE;
            }
            if let Some(file) = &client.pending {
                PendingResponses::send_left(file, &self.senders, &mut self.batch);
            }
            for (place, letter) in client.farewells.into_values().flat_map(|all| (0..).zip(all)) {
                // By another path than the QP's, it could overtake the last ACK.
                match place {
                    0 => self.farewells.push_front((now, 0, letter)),
                    _ => self.farewells.push_back((now + FAREWELL_INTERVAL, 1, letter)),
                }
            }
        }
        // A port that nobody uses is given up at once, for another fabric or the kernel to take.
        self.groups
            .retain(|binding, _| clients.iter().any(|client| client.bindings.contains(binding)));
        self.clients = clients;
    }

    pub fn hear(&mut self, client: &mut Client, message: Message, fd: Option<Fd>) {
        match message {
            // Slot 0 has the socket of QP 1.
            Message::Hello { slot: slot @ 1.., ticket } => {
                (client.slot, client.pending) = (slot, fd);
                if unix::is_own_user(&client.socket) {
                    self.admission.add_ticket(ticket);
                }
                let _ = client.tell(&Message::Ticket(self.admission.ticket()), None);
            }
            Message::Proof => {}
            Message::TakeOver if unix::is_own_user(&client.socket) => {
                (client.is_successor, client.is_asked_to_launch) = (true, true);
            }
            _ if client.slot == 0 => client.gone = true,
            Message::Open(binding) => client.asked.push((binding, Some(os::now()))),
            Message::Reopen(binding) => {
                client.asked.push((binding, None));
                self.recovering_until = os::now() + ORPHAN_PATIENCE;
            }
            Message::Adopt(binding) => {
                client.bindings.insert(binding);
                if !self.groups.contains_key(&binding)
                    && let Some(Ok(group)) = fd.map(Group::adopt)
                {
                    self.groups.insert(binding, group);
                    self.recovering_until = os::now() + ORPHAN_PATIENCE;
                }
            }
            Message::Listen(listener) => drop(client.listeners.insert(listener)),
            Message::Unlisten(listener) => drop(client.listeners.remove(&listener)),
            Message::Farewell(id, place, letter) => {
                let letters = client.farewells.entry(id).or_default();
                letters.truncate(place.into());
                letters.push(letter);
            }
            Message::NoFarewell(id) => drop(client.farewells.remove(&id)),
            Message::Alias => fd.into_iter().for_each(|it| self.admission.add_listener(it)),
            Message::Launched => client.has_launched = true,
            _ => client.gone = true,
        }
    }

    fn open_ports(&mut self) {
        let now = os::now();
        let taken_patience =
            if now < self.recovering_until { ORPHAN_PATIENCE } else { TAKEN_PATIENCE };
        for index in 0..self.clients.len() {
            for (binding, since) in std::mem::take(&mut self.clients[index].asked) {
                let client = &mut self.clients[index];
                if os::unread_by_peer(&client.socket) >= MAX_UNREAD_BYTES {
                    client.asked.push((binding, since));
                    continue;
                }
                let (error, patience) = match self.share(index, binding) {
                    Ok(()) => continue,
                    Err(Obstacle::Orphaned) => (libc::EADDRINUSE, ORPHAN_PATIENCE),
                    Err(Obstacle::Other(error)) => {
                        match error.raw_os_error().unwrap_or(libc::EIO) {
                            libc::EADDRINUSE => (libc::EADDRINUSE, taken_patience),
                            error => (error, Duration::ZERO),
                        }
                    }
                };
                let client = &mut self.clients[index];
                if since.map_or(error == libc::EADDRINUSE, |since| now - since < patience) {
                    client.asked.push((binding, since));
                } else {
                    let _ = client.tell(&Message::Refused(binding, error), None);
                }
            }
        }
    }

    /// Gives a client its socket on `binding`, opening the port if need be.
    fn share(&mut self, index: usize, binding: Binding) -> Result<(), Obstacle> {
        let group = match self.groups.entry(binding) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Group::create(&self.name, &binding)?),
        };
        let (client, was_parked) = (&mut self.clients[index], group.parked > 0);
        client.tell(&Message::Opened(binding), Some(group.share(&binding, client.slot)?))?;
        client.bindings.insert(binding);
        if group.parked > 0 {
            let unaware = if was_parked { &self.clients[index..=index] } else { &self.clients };
            for member in unaware.iter().filter(|client| client.bindings.contains(&binding)) {
                let _ = member.tell(&Message::Parked(binding), Some(&group.anchor));
            }
        }
        Ok(())
    }

    fn route_mads(&mut self, inbox: &mut Inbox) {
        let mut letters = Vec::new();
        for (&binding, group) in &self.groups {
            let mut dropped = [0; Discard::ALL.len()];
            inbox.fill(group.management(), &binding);
            for arrival in inbox.arrivals() {
                let is_known = |mad: &&[u8; _]| {
                    Mad::parse(*mad)
                        .is_ok_and(|it| it.message().is_ok() || it.exit_notice().is_some())
                };
                let check = |mad| Some(mad).filter(is_known).ok_or(Discard::Malformed);
                match arrival.packet.and_then(mad::parse).and_then(check) {
                    Ok(mad) => letters.push(Letter {
                        local: binding,
                        remote: arrival.envelope.source,
                        mad: *mad,
                    }),
                    Err(reason) => dropped[reason as usize] += 1,
                }
            }
            for (reason, count) in (0..).zip(dropped).filter(|&(_, count)| count > 0) {
                for client in
                    self.clients.iter().filter(|client| client.bindings.contains(&binding))
                {
                    let _ = client.tell(&Message::Dropped { reason, count }, None);
                }
            }
        }
        if !letters.is_empty() {
            // A listener that began before these were sent must be known before they are routed.
            self.hear_clients();
        }
        let give_up = self.recovering_until.max(os::now() + LISTENER_PATIENCE);
        let new = letters.into_iter().map(|letter| (give_up, letter));
        for (give_up, letter) in std::mem::take(&mut self.held).into_iter().chain(new) {
            self.route(give_up, letter);
        }
    }

    fn route(&mut self, give_up: Time, letter: Letter) {
        let Ok(mad) = Mad::parse(&letter.mad) else { return };
        let here = || self.clients.iter().filter(|client| client.bindings.contains(&letter.local));
        if let Some(notice) = mad.exit_notice()
            && let Some(client) = here().find(|client| client.slot == notice.addressee)
        {
            let _ = client.tell(&Message::Mad(letter.clone()), None);
        }
        let Ok(message) = mad.message() else { return };
        let addressee = cm::addressee(&message, letter.local.gid);
        let addressees: Vec<&Client> = match &addressee {
            Addressee::Listeners(wanted) => {
                let owner = |listener| here().find(|client| client.listeners.contains(listener));
                wanted.iter().find_map(owner).into_iter().collect()
            }
            Addressee::Connection(id) => {
                here().filter(|client| u32::from(client.slot) == id.0 >> 24).collect()
            }
            Addressee::AnyListener => {
                here().filter(|client| !client.listeners.is_empty()).collect()
            }
        };
        let forwarded = Message::Mad(letter.clone());
        addressees.iter().for_each(|client| _ = client.tell(&forwarded, None));
        if !addressees.is_empty() {
            return;
        }
        let now = os::now();
        let may_come = matches!(addressee, Addressee::Listeners(_)) || now < self.recovering_until;
        if may_come && now < give_up && self.held.len() < MAX_HELD {
            self.held.push((give_up, letter));
        } else if let Some(answer) = cm::answer_for_nobody(mad.transaction_id(), &message) {
            self.send(&Letter { mad: *answer.bytes(), ..letter });
        }
    }

    fn say_farewells(&mut self) {
        let now = os::now();
        for _ in 0..FAREWELLS_PER_TICK {
            let Some((_, said, letter)) = self.farewells.pop_front_if(|(due, ..)| *due <= now)
            else {
                break;
            };
            self.send(&letter);
            if said + 1 < FAREWELL_REPEATS {
                self.farewells.push_back((now + FAREWELL_INTERVAL, said + 1, letter));
            }
        }
    }

    fn send(&mut self, letter: &Letter) {
        if let Ok(path) =
            self.senders.path(letter.local, letter.local.scope, letter.remote, Qpn::GSI)
        {
            path.send_mad(&mut self.batch, None, &letter.mad);
        }
    }
}
