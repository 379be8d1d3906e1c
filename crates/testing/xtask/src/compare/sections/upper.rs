//! The rows that measure the upper layers: RDS, SDP, rsockets, IPoIB, iSER and SRP.

use crate::compare::programs::ipoib::{ManyPeers, Memory, OverIpoib, Ping, timed_stream};
use crate::compare::programs::own::RdsRate;
use crate::compare::programs::sockets::{ByteCopies, EventLoop, Launch, Rstream, iperf3, qperf};
use crate::compare::programs::storage::{DiskCopy, IscsiPerf, IserTarget, QemuWrites, Reads};
use crate::compare::row::Table;
use crate::compare::row::Target::{self, AtLeast, AtMost};
use crate::compare::testbed::PORT;
use crate::compare::testbed::Place::{BesideServer, OneHost, Veth};

pub fn rds() -> Table {
    let mut table = Table::new("RDS on one host");
    let ours = |test, bytes| OneHost.run(qperf(Launch::softverbs(""), test, bytes));
    let plain = |test, bytes| OneHost.run(qperf(Launch::Plain, test, bytes));
    table
        .row("qperf rds_lat 1 B", "µs", ours("rds_lat", 1))
        .beside("tcp_lat", plain("tcp_lat", 1))
        .target(AtMost(0.5));
    table
        .row("qperf rds_bw 8 KiB", "MiB/s", ours("rds_bw", 8192))
        .beside("tcp_bw", plain("tcp_bw", 8192));
    table
        .row("Silent Writes 64 B", "M/s", OneHost.run(RdsRate::SilentWrites))
        .beside("messages", OneHost.run(RdsRate::Messages))
        .target(AtLeast(1.0));
    table.row("Writes 64 B, each with a message", "M/s", OneHost.run(RdsRate::NormalWrites));
    table
}

pub fn sdp() -> Table {
    let mut table = Table::new("SDP and rsockets on one host");
    let test = |test, bytes, options| OneHost.run(qperf(Launch::softverbs(options), test, bytes));
    let moved = || Launch::softverbs(format!("--sdp {PORT}"));
    table
        .row("qperf sdp_lat 1 B", "µs", test("sdp_lat", 1, ""))
        .beside("tcp_lat", test("tcp_lat", 1, ""))
        .target(AtMost(0.5));
    table
        .row("qperf sdp_bw 64 KiB", "MiB/s", test("sdp_bw", 65536, ""))
        .beside("tcp_bw", test("tcp_bw", 65536, ""))
        .target(AtLeast(1.5));
    table
        .row("qperf sdp_bw 1 MiB", "MiB/s", test("sdp_bw", 1 << 20, ""))
        .beside("without zero copy", test("sdp_bw", 1 << 20, "--sdp-zero-copy 0"));
    for (title, options, target) in [
        ("", "-C reno -n 2G", AtLeast(1.5)),
        (", reversed", "-C reno -n 2G -R", AtLeast(1.5)),
        (", 4 streams", "-C reno -n 2G -P 4", Target::None),
        (", writes of 1 MiB", "-C reno -n 2G -l 1M", Target::None),
        (", writes of 8 KiB", "-C reno -n 512M -l 8K", Target::None),
        (", writes of 256 B", "-C reno -n 32M -l 256", Target::None),
    ] {
        table
            .row(
                format!("iperf3 under --sdp{title}"),
                "MiB/s",
                OneHost.run(iperf3(moved(), options)),
            )
            .beside("TCP", OneHost.run(iperf3(Launch::Plain, options)))
            .target(target);
    }
    for (title, connections) in [("one connection", 1), ("50 connections", 50)] {
        let requests = |launch| OneHost.run(EventLoop(launch, connections));
        table
            .row(format!("Requests of 64 B by epoll, {title}"), "k/s", requests(moved()))
            .beside("TCP", requests(Launch::Plain));
    }
    for (title, bytes, [options, tcp]) in [
        ("64 B", 64, ["", "-T s"]),
        ("4 KiB", 4 << 10, ["", "-T s"]),
        ("64 KiB", 64 << 10, ["", "-T s"]),
        ("64 KiB, with poll", 64 << 10, ["-T a", "-T a -T s"]),
        ("1 MiB", 1 << 20, ["", "-T s"]),
        ("1 MiB, blocking", 1 << 20, ["-T b", "-T b -T s"]),
    ] {
        table
            .row(format!("rstream {title}"), "MiB/s", OneHost.run(Rstream { bytes, options }))
            .beside("TCP", OneHost.run(Rstream { bytes, options: tcp }))
            .target(AtLeast(1.5));
    }
    let copies = OneHost.run(ByteCopies::UnderSoftverbs);
    table
        .row("dd, a byte at a time, under softverbs run", "µs", copies)
        .beside("without", OneHost.run(ByteCopies::Plain))
        .target(AtMost(1.1));
    table
}

pub fn ipoib(mtus: &[u32]) -> Table {
    let mut table = Table::new("IPoIB");
    for &mtu in mtus {
        for (mode, options, target) in [
            ("connected mode", "", AtLeast(0.5)),
            ("connected mode, --no-srq", "--no-srq", AtLeast(0.5)),
            ("datagram mode", "--mode datagram", AtLeast(0.25)),
        ] {
            let veth = Veth(mtu);
            table
                .row(
                    format!("iperf3, {mode}, MTU {mtu}"),
                    "MiB/s",
                    veth.run(OverIpoib(options, timed_stream())),
                )
                .beside("veth", veth.run(timed_stream()))
                .target(target);
        }
    }
    let (veth, small) = (Veth(mtus[0]), iperf3(Launch::Plain, "-t 1 -u -b 0 -l 64"));
    for (mode, options) in [("connected mode", ""), ("datagram mode", "--mode datagram")] {
        table
            .row(format!("ping, {mode}"), "µs", veth.run(OverIpoib(options, Ping)))
            .beside("veth", veth.run(Ping));
        table
            .row(
                format!("iperf3, UDP of 64 B, {mode}"),
                "MiB/s",
                veth.run(OverIpoib(options, small.clone())),
            )
            .beside("veth", veth.run(small.clone()));
    }
    for (title, options, memory, target) in [
        ("--no-srq: receive memory", "--no-srq", Memory::Receive, AtMost(128.0)),
        ("SRQ: receive memory", "", Memory::Receive, Target::None),
        ("--no-srq: resident memory of the process", "--no-srq", Memory::Resident, Target::None),
        ("SRQ: resident memory of the process", "", Memory::Resident, Target::None),
    ] {
        let ours = OneHost.run(ManyPeers { peers: 128, options, memory });
        table.row(format!("128 peers, {title}"), "MiB", ours).target(target).once();
    }
    table
}

pub fn storage(mtu: u32) -> Table {
    let mut table = Table::new("iSER and SRP, with 32 commands queued");
    let veth = format!("veth, MTU {mtu}");
    let one_host = BesideServer(mtu);
    for (place_name, place, large) in [("one host", one_host, 1.3), (&veth, Veth(mtu), 1.0)] {
        for (title, unit, reads, least) in [
            ("4 KiB random reads", "IOPS", Reads::SmallRandom, 1.0),
            ("256 KiB sequential reads", "MiB/s", Reads::LargeSequential, large),
        ] {
            let against = |target| place.run(IscsiPerf(target, reads));
            table
                .row(format!("{title}, {place_name}"), unit, against(IserTarget::Softverbs))
                .beside("tgt", against(IserTarget::Tgt))
                .target(AtLeast(least));
        }
    }
    for (title, scheme) in [("iSER", "iser"), ("SRP", "srp")] {
        let ours = one_host.run(DiskCopy(IserTarget::Softverbs, scheme));
        table
            .row(format!("softverbs copy by {title}, 256 KiB reads, one host"), "MiB/s", ours)
            .beside("tgt by iSER", one_host.run(DiskCopy(IserTarget::Tgt, "iser")))
            .target(AtLeast(1.3));
    }
    // Against tgt, qemu-img fails with requests of 1 MiB.
    for (title, bytes) in [("4 KiB writes", 4 << 10), ("256 KiB writes", 256 << 10)] {
        let against = |target| one_host.run(QemuWrites(target, bytes));
        table
            .row(format!("qemu-img, {title}, one host"), "MiB/s", against(IserTarget::Softverbs))
            .beside("tgt", against(IserTarget::Tgt));
    }
    table
}
