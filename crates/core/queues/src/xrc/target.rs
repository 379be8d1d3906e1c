//! The SRQ that a receive QP is acting for, in this process or another.

use std::sync::{Arc, Mutex, Weak};

use softverbs_os::lock;
use softverbs_proto::verbs::{Completion, KeyError, Memory, PdId, Place, QpEvent, Receive};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::AtomicOp;
use softverbs_wire::{Key, Srqn};

use super::calls::{Answer, Call, foreign_pd, srq_of};
use super::domain::{XrcDomain, XrcSrq};
use super::member::{LateAnswer, Member, NoAnswer};
use super::opened::{Observer, Observers};

#[derive(Clone)]
enum Selected {
    Own(XrcSrq),
    Foreign(Srqn),
}

/// A request whose call gets no answer in time is refused for now, and its requester sends it again.
#[derive(Default)]
struct Delay {
    /// The member that has left the latest call unanswered.
    member: Option<Arc<Member>>,
    /// The latest request has been refused so.
    expects_repeat: bool,
    late: LateAnswer,
}

/// A receive QP's domain. As [`Memory`], it reaches that of the other members.
pub struct XrcTarget {
    domain: Arc<XrcDomain>,
    selected: Mutex<Option<Selected>>,
    delay: Mutex<Delay>,
    observers: Observers,
}

impl XrcTarget {
    pub fn new(domain: &Arc<XrcDomain>) -> Box<Self> {
        let (selected, delay, observers) = Default::default();
        Box::new(Self { domain: Arc::clone(domain), selected, delay, observers })
    }

    /// Whether `pd` stands for that of an SRQ in another process.
    #[inline(always)]
    pub fn is_foreign(pd: PdId) -> bool {
        srq_of(pd).is_some()
    }

    /// A request begins. Returns the SRQ's PD. If there is no such SRQ, the last one stays selected,
    /// since the QP may still hold a receive of it.
    pub(crate) fn select(&self, srq: Srqn) -> Option<PdId> {
        let mut delay = lock(&self.delay);
        delay.member = None;
        if !std::mem::take(&mut delay.expects_repeat) && Self::has_call(&delay.late) {
            delay.late = LateAnswer::default();
        }
        drop(delay);
        let (pd, selected) = match self.domain.contents.srq(srq) {
            Some(own) => (own.pd, Selected::Own(own)),
            None if self.call(srq, &Call::Find(srq)) == Ok(Answer::Done) => {
                (foreign_pd(srq), Selected::Foreign(srq))
            }
            None => return None,
        };
        *lock(&self.selected) = Some(selected);
        Some(pd)
    }

    /// Whether a member has left an answer there, or is going to.
    fn has_call(late: &LateAnswer) -> bool {
        Arc::strong_count(late) > 1 || lock(late).is_some()
    }

    pub(crate) fn take_receive(&self, into: &mut Receive) -> bool {
        match self.selected() {
            Some(Selected::Own(srq)) => srq.receives.take(into),
            Some(Selected::Foreign(srq)) => {
                let answer = self.call(srq, &Call::TakeReceive(srq));
                let Ok(Answer::Receive { wr_id, sges }) = answer else { return false };
                *into = Receive::new(wr_id, foreign_pd(srq), sges);
                true
            }
            None => false,
        }
    }

    /// Returns whether the SRQ's CQ has had room.
    pub(crate) fn complete(&self, &completion: &Completion) -> bool {
        match self.selected() {
            Some(Selected::Own(srq)) => srq.cq.push(&completion).is_some(),
            Some(Selected::Foreign(srq)) => {
                // It is on its way even if the answer is late, so no request is to be repeated.
                let call = Call::Complete { srq, completion };
                let send = |owner: Arc<Member>| owner.call(&call, &lock(&self.delay).late);
                !matches!(self.domain.owner_of(srq).map(send), Some(Ok(Answer::Failed(_))))
            }
            None => false,
        }
    }

    /// That of the selected SRQ's CQ, if it is in this process.
    pub(crate) fn capacity(&self) -> Option<u32> {
        if let Selected::Own(srq) = self.selected()? { Some(srq.cq.capacity()) } else { None }
    }

    /// Whether the latest call has failed only because its member has yet to answer.
    pub fn was_held_up(&self) -> bool {
        lock(&self.delay).member.is_some()
    }

    /// Whether that member has still not answered.
    pub fn is_held_up(&self) -> bool {
        lock(&self.delay).member.as_ref().is_some_and(|member| member.is_behind())
    }

    /// The QP has been reset, so no request will come again.
    pub fn reset(&self) {
        *lock(&self.delay) = Delay::default();
    }

    /// See [`ReceiveQp::observe`](super::ReceiveQp::observe).
    pub fn observe(&self, observer: Weak<Observer>) {
        self.observers.add(observer);
    }

    pub(crate) fn raise(&self, event: QpEvent) {
        self.observers.tell(event);
    }

    fn selected(&self) -> Option<Selected> {
        lock(&self.selected).clone()
    }

    fn call(&self, srq: Srqn, call: &Call) -> Result<Answer, NoAnswer> {
        let (owner, mut delay) = (self.domain.owner_of(srq), lock(&self.delay));
        let answer = owner.as_ref().map_or(Err(NoAnswer::Gone), |it| it.call(call, &delay.late));
        delay.member = owner.filter(|_| answer == Err(NoAnswer::Yet));
        // A Read's response is tried again without its request.
        delay.expects_repeat |= delay.member.is_some() && !matches!(call, Call::Read { .. });
        answer
    }

    fn access(&self, pd: PdId, call: &Call) -> Result<Answer, KeyError> {
        match self.call(srq_of(pd).ok_or(KeyError::Domain)?, call) {
            Ok(Answer::Refused(error)) => Err(error),
            // The program may have seen the data, and ended at once.
            Err(NoAnswer::Interrupted) if matches!(call, Call::Write { .. }) => Ok(Answer::Done),
            Ok(Answer::Absent) | Err(_) => Err(KeyError::Unknown),
            Ok(answer) => Ok(answer),
        }
    }
}

impl Memory for XrcTarget {
    fn check(&self, &place: &Place, len: u64) -> Result<(), KeyError> {
        self.access(place.pd, &Call::Check { place, len }).map(drop)
    }

    fn read(&self, &place: &Place, mut into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        match self.access(place.pd, &Call::Read { place, len: into.len() as u32 })? {
            Answer::Data(data) if data.len() == into.len() => into.copy_from(&data),
            _ => return Err(KeyError::Unknown),
        }
        Ok(())
    }

    fn write(&self, &place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        self.access(place.pd, &Call::Write { place, data: data.to_vec() }).map(drop)
    }

    fn atomic(&self, &place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        match self.access(place.pd, &Call::Atomic { place, op })? {
            Answer::Word(old) => Ok(old),
            _ => Err(KeyError::Unknown),
        }
    }

    fn invalidate(&self, pd: PdId, key: Key) -> Result<(), KeyError> {
        self.access(pd, &Call::Invalidate { pd, key }).map(drop)
    }
}
