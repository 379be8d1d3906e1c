//! QP numbers, and finding a QP by its number without a lock.

use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::{ArcSwapOption, Guard};
use softverbs_wire::Qpn;

use super::QpShared;
use crate::os::{self, lock};
use crate::shm::Slot;
use crate::{Error, Result};

type Page = [ArcSwapOption<QpShared>; 256];

/// A QP number is its owner's slot and 16 unpredictable bits, which index this table.
pub(crate) struct QpTable {
    pages: [OnceLock<Box<Page>>; 256],
    count: Mutex<u32>,
}

impl QpTable {
    pub fn new() -> Self {
        Self { pages: [const { OnceLock::new() }; 256], count: Mutex::new(0) }
    }

    #[inline]
    pub fn get(&self, qpn: Qpn) -> Option<Found> {
        let [.., page, entry] = qpn.get().to_be_bytes();
        let found = self.pages[usize::from(page)].get()?[usize::from(entry)].load();
        found.as_ref().is_some_and(|qp| qp.qpn == qpn).then_some(Found(found))
    }

    /// Visits every QP that was in the table before the call and still is.
    pub fn for_each(&self, mut visit: impl FnMut(&QpShared)) {
        self.starting_at(0).for_each(|qp| visit(&qp));
    }

    /// The QPs whose numbers' low bits are `from` or more, in that order.
    pub fn starting_at(&self, from: u16) -> impl Iterator<Item = Arc<QpShared>> {
        let pages = self.pages[usize::from(from >> 8)..].iter().filter_map(OnceLock::get);
        let qps = pages.flat_map(|page| page.iter()).filter_map(ArcSwapOption::load_full);
        qps.skip_while(move |qp| (qp.qpn.get() as u16) < from)
    }

    pub fn len(&self) -> u32 {
        *lock(&self.count)
    }

    pub(super) fn insert(
        &self,
        slot: Slot,
        max: u32,
        make: impl FnOnce(Qpn) -> Result<Arc<QpShared>>,
    ) -> Result<Arc<QpShared>> {
        let mut count = lock(&self.count);
        if *count == max {
            return Err(Error::Exhausted { what: "QPs", max });
        }
        loop {
            let qpn = slot.qpn(os::random() as u16);
            let entry = self.entry(qpn);
            if entry.load().is_none() {
                let qp = make(qpn)?;
                *count += 1;
                entry.store(Some(Arc::clone(&qp)));
                return Ok(qp);
            }
        }
    }

    pub(super) fn remove(&self, qpn: Qpn) {
        let mut count = lock(&self.count);
        self.entry(qpn).store(None);
        *count -= 1;
    }

    fn entry(&self, qpn: Qpn) -> &ArcSwapOption<QpShared> {
        let [.., page, entry] = qpn.get().to_be_bytes();
        let empty = || Box::new([const { ArcSwapOption::const_empty() }; 256]);
        &self.pages[usize::from(page)].get_or_init(empty)[usize::from(entry)]
    }
}

/// A QP that was in the table a moment ago.
pub(crate) struct Found(Guard<Option<Arc<QpShared>>>);

impl std::ops::Deref for Found {
    type Target = QpShared;

    #[inline]
    fn deref(&self) -> &QpShared {
        self.0.as_ref().expect("checked by QpTable::get")
    }
}
