//! The engine, behind the few operations that the API needs. Nothing outside this module names it.

mod connection;

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use softverbs_engine as engine;
use softverbs_engine::verbs::{
    self, Access, Data, Operation, QpAttr, QpCaps, QpMask, QpState, QpType, Remote, SendFlags,
    SendRequest, Sge,
};
use softverbs_engine::wire::Key;
use softverbs_engine::wire::roce::AtomicOp;

pub use self::connection::{Listener, Request};
use crate::work::Action;
use crate::{
    DeviceInfo, Error, ErrorKind, PortInfo, QueueSizes, RemoteAccess, RemoteRegion, Result, Status,
};

/// For `map_err` on a call that was meant to `action`.
fn failed(action: &'static str) -> impl FnOnce(engine::Error) -> Error {
    move |error| {
        use engine::Error::{Invalid, Modify, Post, Range, Settings};
        let kind = match error {
            Post(verbs::PostError::Full { .. }) => ErrorKind::QueueFull,
            Settings(_) | Post(_) | Modify(_) | Range { .. } | Invalid(_) => {
                ErrorKind::InvalidInput
            }
            _ => ErrorKind::Other,
        };
        Error::new(kind, format!("cannot {action}: {error}"))
    }
}

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    fn left(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}

/// Registered bytes, as a request names them.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

pub struct Outcome {
    pub ticket: u64,
    pub status: Status,
    /// The bytes that a receive put in its buffer.
    pub received: usize,
}

pub fn list() -> Result<Vec<DeviceInfo>> {
    let describe = || {
        let device = engine::Device::shared()?;
        let port = |number| {
            let port = device.port(number)?;
            let addresses = port.gids.iter().flatten().map(|entry| entry.gid.ip()).collect();
            Ok(PortInfo { number, active: port.active, mtu: port.mtu.bytes(), addresses })
        };
        let ports = (1..=device.port_count()).map(port).collect::<engine::Result<_>>()?;
        Ok(vec![DeviceInfo { name: device.name().into(), guid: device.guid(), ports }])
    };
    describe().map_err(failed("list the devices"))
}

pub struct Device(Arc<engine::Context>);

impl Device {
    pub fn open(name: &str) -> Result<Self> {
        let device = engine::Device::shared().map_err(failed("open the device"))?;
        if name != device.name() {
            return Err(Error::new(ErrorKind::NotFound, format!("there is no device {name:?}")));
        }
        device.open().map(Self).map_err(failed("open the device"))
    }

    pub fn create_domain(&self) -> Result<Domain> {
        self.0.alloc_pd().map(Domain).map_err(failed("create a protection domain"))
    }

    pub fn create_queue(&self, capacity: u32) -> Result<Queue> {
        let queue = self.0.create_channel().and_then(|channel| {
            Ok(Queue { cq: self.0.create_cq(capacity, Some(&channel), 0)?, channel })
        });
        queue.map_err(failed("create a completion queue"))
    }
}

pub struct Domain(Arc<engine::Pd>);

impl Domain {
    /// # Safety
    ///
    /// The memory must outlive the registration, and not be borrowed while work or, with any
    /// `remote` right, a peer may use it.
    pub unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        remote: RemoteAccess,
    ) -> Result<Registration> {
        let mut access = Access::LOCAL_WRITE;
        access.set(Access::REMOTE_READ, remote.contains(RemoteAccess::READ));
        access.set(Access::REMOTE_WRITE, remote.contains(RemoteAccess::WRITE));
        access.set(Access::REMOTE_ATOMIC, remote.contains(RemoteAccess::ATOMIC));
        // SAFETY: the caller's promise.
        let region =
            unsafe { self.0.register(start.as_ptr(), len, start.addr().get() as u64, access) };
        region.map(Registration).map_err(failed("register memory"))
    }

    /// The queue pair starts in INIT, so that it takes receives.
    pub fn create_queue_pair(
        &self,
        sends: &Queue,
        receives: &Queue,
        sizes: QueueSizes,
    ) -> Result<QueuePair> {
        let init = engine::QpInit {
            kind: QpType::Rc,
            send_cq: sends.cq.clone(),
            recv_cq: receives.cq.clone(),
            srq: None,
            caps: QpCaps {
                max_send_wr: sizes.sends,
                max_recv_wr: sizes.receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            signal_all: true,
            tag: 0,
        };
        let attr = QpAttr { state: QpState::Init, port: 1, ..QpAttr::default() };
        let mask = QpMask::STATE | QpMask::PORT | QpMask::PKEY_INDEX | QpMask::ACCESS_FLAGS;
        let qp = self.0.create_qp(init).and_then(|qp| qp.modify(&attr, mask).map(|()| qp));
        Ok(QueuePair { qp: qp.map_err(failed("create a queue pair"))?, connection: None })
    }
}

/// Once this is dropped, nothing touches the memory through its keys.
pub struct Registration(engine::Mr);

impl Registration {
    pub fn local_key(&self) -> u32 {
        self.0.key().0
    }

    pub fn remote_key(&self) -> u32 {
        self.0.key().0
    }
}

pub struct Queue {
    cq: Arc<engine::Cq>,
    channel: Arc<engine::CompletionChannel>,
}

fn status(status: verbs::Status) -> Status {
    match status {
        verbs::Status::Success => Status::Success,
        verbs::Status::Flushed => Status::Flushed,
        verbs::Status::LocalLength => Status::LocalLength,
        verbs::Status::LocalProtection => Status::LocalProtection,
        verbs::Status::RemoteInvalidRequest => Status::RemoteInvalidRequest,
        verbs::Status::RemoteAccess => Status::RemoteAccess,
        verbs::Status::RemoteOperation => Status::RemoteOperation,
        verbs::Status::RetryExceeded => Status::RetryExceeded,
        verbs::Status::RnrRetryExceeded => Status::RnrRetryExceeded,
        _ => Status::Other,
    }
}

impl Queue {
    pub fn poll(&self) -> Result<Option<Outcome>> {
        let mut outcome = None;
        let polled = self.cq.poll(1, |completion| {
            let status = status(completion.status);
            // A Write with immediate data also takes a receive, but puts nothing in it.
            let filled = status == Status::Success && completion.opcode == verbs::Opcode::Receive;
            let received = if filled { completion.byte_len as usize } else { 0 };
            outcome = Some(Outcome { ticket: completion.wr_id, status, received });
        });
        polled.map(|_| outcome).map_err(failed("poll"))
    }

    /// Has the next completion end a [`Self::sleep`].
    pub fn arm(&self) -> Result<()> {
        // Earlier armings may have left events that nobody slept for.
        while self.channel.try_get().is_some() {}
        self.cq.arm(false).map_err(failed("wait for a completion"))
    }

    pub fn sleep(&self, deadline: Deadline) -> Result<()> {
        let timed_out = || Error::new(ErrorKind::TimedOut, "no work completed in time");
        self.channel.get(deadline.left()).map(drop).ok_or_else(timed_out)
    }
}

/// Once this is dropped, nothing touches the memory of its work.
pub struct QueuePair {
    qp: engine::Qp,
    connection: Option<connection::Connection>,
}

impl QueuePair {
    /// # Safety
    ///
    /// Nothing may borrow `span` until `ticket` has completed or this has been dropped.
    pub unsafe fn post(&self, ticket: u64, action: Action, span: Span) -> Result<()> {
        let entry = [Sge { addr: span.address, len: span.len, lkey: Key(span.key) }];
        let entries = if span.len == 0 { &[][..] } else { &entry };
        let remote =
            |region: RemoteRegion| Remote { addr: region.address(), rkey: Key(region.key()) };
        let operation = match action {
            Action::Receive => return self.qp.post_recv(ticket, entries).map_err(failed("post")),
            Action::Send => Operation::Send { immediate: None },
            Action::Write(to) => Operation::Write { to: remote(to), immediate: None },
            Action::Read(from) => Operation::Read { from: remote(from) },
            Action::FetchAdd { at, add } => {
                Operation::Atomic { at: remote(at), op: AtomicOp::FetchAdd { add } }
            }
            Action::CompareSwap { at, expected: compare, new: swap } => {
                Operation::Atomic { at: remote(at), op: AtomicOp::CompareSwap { compare, swap } }
            }
        };
        let (flags, data) = (SendFlags::empty(), Data::Registered(entries));
        let request = SendRequest { wr_id: ticket, operation, flags, data };
        let pushed = self.qp.post_send(|batch| batch.push(&request));
        pushed.and_then(|pushed| Ok(pushed?)).map_err(failed("post"))
    }
}
