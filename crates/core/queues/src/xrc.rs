//! XRC domains: the SRQs that a receive QP may serve.
//!
//! A domain lives in one process. Two processes that open the same file each get their own.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use softverbs_os::{self as os, Fd, lock};
use softverbs_proto::verbs::PdId;
use softverbs_wire::{Qpn, Srqn};

use crate::completions::CqRing;
use crate::shared_receives::SharedReceives;

/// An SRQ as a receive QP needs it.
#[derive(Clone, Debug)]
pub struct XrcSrq {
    pub receives: Arc<SharedReceives>,
    pub cq: Arc<CqRing>,
    pub pd: PdId,
}

#[derive(Debug, Default)]
pub struct XrcDomain {
    srqs: Mutex<HashMap<Srqn, XrcSrq>>,
    /// The handles of its receive QPs, for those who open them by number.
    pub qps: Mutex<HashMap<Qpn, Weak<dyn Any + Send + Sync>>>,
    /// Keeps the file's inode number from naming another file.
    _file: Option<Fd>,
}

/// The domains that belong to files, by device and inode.
#[derive(Default)]
pub struct XrcFiles(Mutex<HashMap<(u64, u64), Weak<XrcDomain>>>);

/// What to do if a file has a domain, or has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    Existing,
    Create,
    CreateNew,
}

/// An SRQ's place in its domain.
#[derive(Debug)]
pub struct XrcMembership {
    pub number: Srqn,
    domain: Arc<XrcDomain>,
}

/// A receive QP's domain, and the SRQ that it is acting for.
pub struct XrcTarget {
    domain: Arc<XrcDomain>,
    selected: Mutex<Option<XrcSrq>>,
}

impl XrcFiles {
    pub fn open(&self, file: BorrowedFd<'_>, mode: OpenMode) -> Result<Arc<XrcDomain>, Errno> {
        let stat = rustix::fs::fstat(file)?;
        let mut files = lock(&self.0);
        files.retain(|_, domain| domain.strong_count() > 0);
        let inode = (stat.st_dev, stat.st_ino);
        match (files.get(&inode).and_then(Weak::upgrade), mode) {
            (Some(_), OpenMode::CreateNew) => Err(Errno::INVAL),
            (Some(domain), _) => Ok(domain),
            // As Linux has it.
            (None, OpenMode::Existing) => Err(Errno::AGAIN),
            (None, _) => {
                let file = Fd::open(|| rustix::io::fcntl_dupfd_cloexec(file, 0))?;
                let domain = Arc::new(XrcDomain { _file: Some(file), ..XrcDomain::default() });
                files.insert(inode, Arc::downgrade(&domain));
                Ok(domain)
            }
        }
    }
}

impl XrcDomain {
    pub fn add_srq(self: &Arc<Self>, member: XrcSrq) -> XrcMembership {
        let mut srqs = lock(&self.srqs);
        loop {
            let number = Srqn::new(os::random() as u32);
            if let (Entry::Vacant(entry), 1..) = (srqs.entry(number), number.get()) {
                entry.insert(member);
                return XrcMembership { number, domain: Arc::clone(self) };
            }
        }
    }
}

impl Drop for XrcMembership {
    fn drop(&mut self) {
        lock(&self.domain.srqs).remove(&self.number);
    }
}

impl XrcTarget {
    pub fn new(domain: &Arc<XrcDomain>) -> Box<Self> {
        Box::new(Self { domain: Arc::clone(domain), selected: Mutex::default() })
    }

    /// Returns the SRQ's PD. If there is no such SRQ, the last one stays selected, since the QP may
    /// still hold a receive of it.
    pub fn select(&self, srq: Srqn) -> Option<PdId> {
        let member = lock(&self.domain.srqs).get(&srq).cloned()?;
        Some(lock(&self.selected).insert(member).pd)
    }

    pub fn with_selected<R>(&self, call: impl FnOnce(&XrcSrq) -> R) -> Option<R> {
        lock(&self.selected).as_ref().map(call)
    }
}
