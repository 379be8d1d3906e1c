//! The state behind an `rdma_cm_id`.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use softverbs_engine::Qp;
use softverbs_engine::cm::{self, Id};
use softverbs_engine::explain::Tracked;
use softverbs_engine::wire::Gid;
use softverbs_os::lock;
use softverbs_sys::*;

use super::ack::{Unacknowledged, acknowledge};
use super::addrinfo::rdma_freeaddrinfo;
use super::channel::ChannelRef;
use super::devices;
use super::route::{gid_to_c, path_to_c};
use crate::address;
use crate::errno::Result;
use crate::handle::Handle;
use crate::verbs::{engine_qp, refresh_state};

pub(super) type CmId = Handle<rdma_cm_id, IdState>;

pub(crate) struct IdState {
    pub(super) engine: Id,
    pub(super) channel: Mutex<ChannelRef>,
    pub(super) unacknowledged: Arc<Unacknowledged>,
    /// CONNECT_ERROR has been reported, so REJECTED and DISCONNECTED are not.
    pub(super) failed: AtomicBool,
    /// The attributes of the QPs for the ids that a listening endpoint accepts.
    pub(super) qp_template: Mutex<Option<ibv_qp_init_attr>>,
    pub(super) joins: Mutex<Vec<Join>>,
    pub(super) found: Mutex<Option<LookupResult>>,
    _tracked: Tracked,
    /// What `route.path_rec` points to.
    path: UnsafeCell<ibv_sa_path_rec>,
}

impl CmId {
    /// Makes the C id. The caller must add it to its channel's table.
    pub(super) fn wrap(engine: Id, channel: ChannelRef, public: rdma_cm_id) -> *mut rdma_cm_id {
        let public = rdma_cm_id { channel: channel.public, ..public };
        let state = IdState {
            engine,
            channel: Mutex::new(channel),
            unacknowledged: Arc::default(),
            failed: AtomicBool::new(false),
            qp_template: Mutex::default(),
            joins: Mutex::default(),
            found: Mutex::default(),
            _tracked: Tracked::object("rdma_cm_id"),
            path: UnsafeCell::default(),
        };
        Self::create(public, state)
    }

    pub(super) fn channel(&self) -> ChannelRef {
        lock(&self.channel).clone()
    }

    /// Copies the addresses, device and path that the engine has chosen into the public structure.
    pub(super) fn publish_route(&self) -> Result<()> {
        self.publish(self.engine.route())
    }

    pub(super) fn publish(&self, route: softverbs_engine::cm::Route) -> Result<()> {
        // SAFETY: as with librdmacm, a program leaves an id alone while a call sets it up.
        let (public, path_rec) = unsafe { (&mut *self.public(), &mut *self.path.get()) };
        let addr = &mut public.route.addr;
        if let Some(source) = route.source {
            address::store(source, &mut addr.src_storage);
            addr.dst_storage.ss_family = addr.src_storage.ss_family;
        }
        if let Some(destination) = route.destination {
            address::store(destination, &mut addr.dst_storage);
            addr.ibaddr.dgid = gid_to_c(self.engine.gid_at(destination.ip().into()));
        }
        if let Some(endpoint) = route.endpoint {
            (addr.ibaddr.sgid, addr.ibaddr.pkey) =
                (gid_to_c(self.engine.gid_at(endpoint.gid)), endpoint.pkey.to_be());
            if public.verbs.is_null() {
                let device = devices::with_guid(endpoint.guid)?;
                (public.verbs, public.pd, public.port_num) =
                    (device.context, device.pd, endpoint.port);
            }
        }
        if let (Some(endpoint), Some((path, mtu))) = (route.endpoint, route.path) {
            *path_rec = path_to_c(&self.engine, &endpoint, &path, mtu);
            (public.route.path_rec, public.route.num_paths) = (self.path.get(), 1);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The public `qp` field must be null or a live QP.
    pub(super) unsafe fn qp(&self) -> Result<Option<&Qp>> {
        // SAFETY: the caller's promise.
        unsafe {
            let qp = (*self.public()).qp;
            (!qp.is_null()).then(|| engine_qp(qp)).transpose()
        }
    }

    /// Lends the id's QP, if it has one, to a call that moves it to `state`.
    ///
    /// # Safety
    ///
    /// As for [`Self::qp`].
    pub(super) unsafe fn with_qp<T>(
        &self,
        state: u32,
        call: impl FnOnce(Option<&Qp>) -> cm::Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller's promise.
        unsafe {
            let (public, Some(qp)) = ((*self.public()).qp, self.qp()?) else {
                return Ok(call(None)?);
            };
            // This is stored first, because once the peer has been told, another thread may destroy
            // the QP.
            (*public).state = state;
            Ok(call(Some(qp)).inspect_err(|_| _ = refresh_state(public))?)
        }
    }

    /// Acknowledges the event that a synchronous call left in the id.
    pub(super) fn release_event(&self) {
        // SAFETY: only we fill the field, with an event that the program does not acknowledge.
        let _ = unsafe { acknowledge((&raw mut (*self.public()).event).replace(null_mut())) };
    }
}

pub(super) struct Join {
    /// Its IP address.
    pub group: Gid,
    pub mgid: Gid,
    pub send_only: bool,
    /// The program's context for the join's event, until that has been fetched.
    pub context: Option<*mut c_void>,
}

/// A result of `rdma_resolve_addrinfo` that the program has not fetched yet.
pub(super) struct LookupResult(pub *mut rdma_addrinfo);

impl Drop for LookupResult {
    fn drop(&mut self) {
        // SAFETY: it is null or came from `rdma_getaddrinfo`, and nobody else has it.
        unsafe { rdma_freeaddrinfo(self.0) };
    }
}
