//! The `doctor` command: tries what softverbs needs and what makes it fast.

mod trial;

use std::ffi::{CStr, CString};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde_json::json;
use softverbs_config::{Direct, Settings, Transport};
use softverbs_engine::Device;
use softverbs_engine::probe::{self, RocePort, Udp};

use crate::failure::Failure;
use crate::options::DeviceOptions;
use crate::table::{printable, write_json};
use crate::unpack::{self, LIBRARY};
use crate::{cluster, devices};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// Programs run, but more slowly or without something.
    Limited,
    /// Programs cannot run with these options.
    Failed,
}

#[derive(Serialize)]
struct Finding {
    state: Verdict,
    detail: String,
    fix: Option<String>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

fn ok(detail: impl Into<String>) -> Finding {
    Finding { state: Verdict::Ok, detail: detail.into(), fix: None }
}

fn limited(detail: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { state: Verdict::Limited, detail: detail.into(), fix: Some(fix.into()) }
}

fn failed(detail: impl Into<String>, fix: &str) -> Finding {
    limited(detail, fix).fatal_if(true)
}

impl Finding {
    fn fatal_if(mut self, is_needed: bool) -> Self {
        if is_needed && self.state != Verdict::Ok {
            self.state = Verdict::Failed;
        }
        self
    }
}

fn libraries() -> Finding {
    let fix = "set XDG_CACHE_HOME to a folder of yours from which programs may run";
    let folder = match unpack::into_cache() {
        Ok(folder) => folder,
        Err(failure) => return failed(failure.message, fix),
    };
    let path = CString::new(folder.join(LIBRARY.0).into_os_string().into_vec()).unwrap_or_default();
    // SAFETY: it is our own library, which starts nothing on loading. After a failure, `dlerror`
    // gives a C string.
    let error = unsafe {
        let failed = libc::dlopen(path.as_ptr(), libc::RTLD_NOW).is_null();
        failed.then(|| CStr::from_ptr(libc::dlerror()).to_string_lossy())
    };
    error.map_or(ok(format!("they load from {}", folder.display())), |it| failed(it, fix))
}

fn ports(devices: &[Arc<Device>]) -> Result<Finding, Failure> {
    let (mut lines, mut all_active) = (Vec::new(), true);
    for device in devices {
        for (number, port) in devices::ports(device)? {
            let (name, state) = (device.name(), devices::state(&port));
            lines.push(format!("{name} port {number} is {state}, with MTU {}", port.mtu.bytes()));
            all_active &= port.active;
        }
    }
    let detail = lines.join("; ");
    let fix = "bring its interface up and give it an address, or choose another with --port";
    Ok(if all_active { ok(detail) } else { limited(detail, fix) })
}

fn direct_route(settings: &Settings, shared_memory: &Result<bool, String>) -> Finding {
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let opens = || trial::run(Settings { direct: Direct::Open, ..Settings::default() }) == Ok(true);
    let slower = "large Writes and Reads take two copies";
    match shared_memory {
        _ if settings.no_shm || settings.is_iwarp() => {
            limited("it is part of shared memory", "use shared memory")
        }
        _ if settings.direct == Direct::Off => {
            limited(format!("it is switched off, so {slower}"), "leave out --direct off")
        }
        _ if settings.capture.is_some() => {
            limited(format!("a capture is on, so {slower}"), "leave out --capture")
        }
        Ok(true) if !settings.faults.is_empty() => {
            ok("it works, and is not used by QPs whose packets a fault may affect")
        }
        Ok(true) => ok("one process copied straight into another"),
        Err(_) => limited("it is part of shared memory", "make shared memory work"),
        Ok(false) if opens() => limited(
            format!("Yama keeps processes out of each other's memory, so {slower}"),
            "run with --direct open, or: sudo sysctl kernel.yama.ptrace_scope=0",
        ),
        Ok(false) if matches!(yama.trim(), "2" | "3") => limited(
            format!("kernel.yama.ptrace_scope is {}, so {slower}", yama.trim()),
            "sudo sysctl kernel.yama.ptrace_scope=0 (from 3, only a restart lowers it)",
        ),
        Ok(false) => limited(
            format!("the kernel refused a copy between two processes, so {slower}"),
            "allow process_vm_readv and process_vm_writev (Docker: --cap-add SYS_PTRACE), and mount /proc",
        ),
    }
}

fn shared_memory(settings: &Settings, outcome: &Result<bool, String>) -> Finding {
    let is_used = !settings.no_shm && !settings.is_iwarp();
    match outcome {
        Ok(_) if is_used => ok("two processes exchanged data"),
        Ok(_) => limited(
            "it works, but these options use the network on one host too",
            "leave out --no-shm and --transport iwarp",
        ),
        Err(error) => limited(error, "allow memfd_create and Unix sockets, or run with --no-shm")
            .fatal_if(is_used),
    }
}

/// Tries a transport over loopback.
fn wire(udp: &io::Result<Udp>, settings: Settings) -> Finding {
    let outcome = match udp {
        // The trial would only time out.
        Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => {
            return limited("loopback is down, so it was not tried", "ip link set lo up");
        }
        Err(error) if !settings.is_iwarp() => Err(format!("UDP does not work: {error}")),
        _ => {
            trial::run(Settings { udp_port: udp.as_ref().map_or(1, |it| it.free_port), ..settings })
        }
    };
    match outcome {
        Ok(_) => ok("two processes exchanged data over loopback"),
        Err(error) => limited(error, "allow IP sockets and new processes in this sandbox"),
    }
}

fn roce_port(devices: &[Arc<Device>]) -> Result<Finding, Failure> {
    let mut usable = Vec::new();
    for device in devices.iter().filter(|device| !device.settings().is_iwarp()) {
        let settings = device.settings();
        for (_, port) in devices::ports(device)? {
            let entries = port.gids.into_iter().flatten();
            for entry in entries.filter(|entry| settings.no_shm || !entry.gid.ip().is_loopback()) {
                let address = SocketAddr::new(entry.gid.ip(), settings.udp_port).to_string();
                let problem = match probe::roce_port(settings, &entry) {
                    RocePort::Free | RocePort::Shared => {
                        usable.extend((!usable.contains(&address)).then_some(address));
                        continue;
                    }
                    RocePort::Taken => {
                        "is taken, by the kernel's rxe, another user or another fabric".into()
                    }
                    RocePort::Denied(error) => format!("cannot be opened: {error}"),
                };
                let fix = "free it (for rxe: sudo modprobe -r rdma_rxe), or give both ends another with --udp-port";
                let finding = limited(format!("UDP {address} {problem}"), fix);
                return Ok(finding.fatal_if(settings.no_shm));
            }
        }
    }
    Ok(match usable.is_empty() {
        true => ok("not needed: no RoCE port has an address that other hosts could reach"),
        false => ok(format!("UDP {} can be opened; firewalls were not tried", usable.join(", "))),
    })
}

fn offload(udp: &Udp) -> Finding {
    let fix = "use Linux 5.0 or later, outside a sandbox with a network stack of its own";
    match (udp.segments, udp.joins) {
        (true, true) => ok("one call sends, and one receives, many packets"),
        (true, false) => limited("GRO is missing, so RoCE receives each packet by itself", fix),
        (false, _) => limited("GSO is missing, so RoCE sends each packet by itself", fix),
    }
}

fn buffer(udp: &Udp) -> Finding {
    let (detail, wanted) =
        (format!("a socket may buffer {} KiB", udp.buffer >> 10), probe::BUFFER_BYTES);
    if udp.buffer >= wanted {
        return ok(detail);
    }
    let fix = format!("sudo sysctl net.core.rmem_max={wanted} net.core.wmem_max={wanted}");
    limited(detail + ", which limits RoCE's data in flight", fix)
}

fn interface_events() -> Finding {
    match probe::interface_events() {
        Ok(()) => ok("ports follow their interfaces"),
        Err(error) => limited(
            format!("ports will not notice changes: {error}"),
            "allow netlink sockets in this sandbox",
        ),
    }
}

fn processors() -> Finding {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => limited(
            "there is one, so programs that poll take turns",
            "allow two, or have the programs wait for events",
        ),
        count => ok(format!("{count} can be used")),
    }
}

fn open_files() -> Finding {
    match getrlimit(Resource::Nofile).current {
        Some(most @ ..1024) => limited(
            format!("a process may have {most}, and each peer takes some"),
            "ulimit -n 4096",
        ),
        Some(most) => ok(format!("a process may have {most}")),
        None => ok("there is no limit"),
    }
}

fn cluster() -> Finding {
    match cluster::try_one() {
        Ok(Ok(detail)) => ok(detail),
        Ok(Err(denial)) => limited(denial.cause, denial.fix),
        Err(failure) => limited(failure.message, "use `softverbs run`, which needs no namespaces"),
    }
}

/// Nothing here starts a thread, since the trials fork.
fn examine(options: &DeviceOptions) -> Result<Vec<Check>, Failure> {
    let config = options.config()?;
    let settings = config.devices[0].clone();
    let uses = |test: fn(&Settings) -> bool| config.devices.iter().any(test);
    let (needs_roce, needs_iwarp) =
        (uses(|it| it.no_shm && !it.is_iwarp()), uses(Settings::is_iwarp));

    let cluster = cluster();
    let local = trial::run(Settings { direct: settings.direct, ..Settings::default() });
    let udp = probe::udp();
    let roce = wire(&udp, Settings { no_shm: true, ..Settings::default() });
    let iwarp = wire(&udp, Settings { transport: Transport::Iwarp, ..Settings::default() });
    let (ports, roce_port) = match softverbs_engine::devices::create_all(&config.without_capture())
    {
        Ok(devices) => (ports(&devices)?, Some(roce_port(&devices)?)),
        Err(error) => {
            (failed(error.to_string(), "correct the options, or lift the restriction"), None)
        }
    };
    let findings = [
        ("libraries", Some(libraries())),
        ("ports", Some(ports)),
        ("shared_memory", Some(shared_memory(&settings, &local))),
        ("direct_route", Some(direct_route(&settings, &local))),
        ("roce", Some(roce.fatal_if(needs_roce))),
        ("roce_port", roce_port),
        ("udp_offload", udp.as_ref().ok().map(offload)),
        ("udp_buffer", udp.as_ref().ok().map(buffer)),
        ("iwarp", Some(iwarp.fatal_if(needs_iwarp))),
        ("link_events", Some(interface_events())),
        ("cluster", Some(cluster)),
        ("processors", Some(processors())),
        ("open_files", Some(open_files())),
    ];
    let check = |(name, finding): (_, Option<_>)| Some(Check { name, finding: finding? });
    Ok(findings.into_iter().filter_map(check).collect())
}

pub fn run(options: &DeviceOptions, json: bool) -> Result<(), Failure> {
    let (checks, mut out) = (examine(options)?, io::stdout().lock());
    let failed: Vec<_> =
        checks.iter().filter(|it| it.finding.state == Verdict::Failed).map(|it| it.name).collect();
    if json {
        write_json(&mut out, &json!({ "usable": failed.is_empty(), "checks": checks }))?;
    } else {
        for Check { name, finding: Finding { state, detail, fix } } in &checks {
            let state = ["ok", "limited", "FAILED"][*state as usize];
            writeln!(out, "{state:8} {:14} {}", name.replace('_', " "), printable(detail))?;
            fix.iter().try_for_each(|fix| writeln!(out, "{:23} fix: {fix}", ""))?;
        }
    }
    if failed.is_empty() {
        return Ok(());
    }
    Err(Failure::new(format!(
        "programs cannot run with these options: see {}",
        failed.join(", ").replace('_', " ")
    )))
}
