//! The mapped route: conformance cases on buffers from `ibv_alloc_buf`. System calls into the peer
//! are denied, so whatever is counted as direct went through the mapping.

use crate::conformance::{program, start_case};
use crate::counters::Counters;
use crate::link::Link;
use crate::plan::Plan;
use crate::process::all_succeed;

const CASES: [&str; 17] = [
    "transfer::write_sizes",
    "transfer::read_sizes",
    "transfer::every_alignment",
    "transfer::write_gathers",
    "transfer::read_scatters",
    "ordering::later_writes_win_and_a_read_sees_them",
    "ordering::the_last_word_is_stored_last",
    "ordering::the_last_word_is_stored_once",
    "ordering::mixed_operations_arrive_intact",
    "process::deregistration_stops_writes_in_flight",
    "process::a_qp_error_stops_writes_in_flight",
    "process::destroying_a_qp_stops_writes_in_flight",
    "process::a_resumed_writer_cannot_use_a_key_that_died_meanwhile",
    "process::a_fork_leaves_the_parent_working",
    "process::a_write_to_a_peer_that_has_died_fails",
    "missing_pages::the_death_of_a_peer_amid_writes_gives_a_status",
    "process::a_briefly_stopped_peer_is_not_dead",
];

pub fn add_tests(plan: &mut Plan) {
    for case in CASES {
        Link::Seccomp.add(plan, &format!("mapped::{case}"), move |pair| {
            let (counters, mut features) = (Counters::new(), Link::Seccomp.features());
            features.push("allocated");
            let pair = pair.with_options(&counters.option());
            let sides = start_case(&features, &pair, program(), case);
            assert_eq!(all_succeed(sides), ["passed\n"; 2]);
            // The others may be over before the peer has granted the route.
            let lasts = ["word", "writer", "every_alignment"].iter().any(|it| case.contains(it));
            if lasts && cfg!(target_arch = "x86_64") {
                assert_ne!(counters.sum(&["direct"], "bytes_sent"), 0);
            }
        });
    }
}
