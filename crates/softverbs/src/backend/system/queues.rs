//! The system's completion queues and shared receive queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use softverbs_engine::wire::Key;
use softverbs_engine::wire::roce::Extra;
use softverbs_os::lock;
use softverbs_sys::*;

use super::library::{Owned, check, make_nonblocking};
use super::{Context, Device, Domain, Pd};
use crate::backend::{Outcome, status};
use crate::{Error, ErrorKind, Qpn, Result};

/// The most completions that one call fetches.
const BATCH: usize = 32;

pub(super) struct Cq {
    pub raw: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    context: Arc<Context>,
    /// Held while polling. It lists the datagram queue pairs whose receives complete here.
    polling: Mutex<Vec<Qpn>>,
}

pub struct Queue(pub(super) Arc<Cq>);

fn entries(capacity: u32) -> Result<c_int> {
    let entries = c_int::try_from(capacity).ok().filter(|&entries| entries > 0);
    entries.ok_or_else(|| Error::invalid(format!("a queue cannot have {capacity} entries")))
}

impl Device {
    pub fn create_queue(&self, capacity: u32, id: u64, _: Option<Waker>) -> Result<Queue> {
        let (verbs, context) = (self.0.verbs()?, self.0.raw.get());
        let (entries, id) = (entries(capacity)?, without_provenance_mut(id as usize));
        // SAFETY: the context outlives the channel, and the channel the queue. Queue pairs keep the
        // queue live, and its events are acknowledged as they are fetched.
        unsafe {
            let made = (verbs.ibv_create_comp_channel)(context);
            let channel = Owned::new(made, verbs.ibv_destroy_comp_channel)?;
            make_nonblocking((*channel.get()).fd)?;
            let made = (verbs.ibv_create_cq)(context, entries, id, channel.get(), 0);
            let (raw, context) = (Owned::new(made, verbs.ibv_destroy_cq)?, self.0.clone());
            Ok(Queue(Arc::new(Cq { raw, channel, context, polling: Mutex::default() })))
        }
    }
}

/// After a failure only the id, the status and the queue pair are valid.
#[inline]
fn outcome(wc: &ibv_wc, is_datagram: impl FnOnce(Qpn) -> bool) -> Outcome {
    let plain = Outcome::new(status(wc.status), Qpn(wc.qp_num));
    if wc.status != IBV_WC_SUCCESS || wc.opcode & IBV_WC_RECV == 0 {
        return plain;
    }
    let has = |flag| wc.wc_flags & flag != 0;
    Outcome {
        len: wc.byte_len,
        extra: match () {
            () if has(IBV_WC_WITH_IMM) => Extra::Immediate(u32::from_be(wc.imm_data)),
            () if has(IBV_WC_WITH_INV) => Extra::Invalidate(Key(wc.imm_data)),
            () => Extra::None,
        },
        is_write: wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM,
        is_datagram: is_datagram(plain.queue_pair),
        has_grh: has(IBV_WC_GRH),
        sender: Qpn(wc.src_qp),
        lid: wc.slid,
        ..plain
    }
}

impl Queue {
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is live, and its caller does not resize it meanwhile.
        unsafe { (*self.0.raw.get()).cqe as u32 }
    }

    pub fn resize(&self, capacity: u32) -> Result<u32> {
        let (resize, _turn) = (self.0.context.verbs()?.ibv_resize_cq, lock(&self.0.polling));
        // SAFETY: the queue is live.
        check(unsafe { resize(self.0.raw.get(), entries(capacity)?) })?;
        Ok(self.capacity())
    }

    #[inline]
    pub fn poll(&self, max: usize, mut take: impl FnMut(u64, Outcome)) -> Result<usize> {
        let context = &self.0.context;
        context.verbs()?;
        let poll = context
            .ops()
            .poll_cq
            .ok_or_else(|| Error::unsupported("the device cannot be polled"))?;
        let mut room = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        let room = &mut room[..max.min(BATCH)];
        // Providers leave out the fields that do not apply.
        room.fill(MaybeUninit::zeroed());
        let datagram_qps = lock(&self.0.polling);
        // SAFETY: the queue is live, and there is room for that many.
        let count =
            unsafe { poll(self.0.raw.get(), room.len() as c_int, room.as_mut_ptr().cast()) };
        let failed = |_| Error::new(ErrorKind::Other, "the completion queue has failed");
        let count = usize::try_from(count).map_err(failed)?;
        for wc in &room[..count] {
            // SAFETY: it was zeroed.
            let wc = unsafe { wc.assume_init_ref() };
            take(wc.wr_id, outcome(wc, |number| datagram_qps.contains(&number)));
        }
        Ok(count)
    }

    /// A completion does not say whether it is a datagram's.
    pub(super) fn note_service(&self, number: Qpn, is_datagram: bool) {
        let mut datagram_qps = lock(&self.0.polling);
        datagram_qps.retain(|&other| other != number);
        datagram_qps.extend(is_datagram.then_some(number));
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        let (verbs, channel) = (self.0.context.verbs()?, self.0.channel.get());
        let notify = self.0.context.ops().req_notify_cq;
        let notify =
            notify.ok_or_else(|| Error::unsupported("the device has no completion events"))?;
        let (mut cq, mut id) = (null_mut(), null_mut());
        // SAFETY: the channel and its one queue are live.
        unsafe {
            while (verbs.ibv_get_cq_event)(channel, &raw mut cq, &raw mut id) == 0 {
                (verbs.ibv_ack_cq_events)(cq, 1);
            }
            check(notify(self.0.raw.get(), solicited_only.into()))
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.0.channel.get()).fd) }
    }
}

pub(super) struct Srq {
    pub raw: Owned<ibv_srq>,
    pub pd: Arc<Pd>,
    posting: Mutex<()>,
}

pub struct SharedQueue(pub(super) Arc<Srq>);

impl Domain {
    pub fn create_shared_queue(&self, max_wr: u32, max_sge: u32, id: u64) -> Result<SharedQueue> {
        let (verbs, pd) = (self.0.context.verbs()?, self.0.raw.get());
        let mut init = ibv_srq_init_attr {
            srq_context: without_provenance_mut(id as usize),
            attr: ibv_srq_attr { max_wr: entries(max_wr)? as u32, max_sge, srq_limit: 0 },
        };
        // SAFETY: the queue keeps the domain live, and its queue pairs keep the queue.
        let raw = unsafe {
            Owned::new((verbs.ibv_create_srq)(pd, &raw mut init), verbs.ibv_destroy_srq)
        }?;
        Ok(SharedQueue(Arc::new(Srq { raw, pd: self.0.clone(), posting: Mutex::new(()) })))
    }
}

impl SharedQueue {
    pub fn lock(&self) -> Result<MutexGuard<'_, ()>> {
        self.0.pd.context.verbs().map(|_| lock(&self.0.posting))
    }

    pub fn arm(&self, srq_limit: u32) -> Result<()> {
        let modify = self.0.pd.context.verbs()?.ibv_modify_srq;
        let mut attr = ibv_srq_attr { srq_limit, ..Default::default() };
        // SAFETY: the queue is live.
        check(unsafe { modify(self.0.raw.get(), &raw mut attr, IBV_SRQ_LIMIT) })
    }
}
