//! How many objects of each kind a device has, against its limits.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use softverbs_config::limits::Limits;
use softverbs_proto::verbs::PdId;
use softverbs_report::{Error, Result};

/// Counts the objects of one kind against their limit.
#[derive(Debug)]
pub(crate) struct Quota {
    what: &'static str,
    max: u32,
    used: AtomicU32,
}

/// One object's share of a [`Quota`].
#[derive(Debug)]
pub(crate) struct Share(Arc<Quota>);

impl Quota {
    fn new(what: &'static str, max: u32) -> Arc<Self> {
        Arc::new(Self { what, max, used: AtomicU32::new(0) })
    }

    pub fn take(self: &Arc<Self>) -> Result<Share> {
        if self.max == 0 {
            return Err(Error::Absent(self.what));
        }
        match self.used.fetch_update(Relaxed, Relaxed, |used| (used < self.max).then_some(used + 1))
        {
            Ok(_) => Ok(Share(Arc::clone(self))),
            Err(_) => Err(Error::Exhausted { what: self.what, max: self.max }),
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Quotas {
    pub cqs: Arc<Quota>,
    pub srqs: Arc<Quota>,
    pub mrs: Arc<Quota>,
    pub mws: Arc<Quota>,
    pub ahs: Arc<Quota>,
    /// The ids that were given back, and how many were ever given out.
    pub pd_ids: Mutex<(Vec<PdId>, u32)>,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        Self {
            cqs: Quota::new("CQs", limits.max_cq),
            srqs: Quota::new("SRQs", limits.max_srq),
            mrs: Quota::new("memory regions", limits.max_mr),
            mws: Quota::new("memory windows", limits.max_mw),
            ahs: Quota::new("address handles", limits.max_ah),
            pd_ids: Mutex::default(),
        }
    }
}
