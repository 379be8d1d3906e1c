//! Who is connected, and how one thread tells a session to end.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};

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

/// What other threads see of a connection.
pub struct Seat {
    number: u64,
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub initiator: OnceLock<Initiator>,
    pub waker: EventFd,
    is_dismissed: AtomicBool,
    /// The session is over and writes no more, though its workers may still be stalled.
    is_retired: AtomicBool,
    pub read_depth: AtomicU8,
    pub most_reads: AtomicU8,
    pub commands: AtomicU64,
}

impl Seat {
    /// A session handle (TSIH), which is never 0.
    pub fn handle(&self) -> u16 {
        (self.number % u64::from(u16::MAX)) as u16 + 1
    }

    pub fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(SeqCst)
    }

    fn dismiss(&self) {
        self.is_dismissed.store(true, SeqCst);
        self.waker.notify();
    }
}

type Seats = BTreeMap<u64, Arc<Seat>>;

fn in_session(seats: &Seats) -> impl Iterator<Item = &Arc<Seat>> {
    seats.values().filter(|seat| !seat.is_retired.load(SeqCst))
}

#[derive(Default)]
pub struct Roster {
    seats: Mutex<Seats>,
    changed: Condvar,
    next: AtomicU64,
}

impl Roster {
    fn seats(&self) -> MutexGuard<'_, Seats> {
        lock(&self.seats)
    }

    pub fn enter(
        &self,
        protocol: Protocol,
        address: SocketAddr,
        most: usize,
    ) -> io::Result<Arc<Seat>> {
        let mut seats = self.seats();
        if seats.len() >= most {
            return Err(io::Error::other(format!("the target has its limit of {most} sessions")));
        }
        let seat = Arc::new(Seat {
            number: self.next.fetch_add(1, Relaxed),
            protocol,
            address,
            initiator: OnceLock::new(),
            waker: EventFd::new()?,
            is_dismissed: false.into(),
            is_retired: false.into(),
            read_depth: 0.into(),
            most_reads: 0.into(),
            commands: 0.into(),
        });
        seats.insert(seat.number, seat.clone());
        Ok(seat)
    }

    /// Lets a new login go ahead. The seat counts towards the limit until it is left.
    pub fn retire(&self, seat: &Seat) {
        let _seats = self.seats();
        seat.is_retired.store(true, SeqCst);
        self.changed.notify_all();
    }

    pub fn leave(&self, seat: &Seat) {
        self.seats().remove(&seat.number);
        self.changed.notify_all();
    }

    /// Names a seat's initiator, and returns whether that had other sessions. With `replaces` they
    /// are ended first, so that none of their writes can land after one of the new session's.
    pub fn log_in(&self, seat: &Seat, initiator: Initiator, replaces: bool) -> bool {
        let seats = self.seats();
        let same = in_session(&seats).filter(|other| other.initiator.get() == Some(&initiator));
        let others: Vec<_> = same.cloned().collect();
        let _ = seat.initiator.set(initiator);
        if replaces {
            others.iter().for_each(|other| other.dismiss());
            self.changed.notify_all();
            let remain = |seats: &mut Seats| {
                let is_replaced = |it: &Arc<Seat>| others.iter().any(|old| Arc::ptr_eq(old, it));
                !seat.is_dismissed() && in_session(seats).any(is_replaced)
            };
            drop(self.changed.wait_while(seats, remain));
        }
        !others.is_empty()
    }

    pub fn dismiss_all(&self) {
        self.seats().values().for_each(|seat| seat.dismiss());
        self.changed.notify_all();
    }

    pub fn wake_all(&self) {
        self.seats().values().for_each(|seat| seat.waker.notify());
    }

    pub fn list(&self) -> Vec<SessionInfo> {
        let describe = |seat: &Arc<Seat>| {
            Some(SessionInfo {
                protocol: seat.protocol,
                initiator: seat.initiator.get()?.to_string(),
                address: seat.address,
                read_depth: seat.read_depth.load(Relaxed),
                most_reads: seat.most_reads.load(Relaxed),
                commands: seat.commands.load(Relaxed),
            })
        };
        in_session(&self.seats()).filter_map(describe).collect()
    }
}
