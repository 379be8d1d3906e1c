//! The registry of a target's sessions, through which one thread tells a session to end.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use softverbs_os::lock;
use softverbs_os::wait::EventFd;

use crate::{Name, PortId, Protocol};

/// A session of a [`Target`](crate::Target).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionInfo {
    /// What it speaks.
    pub protocol: Protocol,
    /// The initiator's iSCSI name, or its SRP port identifier.
    pub initiator: String,
    /// Where the initiator is.
    pub address: SocketAddr,
    /// How many RDMA Reads the target may have in flight.
    pub read_depth: u8,
    /// The most that it has had.
    pub most_reads: u8,
    /// How many SCSI commands have arrived.
    pub commands: u64,
}

/// The initiator port. A new login from the same one replaces a session.
#[derive(PartialEq)]
pub enum Initiator {
    Iser { name: Name, session: u64, is_discovery: bool },
    Srp(PortId),
}

impl std::fmt::Display for Initiator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Iser { name, .. } => name.fmt(f),
            Self::Srp(port) => port.fmt(f),
        }
    }
}

/// What other threads see of a session.
pub struct SessionEntry {
    number: u64,
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub initiator: OnceLock<Initiator>,
    pub waker: EventFd,
    is_terminated: AtomicBool,
    /// The session is over and writes no more, though its workers may still be stalled.
    is_retired: AtomicBool,
    pub read_depth: AtomicU8,
    pub most_reads: AtomicU8,
    pub commands: AtomicU64,
}

impl SessionEntry {
    /// A session handle (TSIH), which is never 0.
    pub fn handle(&self) -> u16 {
        (self.number % u64::from(u16::MAX)) as u16 + 1
    }

    pub fn is_terminated(&self) -> bool {
        self.is_terminated.load(SeqCst)
    }

    fn terminate(&self) {
        self.is_terminated.store(true, SeqCst);
        self.waker.notify();
    }
}

type Entries = BTreeMap<u64, Arc<SessionEntry>>;

fn in_session(entries: &Entries) -> impl Iterator<Item = &Arc<SessionEntry>> {
    entries.values().filter(|entry| !entry.is_retired.load(SeqCst))
}

#[derive(Default)]
pub struct Registry {
    entries: Mutex<Entries>,
    changed: Condvar,
    next: AtomicU64,
}

impl Registry {
    pub fn enter(
        &self,
        protocol: Protocol,
        address: SocketAddr,
        most: usize,
    ) -> io::Result<Arc<SessionEntry>> {
        let mut entries = lock(&self.entries);
        if entries.len() >= most {
            return Err(io::Error::other(format!("the target has its limit of {most} sessions")));
        }
        let entry = Arc::new(SessionEntry {
            number: self.next.fetch_add(1, Relaxed),
            protocol,
            address,
            initiator: OnceLock::new(),
            waker: EventFd::new()?,
            is_terminated: false.into(),
            is_retired: false.into(),
            read_depth: 0.into(),
            most_reads: 0.into(),
            commands: 0.into(),
        });
        entries.insert(entry.number, entry.clone());
        Ok(entry)
    }

    /// Lets a new login of the same initiator go ahead. The entry counts towards the limit of
    /// sessions until it is removed.
    pub fn retire(&self, entry: &SessionEntry) {
        let _entries = lock(&self.entries);
        entry.is_retired.store(true, SeqCst);
        self.changed.notify_all();
    }

    pub fn leave(&self, entry: &SessionEntry) {
        lock(&self.entries).remove(&entry.number);
        self.changed.notify_all();
    }

    /// Records a session's initiator, and returns whether that had other sessions. With `replaces`
    /// they are ended first, so that none of their writes can land after one of the new session's.
    pub fn log_in(&self, entry: &SessionEntry, initiator: Initiator, replaces: bool) -> bool {
        let entries = lock(&self.entries);
        let same = in_session(&entries).filter(|other| other.initiator.get() == Some(&initiator));
        let others: Vec<_> = same.cloned().collect();
        let _ = entry.initiator.set(initiator);
        if replaces {
            others.iter().for_each(|other| other.terminate());
            self.changed.notify_all();
            let remain = |entries: &mut Entries| {
                let is_replaced =
                    |it: &Arc<SessionEntry>| others.iter().any(|old| Arc::ptr_eq(old, it));
                !entry.is_terminated() && in_session(entries).any(is_replaced)
            };
            drop(self.changed.wait_while(entries, remain));
        }
        !others.is_empty()
    }

    pub fn terminate_all(&self) {
        lock(&self.entries).values().for_each(|entry| entry.terminate());
        self.changed.notify_all();
    }

    pub fn wake_all(&self) {
        lock(&self.entries).values().for_each(|entry| entry.waker.notify());
    }

    pub fn list(&self) -> Vec<SessionInfo> {
        let describe = |entry: &Arc<SessionEntry>| {
            Some(SessionInfo {
                protocol: entry.protocol,
                initiator: entry.initiator.get()?.to_string(),
                address: entry.address,
                read_depth: entry.read_depth.load(Relaxed),
                most_reads: entry.most_reads.load(Relaxed),
                commands: entry.commands.load(Relaxed),
            })
        };
        in_session(&lock(&self.entries)).filter_map(describe).collect()
    }
}
