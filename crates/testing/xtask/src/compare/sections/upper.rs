//! The rows that measure the upper layers: RDS, SDP, IPoIB and iSER.

use crate::compare::programs::ipoib::{IpoibStream, ManyPeers, Memory, timed_stream};
use crate::compare::programs::own::RdsWrites;
use crate::compare::programs::sockets::{ByteCopies, Launch, iperf3, qperf};
use crate::compare::programs::storage::{IscsiPerf, IserTarget, Reads};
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
        .row("Silent Writes 64 B", "M/s", OneHost.run(RdsWrites::Silent))
        .beside("normal", OneHost.run(RdsWrites::Normal));
    table
}

pub fn sdp() -> Table {
    let mut table = Table::new("SDP on one host");
    let test = |test, bytes, options| OneHost.run(qperf(Launch::softverbs(options), test, bytes));
    let stream = |options: &str| OneHost.run(iperf3(Launch::softverbs(options), "-n 2G"));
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
    table
        .row("iperf3 under --sdp", "MiB/s", stream(&format!("--sdp {PORT}")))
        .beside("TCP", stream(""));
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
            ("connected mode", "", AtLeast(0.4)),
            ("connected mode, --no-srq", "--no-srq", AtLeast(0.4)),
            ("datagram mode", "--mode datagram", Target::None),
        ] {
            let veth = Veth(mtu);
            table
                .row(format!("iperf3, {mode}, MTU {mtu}"), "MiB/s", veth.run(IpoibStream(options)))
                .beside("veth", veth.run(timed_stream()))
                .target(target);
        }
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
    let mut table = Table::new("iSER, by iscsi-perf with 32 commands queued");
    let veth = format!("veth, MTU {mtu}");
    for (place_name, place) in [("one host", BesideServer(mtu)), (&veth, Veth(mtu))] {
        for (title, unit, reads) in [
            ("4 KiB random reads", "IOPS", Reads::SmallRandom),
            ("256 KiB sequential reads", "MiB/s", Reads::LargeSequential),
        ] {
            let against = |target| place.run(IscsiPerf(target, reads));
            table
                .row(format!("{title}, {place_name}"), unit, against(IserTarget::Softverbs))
                .beside("tgt", against(IserTarget::Tgt))
                .target(AtLeast(1.0));
        }
    }
    table
}
