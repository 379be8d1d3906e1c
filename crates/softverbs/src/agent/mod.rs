//! The thread of an open device that answers the connection manager and gathers events.
//!
//! Both back ends leave it to the program to take a handshake through its steps, and to flush a
//! queue pair when its peer disconnects. Doing that here means that a program which only waits for
//! completions still learns of the end. The thread is never on the data path.

mod connection;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use softverbs_engine::EventQueue;
use softverbs_engine::cm::{ConnParam, EventKind, PathEnds};
use softverbs_os::wait::{Deadline, EventFd};
use softverbs_os::{Epoch, Worker, lock};

pub use self::connection::CmConnection;
use crate::backend::{self, CmEvent, IdKey, Notice};
use crate::{Error, Event, Peer, Qpn, Result, Target};

const MAX_EVENTS: usize = 1 << 17;
/// Further requests are refused until the program has taken some.
const MAX_REQUESTS: usize = 1 << 16;
/// Some drivers never report the last receive.
const LAST_RECEIVE_TIMEOUT: Duration = Duration::from_millis(100);

/// The requests that wait at a listener: the id of each, and who is asking.
pub type RequestQueue = EventQueue<(backend::Id, Peer)>;

#[derive(Default)]
struct State {
    connections: HashMap<Qpn, CmConnection>,
    owners: HashMap<IdKey, Qpn>,
    /// The time limits of the handshakes under way.
    deadlines: BTreeSet<(Instant, Qpn)>,
    listeners: HashMap<IdKey, Arc<RequestQueue>>,
    /// The queue pairs that have taken their last shared receive.
    drained: BTreeSet<Qpn>,
    /// Waking or dropping one may run any code, so the thread does it without the lock.
    wakers: Vec<Waker>,
    is_stopped: bool,
}

pub struct Agent {
    /// Events are fetched and acted on under this lock, so none is about something that has gone.
    state: Mutex<State>,
    changed: Condvar,
    channel: OnceLock<backend::Channel>,
    pub events: EventQueue<Event>,
    eventfd: EventFd,
    worker: OnceLock<Worker>,
    epoch: Epoch,
    pub device: backend::Device,
}

fn peer(id: &backend::Id, terms: ConnParam, private_data: Vec<u8>) -> Peer {
    let (local_address, address) = id.addresses();
    let (outgoing_reads, incoming_reads) = (terms.depths.outgoing, terms.depths.incoming);
    Peer { address, local_address, private_data, outgoing_reads, incoming_reads }
}

impl Agent {
    pub fn new(device: backend::Device) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            channel: OnceLock::new(),
            events: EventQueue::new().map_err(backend::engine_error)?,
            eventfd: EventFd::new().map_err(Error::os)?,
            worker: OnceLock::new(),
            epoch: Epoch::current(),
            device,
        }))
    }

    /// Whether this is a forked child's copy, which has no thread and whose lock may be held.
    pub fn is_inherited(&self) -> bool {
        self.epoch.is_inherited()
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        if self.is_inherited() {
            return Err(backend::engine_error(softverbs_engine::Error::Inherited));
        }
        Ok(lock(&self.state))
    }

    pub fn start(self: &Arc<Self>) -> Result<()> {
        let _alone = self.state()?;
        if self.worker.get().is_none() {
            let agent = Arc::clone(self);
            let worker = Worker::spawn("softverbs-agent", move || agent.run());
            let _ = self.worker.set(worker.map_err(Error::os)?);
        }
        Ok(())
    }

    /// Returns once the thread has ended.
    pub fn stop(&self) {
        if let Ok(mut state) = self.state() {
            state.is_stopped = true;
            self.eventfd.notify();
        }
        self.worker.get().into_iter().for_each(Worker::join);
    }

    fn run(&self) {
        loop {
            self.eventfd.clear();
            self.gather();
            let mut state = lock(&self.state);
            let (wakers, is_stopped) = (std::mem::take(&mut state.wakers), state.is_stopped);
            let deadline = Deadline(state.deadlines.first().map(|&(at, _)| at));
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
            if is_stopped {
                return;
            }
            let cm = self.channel.get().map_or(self.eventfd.as_fd(), backend::Channel::descriptor);
            deadline.wait_for([self.eventfd.as_fd(), self.device.descriptor(), cm]);
        }
    }

    /// Acts on all that has happened.
    pub fn gather(&self) {
        let Ok(mut state) = self.state() else { return };
        self.gather_notices(&mut state);
        while let Some(event) = self.channel.get().and_then(backend::Channel::try_next) {
            self.on_cm_event(&mut state, event);
        }
        while let Some(&(at, number)) = state.deadlines.first()
            && Deadline(Some(at)).has_passed()
        {
            state.deadlines.remove(&(at, number));
            self.change(&mut state, number, CmConnection::expire);
        }
    }

    fn gather_notices(&self, state: &mut State) {
        while let Some(notice) = self.device.next_notice() {
            match notice {
                Notice::FirstPacket(number) => {
                    self.change(state, number, CmConnection::on_first_packet)
                }
                Notice::Event(event) => {
                    if let Event::LastReceive(number) = event {
                        state.drained.insert(number);
                        self.changed.notify_all();
                    }
                    self.report(event);
                }
            }
        }
    }

    fn report(&self, event: Event) {
        if self.events.len() >= MAX_EVENTS {
            self.events.try_get();
        }
        self.events.push(event);
    }

    fn on_cm_event(&self, state: &mut State, event: CmEvent) {
        let CmEvent { id, kind, private_data, request } = event;
        if let (EventKind::ConnectRequest(terms), Some(request)) = (kind, request) {
            if let Some(requests) = state.listeners.get(&id).filter(|it| it.len() < MAX_REQUESTS) {
                let peer = peer(&request, terms, private_data);
                requests.push((request, peer));
            }
        } else if let Some(&number) = state.owners.get(&id) {
            self.change(state, number, |connection| connection.on_event(kind, private_data));
        }
    }

    /// Takes a connection through one step, and reports the event that this leads to.
    fn change(
        &self,
        state: &mut State,
        number: Qpn,
        step: impl FnOnce(&mut CmConnection) -> Option<Event>,
    ) {
        let Some(connection) = state.connections.get_mut(&number) else { return };
        if let Some(event) = step(connection) {
            let deadline = connection.deadline.take_if(|_| connection.outcome.is_some());
            deadline.map(|at| state.deadlines.remove(&(at, number)));
            if let Event::ConnectFailed(..) = event {
                state.owners.remove(&connection.key);
            }
            self.wake(&mut state.wakers, connection);
            self.report(event);
            self.changed.notify_all();
        }
    }

    fn wake(&self, due: &mut Vec<Waker>, connection: &mut CmConnection) {
        if !connection.wakers.is_empty() {
            due.append(&mut connection.wakers);
            self.eventfd.notify();
        }
    }

    /// The state, with the thread running and watching the connection manager.
    fn with_channel(self: &Arc<Self>) -> Result<(MutexGuard<'_, State>, &backend::Channel)> {
        self.start()?;
        let state = self.state()?;
        if let Some(channel) = self.channel.get() {
            return Ok((state, channel));
        }
        let channel = self.device.create_channel()?;
        let channel = self.channel.get_or_init(|| channel);
        self.eventfd.notify();
        Ok((state, channel))
    }

    pub fn listen(
        self: &Arc<Self>,
        at: Target,
        is_v6_only: bool,
    ) -> Result<(backend::Id, Arc<RequestQueue>)> {
        let (mut state, channel) = self.with_channel()?;
        let requests = Arc::new(RequestQueue::new().map_err(backend::engine_error)?);
        let id = channel.listen(at, is_v6_only)?;
        state.listeners.insert(id.key(), requests.clone());
        Ok((id, requests))
    }

    pub fn stop_listening(&self, id: &backend::Id) {
        if let Ok(mut state) = self.state() {
            state.listeners.remove(&id.key());
        }
    }

    /// Has `begin` start the handshake of a queue pair, and looks after the connection from then on.
    pub fn add(
        self: &Arc<Self>,
        qp: &backend::QueuePair,
        begin: impl FnOnce(&backend::Channel) -> Result<CmConnection>,
    ) -> Result<()> {
        let ((mut state, channel), number) = (self.with_channel()?, qp.number());
        if state.connections.contains_key(&number) {
            return Err(Error::invalid("the queue pair has been connected before"));
        }
        let connection = begin(channel)?;
        if let Some(at) = connection.deadline {
            if state.deadlines.first().is_none_or(|&(first, _)| at < first) {
                self.eventfd.notify();
            }
            state.deadlines.insert((at, number));
        }
        state.owners.insert(connection.key, number);
        state.connections.insert(number, connection);
        Ok(())
    }

    /// `None` if no connection manager can do this for the queue pair.
    pub fn load_alternate_path(&self, number: Qpn, ends: PathEnds) -> Option<Result<()>> {
        self.state().ok()?.connections.get(&number)?.load_alternate_path(ends)
    }

    pub fn knows(&self, number: Qpn) -> bool {
        self.state().is_ok_and(|state| state.connections.contains_key(&number))
    }

    /// `None` while the handshake goes on. `waker` is then woken at its end.
    pub fn outcome(&self, number: Qpn, waker: Option<&Waker>) -> Option<Result<Peer>> {
        self.state().map_or_else(|error| Some(Err(error)), |mut it| it.outcome(number, waker))
    }

    pub fn wait_for_outcome(&self, number: Qpn) -> Result<Peer> {
        let is_open = |state: &mut State| state.outcome(number, None).is_none();
        let mut state = Deadline(None).wait_while(&self.changed, self.state()?, is_open);
        state.outcome(number, None).expect("the wait ends only with an outcome")
    }

    /// Returns whether the queue pair's connection is one of ours.
    pub fn disconnect(&self, number: Qpn) -> bool {
        self.state().is_ok_and(|mut state| {
            self.change(&mut state, number, CmConnection::end);
            state.connections.contains_key(&number)
        })
    }

    /// Has `fail` put a queue pair in the error state, and waits until the completions of all the
    /// shared receives that it took are in their queue.
    pub fn wait_for_last_receive(self: &Arc<Self>, number: Qpn, fail: impl FnOnce() -> Result<()>) {
        if fail().is_err() {
            return;
        }
        self.gather();
        let is_draining = |state: &mut State| !state.drained.contains(&number);
        if self.state().is_ok_and(|mut state| is_draining(&mut state)) && self.start().is_ok() {
            let deadline = Deadline::after(Some(LAST_RECEIVE_TIMEOUT));
            drop(deadline.wait_while(&self.changed, lock(&self.state), is_draining));
        }
    }

    /// Lets go of a queue pair, and has `destroy` end it before anything else can get its number.
    /// The peer is told afterwards, so that it does not take work that we placed for lost.
    pub fn forget<T>(&self, number: Qpn, destroy: impl FnOnce() -> T) -> T {
        let mut state = lock(&self.state);
        let id = state.connections.remove(&number).map(|mut connection| {
            self.wake(&mut state.wakers, &mut connection);
            connection.deadline.map(|at| state.deadlines.remove(&(at, number)));
            connection.id.is_some().then(|| state.owners.remove(&connection.key));
            connection.id
        });
        let destroyed = destroy();
        state.drained.remove(&number);
        self.events.extract(|event| event.queue_pair() == Some(number));
        drop((state, id));
        destroyed
    }
}

impl State {
    fn outcome(&mut self, number: Qpn, waker: Option<&Waker>) -> Option<Result<Peer>> {
        let Some(connection) = self.connections.get_mut(&number) else {
            return Some(Err(Error::invalid("the queue pair has not begun to connect")));
        };
        if let Some(waker) = waker.filter(|_| connection.outcome.is_none())
            && !connection.wakers.iter().any(|known| known.will_wake(waker))
        {
            connection.wakers.push(waker.clone());
        }
        connection.outcome.clone()
    }
}
