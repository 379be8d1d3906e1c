//! The rows that measure RoCEv2, iWARP and InfiniBand on a veth pair.

use crate::compare::programs::Metric::{Bandwidth, Latency, Rate};
use crate::compare::programs::own::{BareStream, Incast};
use crate::compare::programs::perftest::Operation::{Read, Send, Write};
use crate::compare::programs::perftest::{Perftest, perftest};
use crate::compare::programs::sockets::Sockperf;
use crate::compare::programs::ucx::ucx;
use crate::compare::row::Table;
use crate::compare::row::Target::{AtLeast, AtMost};
use crate::compare::testbed::Place::{OneHost, Veth};

pub fn roce(mtus: &[u32]) -> Table {
    let mut table = Table::new("RoCEv2 on a veth pair");
    for &mtu in mtus {
        let veth = Veth(mtu);
        beside_ucx(&mut table, mtu, |program| program, 0.9);
        bare_streams(&mut table, mtu, |it| it, BareStream { protocol: "udp", pages: "lent" });
        table
            .row(
                format!("ib_send_lat 8 B, MTU {mtu}, beside UDP"),
                "µs",
                veth.run(perftest(Latency, Send, 8, 20_000)),
            )
            .beside("polled UDP", veth.run(Sockperf::Udp))
            .target(AtMost(1.5));
        let writes = perftest(Latency, Write, 8, 5000);
        table
            .row(
                format!("ib_write_lat 8 B, 99th percentile, MTU {mtu}"),
                "µs",
                veth.run(writes.clone().tail()),
            )
            .beside("median", veth.run(writes))
            .target(AtMost(4.0));
        for (operation, target) in [(Write, 0.75), (Read, 0.6)] {
            let stream = perftest(Bandwidth, operation, 65536, 6000);
            let title = format!("ib_{}_bw 64 KiB, MTU {mtu}, --fault loss=1%", operation.name());
            table
                .row(title, "MiB/s", veth.run(stream.clone().options("--fault loss=1%")))
                .beside("no loss", veth.run(stream))
                .target(AtLeast(target));
        }
        incast(&mut table, mtu, "");
    }
    table
}

pub fn iwarp(mtus: &[u32]) -> Table {
    let mut table = Table::new("iWARP, with CRC, on a veth pair");
    for &mtu in mtus {
        beside_ucx(&mut table, mtu, Perftest::iwarp, 1.0);
        let alike = BareStream { protocol: "tcp", pages: "copied" };
        bare_streams(&mut table, mtu, Perftest::iwarp, alike);
        incast(&mut table, mtu, "--transport iwarp");
    }
    table
}

pub fn infiniband(mtus: &[u32]) -> Table {
    let mut table = Table::new("InfiniBand beside RoCE");
    let pairs = mtus.iter().map(|&mtu| (Veth(mtu), format!("MTU {mtu}"), 1));
    for (place, link, scale) in [(OneHost, "one host".to_owned(), 4)].into_iter().chain(pairs) {
        for (name, unit, metric, operation, bytes, count) in [
            ("send_lat 8 B", "µs", Latency, Send, 8, 20_000),
            ("write_bw 8 B", "M/s", Rate, Write, 8, 400_000),
            ("write_bw 64 KiB", "MiB/s", Bandwidth, Write, 65536, 6000),
            ("read_bw 64 KiB", "MiB/s", Bandwidth, Read, 65536, 6000),
        ] {
            let roce = perftest(metric, operation, bytes, count * scale);
            let ours = roce.clone().options("--transport infiniband");
            table
                .row(format!("ib_{name}, {link}"), unit, place.run(ours))
                .beside("RoCE", place.run(roce))
                .target(if metric == Latency { AtMost(1.05) } else { AtLeast(0.95) });
        }
    }
    table
}

/// The rows that both transports have beside UCX over TCP. `on` puts a program on the transport.
fn beside_ucx(table: &mut Table, mtu: u32, on: fn(Perftest) -> Perftest, latency_target: f64) {
    let ours = |metric, operation, bytes, count| {
        Veth(mtu).run(on(perftest(metric, operation, bytes, count)))
    };
    let theirs = |metric, test, bytes, count| {
        Veth(mtu).run(ucx(metric, test, bytes, count).transports("tcp"))
    };
    table
        .row(format!("ib_send_lat 8 B, MTU {mtu}"), "µs", ours(Latency, Send, 8, 20_000))
        .beside("UCX tag_lat", theirs(Latency, "tag_lat", 8, 20_000))
        .target(AtMost(latency_target));
    for operation in [Write, Send] {
        let title = format!("ib_{}_bw 8 B, MTU {mtu}", operation.name());
        table
            .row(title, "M/s", ours(Rate, operation, 8, 500_000))
            .beside("UCX tag_bw", theirs(Rate, "tag_bw", 8, 40_000))
            .target(AtLeast(10.0));
    }
    for (size, bytes, count, target) in
        [("4 KiB", 4096, 60_000, 3.0), ("64 KiB", 65536, 8000, 1.4), ("1 MiB", 1 << 20, 600, 1.1)]
    {
        for operation in [Write, Read, Send] {
            let title = format!("ib_{}_bw {size}, MTU {mtu}", operation.name());
            table
                .row(title, "MiB/s", ours(Bandwidth, operation, bytes, count))
                .beside("UCX tag_bw", theirs(Bandwidth, "tag_bw", bytes, count))
                .target(AtLeast(target));
        }
    }
}

/// What the machine can do, in packets that suit an MTU of 1500. The transport sends as `alike` does.
fn bare_streams(table: &mut Table, mtu: u32, on: fn(Perftest) -> Perftest, alike: BareStream) {
    if mtu != 1500 {
        return;
    }
    let (veth, theirs) = (Veth(mtu), ucx(Bandwidth, "tag_bw", 1 << 20, 600).transports("tcp"));
    let name = |it: BareStream| format!("bare {} stream, {}", it.protocol.to_uppercase(), it.pages);
    for stream in ["copied", "lent"].map(|pages| BareStream { pages, ..alike }) {
        table
            .row(format!("{}, MTU {mtu}", name(stream)), "MiB/s", veth.run(stream))
            .beside("UCX tag_bw 1 MiB", veth.run(theirs.clone()));
    }
    let title = format!("ib_write_bw 1 MiB, MTU {mtu}, beside the bare stream");
    table
        .row(title, "MiB/s", veth.run(on(perftest(Bandwidth, Write, 1 << 20, 600))))
        .beside(alike.pages, veth.run(alike));
}

fn incast(table: &mut Table, mtu: u32, options: &'static str) {
    let with = |senders| Veth(mtu).run(Incast { senders, options });
    table
        .row(format!("16 senders to one receiver, MTU {mtu}"), "MiB/s", with(16))
        .beside("one sender", with(1))
        .target(AtLeast(0.7));
}
