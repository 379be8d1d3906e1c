//! Completion queues and their channels.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use softverbs_config::{Call, Settings};
use softverbs_os::{self as os, Epoch};
use softverbs_proto::explain::Diagnosis;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Completion, Status};
use softverbs_queues::{CompletionChannel, CqRing};
use softverbs_report::explain::Leniency;
use softverbs_report::resources::{Listing, Resource};
use softverbs_report::{Result, check_epoch, within};
use softverbs_ring::WatchList;

use super::context::Context;
use crate::device::Device;
use crate::glances::Glances;
use crate::qp::{PollBatch, QpContext};
use crate::quota::Share;
use softverbs_diagnostics::fault::FaultTable;

/// The device's clock, by which CQs keep time. It is `CLOCK_MONOTONIC`.
pub fn clock() -> Time {
    os::now()
}

/// A completion queue.
pub struct Cq {
    pub(super) ring: Arc<CqRing>,
    /// The rings from which completions come without a doorbell.
    pub(super) watched: Arc<WatchList<QpContext>>,
    context: Arc<Context>,
    epoch: Epoch,
    faults: Arc<FaultTable>,
    glances: Glances,
    pub(super) listing: Listing,
    _share: Share,
}

/// Adapters round a CQ up to one less than a power of two, and programs come to rely on the slack.
fn granted(settings: &Settings, entries: u32) -> Result<u32> {
    let max = settings.limits.max_cqe;
    let entries = within("the CQ's size", entries, 1, max)?;
    Ok(if settings.strict { entries } else { ((entries + 1).next_power_of_two() - 1).min(max) })
}

impl Context {
    pub fn create_channel(&self) -> Result<Arc<CompletionChannel>> {
        self.device().check_call(Call::CreateCompChannel)?;
        CompletionChannel::new(self.device().links())
    }

    /// `tag` identifies the CQ in its events.
    pub fn create_cq(
        self: &Arc<Self>,
        entries: u32,
        channel: Option<&Arc<CompletionChannel>>,
        tag: u64,
    ) -> Result<Arc<Cq>> {
        let device = self.device();
        device.check_call(Call::CreateCq)?;
        let (capacity, _share) = (granted(device.settings(), entries)?, device.quotas.cqs.take()?);
        let ring = CqRing::new(capacity, tag, channel, &self.events)?;
        if let Some(dice) = device.fault_table().dice() {
            ring.shake(dice, &device.links().env.reactor);
        }
        Ok(Arc::new(Cq {
            ring,
            watched: Arc::default(),
            context: Arc::clone(self),
            epoch: Epoch::current(),
            faults: Arc::clone(device.fault_table()),
            glances: Glances::default(),
            listing: device
                .list(Resource::Cq { context: self.listing.number(), entries: capacity }),
            _share,
        }))
    }
}

impl Cq {
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    #[inline]
    fn device(&self) -> &Device {
        self.context.device()
    }

    /// How many completions it holds, which is at least what was asked for.
    pub fn capacity(&self) -> u32 {
        self.ring.capacity()
    }

    /// From now on, each completion gets the [`clock`]'s time.
    pub fn keep_time(&self) {
        self.ring.keep_time();
    }

    pub fn resize(&self, entries: u32) -> Result<()> {
        self.device().check_call(Call::ResizeCq)?;
        let capacity = granted(self.device().settings(), entries)?;
        self.ring.resize(entries, capacity)?;
        self.listing
            .update(Resource::Cq { context: self.context.listing.number(), entries: capacity });
        Ok(())
    }

    /// See [`CqRing::moderate`].
    pub fn moderate(&self, count: u16, period: Duration) -> Result<()> {
        self.device().check_call(Call::ModifyCq)?;
        self.ring.moderate(count, period, &self.device().links().env.reactor);
        Ok(())
    }

    /// Hands up to `max` completions to `take`, which must not call the device, and returns how
    /// many. Other polls may run meanwhile, but not with completions of the same QP. A CQ that has overrun gives what it holds, and then fails.
    #[inline(always)]
    pub fn poll(&self, max: usize, take: impl FnMut(&Completion)) -> Result<usize> {
        check_epoch(self.epoch)?;
        self.faults.check_call(Call::PollCq)?;
        let (ring, due) = (&*self.ring, self.glances.begin_poll());
        if ring.is_ready() {
            return self.poll_queue(max, take, due.in_any_case());
        }
        let mut batch = PollBatch { cq: ring, room: max, take };
        let worked = self.watched.is_in_use()
            && self.watched.poll(
                #[inline(always)]
                |qp, side| {
                    qp.serve_for(&mut batch, side);
                    if batch.room == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                },
            );
        let (count, take) = (max - batch.room, batch.take);
        if count > 0 {
            ring.note_fruitful_poll();
            self.glances.note_fruitful_poll();
            if due.if_empty() {
                self.attend_to_links(due.in_any_case());
            }
        } else if due.if_empty() || ring.is_ready() {
            if worked {
                self.glances.note_fruitful_poll();
            }
            return self.poll_queue(max, take, due.in_any_case() || !worked);
        } else {
            ring.note_empty_poll();
        }
        Ok(count)
    }

    /// For a poll that has taken completions from rings.
    #[inline(never)]
    fn attend_to_links(&self, glances: bool) {
        self.device().links().env.attention.note_poll(true);
        if glances {
            self.glance();
        }
    }

    fn glance(&self) -> bool {
        let device = self.device();
        self.glances.glance((&device.glances, device.links()), self.watched.is_in_use())
    }

    /// Polls the completions that were queued, after a look at the links if `glances`.
    #[inline(never)]
    fn poll_queue(
        &self,
        max: usize,
        mut take: impl FnMut(&Completion),
        glances: bool,
    ) -> Result<usize> {
        let (device, ring) = (self.device(), &*self.ring);
        let links = &**device.links();
        if !ring.is_ready() {
            ring.note_empty_poll();
        }
        let worked = glances && self.glance();
        let found = ring.is_ready();
        if !found {
            links.env.attention.note_poll(worked);
            if !self.yields_and_finds() {
                return Ok(0);
            }
        }
        self.glances.note_fruitful_poll();
        let (count, is_armed) = ring.take(max, |completion| {
            if (completion.status != Status::Success) | device.buffers.is_some() {
                self.examine(completion);
            }
            take(completion);
        });
        // A program that has asked for an event empties the CQ, and then sleeps with no other call.
        if found && !is_armed {
            links.env.attention.note_poll(true);
        }
        count
    }

    /// The program is polling a completion that has an error, or any under `--strict`.
    #[cold]
    fn examine(&self, completion: &Completion) {
        self.device().buffers.as_ref().inspect(|buffers| buffers.on_polled(completion));
        if completion.status == Status::Flushed && self.device().settings().explains() {
            let qp = self.device().qps().get(completion.qp);
            qp.inspect(|qp| qp.host.diagnostics.explain_flush(completion));
        }
    }

    /// Why a completion has an error, as long as its QP has not been reset or destroyed. For a flush
    /// that is why the QP left service. This may be called from within [`Self::poll`].
    pub fn diagnose(&self, completion: &Completion) -> Option<Diagnosis> {
        let qp = self.device().live().ok()?.qps().get(completion.qp)?;
        (completion.status != Status::Success).then(|| qp.host.diagnostics.diagnose(completion))?
    }

    /// Now and then, lets others have the processor and looks again. Programs take "empty" for fresh
    /// news: libfabric flushes its sends if it then finds that the peer has disconnected.
    #[inline]
    fn yields_and_finds(&self) -> bool {
        let links = self.device().links();
        self.glances.yields() && {
            links.glance();
            self.ring.is_ready() && Leniency::HeldDisconnect.is_granted(&links.env.settings)
        }
    }

    /// Like [`Self::arm`], in place of a channel. The waker runs with a QP locked, so it must not
    /// call the device.
    pub fn wake_on_completion(&self, waker: Waker) {
        if let Ok(device) = self.device().live() {
            self.ring.set_waker(waker);
            device.links().prepare_to_wait();
        }
    }

    /// Asks for one event at the next completion, or at the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.device().check_call(Call::ReqNotifyCq)?;
        self.ring.arm(solicited_only);
        if !self.ring.channel.as_ref().is_some_and(|channel| channel.expects_spin()) {
            self.device().links().prepare_to_wait();
        }
        Ok(())
    }
}

impl fmt::Debug for Cq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cq").field("ring", &self.ring).finish_non_exhaustive()
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.ring.withdraw_events();
    }
}
