//! Posting lists of work requests. Nothing here allocates.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, with_exposed_provenance_mut};

use softverbs_engine::SendBatch;
use softverbs_engine::verbs::{
    Data, Destination, KeyChange, Operation, QpType, SendRequest, Sge, WindowType,
};
use softverbs_engine::wire::roce::AtomicOp;
use softverbs_engine::wire::{Key, Qpn, Srqn};
use softverbs_sys::*;

use super::batch::refusal;
use super::convert::{remote, send_flags};
use super::objects::{Ah, Qp, Srq, qp};
use super::window::binding;
use crate::errno::{Errno, Result, invalid};
use crate::export::{array, fast_errno, output};

const MAX_SGE: usize = softverbs_engine::limits::MAX_SGE as usize;

const _: () = assert!(size_of::<Sge>() == size_of::<ibv_sge>());

#[inline]
unsafe fn entries<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [Sge]> {
    let count = usize::try_from(count).ok().filter(|&count| count <= MAX_SGE).ok_or_else(|| {
        invalid(format_args!("num_sge is {count}, outside the range from 0 to {MAX_SGE}"))
    })?;
    // SAFETY: the caller passes that many, and `Sge` is laid out as `ibv_sge`.
    unsafe { array(list.cast(), count) }
}

#[inline]
pub(super) unsafe fn destination(ud: ibv_send_ud) -> Result<Destination> {
    // SAFETY: the caller passes an address handle.
    let address = *unsafe { Ah::get(ud.ah) }?.engine.address();
    Ok(Destination { address, qpn: Qpn::new(ud.remote_qpn), qkey: ud.remote_qkey })
}

/// Reads only the fields that the opcode uses, since callers leave the others unset.
#[inline(always)]
unsafe fn operation(kind: QpType, (wr, opcode): (&ibv_send_wr, u32)) -> Result<Operation> {
    let immediate = matches!(opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM)
        .then(|| u32::from_be(wr.imm_data));
    // SAFETY: the opcode and the QP's type say which member of the union the caller filled.
    Ok(unsafe {
        let rdma = || remote(wr.wr.rdma.rkey, wr.wr.rdma.remote_addr);
        let atomic =
            |op| Operation::Atomic { at: remote(wr.wr.atomic.rkey, wr.wr.atomic.remote_addr), op };
        match opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if kind == QpType::Ud => {
                Operation::Datagram { to: destination(wr.wr.ud)?, immediate }
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => Operation::Send { immediate },
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => {
                Operation::Write { to: rdma(), immediate }
            }
            IBV_WR_RDMA_READ => Operation::Read { from: rdma() },
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                atomic(AtomicOp::FetchAdd { add: wr.wr.atomic.compare_add })
            }
            IBV_WR_ATOMIC_CMP_AND_SWP => atomic(AtomicOp::CompareSwap {
                compare: wr.wr.atomic.compare_add,
                swap: wr.wr.atomic.swap,
            }),
            IBV_WR_SEND_WITH_INV => Operation::SendInvalidate { rkey: Key(wr.imm_data) },
            IBV_WR_LOCAL_INV => Operation::Local(KeyChange::Invalidate(Key(wr.imm_data))),
            IBV_WR_BIND_MW => {
                let ibv_send_bind_mw { mw, rkey, bind_info } = &wr.bind_mw;
                Operation::Local(KeyChange::Bind(binding(
                    (*mw, WindowType::Two),
                    *rkey,
                    bind_info,
                )?))
            }
            _ => return Err(invalid(format_args!("opcode {opcode} is not supported"))),
        }
    })
}

/// Translates one request and adds it to `queue`.
#[inline(always)]
unsafe fn post_request(queue: &mut SendBatch<'_>, kind: QpType, wr: &ibv_send_wr) -> Result<()> {
    // SAFETY: the caller passes a valid request.
    let operation = unsafe { operation(kind, (wr, wr.opcode)) }?;
    let count = if matches!(operation, Operation::Local(_)) { 0 } else { wr.num_sge };
    // SAFETY: as above.
    let sges = unsafe { entries(wr.sg_list, count) }?;
    let mut parts = [const { MaybeUninit::uninit() }; MAX_SGE];
    let data = if wr.send_flags & IBV_SEND_INLINE == 0 {
        Data::Registered(sges)
    } else {
        for (part, sge) in parts.iter_mut().zip(sges) {
            let start = std::ptr::with_exposed_provenance::<u8>(sge.addr as usize);
            // SAFETY: the entries of an inline request are plain addresses in this process.
            part.write(unsafe { array(start, sge.len as usize) }?);
        }
        // SAFETY: the loop has just filled these.
        Data::Inline(unsafe { parts[..sges.len()].assume_init_ref() })
    };
    let request =
        SendRequest { wr_id: wr.wr_id, operation, flags: send_flags(wr.send_flags), data };
    let posted = match kind {
        QpType::XrcSend => queue.push_to(&request, Srqn::new(wr.remote_srqn)),
        _ => queue.push(&request),
    };
    posted.map_err(|error| refusal(queue, error))
}

/// Runs `post`, which steps its argument along the list, and reports where it stopped.
#[inline]
unsafe fn post_list<W>(
    first: *mut W,
    bad: *mut *mut W,
    post: impl FnOnce(&mut *mut W) -> Result<()>,
) -> c_int {
    let mut current = first;
    let code = fast_errno(|| post(&mut current));
    if code != 0 {
        Errno(code).set();
        // SAFETY: the caller passes room for a pointer, or null.
        let _ = unsafe { output(bad, current) };
    }
    code
}

/// Copies field by field, which leaves the compiler free to keep the entry in registers.
#[inline(always)]
unsafe fn sge_from_c(entry: NonNull<ibv_sge>) -> Sge {
    // SAFETY: the caller passes an entry, and `Sge` is laid out as `ibv_sge`.
    let &Sge { addr, len, lkey } = unsafe { entry.cast::<Sge>().as_ref() };
    Sge { addr, len, lkey }
}

/// The commonest requests come alone, with one entry. UCX's short messages have a second for their
/// header. Each kind gets code of its own.
pub(super) unsafe extern "C" fn dispatch_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    const INLINE: bool = true;
    const REGISTERED: bool = false;
    // SAFETY: the caller passes a QP and a list of valid requests.
    unsafe {
        let (Some(wr), Some(public)) = (first.as_ref().filter(|wr| wr.next.is_null()), qp.as_ref())
        else {
            return post_send(qp, first, bad);
        };
        let is_ud = || public.qp_type == IBV_QPT_UD;
        macro_rules! post {
            ($opcode:ident, $data:ident, $entries:literal, $kind:ident) => {
                post_one::<$opcode, $data, $entries, $kind>(qp, first, bad)
            };
        }
        match (wr.opcode, wr.send_flags & IBV_SEND_INLINE != 0, wr.num_sge) {
            (IBV_WR_SEND, REGISTERED, 1) if is_ud() => {
                post!(IBV_WR_SEND, REGISTERED, 1, IBV_QPT_UD)
            }
            (IBV_WR_SEND, INLINE, 1) if is_ud() => post!(IBV_WR_SEND, INLINE, 1, IBV_QPT_UD),
            (IBV_WR_SEND, REGISTERED, 1) => post!(IBV_WR_SEND, REGISTERED, 1, IBV_QPT_RC),
            (IBV_WR_SEND, INLINE, 1) => post!(IBV_WR_SEND, INLINE, 1, IBV_QPT_RC),
            (IBV_WR_SEND, INLINE, 2) if !is_ud() => post!(IBV_WR_SEND, INLINE, 2, IBV_QPT_RC),
            (IBV_WR_RDMA_WRITE, REGISTERED, 1) => {
                post!(IBV_WR_RDMA_WRITE, REGISTERED, 1, IBV_QPT_RC)
            }
            (IBV_WR_RDMA_WRITE, INLINE, 1) => post!(IBV_WR_RDMA_WRITE, INLINE, 1, IBV_QPT_RC),
            (IBV_WR_RDMA_READ, REGISTERED, 1) => post!(IBV_WR_RDMA_READ, REGISTERED, 1, IBV_QPT_RC),
            (IBV_WR_ATOMIC_FETCH_AND_ADD, REGISTERED, 1) => {
                post!(IBV_WR_ATOMIC_FETCH_AND_ADD, REGISTERED, 1, IBV_QPT_RC)
            }
            _ => post_send(qp, first, bad),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_one<
    const OPCODE: u32,
    const IS_INLINE: bool,
    const ENTRIES: usize,
    const KIND: u32,
>(
    pointer: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a QP and one valid request with that many entries.
    // Those of an inline request are plain addresses in this process.
    let post = || unsafe {
        let (qp, wr) = (&Qp::live(pointer.cast())?.engine, &*first);
        qp.post_plain_send(
            #[inline(always)]
            |qp| {
                let list = NonNull::new(wr.sg_list)?;
                let sges: [Sge; ENTRIES] = std::array::from_fn(|at| sge_from_c(list.add(at)));
                let mut parts: [&[u8]; ENTRIES] = [&[]; _];
                for (part, sge) in parts.iter_mut().zip(sges).filter(|_| IS_INLINE) {
                    let start = NonNull::new(with_exposed_provenance_mut(sge.addr as usize))?;
                    *part = NonNull::slice_from_raw_parts(start, sge.len as usize).as_ref();
                }
                let data = if IS_INLINE { Data::Inline(&parts) } else { Data::Registered(&sges) };
                let kind = if KIND == IBV_QPT_UD { QpType::Ud } else { QpType::Rc };
                let (operation, flags) =
                    (operation(kind, (wr, OPCODE)).ok()?, send_flags(wr.send_flags));
                qp.expect(&operation);
                qp.push(&SendRequest { wr_id: wr.wr_id, operation, flags, data })
            },
        )
    };
    // SAFETY: the caller's promise is passed on.
    attempt(post, || unsafe { post_send(pointer, first, bad) })
}

/// Runs `post`, and if that has done nothing, `post_any`. Returns 0 or an error number.
#[inline(always)]
fn attempt(post: impl FnOnce() -> Option<()>, post_any: impl FnOnce() -> c_int) -> c_int {
    match catch_unwind(AssertUnwindSafe(post)) {
        Ok(Some(())) => 0,
        Ok(None) => {
            softverbs_os::rarely();
            post_any()
        }
        Err(_) => libc::EIO,
    }
}

/// `--explain` takes the name of the call from this function's, as from those for receives.
#[inline(never)]
unsafe extern "C" fn post_send(
    pointer: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a QP and a list of valid requests.
    unsafe {
        post_list(first, bad, |current| {
            let qp = qp(pointer)?;
            qp.engine.post_send(|queue| {
                while let Some(wr) = current.as_ref() {
                    post_request(queue, qp.engine.init().kind, wr)?;
                    *current = wr.next;
                }
                Ok(())
            })?
        })
    }
}

#[inline]
unsafe fn each_receive(
    current: &mut *mut ibv_recv_wr,
    mut post: impl FnMut(u64, &[Sge]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller passes a list of valid requests.
    unsafe {
        while let Some(wr) = current.as_ref() {
            post(wr.wr_id, entries(wr.sg_list, wr.num_sge)?)?;
            *current = wr.next;
        }
    }
    Ok(())
}

/// The id and the entry of a receive that comes alone, with one entry.
#[inline(always)]
unsafe fn lone_receive(first: *mut ibv_recv_wr) -> Option<(u64, Sge)> {
    // SAFETY: the caller passes a list of valid requests.
    unsafe {
        let wr = first.as_ref().filter(|wr| wr.next.is_null() && wr.num_sge == 1)?;
        Some((wr.wr_id, sge_from_c(NonNull::new(wr.sg_list)?)))
    }
}

pub(super) unsafe extern "C" fn dispatch_recv(
    pointer: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a QP and a list of valid requests.
    unsafe {
        let post = || {
            let (qp, (wr_id, sge)) = (Qp::live(pointer.cast())?, lone_receive(first)?);
            qp.engine.post_plain_recv(|qp| qp.push(wr_id, sge))
        };
        attempt(post, || post_recv(pointer, first, bad))
    }
}

#[inline(never)]
unsafe extern "C" fn post_recv(
    pointer: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a QP and a list of valid requests.
    unsafe {
        post_list(first, bad, |current| {
            let qp = &qp(pointer)?.engine;
            each_receive(current, |wr_id, sges| Ok(qp.post_recv(wr_id, sges)?))
                .map_err(|errno| errno.about(format_args!("QP {}: ", qp.qpn())))
        })
    }
}

pub(super) unsafe extern "C" fn dispatch_srq_recv(
    pointer: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes an SRQ and a list of valid requests.
    unsafe {
        let post = || {
            let (srq, (wr_id, sge)) = (Srq::live(pointer)?, lone_receive(first)?);
            srq.engine.post_plain_recv(wr_id, sge).then_some(())
        };
        attempt(post, || post_srq_recv(pointer, first, bad))
    }
}

#[inline(never)]
unsafe extern "C" fn post_srq_recv(
    pointer: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes an SRQ and a list of valid requests.
    unsafe {
        post_list(first, bad, |current| {
            let srq = &Srq::get(pointer)?.engine;
            each_receive(current, |wr_id, sges| Ok(srq.post_recv(wr_id, sges)?))
        })
    }
}
