//! The system's librdmacm.
//!
//! It would make a queue pair only once an id has a route, and on a context of its own. Ours exist
//! before that, so they are named by number and taken through their states here.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::net::SocketAddrAny;
use softverbs_engine::cm::{self, ConnParam, EventKind, Params, PathEnds, ReadDepths};
use softverbs_engine::verbs::QpState;
use softverbs_sys::*;

use super::library::{Handle, Manager, Owned, check, make_nonblocking, manager, verbs};
use super::{Context, Device, QueuePair, name_of};
use crate::backend::{self, CmEvent, Either, IdKey};
use crate::{ConnectOptions, Error, ErrorKind, RejectReason, Result, Target};

/// For each of the two resolutions. The connection's own time limit may end them sooner.
const RESOLVE_MILLIS: c_int = 10_000;
const BACKLOG: c_int = 1024;

struct EventChannel {
    raw: Owned<rdma_event_channel, ()>,
    manager: &'static Manager,
    /// The read depths that the device allows.
    limits: ReadDepths,
    context: Arc<Context>,
}

impl EventChannel {
    fn manager(&self) -> Result<&'static Manager> {
        self.context.verbs().map(|_| self.manager)
    }
}

pub struct Channel(Arc<EventChannel>);

impl Device {
    pub fn create_channel(&self) -> Result<Channel> {
        let (manager, limits) = (manager()?, self.capabilities()?);
        let limits =
            ReadDepths { incoming: limits.max_incoming_reads, outgoing: limits.max_outgoing_reads };
        // SAFETY: the channel that this returns is live, and its ids keep it so.
        unsafe {
            let made = (manager.rdma_create_event_channel)();
            let raw = Owned::new(made, manager.rdma_destroy_event_channel)?;
            let channel = EventChannel { raw, manager, limits, context: self.0.clone() };
            make_nonblocking((*channel.raw.get()).fd)?;
            Ok(Channel(Arc::new(channel)))
        }
    }
}

/// The name of the device that has this address of the host.
pub fn name_for(address: SocketAddr) -> Result<String> {
    let (verbs, manager, address) = (verbs()?, manager()?, SocketAddrAny::from(address));
    let mut id = null_mut();
    // SAFETY: the id is live from its creation to its destruction.
    unsafe {
        check((manager.rdma_create_id)(null_mut(), &raw mut id, null_mut(), RDMA_PS_TCP))?;
        let bound = check((manager.rdma_bind_addr)(id, address.as_ptr().cast()));
        let name = (*id).verbs.as_ref().map(|context| name_of(verbs, context.device));
        (manager.rdma_destroy_id)(id);
        bound?;
        name.ok_or_else(|| Error::new(ErrorKind::NotFound, "no device has the address"))
    }
}

fn socket(target: Target) -> Result<SocketAddr> {
    match target {
        Target::Socket(address) => Ok(address),
        Target::Service { .. } => Err(Error::unsupported("librdmacm has no way to the bare IB CM")),
    }
}

impl Channel {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.0.raw.get()).fd) }
    }

    pub fn try_next(&self) -> Option<CmEvent> {
        let (manager, mut event) = (self.0.manager().ok()?, null_mut());
        // SAFETY: an event, and its ids, are live until it has been acknowledged.
        unsafe {
            while (manager.rdma_get_cm_event)(self.0.raw.get(), &raw mut event) == 0 {
                let (copy, kind) = (*event, self.kind(&*event));
                let private_data = private_data(&copy);
                let is_request = copy.event == RDMA_CM_EVENT_CONNECT_REQUEST;
                (manager.rdma_ack_cm_event)(event);
                let request =
                    is_request.then(|| Id::adopt(self, copy.id, true)).and_then(Result::ok);
                // A wildcard listener also gets the requests that come to other devices.
                let is_ours = request.as_ref().is_none_or(Id::is_on_our_device);
                let Some(kind) = kind.filter(|_| is_ours) else { continue };
                let id = Either::System(if is_request { copy.listen_id } else { copy.id }.addr());
                let request = request.map(Either::System);
                return Some(CmEvent { id, kind, private_data, request });
            }
        }
        None
    }

    /// # Safety
    ///
    /// The event must be of a connection's id.
    unsafe fn kind(&self, event: &rdma_cm_event) -> Option<EventKind> {
        // SAFETY: the caller's promise.
        let param = unsafe { event.param.conn };
        let depths =
            ReadDepths { incoming: param.responder_resources, outgoing: param.initiator_depth };
        let terms = ConnParam { depths, ..ConnParam::default() };
        let is_iwarp = self.0.context.is_iwarp();
        Some(match event.event {
            RDMA_CM_EVENT_ADDR_RESOLVED => EventKind::AddressResolved,
            RDMA_CM_EVENT_ROUTE_RESOLVED => EventKind::RouteResolved,
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => EventKind::AddressError,
            RDMA_CM_EVENT_CONNECT_REQUEST => EventKind::ConnectRequest(terms),
            RDMA_CM_EVENT_CONNECT_RESPONSE => EventKind::ConnectResponse(terms),
            // On iWARP this is also how the connecting side gets its answer.
            RDMA_CM_EVENT_ESTABLISHED if is_iwarp => EventKind::ConnectResponse(terms),
            RDMA_CM_EVENT_ESTABLISHED => EventKind::Established,
            RDMA_CM_EVENT_UNREACHABLE => EventKind::Unreachable,
            RDMA_CM_EVENT_REJECTED => EventKind::Rejected(match event.status {
                reason @ 1.. => cm::RejectReason(reason as u16),
                status if status == -libc::ECONNREFUSED && param.private_data_len == 0 => {
                    cm::RejectReason::INVALID_SERVICE_ID
                }
                _ => cm::RejectReason::CONSUMER,
            }),
            RDMA_CM_EVENT_CONNECT_ERROR => {
                EventKind::Failed { errno: event.status.saturating_abs() }
            }
            RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_DEVICE_REMOVAL => {
                EventKind::Disconnected { timed_out: false }
            }
            _ => return None,
        })
    }

    fn create_id(&self) -> Result<Id> {
        let (create, mut id) = (self.0.manager()?.rdma_create_id, null_mut());
        // SAFETY: the channel is live, and the id keeps it so.
        check(unsafe { create(self.0.raw.get(), &raw mut id, null_mut(), RDMA_PS_TCP) })?;
        Id::adopt(self, id, false)
    }

    pub fn listen(&self, at: Target, _is_v6_only: bool) -> Result<Id> {
        let (address, id) = (SocketAddrAny::from(socket(at)?), self.create_id()?);
        // SAFETY: the id is live.
        id.call(|manager, id| unsafe { (manager.rdma_bind_addr)(id, address.as_ptr().cast()) })?;
        id.require_our_device()?;
        // SAFETY: as above.
        id.call(|manager, id| unsafe { (manager.rdma_listen)(id, BACKLOG) })?;
        Ok(id)
    }

    pub fn resolve(
        &self,
        to: Target,
        alternate: Option<PathEnds>,
        options: &ConnectOptions,
    ) -> Result<Id> {
        if alternate.is_some() {
            return Err(Error::unsupported("librdmacm cannot offer an alternate path"));
        }
        let (to, id) = (SocketAddrAny::from(socket(to)?), self.create_id()?);
        options.traffic_class.map(|class| id.set_option(RDMA_OPTION_ID_TOS, class)).transpose()?;
        options.ack_timeout.map(|code| id.set_ack_timeout(code)).transpose()?;
        let from = options.source.map(SocketAddrAny::from);
        let from = from.as_ref().map_or(null(), |from| from.as_ptr().cast());
        // SAFETY: the id and the addresses are live.
        id.call(|it, id| unsafe {
            (it.rdma_resolve_addr)(id, from, to.as_ptr().cast(), RESOLVE_MILLIS)
        })?;
        Ok(id)
    }
}

/// # Safety
///
/// The event must be of a connection's id, and not have been acknowledged.
unsafe fn private_data(event: &rdma_cm_event) -> Vec<u8> {
    // SAFETY: the caller's promise.
    unsafe {
        let rdma_conn_param { private_data, private_data_len, .. } = event.param.conn;
        if private_data.is_null() {
            return Vec::new();
        }
        std::slice::from_raw_parts(private_data.cast(), private_data_len.into()).to_vec()
    }
}

fn length_of(private_data: &[u8]) -> Result<u8> {
    let len = private_data.len();
    len.try_into().map_err(|_| Error::invalid(format!("{len} bytes of private data are too many")))
}

/// Dropping it rejects or ends its connection.
pub struct Id {
    raw: Handle<rdma_cm_id>,
    /// A request that has had no answer yet.
    is_pending: AtomicBool,
    channel: Arc<EventChannel>,
}

impl Id {
    fn adopt(channel: &Channel, id: *mut rdma_cm_id, is_pending: bool) -> Result<Self> {
        let raw = Handle::new(id)?;
        Ok(Self { raw, is_pending: is_pending.into(), channel: channel.0.clone() })
    }

    fn call(&self, call: impl FnOnce(&Manager, *mut rdma_cm_id) -> c_int) -> Result<()> {
        check(call(self.channel.manager()?, self.raw.get()))
    }

    fn is_iwarp(&self) -> bool {
        self.channel.context.is_iwarp()
    }

    /// Queue pair numbers mean something only on one device.
    fn is_on_our_device(&self) -> bool {
        let Context { verbs, name, .. } = &*self.channel.context;
        // SAFETY: the id is live, and so is the context that it may have.
        unsafe {
            (*self.raw.get()).verbs.as_ref().is_none_or(|it| name_of(verbs, it.device) == *name)
        }
    }

    fn require_our_device(&self) -> Result<()> {
        let elsewhere =
            || Error::new(ErrorKind::Unreachable, "the way leads through another device");
        self.is_on_our_device().then_some(()).ok_or_else(elsewhere)
    }

    pub fn key(&self) -> IdKey {
        Either::System(self.raw.get().addr())
    }

    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        let read = |storage: &libc::sockaddr_storage| {
            let (start, len) = (std::ptr::from_ref(storage).cast(), size_of_val(storage) as _);
            // SAFETY: the storage is initialised, and has that size.
            let any = unsafe { SocketAddrAny::read(start, len) };
            any.try_into().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
        };
        // SAFETY: the id is live, and its addresses change only as its events are fetched, which
        // the caller's lock holds off.
        let addresses = unsafe { (*self.raw.get()).route.addr };
        (read(&addresses.src_storage), read(&addresses.dst_storage))
    }

    fn set_option(&self, name: c_int, mut value: u8) -> Result<()> {
        let value = (&raw mut value).cast();
        // SAFETY: the id is live, and the option is of one byte.
        self.call(|it, id| unsafe { (it.rdma_set_option)(id, RDMA_OPTION_ID, name, value, 1) })
    }

    pub fn set_ack_timeout(&self, code: u8) -> Result<()> {
        self.set_option(RDMA_OPTION_ID_ACK_TIMEOUT, code)
    }

    pub fn resolve_route(&self) -> Result<()> {
        self.require_our_device()?;
        // SAFETY: the id is live.
        self.call(|manager, id| unsafe { (manager.rdma_resolve_route)(id, RESOLVE_MILLIS) })
    }

    /// Takes the queue pair through `states`, with these read depths or else the agreed ones.
    fn advance(&self, qp: &QueuePair, states: &[u32], depths: Option<ReadDepths>) -> Result<()> {
        states.iter().try_for_each(|&qp_state| {
            let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
            // SAFETY: the id is live.
            self.call(|it, id| unsafe {
                (it.rdma_init_qp_attr)(id, &raw mut attr, &raw mut mask)
            })?;
            if let Some(ReadDepths { incoming, outgoing }) = depths {
                (attr.max_dest_rd_atomic, attr.max_rd_atomic) = (incoming, outgoing);
            }
            qp.modify_in_c(attr, mask)
        })
    }

    /// `wanted` limits the depths that the program left open.
    fn conn_param(
        &self,
        qp: &QueuePair,
        params: &Params<'_>,
        wanted: (u8, u8),
    ) -> Result<rdma_conn_param> {
        let ReadDepths { incoming, outgoing } = self.channel.limits;
        let depth = |given: Option<u8>, wanted: u8, max| match given {
            Some(given) if given > max => Err(Error::invalid(format!(
                "a read depth of {given} was asked for, and the device allows {max}"
            ))),
            given => Ok(given.unwrap_or(wanted.min(max))),
        };
        Ok(rdma_conn_param {
            private_data: params.private_data.as_ptr().cast(),
            private_data_len: length_of(params.private_data)?,
            responder_resources: depth(params.incoming_reads, wanted.0, incoming)?,
            initiator_depth: depth(params.outgoing_reads, wanted.1, outgoing)?,
            flow_control: 0,
            retry_count: params.retry_count,
            rnr_retry_count: params.rnr_retry_count,
            // SAFETY: the queue pair is live.
            srq: unsafe { !(*qp.pointer()).srq.is_null() }.into(),
            qp_num: qp.number().0,
        })
    }

    pub fn connect(&self, qp: &backend::QueuePair, params: &Params<'_>) -> Result<()> {
        let mut terms = self.conn_param(qp.system(), params, (u8::MAX, u8::MAX))?;
        self.advance(qp.system(), &[IBV_QPS_INIT], None)?;
        // SAFETY: the id and the private data are live.
        self.call(|manager, id| unsafe { (manager.rdma_connect)(id, &raw mut terms) })
    }

    pub fn accept(
        &self,
        qp: &backend::QueuePair,
        params: &Params<'_>,
        asked: (u8, u8),
    ) -> Result<()> {
        let mut terms = self.conn_param(qp.system(), params, asked)?;
        let depths =
            ReadDepths { incoming: terms.responder_resources, outgoing: terms.initiator_depth };
        // iWARP's connection manager does the rest.
        let states =
            &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS][..if self.is_iwarp() { 1 } else { 3 }];
        self.advance(qp.system(), states, Some(depths))?;
        // SAFETY: the id and the private data are live.
        self.call(|manager, id| unsafe { (manager.rdma_accept)(id, &raw mut terms) })?;
        qp.system().note_state(QpState::Rts);
        self.is_pending.store(false, Relaxed);
        Ok(())
    }

    pub fn establish(&self, qp: &backend::QueuePair) -> Result<()> {
        if self.is_iwarp() {
            qp.system().note_state(QpState::Rts);
            return Ok(());
        }
        self.advance(qp.system(), &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS], None)?;
        // SAFETY: the id is live.
        self.call(|manager, id| unsafe { (manager.rdma_establish)(id) })
    }

    pub fn reject(&self, _: RejectReason, private_data: &[u8]) -> Result<()> {
        let (data, len) = (private_data.as_ptr().cast(), length_of(private_data)?);
        // SAFETY: the id and the private data are live.
        self.call(|manager, id| unsafe { (manager.rdma_reject)(id, data, len) })?;
        self.is_pending.store(false, Relaxed);
        Ok(())
    }

    pub fn notify_established(&self) {
        // SAFETY: the id is live. The call fails if the connection is established already.
        let _ = self.call(|manager, id| unsafe { (manager.rdma_notify)(id, IBV_EVENT_COMM_EST) });
    }

    pub fn disconnect(&self) {
        // SAFETY: the id is live. The call fails if the connection has ended already.
        let _ = self.call(|manager, id| unsafe { (manager.rdma_disconnect)(id) });
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if *self.is_pending.get_mut() {
            let _ = self.reject(RejectReason::CONSUMER, &[]);
        }
        // SAFETY: it is live, is not used again, and its events are acknowledged as they are fetched.
        let _ = self.call(|manager, id| unsafe { (manager.rdma_destroy_id)(id) });
    }
}
