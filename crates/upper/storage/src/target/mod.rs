//! The target. Each listener has a thread, and so has each session.
//!
//! A session's thread turns messages into tasks, moves their data and reads from the page cache.
//! Whatever may wait for the medium, as any write may, goes to that session's workers.

mod buffers;
mod command;
pub(crate) mod iser;
pub(crate) mod login;
mod reads;
mod registry;
mod schedule;
mod session;
pub(crate) mod srp;
mod tasks;
mod workers;

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use softverbs::{Device, Listener};
use softverbs_os::wait::{EventFd, readable};

use self::registry::Registry;
pub use self::registry::SessionInfo;
use crate::scsi::Unit;
use crate::{Disk, Error, Lun, Name, Network, PortId, Protocol, Result, Url};

/// Initiators disagree on how to address more.
const MAX_DISKS: usize = 256;

type Log = Arc<dyn Fn(&str) + Send + Sync>;

/// What a [`Target`] is called, and whom it serves.
#[derive(Clone)]
#[must_use]
pub struct TargetOptions {
    name: Name,
    initiators: Vec<Name>,
    networks: Vec<Network>,
    max_sessions: usize,
    log: Option<Log>,
}

impl TargetOptions {
    /// A target that serves anyone, in up to 256 sessions, and says nothing.
    pub fn new(name: Name) -> Self {
        Self { name, initiators: Vec::new(), networks: Vec::new(), max_sessions: 256, log: None }
    }

    /// Serves only initiators that give one of these names, or by SRP its [`Name::port_id`].
    pub fn allow_initiators(mut self, names: impl IntoIterator<Item = Name>) -> Self {
        self.initiators.extend(names);
        self
    }

    /// Serves only these addresses. With names too, an initiator must pass both tests.
    pub fn allow_addresses(mut self, networks: impl IntoIterator<Item = Network>) -> Self {
        self.networks.extend(networks);
        self
    }

    /// Refuses connections beyond this many.
    pub fn max_sessions(self, max_sessions: usize) -> Self {
        Self { max_sessions, ..self }
    }

    /// Reports logins, refusals, ends of sessions and failures of files. A line may quote a peer.
    pub fn log(self, log: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { log: Some(Arc::new(log)), ..self }
    }

    fn allows_name(&self, name: &Name) -> bool {
        self.initiators.is_empty() || self.initiators.contains(name)
    }

    /// Linux's port has the extension 0, unless it connects as [`PortId::extension_for`] says.
    fn allows_port(&self, port: PortId, portal: SocketAddr) -> bool {
        let is_portals = port.extension() == PortId::extension_for(portal);
        let is_it = |id: PortId| id == port || (is_portals && id == PortId(port.guid().into()));
        self.initiators.is_empty() || self.initiators.iter().map(Name::port_id).any(is_it)
    }

    fn allows_address(&self, address: SocketAddr) -> bool {
        self.networks.is_empty() || self.networks.iter().any(|it| it.contains(address.ip()))
    }
}

impl fmt::Debug for TargetOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TargetOptions").field("name", &self.name).finish_non_exhaustive()
    }
}

/// What all the threads of a target use.
struct Shared {
    options: TargetOptions,
    units: Vec<Unit>,
    registry: Registry,
    /// Becomes readable when the listeners are to stop.
    closing: EventFd,
}

impl Shared {
    fn log(&self, line: fmt::Arguments<'_>) {
        if let Some(log) = &self.options.log {
            log(&line.to_string());
        }
    }
}

/// Serves disks until it is [stopped](Self::stop) or dropped.
///
/// A write is reported complete once it is in the backing file, and so outlives the process. With
/// FUA, and for SYNCHRONIZE CACHE, the file is synced first.
pub struct Target {
    shared: Arc<Shared>,
    listeners: Vec<JoinHandle<()>>,
}

impl Target {
    /// A target whose LUNs, from 0, are these disks. It does not listen yet.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] unless there are 1 to 256 disks, each with an identity of its own.
    pub fn new(disks: Vec<Disk>, options: TargetOptions) -> Result<Self> {
        if !(1..=MAX_DISKS).contains(&disks.len()) {
            return Err(Error::invalid(format!("a target has 1 to {MAX_DISKS} disks")));
        }
        let mut luns = HashMap::new();
        for (lun, serial) in disks.iter().map(Disk::serial).enumerate() {
            if let Some(first) = luns.insert(serial.naa(), lun) {
                let words = format!("LUNs {first} and {lun} have the same serial number, {serial}");
                return Err(Error::invalid(words));
            }
        }
        let units = disks.into_iter().map(Unit::new).collect();
        let closing = EventFd::new().map_err(std::io::Error::from)?;
        let shared = Shared { options, units, registry: Registry::default(), closing };
        Ok(Self { shared: Arc::new(shared), listeners: Vec::new() })
    }

    /// Serves one more address, and returns the URL of LUN 0 there. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// Those of [`Device::listen`].
    pub fn listen(&mut self, device: &Device, protocol: Protocol, at: SocketAddr) -> Result<Url> {
        let listener = device.listen(at)?;
        let (address, target) = (listener.local_address(), self.shared.options.name.clone());
        let (shared, device) = (self.shared.clone(), device.clone());
        let serve = move || accept_all(&shared, &device, &listener, protocol);
        self.listeners.push(thread::Builder::new().name("storage-listen".into()).spawn(serve)?);
        Ok(Url { protocol, address, target, lun: Lun::default() })
    }

    /// Its disks, by LUN.
    pub fn disks(&self) -> impl Iterator<Item = &Disk> {
        self.shared.units.iter().map(|unit| &unit.disk)
    }

    /// The sessions that are logged in, oldest first.
    pub fn sessions(&self) -> Vec<SessionInfo> {
        self.shared.registry.list()
    }

    /// Gives queued commands a second to finish, ends all sessions, and syncs the disks.
    ///
    /// # Errors
    ///
    /// [`Error::File`] if a disk cannot be synced, or once could not.
    pub fn stop(mut self) -> Result<()> {
        self.end_sessions();
        let synced = self.disks().map(|disk| {
            disk.sync().map_err(|source| Error::File {
                action: "sync",
                path: disk.path().into(),
                source,
            })
        });
        synced.collect::<Vec<_>>().into_iter().collect()
    }

    fn end_sessions(&mut self) {
        self.shared.closing.notify();
        for listener in self.listeners.drain(..) {
            let _ = listener.join();
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.end_sessions();
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.shared.options.name).finish()
    }
}

/// Returns once the target is closing and this listener's sessions are over.
fn accept_all(shared: &Arc<Shared>, device: &Device, listener: &Listener, protocol: Protocol) {
    let mut sessions: Vec<JoinHandle<()>> = Vec::new();
    loop {
        if let [true, _] = readable([shared.closing.as_fd(), listener.as_fd()], None) {
            break;
        }
        sessions.retain(|session| !session.is_finished());
        let request = listener.poll();
        sessions.extend(request.and_then(|it| session::start(shared, device, it, protocol)));
    }
    shared.registry.terminate_all();
    for session in sessions {
        let _ = session.join();
    }
}
