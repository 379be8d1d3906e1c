//! What clients and the cluster's processes say to each other: JSON, on sockets that keep messages apart.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softverbs_os::unix;

use crate::error::Result;
use crate::layout::{Host, Rail};

const MAX_LEN: usize = 16 << 10;
const BACKLOG: i32 = 4096;

/// The answer to every request, and the report that a process is ready.
pub type Reply = Result<()>;

#[derive(Serialize, Deserialize)]
pub enum ToSupervisor {
    Link { host: Host, rails: Vec<Rail>, up: bool },
    Kill(Host),
    Start(Host),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum ToInit {
    /// Comes with a file that holds a [`JobSpec`], and the three standard streams. After the reply
    /// comes the job's wait status.
    Run,
    /// For the job of this connection. It has no reply.
    Signal(i32),
    /// A cable or a port has changed. The reply comes when the host has noticed.
    Refresh,
}

/// How a job is related to its client.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Session {
    /// It shares the terminal and the process group of the process that started the cluster.
    Shared,
    /// It has a session of its own, whose process group gets this signal, unless it is 0, if the client dies.
    Own { on_hangup: i32 },
}

/// A command, with what it would inherit if its client ran it.
#[derive(Serialize, Deserialize)]
pub struct JobSpec {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Of two with one name, the later counts.
    pub variables: Vec<(OsString, OsString)>,
    pub session: Session,
    pub(crate) folder: Option<OsString>,
    pub(crate) umask: u32,
    pub(crate) ignored_signals: Vec<i32>,
}

impl JobSpec {
    /// Leaves out the client's folder, and all its variables but the search path.
    #[must_use]
    pub fn on_its_own(mut self) -> Self {
        self.variables.retain(|(name, _)| name == "PATH");
        Self { folder: None, ..self }
    }

    /// A job's variables may be too long for a message.
    pub(crate) fn to_file(&self) -> io::Result<File> {
        let mut file = File::from(memfd_create("softverbs-job", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(self)?).and_then(|()| file.rewind()).map(|()| file)
    }

    pub(crate) fn from_file(file: OwnedFd) -> io::Result<Self> {
        let mut json = Vec::new();
        File::from(file).read_to_end(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }

    pub(crate) fn folder(&self) -> Option<PathBuf> {
        self.folder.clone().map(Into::into)
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Takes the place of any earlier listener at `path`.
pub fn listen(path: &Path) -> io::Result<OwnedFd> {
    let _ = std::fs::remove_file(path);
    let listener = socket()?;
    net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

pub fn accept(listener: impl AsFd) -> io::Result<OwnedFd> {
    Ok(net::accept_with(listener, SocketFlags::CLOEXEC)?)
}

pub fn connect(path: &Path) -> io::Result<OwnedFd> {
    let socket = socket()?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    Ok(unix::send(socket, &serde_json::to_vec(message)?, fds)?)
}

/// Waits until one of `fds` can be read, or for `timeout`, and says of each whether it can.
pub fn readable(fds: &[BorrowedFd<'_>], timeout: Option<Duration>) -> io::Result<Vec<bool>> {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect())
}

/// Waits for a message. A hang-up is an error.
pub fn receive_with_fds<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    readable(&[socket.as_fd()], None)?;
    let mut buffer = vec![0; MAX_LEN];
    let mut read = || unix::receive(&socket, &mut buffer, RecvFlags::empty());
    // A peer that has left something unread is reported once, ahead of its last messages.
    let (len, fds) = match read() {
        Err(rustix::io::Errno::CONNRESET) => read()?,
        outcome => outcome?,
    };
    if len == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end has gone"));
    }
    // The originals would be closed in a forked child, which is where a job needs them.
    let fds: io::Result<_> = fds.iter().map(|fd| fd.as_fd().try_clone_to_owned()).collect();
    Ok((serde_json::from_slice(&buffer[..len])?, fds?))
}

pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<T> {
    receive_with_fds(socket).map(|(message, _)| message)
}
