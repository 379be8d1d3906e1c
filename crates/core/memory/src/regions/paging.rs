//! Advice on regions that are paged on demand.

use rustix::io::Errno;
use rustix::mm::{self, madvise};
use softverbs_proto::verbs::{Access, KeyError, PdId, Place, Sge};
use softverbs_report::Result;

use super::MemoryTable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Bring the pages in for reading.
    Prefetch,
    PrefetchWrite,
    /// Tell the device of the pages that are there. It always knows of them.
    PrefetchPresent,
}

impl MemoryTable {
    /// Acts on `advice` for a range of a region with [`Access::ON_DEMAND`].
    pub fn advise(&self, pd: PdId, advice: Advice, range: &Sge) -> Result<()> {
        let (writes, populate) = match advice {
            Advice::Prefetch => (Access::empty(), Some(mm::Advice::LinuxPopulateRead)),
            Advice::PrefetchWrite => (Access::LOCAL_WRITE, Some(mm::Advice::LinuxPopulateWrite)),
            Advice::PrefetchPresent => (Access::empty(), None),
        };
        let needs = Access::ON_DEMAND | writes;
        let place = Place { pd, key: range.lkey, addr: range.addr, needs };
        let start = self.keys.hold(&place, range.len.into())?.start;
        let Some(populate) = populate.filter(|_| range.len > 0) else { return Ok(()) };
        let lead = start.addr() % rustix::param::page_size();
        // SAFETY: populating pages changes no byte of them.
        match unsafe {
            madvise(start.wrapping_sub(lead).cast(), lead + range.len as usize, populate)
        } {
            Err(Errno::NOMEM | Errno::FAULT) => Err(KeyError::Unmapped.into()),
            // Before Linux 5.14 there is no such advice, and the pages come when they are used.
            _ => Ok(()),
        }
    }
}
