//! A socket, as its program has it.

mod keys;
mod options;
mod receive;
mod send;
mod waiting;

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use softverbs::keeper::{Fd, lock};

pub use self::options::{Buffer, Flag, Transport};
use self::send::Route;
use crate::session::{KEEPER_LOST, Session, exactly};
use crate::shared::records::Address;
use crate::shared::requests::{Reply, Request, SocketRequest};
use crate::shared::{Mailbox, Shared};
use crate::wire::PROBE_PORT;
use crate::{Memory, Report, Result};

/// A bound socket's place with one keeper.
struct Attachment {
    session: Arc<Session>,
    slot: usize,
    /// Another host's is under its port 0.
    routes: HashMap<SocketAddr, Route>,
}

impl Attachment {
    fn ask(&self, request: SocketRequest) -> Result<(Reply, Vec<Fd>)> {
        self.session.ask(&Request::Socket(self.slot, request), &[])
    }
}

pub(crate) struct Core {
    this: Weak<Self>,
    mailbox: Shared<Mailbox>,
    near: Fd,
    /// These two are what a new keeper, or a forked child, needs.
    far: OwnedFd,
    file: OwnedFd,
    inode: u64,
    /// Taken after the mailbox's `sending`.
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
    /// If the process has run out of descriptors or memory.
    pub fn new() -> io::Result<Self> {
        let (mailbox, file) = Mailbox::create()?;
        let (near, far) = Fd::open_several(|adopt| {
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .map(|(near, far)| (adopt(near), far))
        })?;
        sockopt::set_socket_send_buffer_size(&near, 0)?;
        let this = Self::of(mailbox, near, far, file)?;
        this.note_buffer_size(Buffer::Send, 0)?;
        this.note_buffer_size(Buffer::Receive, 0)?;
        Ok(this)
    }

    fn of(mailbox: Shared<Mailbox>, near: Fd, far: OwnedFd, file: OwnedFd) -> Result<Self> {
        let inode = rustix::fs::fstat(&near)?.st_ino;
        let (attachment, has_lent, targets) = Default::default();
        Ok(Self(Arc::new_cyclic(|this| Core {
            this: this.clone(),
            mailbox,
            near,
            far,
            file,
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
        let _sending = core.mailbox()?.sending.hold()?;
        if self.local_address().is_some() || address.port() == PROBE_PORT {
            return Err(Errno::INVAL.into());
        }
        let chosen = self.transport();
        let transport = chosen.map_or_else(Transport::from_env, |it| Ok(Some(it)))?;
        let attachment = core.attach(address, transport).map_err(|error| match error {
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
        let mailbox = self.0.mailbox()?;
        let _sending = mailbox.sending.hold()?;
        mailbox.options.peer.set(peer);
        Ok(())
    }

    /// What it is bound to.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.0.mailbox.options.address.get()
    }

    /// What it is connected to.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.0.mailbox.options.peer.get()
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
        let (file, far) =
            (fcntl_dupfd_cloexec(&self.0.file, 3)?, fcntl_dupfd_cloexec(&self.0.far, 3)?);
        let mailbox = Shared::open(&file).or(Err(Errno::BADF))?;
        let near = Fd::open(|| fcntl_dupfd_cloexec(descriptor, 3))?;
        let this = Self::of(mailbox, near, far, file)?;
        this.0.recover();
        Ok(this)
    }
}

impl Report {
    /// Asks the keeper, and starts one if there is none.
    ///
    /// # Errors
    ///
    /// If the keeper cannot be reached.
    pub fn take() -> io::Result<Self> {
        let [file] = exactly(Session::current()?.ask(&Request::Report, &[])?.1)?;
        let mut text = Vec::new();
        std::fs::File::from(file.as_fd().try_clone_to_owned()?).read_to_end(&mut text)?;
        Ok(serde_json::from_slice(&text)?)
    }
}

impl Core {
    fn mailbox(&self) -> Result<&Mailbox> {
        if self.near.is_inherited() { Err(Errno::BADF) } else { Ok(&self.mailbox) }
    }

    /// The caller holds `sending`.
    fn attach(&self, address: SocketAddr, transport: Option<Transport>) -> Result<Attachment> {
        let request = Request::Attach { address, transport, inode: self.inode };
        let attempt = || {
            let session = Session::current()?;
            match session.ask(&request, &[self.file.as_fd(), self.far.as_fd()])?.0 {
                Reply::Slot(slot) => {
                    session.adopt(self.this.clone());
                    Ok(Attachment { session, slot, routes: HashMap::new() })
                }
                _ => Err(Errno::PROTO),
            }
        };
        attempt().or_else(|error| if error == KEEPER_LOST { attempt() } else { Err(error) })
    }

    /// Runs `work` with the socket attached to a keeper, and again if that turns out to have died.
    fn attached<T>(&self, mut work: impl FnMut(&mut Attachment) -> Result<T>) -> Result<T> {
        let options = &self.mailbox()?.options;
        let _sending = self.mailbox.sending.hold()?;
        let mut slot = lock(&self.attachment);
        let mut attempt = || match &mut *slot {
            Some(attachment) if attachment.session.is_usable() => work(attachment),
            stale => {
                let address = options.address.get().ok_or(Errno::NOTCONN)?;
                work(stale.insert(self.attach(address, options.transport())?))
            }
        };
        attempt().or_else(|error| if error == KEEPER_LOST { attempt() } else { Err(error) })
    }

    fn ask(&self, request: SocketRequest) -> Result<Reply> {
        self.attached(|attachment| Ok(attachment.ask(request)?.0))
    }

    /// Attaches it if it is bound, and has the keeper look at it. A failure shows at the next send.
    pub(crate) fn recover(&self) {
        let _ = self.attached(|attachment| {
            attachment.session.call(attachment.slot);
            Ok(())
        });
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.near.is_inherited() {
            // These would take locks that the parent's threads may have held.
            let parts = (
                self.attachment.get_mut().map(Option::take),
                self.targets.get_mut().map(std::mem::take),
            );
            return std::mem::forget(parts);
        }
        if let Ok(Some(attachment)) = self.attachment.get_mut()
            && self.has_lent.load(SeqCst)
        {
            let _ = attachment.ask(SocketRequest::Release);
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
