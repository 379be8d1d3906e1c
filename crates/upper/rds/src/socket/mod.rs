//! A socket, as its program has it.

mod inheritable;
mod keys;
mod memory;
mod message;
mod options;
mod receive;
mod send;
mod session;
mod waiting;

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwapOption;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{SocketAddrUnix, SocketFlags, SocketType, sockopt};
use softverbs_os::{Fd, lock, unix};

use self::inheritable::Inheritable;
use self::keys::Regions;
pub use self::memory::{Key, KeyUse, Memory, Operation};
pub use self::message::{Datagram, Message, Notification, Received};
use self::send::Route;
use self::session::{KEEPER_LOST, Session, with_any_keeper};
use crate::shared::records::Address;
use crate::shared::requests::{Reply, Request, SocketRequest, exactly};
use crate::shared::{Queue, SharedSock, socket_name};
use crate::wire::PROBE_PORT;
use crate::{Buffer, Report, Result, Transport};

/// What a bound socket has of the keeper that it is attached to.
struct Attachment {
    session: Arc<Session>,
    slot: usize,
    /// The routes by destination. That to another host is under its address with port 0.
    routes: BTreeMap<SocketAddr, Route>,
    regions: Regions,
}

impl Attachment {
    fn ask(&self, request: SocketRequest) -> Result<(Reply, Vec<Fd>)> {
        self.session.ask(&Request::Socket(self.slot, request), &[])
    }
}

struct Core {
    this: Weak<Self>,
    sock: SharedSock,
    near: Fd,
    /// These three are what a new keeper, or a forked child, needs.
    far: Arc<Inheritable>,
    file: Arc<Inheritable>,
    store: ArcSwapOption<Inheritable>,
    inode: u64,
    /// Taken after the socket's `sending`.
    attachment: Mutex<Option<Attachment>>,
    /// Whether the keeper may have a way into this process's memory.
    has_lent: AtomicBool,
    /// What Reads and atomics may yet write to.
    targets: Mutex<Vec<Memory>>,
}

/// An RDS socket. Clones refer to the same one.
///
/// Its descriptor is readable while [`Self::try_receive`] has something, and writable while the send
/// buffer has room. What it has sent is still delivered for five seconds after it has been dropped.
#[derive(Clone)]
pub struct Socket(Arc<Core>);

/// The address as sockets keep it, if it is that of one host.
fn unicast(address: SocketAddr) -> Result<SocketAddr> {
    let address = Address::from(address).get().ok_or(Errno::INVAL)?;
    let is_one = match address {
        SocketAddr::V4(it) => !it.ip().is_broadcast() && !it.ip().is_unspecified(),
        SocketAddr::V6(it) => !it.ip().is_unicast_link_local() || it.scope_id() != 0,
    };
    if is_one && !address.ip().is_multicast() { Ok(address) } else { Err(Errno::INVAL) }
}

impl Socket {
    /// A socket that is not yet bound.
    ///
    /// # Errors
    ///
    /// If the process has run out of descriptors or memory, and `EFBIG` if its limit on the size of
    /// a file is below 6.2 MiB.
    pub fn new() -> io::Result<Self> {
        let keep = |original: Fd| Inheritable::duplicate(original).map(Arc::new);
        let (sock, file) = SharedSock::create()?;
        let file = keep(file)?;
        let [near, far] = unix::pair(SocketType::SEQPACKET, SocketFlags::empty())?;
        sockopt::set_socket_send_buffer_size(&near, 0)?;
        let this = Self::of(sock, near, keep(far)?, file)?;
        // If the name is taken, it looks open to a keeper all the same.
        let name = SocketAddrUnix::new_abstract_name(socket_name(this.0.inode).as_bytes())?;
        let _ = rustix::net::bind(&this, &name);
        this.note_buffer_size(Buffer::Send, 0)?;
        this.note_buffer_size(Buffer::Receive, 0)?;
        Ok(this)
    }

    fn of(
        sock: SharedSock,
        near: Fd,
        far: Arc<Inheritable>,
        file: Arc<Inheritable>,
    ) -> Result<Self> {
        let inode = rustix::fs::fstat(&near)?.st_ino;
        let (store, attachment, has_lent, targets) = Default::default();
        Ok(Self(Arc::new_cyclic(|this| Core {
            this: this.clone(),
            sock,
            near,
            far,
            file,
            store,
            inode,
            attachment,
            has_lent,
            targets,
        })))
    }

    /// A new socket at one of this host's addresses. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// Those of [`Self::bind_to`].
    pub fn bind(address: impl Into<SocketAddr>) -> io::Result<Self> {
        let socket = Self::new()?;
        socket.bind_to(address.into()).map(|()| socket)
    }

    /// Binds it, which it needs in order to send.
    ///
    /// # Errors
    ///
    /// `EINVAL` for a wildcard, a group, port 1, or a second call; `EADDRNOTAVAIL`; `EADDRINUSE`; or
    /// `ENOPROTOOPT` if the transport that was chosen does not have the address.
    pub fn bind_to(&self, address: SocketAddr) -> io::Result<()> {
        let (address, core) = (unicast(address)?, &*self.0);
        let _sending = core.sock()?.sending.hold()?;
        if self.local_address().is_some() || address.port() == PROBE_PORT {
            return Err(Errno::INVAL.into());
        }
        let chosen = self.transport();
        let transport = chosen.map_or_else(Transport::from_env, |it| Ok(Some(it)))?;
        let attachment = with_any_keeper(|| core.attach(address, transport));
        let attachment = attachment.map_err(|error| match error {
            // The program knows nothing of the variable's choice.
            Errno::NOPROTOOPT if chosen.is_none() => Errno::ADDRNOTAVAIL,
            other => other,
        })?;
        *lock(&core.attachment) = Some(attachment);
        Ok(())
    }

    /// Sets where messages that have no address go. Nothing is sent.
    ///
    /// # Errors
    ///
    /// `EDESTADDRREQ` for a wildcard, and `EINVAL` for a group.
    pub fn connect(&self, peer: impl Into<SocketAddr>) -> io::Result<()> {
        let peer = peer.into();
        let peer =
            if peer.ip().is_unspecified() { Err(Errno::DESTADDRREQ) } else { unicast(peer) }?;
        let sock = self.0.sock()?;
        let _sending = sock.sending.hold()?;
        sock.options.peer.set(peer);
        Ok(())
    }

    /// What it is bound to.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.0.sock.options.address.get()
    }

    /// What it is connected to.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.0.sock.options.peer.get()
    }

    /// Gives up all that it has sent to `peer` and that is not yet acknowledged, and frees its share
    /// of the send buffer. Some of it may arrive all the same.
    ///
    /// # Errors
    ///
    /// `ENOTCONN` if it is not bound.
    pub fn cancel(&self, peer: impl Into<SocketAddr>) -> io::Result<()> {
        let peer = peer.into();
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        Ok(self.0.ask(SocketRequest::Cancel(peer)).map(drop)?)
    }

    /// Breaks the connections between its address and `peer`, as a failure would. They are made
    /// again, and no message is lost.
    ///
    /// # Errors
    ///
    /// `ENOTCONN` if it is not bound.
    pub fn reset_connection(&self, peer: IpAddr) -> io::Result<()> {
        Ok(self.0.ask(SocketRequest::Reset(peer.to_canonical())).map(drop)?)
    }

    /// In a forked child, a handle to the parent's socket, which is the child's `descriptor`. Keys
    /// and operations go on referring to the memory of the process that made them.
    ///
    /// # Errors
    ///
    /// `EBADF` if the child has closed descriptors that it did not open.
    pub fn inherit(&self, descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        let Core { far, file, store, .. } = &*self.0;
        if !far.is_intact() || !file.is_intact() {
            return Err(Errno::BADF.into());
        }
        let near = Fd::open(|| fcntl_dupfd_cloexec(descriptor, 3))?;
        let this = Self::of(SharedSock::open(file)?, near, far.clone(), file.clone())?;
        this.0.store.store(store.load_full().filter(|store| store.is_intact()));
        let _ = this.0.recover();
        Ok(this)
    }

    /// In a forked child that leaks the parent's socket, lets go of its descriptors and memory.
    ///
    /// # Safety
    ///
    /// Neither it nor a clone may be used or dropped afterwards.
    #[doc(hidden)]
    pub unsafe fn disown(&self) {
        let Core { sock, far, file, store, .. } = &*self.0;
        store.store(None);
        // SAFETY: the originals are never dropped.
        drop(unsafe { (std::ptr::read(sock), std::ptr::read(far), std::ptr::read(file)) });
    }
}

impl Report {
    /// Asks the keeper, and starts one if there is none.
    ///
    /// # Errors
    ///
    /// If the keeper cannot be reached.
    pub fn take() -> io::Result<Self> {
        let ask = || Session::find_or_begin(None)?.ask(&Request::Report, &[]);
        let [file] = exactly(with_any_keeper(ask)?.1)?;
        let mut text = Vec::new();
        std::fs::File::from(file.as_fd().try_clone_to_owned()?).read_to_end(&mut text)?;
        Ok(serde_json::from_slice(&text)?)
    }
}

impl Core {
    fn sock(&self) -> Result<&SharedSock> {
        if self.near.is_inherited() { Err(Errno::BADF) } else { Ok(&self.sock) }
    }

    /// The caller holds `sending`.
    fn attach(&self, address: SocketAddr, transport: Option<Transport>) -> Result<Attachment> {
        let (keeper, store) = (self.sock.options.keeper.load(SeqCst), self.store.load_full());
        let session = Session::find_or_begin(store.as_ref().map(|it| (keeper, it.as_fd())))?;
        // First, so that nothing can fail once the port is bound.
        let store = session.adopt(self.this.clone())?;
        let request = Request::Attach { address, transport, inode: self.inode };
        let outcome = session.ask(&request, &[self.file.as_fd(), self.far.as_fd()]);
        // A keeper that is killed may have bound it without saying so.
        if matches!(outcome, Ok(_) | Err(KEEPER_LOST)) {
            self.store.store(Some(store));
        }
        let Reply::Slot(slot) = outcome?.0 else { return Err(Errno::PROTO) };
        Ok(Attachment { session, slot, routes: BTreeMap::new(), regions: Regions::default() })
    }

    /// Runs `work` with the socket attached to a keeper, and again if that turns out to have died.
    fn attached<T>(&self, mut work: impl FnMut(&mut Attachment) -> Result<T>) -> Result<T> {
        let _sending = self.sock()?.sending.hold()?;
        let (options, mut slot) = (&self.sock.options, lock(&self.attachment));
        with_any_keeper(|| {
            if let Some(attachment) = slot.as_mut().filter(|it| it.session.is_usable()) {
                if attachment.session.keeper == options.keeper.load(SeqCst) {
                    return work(attachment);
                }
                // Another process that has the socket has noticed the keeper's death first.
                attachment.session.end();
            }
            let address = options.address.get().ok_or(Errno::NOTCONN)?;
            work(slot.insert(self.attach(address, options.transport())?))
        })
    }

    fn ask(&self, request: SocketRequest) -> Result<Reply> {
        self.attached(|attachment| Ok(attachment.ask(request)?.0))
    }

    /// Attaches it if it is bound, and has the keeper look at it.
    fn recover(&self) -> Result<()> {
        let outcome = self.attached(|attachment| {
            attachment.session.mark_pending(attachment.slot);
            Ok(())
        });
        outcome.or_else(|error| if error == Errno::NOTCONN { Ok(()) } else { Err(error) })
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.near.is_inherited() {
            // These would take locks that the parent's threads may have held.
            std::mem::forget(self.attachment.get_mut().map(Option::take));
            std::mem::forget(self.targets.get_mut().map(std::mem::take));
            return;
        }
        let Ok(Some(attachment)) = self.attachment.get_mut() else { return };
        if self.has_lent.load(SeqCst) {
            let _ = attachment.ask(SocketRequest::Release);
        }
        // Only this process can give the next keeper what the last has not yet taken.
        if !self.sock.positions(Queue::Outbox).is_empty() && attachment.session.has_lost_keeper() {
            attachment.session.end();
            let _ = self.recover();
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.near.as_fd()
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Socket").field(&self.local_address()).finish()
    }
}
