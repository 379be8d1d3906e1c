//! XRC domains: the SRQs that a receive QP may serve.
//!
//! A domain lives in one process. Two processes that open the same file each get their own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use softverbs_proto::verbs::{PdId, QpCaps, QpType};
use softverbs_wire::{Qpn, Srqn};

use crate::cq::CqRing;
use crate::os::fork::Fd;
use crate::os::{self, lock};
use crate::srq::SharedReceives;
use crate::{Context, Cq, Error, Pd, Qp, QpInit, Result, Srq};

/// An SRQ as a receive QP needs it.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub receives: Arc<SharedReceives>,
    pub cq: Arc<CqRing>,
    pd: PdId,
}

#[derive(Debug, Default)]
pub(crate) struct Domain {
    srqs: Mutex<HashMap<Srqn, Member>>,
    qps: Mutex<HashMap<Qpn, Weak<Qp>>>,
    /// Keeps the file's inode number from naming another file.
    _file: Option<Fd>,
}

/// The domains that belong to files, by device and inode.
#[derive(Default)]
pub(crate) struct XrcFiles(Mutex<HashMap<(u64, u64), Weak<Domain>>>);

/// What to do if a file has a domain, or has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    Existing,
    Create,
    CreateNew,
}

/// One context's handle on an XRC domain.
#[derive(Debug)]
pub struct Xrcd {
    domain: Arc<Domain>,
    /// A receive QP has neither of these, and uses those of each SRQ. They stay empty.
    pd: Arc<Pd>,
    cq: Arc<Cq>,
}

/// An SRQ's place in its domain.
#[derive(Debug)]
pub(crate) struct Enrolment {
    pub number: Srqn,
    domain: Arc<Domain>,
    _cq: Arc<Cq>,
}

/// A receive QP's domain, and the SRQ that it is acting for.
pub(crate) struct Target {
    domain: Arc<Domain>,
    selected: Mutex<Option<Member>>,
}

impl XrcFiles {
    fn open(&self, file: BorrowedFd<'_>, mode: OpenMode) -> Result<Arc<Domain>, Errno> {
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
                let domain = Arc::new(Domain { _file: Some(file), ..Domain::default() });
                files.insert(inode, Arc::downgrade(&domain));
                Ok(domain)
            }
        }
    }
}

impl Context {
    /// Opens the domain that belongs to `file`, or makes one that belongs to none.
    pub fn open_xrcd(self: &Arc<Self>, file: Option<(BorrowedFd<'_>, OpenMode)>) -> Result<Xrcd> {
        let node = self.node()?;
        let domain = match file {
            Some((file, mode)) => {
                node.xrc_files.open(file, mode).map_err(Error::os("open the XRC domain"))?
            }
            None => Arc::default(),
        };
        Ok(Xrcd { domain, pd: self.alloc_pd()?, cq: self.create_cq(1, None, u64::MAX)? })
    }
}

impl Xrcd {
    /// Like [`Pd::create_srq`]. Its receives complete to `cq`.
    pub fn create_srq(
        &self,
        (pd, cq): (&Arc<Pd>, &Arc<Cq>),
        max_wr: u32,
        max_sge: u32,
        tag: u64,
    ) -> Result<Arc<Srq>> {
        if ![pd.context(), cq.context()].iter().all(|other| Arc::ptr_eq(other, self.pd.context())) {
            return Err(Error::Invalid("the XRC domain, the PD and the CQ must be of one context"));
        }
        let mut srq = pd.new_srq(max_wr, max_sge, tag)?;
        let member =
            Member { receives: Arc::clone(&srq.shared), cq: Arc::clone(&cq.ring), pd: pd.id() };
        let mut srqs = lock(&self.domain.srqs);
        let number = loop {
            let number = Srqn::new(os::random() as u32);
            if let (Entry::Vacant(entry), 1..) = (srqs.entry(number), number.get()) {
                entry.insert(member);
                break number;
            }
        };
        srq.xrc = Some(Enrolment { number, domain: Arc::clone(&self.domain), _cq: Arc::clone(cq) });
        Ok(Arc::new(srq))
    }

    /// Creates a receive QP. `tag` identifies it in its events.
    pub fn create_qp(&self, tag: u64) -> Result<Arc<Qp>> {
        let init = QpInit {
            kind: QpType::XrcRecv,
            send_cq: Arc::clone(&self.cq),
            recv_cq: Arc::clone(&self.cq),
            srq: None,
            caps: QpCaps::default(),
            signal_all: false,
            tag,
        };
        let target = Target { domain: Arc::clone(&self.domain), selected: Mutex::default() };
        let qp = Arc::new(self.pd.new_qp(init, Some(Box::new(target)))?);
        let mut qps = lock(&self.domain.qps);
        // Sweeping only when the table would grow keeps the cost constant on average.
        if qps.len() == qps.capacity() {
            qps.retain(|_, qp| qp.strong_count() > 0);
        }
        qps.insert(qp.qpn(), Arc::downgrade(&qp));
        Ok(qp)
    }

    /// Another handle on a receive QP of the domain. Its events still go to its creator.
    pub fn open_qp(&self, qpn: Qpn) -> Result<Arc<Qp>> {
        let found = lock(&self.domain.qps).get(&qpn).and_then(Weak::upgrade);
        found.ok_or(Error::Invalid("the XRC domain has no receive QP of that number"))
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        lock(&self.domain.srqs).remove(&self.number);
    }
}

impl Target {
    /// Returns the SRQ's PD. If there is no such SRQ, the last one stays selected, since the QP may
    /// still hold a receive of it.
    pub fn select(&self, srq: Srqn) -> Option<PdId> {
        let member = lock(&self.domain.srqs).get(&srq).cloned()?;
        Some(lock(&self.selected).insert(member).pd)
    }

    pub fn with_selected<R>(&self, call: impl FnOnce(&Member) -> R) -> Option<R> {
        lock(&self.selected).as_ref().map(call)
    }
}
