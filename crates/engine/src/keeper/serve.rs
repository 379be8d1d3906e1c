//! The keeper's own loop.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad};
use zerocopy::IntoBytes;

use super::cm::{self, Addressee};
use super::group::{Group, Obstacle};
use super::message::{Letter, Listener, Message};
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
const MAX_HELD: usize = 1024;
/// Nobody listens for the answer to a farewell, so it is simply said several times.
const FAREWELL_REPEATS: u32 = 4;
const FAREWELL_INTERVAL: Duration = Duration::from_millis(100);
/// Farewells in one tick, which a peer's socket can take.
const FAREWELLS_PER_TICK: usize = 128;

struct Client {
    socket: Fd,
    slot: u8,
    bindings: HashSet<Binding>,
    /// Ports that it has asked for and we could not open yet, with when it asked.
    asked: Vec<(Binding, Time)>,
    listeners: HashSet<Listener>,
    farewells: HashMap<CommId, Vec<Letter>>,
    pending: Option<Fd>,
    gone: bool,
}

impl Client {
    /// A client that does not read, being stopped, loses the message, as it would a packet.
    fn tell(&self, message: &Message, fds: &[BorrowedFd<'_>]) -> rustix::io::Result<()> {
        unix::send(&self.socket, message.encode().as_bytes(), fds)
    }
}

struct Keeper {
    name: String,
    clients: Vec<Client>,
    groups: HashMap<Binding, Group>,
    /// Until then a listener may be unknown only because its process has not come back yet.
    recovering_until: Time,
    /// Messages that have no addressee yet, each with when to give up.
    held: Vec<(Time, Letter)>,
    /// Each with when it is due and how often it has been said, earliest first.
    farewells: VecDeque<(Time, u32, Letter)>,
    senders: Senders,
    batch: Box<Batch>,
}

/// Serves until no client is left and every farewell has been said.
pub fn run(fabric: &str, listener: &OwnedFd) {
    let mut keeper = Keeper {
        name: super::socket_name(fabric),
        clients: Vec::new(),
        groups: HashMap::new(),
        recovering_until: Time::default(),
        held: Vec::new(),
        farewells: VecDeque::new(),
        senders: Senders::default(),
        batch: Batch::new(),
    };
    let mut inbox = Inbox::new();
    loop {
        keeper.accept(listener);
        keeper.hear_clients();
        keeper.open_ports();
        keeper.route_mads(&mut inbox);
        keeper.say_farewells();
        if keeper.clients.is_empty() && keeper.farewells.is_empty() {
            return;
        }
        keeper.wait(listener);
    }
}

impl Keeper {
    fn wait(&self, listener: &OwnedFd) {
        let sockets = self
            .clients
            .iter()
            .map(|client| &client.socket)
            .chain(self.groups.values().map(Group::management));
        let fds = sockets.map(AsFd::as_fd).chain([listener.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let busy = !self.held.is_empty()
            || !self.farewells.is_empty()
            || self.clients.iter().any(|client| !client.asked.is_empty());
        let _ = os::sched::idle(busy.then_some(TICK), |timeout| poll(&mut fds, timeout));
    }

    fn accept(&mut self, listener: &OwnedFd) {
        while let Ok(socket) = unix::accept(listener) {
            if unix::is_own_user(&socket) {
                let (bindings, asked, listeners, farewells) = Default::default();
                self.clients.push(Client {
                    socket,
                    slot: 0,
                    bindings,
                    asked,
                    listeners,
                    farewells,
                    pending: None,
                    gone: false,
                });
            }
        }
    }

    /// Reads all that the clients have said, and sees off those that are gone.
    fn hear_clients(&mut self) {
        let mut clients = std::mem::take(&mut self.clients);
        let mut buffer = [0; Message::BUFFER_LEN];
        for client in &mut clients {
            while !client.gone {
                match unix::receive(&client.socket, &mut buffer, RecvFlags::empty()) {
                    Err(Errno::AGAIN) => break,
                    // A client that dies with our messages unread resets first; its own follow.
                    Err(Errno::CONNRESET | Errno::INTR) => {}
                    Ok((len @ 1.., fds)) => self.hear(client, Message::parse(&buffer[..len]), fds),
                    _ => client.gone = true,
                }
            }
        }
        let now = os::now();
        for client in clients.extract_if(.., |client| client.gone) {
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

    fn hear(&mut self, client: &mut Client, message: Option<Message>, mut fds: Vec<Fd>) {
        match message {
            Some(Message::Hello { slot }) => (client.slot, client.pending) = (slot, fds.pop()),
            Some(Message::Open(binding)) => client.asked.push((binding, os::now())),
            Some(Message::Adopt(binding)) => {
                client.bindings.insert(binding);
                if !self.groups.contains_key(&binding)
                    && let Some(Ok(group)) = fds.pop().map(Group::adopt)
                {
                    self.groups.insert(binding, group);
                    self.recovering_until = os::now() + ORPHAN_PATIENCE;
                }
            }
            Some(Message::Listen(listener)) => drop(client.listeners.insert(listener)),
            Some(Message::Unlisten(listener)) => drop(client.listeners.remove(&listener)),
            Some(Message::Farewell(id, place, letter)) => {
                let letters = client.farewells.entry(id).or_default();
                letters.truncate(place.into());
                letters.push(letter);
            }
            Some(Message::NoFarewell(id)) => drop(client.farewells.remove(&id)),
            _ => client.gone = true,
        }
    }

    fn open_ports(&mut self) {
        let now = os::now();
        for client in &mut self.clients {
            for (binding, since) in std::mem::take(&mut client.asked) {
                let (error, patience) = match share(&self.name, &mut self.groups, client, binding) {
                    Ok(()) => continue,
                    Err(Obstacle::Orphaned) => (libc::EADDRINUSE, ORPHAN_PATIENCE),
                    Err(Obstacle::Other(error)) => {
                        match error.raw_os_error().unwrap_or(libc::EIO) {
                            libc::EADDRINUSE => (libc::EADDRINUSE, TAKEN_PATIENCE),
                            error => (error, Duration::ZERO),
                        }
                    }
                };
                if now - since < patience {
                    client.asked.push((binding, since));
                } else {
                    let _ = client.tell(&Message::Refused(binding, error), &[]);
                }
            }
        }
    }

    fn route_mads(&mut self, inbox: &mut Inbox) {
        let mut letters = Vec::new();
        for (&binding, group) in &self.groups {
            let mut dropped = [0; Discard::ALL.len()];
            inbox.fill(group.management(), &binding);
            for arrival in inbox.arrivals() {
                let is_of_cm =
                    |mad: &&[u8; _]| Mad::parse(*mad).and_then(|it| it.message()).is_ok();
                let check = |mad| Some(mad).filter(is_of_cm).ok_or(Discard::Malformed);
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
                    let _ = client.tell(&Message::Dropped { reason, count }, &[]);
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
        let Ok((mad, message)) = Mad::parse(&letter.mad).and_then(|mad| Ok((mad, mad.message()?)))
        else {
            return;
        };
        let here = || self.clients.iter().filter(|client| client.bindings.contains(&letter.local));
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
        addressees.iter().for_each(|client| _ = client.tell(&forwarded, &[]));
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

/// Gives `client` its socket on `binding`, opening the port if need be.
fn share(
    name: &str,
    groups: &mut HashMap<Binding, Group>,
    client: &mut Client,
    binding: Binding,
) -> Result<(), Obstacle> {
    let group = match groups.entry(binding) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(Group::create(name, &binding)?),
    };
    client
        .tell(&Message::Opened(binding), &group.share(&binding, client.slot)?.map(AsFd::as_fd))?;
    client.bindings.insert(binding);
    Ok(())
}
