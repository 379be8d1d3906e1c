//! The rows that measure many QPs, connections, processes, regions, threads and hosts.

use crate::compare::programs::own::{ClusterStart, Scale};
use crate::compare::row::Target::{AtLeast, AtMost};
use crate::compare::row::{Measurement, Table};
use crate::compare::testbed::Place::OneHost;

/// A case of `crates/cli/tests/scale`, and its size.
#[derive(Clone, Copy)]
struct Case(&'static str, u32);

impl Case {
    fn figure(self, figure: &str) -> Measurement {
        OneHost.run(Scale { case: self.0, size: self.1, figure: figure.into() })
    }

    /// Adds a row with the cost of each object beside that at a `smaller` size. Growth is linear if
    /// the cost stays the same.
    fn growth(
        self,
        table: &mut Table,
        title: &str,
        unit: &'static str,
        figure: &str,
        smaller: u32,
    ) {
        table
            .row(title, unit, self.figure(figure))
            .beside(format!("with {smaller}"), Case(self.0, smaller).figure(figure))
            .target(AtMost(1.5));
    }
}

pub fn scale() -> Table {
    let mut table = Table::new("Scale");
    for add_rows in [qps, connections, processes, regions, malloc, threads, clusters] {
        add_rows(&mut table);
    }
    table
}

fn qps(table: &mut Table) {
    let case = Case("qps", 10_000);
    case.growth(table, "10,000 QPs: time to connect each", "µs", "us_each", 1000);
    case.growth(table, "10,000 QPs: growth of memory for each", "KiB", "kib_each", 1000);
    for (title, unit, figure, bound) in [
        ("10,000 QPs: memory for each, with its queues", "KiB", "kib_each", 8.0),
        ("10,000 QPs: more descriptors than for one", "", "more_descriptors", 0.0),
        ("10,000 QPs: more threads than for one", "", "more_threads", 0.0),
    ] {
        table.row(title, unit, case.figure(figure)).target(AtMost(bound));
    }
    table
        .row("10,000 QPs: latency of one", "µs", case.figure("crowded_us"))
        .beside("alone", case.figure("alone_us"))
        .target(AtMost(1.2));
}

fn connections(table: &mut Table) {
    let case = Case("connections", 10_000);
    case.growth(table, "10,000 rdma_cm connections: time for each", "µs", "us_each", 1000);
    case.growth(table, "10,000 rdma_cm connections: memory for each", "KiB", "kib_each", 1000);
    table
        .row("10,000 rdma_cm connections: time for all", "s", case.figure("seconds"))
        .target(AtMost(2.0));
}

fn processes(table: &mut Table) {
    // 20 processes make about a tenth as many pairs as 64.
    let (case, smaller) = (Case("processes", 64), 20);
    case.growth(table, "64 processes, all to all: time for each pair", "µs", "us_each", smaller);
    let title = "64 processes: growth of idle memory for each pair";
    case.growth(table, title, "KiB", "idle_kib_each", smaller);
    for (state, figure) in
        [("connected", "connected_kib_each"), ("idle after bulk data", "idle_kib_each")]
    {
        table
            .row(format!("64 processes: memory for each pair, {state}"), "KiB", case.figure(figure))
            .target(AtMost(256.0));
    }
}

fn clusters(table: &mut Table) {
    for (hosts, seconds) in [(3, 0.3), (64, 3.0)] {
        let title = format!("A cluster of {hosts} hosts: time to start, run `true` and end");
        table.row(title, "s", OneHost.run(ClusterStart(hosts))).target(AtMost(seconds));
    }
}

fn regions(table: &mut Table) {
    let case = Case("regions", 100_000);
    case.growth(table, "100,000 regions: time to register each", "µs", "us_each", 10_000);
    case.growth(table, "100,000 regions: memory for each", "KiB", "kib_each", 10_000);
    table
        .row("100,000 regions: a Write, with its key look-ups", "µs", case.figure("crowded_us"))
        .beside("with 64", case.figure("alone_us"))
        .target(AtMost(1.2));
    let large = Case("region", 8192);
    table
        .row("A region of 8 GiB: pages touched by registering", "", large.figure("pages_touched"))
        .target(AtMost(0.0));
    table
        .row("A region of 8 GiB: time to register", "µs", large.figure("us"))
        .beside("a tenth", Case("region", 819).figure("us"));
}

fn malloc(table: &mut Table) {
    let case = Case("malloc", 10_000);
    for bytes in [64, 512, 65536] {
        for (regions, state, bound) in
            [("no region", "unregistered", 1.1), ("10,000 regions", "registered", 1.3)]
        {
            let title = format!("malloc and free of {bytes} B, with {regions}");
            table
                .row(title, "ns", case.figure(&format!("{state}_{bytes}_ns")))
                .beside("glibc's free", case.figure(&format!("{state}_{bytes}_plain_ns")))
                .target(AtMost(bound));
        }
    }
}

fn threads(table: &mut Table) {
    let case = Case("threads", 2);
    let title = "Two threads, Writes of 64 KiB to a sleeping target";
    table
        .row(title, "MiB/s", case.figure("together_mib_s"))
        .beside("one thread", case.figure("alone_mib_s"))
        .target(AtLeast(1.7));
    table
        .row("An idle process: use of a core", "%", Case("idle", 1000).figure("cpu_percent"))
        .target(AtMost(0.1));
}
