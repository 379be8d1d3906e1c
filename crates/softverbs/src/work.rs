//! Work requests, each of which owns its memory.

use std::borrow::Cow;
use std::fmt;

use softverbs_engine::verbs::{self, KeyChange, Remote, SendFlags};
use softverbs_engine::wire::Key;
use softverbs_engine::wire::roce::{AtomicOp, Extra};

use crate::in_flight::{Attachment, Entry};
use crate::memory::Binding;
use crate::{
    Buffer, Destination, Error, MemoryWindow, Payload, ProtectionDomain, RemoteAccess,
    RemoteRegion, Result, SharedRegion,
};

/// The size of the word that an atomic operation works on.
const ATOMIC_LEN: usize = 8;

/// What a piece of work does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// See [`Work::receive`].
    Receive,
    /// A receive that a Write with immediate data took. Its payload is untouched.
    ReceiveWrite,
    /// See [`Work::send`].
    Send,
    /// See [`Work::write`].
    Write,
    /// See [`Work::read`].
    Read,
    /// See [`Work::fetch_add`].
    FetchAdd,
    /// See [`Work::compare_swap`].
    CompareSwap,
    /// See [`MemoryWindow::bind`](crate::MemoryWindow::bind).
    Bind,
    /// See [`Work::invalidate`].
    Invalidate,
}

impl Operation {
    /// Whether it counts against the read depths.
    #[inline]
    pub(crate) fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd | Self::CompareSwap)
    }
}

/// One request for [`QueuePair::post`](crate::QueuePair::post). Its
/// [`Completion`](crate::Completion) returns its payload.
///
/// The lifetime is that of inline data, which is copied by the post.
#[must_use = "work does nothing until it is posted"]
pub struct Work<'a> {
    pub(crate) entry: Entry,
    pub(crate) params: PostParams,
    pub(crate) inline: Option<Cow<'a, [u8]>>,
}

/// The parts of a request that are not needed once it is posted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PostParams {
    remote: RemoteRegion,
    operands: [u64; 2],
    extra: Extra,
    pub flags: SendFlags,
}

/// The id of some work, whether it is quiet, and its flags.
pub(crate) type Marks = (u64, bool, SendFlags);

/// Work that has nothing besides its data.
#[derive(Clone, Copy)]
pub(crate) struct PlainWork {
    pub operation: Operation,
    pub marks: Marks,
    remote: RemoteRegion,
}

impl PlainWork {
    /// Where a Write or Read of `len` bytes goes, if they fit.
    #[inline(always)]
    pub fn remote_for(&self, len: usize) -> Option<Remote> {
        let remote = &self.remote;
        (len as u64 <= remote.len())
            .then(|| Remote { addr: remote.address(), rkey: Key(remote.key()) })
    }
}

const NOWHERE: RemoteRegion = RemoteRegion::new(0, 0, 0);

impl Work<'static> {
    #[inline]
    fn new(operation: Operation, payload: Payload, remote: RemoteRegion) -> Self {
        Self {
            entry: Entry {
                id: 0,
                operation,
                is_quiet: false,
                payload,
                attachment: Attachment::None,
            },
            params: PostParams {
                remote,
                operands: [0; 2],
                extra: Extra::None,
                flags: SendFlags::empty(),
            },
            inline: None,
        }
    }

    /// Takes the peer's next Send, which may be as long as the payload's capacity. For a datagram,
    /// the first [`GRH_LEN`](crate::GRH_LEN) bytes of that are taken by its routing header.
    #[inline]
    pub fn receive(into: impl Into<Payload>) -> Self {
        Self::new(Operation::Receive, into.into(), NOWHERE)
    }

    /// Sends the payload as one message. On a reliable connection it waits for a receive.
    #[inline]
    pub fn send(payload: impl Into<Payload>) -> Self {
        Self::new(Operation::Send, payload.into(), NOWHERE)
    }

    /// Writes the payload to the start of `to`.
    #[inline]
    pub fn write(payload: impl Into<Payload>, to: RemoteRegion) -> Self {
        Self::new(Operation::Write, payload.into(), to)
    }

    /// Fills the payload, up to its length, from the start of `from`.
    #[inline]
    pub fn read(into: impl Into<Payload>, from: RemoteRegion) -> Self {
        Self::new(Operation::Read, into.into(), from)
    }

    /// Adds to the aligned 64-bit word at the start of `at`, wrapping. The buffer needs a capacity
    /// of 8 bytes, and [`Completion::fetched`](crate::Completion::fetched) gives the old value.
    #[inline]
    pub fn fetch_add(buffer: Buffer, at: RemoteRegion, add: u64) -> Self {
        Self::atomic(Operation::FetchAdd, buffer, at, [add, 0])
    }

    /// Sets the word to `new` if it holds `expected`. Otherwise like [`Self::fetch_add`].
    #[inline]
    pub fn compare_swap(buffer: Buffer, at: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::atomic(Operation::CompareSwap, buffer, at, [expected, new])
    }

    #[inline]
    fn atomic(kind: Operation, mut buffer: Buffer, at: RemoteRegion, operands: [u64; 2]) -> Self {
        buffer.set_len(buffer.capacity().min(ATOMIC_LEN));
        let mut work = Self::new(kind, buffer.into(), at);
        work.params.operands = operands;
        work
    }

    /// Kills the `key` of one of this side's [`MemoryWindow`]s.
    pub fn invalidate(key: u32) -> Self {
        Self::new(Operation::Invalidate, Payload::Empty, RemoteRegion::new(0, 0, key))
    }

    fn bind((binding, remote): (Binding, RemoteRegion)) -> (Self, RemoteRegion) {
        let mut work = Self::new(Operation::Bind, Payload::Empty, NOWHERE);
        work.entry.attachment = Attachment::Binding(Box::new(binding));
        (work, remote)
    }
}

impl MemoryWindow {
    /// The work that binds it to `region`, and what the peer needs. The peer may be told in a Send
    /// that is posted straight after. Each bind has a new key, which recurs after 256.
    ///
    /// The window must be new, or have been ended by [`Work::invalidate`] or by the peer's
    /// [`Work::invalidating`].
    pub fn bind(
        &self,
        region: SharedRegion,
        access: RemoteAccess,
    ) -> (Work<'static>, RemoteRegion) {
        Work::bind(self.next_binding(region, access, false))
    }

    /// Like [`Self::bind`], but the peer names the first byte by 0.
    pub fn bind_zero_based(
        &self,
        region: SharedRegion,
        access: RemoteAccess,
    ) -> (Work<'static>, RemoteRegion) {
        Work::bind(self.next_binding(region, access, true))
    }
}

impl<'a> Work<'a> {
    /// Like [`Self::send`], for a few bytes that need no registered memory. See
    /// [`QueuePairOptions::inline`](crate::QueuePairOptions::inline).
    #[inline]
    pub fn send_inline(data: &'a [u8]) -> Self {
        Self { inline: Some(data.into()), ..Work::send(Payload::Empty) }
    }

    /// Like [`Self::write`] and [`Self::send_inline`].
    #[inline]
    pub fn write_inline(data: &'a [u8], to: RemoteRegion) -> Self {
        Self { inline: Some(data.into()), ..Work::write(Payload::Empty, to) }
    }

    /// Sets the number that its completion reports. The default is 0.
    #[inline]
    pub fn with_id(mut self, id: u64) -> Self {
        self.entry.id = id;
        self
    }

    /// Has a Send or Write carry a number to the peer's completion. The Write then takes a receive.
    #[inline]
    pub fn with_immediate(mut self, immediate: u32) -> Self {
        self.params.extra = Extra::Immediate(immediate);
        self
    }

    /// Has a Send kill one of the peer's keys as it arrives, in place of immediate data.
    #[inline]
    pub fn invalidating(mut self, key: u32) -> Self {
        self.params.extra = Extra::Invalidate(Key(key));
        self
    }

    /// Addresses a Send on a datagram queue pair.
    #[inline]
    pub fn to(mut self, destination: &Destination) -> Self {
        self.entry.attachment = Attachment::Destination(destination.clone());
        self
    }

    /// Asks for no completion unless it fails. Receives always get one.
    ///
    /// Its payload is dropped, and so goes back to its pool, when a later completion of the send
    /// queue is polled. A long run of such work cannot clog the queue: polling makes room, even if
    /// it returns nothing.
    #[inline]
    pub fn unsignalled(mut self) -> Self {
        self.entry.is_quiet = self.entry.operation != Operation::Receive;
        self
    }

    /// Holds it back until earlier Reads and atomics have completed.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.params.flags |= SendFlags::FENCE;
        self
    }

    /// Has it wake a peer that waits only for solicited messages.
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.params.flags |= SendFlags::SOLICITED;
        self
    }

    /// The number given to [`Self::with_id`].
    pub fn id(&self) -> u64 {
        self.entry.id
    }

    /// What it does.
    pub fn operation(&self) -> Operation {
        self.entry.operation
    }

    /// Gives up the work and returns its payload.
    pub fn into_payload(self) -> Payload {
        self.entry.payload
    }

    /// Copies any inline data, so that the work can be kept for later.
    pub fn into_owned(self) -> Work<'static> {
        let inline = self.inline.map(|data| data.into_owned().into());
        Work { entry: self.entry, params: self.params, inline }
    }

    /// `None` unless it has nothing besides its data.
    #[inline(always)]
    pub(crate) fn as_plain(&self) -> Option<PlainWork> {
        let Entry { id, operation, is_quiet, ref attachment, .. } = self.entry;
        let PostParams { remote, extra, flags, .. } = self.params;
        let is_plain = matches!(attachment, Attachment::None) && extra == Extra::None;
        is_plain.then_some(PlainWork { operation, marks: (id, is_quiet, flags), remote })
    }

    /// What the device is to do with `len` local bytes, if the request makes sense.
    #[inline]
    pub(crate) fn verb(&self, domain: &ProtectionDomain, len: u64) -> Result<verbs::Operation> {
        use verbs::Operation as Verb;
        let PostParams { remote, operands: [first, second], extra, .. } = self.params;
        let at = Remote { addr: remote.address(), rkey: Key(remote.key()) };
        let immediate = if let Extra::Immediate(value) = extra { Some(value) } else { None };
        let atomic = |op| {
            let is_word = len == ATOMIC_LEN as u64 && at.addr.is_multiple_of(ATOMIC_LEN as u64);
            let mismatch =
                || Error::invalid("an atomic needs an 8-byte buffer and an aligned word");
            is_word.then_some(Verb::Atomic { at, op }).ok_or_else(mismatch)
        };
        let verb = match (self.entry.operation, &self.entry.attachment, extra) {
            (Operation::Send, Attachment::None, Extra::Invalidate(rkey)) => {
                return Ok(Verb::SendInvalidate { rkey });
            }
            (_, _, Extra::Invalidate(_)) => return Err(mismatch(self.entry.operation)),
            (Operation::Send, Attachment::None, _) => return Ok(Verb::Send { immediate }),
            (Operation::Send, Attachment::Destination(to), _) => {
                return Ok(Verb::Datagram { to: to.within(domain)?, immediate });
            }
            (Operation::Write, Attachment::None, _) => Verb::Write { to: at, immediate },
            (Operation::Read, Attachment::None, Extra::None) => Verb::Read { from: at },
            (Operation::FetchAdd, Attachment::None, Extra::None) => {
                atomic(AtomicOp::FetchAdd { add: first })?
            }
            (Operation::CompareSwap, Attachment::None, Extra::None) => {
                atomic(AtomicOp::CompareSwap { compare: first, swap: second })?
            }
            (Operation::Invalidate, Attachment::None, Extra::None) => {
                Verb::Local(KeyChange::Invalidate(at.rkey))
            }
            (Operation::Bind, Attachment::Binding(binding), Extra::None)
                if binding.is_of(domain) =>
            {
                Verb::Local(KeyChange::Bind(binding.bind))
            }
            (Operation::Bind, Attachment::Binding(_), Extra::None) => {
                return Err(Error::invalid("the window or region is of another protection domain"));
            }
            (operation, ..) => return Err(mismatch(operation)),
        };
        if len > remote.len() { Err(overrun(len, remote.len())) } else { Ok(verb) }
    }
}

#[cold]
fn mismatch(operation: Operation) -> Error {
    Error::invalid(format!("a {operation:?} cannot have that destination or extra data"))
}

#[cold]
fn overrun(len: u64, room: u64) -> Error {
    Error::invalid(format!("{len} bytes overrun a remote region of {room}"))
}

impl fmt::Debug for Work<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Entry { id, operation, payload, .. } = &self.entry;
        let mut work = f.debug_struct("Work");
        work.field("id", id).field("operation", operation).field("payload", payload);
        work.finish_non_exhaustive()
    }
}

/// Work that could not be posted, and why. It converts to [`Error`], so `?` works.
#[derive(Debug)]
pub struct PostError(Box<(Error, Work<'static>)>);

impl PostError {
    #[cold]
    pub(crate) fn new(error: Error, work: Work<'_>) -> Self {
        Self(Box::new((error, work.into_owned())))
    }

    /// Why it was not posted.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The work, unchanged, for posting again.
    pub fn into_work(self) -> Work<'static> {
        self.0.1
    }
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for Error {
    fn from(refused: PostError) -> Self {
        refused.0.0
    }
}

impl From<PostError> for std::io::Error {
    fn from(refused: PostError) -> Self {
        refused.0.0.into()
    }
}
