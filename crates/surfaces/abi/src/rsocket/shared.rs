//! What the rsockets of a process share, which goes with the last of them.

use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwapOption;
use softverbs_engine::Epoch;
use softverbs_os::lock;
use softverbs_rsocket::Stack;

use super::sleep::Alarm;
use crate::errno::Result;

/// No lock: a fork could leave it held.
static CURRENT: ArcSwapOption<(Epoch, Weak<Shared>)> = ArcSwapOption::const_empty();

#[derive(Default)]
pub(super) struct Shared {
    stack: Mutex<Option<Arc<Stack>>>,
    /// Those in which no thread sleeps.
    alarms: Mutex<Vec<Alarm>>,
}

fn upgrade(entry: &Option<Arc<(Epoch, Weak<Shared>)>>) -> Option<Arc<Shared>> {
    entry.as_ref().filter(|entry| !entry.0.is_inherited())?.1.upgrade()
}

impl Shared {
    pub fn current() -> Option<Arc<Self>> {
        upgrade(&CURRENT.load())
    }

    pub fn get_or_make() -> Arc<Self> {
        let new = Arc::default();
        loop {
            let old = CURRENT.load_full();
            if let Some(shared) = upgrade(&old) {
                return shared;
            }
            CURRENT
                .compare_and_swap(&old, Some(Arc::new((Epoch::current(), Arc::downgrade(&new)))));
        }
    }

    pub fn stack(&self) -> Result<Arc<Stack>> {
        match &mut *lock(&self.stack) {
            Some(stack) => Ok(Arc::clone(stack)),
            none => Ok(Arc::clone(none.insert(Stack::new(&softverbs_engine::devices::first()?)?))),
        }
    }

    pub fn take_alarm(&self) -> Option<Alarm> {
        lock(&self.alarms).pop()
    }

    pub fn keep_alarm(&self, alarm: Alarm) {
        lock(&self.alarms).push(alarm);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Otherwise its thread could have the last reference, and let go after `rclose` returns.
        lock(&self.stack).iter().for_each(|stack| stack.stop());
    }
}
