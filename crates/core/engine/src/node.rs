//! The state behind a [`crate::Device`], which its objects, its links and its thread share.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use arc_swap::Guard;
use softverbs_wire::Gid;

use crate::capture::Capture;
use crate::context::Quotas;
use crate::explain::{Cause, Diagnosis, Subject, Symptom};
use crate::fault::Faults;
use crate::iwarp::Closings;
use crate::mad::{Mailbox, Notice};
use crate::memory::{Keys, Windows};
use crate::multicast::Groups;
use crate::os::fork::{Epoch, Fd};
use crate::os::worker::Worker;
use crate::os::{self, lock, unix};
use crate::port::{Ports, Topology};
use crate::profile::History;
use crate::progress::{self, Attention, Contention, Reactor, Sockets, Wake, Watch};
use crate::qp::{QpShared, QpTable};
use crate::shm::{Fabric, Slot};
use crate::udp::Wire;
use crate::xrc::XrcFiles;
use crate::{
    AsyncEvent, Counters, Error, EventQueue, Result, Settings, cm, control, counters, exit,
    explain, status,
};

pub(crate) struct Node {
    pub settings: Settings,
    pub epoch: Epoch,
    pub history: Arc<History>,
    pub ports: Ports,
    pub keys: Keys,
    pub windows: Windows,
    pub xrc_files: XrcFiles,
    pub qps: QpTable,
    pub groups: Groups,
    pub quotas: Quotas,
    pub counters: Arc<Counters>,
    /// Kept open, since a change of user or root may put its path out of reach.
    counters_file: OnceLock<Fd>,
    pub faults: Faults,
    pub sections: status::Sections,
    pub reactor: Arc<Reactor>,
    pub sockets: Arc<Sockets>,
    pub wire: Wire,
    pub closings: Closings,
    pub capture: Option<Capture>,
    /// Present under `--strict`.
    pub buffers: Option<explain::Buffers>,
    pub attention: Attention,
    pub mailbox: Mailbox,
    pub cm: OnceLock<Arc<cm::Service>>,
    /// The event queues of the open contexts.
    pub listeners: Mutex<Vec<Weak<EventQueue<AsyncEvent>>>>,
    fabric: OnceLock<Arc<Fabric>>,
    pub control: OnceLock<Arc<control::Listener>>,
    /// Present once the thread runs, with its watch on the interfaces.
    thread: Mutex<Option<Option<Watch>>>,
    worker: OnceLock<Worker>,
    /// The effective uid that [`Self::follow_user`] last saw.
    user: AtomicU32,
    closed: AtomicBool,
}

impl Node {
    pub fn new(settings: Settings, history: &Arc<History>) -> Result<Arc<Self>> {
        explain::enable(&settings.explain, settings.strict);
        let reactor = Reactor::new().map_err(Error::os("set up polling"))?;
        let is_proven = history.is_proven.load(Relaxed);
        let node = Arc::new(Self {
            epoch: Epoch::current(),
            history: Arc::clone(history),
            ports: Ports::new(&settings, &history.topology, is_proven)?,
            keys: Keys::new(),
            windows: Windows::default(),
            xrc_files: XrcFiles::default(),
            qps: QpTable::new(),
            groups: Groups::default(),
            quotas: Quotas::new(&settings.limits),
            counters: Arc::clone(&history.counters),
            counters_file: OnceLock::new(),
            faults: Faults::new(&history.faults),
            sections: status::Sections::default(),
            sockets: Sockets::new(&reactor).map_err(Error::os("set up polling"))?,
            reactor,
            wire: Wire::default(),
            closings: Closings::default(),
            capture: open_capture(&settings, history)?,
            buffers: settings.strict.then(explain::Buffers::default),
            attention: Attention::default(),
            mailbox: Mailbox::default(),
            cm: OnceLock::new(),
            listeners: Mutex::default(),
            fabric: OnceLock::new(),
            control: OnceLock::new(),
            thread: Mutex::default(),
            worker: OnceLock::new(),
            user: os::user().into(),
            closed: AtomicBool::new(false),
            settings,
        });
        history.is_proven.store(true, Relaxed);
        control::ledger::catch_up(&node, false);
        Ok(node)
    }

    /// Starts the progress thread and opens the control channel, unless that has been done.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let node = Arc::clone(self);
            let worker = Worker::spawn("softverbs", move || progress::run(&node))
                .map_err(Error::os("start the progress thread"))?;
            self.worker.get_or_init(|| worker);
            if let Some(Ok(file)) = self.settings.counters.as_deref().map(counters::open) {
                self.counters_file.get_or_init(|| file);
            }
            self.faults.start(self);
            *thread = Some(self.watch_interfaces());
            if let Some(listener) = control::Listener::open(self) {
                self.control.get_or_init(|| listener);
            }
            exit::settle_at_exit(self);
        }
        Ok(())
    }

    /// Like [`Self::start`], and claims a slot in the fabric.
    pub fn join(self: &Arc<Self>) -> Result<&Arc<Fabric>> {
        if let Some(fabric) = self.fabric.get() {
            return Ok(fabric);
        }
        self.start()?;
        let _alone = lock(&self.thread);
        if let Some(fabric) = self.fabric.get() {
            return Ok(fabric);
        }
        let fabric = Fabric::join(self)?;
        let fabric = self.fabric.get_or_init(|| fabric);
        self.capture.as_ref().inspect(|capture| capture.announce(fabric.slot()));
        fabric.listen()?;
        Ok(fabric)
    }

    /// Present once [`Self::join`] has succeeded.
    #[inline]
    pub fn fabric(&self) -> Option<&Arc<Fabric>> {
        self.fabric.get()
    }

    fn watch_interfaces(self: &Arc<Self>) -> Option<Watch> {
        let subscription = self.ports.subscription()?;
        let watch =
            self.reactor.watch(Fd::open(|| rustix::io::fcntl_dupfd_cloexec(subscription, 0)).ok()?);
        watch.start(self).ok().map(|()| watch)
    }

    /// The ports as they are now. No QP may be locked.
    pub fn fresh_topology(self: &Arc<Self>) -> Guard<Arc<Topology>> {
        if let Some(events) = self.ports.refresh() {
            self.follow_ports(events);
        }
        self.ports.topology()
    }

    /// Takes a port down in this process, as if its cable were pulled, or lets it follow its
    /// interfaces again. No QP or link may be locked.
    pub fn set_port_enabled(self: &Arc<Self>, port: u8, enabled: bool) -> Result<()> {
        self.follow_ports(self.ports.set_enabled(port, enabled)?);
        Ok(())
    }

    /// Has everything act on a change of the ports, and then tells the program.
    fn follow_ports(self: &Arc<Self>, events: Vec<AsyncEvent>) {
        self.qps.for_each(QpShared::follow_ports);
        if self.settings.failover {
            self.notify_agent(Notice::Ports);
        }
        if !events.is_empty() {
            self.wire.keeper.follow_addresses(self);
        }
        for event in events {
            if let AsyncEvent::PortError { port } = event {
                let symptom = Symptom::Event("IBV_EVENT_PORT_ERR");
                self.explain(&Diagnosis::new(
                    Subject::Port(port),
                    symptom,
                    Cause::PortDown { port },
                ));
            }
            self.announce(event);
        }
    }

    /// Acts on a change of the process's user. The progress thread calls this before it sleeps, and
    /// the C library wakes every thread to make such a change.
    pub fn follow_user(&self) {
        let user = os::user();
        if self.user.load(Relaxed) != user {
            self.user.store(user, Relaxed);
            self.fabric().inspect(|fabric| fabric.follow_user());
            self.control.get().inspect(|listener| unix::renew_credentials(&listener.socket));
            self.wire.keeper.follow_user(self);
        }
    }

    /// Gives an event to every open context.
    pub fn announce(&self, event: AsyncEvent) {
        lock(&self.listeners).iter().filter_map(Weak::upgrade).for_each(|queue| queue.push(event));
    }

    /// Whether packets to `destination` go through shared memory and not over the wire.
    #[inline]
    pub fn uses_shared_memory(&self, topology: &Topology, destination: Gid) -> bool {
        !self.settings.no_shm && topology.is_local(destination)
    }

    /// Where to record a packet, if anywhere. If it has come from the local process in slot
    /// `sender`, that process may have recorded it in the same file already.
    #[inline]
    pub fn capture_from(&self, sender: Option<Slot>) -> Option<&Capture> {
        self.capture.as_ref().filter(|capture| {
            let own = self.fabric().map(|fabric| fabric.slot());
            sender.is_none_or(|slot| Some(slot) != own && !capture.is_shared_with(slot))
        })
    }

    /// Like [`Self::poll_links`], for a program that polls again and again.
    #[inline]
    pub fn glance_at_links(&self) -> bool {
        self.wire.late_acks.flush();
        self.fabric().is_some_and(|fabric| fabric.poll(self, Contention::GiveWay))
            | self.sockets.glance(self)
    }

    /// Receives what has arrived, and sends what had to wait. Returns whether there was any.
    #[inline]
    pub fn poll_links(&self) -> bool {
        self.wire.late_acks.flush();
        self.fabric().is_some_and(|fabric| fabric.poll(self, Contention::Wait))
            | self.sockets.poll(self, Contention::Wait)
    }

    /// Acts on all that had arrived before the call, even if another thread has begun to.
    /// No QP may be locked.
    pub fn drain_links(&self) {
        self.fabric().inspect(|fabric| fabric.drain(self));
        self.wire.keeper.endpoints().iter().for_each(|endpoint| endpoint.drain(self));
    }

    /// Has the next packet wake the progress thread. Returns `false` if there is work already.
    pub fn arm_links(&self) -> bool {
        self.wire.late_acks.flush();
        self.sockets.set_armed(true);
        self.fabric().is_none_or(|fabric| fabric.arm())
    }

    /// Spares peers the trouble of waking the progress thread.
    pub fn disarm_links(&self) {
        self.sockets.set_armed(false);
        self.fabric().inspect(|fabric| fabric.disarm());
    }

    /// Like [`Self::disarm_links`], and tells peers that packets will be answered at once.
    pub fn announce_spinning(&self) {
        self.fabric().inspect(|fabric| fabric.announce_spinning());
    }

    /// The program will now wait for an event instead of polling.
    pub fn prepare_to_wait(&self) {
        if self.attention.note_waiting() && !self.arm_links() {
            self.poll_links();
            if !self.arm_links() {
                self.reactor.kick();
            }
        }
    }

    pub fn notify_agent(&self, notice: Notice) {
        if self.mailbox.push(notice) {
            self.reactor.kick();
        }
    }

    pub fn deliver_mads(&self) {
        // A message from the wire comes by way of the keeper, and must not overtake data.
        self.mailbox.deliver(|| self.drain_links());
    }

    /// Appends what is new to the counters file, if there is one.
    pub fn report_counters(&self) {
        if let Some(path) = &self.settings.counters {
            self.counters.report(path, self.counters_file.get());
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Ends the progress thread, after which the caller has the last reference.
    pub fn close(&self) {
        let Some(worker) = self.worker.get() else { return };
        if !worker.is_current() {
            self.closings.await_all();
        }
        *lock(&self.history.heard_until) = os::now();
        self.closed.store(true, SeqCst);
        self.reactor.kick();
        worker.join();
        self.report_counters();
    }
}

/// A file that could be opened before is no reason to refuse the device.
fn open_capture(settings: &Settings, history: &History) -> Result<Option<Capture>> {
    match settings.capture.as_deref().map(Capture::open).transpose() {
        Err(error) if history.is_proven.load(Relaxed) => {
            if !history.has_lost_capture.swap(true, Relaxed) {
                os::warn(format_args!("the capture ends here: {error}"));
            }
            Ok(None)
        }
        outcome => outcome,
    }
}

/// The interfaces have changed.
impl Wake for Node {
    fn on_ready(self: Arc<Self>) {
        self.fresh_topology();
    }
}
