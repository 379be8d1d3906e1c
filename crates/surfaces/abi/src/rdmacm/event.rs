//! Fetching and acknowledging events, and the waits of synchronous ids.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use softverbs_engine::cm::{Event, EventKind, Id, RejectReason, Terms};
use softverbs_engine::explain::Debt;
use softverbs_sys::*;

use super::channel::{CmChannel, IdPointer, Membership, Source};
use super::id::CmId;
use super::lock;
use crate::export::{Attempt, Errno, Result, blocking, guarded, or_minus_one};
use crate::handle::Handle;
use crate::reason::null;

unsafe extern "C-unwind" {
    safe fn pause() -> c_int;
}

const ACKNOWLEDGE: &str = "rdma_ack_cm_event";

type CmEvent = Handle<rdma_cm_event, Lent>;

struct Lent {
    _private_data: Vec<u8>,
    owner: Arc<Unacknowledged>,
    /// None for the event of a synchronous id, which we acknowledge.
    _debt: Option<Debt>,
}

/// How many of an id's events the program holds. A request counts against its listener.
#[derive(Default)]
pub(super) struct Unacknowledged {
    count: Mutex<usize>,
    changed: Condvar,
}

impl Unacknowledged {
    pub fn wait_for_none(&self) {
        let waiting = |count: &mut usize| *count > 0;
        let waited = self.changed.wait_timeout_while(lock(&self.count), Debt::PATIENCE, waiting);
        let count = waited.unwrap_or_else(PoisonError::into_inner).0;
        if *count > 0 {
            Debt::new(ACKNOWLEDGE).overdue(*count as u64);
        }
        drop(self.changed.wait_while(count, waiting));
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        *lock(&self.owner.count) -= 1;
        self.owner.changed.notify_all();
    }
}

/// # Safety
///
/// `event` must be null or come from [`next`], and not be used again.
pub(super) unsafe fn acknowledge(event: *mut rdma_cm_event) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { CmEvent::get(event).map(drop).map(|()| CmEvent::destroy(event)) }
}

/// Stores the next event at `result`, or says what to wait for.
///
/// # Safety
///
/// `result` must be valid for writing, and the `qp` of each id in the channel null or live.
pub(super) unsafe fn next(source: &Source, result: *mut *mut rdma_cm_event) -> Result<Attempt> {
    let mut ids = lock(&source.ids);
    while let Some(Event { id, kind, private_data, request }) = source.channel.try_next() {
        let Some(&IdPointer(public)) = ids.get(&id) else { continue };
        // SAFETY: the id is in the table, whose lock we hold. The rest is the caller's promise.
        unsafe {
            let owner = CmId::get(public)?;
            let Some(mut event) = act_on(owner, kind) else { continue };
            event.id = public;
            if let Some(request) = request {
                let key = request.key();
                // Without the resources for it, the request is dropped and so rejected.
                let Ok(child) = adopt(owner, request) else { continue };
                (event.id, event.listen_id) = (child, public);
                if (*child).channel == (*public).channel {
                    ids.insert(key, IdPointer(child));
                }
            }
            // Both kinds of parameters begin with these two fields.
            if !private_data.is_empty() {
                event.param.conn.private_data = private_data.as_ptr().cast();
                event.param.conn.private_data_len = private_data.len() as u8;
            }
            *lock(&owner.unacknowledged.count) += 1;
            let lent = Lent {
                _private_data: private_data,
                owner: owner.unacknowledged.clone(),
                _debt: (!owner.membership().synchronous).then(|| Debt::new(ACKNOWLEDGE)),
            };
            result.write(CmEvent::create(event, lent));
        }
        return Ok(Attempt::Done);
    }
    Ok(Attempt::Wait(source.channel.as_fd().as_raw_fd()))
}

/// Makes the C id for a request. That of a synchronous listener is synchronous too.
fn adopt(listener: &CmId, request: Id) -> Result<*mut rdma_cm_id> {
    // SAFETY: the listener and its channel are live, and nobody else has the new id yet.
    unsafe {
        let rdma_cm_id { context, ps, qp_type, .. } = *listener.public();
        let (mut membership, key) = (listener.membership(), request.key());
        if membership.synchronous {
            membership = Membership::new(null_mut())?;
        }
        request.migrate(&membership.source.channel)?;
        let public = rdma_cm_id { context, ps, qp_type, ..Default::default() };
        let child = CmId::wrap(request, membership.clone(), public);
        if let Err(errno) = CmId::get(child)?.show_route() {
            CmId::destroy(child);
            membership.leave();
            return Err(errno);
        }
        if membership.synchronous {
            lock(&membership.source.ids).insert(key, IdPointer(child));
        }
        Ok(child)
    }
}

/// Does what librdmacm does on fetching an event, and translates it. `None` hides it.
///
/// # Safety
///
/// As for [`CmId::with_qp`].
unsafe fn act_on(id: &CmId, kind: EventKind) -> Option<rdma_cm_event> {
    let mut param = rdma_event_param::default();
    let either = |result: Result<()>, good, bad| {
        result.map_or_else(|Errno(errno)| (bad, -errno), |()| (good, 0))
    };
    let (event, status) = match kind {
        EventKind::AddressResolved => {
            either(id.show_route(), RDMA_CM_EVENT_ADDR_RESOLVED, RDMA_CM_EVENT_ADDR_ERROR)
        }
        EventKind::AddressError => (RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV),
        EventKind::RouteResolved => {
            either(id.show_route(), RDMA_CM_EVENT_ROUTE_RESOLVED, RDMA_CM_EVENT_ROUTE_ERROR)
        }
        EventKind::ConnectRequest(terms) => {
            param.conn = terms_to_c(terms);
            (RDMA_CM_EVENT_CONNECT_REQUEST, 0)
        }
        EventKind::ConnectResponse(terms) => {
            param.conn = terms_to_c(terms);
            // SAFETY: the caller's promise.
            match unsafe {
                id.with_qp(IBV_QPS_RTS, |qp| qp.map(|qp| id.engine.establish(Some(qp))).transpose())
            } {
                Ok(None) if !id.engine.is_iwarp() => (RDMA_CM_EVENT_CONNECT_RESPONSE, 0),
                Ok(_) => (RDMA_CM_EVENT_ESTABLISHED, 0),
                Err(Errno(errno)) => {
                    id.failed.store(true, Ordering::Relaxed);
                    (RDMA_CM_EVENT_CONNECT_ERROR, -errno)
                }
            }
        }
        EventKind::Established => (RDMA_CM_EVENT_ESTABLISHED, 0),
        EventKind::DatagramService { address, qpn, qkey } => {
            param.ud = rdma_ud_param {
                ah_attr: ibv_ah_attr::from(&address),
                qp_num: qpn.get(),
                qkey,
                ..Default::default()
            };
            (RDMA_CM_EVENT_ESTABLISHED, 0)
        }
        EventKind::GroupJoined(address) => {
            // SAFETY: the caller's promise.
            return unsafe { super::multicast::joined(id, &address) };
        }
        EventKind::DatagramRefused(status) => (RDMA_CM_EVENT_UNREACHABLE, status.0.into()),
        EventKind::Rejected(_) | EventKind::Disconnected { .. }
            if id.failed.load(Ordering::Relaxed) =>
        {
            return None;
        }
        EventKind::Rejected(reason) => {
            // SAFETY: the caller's promise.
            let _ = unsafe {
                id.with_qp(IBV_QPS_ERR, |qp| {
                    Id::abandon(qp);
                    Ok(())
                })
            };
            let status = match reason {
                _ if !id.engine.is_iwarp() => reason.0.into(),
                RejectReason::INVALID_SERVICE_ID => -libc::ECONNREFUSED,
                _ => -libc::ECONNRESET,
            };
            (RDMA_CM_EVENT_REJECTED, status)
        }
        // rdma_cm has no call that leads to these.
        EventKind::AlternatePathLoaded | EventKind::AlternatePathRefused(_) => return None,
        EventKind::Failed { errno } => (RDMA_CM_EVENT_CONNECT_ERROR, -errno),
        EventKind::Unreachable => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        EventKind::Disconnected { timed_out } => {
            (RDMA_CM_EVENT_DISCONNECTED, if timed_out { -libc::ETIMEDOUT } else { 0 })
        }
        EventKind::Posted { code, status, value } => {
            param.arg = value;
            (code, status)
        }
        EventKind::TimeWaitExit => (RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
    };
    Some(rdma_cm_event { event, status, param, ..Default::default() })
}

fn terms_to_c(terms: Terms) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources: terms.depths.incoming,
        initiator_depth: terms.depths.outgoing,
        flow_control: terms.flow_control.into(),
        retry_count: terms.retry_count,
        rnr_retry_count: terms.rnr_retry_count,
        srq: terms.remote_srq.into(),
        qp_num: terms.remote_qpn.get(),
        ..Default::default()
    }
}

/// One attempt to end a synchronous call: its event replaces the one in the id, and gives the
/// call's result.
///
/// # Safety
///
/// As for [`CmId::with_qp`].
pub(super) unsafe fn complete(id: &CmId) -> Result<Attempt> {
    id.release_event();
    // SAFETY: the caller's promise. The field holds an event once `next` is done.
    unsafe {
        let field = &raw mut (*id.public()).event;
        let attempt = next(&id.membership().source, field)?;
        let errno = match (*field).as_ref().map(|event| (event.event, event.status)) {
            None | Some((_, 0)) => return Ok(attempt),
            Some((RDMA_CM_EVENT_REJECTED, _)) => Errno(libc::ECONNREFUSED),
            Some((_, status)) => Errno(status.abs()),
        };
        Err(id.engine.last_error().map_or(errno, |diagnosis| errno.because(diagnosis.reason())))
    }
}

/// Runs a call and, if the id is synchronous, waits for its event. Returns 0, or -1 with `errno`
/// set. The caller must meet the conditions of [`blocking`].
///
/// # Safety
///
/// `id` must be null or a live id, whose `qp` is null or live.
pub(super) unsafe fn then_complete(
    id: *mut rdma_cm_id,
    call: impl Fn(&CmId) -> Result<()> + Copy,
) -> c_int {
    let started = guarded(|| {
        // SAFETY: the caller's promise.
        let id = unsafe { CmId::get(id) }?;
        // Once the call is made, a thread that fetches its event may destroy an asynchronous id.
        let synchronous = id.membership().synchronous;
        call(id).map(|()| synchronous)
    });
    match started {
        // SAFETY: the caller's promise.
        Ok(true) => blocking(|| unsafe { complete(CmId::get(id)?) }),
        Ok(false) => 0,
        Err(_) => -1,
    }
}

pub(crate) unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: the C caller passes a live channel and null or a place for the event.
    let result = blocking(|| unsafe {
        if event.is_null() {
            Err(null())
        } else {
            next(&*CmChannel::get(channel)?.source()?, event)
        }
    });
    // SAFETY: as above, and a destroyed channel's handle stays valid.
    let destroyed =
        || unsafe { CmChannel::get(channel) }.is_ok_and(|channel| lock(channel).is_none());
    if result != 0 && Errno::from(std::io::Error::last_os_error()).0 != libc::EINTR && destroyed() {
        // On Linux, closing a descriptor does not wake a thread that is reading it.
        return pause();
    }
    result
}

pub(crate) unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: the C caller passes an event that it will not use again.
    or_minus_one(|| unsafe { acknowledge(event) })
}

pub(crate) extern "C" fn rdma_event_str(event: u32) -> *const c_char {
    const NAMES: [&CStr; 18] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
        c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
        c"RDMA_CM_EVENT_ADDRINFO_ERROR",
    ];
    NAMES.get(event as usize).copied().unwrap_or(c"UNKNOWN EVENT").as_ptr()
}
