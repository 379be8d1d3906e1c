//! Many of everything, at modest sizes: the program checks the data, and we judge its counts.
//! Its times are for `scripts/compare`.

use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::stage;

/// A case, its size, and the most that some of its figures may be.
type Case = (&'static str, u32, &'static [(&'static str, f64)]);

const CASES: [Case; 8] = [
    ("qps", 2000, &[("kib_each", 8.0), ("more_descriptors", 0.0), ("more_threads", 0.0)]),
    // A descriptor claims a whole block of ephemeral ports.
    ("connections", 1000, &[("kib_each", 16.0), ("more_descriptors", 50.0)]),
    ("processes", 12, &[("connected_kib_each", 256.0), ("idle_kib_each", 256.0)]),
    ("regions", 10_000, &[("kib_each", 1.0)]),
    ("region", 8192, &[("pages_touched", 0.0)]),
    ("threads", 4, &[]),
    ("epoll", 100, &[]),
    ("peers", 4, &[]),
];

fn run(pair: &Pair, (case, size, limits): Case) {
    let program = stage::compile("scale", "scale", "-libverbs -lrdmacm");
    let output = &all_succeed([pair.client.start(&format!("{program} {case} {size}"))])[0];
    for (name, limit) in limits {
        let figure = output.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        assert!(figure.is_some_and(|figure: f64| figure <= *limit), "{name} is over {limit}");
    }
}

pub fn add_tests(plan: &mut Plan) {
    for case in CASES {
        let name = format!("scale::{}", case.0);
        Link::Shm.add(plan, &name, move |pair| run(pair, case)).needs(&[Need::Compiler]).alone();
    }
}
