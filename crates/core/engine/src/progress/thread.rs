//! The progress thread's loop.

use std::time::Duration;

use super::pacing::{Naps, Spins};
// By way of the parent, so that the models can supply their own.
use super::{Node, os};

const NAP: Duration = Duration::from_millis(1);
/// How long to spin after the last packet.
const SPIN: Duration = Duration::from_micros(40);
/// How long to go on with packets before seeing to timers and sockets.
const TURN: Duration = Duration::from_micros(500);
/// A spin that finds this many batches has met a stream, and not just one stray answer.
const STREAM_BATCHES: u32 = 3;

pub(crate) fn run(node: &Node) {
    let (mut naps, mut spins) = (Naps::default(), Spins::default());
    let (mut counting_since, mut napping) = (os::now(), false);
    while !node.is_closed() {
        node.deliver_mads();
        let now = os::now();
        let count_is_in = now - counting_since >= NAP;
        // A socket or timer may cut a nap short, too soon to tell whether the program polls.
        if napping && !count_is_in && node.attention.is_attended() {
            node.poll_links();
            node.reactor.wait(Some(NAP));
            continue;
        }
        let polling = node.attention.is_polling();
        napping = polling && naps.allowed(now);
        if napping || count_is_in {
            node.attention.restart_count();
            counting_since = now;
        }
        let timeout = if napping {
            node.attention.set_attended(true);
            node.disarm_links();
            naps.taken();
            Some(NAP)
        } else {
            // A program that has gone to sleep armed the links first, so nothing was stranded.
            let was_deaf = node.attention.is_attended();
            let found_work = node.poll_links();
            naps.ended(now, found_work && was_deaf);
            let streaming = found_work
                && !polling
                && os::sched::may_spin()
                && spins.allowed()
                && spin(node, &mut spins);
            if streaming || !arm(node) { Some(Duration::ZERO) } else { None }
        };
        node.deliver_mads();
        node.follow_user();
        node.reactor.wait(timeout);
    }
}

/// Returns `false` if work arrived before the links were armed.
fn arm(node: &Node) -> bool {
    node.attention.set_attended(false);
    node.arm_links()
}

/// Polls until the links fall silent, or returns `true` when the turn is over first.
fn spin(node: &Node, spins: &mut Spins) -> bool {
    node.attention.set_attended(true);
    node.announce_spinning();
    let start = os::now();
    let (mut last_work, mut batches) = (start, 0);
    let streaming = loop {
        let found_work = node.poll_links();
        let now = os::now();
        if node.attention.is_polling() {
            break false;
        } else if found_work {
            (last_work, batches) = (now, batches + 1);
        } else if now - last_work > SPIN {
            break false;
        } else {
            std::hint::spin_loop();
        }
        if now - start > TURN {
            break true;
        }
    };
    spins.ended(streaming || batches >= STREAM_BATCHES);
    streaming
}
