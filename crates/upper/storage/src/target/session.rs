//! The life of one connection to the target, from its request to its end.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use softverbs::{ConnectOptions, ConnectRequest, Device, Payload, Peer, RemoteRegion, Work};

use super::command::Event;
use super::registry::{Initiator, SessionEntry};
use super::tasks::{MAX_TASKS, Tasks};
use super::{Shared, iser, srp};
use crate::link::{QueueSizes, SessionLink, rejection};
use crate::srp::Reason;
use crate::{Error, Protocol, Result};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a session that is ending waits for its commands, or for the peer to hang up.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// After this much silence an empty Write finds out whether the initiator's host is still there.
const PROBE_INTERVAL: Duration = Duration::from_secs(60);
/// Beyond this many responses that the initiator has not taken, its requests are left unread.
const MAX_UNSENT: usize = MAX_TASKS;
/// A response with its sense data.
pub const RESPONSE_LEN: usize = 128;

/// Why a connection is not accepted. iSER sends only the words.
pub struct Refusal(pub Reason, pub String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(Reason::NO_RESOURCES, error.to_string())
    }
}

/// The part of a session that differs between iSER and SRP.
pub trait TargetProtocol {
    /// How many receives it needs, and how long.
    fn receives(&self) -> (usize, usize);
    /// The private data with which to accept.
    fn accept_data(&mut self, session: &mut Session) -> Vec<u8>;
    /// An error ends the session.
    fn receive(&mut self, message: &[u8], session: &mut Session) -> Result<()>;
    fn report(&mut self, event: Event, session: &mut Session);
    /// Called before each wait. Returns when it wants to be called again, if it does.
    fn tick(&mut self, _session: &mut Session, _now: Instant) -> Option<Instant> {
        None
    }
    /// The target is about to hang up.
    fn send_logout(&mut self, _session: &mut Session) {}
}

/// Removes a session from the registry, however its thread ends.
struct Registration {
    shared: Arc<Shared>,
    entry: Arc<SessionEntry>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.shared.registry.leave(&self.entry);
    }
}

pub struct Session {
    pub link: SessionLink,
    pub tasks: Tasks,
    pub shared: Arc<Shared>,
    pub entry: Arc<SessionEntry>,
    /// Once set, no request is read, and the session ends at that time for that reason.
    closing: Option<(Instant, String)>,
}

impl Session {
    /// See [`Registry::log_in`](super::registry::Registry::log_in).
    pub fn log_in(&self, initiator: Initiator, replaces: bool) -> bool {
        let had_others = self.shared.registry.log_in(&self.entry, initiator, replaces);
        let depth = self.entry.read_depth.load(Relaxed);
        log(&self.shared, &self.entry, format_args!("logged in, with a read depth of {depth}"));
        had_others
    }

    /// Ends the session once the initiator has had time to read what was sent.
    pub fn close(&mut self, reason: impl Into<String>) {
        self.closing.get_or_insert((Instant::now() + CLOSE_TIMEOUT, reason.into()));
    }

    /// Whether the disks can be served with so many Reads in flight.
    pub fn can_work_with(shared: &Shared, read_depth: u8) -> bool {
        read_depth > 0 || shared.units.iter().all(|unit| unit.disk.is_read_only())
    }

    /// Does all that can be done without waiting. Returns whether any message had come.
    fn work(&mut self, protocol: &mut dyn TargetProtocol, is_first: bool) -> Result<bool> {
        let mut has_received = false;
        while self.closing.is_none()
            && self.link.unsent() + self.tasks.events.len() < MAX_UNSENT
            && let Some(message) = self.link.next_message()
        {
            if is_first && !has_received {
                self.link.queue_pair.wait_connected()?;
            }
            has_received = true;
            protocol.receive(&message.bytes, self)?;
            self.link.recycle(message);
        }
        loop {
            let has_more = self.tasks.run(&mut self.link)?;
            while let Some(event) = self.tasks.events.pop_front() {
                protocol.report(event, self);
            }
            self.link.flush();
            if !has_more {
                return Ok(has_received);
            }
        }
    }

    /// Returns why the session ended, if that was no failure.
    fn serve(&mut self, protocol: &mut dyn TargetProtocol) -> Result<String> {
        let (mut is_first, mut due) = (true, Instant::now() + LOGIN_TIMEOUT);
        let mut has_sent_logout = false;
        loop {
            if self.entry.is_terminated() {
                self.close("ended by the target");
            }
            let (has_received, now) = (self.work(protocol, is_first)?, Instant::now());
            is_first &= !has_received;
            if self.entry.is_terminated() && self.tasks.count() == 0 && !has_sent_logout {
                has_sent_logout = true;
                protocol.send_logout(self);
                self.link.flush();
            }
            let health = self.link.check();
            if let Some((end, reason)) = &self.closing {
                if health.is_err() || now >= *end || (has_sent_logout && self.link.unsent() == 0) {
                    return Ok(reason.clone());
                }
                due = *end;
            } else if self.entry.initiator.get().is_none() {
                if now >= due {
                    return Ok(format!("no login within {} s", LOGIN_TIMEOUT.as_secs()));
                }
            } else if has_received || now >= due {
                if !has_received {
                    let nowhere = RemoteRegion::new(0, 0, 0);
                    self.link.push(Work::write(Payload::Empty, nowhere).unsignalled());
                }
                due = now + PROBE_INTERVAL;
            }
            health?;
            let until = protocol.tick(self, now).map_or(due, |tick| tick.min(due));
            if self.link.wait(Some(self.entry.waker.as_fd()), until) {
                self.entry.waker.clear();
            }
        }
    }
}

fn log(shared: &Shared, entry: &SessionEntry, message: std::fmt::Arguments<'_>) {
    let name = entry.initiator.get().map_or(String::new(), |it| format!(" {it}"));
    shared.log(format_args!("{} initiator{name} at {}: {message}", entry.protocol, entry.address));
}

fn refuse(shared: &Shared, request: ConnectRequest, protocol: Protocol, refusal: Refusal) {
    let (Refusal(reason, words), peer) = (refusal, request.peer());
    shared.log(format_args!("{protocol} initiator at {}: refused: {words}", peer.address));
    let head = match protocol {
        Protocol::Iser => Vec::new(),
        Protocol::Srp => srp::login_reject(&peer.private_data, reason),
    };
    // The initiator may have given up already.
    let _ = request.reject(&rejection(&head, &words));
}

/// Refuses the request, or starts its session's thread.
pub fn start(
    shared: &Arc<Shared>,
    device: &Device,
    request: ConnectRequest,
    protocol: Protocol,
) -> Option<JoinHandle<()>> {
    let (address, options) = (request.peer().address, &shared.options);
    let entry = if options.allows_address(address) {
        let entry = shared.registry.enter(protocol, address, options.max_sessions);
        entry.map_err(|error| Error::from(error).into())
    } else {
        Err(Refusal(Reason::UNSPECIFIED, format!("the address {} is not allowed", address.ip())))
    };
    let registration = match entry {
        Ok(entry) => Registration { shared: shared.clone(), entry },
        Err(refusal) => {
            refuse(shared, request, protocol, refusal);
            return None;
        }
    };
    let device = device.clone();
    let thread = thread::Builder::new().name("storage-session".into());
    let started = thread.spawn(move || run(&registration, &device, request));
    started.inspect_err(|error| shared.log(format_args!("cannot serve {address}: {error}"))).ok()
}

fn prepare(
    registration: &Registration,
    device: &Device,
    peer: &Peer,
) -> Result<(Session, Box<dyn TargetProtocol>), Refusal> {
    let Registration { shared, entry } = registration;
    let (served, issued) = (peer.outgoing_reads, device.capabilities().max_outgoing_reads);
    if !Session::can_work_with(shared, served.min(issued)) {
        let who = if served == 0 { "initiator serves" } else { "target's device issues" };
        let words = format!("writing needs a read depth of 1 or more, but the {who} no RDMA Reads");
        return Err(Refusal(Reason::UNSPECIFIED, words));
    }
    entry.read_depth.store(served.min(issued), Relaxed);
    let protocol: Box<dyn TargetProtocol> = match entry.protocol {
        Protocol::Iser => Box::new(iser::Connection::new(peer)),
        Protocol::Srp => {
            Box::new(srp::Channel::new(&peer.private_data, peer.local_address, &shared.options)?)
        }
    };
    let (receives, receive_len) = protocol.receives();
    let sizes = QueueSizes { receives, receive_len, sends: 2 * MAX_TASKS, send_len: RESPONSE_LEN };
    let link = SessionLink::new(device, &sizes)?;
    let tasks = Tasks::new(shared, entry, &link)?;
    let (shared, entry) = (shared.clone(), entry.clone());
    Ok((Session { link, tasks, shared, entry, closing: None }, protocol))
}

fn run(registration: &Registration, device: &Device, request: ConnectRequest) {
    let Registration { shared, entry } = registration;
    let (mut session, mut protocol) = match prepare(registration, device, request.peer()) {
        Ok(prepared) => prepared,
        Err(refusal) => return refuse(shared, request, entry.protocol, refusal),
    };
    let options = ConnectOptions::new()
        .private_data(&protocol.accept_data(&mut session))
        .outgoing_reads(entry.read_depth.load(Relaxed))
        .incoming_reads(0)
        .timeout(LOGIN_TIMEOUT);
    let accepted = session.link.queue_pair.start_accept(request, &options);
    match accepted.map_err(Error::from).and_then(|()| session.serve(&mut *protocol)) {
        Ok(reason) => log(shared, entry, format_args!("{reason}")),
        Err(Error::Ended) => match session.link.queue_pair.diagnosis() {
            Some(cause) => log(shared, entry, format_args!("disconnected ({cause})")),
            None => log(shared, entry, format_args!("disconnected")),
        },
        Err(error) => log(shared, entry, format_args!("ended: {error}")),
    }
}
