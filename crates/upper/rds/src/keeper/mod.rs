//! The keeper of RDS: the process that has the ports and the connections, as the kernel would.
//!
//! It is one thread that never waits for a peer. It ends soon after its last client. All that a
//! successor needs is in its [`journal`], which the clients keep alive through the [`store`].

mod arrival;
mod binding;
mod connection;
mod flow;
mod journal;
mod local_address;
mod message;
mod port;
mod rdma_link;
mod routing;
mod serve;
mod silent;
mod store;
mod succession;
mod task;
mod tcp_input;
mod tcp_link;

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::mem::ManuallyDrop;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use slab::Slab;
use softverbs::ProtectionDomain;
use softverbs::keeper::{Channel, Keeper as Launcher, Listener};
use softverbs_os::mapping::Mapping;
use softverbs_os::wait::{EventFd, Poller, Spin, ready_now};
use softverbs_os::{Fd, keeper_constructor, random, unix};

use self::binding::keeper_name;
use self::connection::{Connection, Ends, PeerMap};
use self::journal::Journal;
use self::local_address::{Adapter, LocalAddress};
use self::port::Port;
use self::serve::{Client, Region};
use self::store::FdStore;
use crate::shared::{PendingSlots, create_mapping};
use crate::{Counters, Result, Transport, errno, program_memory};

/// How long it outlives its last client, which lets its last acknowledgements leave.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the messages of a closed socket are still tried.
const LINGER: Duration = Duration::from_secs(5);
/// How often it retries what no event announces, while there is any such thing.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// How long it looks for more from sockets that send one thing after another, which spares them the
/// doorbell.
const SPIN: Spin = Spin::yielding(50);

// SAFETY: the constructor below enters it.
static LAUNCHER: Launcher = unsafe { Launcher::new("rds/2", run) };
keeper_constructor!(LAUNCHER, "00102");

pub fn connect() -> io::Result<Channel> {
    // Keeps the constructor in a program that is linked statically.
    std::hint::black_box(&CONSTRUCTOR);
    LAUNCHER.connect()
}

/// Connects to a keeper that a socket is already attached to, if that still lives. Unlike
/// [`connect`], it works after a change of user, as the keeper's `store` shows who may come.
pub fn connect_to(id: u64, store: BorrowedFd<'_>) -> Option<Channel> {
    let socket = unix::connect(&keeper_name(id)).ok()?;
    let (channel, owner) = (Channel::from(socket), rustix::fs::fstat(store).ok()?.st_uid);
    // Anybody can take the name of a keeper that has died.
    (channel.user().ok()? == owner).then_some(channel)
}

pub fn settings_hash() -> u64 {
    let mut hasher = DefaultHasher::new();
    Launcher::settings().hash(&mut hasher);
    hasher.finish()
}

pub fn has_hung_up(descriptor: impl AsFd) -> bool {
    ready_now(descriptor, PollFlags::empty()).contains(PollFlags::HUP)
}

fn run(user_listener: Listener) {
    let Ok(mut keeper) = Keeper::new(user_listener) else { return };
    while keeper.turn() {}
    if keeper.is_done {
        // Its successor finds all as if it had been killed, and finds the name free before any
        // client is hung up on.
        // SAFETY: the rest is never dropped or used.
        drop(unsafe { std::ptr::read(&ManuallyDrop::new(keeper).user_listener) });
    }
}

/// What a descriptor is watched for.
#[derive(Clone, Copy)]
enum Source {
    /// A descriptor that only ends the wait, since each turn polls its owner anyway.
    Routine,
    Doorbell,
    Listener,
    /// A listener or the events of a device.
    Network,
    Client,
    Port,
    Stream,
}

/// The keeper's epoll set. Each token holds a [`Source`] and the index of the object.
struct Sources(Poller);

impl Sources {
    fn add(&self, descriptor: impl AsFd, source: Source, index: usize) -> Result<()> {
        let events = match source {
            Source::Port => EventFlags::HUP,
            Source::Stream => EventFlags::IN | EventFlags::OUT | EventFlags::ET,
            _ => EventFlags::IN,
        };
        self.0.add(descriptor, (index as u64) << 8 | source as u64, events)
    }

    fn remove(&self, descriptor: impl AsFd) {
        self.0.remove(descriptor);
    }

    fn wait(&self, until: Option<Instant>) -> impl Iterator<Item = (Source, usize)> + use<> {
        use Source::*;
        // Whole milliseconds are all that older kernels take.
        let millis =
            |at: Instant| at.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        let limit = until.map(|at| Duration::from_millis(millis(at) as u64));
        self.0.wait(limit).unwrap_or_default().into_iter().map(|token| {
            let data = token as usize;
            ([Routine, Doorbell, Listener, Network, Client, Port, Stream][data & 0xff], data >> 8)
        })
    }
}

/// The state that outlives a keeper.
struct State {
    journal: Rc<Journal>,
    store: Rc<FdStore>,
}

struct Keeper {
    user_listener: Listener,
    /// A random number that tells it from other keepers.
    id: u64,
    /// Listens under the keeper's id, for [`connect_to`].
    listener: Fd,
    started: Instant,
    /// `None` until the first client is served.
    state: Option<State>,
    /// Whether it has looked for the store in other processes.
    has_searched: bool,
    poller: Sources,
    pending: (Mapping<PendingSlots>, Fd),
    doorbell: EventFd,
    /// Its domain on the fabric by which it reaches programs' memory.
    private: OnceCell<ProtectionDomain>,
    clients: HashMap<usize, Client>,
    last_client: usize,
    ports: Slab<Rc<Port>>,
    /// How many ports have not been attached since the last keeper died.
    detached_ports: usize,
    /// Closed sockets that may still have messages queued, each with when those are given up.
    orphans: VecDeque<(Instant, Weak<Port>)>,
    /// Each of these is closed, which wakes a sender, when a port has stopped being congested.
    congestion_waiters: Vec<Fd>,
    /// The sockets for whose messages the journal has had no room, by serial number.
    starved: HashMap<u64, Rc<Port>>,
    /// The addresses at which the last keeper listened, and this one does not yet.
    lost_listeners: HashSet<(SocketAddr, Transport)>,
    /// When the starved sockets, the lost listeners and the detached ports are next retried.
    next_retry: Option<Instant>,
    laddrs: HashMap<IpAddr, Rc<LocalAddress>>,
    adapters: Vec<Rc<Adapter>>,
    regions: HashMap<(IpAddr, u32), Region>,
    /// None is ever removed, because it knows which messages have arrived.
    connections: Vec<Connection>,
    by_ends: HashMap<Ends, usize>,
    /// The connections that have something to do or to wait for.
    active: BTreeSet<usize>,
    peer_maps: HashMap<IpAddr, Rc<PeerMap>>,
    counters: Counters,
    /// What `softverbs status` shows.
    status: Arc<Mutex<String>>,
    last_needed: Instant,
    /// When it last had work from a socket, and whether that followed closely on earlier work.
    last_served: (Instant, bool),
    is_done: bool,
}

impl Keeper {
    fn new(user_listener: Listener) -> Result<Self> {
        let (poller, doorbell) = (Sources(Poller::new()?), EventFd::new()?);
        poller.add(&user_listener, Source::Listener, 0)?;
        poller.add(&doorbell, Source::Doorbell, 0)?;
        // A keeper that is a fork would repeat the numbers of `fastrand`.
        let id = random() | 1;
        let listener = unix::listen(&keeper_name(id))?;
        poller.add(&listener, Source::Listener, 0)?;
        Ok(Self {
            user_listener,
            id,
            listener,
            started: Instant::now(),
            state: None,
            has_searched: false,
            poller,
            pending: create_mapping()?,
            doorbell,
            private: OnceCell::new(),
            clients: HashMap::new(),
            // A socket's outbox may hold the numbers of an earlier keeper's clients.
            last_client: (id >> 9) as usize,
            ports: Slab::new(),
            detached_ports: 0,
            orphans: VecDeque::new(),
            congestion_waiters: Vec::new(),
            starved: HashMap::new(),
            lost_listeners: HashSet::new(),
            next_retry: None,
            laddrs: HashMap::new(),
            adapters: Vec::new(),
            regions: HashMap::new(),
            connections: Vec::new(),
            by_ends: HashMap::new(),
            active: BTreeSet::new(),
            peer_maps: HashMap::new(),
            counters: Counters::default(),
            status: Arc::new(Mutex::new("[]".into())),
            last_needed: Instant::now(),
            last_served: (Instant::now(), false),
            is_done: false,
        })
    }

    fn state(&self) -> Result<&State> {
        self.state.as_ref().ok_or(Errno::PROTO)
    }

    fn private_domain(&self) -> Result<ProtectionDomain> {
        if let Some(domain) = self.private.get() {
            return Ok(domain.clone());
        }
        let domain = program_memory::private_domain(self.id).map_err(errno)?;
        Ok(self.private.get_or_init(|| domain).clone())
    }

    /// Does all that can be done, and then waits for more. Returns false when it is time to end.
    fn turn(&mut self) -> bool {
        self.retry_if_due();
        let has_served = self.serve_pending();
        let is_behind = self.poll_adapters();
        let due = self.advance_connections();
        let now = Instant::now();
        self.expire_orphans(now);
        self.plan_retry(now);
        let is_needed =
            !self.clients.is_empty() || !self.ports.is_empty() || !self.orphans.is_empty();
        if !is_needed && now >= self.last_needed + IDLE_TIMEOUT {
            return false;
        }
        let spins = self.spins(has_served, now);
        self.pending.0.is_asleep.store(!spins, SeqCst);
        let deadlines = [
            due,
            self.next_retry,
            (is_behind || spins || self.pending.0.is_any()).then_some(now),
            self.orphans.front().map(|&(at, _)| at),
            (!is_needed).then_some(self.last_needed + IDLE_TIMEOUT),
        ];
        let ready = self.poller.wait(deadlines.into_iter().flatten().min());
        self.pending.0.is_asleep.store(false, SeqCst);
        if is_needed {
            self.last_needed = Instant::now();
        }
        for (source, index) in ready {
            match source {
                _ if self.is_done => break,
                Source::Routine => {}
                Source::Doorbell => self.doorbell.clear(),
                Source::Listener => self.admit_clients(),
                Source::Network => self.on_network(),
                Source::Client => self.on_client(index),
                Source::Port => self.close_if_hung_up(index),
                Source::Stream => {
                    self.connections[index].on_stream_event();
                    self.active.insert(index);
                }
            }
        }
        !self.is_done
    }

    fn spins(&mut self, has_served: bool, now: Instant) -> bool {
        let (served_at, is_stream) = self.last_served;
        if has_served {
            self.last_served = (now, SPIN.allows(now - served_at));
            return self.last_served.1;
        }
        is_stream && SPIN.again(now - served_at)
    }

    fn retry_if_due(&mut self) {
        if self.next_retry.take_if(|at| *at <= Instant::now()).is_none() {
            return;
        }
        self.close_hung_up_among(|port| port.attached().is_none());
        self.listen_again();
        std::mem::take(&mut self.starved).values().for_each(|port| self.collect_all(port));
        self.state.as_ref().inspect(|state| state.journal.trim());
    }

    fn plan_retry(&mut self, now: Instant) {
        let Some(State { journal, store }) = &self.state else { return };
        let is_needed = store.prune().is_err()
            || journal.is_untrimmed()
            || self.detached_ports > 0
            || !self.starved.is_empty()
            || !self.lost_listeners.is_empty();
        if is_needed {
            self.next_retry.get_or_insert(now + RETRY_INTERVAL);
        }
    }

    fn expire_orphans(&mut self, now: Instant) {
        self.orphans.retain(|(_, port)| port.strong_count() > 0);
        while let Some((_, port)) = self.orphans.pop_front_if(|(at, _)| *at <= now) {
            self.withdraw(|_, claim| std::ptr::eq(Rc::as_ptr(&claim.port), port.as_ptr()));
            self.starved.retain(|_, starved| !std::ptr::eq(Rc::as_ptr(starved), port.as_ptr()));
        }
    }
}
