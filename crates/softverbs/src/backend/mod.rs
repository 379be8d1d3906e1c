//! The device behind the API, as the few operations that the API needs.

mod either;
pub mod soft;
pub mod system;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use softverbs_engine::cm::EventKind;
use softverbs_engine::verbs::QpType;
use softverbs_engine::wire::roce::Extra;
use softverbs_sys::*;

pub use self::either::*;
pub use self::soft::engine_error;
use crate::{Diagnosis, Error, ErrorKind, Event, Qpn, Status};

/// A work completion, as either back end reports it.
#[derive(Debug)]
pub struct Outcome {
    pub status: Status,
    pub queue_pair: Qpn,
    pub diagnosis: Option<Diagnosis>,
    /// The rest describes a successful receive, and is otherwise zero.
    pub len: u32,
    pub extra: Extra,
    pub is_write: bool,
    pub is_datagram: bool,
    pub has_grh: bool,
    pub sender: Qpn,
    pub lid: u16,
}

impl Outcome {
    #[inline]
    fn new(status: Status, queue_pair: Qpn) -> Self {
        Self {
            status,
            queue_pair,
            diagnosis: None,
            len: 0,
            extra: Extra::None,
            is_write: false,
            is_datagram: false,
            has_grh: false,
            sender: Qpn(0),
            lid: 0,
        }
    }
}

pub struct QueuePairSpec<'a> {
    pub kind: QpType,
    pub send_completions: &'a Queue,
    pub receive_completions: &'a Queue,
    pub shared: Option<&'a SharedQueue>,
    pub sends: u32,
    pub receives: u32,
    pub segments: u32,
    /// `None` takes what the device has, up to 64 bytes.
    pub inline: Option<u32>,
}

/// An asynchronous event of the device.
pub enum Notice {
    Event(Event),
    FirstPacket(Qpn),
}

pub struct CmEvent {
    /// The id that it is about. For a request, the listener.
    pub id: IdKey,
    pub kind: EventKind,
    pub private_data: Vec<u8>,
    pub request: Option<Id>,
}

/// Both back ends number statuses as libibverbs does.
#[inline]
fn status(code: u32) -> Status {
    match code {
        IBV_WC_SUCCESS => Status::Success,
        IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => Status::LocalProtection,
        IBV_WC_MW_BIND_ERR => Status::Window,
        IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalidRequest,
        IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        IBV_WC_RETRY_EXC_ERR => Status::RetryExceeded,
        IBV_WC_RNR_RETRY_EXC_ERR => Status::RnrRetryExceeded,
        _ => Status::Other,
    }
}

/// Translates an asynchronous event of a queue pair, which both back ends number as libibverbs
/// does.
fn queue_pair_notice(number: Qpn, code: u32, diagnosis: Option<Diagnosis>) -> Option<Notice> {
    let failed = |status, reason: &'static str| {
        let error = Error::new(ErrorKind::Work(status), reason);
        Event::QueuePairFailed(number, error.with_diagnosis(diagnosis))
    };
    Some(Notice::Event(match code {
        IBV_EVENT_COMM_EST => return Some(Notice::FirstPacket(number)),
        IBV_EVENT_QP_FATAL => failed(Status::Other, "the queue pair has failed"),
        IBV_EVENT_QP_REQ_ERR => {
            failed(Status::RemoteInvalidRequest, "the peer made an invalid request")
        }
        IBV_EVENT_QP_ACCESS_ERR => {
            failed(Status::RemoteAccess, "the peer used memory that its key does not open")
        }
        IBV_EVENT_QP_LAST_WQE_REACHED => Event::LastReceive(number),
        IBV_EVENT_PATH_MIG => Event::PathMigrated(number),
        IBV_EVENT_PATH_MIG_ERR => Event::PathMigrationFailed(number),
        _ => return None,
    }))
}

/// A number that no other object of this process has.
pub fn unique_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}
