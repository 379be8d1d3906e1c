//! The configuration file: its options, its devices and their limits.

mod devinfo;
mod several;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use softverbs_config::Setting;
use tempfile::TempDir;

use crate::clients::{assert_mentions, converse, converse_alike};
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::site::{Listener, Site};
use crate::stage;

/// A file that every user can read, in a folder that every user can write to.
pub struct Saved {
    folder: TempDir,
    pub path: String,
}

impl Saved {
    pub fn new(contents: impl AsRef<[u8]>) -> Self {
        let folder = stage::scratch();
        let path = folder.path().join("saved").display().to_string();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        Self { folder, path }
    }

    pub fn option(&self) -> String {
        format!("--config {}", self.path)
    }
}

/// What `ibv_devinfo -v` says of the first device, or of its first port.
fn reported(site: &Site) -> BTreeMap<String, String> {
    let output = site.start("ibv_devinfo -v").succeeds();
    let pairs = output.lines().rev().filter_map(|line| line.split_once(':'));
    pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect()
}

/// Runs a command that must fail, and returns its one line.
#[track_caller]
fn complaint(site: &Site, line: &str) -> String {
    let mut process = site.host.start(line);
    assert_eq!(process.ends().code(), Some(1));
    assert_eq!(process.output().lines().count(), 1);
    process.output()
}

fn a_flag_beats_a_variable_which_beats_the_file() {
    let (site, file) = (lone_site(), Saved::new("name = 'hca'\nport = '127.0.0.2'"));
    let devices =
        |line: &str| site.host.run(&format!("export SOFTVERBS_CONFIG={}; {line}", file.path));
    assert_mentions(&devices("softverbs devices"), &["hca", "127.0.0.2"]);
    assert_mentions(&devices("SOFTVERBS_PORT=127.0.0.3 softverbs devices"), &["hca", "127.0.0.3"]);
    let both = "SOFTVERBS_PORT=127.0.0.3 softverbs devices --port 127.0.0.4";
    assert_mentions(&devices(both), &["hca", "127.0.0.4"]);
}

fn the_file_is_found_after_a_change_of_directory() {
    let (site, file) = (lone_site(), Saved::new("name = 'hca'\ncounters = 'counted'"));
    let (folder, cache) = (file.folder.path().display(), stage::folder().display());
    let run = format!("XDG_CACHE_HOME={cache} softverbs run {} --config saved", site.options);
    let output = site.host.run(&format!("cd {folder}; {run} -- env -C / ibv_devices"));
    assert_mentions(&output, &["hca"]);
    assert!(file.folder.path().join("counted").exists());
}

fn every_option_is_documented() {
    let read =
        |name| fs::read_to_string(stage::sources().join("../../../docs").join(name)).unwrap();
    let page = read("configuration.md");
    for setting in Setting::all().filter(|setting| setting.key() != "config") {
        assert!(page.contains(&format!("`{}`", setting.key())), "{}", setting.key());
    }
    for limit in softverbs_engine::limits::Limit::all() {
        assert!(page.contains(&format!("`{}`", limit.key)), "{}", limit.key);
    }
}

fn a_bad_file_is_refused_in_one_line() {
    let site = lone_site();
    let devices = |path: &str| complaint(&site, &format!("softverbs devices --config {path}"));
    let file = Saved::new("\u{feff}# job\r\nfabrik = 'x'\r\n");
    let expected =
        format!("softverbs: {}:2: unknown key `fabrik`; the nearest is `fabric`\n", file.path);
    assert_eq!(devices(&file.path), expected);
    // The libraries say the same when the file has changed since `run` or `env` checked it.
    let mut program = site.start(&format!("env SOFTVERBS_CONFIG={} ibv_devices", file.path));
    assert!(!program.ends().success() && program.output().starts_with(&expected));

    fs::File::create(&file.path).unwrap().set_len(1 << 40).unwrap();
    assert_mentions(&devices(&file.path), &["larger than the limit of 1 MiB"]);
    site.host.run(&format!("rm {0}; mkfifo {0}", file.path));
    assert_mentions(&devices(&file.path), &["must be a plain file"]);
    assert_mentions(&devices("/absent.toml"), &["/absent.toml: No such file"]);
}

const SMALL: &str = "[limits]
max_qp = 5\nmax_qp_wr = 100\nmax_sge = 4\nmax_sge_rd = 2\nmax_qp_rd_atom = 3\nmax_qp_init_rd_atom = 6
max_cq = 7\nmax_cqe = 300\nmax_mr = 9\nmax_mw = 0\nmax_pd = 10\nmax_ah = 11\nmax_srq = 0
max_mr_size = 0x20000\nmax_msg_sz = 0x1000\nmax_mtu = 1024\natomics = false
max_inline_data = 48\nmemlock = '64 KiB'";

fn limits_are_reported_and_enforced() {
    let file = Saved::new(SMALL);
    let site = lone_site().with_options(&file.option());
    let reported = reported(&site);
    for (key, value) in SMALL.lines().filter_map(|line| line.split_once(" = ")) {
        if !["atomics", "max_inline_data", "memlock"].contains(&key) {
            assert_eq!(reported[key].split(' ').next(), Some(value), "{key}");
        }
    }
    let program = stage::compile("limits", "programs/limits.c", "-libverbs");
    assert_eq!(site.start(&format!("{program} 48 65536")).succeeds(), "every limit holds\n");
}

/// Each takes its read depths, or its queues' sizes, from the device.
fn clients_fit_a_small_device(pair: &Pair) {
    let file = Saved::new(
        "[limits]\nmax_qp_wr = 150\nmax_qp_rd_atom = 2\nmax_qp_init_rd_atom = 2\nmax_inline_data = 32\nmax_mtu = 512",
    );
    let (pair, port) = (pair.with_options(&file.option()), free_port());
    let line = |_: &Site| format!("ib_read_bw -R -F -n 20 -p {port}");
    let [_, output] = converse_alike(&pair, Listener::RdmaCm(port), line);
    assert_mentions(&output, &["Outstand reads  : 2", "512[B]"]);

    let (address, port) = (pair.server.address, free_port());
    let rstream = format!("rstream -T b -p {port} -C 20 -S 4096 -I 1");
    let (server, client) = (format!("{rstream} -b {address}"), format!("{rstream} -s {address}"));
    converse(&pair, Listener::RdmaCm(port), &server, &client);
}

/// `bench` is written on the Rust crate alone, which reads the file for itself.
fn the_rust_crate_reads_the_file() {
    let file = Saved::new(
        "port = '127.0.0.2'\n[limits]\natomics = false\nmax_sge = 1\nmax_inline_data = 0\n\
         max_qp_rd_atom = 2\nmax_qp_init_rd_atom = 2",
    );
    let line = format!("SOFTVERBS_CONFIG={} softverbs bench --millis 1", file.path);
    let output = lone_site().host.run(&line);
    assert_mentions(&output, &["127.0.0.2", "\nread "]);
    assert!(!output.contains("fetch-add"));
}

pub fn add_tests(plan: &mut Plan) {
    plan.add("shm::config::the_rust_crate_reads_the_file", the_rust_crate_reads_the_file)
        .needs(&[Need::Root]);
    plan.add(
        "shm::config::a_flag_beats_a_variable_which_beats_the_file",
        a_flag_beats_a_variable_which_beats_the_file,
    );
    plan.add(
        "shm::config::the_file_is_found_after_a_change_of_directory",
        the_file_is_found_after_a_change_of_directory,
    )
    .needs(&[Need::Program("ibv_devices")]);
    plan.add("shm::config::every_option_is_documented", every_option_is_documented);
    plan.add("shm::config::a_bad_file_is_refused_in_one_line", a_bad_file_is_refused_in_one_line)
        .needs(&[Need::Program("ibv_devices")]);
    plan.add("shm::config::limits_are_reported_and_enforced", limits_are_reported_and_enforced)
        .needs(&[Need::Compiler, Need::Program("ibv_devinfo")]);
    for link in [Link::Shm, Link::Iwarp] {
        link.add(plan, "config::clients_fit_a_small_device", clients_fit_a_small_device)
            .needs(&[Need::Program("ib_read_bw"), Need::Program("rstream")]);
    }
    several::add_tests(plan);
    devinfo::add_tests(plan);
}
