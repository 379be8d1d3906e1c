//! The keeper's own loop.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use softverbs_os::{self as os, Fd, unix, wait};
use softverbs_proto::cm::Slot;
use softverbs_proto::ib::flow::standing_window;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad, Presence, VendorContent, VendorMessage};
use softverbs_wire::roce::DEFAULT_HOP_LIMIT;

use super::admission::Admission;
use super::cm::{self, Addressee};
use super::group::{Group, GroupError};
use super::message::{AddressedMad, Listener, Message};
use super::succession::Succession;
use crate::udp::{Binding, InboundBatch, OutboundBatch, PendingResponses, Senders, receive_buffer};
use crate::{mad, names};

/// How often things that wait are looked at.
const TICK: Duration = Duration::from_millis(10);
/// A port that someone else holds may be about to close, as when one job follows another.
const TAKEN_TIMEOUT: Duration = Duration::from_millis(100);
/// How long the clients of a killed keeper get to come back.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a request waits for its listener. An adapter takes milliseconds to set a client up, and
/// programs rely on it: perftest tells its client to connect, and only then listens. This is
/// [`Leniency::LateListener`](softverbs_report::explain::Leniency).
const LISTENER_TIMEOUT: Duration = Duration::from_millis(250);
/// How long we wait for a program that has changed its user to open its device afresh. It could not
/// start a keeper that serves our user too.
const REOPEN_TIMEOUT: Duration = Duration::from_secs(1);
/// A client gets no further socket while its unread messages take this much of the kernel's memory,
/// since each counts as a descriptor in flight.
const MAX_UNREAD_BYTES: usize = 8 << 10;
const MAX_HELD: usize = 1024;
/// The MADs that are kept for a client that does not read. It could not have so many connections.
const MAX_UNDELIVERED: usize = 1 << 18;
/// How many batches are read from QP 1's socket before anything else is done.
const BATCHES_PER_TURN: usize = 512;
/// Nobody listens for the answer to an exit MAD, so it is simply sent several times.
const EXIT_MAD_REPEATS: u32 = 4;
const EXIT_MAD_INTERVAL: Duration = Duration::from_millis(100);
/// Exit MADs in one tick, which a peer's socket can take.
const EXIT_MADS_PER_TICK: usize = 128;

pub(super) struct Client {
    pub socket: Fd,
    pub slot: u8,
    pub bindings: HashSet<Binding>,
    /// Ports that it has asked for and we could not open yet, with when it asked. There is no time
    /// for one that it reopens.
    pub asked: Vec<(Binding, Option<Time>)>,
    pub listeners: HashSet<Listener>,
    pub exit_mads: HashMap<CommId, Vec<AddressedMad>>,
    /// The MADs that its connection has had no room for.
    pub undelivered: VecDeque<AddressedMad>,
    pub pending: Option<Fd>,
    pub has_launched: bool,
    pub is_strict: bool,
    /// It has been asked to start our successor, or is one.
    pub is_asked_to_launch: bool,
    pub is_successor: bool,
    pub gone: bool,
}

impl Client {
    pub fn new(socket: Fd) -> Self {
        let (bindings, asked, listeners, exit_mads, undelivered, pending) = Default::default();
        Self {
            socket,
            slot: 0,
            bindings,
            asked,
            listeners,
            exit_mads,
            undelivered,
            pending,
            has_launched: false,
            is_strict: false,
            is_asked_to_launch: false,
            is_successor: false,
            gone: false,
        }
    }

    /// Fails if the client's connection is full.
    pub fn tell(&self, message: &Message, fd: Option<&Fd>) -> rustix::io::Result<()> {
        message.send(&self.socket, fd)
    }

    /// Keeps a MAD for [`Self::deliver`].
    fn add_mad(&mut self, addressed: &AddressedMad) {
        if self.undelivered.len() < MAX_UNDELIVERED {
            self.undelivered.push_back(addressed.clone());
        }
    }

    fn deliver(&mut self) {
        while let Some(addressed) = self.undelivered.front()
            && self.tell(&Message::Mad(addressed.clone()), None) != Err(Errno::AGAIN)
        {
            self.undelivered.pop_front();
        }
    }
}

#[derive(Default)]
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
    held: Vec<(Time, AddressedMad)>,
    /// Each with when it is due and how often it has been sent, earliest first.
    exit_mads: VecDeque<(Time, u32, AddressedMad)>,
    senders: Senders,
    /// One of them has had no room.
    holds_packets: bool,
    batch: OutboundBatch,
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

/// The MAD in a packet for QP 1, if it is one that we can act on.
fn known_mad(packet: &[u8]) -> Result<&[u8; mad::MAD_LEN], Discard> {
    let bytes = mad::parse(packet, Qpn::GSI)?;
    let is_known = |mad: &Mad| mad.message().is_ok() || mad.vendor_message().is_some();
    if Mad::parse(bytes).is_ok_and(is_known) { Ok(bytes) } else { Err(Discard::Malformed) }
}

/// Clients may give up their privileges, and some capabilities lift the limit on descriptors in
/// flight, which a group's store must heed.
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
        Self { name: names::own_keeper(fabric), ..Self::default() }
    }

    /// Serves until no client is left and every exit MAD has been sent, or a successor has come.
    fn serve(&mut self) {
        let mut inbound = InboundBatch::default();
        loop {
            self.accept();
            self.hear_clients();
            self.open_ports();
            self.route_mads(&mut inbound);
            self.clients.iter_mut().for_each(Client::deliver);
            self.send_exit_mads();
            self.holds_packets = self.senders.send_held();
            self.succession.seek(&mut self.clients);
            let has_said_all = self.exit_mads.is_empty() && os::now() >= self.stays_until;
            if self.clients.is_empty() && has_said_all || !self.is_busy() && self.hand_over() {
                return;
            }
            self.wait();
        }
    }

    /// Whether anything waits for its time.
    fn is_busy(&self) -> bool {
        self.clients.is_empty()
            || self.holds_packets
            || !self.held.is_empty()
            || !self.exit_mads.is_empty()
            || self.clients.iter().any(|client| !client.asked.is_empty())
    }

    fn wait(&self) {
        let clients = self.clients.iter().map(|client| {
            let room =
                if client.undelivered.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
            PollFd::new(&client.socket, PollFlags::IN | room)
        });
        let groups = self.groups.values().map(Group::management);
        let others =
            groups.chain(self.admission.sockets()).map(|it| PollFd::new(it, PollFlags::IN));
        let mut fds: Vec<_> = clients.chain(others).collect();
        let timeout = if self.is_busy() { Some(TICK) } else { self.succession.time_left() };
        let _ = os::sched::idle(timeout, |timeout| poll(&mut fds, timeout));
    }

    fn accept(&mut self) {
        for (socket, hello) in self.admission.admit() {
            let mut client = Client::new(socket);
            hello.into_iter().for_each(|(message, fd)| self.take_message(&mut client, message, fd));
            self.clients.push(client);
        }
    }

    /// Reads all that the clients have said, and sees off those that are gone.
    fn hear_clients(&mut self) {
        let mut clients = std::mem::take(&mut self.clients);
        for client in &mut clients {
            while !client.gone {
                match Message::receive(&client.socket) {
                    Ok((message, fd)) => self.take_message(client, message, fd),
                    Err(Errno::AGAIN) => break,
                    Err(_) => client.gone = true,
                }
            }
        }
        let now = os::now();
        for client in clients.extract_if(.., |client| client.gone) {
            self.succession.note_departure();
            if self.admission.has_alias() {
                self.stays_until = now + REOPEN_TIMEOUT;
            }
            if let Some(file) = &client.pending {
                PendingResponses::send_left(file, &self.senders, &mut self.batch);
            }
            for (place, addressed) in client.exit_mads.into_values().flat_map(|all| (0..).zip(all))
            {
                // By another path than the QP's, it could overtake the last ACK.
                match place {
                    0 => self.exit_mads.push_front((now, 0, addressed)),
                    _ => self.exit_mads.push_back((now + EXIT_MAD_INTERVAL, 1, addressed)),
                }
            }
        }
        // A port that nobody uses is given up at once, for another fabric or the kernel to take.
        self.groups
            .retain(|binding, _| clients.iter().any(|client| client.bindings.contains(binding)));
        self.clients = clients;
    }

    pub fn take_message(&mut self, client: &mut Client, message: Message, fd: Option<Fd>) {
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
                self.recovering_until = os::now() + ORPHAN_TIMEOUT;
            }
            Message::Adopt(binding) => {
                client.bindings.insert(binding);
                if !self.groups.contains_key(&binding)
                    && let Some(Ok(group)) = fd.map(Group::adopt)
                {
                    self.groups.insert(binding, group);
                    self.recovering_until = os::now() + ORPHAN_TIMEOUT;
                }
            }
            Message::Listen(listener) => {
                client.listeners.insert(listener);
                if self.holds_request_for(&listener) && os::now() >= self.recovering_until {
                    let _ = client.tell(&Message::ListenedLate, None);
                }
            }
            Message::Unlisten(listener) => drop(client.listeners.remove(&listener)),
            Message::ExitMad(id, place, addressed) => {
                let mads = client.exit_mads.entry(id).or_default();
                mads.truncate(place.into());
                mads.push(addressed);
            }
            Message::NoExitMads(id) => drop(client.exit_mads.remove(&id)),
            Message::Alias => fd.into_iter().for_each(|it| self.admission.add_listener(it)),
            // Our predecessor had not delivered it.
            Message::Mad(addressed) => client.add_mad(&addressed),
            Message::Launched => client.has_launched = true,
            Message::Strict => client.is_strict = true,
            _ => client.gone = true,
        }
    }

    fn open_ports(&mut self) {
        let now = os::now();
        let taken_patience =
            if now < self.recovering_until { ORPHAN_TIMEOUT } else { TAKEN_TIMEOUT };
        for index in 0..self.clients.len() {
            for (binding, since) in std::mem::take(&mut self.clients[index].asked) {
                let client = &mut self.clients[index];
                if os::unread_by_peer(&client.socket) >= MAX_UNREAD_BYTES {
                    client.asked.push((binding, since));
                    continue;
                }
                let (error, patience) = match self.share(index, binding) {
                    Ok(()) => continue,
                    Err(GroupError::Orphaned) => (libc::EADDRINUSE, ORPHAN_TIMEOUT),
                    Err(GroupError::Other(error)) => {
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
    fn share(&mut self, index: usize, binding: Binding) -> Result<(), GroupError> {
        let group = match self.groups.entry(binding) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Group::create(&self.name, &binding)?),
        };
        let (client, was_stored) = (&mut self.clients[index], group.stored > 0);
        client.tell(&Message::Opened(binding), Some(group.share(&binding, client.slot)?))?;
        client.bindings.insert(binding);
        if group.stored > 0 {
            let unaware = if was_stored { &self.clients[index..=index] } else { &self.clients };
            for member in unaware.iter().filter(|client| client.bindings.contains(&binding)) {
                let _ = member.tell(&Message::Stored(binding), Some(&group.store));
            }
        }
        Ok(())
    }

    /// The clients that have a socket on `binding`.
    fn members(&self, binding: Binding) -> impl Iterator<Item = &Client> {
        self.clients.iter().filter(move |client| client.bindings.contains(&binding))
    }

    fn route_mads(&mut self, inbound: &mut InboundBatch) {
        let mut mads = Vec::new();
        for (&binding, group) in &self.groups {
            let mut dropped = [0; Discard::ALL.len()];
            for _ in 0..BATCHES_PER_TURN {
                if !inbound.fill(group.management(), &binding) {
                    break;
                }
                for arrival in inbound.arrivals() {
                    let remote = arrival.envelope.source;
                    match arrival.packet.and_then(known_mad) {
                        Ok(&mad) => mads.push(AddressedMad { local: binding, remote, mad }),
                        Err(reason) => dropped[reason as usize] += 1,
                    }
                }
            }
            for (reason, count) in (0..).zip(dropped).filter(|&(_, count)| count > 0) {
                for client in self.members(binding) {
                    let _ = client.tell(&Message::Dropped { reason, count }, None);
                }
            }
        }
        if !mads.is_empty() {
            // A listener that began before these were sent must be known before they are routed.
            self.hear_clients();
        }
        let give_up = self.recovering_until.max(os::now() + LISTENER_TIMEOUT);
        let new = mads.into_iter().map(|addressed| (give_up, addressed));
        for (give_up, addressed) in std::mem::take(&mut self.held).into_iter().chain(new) {
            self.route(give_up, addressed);
        }
    }

    fn route(&mut self, give_up: Time, addressed: AddressedMad) {
        let Ok(mad) = Mad::parse(&addressed.mad) else { return };
        if let Some(message) = mad.vendor_message() {
            return self.take_vendor_message(&addressed, mad.transaction_id(), message);
        }
        let Ok(message) = mad.message() else { return };
        let addressee = cm::addressee(mad, &message, addressed.local.gid);
        let is_delivered = match &addressee {
            Addressee::Listeners(wanted) => wanted
                .iter()
                .any(|listener| self.forward(&addressed, 1, |it| it.listeners.contains(listener))),
            Addressee::Connection(id) => {
                self.forward(&addressed, usize::MAX, |it| u32::from(it.slot) == id.0 >> 24)
            }
            Addressee::AnyListener => {
                self.forward(&addressed, usize::MAX, |it| !it.listeners.is_empty())
            }
        };
        if is_delivered {
            return;
        }
        let now = os::now();
        let is_lenient = !self.clients.iter().any(|client| client.is_strict);
        let may_come = (is_lenient && matches!(addressee, Addressee::Listeners(_)))
            || now < self.recovering_until;
        if may_come && now < give_up && self.held.len() < MAX_HELD {
            self.held.push((give_up, addressed));
        } else if let Some(answer) = cm::answer_for_nobody(mad.transaction_id(), &message) {
            self.send(&AddressedMad { mad: *answer.bytes(), ..addressed }, Qpn::GSI);
        }
    }

    fn holds_request_for(&self, listener: &Listener) -> bool {
        self.held.iter().any(|(_, AddressedMad { local, mad, .. })| {
            let Ok(mad) = Mad::parse(mad) else { return false };
            let addressee = mad.message().map(|message| cm::addressee(mad, &message, local.gid));
            matches!(addressee, Ok(Addressee::Listeners(wanted)) if wanted.contains(listener))
        })
    }

    /// Gives a MAD to at most `max` of its port's clients that `picks`. Returns whether there were any.
    fn forward(
        &mut self,
        addressed: &AddressedMad,
        max: usize,
        picks: impl Fn(&Client) -> bool,
    ) -> bool {
        let members = self.clients.iter_mut().filter(|it| it.bindings.contains(&addressed.local));
        members.filter(|it| picks(it)).take(max).map(|it| it.add_mad(addressed)).count() > 0
    }

    fn take_vendor_message(&mut self, addressed: &AddressedMad, id: u64, message: VendorMessage) {
        let is_addressee = |client: &Client| client.slot == message.addressee;
        if message.content == VendorContent::Exit {
            self.forward(addressed, 1, is_addressee);
        } else if message.content == VendorContent::Query
            && self.members(addressed.local).any(is_addressee)
            && let Some(asker) = Slot::new(message.sender)
            && let Some(group) = self.groups.get(&addressed.local)
            && let Some(socket) = group.socket_of(message.addressee)
        {
            let content = VendorContent::Presence(Presence {
                has_unread: !wait::ready_now(socket, PollFlags::IN).is_empty(),
                standing: standing_window(receive_buffer(socket)),
            });
            let answer =
                VendorMessage { sender: message.addressee, addressee: message.sender, content };
            let mad = *Mad::of_vendor(id, &answer).bytes();
            self.send(&AddressedMad { mad, ..*addressed }, mad::control_qpn(asker));
        }
    }

    fn send_exit_mads(&mut self) {
        let now = os::now();
        let is_due = |(due, ..): &mut (Time, _, _)| *due <= now;
        for _ in 0..EXIT_MADS_PER_TICK {
            let Some((_, said, addressed)) = self.exit_mads.pop_front_if(is_due) else { break };
            self.send(&addressed, Qpn::GSI);
            if said + 1 < EXIT_MAD_REPEATS {
                self.exit_mads.push_back((now + EXIT_MAD_INTERVAL, said + 1, addressed));
            }
        }
    }

    fn send(&mut self, AddressedMad { local, remote, mad }: &AddressedMad, to: Qpn) {
        if let Ok(path) = self.senders.path(*local, local.scope, (*remote, to), DEFAULT_HOP_LIMIT) {
            self.batch.push_mad((&path, None), to, mad);
            self.batch.flush(&path);
        }
    }
}
