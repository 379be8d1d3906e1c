//! The rows that measure verbs on one host and in the guest, and the plot.

use crate::compare::programs::Metric::{Bandwidth, Latency, Rate};
use crate::compare::programs::own::{Bench, Scale, SplitCopy};
use crate::compare::programs::perftest::Operation::{Atomic, Read, Send, Write};
use crate::compare::programs::perftest::perftest;
use crate::compare::programs::sockets::Sockperf;
use crate::compare::programs::ucx::ucx;
use crate::compare::row::Target::{Above, AtLeast, AtMost};
use crate::compare::row::{Plot, Point, Table};
use crate::compare::testbed::KernelDevice::{Rxe, Siw};
use crate::compare::testbed::Place::{Guest, HostToGuest, OneHost, Veth};

pub fn shm() -> Table {
    let mut table = Table::new("One host");
    let latency = |operation| perftest(Latency, operation, 8, 100_000);
    for (title, ours, target) in [
        ("ib_send_lat 8 B", latency(Send), 0.8),
        ("ib_send_lat 8 B, UD", latency(Send).flags("-c UD"), 1.2),
        ("ib_send_lat 8 B, SRQ", latency(Send).flags("--use-srq"), 1.2),
        ("ib_send_lat 8 B, --direct off", latency(Send).options("--direct off"), 1.2),
        ("ib_read_lat 8 B, a round trip", latency(Read), 1.5),
        ("ib_atomic_lat, a round trip", latency(Atomic), 1.5),
    ] {
        table
            .row(title, "µs", OneHost.run(ours))
            .beside("UCX tag_lat", OneHost.run(ucx(Latency, "tag_lat", 8, 200_000)))
            .target(AtMost(target));
    }
    table
        .row("ib_write_lat 8 B", "µs", OneHost.run(perftest(Latency, Write, 8, 20_000)))
        .beside("polled TCP", OneHost.run(Sockperf::Tcp))
        .target(AtMost(0.5));
    table
        .row(
            "ib_send_lat 8 B, -e",
            "µs",
            OneHost.run(perftest(Latency, Send, 8, 10_000).flags("-e")),
        )
        .beside("blocking TCP", OneHost.run(Sockperf::BlockingTcp))
        .target(AtMost(0.5));
    let scale = |case, size, figure: &str| OneHost.run(Scale { case, size, figure: figure.into() });
    table
        .row("Send latency 8 B, asleep in epoll", "µs", scale("epoll", 300, "us"))
        .beside("blocking TCP", OneHost.run(Sockperf::BlockingTcp))
        .target(AtMost(1.2));
    table
        .row("An empty poll with 63 peers", "ns", scale("peers", 64, "ns"))
        .beside("with 2", scale("peers", 3, "ns"))
        .target(AtMost(1.2));
    let rate = |operation| OneHost.run(perftest(Rate, operation, 8, 1_500_000));
    for operation in [Send, Write] {
        table
            .row(format!("ib_{}_bw 8 B", operation.name()), "M/s", rate(operation))
            .beside("UCX tag_bw", OneHost.run(ucx(Rate, "tag_bw", 8, 1_500_000)))
            .target(AtLeast(1.5));
    }
    table
        .row(
            "ib_write_bw 8 B, 256 QPs",
            "M/s",
            OneHost.run(perftest(Rate, Write, 8, 10_000).flags("-q 256")),
        )
        .beside("one QP", rate(Write))
        .target(AtLeast(0.7));
    for (size, bytes, count, target) in [
        ("4 KiB", 4096, 200_000, 1.5),
        ("64 KiB", 65536, 20_000, 1.7),
        ("1 MiB", 1 << 20, 1500, 1.7),
    ] {
        for operation in [Write, Read, Send] {
            let ours = OneHost.run(perftest(Bandwidth, operation, bytes, count));
            table
                .row(format!("ib_{}_bw {size}", operation.name()), "MiB/s", ours)
                .beside("UCX tag_bw", OneHost.run(ucx(Bandwidth, "tag_bw", bytes, count)))
                .target(AtLeast(target));
        }
        if bytes > 4096 {
            table
                .row(format!("bare split copy {size}"), "MiB/s", OneHost.run(SplitCopy(bytes)))
                .beside("UCX tag_bw", OneHost.run(ucx(Bandwidth, "tag_bw", bytes, count)));
        }
    }
    let through_the_ring = perftest(Bandwidth, Write, 65536, 20_000).options("--direct off");
    table
        .row("ib_write_bw 64 KiB, --direct off", "MiB/s", OneHost.run(through_the_ring))
        .beside("UCX tag_bw", OneHost.run(ucx(Bandwidth, "tag_bw", 65536, 20_000)))
        .target(AtLeast(0.8));
    table
}

pub fn sweep() -> Table {
    let mut table = Table::new("One host, by message size");
    for bytes in [1, 48, 256, 1000, 4096, 12_000, 65536, 250_000, 1 << 20, 8 << 20] {
        let count = 100 + 200_000_000 / (bytes + 4096);
        table
            .row(
                format!("ib_send_lat {bytes} B"),
                "µs",
                OneHost.run(perftest(Latency, Send, bytes, count)),
            )
            .beside("UCX tag_lat", OneHost.run(ucx(Latency, "tag_lat", bytes, count)))
            .target(AtMost(1.0));
        let count = 200 + 1_000_000_000 / (bytes + 1024);
        table
            .row(
                format!("ib_send_bw {bytes} B"),
                "MiB/s",
                OneHost.run(perftest(Bandwidth, Send, bytes, count)),
            )
            .beside("UCX tag_bw", OneHost.run(ucx(Bandwidth, "tag_bw", bytes, count)))
            .target(AtLeast(1.0));
    }
    table
}

pub fn mapped() -> Table {
    let mut table = Table::new("The safe API and mapped memory, by softverbs bench");
    table
        .row("Write latency 8 B", "µs", OneHost.run(Bench::WriteLatency))
        .beside("UCX ucp_put_lat", OneHost.run(ucx(Latency, "ucp_put_lat", 8, 300_000)))
        .target(AtMost(1.2));
    table
        .row("Write bandwidth 64 KiB", "MiB/s", OneHost.run(Bench::WriteBandwidth))
        .beside("UCX ucp_put_bw", OneHost.run(ucx(Bandwidth, "ucp_put_bw", 65536, 50_000)))
        .target(AtLeast(0.95));
    table
        .row("Send latency 8 B", "µs", OneHost.run(Bench::SendLatency))
        .beside("ib_send_lat", OneHost.run(perftest(Latency, Send, 8, 100_000)))
        .target(AtMost(1.1));
    table
        .row("Send rate 8 B", "M/s", OneHost.run(Bench::SendRate))
        .beside("ib_send_bw", OneHost.run(perftest(Rate, Send, 8, 1_000_000)))
        .target(AtLeast(0.9));
    table
        .row("Write rate 8 B", "M/s", OneHost.run(Bench::WriteRate))
        .beside("ib_write_bw", OneHost.run(perftest(Rate, Write, 8, 1_000_000)))
        .target(AtLeast(0.9));
    table
}

pub fn guest() -> Table {
    let mut table = Table::new("Inside the guest (emulated)");
    let title = |variant: &str| format!("ib_write_bw 64 KiB, {variant}");
    let writes = |count| perftest(Bandwidth, Write, 65536, count);
    let rxe = Guest(Rxe).run(writes(200).on_kernel(Rxe));
    let siw = Guest(Siw).run(writes(500).on_kernel(Siw));
    table
        .row(title("default route"), "MiB/s", Guest(Rxe).run(writes(2000)))
        .beside("rxe", rxe.clone())
        .target(AtLeast(5.0));
    // rxe holds the usual UDP port.
    let on_the_wire = Guest(Rxe).run(writes(500).options("--no-shm --udp-port 4792"));
    table.row(title("--no-shm"), "MiB/s", on_the_wire).beside("rxe", rxe).target(AtLeast(2.0));
    for (variant, options) in [("iWARP", ""), ("iWARP with no CRC, as siw", "--mpa-crc off")] {
        table
            .row(title(variant), "MiB/s", Guest(Siw).run(writes(500).iwarp().options(options)))
            .beside("siw", siw.clone())
            .target(AtLeast(1.0));
    }
    // This row only has to complete.
    let lossy = HostToGuest(Rxe).run(writes(100).against_rxe().options("--fault loss=1%"));
    table.row(title("host to rxe, --fault loss=1%"), "MiB/s", lossy).target(Above(0.0)).once();
    table
}

pub fn sizes(mtu: u32) -> Table {
    let mut table = Table::default();
    for plot in [Plot::Latency, Plot::Bandwidth] {
        for bytes in [8, 256, 4096, 65536, 1 << 20] {
            let (metric, operation, test, count, slowdown) = match plot {
                Plot::Latency => (Latency, Send, "tag_lat", 50_000_000 / (bytes + 4096), 5),
                Plot::Bandwidth => (Bandwidth, Write, "tag_bw", 400_000_000 / (bytes + 2048), 12),
            };
            let (veth, veth_count) = (Veth(mtu), count / slowdown);
            let ours = |count| perftest(metric, operation, bytes, count);
            let theirs = |count| ucx(metric, test, bytes, count);
            let series = vec![
                ("softverbs, one host", OneHost.run(ours(count))),
                ("UCX, one host", OneHost.run(theirs(count))),
                ("softverbs, veth, RoCEv2", veth.run(ours(veth_count))),
                ("softverbs, veth, iWARP", veth.run(ours(veth_count).iwarp())),
                ("UCX, veth, TCP", veth.run(theirs(veth_count).transports("tcp"))),
            ];
            table.points.push(Point { plot, bytes, series });
        }
    }
    table
}
