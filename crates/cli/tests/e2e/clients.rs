//! Debian's own RDMA programs, unmodified, judged by their output as well as their exit status.

use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::site::{Listener, Site};
use crate::stage;

#[track_caller]
pub fn assert_mentions(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "the output lacks {phrase:?}");
    }
}

/// Runs a server and then its client, and returns what each printed.
#[track_caller]
pub fn converse(pair: &Pair, listener: Listener, server: &str, client: &str) -> [String; 2] {
    all_succeed([pair.server.serve(server, listener), pair.client.start(client)])
}

/// The same for programs whose client is the server's command line plus the server's address.
#[track_caller]
pub fn converse_alike(
    pair: &Pair,
    listener: Listener,
    line: impl Fn(&Site) -> String,
) -> [String; 2] {
    let client = format!("{} {}", line(&pair.client), pair.server.address);
    converse(pair, listener, &line(&pair.server), &client)
}

fn pingpong(pair: &Pair, program: &str, events: bool, gid: bool) {
    let port = free_port();
    let outputs = converse_alike(pair, Listener::Tcp(port), |site| {
        let events = if events { "-e" } else { "" };
        let gid = if gid { format!("-g {}", site.gid_index()) } else { String::new() };
        // A datagram must fit the MTU of an Ethernet link.
        let size = if program.contains("_ud_") { 1024 } else { 8192 };
        format!("{program} -d {} -p {port} -c -n 100 -s {size} {events} {gid}", site.device())
    });
    for output in outputs {
        assert_mentions(&output, &["100 iters in"]);
        assert!(!output.contains("invalid data"));
    }
}

fn add_pingpongs(plan: &mut Plan, link: Link) {
    for program in ["ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong", "ibv_srq_pingpong"] {
        for (events, gid) in [(false, true), (true, true), (false, false), (true, false)] {
            if !gid && !link.is_shared_memory() && !link.is_infiniband() {
                continue;
            }
            let name =
                [program, if events { "_events" } else { "" }, if gid { "_gid" } else { "" }]
                    .concat();
            link.add(plan, &format!("clients::{name}"), move |pair| {
                pingpong(pair, program, events, gid)
            })
            .needs(&[Need::Program(program)])
            .long_if(link.has_kernel_peer() && (events || program.contains("srq")))
            .long_if(link.is_infiniband() && (events != gid || link == Link::IbVeth && !gid))
            .alone();
        }
    }
}

const CLOCK_COMPLAINT: &str = "Correlation coefficient";

/// The size in each row of results that reports `iterations` and a positive figure.
///
/// perftest times its clock anew for each row. If it is preempted then, it says so and prints zeros:
/// each such complaint accounts for one row of zeros.
fn reported_sizes(output: &str, iterations: u32) -> Vec<u64> {
    let mut untimed = 0..output.matches(CLOCK_COMPLAINT).count();
    let size = |line: &str| {
        // A complaint may begin in the middle of a line. Figures such as "-nan" have no capital.
        let line = line.split(char::is_uppercase).next()?;
        let row: Vec<f64> =
            line.split_whitespace().map(str::parse).collect::<Result<_, _>>().ok()?;
        (row.len() >= 5
            && row[1] == f64::from(iterations)
            && (row[2..].iter().any(|figure| *figure > 0.0) || untimed.next().is_some()))
        .then(|| row[0] as u64)
    };
    output.lines().filter_map(size).collect()
}

fn zeros_count_only_where_perftest_lost_its_clock() {
    let output = "1024 5 8.48 0.58 0.000591Correlation coefficient r^2: 0.808204 < 0.9\n\n\
                  2048 5 0.00 0.00 0.000000\n\
                  4096 5 0.00 0.00 0.000000\n";
    assert_eq!(reported_sizes(output, 5), [1024, 2048]);
}

/// Whether perftest's closing Send failed with `IBV_WC_LOC_QP_OP_ERR`. siw does that if the peer
/// takes the Send and closes before the sending thread has gone on. The peer's own success shows
/// that it arrived.
fn siw_failed_a_last_send(output: &str) -> bool {
    let has = |line: &str| output.lines().any(|it| it.ends_with(line));
    has("Bad wc status 2") && has("Failed to close connection between server and client")
}

fn siw_is_excused_only_as_it_closes() {
    let closing = "65536 50 6.93 4.12 0.000066 Bad wc status 2\n\
                   Failed to close connection between server and client\n";
    assert!(siw_failed_a_last_send(closing));
    assert_eq!(reported_sizes(closing, 50), [65536]);
    assert!(!siw_failed_a_last_send(&closing.replace("status 2", "status 21")));
    assert!(!siw_failed_a_last_send(&closing.replace("close", "open")));
}

fn with_quick_clock(pair: &Pair) -> Pair {
    let library = stage::compile("quick_clock.so", "programs/quick_clock.c", "-shared -fPIC");
    let [server, client] =
        [&pair.server, &pair.client].map(|site| Site { preload: Some(library), ..site.clone() });
    Pair { server, client }
}

fn perftest(pair: &Pair, program: &str, cm: bool, all_sizes: bool) {
    let port = free_port();
    if pair.client.is_siw() {
        // perftest listens after it has told its client to connect. softverbs allows for that.
        pair.server.withhold_refusals();
    }
    let iterations = if all_sizes { 5 } else { 50 };
    let listener = if cm { Listener::RdmaCm(port) } else { Listener::Tcp(port) };
    let line = |site: &Site| {
        let path = if cm { "-R".into() } else { format!("-x {}", site.gid_index()) };
        let sizes = if all_sizes { "-a" } else { "" };
        format!("{program} -d {} -p {port} -F -n {iterations} {path} {sizes}", site.device())
    };
    let mut server = pair.server.serve(&line(&pair.server), listener);
    let mut client = pair.client.start(&format!("{} {}", line(&pair.client), pair.server.address));
    for (site, process) in [(&pair.server, &mut server), (&pair.client, &mut client)] {
        if site.is_siw() {
            process.is_excused = siw_failed_a_last_send;
        }
    }
    let [_, output] = all_succeed([server, client]);
    let expected = match program {
        _ if all_sizes => (1..=23).map(|power| 1 << power).collect(),
        "ib_atomic_lat" | "ib_atomic_bw" => vec![8],
        _ if program.ends_with("_lat") => vec![2],
        _ => vec![65536],
    };
    assert_eq!(reported_sizes(&output, iterations), expected);
    if output.contains(CLOCK_COMPLAINT) {
        crate::summary::excuse(format!("{program} failed to time its clock, and printed zeros"));
    }
}

fn add_perftests(plan: &mut Plan, link: Link) {
    const PROGRAMS: [&str; 8] = [
        "ib_send_lat",
        "ib_send_bw",
        "ib_write_lat",
        "ib_write_bw",
        "ib_read_lat",
        "ib_read_bw",
        "ib_atomic_lat",
        "ib_atomic_bw",
    ];
    for (index, program) in PROGRAMS.into_iter().enumerate() {
        for (cm, all_sizes) in [(false, false), (true, false), (false, true), (true, true)] {
            let atomic = program.contains("atomic");
            if all_sizes && (atomic || link.has_kernel_peer())
                || atomic && !link.has("atomic")
                || !cm && !link.has("manual")
            {
                continue;
            }
            let name =
                [program, if cm { "_cm" } else { "" }, if all_sizes { "_all_sizes" } else { "" }]
                    .concat();
            // By default the links take turns at the sweeps, and at using the CM for them.
            let turn = link as usize + index;
            let sweeps = cm == (turn % 4 < 2) && (link == Link::Shm || turn.is_multiple_of(2));
            // A sweep of latency takes twice as long, so the other links have one of those at most.
            let is_latency = program.ends_with("_lat");
            let sweeps = sweeps && (link == Link::Shm || !is_latency || index == link as usize % 6);
            // The guest is slow, so with rxe each verb runs once, and Sends run in every way.
            let is_spare = link.has_kernel_peer() && !link.is_iwarp() && (is_latency || cm);
            let keeps_real_time = !all_sizes && (link == Link::Shm || link.has_kernel_peer());
            link.add(plan, &format!("clients::{name}"), move |pair| {
                let hastened = (!keeps_real_time).then(|| with_quick_clock(pair));
                perftest(hastened.as_ref().unwrap_or(pair), program, cm, all_sizes)
            })
            .needs(&[Need::Program(program)])
            .needs((!keeps_real_time).then_some(Need::Compiler).as_slice())
            .needs((link == Link::FromSiw).then_some(Need::Program("nft")).as_slice())
            .long_if(link.is_infiniband() && all_sizes)
            .long_if(all_sizes && !sweeps || is_spare && !program.contains("send"));
        }
    }
}

/// Runs `count` rounds of Send, Read and Write with the server at `address`, comparing the data.
#[track_caller]
pub fn rping(pair: &Pair, address: &str, count: u32) {
    let port = free_port();
    let common = format!("-a {address} -p {port} -V -C {count} -S 5000");
    let [_, output] = converse(
        pair,
        Listener::RdmaCm(port),
        &format!("rping -s {common}"),
        &format!("rping -c -v {common}"),
    );
    assert_mentions(&output, &[&format!("ping data: rdma-ping-{}: ", count - 1)]);
    assert!(!output.contains("mismatch"));
}

/// ucmatose and udaddy. The latter has no option for its port.
pub fn cm_example(pair: &Pair, program: &str) {
    let (port, address) = (7174, pair.server.address);
    let choice = if program == "ucmatose" { format!("-p {port}") } else { String::new() };
    let common = format!("{program} {choice} -c 3 -C 10 -S 500");
    let (server, client) = (format!("{common} -b {address}"), format!("{common} -s {address}"));
    for output in converse(pair, Listener::RdmaCm(port), &server, &client) {
        assert_mentions(&output, &["data transfers complete", "return status 0"]);
    }
}

pub fn rdma_server_and_client(pair: &Pair) {
    let port = free_port();
    let client = format!("rdma_client -p {port} -s {}", pair.server.address);
    for output in converse(pair, Listener::RdmaCm(port), &format!("rdma_server -p {port}"), &client)
    {
        assert_mentions(&output, &["end 0"]);
    }
}

fn add_cm_clients(plan: &mut Plan, link: Link) {
    link.add(plan, "clients::rping", |pair| rping(pair, pair.server.address, 10))
        .needs(&[Need::Program("rping")]);
    if !(link.is_iwarp() && link.has_kernel_peer()) {
        link.add(plan, "clients::rping_ipv6", |pair| rping(pair, pair.server.address6, 10))
            .needs(&[Need::Program("rping"), Need::Root]);
    }
    link.add(plan, "clients::rdma_server", rdma_server_and_client)
        .needs(&[Need::Program("rdma_server")]);
    for program in ["ucmatose"].into_iter().chain(link.has("ud").then_some("udaddy")) {
        link.add(plan, &format!("clients::{program}"), move |pair| cm_example(pair, program))
            .needs(&[Need::Program(program)])
            .alone();
    }
}

fn ibv_devices() {
    let output = lone_site().start("ibv_devices").succeeds();
    let names: Vec<_> =
        output.lines().skip(2).filter_map(|row| row.split_whitespace().next()).collect();
    assert_eq!(names, ["sv0"]);
}

fn ibv_devinfo() {
    let output = lone_site().start("ibv_devinfo -v").succeeds();
    assert_mentions(&output, &["hca_id:\tsv0", "PORT_ACTIVE", "Ethernet", "max_qp_wr:"]);
    let first_gid = output.lines().find(|line| line.contains("GID[  0]")).expect("no GID 0");
    assert_mentions(first_gid, &["::ffff:127.0.0.1", "RoCE v2"]);
}

pub fn add_tests(plan: &mut Plan) {
    plan.add("shm::clients::ibv_devices", ibv_devices).needs(&[Need::Program("ibv_devices")]);
    plan.add("shm::clients::ibv_devinfo", ibv_devinfo).needs(&[Need::Program("ibv_devinfo")]);
    plan.add("shm::clients::untimed_rows", zeros_count_only_where_perftest_lost_its_clock);
    plan.add("shm::clients::excused_endings", siw_is_excused_only_as_it_closes);
    for link in Link::ALL {
        if link.has("manual") {
            add_pingpongs(plan, link);
        }
        add_perftests(plan, link);
        add_cm_clients(plan, link);
    }
}
