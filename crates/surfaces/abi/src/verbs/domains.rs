//! Thread domains and parent domains.
//!
//! Both are hints. Every object has its locks whatever its thread domain, and no queue is taken
//! from a parent domain's allocator, which its manual leaves to the provider.

use std::ffi::c_int;

use softverbs_sys::*;

use super::context::{Object, context, destroy};
use super::objects::Pd;
use crate::errno::{require, unsupported};
use crate::export::{input, or_null};

type Td = Object<ibv_td, ()>;

pub(super) unsafe extern "C" fn alloc_td(
    pointer: *mut ibv_context,
    attr: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    or_null(|| {
        // SAFETY: the caller passes a context and attributes.
        let (context, attr) = unsafe { (context(pointer)?, input(attr)?) };
        require(attr.comp_mask == 0, "comp_mask must be 0")?;
        context.create_object(&[], |uobj| Ok(Td::parts(ibv_td { context: pointer }, (), (), uobj)))
    })
}

pub(super) unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the caller gives up a thread domain.
    unsafe { destroy(td.cast::<Td>()) }
}

/// A parent domain is one more handle on its PD.
pub(super) unsafe extern "C" fn alloc_parent_domain(
    pointer: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the caller passes a context, and attributes that name a PD, and a thread domain or
    // null. The structure has grown, so no reference to the whole of it is made.
    or_null(|| unsafe {
        input(attr.cast::<usize>())?;
        // Memory is ordinary here, so leave to use unprotected memory changes nothing.
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
            | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
        if (*attr).comp_mask & !known != 0 {
            return Err(unsupported("comp_mask has bits that are not known"));
        }
        let (pd, td) = (Pd::get((*attr).pd)?, Td::optional((*attr).td)?);
        context(pointer)?.create_object(&[Some(&pd.uobj), td.map(|td| &td.uobj)], |uobj| {
            let public = ibv_pd { context: pointer, handle: uobj.id };
            Ok(Pd::parts(public, pd.engine.clone(), (), uobj))
        })
    })
}
