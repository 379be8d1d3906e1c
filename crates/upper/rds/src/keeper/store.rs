//! The descriptor store by which clients keep a keeper's state alive.
//!
//! In flight on it are the journal's file and the TCP sockets, whose buffers hold messages that TCP
//! has acknowledged. It has a name, by which a keeper that a new client has started learns that
//! there is state to recover.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::rc::{Rc, Weak};

use rustix::fs::{Stat, fstat};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, geteuid, pidfd_getfd, pidfd_open};
use softverbs_os::{Fd, fd_store};

use crate::Result;
use crate::shared::{create_file, file_len};

/// With this many in flight they are joined, as each takes up room in the socket's buffer.
const MAX_MESSAGES: usize = 64;

/// A hash of a keeper's user, fabric and network namespace. Only one keeper at a time has a scope,
/// so only that keeper may use the store that is named after it.
#[derive(Clone, Copy)]
pub struct Scope(u64);

impl Scope {
    pub fn of(user_listener: impl AsFd) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        // The cookie came with Linux 5.14. Unlike the file, it is there after `chroot`.
        let file = || rustix::fs::stat("/proc/self/ns/net").ok().map(|status| status.st_ino);
        let namespace = namespace_cookie(&user_listener).or_else(file);
        (net::getsockname(user_listener)?, namespace).hash(&mut hasher);
        Ok(Self(hasher.finish()))
    }

    fn name(self) -> String {
        format!("softverbs/rds-anchor/{:016x}", self.0)
    }
}

pub struct FdStore {
    socket: Fd,
    parked: RefCell<Vec<Weak<Fd>>>,
    /// How many messages are in flight. They may hold more than `parked` does.
    messages: Cell<usize>,
}

/// A store, with the journal's file and the TCP sockets by inode.
pub type Contents = (FdStore, Rc<Fd>, HashMap<u64, Rc<Fd>>);

fn namespace_cookie(socket: impl AsFd) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (fd, mut cookie, mut len) = (socket.as_fd().as_raw_fd(), 0_u64, 8);
    // SAFETY: the option stores at most `len` bytes.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &mut len)
    };
    (status == 0).then_some(cookie)
}

impl FdStore {
    /// Makes one with an empty journal. It fails with `EADDRINUSE` if some process holds another.
    pub fn create(scope: Scope) -> Result<Contents> {
        let socket = fd_store::create(&scope.name())?;
        let this = Self { socket, parked: RefCell::default(), messages: Cell::new(0) };
        let file = this.park(create_file(0)?)?;
        Ok((this, file, HashMap::new()))
    }

    /// Opens that of an earlier keeper. It fails with `EXDEV` if that had another scope.
    pub fn open(scope: Scope, socket: Fd) -> Result<Contents> {
        let name = SocketAddrUnix::try_from(net::getsockname(&socket)?)?;
        if name.abstract_name() != Some(scope.name().as_bytes()) {
            return Err(Errno::XDEV);
        }
        let this = Self { socket, parked: RefCell::default(), messages: Cell::new(0) };
        let (mut file, mut sockets) = (None, HashMap::new());
        for (_, descriptors) in fd_store::read(&this.socket)? {
            this.messages.update(|count| count + 1);
            for descriptor in descriptors.into_iter().map(Rc::new) {
                this.parked.borrow_mut().push(Rc::downgrade(&descriptor));
                if file_len(&descriptor).is_ok() {
                    file = Some(descriptor);
                } else {
                    sockets.insert(fstat(&descriptor)?.st_ino, descriptor);
                }
            }
        }
        Ok((this, file.ok_or(Errno::BADF)?, sockets))
    }

    /// Copies the store from a process of this user that holds it, where the kernel allows that.
    /// It is for when all such processes are stopped.
    pub fn find(scope: Scope) -> Option<Fd> {
        let (table, name) = (std::fs::read("/proc/self/net/unix").ok()?, scope.name());
        let table = String::from_utf8_lossy(&table);
        let row = table.lines().find(|row| row.ends_with(&format!(" @{name}")))?;
        let inode: u64 = row.split_whitespace().nth(6)?.parse().ok()?;
        let link = std::path::PathBuf::from(format!("socket:[{inode}]"));
        let number = |entry: &std::fs::DirEntry| entry.file_name().to_str()?.parse::<i32>().ok();
        std::fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let pid = Pid::from_raw(number(&process)?)?;
            let mut open = std::fs::read_dir(process.path().join("fd")).ok()?.flatten();
            let held = open.find(|it| std::fs::read_link(it.path()).is_ok_and(|to| to == link))?;
            let (holder, held) = (pidfd_open(pid, PidfdFlags::empty()).ok()?, number(&held)?);
            let copy = Fd::open(|| pidfd_getfd(holder, held, PidfdGetfdFlags::empty())).ok()?;
            let status = fstat(&copy).ok()?;
            (status.st_ino == inode && status.st_uid == geteuid().as_raw()).then_some(copy)
        })
    }

    /// Whether `descriptor` is a copy of it.
    pub fn is(&self, descriptor: impl AsFd) -> bool {
        let identity = |status: Stat| (status.st_dev, status.st_ino);
        fstat(descriptor).map(identity).is_ok_and(|it| fstat(self).map(identity) == Ok(it))
    }

    /// Keeps `descriptor` open for a successor until the result has been dropped.
    pub fn park(&self, descriptor: Fd) -> Result<Rc<Fd>> {
        self.send(&[descriptor.as_fd()])?;
        let descriptor = Rc::new(descriptor);
        self.parked.borrow_mut().push(Rc::downgrade(&descriptor));
        Ok(descriptor)
    }

    fn send(&self, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        fd_store::add(&self.socket, &[0], descriptors)?;
        self.messages.update(|count| count + 1);
        Ok(())
    }

    /// Lets go of what has been dropped. The rest is sent anew before the old messages are taken,
    /// so it is in flight at every moment.
    pub fn prune(&self) -> Result<()> {
        let (mut parked, old) = (self.parked.borrow_mut(), self.messages.get());
        let is_gone = |descriptor: &Weak<Fd>| descriptor.strong_count() == 0;
        if old < MAX_MESSAGES && !parked.iter().any(is_gone) {
            return Ok(());
        }
        let kept: Vec<_> = parked.iter().filter_map(Weak::upgrade).collect();
        for group in kept.chunks(fd_store::MAX_FDS) {
            self.send(&group.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        }
        for _ in 0..old {
            fd_store::remove_oldest(&self.socket)?;
            self.messages.update(|count| count - 1);
        }
        parked.retain(|descriptor| !is_gone(descriptor));
        Ok(())
    }
}

impl AsFd for FdStore {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::super::has_hung_up;
    use super::*;

    #[test]
    fn a_successor_gets_what_is_still_parked() {
        let scope = Scope(fastrand::u64(..));
        let (store, _file, _) = FdStore::create(scope).unwrap();
        assert_eq!(FdStore::create(scope).err(), Some(Errno::ADDRINUSE));
        let park = |_| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let parked = store.park(Fd::open(|| Result::<_>::Ok(ours.into())).unwrap()).unwrap();
            store.prune().unwrap();
            (parked, theirs)
        };
        let (mut parked, peers): (Vec<_>, Vec<_>) = (0..100).map(park).unzip();
        parked.truncate(90);
        store.prune().unwrap();
        let held = Fd::open(|| store.as_fd().try_clone_to_owned()).unwrap();
        drop((store, parked));
        let is_closed: Vec<_> = peers.iter().map(has_hung_up).collect();
        assert_eq!(is_closed, Vec::from_iter((0..100).map(|index| index >= 90)));
        assert_eq!(FdStore::open(scope, held).unwrap().2.len(), 90);
    }
}
