//! Faults in a QP's work: its requests, its receives, and the end of the QP, its CQs or the device.

use softverbs_config::fault::{Effect, Occasion, Victim};
use softverbs_os as os;
use softverbs_proto::explain::{Cause, Symptom};
use softverbs_proto::verbs::{Core, Host, QpEvent, QpState, Queue, Status};

use super::host::QpHost;
use softverbs_diagnostics::fault::Site;

const BOTH_QUEUES: [Queue; 2] = [Queue::Send, Queue::Receive];

impl QpHost {
    /// Requests have been posted, from number `first` on, and none has started.
    #[cold]
    pub(super) fn inject_into_requests(&self, core: &mut Core, first: u64) {
        let site = self.faults.site(core);
        for number in first..core.sq.posted() {
            if !core.state().sends() {
                return;
            }
            for effect in self.faults.effects(Occasion::Request, &site) {
                match effect {
                    Effect::Status { status, .. } => {
                        let wqe = core.sq.wqe_mut(number);
                        (wqe.failure, wqe.is_injected) = (Some(status), true);
                    }
                    Effect::Fatal(victim) => self.inject_fatal(core, victim, &[Queue::Send]),
                    _ => {}
                }
            }
        }
    }

    #[cold]
    pub(super) fn fault_withholds_receive(&self, core: &Core) -> bool {
        self.faults.effects(Occasion::NeedsReceive, &self.faults.site(core)).next().is_some()
    }

    /// Fails the QP if a fault is injected into the receive that it has just taken.
    #[cold]
    pub(super) fn inject_into_receive(&self, core: &mut Core) {
        for effect in self.faults.effects(Occasion::TookReceive, &self.faults.site(core)) {
            match effect {
                Effect::Status { status, .. } => self.fail_receive(core, status),
                Effect::Fatal(victim) => self.inject_fatal(core, victim, &[Queue::Receive]),
                _ => {}
            }
        }
    }

    fn fail_receive(&self, core: &mut Core, status: Status) {
        if core.state() != QpState::Error {
            self.faults.state().has_failed_receive = true;
            self.blame(Cause::Injected);
            core.fail_responder(self, status, QpEvent::Fatal);
        }
    }

    /// A CQ's or the device's other QPs follow in a sweep, since they cannot be locked from here.
    fn inject_fatal(&self, core: &mut Core, victim: Victim, queues: &[Queue]) {
        match victim {
            Victim::Device => return self.kill_device(core),
            Victim::Cq => {
                queues.iter().for_each(|&queue| self.queues.cq(queue).inject_error());
                self.blame(Cause::Injected);
                self.explain(Symptom::Event("IBV_EVENT_CQ_ERR"));
                self.faults.table.sweep_at(os::now());
            }
            Victim::Qp => {}
        }
        self.fail_by_fault(core, true);
    }

    /// Injects a fatal fault if the QP is in service and `picks` its site. Returns whether it did.
    pub(super) fn inject_fatal_if(
        &self,
        core: &mut Core,
        victim: Victim,
        picks: &dyn Fn(&Site) -> bool,
    ) -> bool {
        let picked = is_in_service(core) && picks(&self.faults.site(core));
        if picked {
            self.inject_fatal(core, victim, &BOTH_QUEUES);
        }
        picked
    }

    fn fail_by_fault(&self, core: &mut Core, raises_event: bool) {
        if is_in_service(core) {
            self.blame(Cause::Injected);
            if raises_event { self.fail_fatally(core) } else { core.fail(self) }
        }
    }

    pub(super) fn kill_device(&self, core: &mut Core) {
        self.faults.state().dies_at = None;
        self.faults.table.kill_device();
        self.fail_by_fault(core, false);
    }

    /// TCP has acknowledged the bytes, so an iWARP adapter that lies need only drop them.
    #[cold]
    pub(super) fn fault_swallows_segment(&self, core: &mut Core, begins: Option<bool>) -> bool {
        let has_lied = self.faults.state().dies_at.is_some();
        let lies = has_lied || (begins == Some(true) && self.faults.begins_to_lie(core));
        if lies && begins.is_none() {
            self.kill_device(core);
        }
        self.faults.plan(os::now());
        lies
    }

    /// Acts on a change of the device's faults.
    pub fn follow_faults(&self, core: &mut Core) {
        if self.faults.table.is_dead() {
            self.fail_by_fault(core, false);
        } else if BOTH_QUEUES.iter().any(|&queue| self.queues.cq(queue).has_injected_error()) {
            self.fail_by_fault(core, true);
        }
        self.faults.plan(os::now());
        if self.faults.are_engaged() {
            self.shut_out_peers();
        }
    }
}

fn is_in_service(core: &Core) -> bool {
    !matches!(core.state(), QpState::Reset | QpState::Error)
}
