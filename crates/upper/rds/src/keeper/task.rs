//! An RDMA or atomic operation that goes with a message, as the keeper carries it out.

use std::rc::Rc;

use softverbs::Proxy;
use softverbs_volatile::VolatileSlice;

use super::journal::Record;
use super::journal::entries::{MessageEntry, NoticeEntry};
use super::port::Port;
use crate::program_memory::MemoryView;
use crate::rdma::Verb;
use crate::shared::records::{Charge, Notice, OpHeader, SendHeader};
use crate::shared::{split_off, take};
use crate::{Atomic, MAX_MESSAGE, Result, Span, Status};

/// A charge against a socket's send limits, which is refunded when this is dropped.
pub struct Claim {
    pub port: Rc<Port>,
    /// The client whose memory is to be written, if any is.
    pub fetcher: Option<usize>,
    charge: Charge,
}

impl Claim {
    pub fn new(port: &Rc<Port>, fetcher: Option<usize>, charge: Charge) -> Self {
        port.charge(charge);
        Self { port: port.clone(), fetcher, charge }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.port.refund(self.charge);
    }
}

pub struct Task {
    pub verb: Verb,
    /// How many bytes of the peer's memory it covers.
    pub len: usize,
    pub key: u32,
    pub address: u64,
    /// The destination port of its message.
    pub destination: u16,
    /// `None` once it has ended.
    pub claim: Option<Claim>,
    /// There is one if the program wants to know of a failure.
    pub notice: Option<Record<NoticeEntry>>,
    /// The memory that takes what it fetches.
    pub view: Option<MemoryView>,
    message: Rc<Record<MessageEntry>>,
    /// Where the data of a Write begins in the message's record.
    start: usize,
    results: Vec<Span>,
    token: u64,
    flags: u64,
}

impl Task {
    /// Takes it off `rest`, which is the end of the message's record.
    pub fn parse(
        message: &Rc<Record<MessageEntry>>,
        rest: &mut VolatileSlice<'_>,
        port: &Rc<Port>,
        header: &SendHeader,
    ) -> Option<Self> {
        let OpHeader { verb, address, token, key, len, flags } = take(rest)?;
        let start = message.bytes().len() - rest.len();
        let (verb, mut trailer) = (verb.get()?, split_off(rest, len as usize)?);
        let results: Vec<Span> =
            std::iter::from_fn(|| (verb != Verb::Write).then(|| take(&mut trailer))?).collect();
        let fetched = results.iter().try_fold(0_u64, |sum, span| sum.checked_add(span.len))?;
        let held = if verb == Verb::Write { len.into() } else { fetched };
        if held > MAX_MESSAGE as u64 {
            return None;
        }
        let fetcher = (verb != Verb::Write).then_some(header.session as usize);
        Some(Self {
            verb,
            len: if matches!(verb, Verb::Atomic(_)) { size_of::<u64>() } else { held as usize },
            key,
            address,
            destination: header.to.get()?.port(),
            claim: Some(Claim::new(port, fetcher, Charge::of_operation(verb, held))),
            notice: None,
            view: None,
            message: message.clone(),
            start,
            results,
            token,
            flags,
        })
    }

    /// Makes its notice now, so that reporting its end cannot fail. It is the message's `index`th.
    pub fn prepare_notice(&mut self, index: usize) -> Result<()> {
        if self.flags & OpHeader::REPORT_FAILURE != 0 {
            let (socket, message) = (self.message.get().socket, self.message.serial());
            let notice = Notice { token: self.token, status: Status::Dropped as u64 };
            let entry = NoticeEntry { socket, message, index: index as u64, notice };
            self.notice = Some(self.message.journal().add(entry, 0)?);
        }
        Ok(())
    }

    /// The sequence number of its message.
    pub fn sequence(&self) -> u64 {
        self.message.get().sequence
    }

    pub fn is_silent(&self) -> bool {
        self.flags & OpHeader::SILENT != 0
    }

    pub fn fetches(&self) -> bool {
        self.verb != Verb::Write
    }

    pub fn is_misaligned(&self) -> bool {
        matches!(self.verb, Verb::Atomic(_)) && !self.address.is_multiple_of(8)
    }

    /// The bytes of a Write.
    pub fn data(&self) -> VolatileSlice<'_> {
        self.message.bytes().slice(self.start..self.start + self.len)
    }

    /// Records that it may have had an effect, so that no later keeper carries it out again.
    pub fn begin(&self) {
        self.message.update(|entry| entry.begun += 1);
    }

    /// Reports its status, unless it has ended before. Returns whether `status` is success.
    pub fn end(&mut self, status: Status) -> bool {
        let is_success = status == Status::Success;
        let Some(claim) = self.claim.take() else { return is_success };
        let notice = self.message.journal().atomically(|| {
            self.message.update(|entry| entry.succeeded += u64::from(is_success));
            let is_wanted = !is_success || self.flags & OpHeader::REPORT_SUCCESS != 0;
            let notice = self.notice.take().filter(|_| is_wanted)?;
            notice.update(|entry| (entry.message, entry.notice.status) = (0, status as u64));
            Some(notice)
        });
        // The claim goes first, so that a program which is told has its room back.
        let port = claim.port.clone();
        drop(claim);
        if let Some(notice) = notice {
            port.notify(notice);
        }
        is_success
    }

    /// Ends it with what it has fetched, which goes to the program's memory.
    pub fn complete(&mut self, fetched: &[u8]) -> bool {
        let mut fetched = VolatileSlice::from(fetched);
        let is_placed = self.claim.is_some()
            && self.results.iter().all(|span| {
                let piece = split_off(&mut fetched, span.len as usize).zip(self.view.as_ref());
                piece.is_some_and(|(piece, view)| view.store(span.address, piece))
            });
        self.end(if is_placed { Status::Success } else { Status::OtherError })
    }

    /// Carries it out on the memory of a local program, if the key has led to any.
    pub fn run(&mut self, target: Option<&MemoryView>) -> bool {
        self.begin();
        let address = self.address;
        let fetched = target.and_then(|target| match self.verb {
            Verb::Write => target.store(address, self.data()).then(Vec::new),
            Verb::Read => {
                let mut data = vec![0; self.len];
                target.read(address, &mut data).then_some(data)
            }
            Verb::Atomic(Atomic::FetchAdd { add, no_carry: 0 }) => {
                Some(target.fetch_add(address, add)?.to_ne_bytes().into())
            }
            Verb::Atomic(change) => {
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
}
