//! The objects that a device has in one process, as `rdma resource` lists them.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use slab::Slab;
use softverbs_config::limits::MAX_OPEN_DEVICES;
use softverbs_os::{Epoch, lock};

/// Tells an object from the others of its kind, in all processes of the fabric.
pub type Number = u32;

/// The codes of types and states are those of libibverbs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    Context,
    Pd {
        context: Number,
    },
    Cq {
        context: Number,
        entries: u32,
    },
    Mr {
        pd: Number,
        key: u32,
        len: u64,
    },
    /// Only an XRC SRQ has a CQ.
    Srq {
        pd: Number,
        cq: Option<Number>,
    },
    /// `attributes` are filled in when it is listed.
    Qp {
        qpn: u32,
        pd: Number,
        cqs: [Number; 2],
        srq: Option<Number>,
        attributes: Option<Box<QpAttributes>>,
    },
    CmId(Box<CmId>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpAttributes {
    pub kind: u8,
    pub state: u8,
    pub migration: u8,
    /// 0 until it has one.
    pub port: u8,
    pub peer: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CmId {
    pub state: CmState,
    pub port_space: u32,
    /// `None` for a wildcard.
    pub port: Option<u8>,
    /// Its number and its type.
    pub qp: Option<(u32, u8)>,
    pub source: SocketAddr,
    pub destination: Option<SocketAddr>,
}

/// With Linux's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CmState {
    AddressResolved = 2,
    RouteResolved = 4,
    Connected = 5,
    Bound = 7,
    Listening = 8,
}

/// One answer to a command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ResourcePage {
    pub device: String,
    pub resources: Vec<(Number, Resource)>,
    pub is_last: bool,
}

pub struct Inventory {
    entries: Mutex<Slab<Resource>>,
    /// Which of the fabric's open devices this is.
    place: AtomicU32,
    epoch: Epoch,
}

/// Keeps an object in its device's inventory.
pub struct Listing {
    inventory: Arc<Inventory>,
    index: usize,
}

impl Inventory {
    /// The progress thread makes a page, and packets wait meanwhile.
    const PAGE: usize = 1024;

    pub fn new() -> Arc<Self> {
        Arc::new(Self { entries: Mutex::default(), place: 0.into(), epoch: Epoch::current() })
    }

    /// For a device that is being opened, and so has no object.
    pub fn set_place(&self, place: u32) {
        self.place.store(place, Relaxed);
    }

    /// The fabric's number for what has `index` in this process.
    pub fn number(&self, index: u32) -> Number {
        index.wrapping_mul(MAX_OPEN_DEVICES) + self.place.load(Relaxed)
    }

    pub fn add(self: &Arc<Self>, resource: Resource) -> Listing {
        Listing { inventory: Arc::clone(self), index: lock(&self.entries).insert(resource) }
    }

    /// Pages count from 0.
    pub fn page(&self, page: u32, device: &str) -> ResourcePage {
        let (entries, start) = (lock(&self.entries), page as usize * Self::PAGE);
        let entry = |index| Some((self.number(index as u32), entries.get(index)?.clone()));
        let resources = (start..start + Self::PAGE).filter_map(entry).collect();
        let is_last = entries.iter().next_back().is_none_or(|(last, _)| last < start + Self::PAGE);
        ResourcePage { device: device.into(), resources, is_last }
    }
}

impl Listing {
    pub fn number(&self) -> Number {
        self.inventory.number(self.index as u32)
    }

    pub fn update(&self, resource: Resource) {
        lock(&self.inventory.entries)[self.index] = resource;
    }
}

impl std::fmt::Debug for Listing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Listing").field(&self.number()).finish()
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if !self.inventory.epoch.is_inherited() {
            lock(&self.inventory.entries).remove(self.index);
        }
    }
}
