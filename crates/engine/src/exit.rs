//! What a device still owes when its process exits.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwapOption;

use crate::node::Node;
use crate::qp::QpShared;

/// The devices of this process, in a list that takes no lock, which a fork could leave held.
struct Entry(Weak<Node>, Option<Arc<Entry>>);
static NODES: ArcSwapOption<Entry> = ArcSwapOption::const_empty();

extern "C" fn settle_all() {
    let first = NODES.load_full();
    let nodes = std::iter::successors(first.as_deref(), |entry| entry.1.as_deref());
    for node in nodes.filter_map(|entry| entry.0.upgrade()) {
        if !node.epoch.is_inherited() {
            node.wire.late_acks.flush();
            if node.faults.were_used() {
                node.qps.for_each(QpShared::release_held);
            }
            node.report_counters();
        }
    }
}

pub(crate) fn settle_at_exit(node: &Arc<Node>) {
    if NODES.rcu(|next| Some(Arc::new(Entry(Arc::downgrade(node), next.clone())))).is_none() {
        // SAFETY: the handler is sound at any time, and this library is never unloaded.
        unsafe { libc::atexit(settle_all) };
    }
}
