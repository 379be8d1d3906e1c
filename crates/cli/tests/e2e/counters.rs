//! Showing from `--counters` that data crossed the device: middleware falls back to TCP, or to
//! shared memory of its own, in silence.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::clients::rping;
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::process::{all_succeed, wait_until};
use crate::site::Listener;
use crate::stage;

/// A counters file that every user can append to.
pub struct Counters {
    path: PathBuf,
    _folder: TempDir,
}

impl Counters {
    pub fn new() -> Self {
        let folder = stage::scratch();
        let path = folder.path().join("counters");
        File::create(&path).unwrap().set_permissions(Permissions::from_mode(0o666)).unwrap();
        Counters { path, _folder: folder }
    }

    /// The option of `softverbs run`.
    pub fn option(&self) -> String {
        format!("--counters {}", self.path.display())
    }

    fn lines(&self) -> Vec<Value> {
        let text = fs::read_to_string(&self.path).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The sum of a field over all lines and some carriers.
    pub fn sum(&self, carriers: &[&str], field: &str) -> u64 {
        let of_line = |line: &Value| {
            carriers.iter().map(|carrier| line[carrier][field].as_u64().unwrap()).sum::<u64>()
        };
        self.lines().iter().map(of_line).sum()
    }

    /// Checks that the programs, which must have ended, completed at least so many send requests
    /// with so many bytes in all, by the carriers that `link` stands for.
    #[track_caller]
    pub fn assert_crossed(&self, link: Link, messages: u64, bytes: u64) {
        let carriers = carriers(link);
        let sent = ["messages_sent", "bytes_sent"].map(|field| self.sum(carriers, field));
        assert!(
            sent[0] >= messages && sent[1] >= bytes,
            "{carriers:?} carried {sent:?} messages and bytes, not {messages} and {bytes}"
        );
    }
}

fn carriers(link: Link) -> &'static [&'static str] {
    match link {
        _ if link.is_shared_memory() => &["ring", "direct"],
        _ if link.is_iwarp() => &["iwarp"],
        _ => &["roce"],
    }
}

/// Runs `body` on a pair that counts, and checks the counts as [`Counters::assert_crossed`] does.
#[track_caller]
pub fn crossing<T>(
    link: Link,
    pair: &Pair,
    messages: u64,
    bytes: u64,
    body: impl FnOnce(&Pair) -> T,
) -> T {
    let counters = Counters::new();
    let result = body(&pair.with_options(&counters.option()));
    counters.assert_crossed(link, messages, bytes);
    result
}

/// Runs a program that takes `-p PORT` as a server and as its client.
pub fn count(pair: &Pair, line: &str) -> Counters {
    let (counters, port) = (Counters::new(), free_port());
    let Pair { server, client } = pair.with_options(&counters.option());
    let server_process = server.serve(&format!("{line} -p {port}"), Listener::Tcp(port));
    all_succeed([server_process, client.start(&format!("{line} -p {port} {}", server.address))]);
    counters
}

fn every_message_is_counted_once(link: Link, pair: &Pair, program: &str) {
    let counters = count(pair, &format!("{program} -e -g 0 -n 10 -s 1000"));
    let fields = ["messages_sent", "bytes_sent", "messages_received", "bytes_received"];
    let all = ["ring", "direct", "roce", "iwarp"];
    for carriers in [&carriers(link)[..1], &all] {
        assert_eq!(fields.map(|field| counters.sum(carriers, field)), [20, 20000, 20, 20000]);
    }
}

fn direct_writes_are_counted_apart(pair: &Pair) {
    let writes = |pair: &Pair| {
        let counters = count(pair, "ib_write_bw -F -n 10 -s 100000");
        [["ring"], ["direct"]].map(|carrier| counters.sum(&carrier, "bytes_sent"))
    };
    assert_eq!(writes(&pair.with_options("--direct off")), [1_000_000, 0]);
    let [ring, direct] = writes(&pair.with_options("--direct open"));
    assert_eq!(ring + direct, 1_000_000);
}

fn the_counters_show_which_path_carried_a_stream(pair: &Pair) {
    const SENDS: u64 = 20_000;
    let promoted = |options: &str, sends: u64| {
        let counters =
            count(&pair.with_options(options), &format!("ib_send_bw -F -s 8 -n {sends}"));
        assert_eq!(counters.sum(&["ring"], "messages_received"), sends, "{options}");
        counters.sum(&["promoted"], "requests_served")
    };
    assert!(promoted("", SENDS) > 0);
    assert_eq!(promoted("--promote always", 100), 100);
    assert!((1..SENDS).contains(&promoted("--promote random", SENDS)));
    let folder = stage::scratch();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    let capture = format!("--capture {}/all.pcapng", folder.path().display());
    for reason in ["--strict", "--fault duplicate=1%", &capture] {
        assert_eq!(promoted(&format!("--promote always {reason}"), 100), 0, "{reason}");
    }
    assert_eq!(promoted("--promote never", SENDS), 0);
    let referred = |options: &str| {
        count(&pair.with_options(options), "ib_send_bw -F -s 100000 -n 50")
            .sum(&["promoted"], "bytes_by_reference")
    };
    assert!(referred("--promote always --direct open") >= 100_000);
    assert_eq!(referred("--promote always --direct off"), 0);
    // So few requests earn a ring only by being large.
    let lone_sends = count(&pair.with_options("--direct open"), "ib_send_lat -F -s 300000 -n 6");
    assert!(lone_sends.sum(&["promoted"], "requests_served") > 0);
    let datagrams = |options: &str| {
        let counters = count(&pair.with_options(options), "ib_send_lat -F -c UD -s 8 -n 1000");
        counters.sum(&["promoted"], "requests_served")
    };
    assert!(datagrams("--promote always") > 1000);
    assert_eq!(datagrams("--promote always --strict"), 0);
}

fn a_killed_process_leaves_its_line(pair: &Pair) {
    for signal in [Signal::TERM, Signal::KILL] {
        let (counters, port) = (Counters::new(), free_port());
        let line = format!("rping -a {} -p {port} -S 100", pair.server.address);
        let site = pair.server.with_options(&counters.option());
        let mut server = site.serve(&format!("{line} -s -P"), Listener::RdmaCm(port));
        pair.client.start(&format!("{line} -c -C 5")).succeeds();
        server.signal(signal);
        server.ends();
        wait_until("the line is written", || !counters.lines().is_empty());
        let [line] = &counters.lines()[..] else { panic!("there are several lines") };
        assert_eq!([&line["program"], &line["device"]], ["rping", "sv0"]);
        assert_eq!(line["host"], *rustix::system::uname().nodename().to_string_lossy());
        // Each ping brings the server two Sends.
        assert_eq!(line["ring"]["messages_received"], 10);
    }
}

fn a_bad_path_is_refused() {
    let site = lone_site().with_options("--counters /nonexistent/counters");
    let mut run = site.start("true");
    assert!(!run.ends().success());
    assert!(run.output().contains("open the counters file"));
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::Veth] {
        for program in ["ibv_rc_pingpong", "ibv_ud_pingpong"] {
            let body = move |pair: &Pair| every_message_is_counted_once(link, pair, program);
            link.add(plan, &format!("counters::{program}"), body).needs(&[Need::Program(program)]);
        }
    }
    Link::Shm
        .add(plan, "counters::direct_writes_are_counted_apart", direct_writes_are_counted_apart)
        .needs(&[Need::Program("ib_write_bw")]);
    Link::Shm
        .add(
            plan,
            "counters::show_which_path_carried_a_stream",
            the_counters_show_which_path_carried_a_stream,
        )
        .needs(&[Need::Program("ib_send_bw")]);
    let reads_and_writes = |pair: &Pair| {
        crossing(Link::NoShm, pair, 60, 100_000, |pair| rping(pair, pair.server.address, 10));
    };
    Link::NoShm.add(plan, "counters::rping", reads_and_writes).needs(&[Need::Program("rping")]);
    Link::Shm
        .add(plan, "counters::a_killed_process_leaves_its_line", a_killed_process_leaves_its_line)
        .needs(&[Need::Program("rping")]);
    plan.add("shm::counters::a_bad_path_is_refused", a_bad_path_is_refused);
}
