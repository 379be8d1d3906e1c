//! The initiators. A session has no thread: its caller's waits do the work.

mod disk;
pub(crate) mod iser;
mod session;
pub(crate) mod srp;

use std::time::{Duration, Instant};

use softverbs::{ConnectOptions, Device, Peer, RemoteRegion};

pub use self::disk::RemoteDisk;
pub use self::iser::discover;
pub use self::session::{Data, Reply, Session};
use crate::link::{Message, QueueSizes, SessionLink, reason_in};
use crate::scsi::Cdb;
use crate::{Error, Function, Lun, Managed, Name, Residual, Result, Sense, Status};

const DEFAULT_NAME: &str = "iqn.2026-01.invalid.softverbs:initiator";
const MAX_QUEUE_DEPTH: usize = 128;

/// How to log in.
#[derive(Clone, Debug)]
#[must_use]
pub struct InitiatorOptions {
    name: Name,
    read_depth: Option<u8>,
    queue_depth: usize,
    timeout: Duration,
}

impl InitiatorOptions {
    /// The name `iqn.2026-01.invalid.softverbs:initiator`, the device's greatest read depth, 16
    /// commands at once and a time limit of 60 seconds.
    pub fn new() -> Self {
        let name = DEFAULT_NAME.parse().expect("the default is a name");
        Self { name, read_depth: None, queue_depth: 16, timeout: Duration::from_secs(60) }
    }

    /// The initiator's name. SRP sends its [`Name::port_id`].
    pub fn name(self, name: Name) -> Self {
        Self { name, ..self }
    }

    /// How many of the target's RDMA Reads to serve at once.
    pub fn read_depth(self, depth: u8) -> Self {
        Self { read_depth: Some(depth), ..self }
    }

    /// How many commands may be unanswered: 1 to 128. The target may allow fewer.
    pub fn queue_depth(self, depth: usize) -> Self {
        Self { queue_depth: depth.clamp(1, MAX_QUEUE_DEPTH), ..self }
    }

    /// How long to wait for the connection, and for any answer, before giving up the session.
    pub fn timeout(self, timeout: Duration) -> Self {
        // Anything longer is as good as for ever, and may not be added to the time.
        Self { timeout: timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// `explain` finds the protocol's own words in the private data of a rejection.
    fn connect(
        &self,
        device: &Device,
        to: std::net::SocketAddr,
        private_data: &[u8],
        explain: fn(&[u8]) -> Option<String>,
    ) -> Result<(SessionLink, Peer)> {
        // A command may take a bind, an invalidation and several Sends. Pings need receives too.
        let (receives, sends) = (self.queue_depth + 16, 8 * self.queue_depth + 16);
        let len = crate::iser::MESSAGE_LEN;
        let sizes = QueueSizes { receives, receive_len: len, sends, send_len: len };
        let link = SessionLink::new(device, &sizes)?;
        let options = ConnectOptions::new()
            .private_data(private_data)
            .outgoing_reads(0)
            .incoming_reads(self.read_depth.unwrap_or(device.capabilities().max_incoming_reads))
            .timeout(self.timeout);
        let peer = link.queue_pair.connect(to, &options).map_err(|error| {
            let data = error.rejection().map_or(&[][..], |it| &it.private_data);
            reason_in(data).or_else(|| explain(data)).map_or_else(|| error.into(), Error::Refused)
        })?;
        Ok((link, peer))
    }
}

impl Default for InitiatorOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// Posts what is queued, and waits for the target's next message.
fn next_message(link: &mut SessionLink, until: Instant) -> Result<Message> {
    loop {
        link.flush();
        if let Some(message) = link.next_message() {
            return Ok(message);
        }
        link.check()?;
        if Instant::now() >= until && !link.poll() {
            return Err(Error::TimedOut);
        }
        link.wait(None, until);
    }
}

struct Outgoing<'a> {
    tag: u32,
    lun: Lun,
    cdb: Cdb,
    is_out: bool,
    len: usize,
    /// The first bytes of data-out, as many as [`InitiatorProtocol::in_band`] allows.
    in_band: &'a [u8],
    /// The place of all other bytes.
    region: Option<RemoteRegion>,
}

pub(crate) enum Answer {
    /// The end of a SCSI command.
    Command { status: Status, sense: Option<Sense>, residual: Residual },
    /// The answer to a task management function.
    Managed(Managed),
    /// The answer to a ping or a logout.
    Plain,
}

/// The part of a session that differs between iSER and SRP.
trait InitiatorProtocol: Send {
    /// Whether the target has room for a command, or with `is_urgent` for a function.
    fn may_send(&self, is_urgent: bool) -> bool;
    /// How many bytes of a write of `len` travel in Sends.
    fn in_band(&self, len: usize) -> usize;
    /// Returns the command's sequence number.
    fn command(&mut self, link: &mut SessionLink, command: &Outgoing<'_>) -> u32;
    /// `number` is the sequence number of the command to abort.
    fn manage(
        &mut self,
        link: &mut SessionLink,
        tag: u32,
        lun: Lun,
        function: Function,
        number: u32,
    );
    /// These two return whether an answer will come.
    fn ping(&mut self, link: &mut SessionLink, tag: u32) -> bool;
    fn log_out(&mut self, link: &mut SessionLink, tag: u32) -> bool;
    /// Returns the tag that the message answers, if any.
    fn receive(&mut self, link: &mut SessionLink, message: &[u8]) -> Result<Option<(u64, Answer)>>;
}
