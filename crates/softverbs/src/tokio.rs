//! Waiting on tokio. The runtime must have I/O enabled.
//!
//! Every future here may be dropped at any point. Posted memory belongs to its queue and not to a
//! future, so nothing is lost or freed too early.
//!
//! ```
//! use softverbs::tokio::{Async, Connection};
//! use softverbs::{ConnectOptions, Fabric, Work};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> softverbs::Result<()> {
//! let device = Fabric::new()?.device()?;
//! let domain = device.create_domain()?;
//! let (client, server) = (Connection::new(&domain, 4)?, Connection::new(&domain, 4)?);
//! server.post_receive(domain.create_buffer(64)?)?;
//!
//! let listener = Async::new(device.listen((Fabric::ADDRESS, 0))?)?;
//! let options = ConnectOptions::new();
//! let accept = async { server.accept_async(listener.next().await?, &options).await };
//! tokio::try_join!(client.connect_async(listener.local_address(), &options), accept)?;
//!
//! client.perform(Work::send_inline(b"hello")).await?;
//! assert_eq!(&server.receive().await?.into_buffer()?[..], b"hello");
//! # Ok(())
//! # }
//! ```

use std::collections::HashMap;
use std::future::poll_fn;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::task::Poll;

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use ::tokio::sync::{self, OwnedSemaphorePermit, Semaphore, oneshot};
use softverbs_os::lock;

use crate::{
    Completion, CompletionQueue, ConnectOptions, ConnectRequest, Error, Event, Events, Listener,
    Operation, Payload, Peer, PostError, ProtectionDomain, QueuePair, QueuePairOptions, Result,
    Target, Work,
};

/// A [`CompletionQueue`], a [`Listener`] or [`Events`] whose `next` can be awaited, by any number
/// of tasks. It dereferences to what it wraps.
#[derive(Debug)]
pub struct Async<T> {
    /// A duplicate, because a runtime watches a descriptor only once. One task waits at a time.
    watched: sync::Mutex<AsyncFd<OwnedFd>>,
    source: T,
}

impl<T: AsFd> Async<T> {
    /// Registers `source` with the current runtime.
    ///
    /// # Errors
    ///
    /// If the process has run out of descriptors.
    ///
    /// # Panics
    ///
    /// Outside a runtime.
    pub fn new(source: T) -> Result<Self> {
        let duplicate = source.as_fd().try_clone_to_owned().map_err(Error::os)?;
        // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
        let watched = unsafe { AsyncFd::register_with_interest(duplicate, Interest::READABLE) };
        Ok(Self { watched: watched.map_err(Error::os)?.into(), source })
    }

    /// Gives back what it wraps.
    pub fn into_inner(self) -> T {
        self.source
    }

    /// `take` is told whether it is the last look before sleeping.
    async fn take<R>(&self, take: impl Fn(bool) -> Result<Option<R>>) -> Result<R> {
        // This gives other tasks their turn even if something is always waiting.
        let watched = self.watched.lock().await;
        if let Some(taken) = take(false)? {
            return Ok(taken);
        }
        loop {
            if let Some(taken) = take(true)? {
                return Ok(taken);
            }
            watched.readable().await.map_err(Error::os)?.clear_ready();
        }
    }
}

impl<T> Deref for Async<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.source
    }
}

impl Async<CompletionQueue> {
    /// Takes the oldest completion, once there is one.
    ///
    /// # Errors
    ///
    /// Those of [`CompletionQueue::poll`].
    pub async fn next(&self) -> Result<Completion> {
        let arm = |is_last| if is_last { self.arm() } else { Ok(()) };
        self.take(|is_last| arm(is_last).and_then(|()| self.poll())).await
    }
}

impl Async<Listener> {
    /// Takes the next request, once there is one.
    ///
    /// # Errors
    ///
    /// If the runtime is shutting down.
    pub async fn next(&self) -> Result<ConnectRequest> {
        self.take(|_| Ok(self.poll())).await
    }
}

impl Async<Events> {
    /// Takes the oldest event, once there is one.
    ///
    /// # Errors
    ///
    /// If the runtime is shutting down.
    pub async fn next(&self) -> Result<Event> {
        self.take(|_| Ok(self.poll())).await
    }
}

/// If one of these is cancelled, the handshake goes on until the queue pair is disconnected or
/// dropped, and [`QueuePair::connected`] gives its outcome.
impl QueuePair {
    /// [`Self::connect`], as a future.
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub async fn connect_async(
        &self,
        to: impl Into<Target>,
        options: &ConnectOptions,
    ) -> Result<Peer> {
        self.start_connect(to, options)?;
        self.connected().await
    }

    /// [`Self::accept`], as a future.
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub async fn accept_async(
        &self,
        request: ConnectRequest,
        options: &ConnectOptions,
    ) -> Result<Peer> {
        self.start_accept(request, options)?;
        self.connected().await
    }

    /// [`Self::wait_connected`], as a future.
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub async fn connected(&self) -> Result<Peer> {
        let outcome = |waker: &_| self.agent().outcome(self.number(), Some(waker));
        poll_fn(|cx| outcome(cx.waker()).map_or(Poll::Pending, Poll::Ready)).await
    }
}

/// The callers of [`Connection::perform`] whose work is in flight, by a serial number.
#[derive(Debug, Default)]
struct Callers {
    waiting: HashMap<u64, (oneshot::Sender<Completion>, OwnedSemaphorePermit)>,
    last: u64,
}

/// A reliable queue pair on which each piece of work is a future. Any number of tasks may use it.
///
/// It dereferences to the queue pair, for connecting and disconnecting. Post only through this.
#[derive(Debug)]
pub struct Connection {
    queue_pair: QueuePair,
    sends: Async<CompletionQueue>,
    receives: Async<CompletionQueue>,
    room: std::sync::Arc<Semaphore>,
    callers: Mutex<Callers>,
}

impl Connection {
    /// An unconnected one, for `depth` receives and as much other work at a time.
    ///
    /// # Errors
    ///
    /// Those of [`ProtectionDomain::create_queue_pair`].
    ///
    /// # Panics
    ///
    /// Outside a runtime.
    pub fn new(domain: &ProtectionDomain, depth: u32) -> Result<Self> {
        let queue = || Async::new(domain.device().create_completion_queue(depth)?);
        let (sends, receives) = (queue()?, queue()?);
        let segments = domain.device().capabilities().max_segments.min(4);
        let options = QueuePairOptions::reliable(&sends).receive_completions(&receives);
        let options = options.sends(depth).receives(depth).segments(segments);
        let (queue_pair, room) =
            (domain.create_queue_pair(&options)?, Semaphore::new(depth as usize));
        Ok(Self { queue_pair, sends, receives, room: room.into(), callers: Mutex::default() })
    }

    /// Offers memory for a message that [`Self::receive`] will return.
    ///
    /// # Errors
    ///
    /// Those of [`QueuePair::post`].
    pub fn post_receive(&self, into: impl Into<Payload>) -> Result<(), PostError> {
        self.queue_pair.post(Work::receive(into))
    }

    /// The next receive to complete. If this is cancelled, the next call gets it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Work`](crate::ErrorKind::Work) if it failed, as all do once the connection ends.
    pub async fn receive(&self) -> Result<Completion> {
        let completion = self.receives.next().await?;
        completion.check().map(|()| completion)
    }

    /// Posts any work but a receive, once there is room, and returns its payload once it has
    /// succeeded. The buffer of an atomic operation then holds the old word, in native byte order.
    ///
    /// If this is cancelled, the work may still be carried out. Its payload is dropped after that.
    ///
    /// # Errors
    ///
    /// Those of [`QueuePair::post`], or [`ErrorKind::Work`](crate::ErrorKind::Work).
    pub async fn perform(&self, mut work: Work<'_>) -> Result<Payload> {
        if work.operation() == Operation::Receive {
            return Err(Error::invalid("receives go to `post_receive`"));
        }
        let room = self.while_dispatching(self.room.clone().acquire_owned()).await?;
        let room = room.expect("the semaphore is never closed");
        let (sender, receiver) = oneshot::channel();
        work.entry.is_quiet = false;
        {
            let mut callers = lock(&self.callers);
            let serial = callers.last + 1;
            self.queue_pair.post(work.with_id(serial))?;
            callers.waiting.insert(serial, (sender, room));
            callers.last = serial;
        }
        let completion = self.while_dispatching(receiver).await?;
        let completion = completion.expect("a caller is removed only to be answered");
        completion.check().map(|()| completion.into_payload())
    }

    /// There is no task behind a connection: whoever waits hands out the completions.
    async fn while_dispatching<T>(&self, wanted: impl Future<Output = T>) -> Result<T> {
        let mut wanted = std::pin::pin!(wanted);
        loop {
            ::tokio::select! {
                biased;
                value = &mut wanted => return Ok(value),
                completion = self.sends.next() => {
                    let completion = completion?;
                    let caller = lock(&self.callers).waiting.remove(&completion.id());
                    caller.map(|(sender, _room)| sender.send(completion));
                }
            }
        }
    }
}

impl Deref for Connection {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        &self.queue_pair
    }
}
