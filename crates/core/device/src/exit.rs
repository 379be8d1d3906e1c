//! What a device still owes when its process exits.

use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use softverbs_os as os;

use crate::management::Management;

const LOCK_TIMEOUT: Duration = Duration::from_millis(250);

/// The devices of this process, in a list that takes no lock, which a fork could leave held.
static DEVICES: ArcSwapOption<Vec<Weak<Management>>> = ArcSwapOption::const_empty();

extern "C" fn settle_all() {
    for device in DEVICES.load_full().iter().flat_map(|all| all.iter()).filter_map(Weak::upgrade) {
        if !device.env().epoch.is_inherited() {
            // The keeper would send the responses that we owe on the wire, but it may end with us,
            // as in a container. The waits for links and QPs have a limit: the program may be
            // exiting from a signal handler that has interrupted a post or a poll.
            let limit = os::now() + LOCK_TIMEOUT;
            device.links.wire().inspect(|wire| wire.send_owed_responses(limit));
            // An iWARP QP is locked from carrying out an atomic until TCP has the response.
            if device.faults.were_used() || device.env().settings.is_iwarp() {
                device.qps.for_each(|qp| {
                    if qp.await_release(limit) {
                        qp.release_delayed();
                    }
                });
            }
            device.report_counters();
        }
    }
}

pub(crate) fn settle_at_exit(device: &Arc<Management>) {
    let with_device = |old: &Option<Arc<Vec<Weak<Management>>>>| {
        let live = old.iter().flat_map(|all| all.iter()).filter(|it| it.strong_count() > 0);
        Some(Arc::new(live.cloned().chain([Arc::downgrade(device)]).collect()))
    };
    if DEVICES.rcu(with_device).is_none() {
        // SAFETY: the handler is sound at any time, and this library is never unloaded.
        unsafe { libc::atexit(settle_all) };
    }
}
