//! The interface's state. Each file here implements one part of its work.

mod connect;
mod receive;
mod resolve;
mod run;
mod timers;
mod transmit;

use std::fmt;
use std::time::Instant;

use softverbs::{BufferPool, Completion, CompletionQueue, Device, Events, Listener};

use crate::Config;
use crate::announcements::Announcements;
use crate::backlog::BacklogBytes;
use crate::datagrams::Datagrams;
use crate::host::Host;
use crate::members::Members;
use crate::neighbours::Neighbours;
use crate::peers::Peers;
use crate::status::{Counters, StatusPublisher};
use crate::wire::coalesce::Coalescer;
use crate::wire::link::{LinkAddress, UdQp};

/// The most packets, completions or events that one pass of the loop takes from each source.
const POLL_BUDGET: usize = 64;

/// A network interface whose packets travel over an RDMA device. Dropping it removes the interface.
pub struct Interface {
    config: Config,
    own: LinkAddress,
    host: Host,
    neighbours: Neighbours,
    peers: Peers,
    members: Members,
    datagrams: Datagrams,
    /// For connections. There is none in datagram mode.
    listener: Option<Listener>,
    completions: CompletionQueue,
    polled: Vec<Completion>,
    events: Events,
    device: Device,
    coalescer: Coalescer,
    send_buffers: BufferPool,
    waiting: BacklogBytes,
    /// The peer whose full connection holds back the host's packets.
    congested: Option<UdQp>,
    announcements: Announcements,
    fragment_id: u32,
    counters: Counters,
    status: StatusPublisher,
    /// The time at which this pass of the loop began.
    now: Instant,
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Interface").field(&self.config.name).field(&self.own).finish()
    }
}
