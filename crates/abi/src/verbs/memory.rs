//! Protection domains, memory regions, and buffers allocated for registration.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use softverbs_engine as engine;
use softverbs_engine::verbs::Access;
use softverbs_sys::*;

use super::context::{Context, Member, Membership, context, destroy};
use crate::export::{INVALID, Result, UNSUPPORTED, input, or_null, output, quietly};
use crate::handle::Handle;

pub(super) struct PdState {
    pub engine: Arc<engine::Pd>,
    pub member: Membership,
}

pub(super) type Pd = Handle<ibv_pd, PdState>;

impl Member for PdState {
    fn membership(&self) -> &Membership {
        &self.member
    }
}

impl Pd {
    pub(super) fn context(&self) -> Result<&Context> {
        // SAFETY: closing a context makes its PDs defunct, so this one's is still open.
        unsafe { context(self.member.context) }
    }
}

struct MrState {
    _engine: engine::Mr,
    member: Membership,
}

impl Member for MrState {
    fn membership(&self) -> &Membership {
        &self.member
    }
}

pub(crate) unsafe extern "C" fn ibv_alloc_pd(pointer: *mut ibv_context) -> *mut ibv_pd {
    or_null(|| {
        // SAFETY: the caller passes a context.
        let context = unsafe { context(pointer) }?;
        context.adopt(&[], |member| {
            let public = ibv_pd { context: pointer, handle: member.id };
            Ok((public, PdState { engine: context.engine.alloc_pd()?, member }))
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the caller gives up a PD.
    unsafe { destroy::<_, PdState>(pd) }
}

/// Separates the rights from the flags that qualify a registration.
fn rights(flags: u32) -> Result<Access> {
    // Optional flags may be ignored, and the huge-page flag is a hint for on-demand paging.
    let flags = flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB | IBV_ACCESS_ZERO_BASED);
    let unsupported = IBV_ACCESS_ON_DEMAND | IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT;
    let rights = Access::from_bits(flags & !unsupported).ok_or(INVALID)?;
    if flags & unsupported == 0 { Ok(rights) } else { Err(UNSUPPORTED) }
}

pub(crate) unsafe extern "C" fn ibv_reg_mr_iova2(
    pointer: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
) -> *mut ibv_mr {
    or_null(|| {
        // SAFETY: the caller passes a PD.
        let pd = unsafe { Pd::get(pointer) }?;
        let iova = if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
        pd.context()?.adopt(&[Some(&pd.member)], |member| {
            // SAFETY: the caller lends the memory to the device until it is deregistered.
            let engine = unsafe { pd.engine.register(addr.cast(), length, iova, rights(flags)?) }?;
            let key = engine.key().0;
            let (context, handle) = (member.context, member.id);
            let public =
                ibv_mr { context, pd: pointer, addr, length, handle, lkey: key, rkey: key };
            Ok((public, MrState { _engine: engine, member }))
        })
    })
}

pub(crate) use ibv_reg_mr_iova2 as ibv_reg_mr_iova;

pub(crate) unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    flags: u32,
) -> *mut ibv_mr {
    // SAFETY: the caller's promise is passed on.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, flags) }
}

pub(crate) unsafe extern "C" fn ibv_reg_mr_ex(
    pd: *mut ibv_pd,
    attr: *mut ibv_mr_init_attr,
) -> *mut ibv_mr {
    // SAFETY: the caller passes attributes, in which the mask says what is valid. The structure
    // has grown, so no reference to the whole of it is made.
    or_null(|| unsafe {
        input(attr.cast::<usize>())?;
        let mask = (*attr).comp_mask;
        if mask & !(IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_BUF) != 0 {
            return Err(UNSUPPORTED);
        }
        let (addr, length) = ((*attr).addr, (*attr).length);
        if mask & IBV_REG_MR_MASK_ADDR == 0
            || mask & IBV_REG_MR_MASK_BUF != 0
                && !input((*attr).buf.cast::<Buf>())?.holds(pd, addr.addr(), length)
        {
            return Err(INVALID);
        }
        let iova = if mask & IBV_REG_MR_MASK_IOVA == 0 { addr.addr() as u64 } else { (*attr).iova };
        Ok(ibv_reg_mr_iova2(pd, addr, length, iova, (*attr).access.cast_unsigned()))
    })
}

pub(crate) unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the caller gives up a region.
    unsafe { destroy::<_, MrState>(mr) }
}

/// What an `ibv_buf` points to.
struct Buf {
    pd: *mut ibv_pd,
    pages: Range<*mut c_void>,
}

impl Buf {
    fn holds(&self, pd: *mut ibv_pd, start: usize, length: usize) -> bool {
        let ends_inside = start.checked_add(length).is_some_and(|end| end <= self.pages.end.addr());
        pd == self.pd && start >= self.pages.start.addr() && ends_inside
    }
}

pub(crate) unsafe extern "C" fn ibv_alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    buf: *mut *mut ibv_buf,
) -> *mut c_void {
    // SAFETY: the caller passes a PD and room for a handle. The mapping is new and anonymous.
    or_null(|| unsafe {
        Pd::get(pd)?;
        output(buf, null_mut())?;
        let (protection, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let start = libc::mmap(null_mut(), size, protection, kind, -1, 0);
        if start == libc::MAP_FAILED {
            return Err(std::io::Error::last_os_error().into());
        }
        buf.write(Box::into_raw(Box::new(Buf { pd, pages: start..start.byte_add(size) })).cast());
        Ok(start)
    })
}

pub(crate) unsafe extern "C" fn ibv_free_buf(buf: *mut ibv_buf) {
    // SAFETY: the caller gives up a buffer of `ibv_alloc_buf`, and its pages.
    quietly(|| unsafe {
        input(buf.cast::<Buf>())?;
        let Range { start, end } = Box::from_raw(buf.cast::<Buf>()).pages;
        libc::munmap(start, end.addr() - start.addr());
        Ok(())
    });
}

pub(crate) unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    buf: *mut ibv_buf,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    let comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF;
    let mut attr = ibv_mr_init_attr { length, access, comp_mask, addr, buf, ..Default::default() };
    // SAFETY: the caller's promise is passed on.
    unsafe { ibv_reg_mr_ex(pd, &raw mut attr) }
}
