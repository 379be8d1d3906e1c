//! Protection domains, memory regions, and buffers allocated for registration.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use softverbs_engine::verbs::{Access, KeyError, Sge};
use softverbs_engine::{self as engine, Advice, Origin, Registered};
use softverbs_sys::*;

use super::context::{Internal, Object, UObject, context, destroy_as};
use super::objects::Pd;
use crate::errno::{Errno, Result, UNSUPPORTED, invalid, require, unsupported};
use crate::export::{array, guarded, input, or_errno, or_minus_one, or_null, output, quietly};

/// The program must not make two calls on one region at once, so a `RefCell` is enough.
type Mr = Object<ibv_mr, RefCell<Region>>;

pub(super) enum Region {
    /// `ibv_rereg_mr` keeps `iova` and `flags` unless it is told to change them.
    Host {
        engine: engine::Mr,
        iova: u64,
        flags: u32,
    },
    Device(engine::Mr),
    Null(engine::NullMr),
}

pub(crate) unsafe extern "C" fn ibv_alloc_pd(pointer: *mut ibv_context) -> *mut ibv_pd {
    or_null(|| {
        // SAFETY: the caller passes a context.
        let context = unsafe { context(pointer) }?;
        context.create_object(&[], |uobj| {
            let public = ibv_pd { context: pointer, handle: uobj.id };
            Ok(Pd::parts(public, context.engine.alloc_pd()?, (), uobj))
        })
    })
}

/// For a PD that the library keeps for itself.
pub(crate) unsafe fn internal_pd(pd: *mut ibv_pd) -> Result<Internal<ibv_pd>> {
    // SAFETY: the caller passes a PD.
    unsafe { Pd::get(pd) }.map(Internal::new)
}

pub(crate) unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the caller gives up a PD.
    unsafe { destroy_as(engine::Call::DeallocPd, pd.cast::<Pd>()) }
}

/// Separates the rights from the flags that qualify a registration.
pub(super) fn rights(flags: u32) -> Result<Access> {
    // Optional flags may be ignored, and the huge-page flag is a hint for on-demand paging.
    let hints = IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB | IBV_ACCESS_ZERO_BASED;
    Access::from_bits(flags & !hints).ok_or_else(|| {
        invalid(format_args!("the access flags {flags:#x} have bits that are not known"))
    })
}

/// Linux refuses an empty region, since it has no page to pin.
fn not_empty(length: usize) -> Result<usize> {
    if length == 0 { Err(invalid("the region is empty")) } else { Ok(length) }
}

fn first_address(iova: u64, flags: u32) -> u64 {
    if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 }
}

fn registered((addr, length): (*mut c_void, usize), iova: u64, flags: u32) -> Registered {
    // A region on demand follows its addresses, so nothing can be taken from it.
    let is_pinned = flags & Access::ON_DEMAND.bits() == 0;
    Registered {
        addresses: if is_pinned { addr.addr()..addr.addr() + length } else { 0..0 },
        iova: first_address(iova, flags),
        has_relaxed_ordering: flags & IBV_ACCESS_RELAXED_ORDERING != 0,
    }
}

/// Makes the handle of the region that `register` gives, which may also use `backing`.
pub(super) fn create_region(
    pd: &Pd,
    backing: Option<&UObject>,
    (addr, length): (*mut c_void, usize),
    register: impl FnOnce() -> Result<Region>,
) -> Result<*mut ibv_mr> {
    pd.context()?.create_object(&[Some(&pd.uobj), backing], |uobj| {
        let mut region = register()?;
        let lkey = match &region {
            Region::Host { engine, .. } | Region::Device(engine) => engine.key().0,
            Region::Null(engine) => engine.key().0,
        };
        let rkey = match &mut region {
            Region::Host { engine, iova, flags } => {
                engine.watch(registered((addr, length), *iova, *flags)).0
            }
            Region::Device(engine) => engine.watch(Registered::default()).0,
            Region::Null(_) => 0,
        };
        let (context, handle) = (uobj.context, uobj.id);
        let public = ibv_mr { context, pd: pd.public(), addr, length, handle, lkey, rkey };
        Ok(Mr::parts(public, RefCell::new(region), (), uobj))
    })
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
        create_region(pd, None, (addr, length), || {
            let (first, access) = (first_address(iova, flags), rights(flags)?);
            let range = (addr.cast(), not_empty(length)?);
            // SAFETY: the caller lends the memory to the device until it is deregistered.
            let engine = unsafe { pd.engine.register(Origin::Program, range, first, access) }?;
            Ok(Region::Host { engine, iova, flags })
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
            // The others ask for a dma-buf or a DMA handle.
            return Err(UNSUPPORTED.for_probe());
        }
        let (addr, length) = ((*attr).addr, (*attr).length);
        let is_placed = mask & IBV_REG_MR_MASK_ADDR != 0
            && (mask & IBV_REG_MR_MASK_BUF == 0
                || input((*attr).buf.cast::<Buf>())?.holds(pd, addr.addr(), length));
        require(is_placed, "the region needs an address, within its buffer and PD if it has one")?;
        let iova = if mask & IBV_REG_MR_MASK_IOVA == 0 { addr.addr() as u64 } else { (*attr).iova };
        Ok(ibv_reg_mr_iova2(pd, addr, length, iova, (*attr).access.cast_unsigned()))
    })
}

pub(crate) unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the caller passes a region.
    let unbound = or_errno(|| match &*unsafe { Mr::get(mr) }?.engine.borrow() {
        Region::Host { engine, .. } | Region::Device(engine) => {
            Ok(engine.check_unbound().map(|()| engine.audit_unused())?)
        }
        Region::Null(_) => Ok(()),
    });
    if unbound == 0 {
        // SAFETY: the caller gives it up.
        unsafe { destroy_as(engine::Call::DeregMr, mr.cast::<Mr>()) }
    } else {
        unbound
    }
}

/// The keys stay the same, and a failure changes nothing. As in libibverbs, only what is wrong on
/// the face of the arguments is `IBV_REREG_MR_ERR_INPUT`.
pub(crate) unsafe extern "C" fn ibv_rereg_mr(
    pointer: *mut ibv_mr,
    changes: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    new_flags: u32,
) -> c_int {
    let all = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let moves = changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0;
    let keeps_access = changes & IBV_REREG_MR_CHANGE_ACCESS == 0;
    let mut failure = IBV_REREG_MR_ERR_INPUT;
    // SAFETY: the caller passes a region, and what `changes` selects. It lends the memory to the
    // device until it is deregistered.
    let outcome = guarded(|| unsafe {
        let mr = Mr::get(pointer)?;
        let region = &mut *mr.engine.borrow_mut();
        require(!matches!(region, Region::Null(_)), "a null region cannot be registered anew")?;
        require(
            changes & !all == 0 && (!keeps_access || new_flags == 0),
            "the flags are not known, or access is given without IBV_REREG_MR_CHANGE_ACCESS",
        )?;
        require(!moves || (length > 0 && !addr.is_null()), "the new range is empty or null")?;
        failure = IBV_REREG_MR_ERR_CMD;
        require(changes != 0, "the flags ask for no change")?;
        let Region::Host { engine, iova, flags } = region else {
            return Err(invalid("only a region of host memory can be registered anew"));
        };
        let (mut new, mut new_iova) = (*pointer, *iova);
        if moves {
            (new.addr, new.length, new_iova) = (addr, length, addr.addr() as u64);
        }
        if changes & IBV_REREG_MR_CHANGE_PD != 0 {
            new.pd = pd;
        }
        let (pd, new_flags) = (Pd::get(new.pd)?, if keeps_access { *flags } else { new_flags });
        let range = (new.addr.cast(), new.length, moves);
        let first = first_address(new_iova, new_flags);
        engine.reregister(&pd.engine, range, first, rights(new_flags)?)?;
        engine.watch(registered((new.addr, new.length), new_iova, new_flags));
        mr.uobj.table.set_dependency(mr.uobj.id, pd.uobj.id);
        (*pointer, *iova, *flags) = (new, new_iova, new_flags);
        Ok(())
    });
    outcome.map_or(failure, |()| 0)
}

pub(super) unsafe extern "C" fn alloc_null_mr(pd: *mut ibv_pd) -> *mut ibv_mr {
    or_null(|| {
        // SAFETY: the caller passes a PD.
        let pd = unsafe { Pd::get(pd) }?;
        create_region(pd, None, (null_mut(), usize::MAX), || {
            Ok(Region::Null(pd.engine.alloc_null_mr()?))
        })
    })
}

/// Always acts before it returns, as `IBV_ADVISE_MR_FLAG_FLUSH` asks. Without that flag, advice
/// on pages that are not there is no error.
pub(super) unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: u32,
    flags: u32,
    list: *mut ibv_sge,
    count: u32,
) -> c_int {
    or_errno(|| {
        // SAFETY: the caller passes a PD and that many entries, which are laid out as `Sge`.
        let (pd, ranges) = unsafe { (Pd::get(pd)?, array(list.cast::<Sge>(), count as usize)?) };
        let advice = match advice {
            IBV_ADVISE_MR_ADVICE_PREFETCH => Advice::Prefetch,
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => Advice::PrefetchWrite,
            IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Advice::PrefetchPresent,
            _ => return Err(unsupported("the advice is not known")),
        };
        require(flags & !IBV_ADVISE_MR_FLAG_FLUSH == 0, "the flags are not known")?;
        ranges.iter().try_for_each(|range| match pd.engine.advise(advice, range) {
            Err(engine::Error::Key(KeyError::Unmapped)) if flags == 0 => Ok(()),
            outcome => Ok(outcome?),
        })
    })
}

/// What an `ibv_buf` points to.
struct Buf {
    pd: *mut ibv_pd,
    range: Range<usize>,
    _pages: engine::Pages,
}

impl Buf {
    fn holds(&self, pd: *mut ibv_pd, start: usize, length: usize) -> bool {
        let ends_inside = start.checked_add(length).is_some_and(|end| end <= self.range.end);
        pd == self.pd && start >= self.range.start && ends_inside
    }
}

pub(crate) unsafe extern "C" fn ibv_alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    buf: *mut *mut ibv_buf,
) -> *mut c_void {
    // SAFETY: the caller passes a PD and room for a handle.
    or_null(|| unsafe {
        Pd::get(pd)?;
        output(buf, null_mut())?;
        require(size > 0, "the size is 0")?;
        let pages = engine::Pages::zeroed(size)?;
        let start = pages.start().as_ptr();
        let range = start.addr()..start.addr() + size;
        buf.write(Box::into_raw(Box::new(Buf { pd, range, _pages: pages })).cast());
        Ok(start.cast())
    })
}

pub(crate) unsafe extern "C" fn ibv_free_buf(buf: *mut ibv_buf) {
    // SAFETY: the caller gives up a buffer of `ibv_alloc_buf`, and its pages.
    quietly(|| unsafe {
        input(buf.cast::<Buf>())?;
        drop(Box::from_raw(buf.cast::<Buf>()));
        Ok(())
    });
}

/// Only a buffer from a DMA heap has a descriptor, and ours are ordinary memory.
pub(crate) extern "C" fn ibv_export_buf_dmabuf_fd(_: *mut ibv_buf) -> c_int {
    or_minus_one(|| Err(Errno(libc::ENODATA)))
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
