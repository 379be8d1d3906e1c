//! The thread of an open device that answers the connection manager and gathers events.
//!
//! Both back ends leave it to the program to take a handshake through its steps, and to flush a
//! queue pair when its peer disconnects. Doing that here means that a program which only waits for
//! completions still learns of the end. The thread is never on the data path.

mod link;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use softverbs_engine::cm::{EventKind, PathEnds, Terms};
use softverbs_engine::{Epoch, EventQueue};
use softverbs_os::wait::Deadline;
use softverbs_os::{Worker, lock};

use self::link::Link;
use crate::backend::{self, CmEvent, IdKey, Notice};
use crate::{ConnectOptions, Error, Event, Peer, Qpn, Result, Target};

const MAX_EVENTS: usize = 1 << 17;
/// Further requests are refused until the program has taken some.
const MAX_ARRIVALS: usize = 1 << 16;
/// Some drivers never report the last receive.
const LAST_RECEIVE_WAIT: Duration = Duration::from_millis(100);

pub struct Arrival {
    pub id: backend::Id,
    pub peer: Peer,
}

pub type Arrivals = EventQueue<Arrival>;

#[derive(Default)]
struct State {
    links: HashMap<Qpn, Link>,
    owners: HashMap<IdKey, Qpn>,
    /// The time limits of the handshakes under way.
    deadlines: BTreeSet<(Instant, Qpn)>,
    listeners: HashMap<IdKey, Arc<Arrivals>>,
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
    kicks: EventQueue<()>,
    worker: OnceLock<Worker>,
    epoch: Epoch,
    pub device: backend::Device,
}

fn peer(id: &backend::Id, terms: Terms, private_data: Vec<u8>) -> Peer {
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
            kicks: EventQueue::new().map_err(backend::engine_error)?,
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
            self.kicks.push(());
        }
        self.worker.get().into_iter().for_each(Worker::join);
    }

    fn run(&self) {
        loop {
            while self.kicks.try_get().is_some() {}
            self.gather();
            let mut state = lock(&self.state);
            let (wakers, is_stopped) = (std::mem::take(&mut state.wakers), state.is_stopped);
            let deadline = Deadline(state.deadlines.first().map(|&(at, _)| at));
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
            if is_stopped {
                return;
            }
            let cm = self.channel.get().map_or(self.kicks.as_fd(), backend::Channel::descriptor);
            deadline.wait_for([self.kicks.as_fd(), self.device.descriptor(), cm]);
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
            self.change(&mut state, number, Link::expire);
        }
    }

    fn gather_notices(&self, state: &mut State) {
        while let Some(notice) = self.device.next_notice() {
            match notice {
                Notice::FirstPacket(number) => self.change(state, number, Link::on_first_packet),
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
            if let Some(arrivals) = state.listeners.get(&id).filter(|it| it.len() < MAX_ARRIVALS) {
                arrivals.push(Arrival { peer: peer(&request, terms, private_data), id: request });
            }
        } else if let Some(&number) = state.owners.get(&id) {
            self.change(state, number, |link| link.on_event(kind, private_data));
        }
    }

    /// Lets a link move on, and passes on the event that this leads to.
    fn change(
        &self,
        state: &mut State,
        number: Qpn,
        step: impl FnOnce(&mut Link) -> Option<Event>,
    ) {
        let Some(link) = state.links.get_mut(&number) else { return };
        if let Some(event) = step(link) {
            let deadline = link.deadline.take_if(|_| link.outcome.is_some());
            deadline.map(|at| state.deadlines.remove(&(at, number)));
            if let Event::ConnectFailed(..) = event {
                state.owners.remove(&link.key);
            }
            self.wake(&mut state.wakers, link);
            self.report(event);
            self.changed.notify_all();
        }
    }

    fn wake(&self, due: &mut Vec<Waker>, link: &mut Link) {
        if !link.wakers.is_empty() {
            due.append(&mut link.wakers);
            self.kicks.push(());
        }
    }

    /// The state, with the thread running and watching the connection manager.
    fn managing(self: &Arc<Self>) -> Result<(MutexGuard<'_, State>, &backend::Channel)> {
        self.start()?;
        let state = self.state()?;
        if let Some(channel) = self.channel.get() {
            return Ok((state, channel));
        }
        let channel = self.device.create_channel()?;
        let channel = self.channel.get_or_init(|| channel);
        self.kicks.push(());
        Ok((state, channel))
    }

    pub fn listen(
        self: &Arc<Self>,
        at: Target,
        is_v6_only: bool,
    ) -> Result<(backend::Id, Arc<Arrivals>)> {
        let (mut state, channel) = self.managing()?;
        let arrivals = Arc::new(Arrivals::new().map_err(backend::engine_error)?);
        let id = match channel {
            backend::Either::Soft(soft) => backend::Either::Soft(soft.listen_for(at, is_v6_only)?),
            backend::Either::System(_) => channel.listen(at)?,
        };
        state.listeners.insert(id.key(), arrivals.clone());
        Ok((id, arrivals))
    }

    pub fn stop_listening(&self, id: &backend::Id) {
        if let Ok(mut state) = self.state() {
            state.listeners.remove(&id.key());
        }
    }

    pub fn connect(
        self: &Arc<Self>,
        qp: &Arc<backend::QueuePair>,
        to: (Target, Option<PathEnds>),
        options: &ConnectOptions,
    ) -> Result<()> {
        self.add(qp, |channel| Link::connect(channel, qp, to, options))
    }

    pub fn accept(
        self: &Arc<Self>,
        qp: &Arc<backend::QueuePair>,
        id: backend::Id,
        peer: Peer,
        options: &ConnectOptions,
    ) -> Result<()> {
        self.add(qp, |_| Link::accept(id, qp, peer, options))
    }

    fn add(
        self: &Arc<Self>,
        qp: &backend::QueuePair,
        begin: impl FnOnce(&backend::Channel) -> Result<Link>,
    ) -> Result<()> {
        let ((mut state, channel), number) = (self.managing()?, qp.number());
        if state.links.contains_key(&number) {
            return Err(Error::invalid("the queue pair has been connected before"));
        }
        let link = begin(channel)?;
        if let Some(at) = link.deadline {
            if state.deadlines.first().is_none_or(|&(first, _)| at < first) {
                self.kicks.push(());
            }
            state.deadlines.insert((at, number));
        }
        state.owners.insert(link.key, number);
        state.links.insert(number, link);
        Ok(())
    }

    /// `None` if no connection manager can do this for the queue pair.
    pub fn load_alternate_path(&self, number: Qpn, ends: PathEnds) -> Option<Result<()>> {
        self.state().ok()?.links.get(&number)?.load_alternate_path(ends)
    }

    pub fn knows(&self, number: Qpn) -> bool {
        self.state().is_ok_and(|state| state.links.contains_key(&number))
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
            self.change(&mut state, number, Link::end);
            state.links.contains_key(&number)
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
            let deadline = Deadline::after(Some(LAST_RECEIVE_WAIT));
            drop(deadline.wait_while(&self.changed, lock(&self.state), is_draining));
        }
    }

    /// Lets go of a queue pair, and has `destroy` end it before anything else can get its number.
    /// The peer is told afterwards, so that it does not take work that we placed for lost.
    pub fn forget<T>(&self, number: Qpn, destroy: impl FnOnce() -> T) -> T {
        let mut state = lock(&self.state);
        let id = state.links.remove(&number).map(|mut link| {
            self.wake(&mut state.wakers, &mut link);
            link.deadline.map(|at| state.deadlines.remove(&(at, number)));
            link.has_id().then(|| state.owners.remove(&link.key));
            link.into_id()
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
        let Some(link) = self.links.get_mut(&number) else {
            return Some(Err(Error::invalid("the queue pair has not begun to connect")));
        };
        if let Some(waker) = waker.filter(|_| link.outcome.is_none())
            && !link.wakers.iter().any(|known| known.will_wake(waker))
        {
            link.wakers.push(waker.clone());
        }
        link.outcome.clone()
    }
}
