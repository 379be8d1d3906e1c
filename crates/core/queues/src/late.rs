//! `--shake`: the completions and events of a CQ that are yet to show.

use std::fmt;

use softverbs_os::{self as os, reactor::Timer};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Completion, Opcode};

use crate::dice::{Dice, mix};

pub(crate) struct Late {
    dice: Dice,
    timer: Timer,
    /// Each with its position among all that the CQ has had.
    pub completions: Vec<(u64, Completion)>,
    completions_due: Option<Time>,
    pub events: u32,
    events_due: Option<Time>,
}

impl Late {
    pub fn new(dice: Dice, timer: Timer) -> Self {
        let (completions, completions_due, events, events_due) = Default::default();
        Self { dice, timer, completions, completions_due, events, events_due }
    }

    /// Takes a completion, and returns whether it is to wait. It joins any that are waiting.
    pub fn holds(&mut self, position: u64, completion: &Completion) -> bool {
        self.completions.push((position, *completion));
        if self.completions_due.is_none() {
            self.completions_due = self.dice.delay().map(|delay| os::now() + delay);
            self.set_timer();
        }
        self.completions_due.is_some()
    }

    /// Returns whether an event is to follow its completion only later, and then keeps it.
    pub fn holds_event(&mut self) -> bool {
        if self.events_due.is_none() {
            self.events_due = self.dice.delay().map(|delay| os::now() + delay);
            self.set_timer();
        }
        self.events += u32::from(self.events_due.is_some());
        self.events_due.is_some()
    }

    /// Only the completions of one work queue keep their order (IBTA 10.8.5).
    pub fn take_burst(&mut self) -> Vec<(u64, Completion)> {
        let (mut burst, salt) = (std::mem::take(&mut self.completions), self.dice.roll());
        self.completions_due = None;
        let queue_of = |it: &Completion| {
            (it.qp, matches!(it.opcode, Opcode::Receive | Opcode::ReceiveWriteImmediate))
        };
        // A queue is ranked by its first position, since QP numbers differ from run to run.
        let mut ranks = std::collections::HashMap::new();
        burst.sort_by_cached_key(|(at, it)| *ranks.entry(queue_of(it)).or_insert(mix(salt ^ at)));
        // A poll frees the slots of send queues up to its position, which must therefore never fall.
        let mut highest = 0;
        for (position, _) in &mut burst {
            highest = highest.max(*position);
            *position = highest;
        }
        burst
    }

    /// Returns whether the completions are due, and takes the events that are.
    pub fn expire(&mut self) -> (bool, u32) {
        let now = os::now();
        let are_due = self.completions_due.take_if(|due| *due <= now).is_some();
        let events = self.events_due.take_if(|due| *due <= now);
        self.set_timer();
        (are_due, events.map_or(0, |_| std::mem::take(&mut self.events)))
    }

    fn set_timer(&self) {
        if let Some(due) = self.completions_due.into_iter().chain(self.events_due).min() {
            self.timer.restart(due);
        }
    }
}

impl fmt::Debug for Late {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} completions and {} events", self.completions.len(), self.events)
    }
}
