//! Fetching and acknowledging events, and the waits of synchronous ids.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use softverbs_engine::cm::{ConnParam, DATAGRAM_QKEY, Event, EventKind, Id, RejectReason};
use softverbs_engine::explain::Leniency;
use softverbs_engine::verbs::Address;
use softverbs_engine::wire::Qpn;
use softverbs_os::lock;
use softverbs_sys::*;

use super::ack::{CmEvent, EventState, acknowledge};
use super::channel::{ChannelRef, ChannelState, CmChannel, IdPointer};
use super::state::CmId;
use crate::errno::{Errno, Result, WOULD_BLOCK, null};
use crate::export::{Attempt, blocking, guarded, keeping_errno, or_minus_one};

unsafe extern "C-unwind" {
    safe fn pause() -> c_int;
}

/// Stores the next event at `result`, or says what to wait for.
///
/// # Safety
///
/// `result` must be valid for writing, and the `qp` of each id in the channel null or live.
pub(super) unsafe fn next(
    state: &ChannelState,
    result: *mut *mut rdma_cm_event,
) -> Result<Attempt> {
    let mut ids = lock(&state.ids);
    while let Some(Event { id, kind, private_data, request }) = state.channel.try_next() {
        let Some(&IdPointer(public)) = ids.get(&id) else { continue };
        // SAFETY: the id is in the table, whose lock we hold. The rest is the caller's promise.
        unsafe {
            let owner = CmId::get(public)?;
            let Some(mut event) = process_event(owner, kind) else { continue };
            event.id = public;
            if let Some(request) = request {
                let key = request.key();
                // Without the resources for it, the request is dropped and so rejected.
                let Ok(child) = create_request_id(owner, request) else { continue };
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
            let synchronous = owner.channel().synchronous;
            let held = EventState::new(private_data, &owner.unacknowledged, synchronous);
            result.write(CmEvent::create(event, held));
        }
        return Ok(Attempt::Done);
    }
    Ok(Attempt::Wait(state.channel.as_fd().as_raw_fd()))
}

/// Makes the C id for a request. That of a synchronous listener is synchronous too.
fn create_request_id(listener: &CmId, request: Id) -> Result<*mut rdma_cm_id> {
    // SAFETY: the listener and its channel are live, and nobody else has the new id yet.
    unsafe {
        let rdma_cm_id { context, ps, qp_type, .. } = *listener.public();
        let (mut channel, key) = (listener.channel(), request.key());
        if channel.synchronous {
            channel = ChannelRef::new(null_mut())?;
        }
        request.migrate(&channel.state.channel)?;
        let public = rdma_cm_id { context, ps, qp_type, ..Default::default() };
        let child = CmId::wrap(request, channel.clone(), public);
        if let Err(errno) = CmId::get(child)?.publish_route() {
            CmId::destroy(child);
            channel.release();
            return Err(errno);
        }
        if channel.synchronous {
            lock(&channel.state.ids).insert(key, IdPointer(child));
        }
        Ok(child)
    }
}

/// The code and status of the event that reports `result`.
fn either(result: Result<()>, good: u32, bad: u32) -> (u32, c_int) {
    result.map_or_else(|Errno(errno)| (bad, -errno), |()| (good, 0))
}

/// Does what librdmacm does on fetching an event, and translates it. `None` hides it.
///
/// # Safety
///
/// As for [`CmId::with_qp`].
unsafe fn process_event(id: &CmId, kind: EventKind) -> Option<rdma_cm_event> {
    let mut param = rdma_event_param::default();
    let (event, status) = match kind {
        EventKind::AddressResolved => {
            either(id.publish_route(), RDMA_CM_EVENT_ADDR_RESOLVED, RDMA_CM_EVENT_ADDR_ERROR)
        }
        EventKind::AddressError => (RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV),
        EventKind::AddressTimedOut => (RDMA_CM_EVENT_ADDR_ERROR, -libc::ETIMEDOUT),
        EventKind::RouteResolved => {
            either(id.publish_route(), RDMA_CM_EVENT_ROUTE_RESOLVED, RDMA_CM_EVENT_ROUTE_ERROR)
        }
        EventKind::ConnectRequest(conn) => {
            param.conn = conn_param_to_c(conn);
            (RDMA_CM_EVENT_CONNECT_REQUEST, 0)
        }
        EventKind::ConnectResponse(conn) => {
            param.conn = conn_param_to_c(conn);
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
            param.ud = ud_param(&address, qpn, qkey);
            (RDMA_CM_EVENT_ESTABLISHED, 0)
        }
        EventKind::GroupJoined(address) => {
            // SAFETY: the caller's promise.
            return unsafe { joined(id, &address) };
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

fn ud_param(address: &Address, qpn: Qpn, qkey: u32) -> rdma_ud_param {
    rdma_ud_param { ah_attr: address.into(), qp_num: qpn.get(), qkey, ..Default::default() }
}

fn conn_param_to_c(conn: ConnParam) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources: conn.depths.incoming,
        initiator_depth: conn.depths.outgoing,
        flow_control: conn.flow_control.into(),
        retry_count: conn.retry_count,
        rnr_retry_count: conn.rnr_retry_count,
        srq: conn.remote_srq.into(),
        qp_num: conn.remote_qpn.get(),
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
        let attempt = next(&id.channel().state, field)?;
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
        let synchronous = id.channel().synchronous;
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
    // SAFETY: the C caller passes a channel, whose handle stays valid after it has been destroyed.
    let handle = || unsafe { CmChannel::get(channel) };
    let destroyed = || handle().is_ok_and(|channel| lock(channel).is_none());
    if destroyed() {
        if !Leniency::DestroyedChannel.is_granted_to_process() {
            return or_minus_one(|| handle()?.state().map(drop));
        }
        keeping_errno(|| Leniency::DestroyedChannel.note());
        return pause();
    }
    let result = blocking(|| {
        // The channel may be destroyed while the call waits, which is no failure to explain.
        let state = lock(handle()?).clone().ok_or(WOULD_BLOCK)?;
        // SAFETY: the C caller passes null or a place for the event.
        if event.is_null() { Err(null()) } else { unsafe { next(&state, event) } }
    });
    if result != 0 && Errno::last().0 != libc::EINTR && destroyed() {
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

/// Completes a join, unless the group has been left meanwhile.
///
/// # Safety
///
/// As for [`CmId::qp`].
unsafe fn joined(id: &CmId, address: &Address) -> Option<rdma_cm_event> {
    let mut joins = lock(&id.joins);
    let join = joins.iter_mut().find(|join| join.mgid == address.dgid && join.context.is_some())?;
    // SAFETY: the caller's promise.
    let attached = unsafe { id.qp() }.and_then(|qp| match qp {
        Some(qp) if !join.send_only => Ok(qp.attach(join.mgid)?),
        _ => Ok(()),
    });
    let (event, status) =
        either(attached, RDMA_CM_EVENT_MULTICAST_JOIN, RDMA_CM_EVENT_MULTICAST_ERROR);
    let mut param = rdma_event_param::default();
    let group = ud_param(address, Qpn::MULTICAST, DATAGRAM_QKEY);
    param.ud = rdma_ud_param { private_data: join.context.take()?, ..group };
    Some(rdma_cm_event { event, status, param, ..Default::default() })
}
