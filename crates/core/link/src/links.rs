//! The links of one device, and the thread that serves them.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use softverbs_config::Promote;
use softverbs_memory::MemoryTable;
use softverbs_os::{self as os, Worker, lock, unix, wakes};
use softverbs_proto::time::Time;
use softverbs_report::{Error, Result};
use softverbs_ring::WatchLists;
use softverbs_wire::Gid;

use crate::environment::Environment;
use crate::progress::{self, Attention, Contention, CounterSaver, Served};
use crate::roce::{self, Endpoint, Wire};
use crate::shm::{self, Fabric, LocalMembership};
use crate::tcp::Closings;

pub struct Links {
    pub env: Arc<Environment>,
    pub(crate) memory: Arc<MemoryTable>,
    pub closings: Arc<Closings>,
    pub watched: WatchLists,
    receivers: (Arc<dyn shm::Receiver>, Arc<dyn roce::Receiver>),
    /// The slot that the device had when it was last open, or 0.
    last_slot: Arc<AtomicU8>,
    /// Both links need the device's slot, which it takes with its first QP or connection.
    joined: OnceLock<(Arc<Fabric>, Wire)>,
    joining: Mutex<()>,
    /// The listener for commands, which shows the keeper which user has opened the device.
    control: OnceLock<Arc<dyn AsFd + Send + Sync>>,
    worker: OnceLock<Worker>,
    counter_saver: Arc<CounterSaver>,
    /// The effective uid that the thread last saw.
    user: AtomicU32,
    closed: AtomicBool,
}

/// Has the datagrams of a multicast group brought to this process, until it is dropped.
pub struct Membership {
    _local: LocalMembership,
    _wire: Option<Arc<Endpoint>>,
}

impl Links {
    pub fn new<R: shm::Receiver + roce::Receiver + 'static>(
        env: &Arc<Environment>,
        memory: &Arc<MemoryTable>,
        receiver: &Arc<R>,
        last_slot: &Arc<AtomicU8>,
    ) -> Arc<Self> {
        Arc::new(Self {
            env: Arc::clone(env),
            memory: Arc::clone(memory),
            closings: Closings::new(&env.reactor),
            watched: WatchLists::default(),
            receivers: (Arc::<R>::clone(receiver), Arc::<R>::clone(receiver)),
            last_slot: Arc::clone(last_slot),
            joined: OnceLock::new(),
            joining: Mutex::default(),
            control: OnceLock::new(),
            worker: OnceLock::new(),
            counter_saver: CounterSaver::new(&env.counters, &env.reactor),
            user: os::user().into(),
            closed: AtomicBool::new(false),
        })
    }

    /// Starts the progress thread, which runs until [`Self::close`].
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        os::barrier::register();
        if let Promote::Always | Promote::Random = self.env.settings.promote {
            os::barrier::prefer_light();
        }
        let links = Arc::clone(self);
        let worker = Worker::spawn("softverbs", move || progress::run(&*links))?;
        self.worker.get_or_init(|| worker);
        Ok(())
    }

    pub fn set_control_listener(&self, listener: Arc<dyn AsFd + Send + Sync>) {
        self.control.get_or_init(|| listener);
    }

    /// Claims a slot in the fabric, unless that has been done. The thread must have been started.
    pub fn join(&self) -> Result<(&Arc<Fabric>, &Wire)> {
        let _alone = lock(&self.joining);
        if let Some((fabric, wire)) = self.joined.get() {
            return Ok((fabric, wire));
        }
        let (env, (local, remote)) = (&self.env, &self.receivers);
        let fabric = Fabric::join(env, &self.memory, local, self.last_slot.load(SeqCst))?;
        self.last_slot.store(fabric.slot().get(), SeqCst);
        let wire = Wire::new(env, remote, fabric.slot(), self.control.get());
        env.capture.as_ref().inspect(|capture| capture.announce(fabric.slot()));
        let (fabric, wire) = self.joined.get_or_init(|| (fabric, wire));
        fabric.listen().map(|()| (fabric, wire))
    }

    /// Present once [`Self::join`] has succeeded.
    #[inline]
    pub fn fabric(&self) -> Option<&Arc<Fabric>> {
        self.joined.get().map(|(fabric, _)| fabric)
    }

    /// Present once [`Self::join`] has succeeded.
    #[inline]
    pub fn wire(&self) -> Option<&Wire> {
        self.joined.get().map(|(_, wire)| wire)
    }

    pub fn has_local_peers(&self) -> bool {
        self.fabric().is_some_and(|fabric| fabric.has_peers())
    }

    pub fn join_group(&self, mgid: Gid) -> Result<Membership> {
        let (fabric, wire) = self.join()?;
        let _wire = wire.join_group(mgid)?;
        let _local = LocalMembership::new(fabric, mgid).map_err(Error::os("join a group"))?;
        Ok(Membership { _local, _wire })
    }

    /// Like [`Self::poll`], for a program that polls again and again.
    #[inline]
    pub fn glance(&self) -> bool {
        let Some((fabric, wire)) = self.joined.get() else { return false };
        wire.send_put_off()
            | fabric.poll(Contention::GiveWay)
            | self.watched.glance()
            | self.env.sockets.glance()
    }

    /// Receives what has arrived, and sends what had to wait. Returns whether there was any.
    #[inline]
    pub fn poll(&self) -> bool {
        self.poll_with_sockets(true)
    }

    #[inline]
    fn poll_with_sockets(&self, reads_sockets: bool) -> bool {
        let Some((fabric, wire)) = self.joined.get() else { return false };
        wire.take_over()
            | fabric.poll(Contention::Wait)
            | self.watched.poll()
            | (reads_sockets && self.env.sockets.poll(Contention::Wait))
    }

    /// Acts on all that had arrived before the call, even if another thread has begun to.
    /// No QP may be locked.
    pub fn drain(&self) {
        if let Some((fabric, wire)) = self.joined.get() {
            fabric.drain();
            self.watched.drain();
            wire.drain();
        }
    }

    /// The program will now wait for an event instead of polling.
    pub fn prepare_to_wait(&self) {
        self.wire().inspect(|wire| _ = wire.send_put_off());
        if self.env.attention.note_waiting() && !self.arm() {
            self.poll();
            if !self.arm() {
                self.env.reactor.wake();
            }
        }
    }

    /// Ends the progress thread, once the TCP connections that are closing would lose nothing.
    /// `before_end` runs just before. Returns whether there was a thread.
    pub fn close(&self, before_end: impl FnOnce()) -> bool {
        let Some(worker) = self.worker.get() else { return false };
        if !worker.is_current() {
            self.closings.await_all();
        }
        before_end();
        self.closed.store(true, SeqCst);
        self.env.reactor.wake();
        worker.join();
        true
    }
}

impl Served for Links {
    fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    fn attention(&self) -> &Attention {
        &self.env.attention
    }

    fn now(&self) -> Time {
        os::now()
    }

    fn sleep(&self, timeout: Option<Duration>) {
        self.counter_saver.before_sleep();
        self.env.reactor.wait(timeout);
    }

    fn poll(&self) -> bool {
        wakes::hold(|| self.poll_with_sockets(!self.env.sockets.are_taken()))
    }

    fn poll_busiest(&self) -> u32 {
        wakes::hold(|| self.watched.spin())
    }

    fn program_time(&self) -> Duration {
        os::process::main_thread_time()
    }

    fn is_program_runnable(&self) -> bool {
        os::process::is_main_thread_runnable()
    }

    fn arm(&self) -> bool {
        self.wire().inspect(|wire| _ = wire.take_over());
        self.env.sockets.set_armed(true);
        // A doorbell that is taken meanwhile has its end watched, so those come second.
        self.fabric().is_none_or(|fabric| fabric.arm()) && self.watched.arm()
    }

    fn disarm(&self) {
        self.env.sockets.set_armed(false);
        self.fabric().inspect(|fabric| fabric.disarm());
    }

    fn announce_spinning(&self) {
        self.fabric().inspect(|fabric| fabric.announce_spinning());
    }

    fn deliver_notices(&self) {
        // A message from the wire comes by way of the keeper, and must not overtake data.
        self.env.notices.deliver(|| self.drain());
    }

    fn follow_user(&self) {
        let user = os::user();
        if self.user.swap(user, Relaxed) != user {
            self.fabric().inspect(|fabric| fabric.follow_user());
            self.control.get().inspect(|listener| unix::renew_credentials(listener.as_fd()));
            self.wire().inspect(|wire| wire.keeper.follow_user());
        }
    }
}
