//! A process's dealings with the keeper.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwapOption;
use rustix::io::Errno;
use softverbs::keeper::{Channel, Fd, lock, spawn};

use crate::reach::Opening;
use crate::shared::requests::{self, Answer, Reply, Request};
use crate::shared::{Board, Mailbox, Shared};
use crate::socket::Core;
use crate::{Result, errno, keeper};

/// A keeper that is ending hangs up on those who come too late.
const ATTEMPTS: usize = 8;
/// What a request gives if the keeper has gone.
pub const KEEPER_LOST: Errno = Errno::NETDOWN;

/// No lock: a fork could leave it held.
static CURRENT: ArcSwapOption<Session> = ArcSwapOption::const_empty();

/// A socket of the same keeper, as those who send to it have it.
pub struct Neighbour {
    pub mailbox: Shared<Mailbox>,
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

pub struct Session {
    pub id: u64,
    pub opening: Opening,
    channel: Channel,
    /// Held from a request until its answer.
    turn: Mutex<()>,
    board: Shared<Board>,
    doorbell: Fd,
    is_over: AtomicBool,
    /// These are bound again if the keeper dies.
    sockets: Mutex<Vec<Weak<Core>>>,
    /// By inode. All sockets share them, because each takes a descriptor.
    neighbours: Mutex<HashMap<u64, Weak<Neighbour>>>,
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

impl Session {
    /// That of this process, which is begun if there is none.
    pub fn current() -> Result<Arc<Self>> {
        let old = CURRENT.load_full();
        if let Some(session) = old.as_ref().filter(|it| it.is_usable()) {
            return Ok(session.clone());
        }
        let mut attempts = (0..ATTEMPTS).map(|_| Self::begin());
        let outcome = attempts.find(|outcome| !matches!(outcome, Err(KEEPER_LOST)));
        let session = outcome.unwrap_or(Err(KEEPER_LOST))?;
        // A thread that loses a race keeps a session of its own, which does no harm.
        CURRENT.store(Some(session.clone()));
        // Dropping a parent's would take locks that its threads may have held.
        std::mem::forget(old.filter(|it| it.channel.is_inherited()));
        Ok(session)
    }

    fn begin() -> Result<Arc<Self>> {
        let channel = keeper::connect().map_err(errno)?;
        let [ours, theirs] = Channel::pair().map_err(errno)?;
        let hello = Request::Hello { settings: keeper::settings_hash() };
        let (Reply::Welcome { session, fabric }, descriptors) =
            exchange(&channel, &hello, &[theirs.as_fd()])?
        else {
            return Err(Errno::PROTO);
        };
        let [board, doorbell] = exactly(descriptors)?;
        let session = Arc::new(Self {
            id: session,
            opening: Opening::new(fabric),
            channel,
            turn: Mutex::default(),
            board: Shared::open(board)?,
            doorbell,
            is_over: false.into(),
            sockets: Mutex::default(),
            neighbours: Mutex::default(),
        });
        let watched = session.clone();
        spawn("softverbs-rds", move || watched.watch(&ours)).map_err(errno)?;
        Ok(session)
    }

    /// A program that waits in `poll` would never learn by itself that its ports are unbound.
    fn watch(&self, channel: &Channel) {
        self.opening.serve(channel);
        self.end();
        let sockets = std::mem::take(&mut *lock(&self.sockets));
        sockets.iter().filter_map(Weak::upgrade).for_each(|socket| socket.recover());
    }

    fn end(&self) {
        self.is_over.store(true, SeqCst);
        self.opening.shut();
    }

    pub fn is_inherited(&self) -> bool {
        self.channel.is_inherited()
    }

    pub fn is_usable(&self) -> bool {
        !self.is_over.load(SeqCst) && !self.is_inherited()
    }

    pub fn adopt(&self, socket: Weak<Core>) {
        let mut sockets = lock(&self.sockets);
        if sockets.len() == sockets.capacity() {
            sockets.retain(|socket| socket.strong_count() > 0);
        }
        sockets.push(socket);
    }

    /// The socket that has `inode`, and whose descriptors have come in a reply.
    pub fn neighbour(&self, inode: u64, descriptors: Vec<Fd>) -> Result<Arc<Neighbour>> {
        let mut known = lock(&self.neighbours);
        if let Some(found) = known.get(&inode).and_then(Weak::upgrade).filter(|it| it.is_open()) {
            return Ok(found);
        }
        let [file, far] = exactly(descriptors)?;
        let new = Arc::new(Neighbour { mailbox: Shared::open(file)?, far });
        known.retain(|_, neighbour| neighbour.strong_count() > 0);
        known.insert(inode, Arc::downgrade(&new));
        Ok(new)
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
