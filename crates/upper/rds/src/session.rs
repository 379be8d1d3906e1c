//! A process's dealings with the keeper.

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

use crate::reach::Opening;
use crate::shared::requests::{self, Answer, Reply, Request};
use crate::shared::{Board, Mailbox, Queue};
use crate::socket::{Core, Inheritable};
use crate::{Result, errno, keeper};

/// What a request gives if the keeper has gone.
pub const KEEPER_LOST: Errno = Errno::NETDOWN;
/// How long a call goes on starting keepers that end before they have answered it.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before a keeper that cannot serve yet is asked again.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// No lock: a fork could leave it held.
static CURRENT: ArcSwapOption<Weak<Session>> = ArcSwapOption::const_empty();

/// A socket of the same keeper, as those who send to it have it.
pub struct Neighbour {
    pub mailbox: Mailbox,
    pub far: Fd,
}

impl Neighbour {
    pub fn is_open(&self) -> bool {
        !self.mailbox.options.is_closed.load(SeqCst)
    }

    /// One that is closed stays full, and the keeper may be past waking those who wait for it.
    pub fn is_congested(&self) -> bool {
        self.mailbox.congestion.is_congested.load(SeqCst) && self.is_open()
    }
}

/// A process's connection to one keeper. It lasts while a socket or a [`crate::Memory`] uses it.
pub struct Session {
    pub id: u64,
    pub keeper: u64,
    channel: Channel,
    /// Held from a request until its answer.
    turn: Mutex<()>,
    board: Mapping<Board>,
    doorbell: Fd,
    watcher: Arc<Watcher>,
    thread: Worker,
    /// By inode. All sockets share them, because each takes a descriptor.
    neighbours: Mutex<HashMap<u64, Weak<Neighbour>>>,
}

/// What a session shares with its thread, which serves the keeper and notices its death.
struct Watcher {
    channel: Channel,
    opening: Opening,
    is_over: AtomicBool,
    /// Taken by the thread when the keeper dies, or by the session when it is dropped.
    members: Mutex<Option<Members>>,
}

struct Members {
    /// These are attached again if the keeper dies.
    sockets: Vec<Weak<Core>>,
    anchor: Fd,
    /// The copy of that which the sockets share. A forked child keeps it with them.
    sockets_anchor: Weak<Inheritable>,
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
    let (len, descriptors) =
        sent.and_then(|()| channel.receive(&mut bytes, None)).map_err(|error| {
            match errno(error) {
                Errno::PIPE | Errno::CONNRESET => KEEPER_LOST,
                other => other,
            }
        })?;
    let answer: Answer = serde_json::from_slice(&bytes[..len]).or(Err(Errno::PROTO))?;
    Ok((answer.map_err(Errno::from_raw_os_error)?, descriptors))
}

/// The descriptors of a reply, some of which the kernel drops if the process has too many.
pub fn exactly<const N: usize>(descriptors: Vec<Fd>) -> Result<[Fd; N]> {
    descriptors.try_into().or(Err(Errno::MFILE))
}

impl Watcher {
    /// A program that waits in `poll` would never learn by itself that its keeper has gone.
    fn run(&self) {
        self.opening.serve(&self.channel);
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
        self.opening.shut();
    }
}

impl Session {
    /// That of this process, which is begun if there is none.
    pub fn current() -> Result<Arc<Self>> {
        with_any_keeper(|| Self::find_or_begin(None))
    }

    /// One attempt at [`Self::current`]. A socket that is bound gives its `last` keeper and the
    /// anchor. It stays with that keeper, and otherwise a new one carries on from the anchor.
    pub fn find_or_begin(last: Option<(u64, BorrowedFd<'_>)>) -> Result<Arc<Self>> {
        let found = CURRENT.load().as_deref().and_then(Weak::upgrade).filter(|it| it.is_usable());
        let other = last.filter(|&(id, _)| found.as_ref().is_none_or(|it| it.keeper != id));
        let session = match (other.and_then(|(id, anchor)| keeper::connect_to(id, anchor)), found) {
            (None, Some(session)) => return Ok(session),
            (channel, _) => Self::begin(channel, last.map(|(_, anchor)| anchor))?,
        };
        // A thread that loses a race keeps a session of its own, which does no harm.
        CURRENT.store(Some(Arc::new(Arc::downgrade(&session))));
        Ok(session)
    }

    fn begin(mut connected: Option<Channel>, anchor: Option<BorrowedFd<'_>>) -> Result<Arc<Self>> {
        let hello = Request::Hello { settings: keeper::settings_hash() };
        let [ours, theirs] = Channel::pair().map_err(errno)?;
        let mut handed_over = None::<Fd>;
        loop {
            let channel = connected.take().map_or_else(keeper::connect, Ok).map_err(errno)?;
            let anchor = handed_over.as_ref().map(AsFd::as_fd).or(anchor);
            let with: Vec<_> = std::iter::once(theirs.as_fd()).chain(anchor).collect();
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
        [board, doorbell, anchor]: [Fd; 3],
    ) -> Result<Arc<Self>> {
        let board = Mapping::inheritable(board)?;
        let members = Members { sockets: Vec::new(), anchor, sockets_anchor: Weak::new() };
        let watcher = Arc::new(Watcher {
            channel: watched,
            opening: Opening::new(keeper),
            is_over: false.into(),
            members: Mutex::new(Some(members)),
        });
        let shared = watcher.clone();
        let thread = Worker::spawn("softverbs-rds", move || shared.run()).map_err(errno)?;
        let (turn, neighbours) = Default::default();
        Ok(Arc::new(Self {
            id,
            keeper,
            channel,
            turn,
            board,
            doorbell,
            watcher,
            thread,
            neighbours,
        }))
    }

    pub fn opening(&self) -> &Opening {
        &self.watcher.opening
    }

    /// Notes that the keeper has gone.
    pub fn end(&self) {
        self.watcher.end();
    }

    pub fn is_usable(&self) -> bool {
        !self.watcher.is_over.load(SeqCst) && !self.channel.is_inherited()
    }

    /// Whether the keeper has gone, even if the thread has not yet noticed.
    pub fn has_lost_keeper(&self) -> bool {
        keeper::has_hung_up(&self.channel)
    }

    /// Has `socket` attached again if the keeper dies, and returns the anchor that it is to hold.
    pub fn adopt(&self, socket: Weak<Core>) -> Result<Arc<Inheritable>> {
        let mut members = lock(&self.watcher.members);
        let Members { sockets, anchor, sockets_anchor } = members.as_mut().ok_or(KEEPER_LOST)?;
        if sockets.len() == sockets.capacity() {
            sockets.retain(|socket| socket.strong_count() > 0);
        }
        sockets.push(socket);
        let duplicate = || Inheritable::duplicate(&*anchor).map(Arc::new);
        let shared = sockets_anchor.upgrade().map_or_else(duplicate, Ok)?;
        *sockets_anchor = Arc::downgrade(&shared);
        Ok(shared)
    }

    /// The socket that has `inode`, and whose descriptors have come in a reply. Its `lane` is mapped
    /// if there is room for that.
    pub fn neighbour(
        &self,
        (inode, lane): (u64, Option<usize>),
        descriptors: Vec<Fd>,
    ) -> Result<Arc<Neighbour>> {
        let ([file, far], mut known) = (exactly(descriptors)?, lock(&self.neighbours));
        let neighbour = match known.get(&inode).and_then(Weak::upgrade) {
            Some(found) if found.is_open() => found,
            _ => {
                let new = Arc::new(Neighbour { mailbox: Mailbox::open(&file)?, far });
                known.retain(|_, neighbour| neighbour.strong_count() > 0);
                known.insert(inode, Arc::downgrade(&new));
                new
            }
        };
        lane.map(|lane| neighbour.mailbox.map(Queue::Lane(lane), &file));
        Ok(neighbour)
    }

    pub fn ask(&self, request: &Request, with: &[BorrowedFd<'_>]) -> Result<(Reply, Vec<Fd>)> {
        let _turn = lock(&self.turn);
        let outcome = exchange(&self.channel, request, with);
        if matches!(outcome, Err(KEEPER_LOST)) {
            self.end();
        }
        outcome
    }

    /// Has the keeper look at a socket's mailbox.
    pub fn call(&self, slot: usize) {
        if self.board.call(slot) {
            let _ = rustix::io::write(&self.doorbell, &1_u64.to_ne_bytes());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A thread that has taken the members may be waiting for a lock that this one holds. It
        // ends by itself.
        if self.channel.is_inherited() || lock(&self.watcher.members).take().is_none() {
            return;
        }
        let _ = shutdown(&self.watcher.channel, Shutdown::Both);
        self.thread.join();
    }
}
