//! The system's queue pairs.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard};

use softverbs_engine::limits::MAX_SGE;
use softverbs_engine::verbs::{
    Data, KeyChange, Operation, QpAttr, QpMask, QpState, QpType, Remote, SendRequest, Sge,
};
use softverbs_engine::wire::Gid;
use softverbs_engine::wire::roce::AtomicOp;
use softverbs_os::lock;
use softverbs_sys::*;

use super::library::{Handle, check};
use super::queues::{Cq, Srq};
use super::{Domain, Pd};
use crate::backend::{Handles, QueuePairSpec, Receiver};
use crate::{Error, ErrorKind, Qpn, Result};

pub struct QueuePair {
    /// `None` once it is destroyed.
    raw: Option<Handle<ibv_qp>>,
    number: Qpn,
    inline: u32,
    /// Held while posting. It is the state that we last put the queue pair in: providers do not
    /// refuse work that comes too early, and siw answers a query with rubbish.
    sending: Mutex<QpState>,
    receiving: Mutex<()>,
    /// It cannot be destroyed while it is in one.
    groups: Mutex<Vec<Gid>>,
    _queues: ([Arc<Cq>; 2], Option<Arc<Srq>>),
    pd: Arc<Pd>,
}

impl Domain {
    pub fn create_queue_pair(&self, spec: &QueuePairSpec<'_>) -> Result<QueuePair> {
        let create = self.0.context.verbs()?.ibv_create_qp;
        let cqs = [spec.send_completions, spec.receive_completions].map(|it| it.system().0.clone());
        let srq = spec.shared.map(|shared| shared.system().0.clone());
        let attempt = |max_inline_data| {
            let mut init = ibv_qp_init_attr {
                send_cq: cqs[0].raw.get(),
                recv_cq: cqs[1].raw.get(),
                srq: srq.as_ref().map_or(null_mut(), |srq| srq.raw.get()),
                cap: ibv_qp_cap {
                    max_send_wr: spec.sends.max(1),
                    max_recv_wr: spec.receives.max(srq.is_none().into()),
                    max_send_sge: spec.segments.max(1),
                    max_recv_sge: spec.segments.max(1),
                    max_inline_data,
                },
                qp_type: spec.kind as u32,
                ..Default::default()
            };
            // SAFETY: the domain and the queues are live, and the queue pair keeps them so.
            let raw = Handle::new(unsafe { create(self.0.raw.get(), &raw mut init) })?;
            // Some providers claim more than they take, so only what was asked for counts.
            Ok::<_, Error>((raw, max_inline_data))
        };
        let (raw, inline) = match spec.inline {
            Some(len) => attempt(len),
            // No query gives a device's limit.
            None => attempt(64).or_else(|_| attempt(32)).or_else(|_| attempt(0)),
        }?;
        // SAFETY: it has just been made.
        let number = Qpn(unsafe { (*raw.get()).qp_num });
        spec.receive_completions.system().note_service(number, spec.kind == QpType::Ud);
        Ok(QueuePair {
            raw: Some(raw),
            number,
            inline,
            sending: Mutex::default(),
            receiving: Mutex::new(()),
            groups: Mutex::default(),
            _queues: (cqs, srq),
            pd: self.0.clone(),
        })
    }
}

/// A post may fail after it has queued the request, in ringing the doorbell. Only a request that
/// it names as `refused` is ours again, and the other kind is flushed or dropped with the queue.
#[inline]
fn check_post<T>(result: c_int, refused: *mut T) -> Result<()> {
    match result.saturating_abs() {
        _ if refused.is_null() => Ok(()),
        libc::ENOMEM => Err(Error::new(ErrorKind::QueueFull, "the queue is full")),
        _ => check(result),
    }
}

type SgeSpace = [MaybeUninit<ibv_sge>; MAX_SGE as usize];

/// Writes the entries to `room`, where they have C's alignment, and returns how many there are.
#[inline]
fn list(room: &mut SgeSpace, entries: impl Iterator<Item = ibv_sge>) -> c_int {
    room.iter_mut().zip(entries).map(|(slot, entry)| slot.write(entry)).count() as c_int
}

#[inline]
fn registered(&Sge { addr, len, lkey }: &Sge) -> ibv_sge {
    ibv_sge { addr, length: len, lkey: lkey.0 }
}

fn translate(operation: Operation, handles: Handles<'_>) -> Result<ibv_send_wr> {
    let mut wr = ibv_send_wr::default();
    let rdma = |Remote { addr, rkey }| ibv_send_rdma { remote_addr: addr, rkey: rkey.0 };
    let either = |immediate: Option<u32>, without, with| {
        immediate.map_or((without, 0), |value| (with, value.to_be()))
    };
    (wr.opcode, wr.imm_data) = match (operation, handles) {
        (Operation::Send { immediate }, _) => either(immediate, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM),
        (Operation::SendInvalidate { rkey }, _) => {
            // siw's provider takes the key from here, and the others ignore it.
            wr.wr.rdma = rdma(Remote { addr: 0, rkey });
            (IBV_WR_SEND_WITH_INV, rkey.0)
        }
        (Operation::Datagram { to, immediate }, Handles::Datagram(handle)) => {
            let ah = handle.system().raw.get();
            wr.wr.ud = ibv_send_ud { ah, remote_qpn: to.qpn.get(), remote_qkey: to.qkey };
            either(immediate, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM)
        }
        (Operation::Write { to, immediate }, _) => {
            wr.wr.rdma = rdma(to);
            either(immediate, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM)
        }
        (Operation::Read { from }, _) => {
            wr.wr.rdma = rdma(from);
            (IBV_WR_RDMA_READ, 0)
        }
        (Operation::Atomic { at, op }, _) => {
            let (opcode, compare_add, swap) = match op {
                AtomicOp::FetchAdd { add } => (IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0),
                AtomicOp::CompareSwap { compare, swap } => {
                    (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap)
                }
            };
            wr.wr.atomic =
                ibv_send_atomic { remote_addr: at.addr, compare_add, swap, rkey: at.rkey.0 };
            (opcode, 0)
        }
        (Operation::Local(KeyChange::Invalidate(key)), _) => (IBV_WR_LOCAL_INV, key.0),
        (Operation::Local(KeyChange::Bind(bind)), Handles::Bind(window, region))
            if bind.len > 0 =>
        {
            let zero_based = if bind.zero_based { IBV_ACCESS_ZERO_BASED } else { 0 };
            let bind_info = ibv_mw_bind_info {
                mr: region.system().pointer(),
                addr: bind.addr,
                length: bind.len,
                mw_access_flags: bind.access.bits() | zero_based,
            };
            let mw = window.system().raw.get();
            wr.bind_mw = ibv_send_bind_mw { mw, rkey: bind.rkey.0, bind_info };
            (IBV_WR_BIND_MW, 0)
        }
        _ => return Err(Error::invalid("the device has no such request")),
    };
    Ok(wr)
}

impl QueuePair {
    pub(super) fn pointer(&self) -> *mut ibv_qp {
        self.raw.as_ref().map_or(null_mut(), Handle::get)
    }

    pub fn number(&self) -> Qpn {
        self.number
    }

    pub fn inline_limit(&self) -> u32 {
        self.inline
    }

    pub fn query(&self) -> Result<QpAttr> {
        let (mut attr, mut init) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        let query = self.pd.context.verbs()?.ibv_query_qp;
        if self.pd.context.is_iwarp() {
            return Ok(QpAttr { state: *lock(&self.sending), ..QpAttr::default() });
        }
        let mask = QpMask::STATE | QpMask::PATH_MIG_STATE;
        // SAFETY: the queue pair is live.
        check(unsafe {
            query(self.pointer(), &raw mut attr, mask.bits() as c_int, &raw mut init)
        })?;
        let unknown = |_| Error::new(ErrorKind::Other, "the queue pair is in an unknown state");
        attr.selected(mask).map_err(unknown)
    }

    pub fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        self.modify_in_c(attr.into(), mask.bits() as c_int)
    }

    pub(super) fn modify_in_c(&self, mut attr: ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the queue pair is live.
        check(unsafe {
            (self.pd.context.verbs()?.ibv_modify_qp)(self.pointer(), &raw mut attr, mask)
        })?;
        if let Some(state) = QpState::from_code(attr.qp_state).filter(|_| mask & IBV_QP_STATE != 0)
        {
            self.note_state(state);
        }
        Ok(())
    }

    pub fn attach(&self, group: Gid) -> Result<()> {
        let (attach, gid) = (self.pd.context.verbs()?.ibv_attach_mcast, ibv_gid { raw: group.0 });
        let mut groups = lock(&self.groups);
        if !groups.contains(&group) {
            // SAFETY: the queue pair is live.
            check(unsafe { attach(self.pointer(), &raw const gid, 0) })?;
            groups.push(group);
        }
        Ok(())
    }

    pub fn detach(&self, group: Gid) -> Result<()> {
        let (detach, gid) = (self.pd.context.verbs()?.ibv_detach_mcast, ibv_gid { raw: group.0 });
        let mut groups = lock(&self.groups);
        let at = groups.iter().position(|&other| other == group);
        let at = at.ok_or_else(|| Error::invalid("the queue pair is not in that group"))?;
        // SAFETY: the queue pair is live.
        check(unsafe { detach(self.pointer(), &raw const gid, 0) })?;
        groups.swap_remove(at);
        Ok(())
    }

    #[inline]
    pub fn lock_sends(&self) -> Result<MutexGuard<'_, QpState>> {
        let turn = Some(self.pd.context.verbs().map(|_| lock(&self.sending))?);
        turn.filter(|state| matches!(**state, QpState::Rts | QpState::Error))
            .ok_or_else(|| Error::invalid("the queue pair is not connected"))
    }

    pub(super) fn note_state(&self, state: QpState) {
        *lock(&self.sending) = state;
    }

    #[inline]
    pub fn lock_receives(&self) -> Result<MutexGuard<'_, ()>> {
        self.pd.context.verbs().map(|_| lock(&self.receiving))
    }

    /// # Safety
    ///
    /// Nothing may borrow the request's registered memory until it has completed. A datagram queue
    /// pair must be given only datagrams, because its provider takes an address handle from each.
    #[inline]
    pub unsafe fn post_send(&self, request: &SendRequest<'_>, handles: Handles<'_>) -> Result<()> {
        let post =
            self.pd.context.ops().post_send.ok_or_else(|| Error::unsupported("it cannot send"))?;
        let (mut wr, mut room) =
            (translate(request.operation, handles)?, [MaybeUninit::uninit(); _]);
        (wr.wr_id, wr.send_flags) = (request.wr_id, request.flags.bits().into());
        wr.num_sge = match request.data {
            Data::Registered(entries) => list(&mut room, entries.iter().map(registered)),
            Data::Inline(parts) => {
                wr.send_flags |= IBV_SEND_INLINE;
                let entry = |part: &&[u8]| {
                    let addr = part.as_ptr().expose_provenance() as u64;
                    ibv_sge { addr, length: part.len() as u32, lkey: 0 }
                };
                list(&mut room, parts.iter().filter(|part| !part.is_empty()).map(entry))
            }
        };
        wr.sg_list = room.as_mut_ptr().cast();
        let mut refused = null_mut();
        // SAFETY: the queue pair is live, the list has that many entries, and the caller's promise.
        let result = unsafe { post(self.pointer(), &raw mut wr, &raw mut refused) };
        check_post(result, refused)
    }

    pub fn destroy(mut self) -> Result<()> {
        self.release().inspect_err(|_| std::mem::forget(self))
    }

    fn release(&mut self) -> Result<()> {
        let groups = lock(&self.groups).clone();
        groups.into_iter().try_for_each(|group| self.detach(group))?;
        if let Some(raw) = &self.raw {
            // SAFETY: it is live, and is not used again if this succeeds.
            check(unsafe { (self.pd.context.verbs()?.ibv_destroy_qp)(raw.get()) })?;
        }
        self.raw = None;
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

/// # Safety
///
/// Nothing may borrow the memory until the receive has completed.
#[inline]
pub unsafe fn post_receive(receiver: Receiver<'_>, wr_id: u64, entries: &[Sge]) -> Result<()> {
    let (mut room, mut refused) = ([MaybeUninit::uninit(); _], null_mut());
    let pd = match receiver {
        Receiver::Own(qp) => &qp.system().pd,
        Receiver::Shared(queue) => &queue.system().0.pd,
    };
    // siw takes no empty list, and to iWARP a length of 0 means no more than that.
    let filler = (entries.is_empty() && pd.context.is_iwarp()).then(ibv_sge::default);
    let num_sge = list(&mut room, entries.iter().map(registered).chain(filler));
    let mut wr =
        ibv_recv_wr { wr_id, next: null_mut(), sg_list: room.as_mut_ptr().cast(), num_sge };
    let (wr, bad) = (&raw mut wr, &raw mut refused);
    // SAFETY: the queue is live, the list has that many entries, and the caller's promise.
    let posted = unsafe {
        let ibv_context_ops { post_recv, post_srq_recv, .. } = pd.context.ops();
        match receiver {
            Receiver::Own(qp) => post_recv.map(|post| post(qp.system().pointer(), wr, bad)),
            Receiver::Shared(it) => {
                post_srq_recv.map(|post| post(it.system().0.raw.get(), wr, bad))
            }
        }
    };
    check_post(posted.ok_or_else(|| Error::unsupported("it cannot receive"))?, refused)
}
