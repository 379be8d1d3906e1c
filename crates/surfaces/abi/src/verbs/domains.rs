//! Thread domains and parent domains.
//!
//! Both are hints. Every object has its locks whatever its thread domain, and no queue is taken
//! from a parent domain's allocator, which its manual leaves to the provider.

use std::ffi::c_int;

use softverbs_sys::*;

use super::context::{Membership, context, destroy};
use super::memory::{Pd, PdState};
use crate::export::{input, or_null};
use crate::handle::Handle;
use crate::reason::{invalid, unsupported};

type Td = Handle<ibv_td, Membership>;

pub(super) unsafe extern "C" fn alloc_td(
    pointer: *mut ibv_context,
    attr: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    or_null(|| {
        // SAFETY: the caller passes a context and attributes.
        let (context, attr) = unsafe { (context(pointer)?, input(attr)?) };
        if attr.comp_mask != 0 {
            return Err(invalid("comp_mask must be 0"));
        }
        context.adopt(&[], |member| Ok((ibv_td { context: pointer }, member)))
    })
}

pub(super) unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the caller gives up a thread domain.
    unsafe { destroy::<_, Membership>(td) }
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
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        if (*attr).comp_mask & !known != 0 {
            return Err(unsupported("comp_mask has bits that are not known"));
        }
        let (pd, td) = (Pd::get((*attr).pd)?, Td::optional((*attr).td)?);
        context(pointer)?.adopt(&[Some(&pd.member), td.map(|td| &**td)], |member| {
            let public = ibv_pd { context: pointer, handle: member.id };
            Ok((public, PdState { engine: pd.engine.clone(), member }))
        })
    })
}
