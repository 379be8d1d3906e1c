//! Queue pairs: making them, and destroying them with work in flight.

mod connect;
mod manual;
mod options;
mod paths;
mod post;
mod shared_receives;

use std::fmt;
use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::sync::Arc;

use softverbs_engine::verbs::{QpState, QpType};

pub use self::manual::Endpoint;
pub use self::options::QueuePairOptions;
pub use self::shared_receives::SharedReceiveQueue;
use crate::completion_queue::{CqState, Reservation};
use crate::in_flight::InFlightTable;
use crate::types::During;
use crate::{
    Backend, Completion, Diagnosis, Error, Operation, ProtectionDomain, Qpn, Result, Service,
    backend,
};

/// All that the device may use until the queue pair is destroyed.
struct Queues {
    sends: InFlightTable,
    receives: InFlightTable,
    shared: Option<SharedReceiveQueue>,
    /// For the sends, and for the receives.
    reservations: [Reservation; 2],
}

/// One end of a connection, or a datagram socket.
///
/// Receives may be posted as soon as it exists, and other work once it is connected. When the
/// connection ends, for whatever reason, unfinished work completes as
/// [`Flushed`](crate::Status::Flushed).
///
/// Dropping it ends the connection and drops its work, with the completions not yet polled.
pub struct QueuePair {
    /// The device's agent shares this while it looks after the connection.
    raw: ManuallyDrop<Arc<backend::QueuePair>>,
    queues: ManuallyDrop<Queues>,
    number: Qpn,
    service: Service,
    inline: u32,
    /// The local port and address of its endpoint, and the first PSN that it sends.
    local: (u8, Option<IpAddr>),
    psn: u32,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Creates a queue pair.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a size is beyond the device's limit, or
    /// a queue comes from another [`Device`](crate::Device);
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks the service.
    pub fn create_queue_pair(&self, options: &QueuePairOptions) -> Result<QueuePair> {
        QueuePair::new(self, options).during("create a queue pair")
    }
}

impl QueuePair {
    fn new(domain: &ProtectionDomain, options: &QueuePairOptions) -> Result<Self> {
        let QueuePairOptions { send_completions, receive_completions, shared, .. } = options;
        let device = domain.device();
        let shared_device = shared.as_ref().map(|shared| shared.0.domain.device());
        let mut devices = [&send_completions.0.device, &receive_completions.0.device]
            .into_iter()
            .chain(shared_device);
        if !devices.all(|other| other.is(device)) {
            return Err(Error::invalid("a queue belongs to another open device"));
        }
        let local = manual::local(device, options)?;
        let receives = if shared.is_some() { 0 } else { options.receives };
        let raw = domain.0.raw.create_queue_pair(&backend::QueuePairSpec {
            kind: match options.service {
                Service::Reliable => QpType::Rc,
                Service::Unreliable => QpType::Uc,
                Service::Datagram => QpType::Ud,
            },
            send_completions: &send_completions.0.raw,
            receive_completions: &receive_completions.0.raw,
            shared: shared.as_ref().map(|shared| &shared.0.raw),
            sends: options.sends,
            receives,
            segments: options.segments,
            inline: options.inline,
        })?;
        let (depth, id) =
            shared.as_ref().map_or((receives, None), |it| (it.depth(), Some(it.id())));
        let queues = Queues {
            reservations: [
                Reservation::new(send_completions, options.sends, None)?,
                Reservation::new(receive_completions, depth, id)?,
            ],
            sends: InFlightTable::new(options.sends),
            receives: InFlightTable::new(receives),
            shared: shared.clone(),
        };
        let this = Self {
            number: raw.number(),
            service: options.service,
            inline: raw.inline_limit(),
            local,
            psn: manual::random_psn(),
            raw: ManuallyDrop::new(Arc::new(raw)),
            queues: ManuallyDrop::new(queues),
            domain: domain.clone(),
        };
        this.initialise(options.qkey)?;
        Ok(this)
    }

    /// Its number, by which completions, events and peers name it.
    pub fn number(&self) -> Qpn {
        self.number
    }

    /// Its kind.
    pub fn service(&self) -> Service {
        self.service
    }

    /// Its protection domain.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// The most bytes of inline data that it takes.
    pub fn inline_limit(&self) -> usize {
        self.inline as usize
    }

    /// Its latest failure, or why it last dropped a message, if the device knows.
    pub fn diagnosis(&self) -> Option<Diagnosis> {
        self.raw.diagnosis()
    }

    /// For this workspace's protocols: makes several Writes to a local peer at once, with no
    /// completions. Each is an address and a length under `key`, and `data` has their bytes end to end.
    /// Returns how many of the first are done. The caller must post the rest.
    #[doc(hidden)]
    pub fn scatter(&self, key: u32, writes: &[(u64, usize)], data: &[u8]) -> usize {
        match &**self.raw {
            backend::Either::Soft(raw) => raw.scatter(key, writes, data),
            backend::Either::System(_) => 0,
        }
    }

    /// Has a datagram queue pair receive what is sent to a multicast group.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for another kind of queue pair or address.
    pub fn join(&self, group: IpAddr) -> Result<()> {
        self.raw.attach(group.into()).during(format_args!("join {group}"))
    }

    /// Undoes [`Self::join`].
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is not in the group.
    pub fn leave(&self, group: IpAddr) -> Result<()> {
        self.raw.detach(group.into()).during(format_args!("leave {group}"))
    }

    /// Has an unreliable queue pair send again after a Send or Write of its own has failed.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it has failed as a whole.
    pub fn resume(&self) -> Result<()> {
        self.raw.enter(QpState::Rts).during("resume sending")
    }

    fn move_completions_to_backlog(&self) -> bool {
        self.completion_queues().all(|queue| queue.move_to_backlog().is_ok())
    }

    fn completion_queues(&self) -> impl Iterator<Item = &CqState> {
        self.queues.reservations.iter().map(|reservation| &*reservation.queue)
    }
}

/// If the device does not let go, or its completions cannot all be found, the memory is leaked.
impl Drop for QueuePair {
    fn drop(&mut self) {
        let agent = self.domain.device().agent();
        if agent.is_inherited() {
            return;
        }
        let has_shared = self.queues.shared.is_some();
        if has_shared {
            // Destroying it would take its completions along, and with them shared receives.
            agent.wait_for_last_receive(self.number, || self.raw.enter(QpState::Error));
            self.move_completions_to_backlog();
        }
        // SAFETY: it is not used again.
        let raw = unsafe { ManuallyDrop::take(&mut self.raw) };
        let destroyed = agent.forget(self.number, || Arc::into_inner(raw)?.destroy().ok());
        // The engine takes a destroyed queue pair's completions out of their queues, but some
        // adapters do not.
        let is_purged = self.domain.device().backend() == Backend::Softverbs;
        if destroyed.is_some() && (is_purged || self.move_completions_to_backlog()) {
            let is_ours = |completion: &Completion| {
                let is_receive =
                    matches!(completion.operation(), Operation::Receive | Operation::ReceiveWrite);
                completion.queue_pair() == self.number && !(is_receive && has_shared)
            };
            self.completion_queues().for_each(|queue| queue.discard(is_ours));
            // SAFETY: it is not used again, and neither the device nor a completion refers to it.
            unsafe { ManuallyDrop::drop(&mut self.queues) };
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePair").field(&self.service).field(&self.number).finish()
    }
}
