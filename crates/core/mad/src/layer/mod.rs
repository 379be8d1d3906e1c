//! The agents of one port, served as Linux serves them: requests go by class and method, responses
//! by transaction, and the layer retries, times out and speaks RMPP.

mod registration;
mod rmpp;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use softverbs_proto::time::Time;

pub use self::registration::Registration;
use self::rmpp::reason;
use crate::attributes::{self, header};
use crate::mad::{Class, Mad};
use crate::route::PERMISSIVE_LID;

/// The longest wait for an RMPP ACK.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a message may take to arrive, and how long its last ACK can be repeated afterwards.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(40);
const MAX_RECEIVING: usize = 256;
const MAX_PENDING: usize = 1 << 16;
/// An agent's id has as many bits as in Linux.
const ID_MASK: u32 = 0xff_ffff;

/// Names an agent, and is the top half of the transaction ids of that agent's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AgentId(u32);

/// The fields of a GRH, with the peer's GID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    pub gid: u128,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// A peer, as an agent sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub lid: u16,
    pub qpn: u32,
    pub sl: u8,
    /// Which of our own LIDs is used.
    pub path_bits: u8,
    pub pkey_index: u16,
    pub global: Option<GlobalRoute>,
}

/// How a message is to be sent.
#[derive(Clone, Debug, Default)]
pub struct Sending {
    pub to: Address,
    /// How long each attempt waits for a response. With zero, none is taken.
    pub timeout: Duration,
    pub retries: u32,
    /// Comes back in [`Output::TimedOut`].
    pub context: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Both kinds carry a sentence for the user.
    Invalid(&'static str),
    NoRoom(&'static str),
}

#[derive(Debug)]
pub enum Output {
    /// `qpn` is the QP that sends it.
    Transmit {
        qpn: u8,
        to: Address,
        mad: Box<Mad>,
    },
    Deliver {
        agent: AgentId,
        from: Address,
        message: Vec<u8>,
    },
    /// `header` is the common header of what was sent.
    TimedOut {
        agent: AgentId,
        context: Vec<u8>,
        header: Vec<u8>,
    },
}

/// A message that waits for ACKs or for its response.
struct Pending {
    agent: AgentId,
    qpn: u8,
    sending: Sending,
    mad: Mad,
    rmpp: Option<rmpp::Sender>,
    retries_left: u32,
    deadline: Time,
}

impl Pending {
    fn is_sending(&self) -> bool {
        self.rmpp.as_ref().is_some_and(|sender| !sender.is_done())
    }

    /// Whether `mad` comes from our peer, and goes the other way in the same transaction.
    fn is_answered_by(&self, from: &Address, mad: &Mad) -> bool {
        let lid = self.sending.to.lid;
        self.mad.transaction() == mad.transaction()
            && self.mad.class() == mad.class()
            && self.mad.is_response() != mad.is_response()
            && (mad.class() == Class::DIRECTED || lid == from.lid || lid == PERMISSIVE_LID)
    }

    /// Sends what may be sent, and starts the timer.
    fn transmit(&mut self, now: Time, outputs: &mut VecDeque<Output>) {
        let Sending { to, timeout, .. } = self.sending;
        let output = |mad| Output::Transmit { qpn: self.qpn, to, mad: Box::new(mad) };
        match &mut self.rmpp {
            Some(sender) => {
                outputs.extend(std::iter::from_fn(|| sender.next_segment()).map(output))
            }
            None => outputs.push_back(output(self.mad.clone())),
        }
        let is_capped = self.is_sending() && (timeout.is_zero() || timeout > ACK_TIMEOUT);
        self.deadline = now + if is_capped { ACK_TIMEOUT } else { timeout };
    }
}

/// A message of several segments that arrives, or that has just arrived.
struct Receiving {
    agent: AgentId,
    from: Address,
    first: Mad,
    receiver: rmpp::Receiver,
    deadline: Time,
}

pub struct Layer {
    agents: BTreeMap<AgentId, Registration>,
    last_id: u32,
    pending: Vec<Pending>,
    /// The oldest comes first.
    receiving: VecDeque<Receiving>,
    outputs: VecDeque<Output>,
}

impl Layer {
    /// The ids of its agents follow `seed`.
    pub fn new(seed: u32) -> Self {
        let (agents, pending, receiving, outputs) = Default::default();
        Self { agents, last_id: seed, pending, receiving, outputs }
    }

    pub fn register(&mut self, new: Registration) -> Result<AgentId, Refusal> {
        if let Some(reason) = new.mistake() {
            return Err(Refusal::Invalid(reason));
        } else if self
            .agents
            .values()
            .chain([&Registration::CONNECTION_MANAGER])
            .any(|it| it.overlaps(&new))
        {
            return Err(Refusal::Invalid("another agent on the port has one of these methods"));
        }
        loop {
            self.last_id = self.last_id.wrapping_add(1) & ID_MASK;
            let id = AgentId(self.last_id);
            if let Entry::Vacant(place) = self.agents.entry(id) {
                place.insert(new);
                return Ok(id);
            }
        }
    }

    /// The agent's pending messages are dropped, and no time-out is reported for them.
    pub fn unregister(&mut self, agent: AgentId) {
        self.agents.remove(&agent);
        self.pending.retain(|it| it.agent != agent);
        self.receiving.retain(|it| it.agent != agent);
    }

    /// A message may be longer than a MAD if the agent has RMPP and the message says that it is active.
    pub fn send(
        &mut self,
        agent: AgentId,
        message: &[u8],
        sending: Sending,
        now: Time,
    ) -> Result<(), Refusal> {
        let registration =
            self.agents.get(&agent).ok_or(Refusal::Invalid("there is no such agent"))?;
        let mut mad = Mad::padded(message);
        let is_segmented = registration.has_rmpp() && mad.is_rmpp_active();
        if message.len() < attributes::rmpp::LEN {
            return Err(Refusal::Invalid("a MAD has at least 36 bytes"));
        } else if message.len() > Mad::LEN && !is_segmented {
            return Err(Refusal::Invalid(
                "more than 256 bytes need an agent with RMPP, and its Active flag",
            ));
        } else if message.len() > rmpp::MAX_MESSAGE_LEN {
            return Err(Refusal::NoRoom("a message has at most 64 MiB"));
        } else if self.pending.len() >= MAX_PENDING {
            return Err(Refusal::NoRoom("too many MADs wait for their responses"));
        }
        if !mad.is_response() {
            let transaction = u64::from(agent.0) << 32 | mad.transaction() & u64::from(u32::MAX);
            header::TRANSACTION.set(&mut mad.0, transaction);
            // The response to an earlier use of the id must not pass for this one's.
            self.receiving
                .retain(|it| !it.receiver.is_done || it.first.transaction() != transaction);
        }
        let is_same = |it: &Pending| {
            (it.agent, it.mad.transaction(), it.mad.class(), it.mad.is_response())
                == (agent, mad.transaction(), mad.class(), mad.is_response())
                && (!mad.is_response() || it.sending.to.lid == sending.to.lid)
        };
        // An agent that does its own RMPP sends many MADs in one transaction.
        if (is_segmented || !mad.is_rmpp_active()) && self.pending.iter().any(is_same) {
            return Err(Refusal::Invalid(
                "a MAD with this transaction id still waits for its response",
            ));
        }
        let mut pending = Pending {
            agent,
            qpn: registration.qpn,
            rmpp: is_segmented.then(|| rmpp::Sender::new(mad.clone(), message)),
            retries_left: sending.retries,
            deadline: now,
            sending,
            mad,
        };
        pending.transmit(now, &mut self.outputs);
        if is_segmented || !pending.sending.timeout.is_zero() {
            self.pending.push(pending);
        }
        Ok(())
    }

    fn agent_for(&self, mad: &Mad) -> Option<(AgentId, Registration)> {
        let found = match mad.is_response() {
            _ if mad.base_version() != Mad::BASE_VERSION => None,
            true => self.agents.get_key_value(&AgentId((mad.transaction() >> 32) as u32)),
            false => self.agents.iter().find(|(_, registration)| registration.takes(mad)),
        };
        found.map(|(&id, &registration)| (id, registration))
    }

    /// Takes a MAD that has arrived. Returns `false` if it is a request that no agent wants.
    pub fn receive(&mut self, from: Address, mad: &Mad, now: Time) -> bool {
        let awaiting = self.pending.iter().position(|it| it.is_answered_by(&from, mad));
        let kind = mad.is_rmpp_active().then(|| rmpp::kind(mad));
        if let (Some(index), Some(Ok(kind @ (rmpp::ACK | rmpp::STOP | rmpp::ABORT)))) =
            (awaiting, kind)
            && self.pending[index].is_sending()
        {
            self.take_control(index, kind, mad, now);
            return true;
        }
        // A response of a built-in agent keeps the version of the request that it refuses.
        let asker = awaiting.filter(|_| mad.is_response()).map(|index| self.pending[index].agent);
        let asker = asker.and_then(|id| Some((id, *self.agents.get(&id)?)));
        let Some((agent, registration)) = asker.or_else(|| self.agent_for(mad)) else {
            return mad.is_response();
        };
        let is_awaited = !mad.is_response() || awaiting.is_some();
        let message = match kind {
            Some(kind) if registration.has_rmpp() => {
                self.take_segment((agent, from), kind, mad, is_awaited, now)
            }
            _ => (is_awaited || kind.is_some()).then(|| mad.0.to_vec()),
        };
        if let Some(message) = message {
            if let Some(index) = awaiting.filter(|_| mad.is_response()) {
                self.pending.remove(index);
            }
            self.outputs.push_back(Output::Deliver { agent, from, message });
        }
        true
    }

    fn reply(&mut self, to: Address, mad: Mad) {
        self.outputs.push_back(Output::Transmit { qpn: 1, to, mad: Box::new(mad) });
    }

    /// Takes an RMPP ACK, STOP or ABORT for the pending message at `index`.
    fn take_control(&mut self, index: usize, kind: u8, mad: &Mad, now: Time) {
        let pending = &mut self.pending[index];
        let (to, awaits_response) = (pending.sending.to, !pending.sending.timeout.is_zero());
        let Some(sender) = pending.rmpp.as_mut().filter(|_| kind == rmpp::ACK) else {
            self.pending.remove(index);
            return;
        };
        match sender.take_ack(mad) {
            Err(reason) => {
                self.pending.remove(index);
                self.reply(to, rmpp::refusal(mad, reason));
            }
            Ok(_) if sender.is_done() && !awaits_response => drop(self.pending.remove(index)),
            Ok(is_news) => {
                let change = sender.is_done().then(|| sender.change_of_direction());
                let deadline = pending.deadline;
                pending.transmit(now, &mut self.outputs);
                if is_news {
                    pending.retries_left = pending.sending.retries;
                } else {
                    pending.deadline = deadline;
                }
                change.into_iter().for_each(|mad| self.reply(to, mad));
            }
        }
    }

    /// Returns the message if this segment completes it.
    fn take_segment(
        &mut self,
        (agent, from): (AgentId, Address),
        kind: Result<u8, u8>,
        mad: &Mad,
        is_awaited: bool,
        now: Time,
    ) -> Option<Vec<u8>> {
        let key = |from: &Address, mad: &Mad| {
            (from.lid, from.qpn, mad.transaction(), mad.class(), mad.method())
        };
        let is_same =
            |it: &Receiving| it.agent == agent && key(&it.from, &it.first) == key(&from, mad);
        let found = self.receiving.iter().position(is_same);
        let index = match (kind, found) {
            (Ok(rmpp::DATA), Some(index)) => index,
            (Ok(rmpp::DATA), None) if is_awaited && attributes::rmpp::IS_FIRST.get(&mad.0) != 0 => {
                if self.receiving.len() >= MAX_RECEIVING {
                    let oldest = self.receiving.iter().position(|it| it.receiver.is_done);
                    self.receiving.remove(oldest.unwrap_or(0));
                }
                let (first, deadline) = (mad.clone(), now + TRANSFER_TIMEOUT);
                let receiver = rmpp::Receiver::default();
                self.receiving.push_back(Receiving { agent, from, first, receiver, deadline });
                self.receiving.len() - 1
            }
            (Ok(rmpp::DATA | rmpp::ACK), _) => return None,
            (ending, found) => {
                found.and_then(|index| self.receiving.remove(index));
                ending.err().into_iter().for_each(|it| self.reply(from, rmpp::refusal(mad, it)));
                return None;
            }
        };
        if self.receiving.iter().map(|it| it.receiver.len()).sum::<usize>() > rmpp::MAX_MESSAGE_LEN
        {
            self.receiving.remove(index);
            self.reply(from, rmpp::refusal(mad, reason::RESOURCES));
            return None;
        }
        let rmpp::Step { ack, message } = self.receiving[index].receiver.take(mad);
        ack.into_iter().for_each(|ack| self.reply(from, ack));
        message
    }

    /// When to call [`Self::on_timer`].
    pub fn deadline(&self) -> Option<Time> {
        let receiving = self.receiving.front().map(|it| it.deadline);
        self.pending.iter().map(|it| it.deadline).chain(receiving).min()
    }

    pub fn on_timer(&mut self, now: Time) {
        while let Some(late) = self.receiving.pop_front_if(|it| it.deadline <= now) {
            if !late.receiver.is_done {
                self.reply(late.from, rmpp::refusal(&late.first, reason::TOO_LONG));
            }
        }
        self.pending.retain_mut(|pending| {
            if pending.deadline > now {
                return true;
            } else if let Some(left) = pending.retries_left.checked_sub(1) {
                pending.retries_left = left;
                pending.rmpp.iter_mut().for_each(rmpp::Sender::go_back);
                pending.transmit(now, &mut self.outputs);
                return true;
            }
            self.outputs.push_back(Output::TimedOut {
                agent: pending.agent,
                context: std::mem::take(&mut pending.sending.context),
                header: pending.mad.0[..header::LEN].to_vec(),
            });
            false
        });
    }

    pub fn next_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }
}
