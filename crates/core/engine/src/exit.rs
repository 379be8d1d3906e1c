//! What a device still owes when its process exits.

use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;

use crate::node::Node;
use crate::os;

const BATCH_PATIENCE: Duration = Duration::from_millis(250);

/// The devices of this process, in a list that takes no lock, which a fork could leave held.
static NODES: ArcSwapOption<Vec<Weak<Node>>> = ArcSwapOption::const_empty();

extern "C" fn settle_all() {
    for node in NODES.load_full().iter().flat_map(|all| all.iter()).filter_map(Weak::upgrade) {
        if !node.epoch.is_inherited() {
            // The keeper would send the responses that we owe on the wire, but it may end with us,
            // as in a container. The waits for links and QPs have a limit: the program may be
            // exiting from a signal handler that has interrupted a post or a poll.
            let limit = os::now() + BATCH_PATIENCE;
            node.wire.keeper.endpoints().iter().for_each(|endpoint| endpoint.await_batch(limit));
            node.wire.late_acks.flush_by(limit);
            // An iWARP QP is locked from carrying out an atomic until TCP has the response.
            if node.faults.were_used() || node.settings.is_iwarp() {
                node.qps.for_each(|qp| {
                    if qp.await_release(limit) {
                        qp.release_held();
                    }
                });
            }
            node.report_counters();
        }
    }
}

pub(crate) fn settle_at_exit(node: &Arc<Node>) {
    let with_node = |old: &Option<Arc<Vec<Weak<Node>>>>| {
        let live = old.iter().flat_map(|all| all.iter()).filter(|it| it.strong_count() > 0);
        Some(Arc::new(live.cloned().chain([Arc::downgrade(node)]).collect()))
    };
    if NODES.rcu(with_node).is_none() {
        // SAFETY: the handler is sound at any time, and this library is never unloaded.
        unsafe { libc::atexit(settle_all) };
    }
}
