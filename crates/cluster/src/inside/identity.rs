//! What makes a host a machine of its own, in the eyes of UCX, libfabric, MPI, UCC and NCCL.

use std::fs;
use std::io;
use std::path::Path;

use softverbs_os::random;

use crate::error::{Context, Result};
use crate::folder::{self, HOST};
use crate::layout::{Host, Layout};
use crate::linux::mounts::{self, Covered};
use crate::linux::process;

pub const FILES_IN_ETC: [&str; 3] = ["hostname", "machine-id", "hostid"];
/// Linux's default.
const PID_MAX: u64 = 32768;

/// Gives the calling init's new namespaces the identity of `host`. The `cluster`'s id is random.
pub fn assume(layout: Layout, host: Host, cluster: u128) -> Result<()> {
    process::set_host_name(&host.to_string()).to("set the host's name")?;
    mounts::renew("proc", "/proc".as_ref()).to("mount /proc")?;
    mount_sysfs().to("mount /sys")?;
    mount_ipc().to("mount /dev/shm")?;
    mounts::tmpfs(&folder::path(HOST), 0o755).to("mount the host's folder")?;
    mount_ids(host, cluster).to("mount the host's ids")?;
    separate_pids(layout, host);
    Ok(())
}

pub fn random_id() -> u128 {
    u128::from(random()) << 64 | u128::from(random())
}

/// A new one shows the host's own interfaces. Programs still need the machine's control groups.
fn mount_sysfs() -> io::Result<()> {
    let original = Covered::hold("/sys".as_ref())?;
    mounts::renew("sysfs", "/sys".as_ref())?;
    let cgroups = Path::new("/sys/fs/cgroup");
    if cgroups.exists() { mounts::bind(&original.join("fs/cgroup"), cgroups) } else { Ok(()) }
}

fn mount_ipc() -> io::Result<()> {
    let queues = Path::new("/dev/mqueue");
    if queues.exists() {
        mounts::renew("mqueue", queues)?;
    }
    fs::create_dir_all("/dev/shm")?;
    mounts::tmpfs("/dev/shm".as_ref(), 0o1777)
}

fn mount_ids(host: Host, cluster: u128) -> io::Result<()> {
    // It outlasts a restart of the host, and the boot id does not.
    let machine = cluster.wrapping_mul(2 * u128::from(host.0) + 1);
    let boot = format!("{:032x}", random_id());
    let boot = [&boot[..8], &boot[8..12], &boot[12..16], &boot[16..20], &boot[20..]].join("-");
    let files: [(&str, Vec<u8>); 5] = [
        ("/etc/hostname", format!("{host}\n").into()),
        ("/etc/machine-id", format!("{machine:032x}\n").into()),
        ("/var/lib/dbus/machine-id", format!("{machine:032x}\n").into()),
        ("/etc/hostid", machine.to_be_bytes()[..4].into()),
        ("/proc/sys/kernel/random/boot_id", format!("{boot}\n").into()),
    ];
    for (target, contents) in files.into_iter().filter(|(target, _)| Path::new(target).exists()) {
        let file = folder::path(HOST).join(target[1..].replace('/', "-"));
        fs::write(&file, contents)?;
        mounts::bind(&file, target.as_ref())?;
    }
    Ok(())
}

/// Gives each host a share of the pids to begin in, since UCC takes equal pids for one process. The
/// place within the share is random, because programs name files in the shared `/tmp` by host and pid,
/// and other clusters have the same host names.
fn separate_pids(layout: Layout, host: Host) {
    let most = fs::read_to_string("/proc/sys/kernel/pid_max").unwrap_or_default();
    let share = most.trim().parse().unwrap_or(PID_MAX) / u64::from(layout.hosts);
    let last = share * u64::from(host.0 - 1) + 1 + random() % (share / 2).max(1);
    // A kernel without checkpoint and restore lacks the file.
    let _ = fs::write("/proc/sys/kernel/ns_last_pid", last.to_string());
}
