//! A process's session with the keeper.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use softverbs::keeper::Channel;
use softverbs_os::mapping::Mapping;
use softverbs_os::{Fd, Worker, lock};

use super::{Core, Inheritable};
use crate::program_memory::MemoryExport;
use crate::shared::requests::{self, Answer, Reply, Request, exactly};
use crate::shared::{PendingSlots, Queue, SharedSock};
use crate::{Result, errno, keeper};

/// What a request gives if the keeper has gone.
pub const KEEPER_LOST: Errno = Errno::NETDOWN;
/// How long a call goes on starting keepers that end before they have answered it.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before a keeper that cannot serve yet is asked again.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// No lock: a fork could leave it held.
static CURRENT: ArcSwapOption<Weak<Session>> = ArcSwapOption::const_empty();

/// A socket of the same keeper, as a local sender maps it.
pub struct LocalPeer {
    pub sock: SharedSock,
    pub far: Fd,
}

impl LocalPeer {
    pub fn is_open(&self) -> bool {
        !self.sock.options.is_closed.load(SeqCst)
    }

    /// One that is closed stays full, and the keeper may be past waking those who wait for it.
    pub fn is_congested(&self) -> bool {
        self.sock.congestion.is_congested.load(SeqCst) && self.is_open()
    }
}

/// A process's connection to one keeper. It lasts while a socket or a [`crate::Memory`] uses it.
pub struct Session {
    pub id: u64,
    pub keeper: u64,
    channel: Channel,
    /// Held from a request until its answer.
    turn: Mutex<()>,
    pending: Mapping<PendingSlots>,
    doorbell: Fd,
    monitor: Arc<KeeperMonitor>,
    thread: Worker,
    /// By inode. All sockets share them, because each takes a descriptor.
    local_peers: Mutex<HashMap<u64, Weak<LocalPeer>>>,
}

/// What a session shares with its thread, which serves the keeper and notices its death.
struct KeeperMonitor {
    channel: Channel,
    export: MemoryExport,
    is_over: AtomicBool,
    /// Taken by the thread when the keeper dies, or by the session when it is dropped.
    members: Mutex<Option<Members>>,
}

struct Members {
    /// These are attached again if the keeper dies.
    sockets: Vec<Weak<Core>>,
    store: Fd,
    /// The copy of the store that the sockets share. A forked child keeps it with them.
    sockets_store: Weak<Inheritable>,
}

/// Repeats `attempt` for as long as keepers are lost during it.
pub fn with_any_keeper<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut first_loss = None;
    loop {
        match attempt() {
            Err(KEEPER_LOST) if first_loss.is_none() => first_loss = Some(Instant::now()),
            Err(KEEPER_LOST) if first_loss.is_some_and(|at| at.elapsed() < RETRY_TIMEOUT) => {
                std::thread::sleep(RETRY_PAUSE)
            }
            outcome => return outcome,
        }
    }
}

fn exchange(
    channel: &Channel,
    request: &Request,
    with: &[BorrowedFd<'_>],
) -> Result<(Reply, Vec<Fd>)> {
    let mut bytes = [0; requests::MAX_LEN];
    let sent = channel.send(&requests::encode(request), with);
    let received = sent.and_then(|()| channel.receive(&mut bytes, None));
    let (len, descriptors) = received.map_err(|error| match errno(error) {
        Errno::PIPE | Errno::CONNRESET => KEEPER_LOST,
        other => other,
    })?;
    let answer: Answer = serde_json::from_slice(&bytes[..len]).or(Err(Errno::PROTO))?;
    Ok((answer.map_err(Errno::from_raw_os_error)?, descriptors))
}

impl KeeperMonitor {
    /// A program that waits in `poll` would never learn by itself that its keeper has gone.
    fn run(&self) {
        self.export.serve(&self.channel);
        self.end();
        let members = lock(&self.members).take();
        let mut sockets = members.map(|members| members.sockets).unwrap_or_default();
        for tries in 1.. {
            sockets.retain(|socket| socket.upgrade().is_some_and(|it| it.recover().is_err()));
            if sockets.is_empty() {
                return;
            }
            std::thread::sleep(RETRY_PAUSE * tries.min(20));
        }
    }

    fn end(&self) {
        self.is_over.store(true, SeqCst);
        self.export.shut();
    }
}

impl Session {
    /// This process's session, which is begun if there is none. A socket that is bound gives its
    /// `last` keeper and the store. It stays with that keeper, and otherwise a new one carries on
    /// from the store.
    pub fn find_or_begin(last: Option<(u64, BorrowedFd<'_>)>) -> Result<Arc<Self>> {
        let found = CURRENT.load().as_deref().and_then(Weak::upgrade).filter(|it| it.is_usable());
        let other = last.filter(|&(id, _)| found.as_ref().is_none_or(|it| it.keeper != id));
        let session = match (other.and_then(|(id, store)| keeper::connect_to(id, store)), found) {
            (None, Some(session)) => return Ok(session),
            (channel, _) => Self::begin(channel, last.map(|(_, store)| store))?,
        };
        // A thread that loses a race keeps a session of its own, which does no harm.
        CURRENT.store(Some(Arc::new(Arc::downgrade(&session))));
        Ok(session)
    }

    fn begin(mut connected: Option<Channel>, store: Option<BorrowedFd<'_>>) -> Result<Arc<Self>> {
        let hello = Request::Hello { settings: keeper::settings_hash() };
        let [ours, theirs] = Channel::pair().map_err(errno)?;
        let mut handed_over = None::<Fd>;
        loop {
            let channel = connected.take().map_or_else(keeper::connect, Ok).map_err(errno)?;
            let store = handed_over.as_ref().map(AsFd::as_fd).or(store);
            let with: Vec<_> = std::iter::once(theirs.as_fd()).chain(store).collect();
            match exchange(&channel, &hello, &with) {
                Ok((Reply::Welcome { session, keeper }, descriptors)) => {
                    return Self::start((session, keeper), [channel, ours], exactly(descriptors)?);
                }
                Ok((Reply::MakingWay, mut descriptors)) => {
                    handed_over = descriptors.pop().or(handed_over);
                    // The keeper gives up its name before it hangs up.
                    let _ = channel.receive(&mut [0], None);
                }
                Ok(_) => return Err(Errno::PROTO),
                Err(Errno::AGAIN) => std::thread::sleep(RETRY_PAUSE),
                Err(error) => return Err(error),
            }
        }
    }

    fn start(
        (id, keeper): (u64, u64),
        [channel, watched]: [Channel; 2],
        [pending, doorbell, store]: [Fd; 3],
    ) -> Result<Arc<Self>> {
        let pending = Mapping::inheritable(pending)?;
        let members = Members { sockets: Vec::new(), store, sockets_store: Weak::new() };
        let monitor = Arc::new(KeeperMonitor {
            channel: watched,
            export: MemoryExport::new(keeper),
            is_over: false.into(),
            members: Mutex::new(Some(members)),
        });
        let shared = monitor.clone();
        let thread = Worker::spawn("softverbs-rds", move || shared.run()).map_err(errno)?;
        let (turn, local_peers) = Default::default();
        Ok(Arc::new(Self {
            id,
            keeper,
            channel,
            turn,
            pending,
            doorbell,
            monitor,
            thread,
            local_peers,
        }))
    }

    pub fn export(&self) -> &MemoryExport {
        &self.monitor.export
    }

    /// Notes that the keeper has gone.
    pub fn end(&self) {
        self.monitor.end();
    }

    pub fn is_usable(&self) -> bool {
        !self.monitor.is_over.load(SeqCst) && !self.channel.is_inherited()
    }

    /// Whether the keeper has gone, even if the thread has not yet noticed.
    pub fn has_lost_keeper(&self) -> bool {
        keeper::has_hung_up(&self.channel)
    }

    /// Has `socket` attached again if the keeper dies, and returns the store that it is to hold.
    pub(super) fn adopt(&self, socket: Weak<Core>) -> Result<Arc<Inheritable>> {
        let mut members = lock(&self.monitor.members);
        let Members { sockets, store, sockets_store } = members.as_mut().ok_or(KEEPER_LOST)?;
        if sockets.len() == sockets.capacity() {
            sockets.retain(|socket| socket.strong_count() > 0);
        }
        sockets.push(socket);
        let duplicate = || Inheritable::duplicate(&*store).map(Arc::new);
        let shared = sockets_store.upgrade().map_or_else(duplicate, Ok)?;
        *sockets_store = Arc::downgrade(&shared);
        Ok(shared)
    }

    /// The socket that has `inode`, and whose descriptors have come in a reply. Its `lane` is mapped
    /// if there is room for that.
    pub fn local_peer(
        &self,
        (inode, lane): (u64, Option<usize>),
        descriptors: Vec<Fd>,
    ) -> Result<Arc<LocalPeer>> {
        let ([file, far], mut known) = (exactly(descriptors)?, lock(&self.local_peers));
        let local_peer = match known.get(&inode).and_then(Weak::upgrade) {
            Some(found) if found.is_open() => found,
            _ => {
                let new = Arc::new(LocalPeer { sock: SharedSock::open(&file)?, far });
                known.retain(|_, local_peer| local_peer.strong_count() > 0);
                known.insert(inode, Arc::downgrade(&new));
                new
            }
        };
        lane.map(|lane| local_peer.sock.map(Queue::Lane(lane), &file));
        Ok(local_peer)
    }

    pub fn ask(&self, request: &Request, with: &[BorrowedFd<'_>]) -> Result<(Reply, Vec<Fd>)> {
        let _turn = lock(&self.turn);
        let outcome = exchange(&self.channel, request, with);
        if matches!(outcome, Err(KEEPER_LOST)) {
            self.end();
        }
        outcome
    }

    /// Tells the keeper that the socket in `slot` has work for it.
    pub fn mark_pending(&self, slot: usize) {
        if self.pending.mark_pending(slot) {
            let _ = rustix::io::write(&self.doorbell, &1_u64.to_ne_bytes());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A thread that has taken the members may be waiting for a lock that this one holds. It
        // ends by itself.
        if self.channel.is_inherited() || lock(&self.monitor.members).take().is_none() {
            return;
        }
        let _ = shutdown(&self.monitor.channel, Shutdown::Both);
        self.thread.join();
    }
}
