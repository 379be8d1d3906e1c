//! Each object of a back end as one type, which passes its calls to the engine or to the system.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::task::Waker;

use softverbs_engine::cm::{Params, PathEnds};
use softverbs_engine::verbs::{Access, Address, QpAttr, QpMask, QpState, SendRequest, Sge};
use softverbs_engine::wire::{Gid, Key};

use super::{CmEvent, Notice, Outcome, QueuePairSpec, soft, system};
use crate::{
    Capabilities, ConnectOptions, DeviceInfo, Diagnosis, PortInfo, Qpn, RejectReason, Result,
    Target,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Either<S, Y> {
    Soft(S),
    System(Y),
}

use Either::{Soft, System};

/// The API checks that objects used together are of one open device.
impl<S, Y> Either<S, Y> {
    pub fn soft(&self) -> &S {
        if let Soft(it) = self { it } else { unreachable!("an object of the other back end") }
    }

    pub fn system(&self) -> &Y {
        if let System(it) = self { it } else { unreachable!("an object of the other back end") }
    }
}

macro_rules! each {
    ($either:expr, $it:ident => $call:expr) => {
        match $either {
            Soft($it) => $call,
            System($it) => $call,
        }
    };
}

/// Declares objects with the calls that both back ends have. Those after `makes` yield an object.
macro_rules! objects {
    ($($name:ident {
        $(fn $call:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*
        $(makes $make:ident($($with:ident: $with_type:ty),*) -> $made:ty;)*
    })*) => {$(
        pub type $name = Either<soft::$name, system::$name>;

        impl $name {
            $(pub fn $call(&self, $($argument: $type),*) $(-> $result)? {
                each!(self, it => it.$call($($argument),*))
            })*

            $(pub fn $make(&self, $($with: $with_type),*) -> Result<$made> {
                match self {
                    Soft(it) => it.$make($($with),*).map(Soft),
                    System(it) => it.$make($($with),*).map(System),
                }
            })*
        }
    )*};
}

objects! {
    Device {
        fn info() -> Result<DeviceInfo>;
        fn port(number: u8) -> Result<PortInfo>;
        fn capabilities() -> Result<Capabilities>;
        fn descriptor() -> BorrowedFd<'_>;
        fn next_notice() -> Option<Notice>;
        makes create_domain() -> Domain;
        makes create_queue(capacity: u32, id: u64, waker: Option<Waker>) -> Queue;
        makes create_channel() -> Channel;
    }
    Domain {
        makes create_window() -> Window;
        makes create_address_handle(address: &Address) -> AddressHandle;
        makes create_shared_queue(depth: u32, segments: u32, id: u64) -> SharedQueue;
        makes create_queue_pair(spec: &QueuePairSpec<'_>) -> QueuePair;
    }
    Region {
        // The local key, and the remote one.
        fn keys() -> [Key; 2];
    }
    Window {
        fn key() -> Key;
    }
    AddressHandle {}
    Queue {
        fn capacity() -> u32;
        fn resize(capacity: u32) -> Result<u32>;
        fn arm(solicited_only: bool) -> Result<()>;
        fn descriptor() -> BorrowedFd<'_>;
    }
    SharedQueue {
        fn arm(limit: u32) -> Result<()>;
    }
    QueuePair {
        fn number() -> Qpn;
        fn inline_limit() -> u32;
        fn query() -> Result<QpAttr>;
        fn modify(attr: &QpAttr, mask: QpMask) -> Result<()>;
        fn attach(group: Gid) -> Result<()>;
        fn detach(group: Gid) -> Result<()>;
    }
    Channel {
        fn descriptor() -> BorrowedFd<'_>;
        fn try_next() -> Option<CmEvent>;
        makes listen(at: Target, is_v6_only: bool) -> Id;
        makes resolve(to: Target, alternate: Option<PathEnds>, options: &ConnectOptions) -> Id;
    }
    Id {
        fn key() -> IdKey;
        fn addresses() -> (SocketAddr, SocketAddr);
        fn set_ack_timeout(code: u8) -> Result<()>;
        fn resolve_route() -> Result<()>;
        fn connect(qp: &QueuePair, params: &Params<'_>) -> Result<()>;
        fn accept(qp: &QueuePair, params: &Params<'_>, asked: (u8, u8)) -> Result<()>;
        fn establish(qp: &QueuePair) -> Result<()>;
        fn reject(reason: RejectReason, private_data: &[u8]) -> Result<()>;
        fn notify_established();
        fn disconnect();
    }
}

pub type IdKey = Either<softverbs_engine::cm::IdKey, usize>;

impl Id {
    /// Only the engine knows why things fail.
    pub fn diagnosis(&self) -> Option<Diagnosis> {
        if let Soft(id) = self { id.diagnosis() } else { None }
    }
}

impl Domain {
    /// `is_ours` says that we have allocated the memory, so the engine need not check that it is
    /// mapped.
    ///
    /// # Safety
    ///
    /// The memory must outlive the keys, and not be borrowed while work or a peer may use it.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
        is_ours: bool,
    ) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Soft(it) => it.register(start, len, iova, access, is_ours).map(Soft),
                System(it) => it.register(start, len, iova, access).map(System),
            }
        }
    }
}

impl Region {
    /// Once this has succeeded, nothing touches the memory through its keys. It may be repeated.
    pub fn deregister(&mut self) -> Result<()> {
        each!(self, it => it.deregister())
    }
}

impl Queue {
    /// Hands up to `max` completions to `take`, under a lock that every poll takes. It returns 0 only
    /// if the queue is empty.
    #[inline]
    pub fn poll(&self, max: usize, take: impl FnMut(u64, Outcome)) -> Result<usize> {
        each!(self, it => it.poll(max, take))
    }

    /// For an armed queue, before sleeping. It waits briefly if peers on this host have been quick, and
    /// returns whether a completion has come.
    pub fn spin(&self) -> bool {
        matches!(self, Soft(queue) if queue.spin())
    }
}

/// The objects that a request names, for a device that wants more than their numbers.
#[derive(Clone, Copy)]
pub enum Handles<'a> {
    None,
    Datagram(&'a AddressHandle),
    Bind(&'a Window, &'a Region),
}

pub type SendBatch<'a, 'b> = Either<&'a mut softverbs_engine::SendBatch<'b>, &'a system::QueuePair>;

impl QueuePair {
    pub fn diagnosis(&self) -> Option<Diagnosis> {
        if let Soft(qp) = self { qp.diagnosis() } else { None }
    }

    pub fn enter(&self, state: QpState) -> Result<()> {
        self.modify(&QpAttr { state, ..QpAttr::default() }, QpMask::STATE)
    }

    /// Runs `fill` under a lock that every post to the send queue takes.
    #[inline]
    pub fn post<R>(&self, fill: impl FnOnce(&mut SendBatch<'_, '_>) -> R) -> Result<R> {
        match self {
            Soft(qp) => qp.post_sends(|batch| fill(&mut Soft(batch))),
            System(qp) => qp.lock_sends().map(|_turn| fill(&mut System(qp))),
        }
    }

    /// Like [`Self::post`], by the engine's shortest way. If this returns `None`, nothing was posted.
    #[inline(always)]
    pub fn post_plainly(
        &self,
        post: impl FnOnce(softverbs_engine::PlainSend<'_>) -> Option<()>,
    ) -> Option<()> {
        if let Soft(qp) = self { qp.post_plainly(post) } else { None }
    }

    /// Like [`Self::post_plainly`], for a receive.
    #[inline(always)]
    pub fn receive_plainly(
        &self,
        post: impl FnOnce(softverbs_engine::PlainReceive<'_>) -> Option<()>,
    ) -> Option<()> {
        if let Soft(qp) = self { qp.receive_plainly(post) } else { None }
    }

    /// Once this has succeeded, nothing touches the memory of its work.
    pub fn destroy(self) -> Result<()> {
        if let System(qp) = self { qp.destroy() } else { Ok(()) }
    }
}

impl SendBatch<'_, '_> {
    /// # Safety
    ///
    /// Nothing may borrow the request's registered memory until it has completed.
    #[inline]
    pub unsafe fn push(&mut self, request: &SendRequest<'_>, handles: Handles<'_>) -> Result<()> {
        match self {
            Soft(batch) => batch.push(request).map_err(|error| soft::engine_error(error.into())),
            // SAFETY: the caller's promise.
            System(qp) => unsafe { qp.post_send(request, handles) },
        }
    }
}

#[derive(Clone, Copy)]
pub enum Receiver<'a> {
    Own(&'a QueuePair),
    Shared(&'a SharedQueue),
}

pub type ReceiveBatch<'a, 'b> = Either<&'a mut softverbs_engine::ReceiveBatch<'b>, Receiver<'a>>;

impl Receiver<'_> {
    /// Runs `fill` under a lock that every post to the queue takes.
    #[inline]
    pub fn post<T>(self, fill: impl FnOnce(ReceiveBatch<'_, '_>) -> T) -> Result<T> {
        match self {
            Self::Own(Soft(qp)) => qp.post_receives(|batch| fill(Soft(batch))),
            Self::Shared(Soft(queue)) => queue.post_receives(|batch| fill(Soft(batch))),
            Self::Own(System(qp)) => qp.lock_receives().map(|_turn| fill(System(self))),
            Self::Shared(System(queue)) => queue.lock().map(|_turn| fill(System(self))),
        }
    }
}

impl ReceiveBatch<'_, '_> {
    /// # Safety
    ///
    /// Nothing may borrow the memory until the receive has completed.
    #[inline]
    pub unsafe fn push(&mut self, wr_id: u64, entries: &[Sge]) -> Result<()> {
        match self {
            Soft(it) => it.push(wr_id, entries).map_err(|error| soft::engine_error(error.into())),
            // SAFETY: the caller's promise.
            System(receiver) => unsafe { system::post_receive(*receiver, wr_id, entries) },
        }
    }
}
