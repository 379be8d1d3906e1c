//! Creating an interface, and the event loop of the one thread that serves it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use softverbs::{Device, Target};

use super::{Interface, POLL_BUDGET};
use crate::announcements::Announcements;
use crate::backlog::BacklogBytes;
use crate::datagrams::Datagrams;
use crate::host::Host;
use crate::members::Members;
use crate::memory::Budget;
use crate::neighbours::Neighbours;
use crate::peers::Peers;
use crate::status::{Counters, StatusPublisher};
use crate::wire::coalesce::Coalescer;
use crate::wire::ip;
use crate::wire::link::{CONNECTED_MTU, HEADER_LEN, LinkAddress};
use crate::{Config, Error, Mode, Result};

/// The buffers that the host's packets are read into, and that connections send from. A page costs
/// nothing until it is used.
const SEND_BUFFERS: usize = 256;
/// The longest that the host hands over for cutting into segments.
const MAX_PACKET: usize = 1 << 16;
/// After any activity, the timers run and the status is published within this time.
const TIMER_DELAY: Duration = Duration::from_millis(20);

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

        let (budget, waiting) =
            (Budget::new(&config, device.capabilities()), BacklogBytes::default());
        let (domain, completions) = (device.create_domain()?, device.create_completion_queue(1)?);
        let datagrams =
            Datagrams::new(&domain, &completions, (gid, config.qkey), budget.datagram_receives)?;
        let own =
            LinkAddress { ud_qp: datagrams.own, takes_connections: config.mode == Mode::Connected };
        let service = Target::Service { address: gid, id: own.ud_qp.service_id() };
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
            peers: Peers::new(own.ud_qp, budget, (&domain, &completions), waiting.clone())?,
            neighbours: Neighbours::new(config.max_neighbours, waiting.clone()),
            send_buffers: domain.create_pool(send_buffers, HEADER_LEN + MAX_PACKET)?,
            events: device.events()?,
            status: StatusPublisher::new(device)?,
            // Last, so that whoever sees the interface can use it.
            host: Host::new(&config, config.mtu.unwrap_or(usual_mtu as u32))?,
            polled: Vec::with_capacity(POLL_BUDGET),
            device: device.clone(),
            coalescer: Coalescer::default(),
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
        // This thread would otherwise be woken by the device's, for each batch of packets.
        let sockets = self.device.take_sockets().ok();
        self.now = Instant::now();
        let (mut timers_ran, mut due, mut is_busy) = (self.now, Some(self.now), true);
        loop {
            let pause = self.pause();
            let wake = if is_busy { Some(self.now) } else { pause.into_iter().chain(due).min() };
            let ready = self.wait(
                (stop.as_fd(), sockets.as_ref().map(AsFd::as_fd)),
                pause.is_none(),
                wake,
            )?;
            if ready.stop {
                return Ok(());
            }
            self.now = Instant::now();
            is_busy = self.serve(&ready)?;
            if due.is_some_and(|due| due <= self.now) {
                (timers_ran, due) = (self.now, self.run_timers());
                self.flush();
            } else {
                due = due.into_iter().chain([timers_ran + TIMER_DELAY]).min();
            }
        }
    }

    fn wait(
        &self,
        (stop, sockets): (BorrowedFd<'_>, Option<BorrowedFd<'_>>),
        reads: bool,
        until: Option<Instant>,
    ) -> Result<Ready> {
        let all = [
            Some(stop),
            Some(self.host.changes.as_fd()),
            reads.then(|| self.host.tun.as_fd()),
            Some(self.events.as_fd()),
            self.listener.as_ref().map(AsFd::as_fd),
            self.members.listener.as_ref().map(AsFd::as_fd),
            Some(self.completions.as_fd()),
            self.datagrams.congested_since().map(|_| self.datagrams.as_fd()),
            sockets,
        ];
        // `stop` fills the unused entries. If it is readable, the loop ends before they are used.
        let mut watched = all.map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(stop), PollFlags::IN));
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        match poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(Error::host("wait for packets")(error)),
        }
        let [stop, changes, packets, events, requests, introductions, ..] =
            watched.map(|fd| !fd.revents().is_empty());
        Ok(Ready { stop, changes, packets, events, requests, introductions })
    }

    /// Serves each source that is ready, and returns whether completions may be left.
    fn serve(&mut self, ready: &Ready) -> Result<bool> {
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
        self.flush();
        if has_completed {
            return Ok(true);
        }
        self.completions.arm()?;
        self.take_completions()
    }
}
