//! The device list, open devices and their asynchronous events.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use softverbs_engine::limits::MAX_DEVICES;
use softverbs_engine::{self as engine, AsyncEvent, Profile};
use softverbs_sys::*;

use super::family::{Family, Id};
use super::opening::{Opening, Openings};
use super::{cq, cq_ex, device_memory, domains, memory, post, qp, query, srq, window, xrc};
use crate::export::{
    Attempt, Errno, Result, blocking, guarded, input, or_errno, or_minus_one, or_null, output,
    quietly, tidily,
};
use crate::handle::Handle;
use crate::reason::{invalid, null};

/// A device in the list. It lasts as long as the process and stays valid across `fork`.
#[repr(C)]
struct Listed {
    public: ibv_device,
    /// Providers look here for a pointer to their own tables, to tell whether a device is theirs.
    provider_area: [u8; 256],
}

pub(super) struct ContextState {
    profile: Arc<Profile>,
    family: Arc<Family>,
    openings: Openings,
}

type ContextHandle = Handle<verbs_context, ContextState>;

/// A context, with its device open for as long as this lives.
pub(super) struct Context {
    pointer: *mut ibv_context,
    pub engine: Arc<engine::Context>,
    pub family: Arc<Family>,
    opening: Arc<Opening>,
}

/// The handle around the pointer that callers hold.
fn handle_of(pointer: *mut ibv_context) -> Result<*mut verbs_context> {
    let handle = pointer.wrapping_byte_sub(offset_of!(verbs_context, context));
    if pointer.is_null() { Err(null()) } else { Ok(handle.cast()) }
}

pub(super) unsafe fn context(pointer: *mut ibv_context) -> Result<Context> {
    // SAFETY: a context of ours ends a `verbs_context`, which begins its handle.
    let (state, opening) = unsafe {
        let state = ContextHandle::get(handle_of(pointer)?)?;
        (state, state.openings.get_or_open(&state.profile, pointer)?)
    };
    let (engine, family) = (Arc::clone(&opening.engine), Arc::clone(&state.family));
    Ok(Context { pointer, engine, family, opening })
}

/// The name and limits of a context's device, which a forked child may read too.
pub(super) unsafe fn described_device<'a>(pointer: *mut ibv_context) -> Result<&'a Profile> {
    // SAFETY: as in `context`.
    Ok(&unsafe { ContextHandle::get_even_if_inherited(handle_of(pointer)?) }?.profile)
}

/// The engine's device behind a context.
pub(crate) unsafe fn engine_device(pointer: *mut ibv_context) -> Result<Arc<engine::Device>> {
    // SAFETY: as in `context`.
    Ok(unsafe { ContextHandle::get(handle_of(pointer)?) }?.profile.device()?)
}

/// An object's place among those of its context.
pub(super) struct Membership {
    pub context: *mut ibv_context,
    pub family: Arc<Family>,
    pub id: Id,
    /// `None` if the object needs nothing of the device.
    pub _opening: Option<Arc<Opening>>,
}

impl Context {
    /// Creates an object that uses others, all of which must belong to this context.
    pub(super) fn adopt<C, T>(
        &self,
        uses: &[Option<&Membership>],
        build: impl FnOnce(Membership) -> Result<(C, T)>,
    ) -> Result<*mut C> {
        if uses.iter().flatten().any(|used| used.context != self.pointer) {
            return Err(invalid("the objects belong to different contexts"));
        }
        let uses = uses.iter().flatten().map(|used| used.id);
        let (family, _opening) = (Arc::clone(&self.family), Some(Arc::clone(&self.opening)));
        self.family
            .create(uses, |id| build(Membership { context: self.pointer, family, id, _opening }))
    }
}

/// The state of an object that belongs to a context.
pub(super) trait Member {
    fn membership(&self) -> &Membership;
}

impl Member for Membership {
    fn membership(&self) -> &Membership {
        self
    }
}

/// [`destroy`], for a `call` that a fault can fail.
pub(super) unsafe fn destroy_as<C, T: Member>(call: engine::Call, pointer: *mut C) -> c_int {
    // SAFETY: the caller passes a handle of this type, which its context outlives.
    let refused = or_errno(|| unsafe {
        let context = Handle::<C, T>::get(pointer)?.membership().context;
        Ok(engine_device(context)?.check_call(call)?)
    });
    // SAFETY: the caller gives it up.
    if refused == 0 { unsafe { destroy::<C, T>(pointer) } } else { refused }
}

/// The whole of `ibv_destroy_*`.
pub(super) unsafe fn destroy<C, T: Member>(pointer: *mut C) -> c_int {
    or_errno(|| {
        // SAFETY: the caller passes a handle of this type, and gives it up.
        unsafe {
            let Membership { family, id, .. } = Handle::<C, T>::get(pointer)?.membership();
            Arc::clone(family).destroy(*id)
        }
    })
}

/// A PD or an XRC domain that the library has made for itself.
pub(crate) struct Kept<C> {
    pointer: *mut C,
    family: Arc<Family>,
    id: Id,
}

impl<C> Kept<C> {
    pub(super) unsafe fn new<T: Member>(pointer: *mut C) -> Result<Self> {
        // SAFETY: the caller passes a handle of this type.
        let Membership { family, id, .. } = unsafe { Handle::<C, T>::get(pointer) }?.membership();
        family.disown(*id);
        Ok(Self { pointer, family: Arc::clone(family), id: *id })
    }

    /// Has the object destroyed as soon as no other uses it.
    pub fn release(&self) {
        self.family.destroy_when_unused(self.id);
    }

    /// Undoes [`Self::release`]. `None` if the object has been destroyed.
    pub fn retain(&self) -> Option<*mut C> {
        self.family.retain(self.id).then_some(self.pointer)
    }
}

pub(super) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

/// The process's devices. A mistake in their configuration is told once, since no errno could.
pub(crate) fn profiles() -> Result<Vec<Arc<Profile>>> {
    static TOLD: AtomicBool = AtomicBool::new(false);
    Ok(Profile::all().inspect_err(|error| {
        if matches!(error, engine::Error::Config(_)) && !TOLD.swap(true, Relaxed) {
            softverbs_os::warn(format_args!("{error}"));
        }
    })?)
}

fn list_device(index: usize, device: &Profile) -> usize {
    let iwarp = device.settings().is_iwarp();
    let public = ibv_device {
        node_type: if iwarp { IBV_NODE_RNIC } else { IBV_NODE_CA },
        transport_type: if iwarp { IBV_TRANSPORT_IWARP } else { IBV_TRANSPORT_IB },
        name: c_text(device.name()),
        dev_name: c_text(&format!("uverbs{index}")),
        dev_path: c_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
        ibdev_path: c_text(&format!("/sys/class/infiniband/{}", device.name())),
        ..ibv_device::default()
    };
    Box::into_raw(Box::new(Listed { public, provider_area: [0; _] })).expose_provenance()
}

/// In the order of [`profiles`].
fn listed() -> Result<impl ExactSizeIterator<Item = *mut ibv_device>> {
    static LISTED: OnceLock<Vec<usize>> = OnceLock::new();
    let devices = profiles()?;
    let addresses = LISTED.get_or_init(|| {
        devices.iter().enumerate().map(|(index, device)| list_device(index, device)).collect()
    });
    Ok(addresses.iter().map(|&address| std::ptr::with_exposed_provenance_mut(address)))
}

type List = [*mut ibv_device; MAX_DEVICES + 1];

pub(crate) unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: `count` is null or writable.
    let report = |devices| _ = unsafe { output(count, devices) };
    report(0);
    or_null(|| {
        let mut devices = listed()?;
        report(devices.len() as c_int);
        let list: List = std::array::from_fn(|_| devices.next().unwrap_or(null_mut()));
        Ok(Box::into_raw(Box::new(list)).cast())
    })
}

pub(crate) unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    if !list.is_null() {
        // SAFETY: `ibv_get_device_list` made it.
        drop(unsafe { Box::from_raw(list.cast::<List>()) });
    }
}

pub(crate) extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    or_null(|| {
        index_of(device)?;
        Ok(device.wrapping_byte_add(offset_of!(ibv_device, name)).cast())
    })
}

fn unlisted() -> Errno {
    Errno(libc::ENODEV).because("the device is not one of ibv_get_device_list")
}

fn index_of(device: *mut ibv_device) -> Result<usize> {
    listed()?.position(|listed| listed == device).ok_or_else(unlisted)
}

/// A forked child reads the configuration again, and may find fewer devices.
fn profile_of(device: *mut ibv_device) -> Result<Arc<Profile>> {
    profiles()?.get(index_of(device)?).cloned().ok_or_else(unlisted)
}

pub(crate) extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> be64 {
    guarded(|| Ok(profile_of(device)?.guid().to_be())).unwrap_or(0)
}

pub(crate) extern "C" fn ibv_get_device_index(device: *mut ibv_device) -> c_int {
    guarded(|| index_of(device)).map_or(-1, |index| index as c_int)
}

/// The header's inline functions treat an empty slot as unsupported.
fn function_tables(device: *mut ibv_device, async_fd: c_int) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(query::ibv_query_device),
        _compat_query_port: Some(query::ibv_query_port),
        poll_cq: Some(cq::poll_cq),
        req_notify_cq: Some(cq::req_notify_cq),
        post_srq_recv: Some(post::post_srq_recv),
        post_send: Some(post::post_send),
        post_recv: Some(post::post_recv),
        alloc_mw: Some(window::alloc_mw),
        bind_mw: Some(window::bind_mw),
        dealloc_mw: Some(window::dealloc_mw),
        ..ibv_context_ops::default()
    };
    verbs_context {
        alloc_buf: Some(memory::ibv_alloc_buf),
        free_buf: Some(memory::ibv_free_buf),
        reg_mr_ex: Some(memory::ibv_reg_mr_ex),
        query_port: Some(query::query_port),
        query_device_ex: Some(query::query_device_ex),
        create_cq_ex: Some(cq_ex::create_cq_ex),
        create_qp_ex: Some(qp::create_qp_ex),
        open_qp: Some(qp::open_qp),
        create_srq_ex: Some(srq::create_srq_ex),
        get_srq_num: Some(srq::get_srq_num),
        open_xrcd: Some(xrc::open_xrcd),
        close_xrcd: Some(xrc::close_xrcd),
        advise_mr: Some(memory::advise_mr),
        alloc_null_mr: Some(memory::alloc_null_mr),
        alloc_dm: Some(device_memory::alloc_dm),
        free_dm: Some(device_memory::free_dm),
        reg_dm_mr: Some(device_memory::reg_dm_mr),
        alloc_parent_domain: Some(domains::alloc_parent_domain),
        alloc_td: Some(domains::alloc_td),
        dealloc_td: Some(domains::dealloc_td),
        query_rt_values: Some(cq_ex::query_rt_values),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device,
            ops,
            // No command is ever written, but programs duplicate it and set its flags.
            cmd_fd: async_fd,
            async_fd,
            num_comp_vectors: cq::completion_vectors(),
            abi_compat: VERBS_ABI_IS_EXTENDED,
            ..ibv_context::default()
        },
        ..verbs_context::default()
    }
}

fn create_context(device: *mut ibv_device, openings: Openings) -> Result<*mut ibv_context> {
    let public = function_tables(device, openings.async_fd());
    let state = ContextState { profile: profile_of(device)?, family: Arc::default(), openings };
    let handle = ContextHandle::create(public, state);
    Ok(handle.wrapping_byte_add(offset_of!(verbs_context, context)).cast())
}

/// A context that stays valid for good, and has its device open only while that is in use.
pub(crate) fn lasting_context(device: *mut ibv_device) -> Result<*mut ibv_context> {
    create_context(device, Openings::on_demand())
}

pub(crate) extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    or_null(|| create_context(device, Openings::one(&profile_of(device)?)?))
}

pub(crate) unsafe extern "C" fn ibv_close_device(pointer: *mut ibv_context) -> c_int {
    or_minus_one(|| {
        // SAFETY: the caller gives up the context and everything in it.
        unsafe {
            let handle = ContextHandle::get(handle_of(pointer)?)?;
            // One of librdmacm is not the program's to close, and other ids may be using it.
            if !handle.openings.are_on_demand() {
                handle.family.disband();
                ContextHandle::destroy(handle.public());
            }
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_async_event(
    pointer: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // A waiting thread is a user of the device. Cancellation drops what lies here.
    thread_local!(static AWAITED: Cell<Option<Arc<Opening>>> = const { Cell::new(None) });
    let status = blocking(|| {
        // SAFETY: the caller passes a context.
        let context = unsafe { context(pointer) }?;
        while let Some(next) = context.engine.events().try_get() {
            if let Some(translated) = translate(&context.family, next) {
                // SAFETY: the caller passes room for an event.
                return unsafe { output(event, translated) }.map(|()| Attempt::Done);
            }
        }
        let fd = context.opening.async_fd();
        let _ = AWAITED.try_with(|it| it.set(Some(context.opening).filter(|it| it.is_on_demand())));
        Ok(Attempt::Wait(fd))
    });
    tidily(|| _ = AWAITED.try_with(Cell::take));
    status
}

fn translate(family: &Family, event: AsyncEvent) -> Option<ibv_async_event> {
    const ACKNOWLEDGE: &str = "ibv_ack_async_event";
    let mut translated = ibv_async_event::default();
    let element = &mut translated.element;
    translated.event_type = match event {
        AsyncEvent::Qp { tag, event } => {
            element.qp = family.deliver(tag as Id, ACKNOWLEDGE)?;
            event as u32
        }
        AsyncEvent::CqOverrun { tag } => {
            element.cq = family.deliver(tag as Id, ACKNOWLEDGE)?;
            IBV_EVENT_CQ_ERR
        }
        AsyncEvent::SrqLimitReached { tag } => {
            element.srq = family.deliver(tag as Id, ACKNOWLEDGE)?;
            IBV_EVENT_SRQ_LIMIT_REACHED
        }
        AsyncEvent::PortActive { port } => {
            element.port_num = port.into();
            IBV_EVENT_PORT_ACTIVE
        }
        AsyncEvent::PortError { port } => {
            element.port_num = port.into();
            IBV_EVENT_PORT_ERR
        }
        AsyncEvent::DeviceFatal => IBV_EVENT_DEVICE_FATAL,
        AsyncEvent::GidChange { port } => {
            element.port_num = port.into();
            IBV_EVENT_GID_CHANGE
        }
    };
    Some(translated)
}

pub(crate) unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    quietly(|| {
        // SAFETY: the event's type says which object it names, and that object cannot be
        // destroyed before this acknowledgement.
        let member = unsafe {
            let ibv_async_event { element, event_type } = input(event)?;
            match *event_type {
                IBV_EVENT_CQ_ERR => cq::cq(element.cq)?.membership(),
                IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                    srq::Srq::get(element.srq)?.membership()
                }
                IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                    qp::qp(element.qp)?.membership()
                }
                _ => return Ok(()),
            }
        };
        member.acknowledge(1);
        Ok(())
    });
}

impl Membership {
    pub(super) fn acknowledge(&self, events: u32) {
        // The object, and this with it, may be freed the moment that its events are acknowledged.
        Arc::clone(&self.family).acknowledge(self.id, events);
    }
}
