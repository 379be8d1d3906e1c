//! QP numbers, and finding a QP by its number without a lock.

use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::{ArcSwapOption, Guard};
use softverbs_config::fault::Victim;
use softverbs_os::{self as os, lock};
use softverbs_port::mad::control_qpn;
use softverbs_proto::cm::Slot;
use softverbs_report::{Error, Result};
use softverbs_wire::Qpn;

use super::context::QpContext;
use softverbs_diagnostics::fault::{FaultTargets, Site};

type Page = [ArcSwapOption<QpContext>; 256];

/// A QP number is its owner's slot and 16 unpredictable bits, which index this table.
pub struct QpTable {
    pages: [OnceLock<Box<Page>>; 256],
    count: Mutex<u32>,
}

impl QpTable {
    pub(crate) fn new() -> Self {
        Self { pages: [const { OnceLock::new() }; 256], count: Mutex::new(0) }
    }

    #[inline]
    pub fn get(&self, qpn: Qpn) -> Option<Found> {
        let [.., page, entry] = qpn.get().to_be_bytes();
        let found = self.pages[usize::from(page)].get()?[usize::from(entry)].load();
        found.as_ref().is_some_and(|qp| qp.host.qpn == qpn).then_some(Found(found))
    }

    /// Visits every QP that was in the table before the call and still is.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&QpContext)) {
        self.starting_at(0).for_each(|qp| visit(&qp));
    }

    /// The QPs whose numbers' low bits are `from` or more, in that order.
    pub(crate) fn starting_at(&self, from: u16) -> impl Iterator<Item = Arc<QpContext>> {
        let pages = self.pages[usize::from(from >> 8)..].iter().filter_map(OnceLock::get);
        let qps = pages.flat_map(|page| page.iter()).filter_map(ArcSwapOption::load_full);
        qps.skip_while(move |qp| (qp.host.qpn.get() as u16) < from)
    }

    pub(crate) fn len(&self) -> u32 {
        *lock(&self.count)
    }

    pub(crate) fn insert(
        &self,
        slot: Slot,
        max: u32,
        make: impl FnOnce(Qpn) -> Result<Arc<QpContext>>,
    ) -> Result<Arc<QpContext>> {
        let mut count = lock(&self.count);
        if *count == max {
            return Err(Error::Exhausted { what: "QPs", max });
        }
        loop {
            let qpn = slot.qpn(os::random() as u16);
            let entry = self.entry(qpn);
            if entry.load().is_none() && qpn != control_qpn(slot) {
                let qp = make(qpn)?;
                *count += 1;
                entry.store(Some(Arc::clone(&qp)));
                return Ok(qp);
            }
        }
    }

    pub(crate) fn remove(&self, qpn: Qpn) {
        let mut count = lock(&self.count);
        self.entry(qpn).store(None);
        *count -= 1;
    }

    fn entry(&self, qpn: Qpn) -> &ArcSwapOption<QpContext> {
        let [.., page, entry] = qpn.get().to_be_bytes();
        let empty = || Box::new([const { ArcSwapOption::const_empty() }; 256]);
        &self.pages[usize::from(page)].get_or_init(empty)[usize::from(entry)]
    }
}

impl FaultTargets for QpTable {
    fn inject_fatal(&self, victim: Victim, picks: &dyn Fn(&Site) -> bool) -> bool {
        let inject =
            |qp: Arc<QpContext>| qp.enter(|core| qp.host.inject_fatal_if(core, victim, picks));
        self.starting_at(0).fold(false, |any, qp| inject(qp) | any)
    }

    fn follow_faults(&self) {
        self.for_each(|qp| qp.enter(|core| qp.host.follow_faults(core)));
    }

    fn release_delayed(&self) {
        self.for_each(QpContext::release_delayed);
    }
}

/// A QP that was in the table a moment ago.
pub struct Found(Guard<Option<Arc<QpContext>>>);

impl std::ops::Deref for Found {
    type Target = Arc<QpContext>;

    #[inline]
    fn deref(&self) -> &Arc<QpContext> {
        self.0.as_ref().expect("checked by QpTable::get")
    }
}
