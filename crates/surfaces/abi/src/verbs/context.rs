//! Contexts, and how objects are created in one and destroyed.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Arc;

use softverbs_engine::{self as engine, Profile};
use softverbs_sys::*;

use super::open_device::{OpenDevice, OpenPolicy};
use super::uobject::{Id, UObjectTable};
use crate::errno::{Result, null, require};
use crate::export::or_errno;
use crate::handle::Handle;

pub(super) struct ContextState {
    pub profile: Arc<Profile>,
    pub table: Arc<UObjectTable>,
    pub policy: OpenPolicy,
}

pub(super) type ContextHandle = Handle<verbs_context, ContextState>;

/// A context, with its device open for as long as this lives.
pub(super) struct Context {
    pointer: *mut ibv_context,
    pub engine: Arc<engine::Context>,
    pub table: Arc<UObjectTable>,
    pub device: Arc<OpenDevice>,
}

/// The `verbs_context` that ends with the `ibv_context` which callers hold.
pub(super) fn handle_of(pointer: *mut ibv_context) -> Result<*mut verbs_context> {
    let handle = pointer.wrapping_byte_sub(offset_of!(verbs_context, context));
    if pointer.is_null() { Err(null()) } else { Ok(handle.cast()) }
}

pub(super) unsafe fn context(pointer: *mut ibv_context) -> Result<Context> {
    // SAFETY: a context of ours ends a `verbs_context`, which begins its handle.
    let (state, device) = unsafe {
        let state = ContextHandle::get(handle_of(pointer)?)?;
        (state, state.policy.get_or_open(&state.profile, pointer)?)
    };
    let (engine, table) = (Arc::clone(&device.engine), Arc::clone(&state.table));
    Ok(Context { pointer, engine, table, device })
}

/// The name and limits of a context's device, which a forked child may read too.
pub(super) unsafe fn device_profile<'a>(pointer: *mut ibv_context) -> Result<&'a Profile> {
    // SAFETY: as in `context`. The state is intact unless the handle is defunct, which `get` refuses.
    unsafe {
        let handle = &*handle_of(pointer)?.cast::<ContextHandle>();
        Ok(&if handle.is_defunct() { ContextHandle::get(handle.public())? } else { handle }.profile)
    }
}

/// The engine's device behind a context.
pub(crate) unsafe fn engine_device(pointer: *mut ibv_context) -> Result<Arc<engine::Device>> {
    // SAFETY: as in `context`.
    Ok(unsafe { ContextHandle::get(handle_of(pointer)?) }?.profile.device()?)
}

/// Like [`engine_device`], for a `call` that fault injection can fail.
pub(super) unsafe fn device_for(
    call: engine::Call,
    pointer: *mut ibv_context,
) -> Result<Arc<engine::Device>> {
    // SAFETY: the caller passes a context.
    let device = unsafe { engine_device(pointer) }?;
    device.check_call(call)?;
    Ok(device)
}

/// What every object of a context has, like the kernel's `ib_uobject`.
pub(super) struct UObject {
    pub context: *mut ibv_context,
    pub table: Arc<UObjectTable>,
    pub id: Id,
    /// `None` if the object needs nothing of the device.
    pub _device: Option<Arc<OpenDevice>>,
}

/// What lies behind an object's C structure: the engine's object, and any state of our own.
pub(super) struct State<E, X = ()> {
    pub extra: X,
    pub engine: E,
    /// It is dropped last, since it may be all that keeps the device open.
    pub uobj: UObject,
}

pub(super) type Object<C, E, X = ()> = Handle<C, State<E, X>>;

impl<C, E, X> Object<C, E, X> {
    /// The contents of a new handle. Calling this on the handle's alias has their types checked.
    pub(super) fn parts(public: C, engine: E, extra: X, uobj: UObject) -> (C, State<E, X>) {
        (public, State { extra, engine, uobj })
    }
}

impl Context {
    /// Creates an object that uses others, all of which must belong to this context.
    pub(super) fn create_object<C, T>(
        &self,
        uses: &[Option<&UObject>],
        build: impl FnOnce(UObject) -> Result<(C, T)>,
    ) -> Result<*mut C> {
        let are_ours = uses.iter().flatten().all(|used| used.context == self.pointer);
        require(are_ours, "the objects belong to different contexts")?;
        let uses = uses.iter().flatten().map(|used| used.id);
        let (table, _device) = (Arc::clone(&self.table), Some(Arc::clone(&self.device)));
        self.table.create(uses, |id| build(UObject { context: self.pointer, table, id, _device }))
    }
}

impl UObject {
    pub(super) fn acknowledge(&self, events: u32) {
        // The object, and this with it, may be freed the moment that its events are acknowledged.
        Arc::clone(&self.table).acknowledge(self.id, events);
    }
}

/// [`destroy`], for a `call` that fault injection can fail.
pub(super) unsafe fn destroy_as<C, E, X>(
    call: engine::Call,
    object: *mut Object<C, E, X>,
) -> c_int {
    // SAFETY: the caller passes a handle of this type, which its context outlives.
    let refused = or_errno(|| unsafe {
        let context = Object::<C, E, X>::get(object.cast())?.uobj.context;
        device_for(call, context).map(drop)
    });
    // SAFETY: the caller gives it up.
    if refused == 0 { unsafe { destroy(object) } } else { refused }
}

/// The body of every `ibv_destroy_*` call.
pub(super) unsafe fn destroy<C, E, X>(object: *mut Object<C, E, X>) -> c_int {
    // SAFETY: the caller passes a handle of this type, and gives it up.
    or_errno(|| unsafe {
        let UObject { table, id, .. } = &Object::<C, E, X>::get(object.cast())?.uobj;
        Arc::clone(table).destroy(*id)
    })
}

/// A PD or an XRC domain that the library has made for itself.
pub(crate) struct Internal<C> {
    pointer: *mut C,
    table: Arc<UObjectTable>,
    id: Id,
}

impl<C> Internal<C> {
    pub(super) fn new<E>(object: &Object<C, E>) -> Self {
        let UObject { table, id, .. } = &object.uobj;
        table.exclude_from_leaks(*id);
        Self { pointer: object.public(), table: Arc::clone(table), id: *id }
    }

    /// Has the object destroyed as soon as no other uses it.
    pub fn release(&self) {
        self.table.destroy_when_unused(self.id);
    }

    /// Undoes [`Self::release`]. `None` if the object has been destroyed.
    pub fn retain(&self) -> Option<*mut C> {
        self.table.retain(self.id).then_some(self.pointer)
    }
}
