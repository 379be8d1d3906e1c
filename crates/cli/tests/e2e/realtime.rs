//! The conformance cases that need the right to a real-time priority.

use crate::conformance::{cases_to_plan, program, start_case};
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::site::Site;

/// Starts an ordinary user's program with a priority that it cannot raise.
const AS_USER: &str =
    "chrt --fifo 1 setpriv --reuid=65534 --regid=65534 --clear-groups --pdeathsig=KILL";

pub fn add_tests(plan: &mut Plan) {
    let list = cases_to_plan(plan, "realtime");
    for line in list.lines().filter(|line| line.starts_with("realtime::")) {
        let (case, needs) = line.split_once(' ').unwrap();
        for link in [Link::Shm, Link::Veth, Link::Iwarp] {
            let features = [link.features(), vec!["realtime"]].concat();
            if !needs.split(' ').all(|need| features.contains(&need)) {
                continue;
            }
            let as_user = case.contains("highest_priority").then_some(("user", AS_USER));
            for (who, wrapper) in [("root", "")].into_iter().chain(as_user) {
                let (case, features) = (case.to_owned(), features.clone());
                let test = link.add(plan, &format!("{case}::{who}"), move |pair| {
                    let site = |site: &Site| Site { user: 0, wrapper, ..site.clone() };
                    let pair = Pair { server: site(&pair.server), client: site(&pair.client) };
                    let sides = start_case(&features, &pair, program(), &case);
                    assert_eq!(all_succeed(sides), ["passed\n"; 2]);
                });
                test.needs(&[Need::RealTime]).alone();
            }
        }
    }
}
