//! A message that a socket has handed over, with its operations.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use softverbs::Proxy;
use zerocopy::FromBytes;

use super::port::Port;
use crate::rdma::Verb;
use crate::reach::Window;
use crate::shared::Reader;
use crate::shared::records::{Envelope, OVERHEAD, Order};
use crate::wire::Extension;
use crate::{Atomic, Cookie, MAX_MESSAGE, Span, Status};

/// A share of a socket's [`Account`](crate::shared::Mailbox::account), which dropping it gives back.
pub struct Claim {
    pub port: Rc<Port>,
    /// The client whose memory is to be written, if any is.
    pub fetcher: Option<usize>,
    charged: u64,
    held: u64,
    is_relayed: bool,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let account = &self.port.mailbox.account;
        let shares = [
            (&account.charged, self.charged),
            (&account.held, OVERHEAD + self.held),
            (&account.relayed, self.is_relayed.into()),
            (&account.fetches, self.fetcher.is_some().into()),
        ];
        for (count, share) in shares.into_iter().filter(|&(_, share)| share > 0) {
            count.update(SeqCst, SeqCst, |count| count.saturating_sub(share));
        }
        self.port.mailbox.unplug(self.port.far.as_fd());
    }
}

pub enum Action {
    Write(Vec<u8>),
    Read(usize),
    Atomic(Atomic),
}

pub struct Task {
    pub action: Action,
    pub key: u32,
    pub address: u64,
    /// Those of its message.
    pub sequence: u64,
    pub destination: u16,
    /// `None` once it has ended.
    pub claim: Option<Claim>,
    results: Vec<Span>,
    window: Option<Window>,
    token: u64,
    flags: u64,
}

impl Task {
    fn parse(record: &mut Reader<'_>, port: &Rc<Port>, envelope: &Envelope) -> Option<Self> {
        let Order { verb, address, token, key, len, flags } = record.take()?;
        let (verb, trailer) = (verb.get()?, record.take_bytes(len as usize)?);
        let spans = trailer.chunks(size_of::<Span>()).filter(|_| verb != Verb::Write);
        let results: Vec<_> = match verb {
            Verb::Write => Vec::new(),
            _ => spans.map(|span| Span::read_from_bytes(span).ok()).collect::<Option<_>>()?,
        };
        let fetched = results.iter().try_fold(0_u64, |sum, span| sum.checked_add(span.len))?;
        let held = if verb == Verb::Write { len.into() } else { fetched };
        let action = match verb {
            _ if held > MAX_MESSAGE as u64 => return None,
            Verb::Write => Action::Write(trailer),
            Verb::Read => Action::Read(fetched as usize),
            Verb::Atomic(change) => Action::Atomic(change),
        };
        let fetcher = (verb != Verb::Write).then_some(envelope.session as usize);
        let claim =
            Some(Claim { port: port.clone(), fetcher, charged: 0, held, is_relayed: false });
        let (sequence, destination) = (0, envelope.to.get()?.port());
        Some(Self {
            action,
            key,
            address,
            sequence,
            destination,
            claim,
            results,
            window: None,
            token,
            flags,
        })
    }

    pub fn fetches(&self) -> bool {
        !matches!(self.action, Action::Write(_))
    }

    pub fn is_read(&self) -> bool {
        matches!(self.action, Action::Read(_))
    }

    pub fn is_misaligned(&self) -> bool {
        matches!(self.action, Action::Atomic(_)) && !self.address.is_multiple_of(8)
    }

    /// Reports how it has ended, unless it has ended before. Returns whether that was well.
    pub fn end(&mut self, status: Status) -> bool {
        let is_success = status == Status::Success;
        let wanted = if is_success { Order::REPORT_SUCCESS } else { Order::REPORT_FAILURE };
        // The claim goes first, so that a program which is told has its room back.
        let port = self.claim.take().map(|claim| claim.port.clone());
        if let Some(port) = port.filter(|_| self.flags & wanted != 0) {
            port.notify(self.token, status);
        }
        is_success
    }

    /// Ends it with what it has fetched, which goes to the program's memory.
    pub fn complete(&mut self, mut fetched: &[u8]) -> bool {
        let is_placed = self.claim.is_some()
            && self.results.iter().all(|span| {
                let piece = fetched.split_off(..span.len as usize).zip(self.window.as_ref());
                piece.is_some_and(|(piece, window)| window.write(span.address, piece))
            });
        self.end(if is_placed { Status::Success } else { Status::OtherError })
    }

    /// Carries it out on the memory of a local program, if the key has led to any.
    pub fn run(&mut self, target: Option<&Window>) -> bool {
        let address = self.address;
        let fetched = target.and_then(|target| match &self.action {
            Action::Write(data) => target.write(address, data).then(Vec::new),
            Action::Read(len) => {
                let mut data = vec![0; *len];
                target.read(address, &mut data).then_some(data)
            }
            Action::Atomic(Atomic::FetchAdd { add, no_carry: 0 }) => {
                Some(target.fetch_add(address, *add)?.to_ne_bytes().into())
            }
            Action::Atomic(change) => {
                let mut guess = 0;
                loop {
                    match target.compare_swap(address, guess, change.apply(guess))? {
                        seen if seen == guess => break Some(seen.to_ne_bytes().into()),
                        seen => guess = seen,
                    }
                }
            }
        });
        match fetched {
            Some(fetched) => self.complete(&fetched),
            None => self.end(Status::RemoteError),
        }
    }

    pub fn len(&self) -> usize {
        match &self.action {
            Action::Write(data) => data.len(),
            Action::Read(len) => *len,
            Action::Atomic(_) => size_of::<u64>(),
        }
    }
}

pub struct Letter {
    pub source: u16,
    pub to: SocketAddr,
    pub data: Rc<Vec<u8>>,
    pub extension: Extension,
    /// Those that have not begun.
    pub tasks: VecDeque<Task>,
    /// It is only its tasks.
    pub is_silent: bool,
    pub is_local: bool,
    /// `None` for the answer to a ping.
    pub claim: Option<Claim>,
}

impl Letter {
    /// `window` gives the memory of a client.
    pub fn parse(
        record: &mut Reader<'_>,
        port: &Rc<Port>,
        window: impl Fn(usize) -> Option<Window>,
    ) -> Option<Self> {
        let envelope: Envelope = record.take()?;
        let tasks = (0..envelope.orders).map(|_| Task::parse(record, port, &envelope));
        let mut tasks: VecDeque<_> = tasks.collect::<Option<_>>()?;
        for task in tasks.iter_mut().filter(|task| task.fetches()) {
            task.window = window(envelope.session as usize);
        }
        let data = record.take_bytes(record.left()).filter(|data| data.len() <= MAX_MESSAGE)?;
        let transfer = tasks.iter().find(|task| !matches!(task.action, Action::Atomic(_)));
        let extension = match (envelope.cookie, transfer) {
            (0, None) => Extension::None,
            (_, Some(task)) => Extension::UsedKey(task.key),
            (cookie, None) => Extension::Cookie(Cookie(cookie)),
        };
        let all_are_silent = tasks.iter().all(|task| task.flags & Order::SILENT != 0);
        let (charged, is_relayed) = (data.len() as u64, envelope.is_local != 0);
        Some(Self {
            source: port.address.port(),
            to: envelope.to.get()?,
            is_silent: data.is_empty() && !tasks.is_empty() && all_are_silent,
            is_local: is_relayed,
            claim: Some(Claim { port: port.clone(), fetcher: None, charged, held: 0, is_relayed }),
            data: Rc::new(data),
            extension,
            tasks,
        })
    }

    pub fn pong(to: SocketAddr, extension: Extension) -> Self {
        let (data, tasks) = Default::default();
        Self {
            source: 0,
            to,
            data,
            extension,
            tasks,
            is_silent: false,
            is_local: false,
            claim: None,
        }
    }

    /// Ends the tasks that have not begun.
    pub fn give_up(&mut self, status: Status) {
        self.tasks.drain(..).for_each(|mut task| _ = task.end(status));
    }
}
