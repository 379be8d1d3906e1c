//! The interface, and the loop of the one thread that serves it.

mod connect;
mod receive;
mod resolve;
mod transmit;
mod upkeep;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use softverbs::{BufferPool, Completion, CompletionQueue, Device, Events, Listener, Target};

use crate::announcements::Announcements;
use crate::backlog::Waiting;
use crate::datagrams::Datagrams;
use crate::host::Host;
use crate::members::Members;
use crate::memory::Budget;
use crate::neighbours::Neighbours;
use crate::peers::Peers;
use crate::status::{Board, Counters};
use crate::wire::ip;
use crate::wire::link::{CONNECTED_MTU, HEADER_LEN, LinkAddress, Station};
use crate::{Config, Error, Mode, Result};

/// The most that is taken from one source before the others have their turn.
const TURN: usize = 64;
/// The buffers that the host's packets are read into, and that connections send from. A page costs
/// nothing until it is used.
const SEND_BUFFERS: usize = 256;
/// Timers and the status are seen to this long after anything has happened, at the latest.
const UPKEEP: Duration = Duration::from_millis(20);

/// A network interface whose packets travel over an RDMA device. Dropping it removes the interface.
pub struct Interface {
    config: Config,
    own: LinkAddress,
    host: Host,
    neighbours: Neighbours,
    peers: Peers,
    members: Members,
    datagrams: Datagrams,
    /// For connections. There is none in datagram mode.
    listener: Option<Listener>,
    completions: CompletionQueue,
    polled: Vec<Completion>,
    events: Events,
    send_buffers: BufferPool,
    waiting: Waiting,
    /// The peer whose full connection holds back the host's packets.
    congested: Option<Station>,
    announcements: Announcements,
    fragment_id: u32,
    counters: Counters,
    board: Board,
    /// The time at which this turn of the loop began.
    now: Instant,
}

/// Which descriptors are readable.
struct Ready {
    stop: bool,
    changes: bool,
    packets: bool,
    events: bool,
    requests: bool,
    introductions: bool,
}

impl Interface {
    /// Creates the network interface, and joins the link. Nothing moves until [`Self::run`].
    ///
    /// # Errors
    ///
    /// If the configuration is wrong, the device lacks datagrams or service ids, or this process may
    /// not create interfaces. The error says what is missing.
    pub fn new(device: &Device, config: Config) -> Result<Self> {
        if !device.capabilities().service_ids {
            return Err(Error::Missing(format!(
                "IPoIB needs datagrams and the InfiniBand CM, and {} does not offer both: use the \
                 RoCE transport of softverbs",
                device.name()
            )));
        }
        let mut ports = device.info()?.ports;
        ports.sort_by_key(|port| !port.active);
        let gid = config.choose_gid(ports.into_iter().flat_map(|port| port.addresses))?;
        config.check(gid)?;

        let (budget, waiting) = (Budget::new(&config, device.capabilities()), Waiting::default());
        let (domain, completions) = (device.create_domain()?, device.create_completion_queue(1)?);
        let datagrams =
            Datagrams::new(&domain, &completions, (gid, config.qkey), budget.datagram_receives)?;
        let own = LinkAddress {
            station: datagrams.own,
            takes_connections: config.mode == Mode::Connected,
        };
        let service = Target::Service { address: gid, id: own.station.service_id() };
        let usual_mtu = match config.mode {
            Mode::Connected => CONNECTED_MTU,
            // Below this the kernel would switch IPv6 off. What does not fit is split.
            Mode::Datagram => datagrams.mtu.max(ip::IPV6_MIN_MTU),
        };
        let send_buffers = if own.takes_connections { SEND_BUFFERS } else { 1 };
        let now = Instant::now();
        let this = Self {
            listener: own.takes_connections.then(|| device.listen(service)).transpose()?,
            members: Members::new(&config, own, &datagrams, (&domain, &completions))?,
            peers: Peers::new(own.station, budget, (&domain, &completions), waiting.clone())?,
            neighbours: Neighbours::new(config.max_neighbours, waiting.clone()),
            send_buffers: domain.create_pool(send_buffers, HEADER_LEN + usize::from(u16::MAX))?,
            events: device.events()?,
            board: Board::new(device)?,
            // Last, so that whoever sees the interface can use it.
            host: Host::new(&config, config.mtu.unwrap_or(usual_mtu as u32))?,
            polled: Vec::with_capacity(TURN),
            congested: None,
            announcements: Announcements::new(&config.addresses),
            fragment_id: fastrand::u32(..),
            counters: Counters::default(),
            config,
            own,
            datagrams,
            completions,
            waiting,
            now,
        };
        this.publish();
        Ok(this)
    }

    /// Its address on the link.
    pub fn link_address(&self) -> LinkAddress {
        self.own
    }

    /// The MTU of the network interface.
    pub fn mtu(&self) -> u32 {
        self.host.mtu
    }

    /// Moves packets until `stop` is readable.
    ///
    /// # Errors
    ///
    /// If the network interface is deleted, or the device fails.
    pub fn run(&mut self, stop: impl AsFd) -> Result<()> {
        self.now = Instant::now();
        let (mut upkept, mut due, mut is_busy) = (self.now, Some(self.now), true);
        loop {
            let pause = self.pause();
            let wake = if is_busy { Some(self.now) } else { pause.into_iter().chain(due).min() };
            let ready = self.wait(stop.as_fd(), pause.is_none(), wake)?;
            if ready.stop {
                return Ok(());
            }
            self.now = Instant::now();
            is_busy = self.turn(&ready)?;
            if due.is_some_and(|due| due <= self.now) {
                (upkept, due) = (self.now, self.keep_up());
            } else {
                due = due.into_iter().chain([upkept + UPKEEP]).min();
            }
            self.datagrams.flush();
        }
    }

    fn wait(&self, stop: BorrowedFd<'_>, reads: bool, until: Option<Instant>) -> Result<Ready> {
        let all = [
            Some(stop),
            Some(self.host.changes.as_fd()),
            reads.then(|| self.host.tun.as_fd()),
            Some(self.events.as_fd()),
            self.listener.as_ref().map(AsFd::as_fd),
            self.members.listener.as_ref().map(AsFd::as_fd),
            Some(self.completions.as_fd()),
        ];
        // What is not watched is stood in for by `stop`, which ends the loop anyway.
        let mut watched = all.map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(stop), PollFlags::IN));
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        match poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(Error::host("wait for packets")(error)),
        }
        let [stop, changes, packets, events, requests, introductions, _] =
            watched.map(|fd| !fd.revents().is_empty());
        Ok(Ready { stop, changes, packets, events, requests, introductions })
    }

    /// Returns whether completions may be left.
    fn turn(&mut self, ready: &Ready) -> Result<bool> {
        if ready.changes {
            self.datagrams.refresh();
            self.host.refresh()?;
        }
        let has_completed = self.take_completions()?;
        if ready.events {
            self.take_events()?;
        }
        if ready.requests {
            self.take_requests();
        }
        if ready.introductions {
            self.take_introductions();
        }
        if ready.packets {
            self.take_packets()?;
        }
        if has_completed {
            return Ok(true);
        }
        self.datagrams.flush();
        self.completions.arm()?;
        self.take_completions()
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Interface").field(&self.config.name).field(&self.own).finish()
    }
}
