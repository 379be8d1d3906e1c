//! What a queue pair needs from the device around it.

use std::time::Duration;

use softverbs_wire::Srqn;

use super::{Completion, Core, Counter, Memory, PdId, Queue, Receive};
use crate::explain::{Cause, Symptom};
use crate::time::Time;

/// An asynchronous event that concerns one QP. Numeric values are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum QpEvent {
    Fatal = 1,
    InvalidRequest = 2,
    AccessError = 3,
    CommunicationEstablished = 4,
    SendQueueDrained = 5,
    PathMigrated = 6,
    /// A packet asked for migration, and did not come by the alternate path.
    PathMigrationError = 7,
    LastWqeReached = 16,
}

/// One QP's view of its device.
pub trait Host: Memory {
    /// Adds a completion to the queue's CQ, and returns its position among all that CQ has had.
    fn complete(&self, queue: Queue, completion: &Completion) -> u64;

    /// The position of the oldest completion of the send CQ that is still to be polled.
    fn polled(&self) -> u64;

    /// Takes the oldest receive of the QP's SRQ, if it has one.
    fn take_shared_receive(&self, into: &mut Receive) -> bool;

    /// Whether the next three calls are to be made.
    #[inline]
    fn injects_faults(&self) -> bool {
        false
    }

    /// Whether to act as if no receive were posted.
    fn withholds_receive(&self, _core: &Core) -> bool {
        false
    }

    /// May fail the QP, and the receive with it.
    fn on_receive_taken(&self, _core: &mut Core) {}

    /// Whether to drop a request's segment that the layer below has acknowledged. `begins` says
    /// whether it begins a Send or Write, and is `None` if it needs an answer. May fail the QP.
    fn swallows_segment(&self, _core: &mut Core, _begins: Option<bool>) -> bool {
        false
    }

    /// Counts send requests that have succeeded, or arriving messages and bytes that are placed.
    #[inline]
    fn count(&self, _queue: Queue, _messages: u64, _bytes: u64) {}

    /// Adds to one of the port's other counters.
    #[inline]
    fn add(&self, _counter: Counter, _more: u64) {}

    /// Makes an SRQ of the QP's XRC domain the one that receives come from and complete to.
    /// Returns its PD, or `None` if the domain has no such SRQ.
    fn select_srq(&self, _srq: Srqn) -> Option<PdId> {
        None
    }

    /// Whether the latest failure to select an SRQ, take its receive or reach its memory is only for
    /// now: the SRQ is another process's, which has yet to answer.
    fn was_held_up(&self) -> bool {
        false
    }

    /// Whether that process has still not answered.
    fn is_held_up(&self) -> bool {
        false
    }

    /// The P_Key at an index that is in the port's table.
    fn pkey(&self, _index: u16) -> u16 {
        softverbs_wire::roce::DEFAULT_PKEY
    }

    /// The LID mask control of an InfiniBand port.
    fn lmc(&self) -> Option<u8> {
        None
    }

    /// An event that is an error is also [explained](Self::explain).
    fn raise(&self, event: QpEvent);

    /// Names the cause of the failure that follows. A key that [`Memory`] refuses needs no naming.
    fn blame(&self, _cause: Cause) {}

    /// Names what holds up the oldest send request at the peer, in case it never succeeds.
    fn suspect(&self, _cause: Cause) {}

    /// The program is about to see a failure, or should know of one.
    fn explain(&self, _symptom: Symptom) {}

    /// An arriving message is dropped, of which nothing else would tell.
    #[cold]
    fn explain_drop(&self, cause: Cause) {
        self.blame(cause);
        self.explain(Symptom::Dropped);
    }

    /// The QP is about to stop serving, or to serve less. On return, no peer is touching memory
    /// through it by a route that bypasses the QP.
    fn shut_out_peers(&self) {}

    /// How long a receiver that has been keeping up may take to post more, whatever the RNR retry
    /// count. Programs count on winning that race, and lose it when they wait for a processor.
    fn rnr_grace(&self) -> Duration {
        Duration::ZERO
    }

    /// A request is sent again only thanks to [`Self::rnr_grace`].
    fn note_rnr_grace(&self) {}

    fn now(&self) -> Time;

    /// Asks for the transport's timer to be run at `deadline` or soon after, in place of the
    /// deadline that was last asked for.
    fn wake_at(&self, deadline: Time);
}
