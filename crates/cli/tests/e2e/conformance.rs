//! Every case of the C suite in tests/conformance, on every link that has what it needs.

use std::process::Command;

use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed};
use crate::site::Site;
use crate::stage;

pub fn program() -> &'static str {
    stage::compile("conformance", "conformance", "-libverbs -lrdmacm")
}

/// Runs one case with `program`, a build of the suite. Nothing but the verdict may be printed.
#[track_caller]
pub fn run_case(link: Link, pair: &Pair, program: &str, case: &str) {
    let (features, port) = (link.features().join(","), free_port());
    let start = |role: &str, own: &Site, peer: &Site| -> Process {
        own.start(&format!(
            "{program} --has {features} --device {} --port {port} --local {} --peer {} \
             --local6 {} --peer6 {} {role} {case}",
            own.device(),
            own.address,
            peer.address,
            own.address6,
            peer.address6,
        ))
    };
    let sides =
        [start("server", &pair.server, &pair.client), start("client", &pair.client, &pair.server)];
    assert_eq!(all_succeed(sides), ["passed\n"; 2]);
}

pub fn add_tests(plan: &mut Plan) {
    if !stage::can_compile() {
        plan.add("conformance", || drop(program().to_owned())).needs(&[Need::Compiler]);
        return;
    }
    let list = Command::new(stage::folder().join(program())).arg("--list").output().unwrap();
    let list = String::from_utf8(list.stdout).unwrap();
    assert!(!list.is_empty(), "the conformance suite lists no cases");
    for link in Link::ALL {
        let features = link.features();
        for line in list.lines() {
            let mut words = line.split(' ');
            let case = words.next().unwrap().to_owned();
            let lacking: Vec<_> = words.filter(|need| !features.contains(need)).collect();
            // Only a namespace gives the port an IPv6 address beside its IPv4 one.
            let needs: &[Need] = match lacking[..] {
                [] => &[],
                ["ipv6"] => &[Need::Root],
                _ => continue,
            };
            link.add(plan, &case.clone(), move |pair| run_case(link, pair, program(), &case))
                .needs(needs);
        }
    }
}
