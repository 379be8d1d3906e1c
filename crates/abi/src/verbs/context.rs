//! The device list, open devices and their asynchronous events.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use softverbs_engine::limits::MAX_DEVICES;
use softverbs_engine::{self as engine, AsyncEvent};
use softverbs_sys::*;

use super::family::{Family, Id};
use super::{cq, cq_ex, device_memory, domains, memory, post, qp, query, srq, window, xrc};
use crate::export::{
    Attempt, Errno, Result, blocking, guarded, input, or_errno, or_minus_one, or_null, output,
    quietly,
};
use crate::handle::Handle;
use crate::reason::invalid;

/// A device in the list. It lasts as long as the process and stays valid across `fork`.
#[repr(C)]
struct Listed {
    public: ibv_device,
    /// Providers look here for a pointer to their own tables, to tell whether a device is theirs.
    provider_area: [u8; 256],
}

pub(super) struct ContextState {
    pub engine: Arc<engine::Context>,
    pub family: Arc<Family>,
}

pub(super) type Context = Handle<verbs_context, ContextState>;

/// The context around the pointer that callers hold.
pub(super) unsafe fn context<'a>(pointer: *mut ibv_context) -> Result<&'a Context> {
    // SAFETY: a context of ours ends a `verbs_context`, which begins its handle.
    unsafe {
        input(pointer)?;
        Context::get(pointer.byte_sub(offset_of!(verbs_context, context)).cast())
    }
}

/// Like [`engine_device`], for its name and limits, which a forked child may read too.
pub(super) unsafe fn described_device<'a>(pointer: *mut ibv_context) -> Result<&'a engine::Device> {
    // SAFETY: as in `context`.
    unsafe {
        input(pointer)?;
        let handle = pointer.byte_sub(offset_of!(verbs_context, context));
        Ok(Context::get_even_if_inherited(handle.cast())?.engine.device())
    }
}

/// The engine's device behind an open context.
pub(crate) unsafe fn engine_device<'a>(
    pointer: *mut ibv_context,
) -> Result<&'a Arc<engine::Device>> {
    // SAFETY: the caller passes a context.
    Ok(unsafe { context(pointer) }?.engine.device())
}

/// An object's place among those of its context.
pub(super) struct Membership {
    pub context: *mut ibv_context,
    pub family: Arc<Family>,
    pub id: Id,
}

impl Context {
    pub(super) fn pointer(&self) -> *mut ibv_context {
        self.public().wrapping_byte_add(offset_of!(verbs_context, context)).cast()
    }

    /// Creates an object that uses others, all of which must belong to this context.
    pub(super) fn adopt<C, T>(
        &self,
        uses: &[Option<&Membership>],
        build: impl FnOnce(Membership) -> Result<(C, T)>,
    ) -> Result<*mut C> {
        let context = self.pointer();
        if uses.iter().flatten().any(|used| used.context != context) {
            return Err(invalid("the objects belong to different contexts"));
        }
        let uses = uses.iter().flatten().map(|used| used.id);
        self.family
            .create(uses, |id| build(Membership { context, family: self.family.clone(), id }))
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
            Arc::clone(family).destroy::<C, T>(*id)
        }
    })
}

/// Marks a PD or an XRC domain as one that lasts as long as the process.
pub(super) unsafe fn disown<C, T: Member>(pointer: *mut C) -> Result<*mut C> {
    // SAFETY: the caller passes a handle of this type.
    let Membership { family, id, .. } = unsafe { Handle::<C, T>::get(pointer) }?.membership();
    family.disown(*id);
    Ok(pointer)
}

pub(super) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

/// The process's devices. A mistake in their configuration is told once, since no errno could.
pub(crate) fn devices() -> Result<Vec<Arc<engine::Device>>> {
    static TOLD: AtomicBool = AtomicBool::new(false);
    Ok(engine::Device::all().inspect_err(|error| {
        if matches!(error, engine::Error::Config(_)) && !TOLD.swap(true, Relaxed) {
            engine::guest::warn(format_args!("{error}"));
        }
    })?)
}

fn list_device(index: usize, device: &engine::Device) -> usize {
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

/// In the order of [`devices`].
fn listed() -> Result<impl ExactSizeIterator<Item = *mut ibv_device>> {
    static LISTED: OnceLock<Vec<usize>> = OnceLock::new();
    let devices = devices()?;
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
fn engine_of(device: *mut ibv_device) -> Result<Arc<engine::Device>> {
    devices()?.get(index_of(device)?).cloned().ok_or_else(unlisted)
}

pub(crate) extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> be64 {
    guarded(|| Ok(engine_of(device)?.guid().to_be())).unwrap_or(0)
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

pub(crate) extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    or_null(|| {
        let engine = engine_of(device)?.open()?;
        let public = function_tables(device, engine.events().as_fd().as_raw_fd());
        let pointer = Context::create(public, ContextState { engine, family: Arc::default() });
        // SAFETY: just created.
        Ok(unsafe { Context::get(pointer) }?.pointer())
    })
}

pub(crate) unsafe extern "C" fn ibv_close_device(pointer: *mut ibv_context) -> c_int {
    or_minus_one(|| {
        // SAFETY: the caller gives up the context and everything in it.
        unsafe {
            let context = context(pointer)?;
            context.family.disband();
            Context::destroy(context.public());
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_async_event(
    pointer: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    blocking(|| {
        // SAFETY: the caller passes a context.
        let context = unsafe { context(pointer) }?;
        while let Some(next) = context.engine.events().try_get() {
            if let Some(translated) = translate(&context.family, next) {
                // SAFETY: the caller passes room for an event.
                return unsafe { output(event, translated) }.map(|()| Attempt::Done);
            }
        }
        Ok(Attempt::Wait(context.engine.events().as_fd().as_raw_fd()))
    })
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
