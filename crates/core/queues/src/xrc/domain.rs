//! A domain as one of its members has it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use rustix::net::SocketType;
use softverbs_link::Links;
use softverbs_memory::MemoryTable;
use softverbs_os::reactor::Reactor;
use softverbs_os::{self as os, Fd, lock, unix};
use softverbs_proto::cm::Slot;
use softverbs_proto::verbs::PdId;
use softverbs_report::{Error, Result};
use softverbs_wire::{Qpn, Srqn};

use super::calls;
use super::member::Member;
use super::opened::{ForeignQp, ReceiveQp};
use super::server::Server;
use crate::completions::CqRing;
use crate::shared_receives::SharedReceives;

/// An SRQ as a receive QP needs it.
#[derive(Clone, Debug)]
pub struct XrcSrq {
    pub receives: Arc<SharedReceives>,
    pub cq: Arc<CqRing>,
    pub pd: PdId,
}

/// This process's part of a domain.
#[derive(Default)]
pub(super) struct Contents {
    srqs: Mutex<HashMap<Srqn, XrcSrq>>,
    qps: Mutex<HashMap<Qpn, Weak<dyn ReceiveQp>>>,
}

impl Contents {
    pub fn srq(&self, number: Srqn) -> Option<XrcSrq> {
        lock(&self.srqs).get(&number).cloned()
    }

    pub fn qp(&self, number: Qpn) -> Option<Arc<dyn ReceiveQp>> {
        lock(&self.qps).get(&number)?.upgrade()
    }
}

/// What the domain of a file has besides.
struct Sharing {
    /// Each member listens on this name, with its slot after it.
    name: String,
    slot: Slot,
    members: Mutex<HashMap<Slot, Arc<Member>>>,
    reactor: Arc<Reactor>,
    _server: Server,
    /// Keeps the file's inode number from naming another file.
    _file: Fd,
}

#[derive(Default)]
pub struct XrcDomain {
    pub(super) contents: Arc<Contents>,
    sharing: Option<Sharing>,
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

impl OpenMode {
    /// The errors are Linux's.
    fn check(self, exists: impl FnOnce() -> bool) -> Result<(), Errno> {
        match self {
            Self::Create => Ok(()),
            Self::Existing => exists().then_some(()).ok_or(Errno::AGAIN),
            Self::CreateNew => (!exists()).then_some(()).ok_or(Errno::INVAL),
        }
    }
}

/// An SRQ's place in its domain.
#[derive(Debug)]
pub struct XrcMembership {
    pub number: Srqn,
    domain: Arc<XrcDomain>,
}

impl XrcFiles {
    /// `slot` is that of the device with these `links` and this `memory`.
    pub fn open(
        &self,
        (file, mode): (BorrowedFd<'_>, OpenMode),
        (slot, links, memory): (Slot, &Links, &Arc<MemoryTable>),
    ) -> std::io::Result<Arc<XrcDomain>> {
        let stat = rustix::fs::fstat(file)?;
        let mut files = lock(&self.0);
        files.retain(|_, domain| domain.strong_count() > 0);
        let (disk, inode) = (stat.st_dev, stat.st_ino);
        if let Some(domain) = files.get(&(disk, inode)).and_then(Weak::upgrade) {
            return Ok(mode.check(|| true).map(|()| domain)?);
        }
        let settings = &links.env.settings;
        let identity = format!("{}/{}/{disk}/{inode}", os::user(), settings.name);
        let name =
            format!("softverbs/{}/xrc/{:x}", settings.fabric, os::stable_hash(identity.bytes()));
        // One process at a time looks for members and becomes one.
        let _alone = unix::when_free(|| unix::bind(&name, SocketType::DGRAM));
        let mut others = (0..=u8::MAX).filter_map(Slot::new).filter(|&other| other != slot);
        mode.check(|| others.any(|other| calls::connect(&format!("{name}/{other}")).is_ok()))?;
        let listener = unix::when_free(|| unix::listen(&format!("{name}/{slot}")))?;

        let contents = Arc::<Contents>::default();
        let sharing = Sharing {
            name,
            slot,
            members: Mutex::default(),
            reactor: Arc::clone(&links.env.reactor),
            _server: Server::start(listener, &contents, memory)?,
            _file: Fd::open(|| rustix::io::fcntl_dupfd_cloexec(file, 0))?,
        };
        let domain = Arc::new(XrcDomain { contents, sharing: Some(sharing) });
        files.insert((disk, inode), Arc::downgrade(&domain));
        Ok(domain)
    }
}

impl XrcDomain {
    pub fn add_srq(self: &Arc<Self>, member: XrcSrq) -> XrcMembership {
        let mut srqs = lock(&self.contents.srqs);
        loop {
            let random = os::random() as u32;
            let in_slot = self.sharing.as_ref().map(|it| it.slot.qpn(random as u16).get());
            let number = Srqn::new(in_slot.unwrap_or(random));
            if let (Entry::Vacant(entry), 1..) = (srqs.entry(number), number.get()) {
                entry.insert(member);
                return XrcMembership { number, domain: Arc::clone(self) };
            }
        }
    }

    /// Lets others open the QP by its number, for as long as it lives.
    pub fn add_qp(&self, number: Qpn, qp: Weak<dyn ReceiveQp>) {
        let mut qps = lock(&self.contents.qps);
        // Sweeping only when the table would grow keeps the cost constant on average.
        if qps.len() == qps.capacity() {
            qps.retain(|_, qp| qp.strong_count() > 0);
        }
        qps.insert(number, qp);
    }

    /// A receive QP of any member.
    pub fn open_qp(&self, number: Qpn) -> Result<Arc<dyn ReceiveQp>> {
        let found = match self.other_member(number.get()) {
            Some((sharing, slot)) => {
                ForeignQp::open(sharing.name_of(slot), number, &sharing.reactor)?.map(|it| it as _)
            }
            None => self.contents.qp(number),
        };
        found.ok_or(Error::Invalid("the XRC domain has no receive QP of that number"))
    }

    /// The other process that would have this SRQ.
    pub(super) fn owner_of(&self, srq: Srqn) -> Option<Arc<Member>> {
        let (sharing, slot) = self.other_member(srq.get())?;
        let new = || Arc::new(Member::new(sharing.name_of(slot)));
        Some(Arc::clone(lock(&sharing.members).entry(slot).or_insert_with(new)))
    }

    /// The slot in the number of a QP or an SRQ, unless it is ours.
    fn other_member(&self, number: u32) -> Option<(&Sharing, Slot)> {
        let (sharing, slot) = self.sharing.as_ref().zip(Slot::of_qp(Qpn::new(number)))?;
        (slot != sharing.slot).then_some((sharing, slot))
    }
}

impl Sharing {
    fn name_of(&self, member: Slot) -> String {
        format!("{}/{member}", self.name)
    }
}

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XrcDomain").field(&self.sharing.as_ref().map(|it| &it.name)).finish()
    }
}

impl Drop for XrcMembership {
    fn drop(&mut self) {
        lock(&self.domain.contents.srqs).remove(&self.number);
    }
}
