//! Which of a session's tasks starts next. Each unit has a task set of its own (SAM-5 8).

use std::collections::VecDeque;

use crate::Tag;
use crate::scsi::Class;

/// How many tasks of one lane run at once.
pub const TASKS_PER_LANE: usize = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Attribute {
    #[default]
    Simple,
    Ordered,
    HeadOfQueue,
}

/// The tasks that stall together: a frozen file system stops one unit's changes, but not its reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    /// `None` stands for every LUN that the target lacks.
    pub unit: Option<usize>,
    pub class: Class,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub tag: Tag,
    pub lane: Lane,
    pub attribute: Attribute,
}

#[derive(Clone, Default)]
struct TaskSet {
    /// How many tasks of each class are running.
    running: [usize; Class::COUNT],
    /// How many of them are not simple, so that simple ones wait for them.
    barriers: usize,
}

pub struct Schedule {
    waiting: VecDeque<Entry>,
    sets: Vec<TaskSet>,
}

fn set_of(entry: &Entry) -> usize {
    entry.lane.unit.map_or(0, |unit| unit + 1)
}

impl Schedule {
    pub fn new(units: usize) -> Self {
        Self { waiting: VecDeque::new(), sets: vec![TaskSet::default(); units + 1] }
    }

    pub fn add(&mut self, entry: Entry) {
        match entry.attribute {
            Attribute::HeadOfQueue => self.waiting.push_front(entry),
            _ => self.waiting.push_back(entry),
        }
    }

    /// The place of the first task that may start (SAM-5 8.6) and has its in-band data.
    pub fn next(&self, has_data: impl Fn(Tag) -> bool) -> Option<usize> {
        // The sets in which a task has been passed over, and those in which it was not simple.
        let (mut passed, mut barred) = (Vec::new(), Vec::new());
        self.waiting.iter().position(|entry| {
            let (index, is_simple) = (set_of(entry), entry.attribute == Attribute::Simple);
            let set = &self.sets[index];
            let is_enabled = match entry.attribute {
                Attribute::HeadOfQueue => true,
                Attribute::Simple => set.barriers == 0 && !barred.contains(&index),
                Attribute::Ordered => set.running == [0; Class::COUNT] && !passed.contains(&index),
            };
            let has_room = set.running[entry.lane.class as usize] < TASKS_PER_LANE;
            if is_enabled && has_room && has_data(entry.tag) {
                return true;
            }
            if !passed.contains(&index) {
                passed.push(index);
            }
            if !is_simple && !barred.contains(&index) {
                barred.push(index);
            }
            false
        })
    }

    /// Takes the task at a place that [`Self::next`] has given.
    pub fn start(&mut self, place: usize) -> Option<Tag> {
        let entry = self.waiting.remove(place)?;
        let set = &mut self.sets[set_of(&entry)];
        set.running[entry.lane.class as usize] += 1;
        set.barriers += usize::from(entry.attribute != Attribute::Simple);
        Some(entry.tag)
    }

    /// Notes the end of a task that has started.
    pub fn end(&mut self, entry: &Entry) {
        let set = &mut self.sets[set_of(entry)];
        set.running[entry.lane.class as usize] -= 1;
        set.barriers -= usize::from(entry.attribute != Attribute::Simple);
    }

    /// Forgets the waiting tasks that `is_kept` does not pick.
    pub fn retain(&mut self, is_kept: impl Fn(Tag) -> bool) {
        self.waiting.retain(|entry| is_kept(entry.tag));
    }
}
