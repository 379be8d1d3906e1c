//! A background process for state that must outlive any one program, as it would in the kernel.
//!
//! A [`Keeper`] is one process for each user and fabric. The first program that asks for it starts
//! it, with that program's `SOFTVERBS_*` settings. It needs no file on disk: it is the program's own
//! code, entered from a constructor, or a fork of the program where that cannot be run again.
//!
//! ```no_run
//! use softverbs::keeper::{Listener, Keeper};
//!
//! // SAFETY: the constructor below enters it.
//! static KEEPER: Keeper = unsafe { Keeper::new("greeter/1", serve) };
//!
//! #[used]
//! #[unsafe(link_section = ".init_array.00102")]
//! static CONSTRUCTOR: extern "C" fn() = {
//!     extern "C" fn enter() {
//!         // SAFETY: this is a constructor.
//!         unsafe { KEEPER.enter_if_asked() }
//!     }
//!     enter
//! };
//!
//! fn serve(listener: Listener) {
//!     while let Some(client) = listener.accept() {
//!         let _ = client.send(b"hello", &[]);
//!     }
//! }
//!
//! let (len, _) = KEEPER.connect()?.receive(&mut [0; 16], None)?;
//! # Ok::<(), std::io::Error>(())
//! ```

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketFlags, SocketType};
use softverbs_engine::{Setting, Settings};
use softverbs_os::keeper::{Entry, connect_or_launch, keeps_parent_waiting};
pub use softverbs_os::mapping::{checked_len, grow, unshrinkable_file};
pub use softverbs_os::sched::idle;
use softverbs_os::unix;
use softverbs_os::wait::Deadline;
pub use softverbs_os::{Fd, Worker, lock, spawn};

use crate::Backend;
use crate::backend::engine_error;

/// A process that is started on demand, detached from whoever asked for it.
#[derive(Debug)]
pub struct Keeper {
    name: &'static str,
    serve: fn(Listener),
}

impl Keeper {
    /// `name` should have a version in it. The process ends when `serve` returns.
    ///
    /// # Safety
    ///
    /// A constructor in the same program or library must call [`Self::enter_if_asked`]. Otherwise
    /// starting the keeper would run the program again.
    pub const unsafe fn new(name: &'static str, serve: fn(Listener)) -> Self {
        Self { name, serve }
    }

    /// Does not return if this process is to be the keeper.
    ///
    /// # Safety
    ///
    /// Only a constructor of priority 102 may call it, since it closes descriptors.
    pub unsafe fn enter_if_asked(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.entry().enter_if_asked() }
    }

    fn entry(&self) -> Entry<impl Fn(&str, Fd)> {
        // SAFETY: whoever called `new` has promised the constructor.
        unsafe { Entry::new(self.name, |_: &str, socket| (self.serve)(Listener(socket))) }
    }

    /// The variables that a keeper would get if this process started it.
    pub fn settings() -> Vec<(&'static str, OsString)> {
        let names = Setting::all().map(|setting| setting.variable);
        let names = names.chain([Backend::VARIABLE, Backend::DEVICE_VARIABLE]);
        names.filter_map(|name| Some((name, std::env::var_os(name)?))).collect()
    }

    /// Connects to the keeper, and starts it if need be. A keeper that is just ending closes the
    /// channel without an answer.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, another user holds its name, or no process can be started.
    pub fn connect(&self) -> io::Result<Channel> {
        let fabric = Settings::from_env().map_err(|it| engine_error(it.into()))?.fabric;
        let name = format!("softverbs/{fabric}/{}/{}", self.name, softverbs_os::user());
        let launch = |listener| self.entry().launch("", &listener, Self::settings());
        connect_or_launch(&name, launch).map(Channel)
    }
}

/// Where a keeper's clients arrive. Its descriptor is readable while one waits.
#[derive(Debug)]
pub struct Listener(Fd);

impl Listener {
    /// Takes the next client, if there is one. Other users are turned away. It never waits.
    pub fn accept(&self) -> Option<Channel> {
        let mut callers = std::iter::from_fn(|| unix::accept(&self.0).ok());
        callers.find(|caller| unix::is_own_user(caller)).map(Channel)
    }

    /// Whether one of `clients` has adopted this keeper, as a container's first process does, and has
    /// no child among the others. If it waited for all its children it would wait for ever, so the
    /// keeper should end. The next one that such a client starts is hidden from it.
    pub fn is_last_child_of_client<'a>(&self, clients: impl Iterator<Item = &'a Channel>) -> bool {
        let pid_of = |socket: BorrowedFd<'_>| unix::credentials(socket).map_or(0, |it| it.pid);
        let Some(parent) = rustix::process::getppid().map(|pid| pid.as_raw_pid()) else {
            return false;
        };
        let pids: Vec<_> = clients.map(|client| pid_of(client.as_fd())).collect();
        pids.contains(&parent)
            && pid_of(self.as_fd()) != parent
            && !pids.into_iter().any(keeps_parent_waiting)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Carries messages and descriptors between two processes. A forked child does not keep it, so a
/// hang-up means that the other process has gone.
#[derive(Debug)]
pub struct Channel(Fd);

impl Channel {
    /// Makes two channels that are connected to each other.
    ///
    /// # Errors
    ///
    /// If the process has run out of descriptors.
    pub fn pair() -> io::Result<[Self; 2]> {
        Ok(unix::pair(SocketType::SEQPACKET, SocketFlags::NONBLOCK)?.map(Self))
    }

    /// Sends a message that is not empty, with up to 16 descriptors. It never waits.
    ///
    /// # Errors
    ///
    /// If the other end has gone, or has too much unread.
    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        Ok(unix::send(&self.0, message, descriptors)?)
    }

    /// Takes the next message, and returns its length and descriptors. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// [`io::ErrorKind::WouldBlock`] if none came in time, and otherwise the other end has gone.
    pub fn receive(
        &self,
        into: &mut [u8],
        timeout: impl Into<Option<Duration>>,
    ) -> io::Result<(usize, Vec<Fd>)> {
        let deadline = Deadline::after(timeout.into());
        loop {
            match unix::receive(&self.0, into, RecvFlags::empty()) {
                Ok((0, _)) => return Err(Errno::CONNRESET.into()),
                Err(Errno::AGAIN) if !deadline.has_passed() => {
                    _ = deadline.wait_for([self.as_fd()])
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// The user that the other end had when it connected or began to listen.
    ///
    /// # Errors
    ///
    /// If the descriptor is no longer a Unix socket.
    pub fn user(&self) -> io::Result<u32> {
        Ok(unix::credentials(&self.0)?.uid)
    }

    /// Whether this is a forked child's copy, which must not be used.
    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }
}

/// For an end of a [`Channel::pair`] that has come in a message.
impl From<Fd> for Channel {
    fn from(descriptor: Fd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
