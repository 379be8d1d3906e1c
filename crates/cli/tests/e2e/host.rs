//! Hosts: network namespaces that have no name and vanish with their test.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::process::Process;
use crate::stage;

/// A process in a container may be root and still lack the right to make namespaces.
pub fn privileged() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let trial = Command::new("unshare").args(["--net", "true"]).stderr(Stdio::null()).status();
        rustix::process::geteuid().is_root() && trial.is_ok_and(|status| status.success())
    });
    *ANSWER
}

pub fn has_user_namespaces() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let mut trial = Host(None).command(Some(crate::site::NOBODY));
        trial.args(["unshare", "-Urnpf", "--mount-proc", "true"]).stderr(Stdio::null());
        trial.status().is_ok_and(|status| status.success())
    });
    *ANSWER
}

fn in_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().expect("work inside a namespace failed"))
}

/// A namespace, or without root the machine's own.
pub struct Host(Option<File>);

impl Host {
    /// A host on which only loopback is up.
    pub fn new() -> Arc<Self> {
        if !privileged() {
            return Arc::new(Host(None));
        }
        let host = in_thread(|| {
            // SAFETY: only the network namespace is unshared, not the descriptor table.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            Host::at(Path::new("/proc/thread-self/ns/net"))
        });
        host.run("ip link set lo up");
        host
    }

    /// Takes charge of an existing namespace and of all that runs in it.
    pub fn at(namespace: &Path) -> Arc<Self> {
        Arc::new(Host(Some(File::open(namespace).unwrap())))
    }

    /// A path by which other programs can name the namespace.
    pub fn path(&self) -> Option<String> {
        let namespace = self.0.as_ref()?;
        Some(format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd()))
    }

    /// Runs `work` on this host. Sockets that it opens stay here.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        in_thread(|| {
            if let Some(namespace) = &self.0 {
                move_into_link_name_space(namespace.as_fd(), None).unwrap();
            }
            work()
        })
    }

    /// A command that runs its arguments here, in a bare environment, and dies if we do.
    pub fn command(&self, user: Option<u32>) -> Command {
        let mut command = Command::new("/usr/bin/env");
        command.env_clear().env("PATH", stage::search_path()).current_dir("/");
        if let Some(path) = self.path() {
            command.arg("nsenter").arg(format!("--net={path}"));
        }
        command.args(["setpriv", "--pdeathsig=KILL"]);
        if let Some(id) = user.filter(|_| privileged()) {
            command.args([&format!("--reuid={id}"), &format!("--regid={id}"), "--clear-groups"]);
        }
        command
    }

    /// Starts a shell command line with our own privileges and without softverbs.
    pub fn start(&self, line: &str) -> Process {
        Process::start(line.into(), self.command(None).args(["sh", "-ec", line]))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.start(line).succeeds()
    }

    /// The rows of a table in /proc/net, split into columns.
    fn table(&self, name: &str) -> Vec<Vec<String>> {
        let text = self.inside(|| fs::read_to_string(format!("/proc/thread-self/net/{name}")));
        let columns = |line: &str| line.split_whitespace().map(String::from).collect();
        text.unwrap_or_default().lines().skip(1).map(columns).collect()
    }

    /// The local ports of the listening `tcp` or unconnected `udp` sockets, IPv6 included.
    pub fn open_ports(&self, protocol: &str) -> Vec<u16> {
        let state = if protocol == "tcp" { "0A" } else { "07" };
        let rows = [self.table(protocol), self.table(&format!("{protocol}6"))].concat();
        let port = |row: &Vec<String>| u16::from_str_radix(row[1].rsplit(':').next()?, 16).ok();
        rows.iter().filter(|row| row[3] == state).filter_map(port).collect()
    }

    pub fn bytes_received(&self, interface: &str) -> u64 {
        let row = self.table("dev").into_iter().find(|row| row[0] == format!("{interface}:"));
        row.expect("no such interface")[1].parse().unwrap()
    }

    /// The names of the listening Unix sockets; abstract ones begin with `@`.
    pub fn unix_listeners(&self) -> Vec<String> {
        const ACCEPTING: &str = "00010000";
        let listening = self.table("unix").into_iter().filter(|row| row[3] == ACCEPTING);
        listening.filter_map(|row| row.into_iter().nth(7)).collect()
    }

    /// Every process in the namespace, with its name.
    pub fn processes(&self) -> Vec<(Pid, String)> {
        let Some(namespace) = &self.0 else { return Vec::new() };
        let inode = namespace.metadata().unwrap().ino();
        let ours = |entry: std::io::Result<fs::DirEntry>| {
            let path = entry.ok()?.path();
            let pid = Pid::from_raw(path.file_name()?.to_str()?.parse().ok()?)?;
            (fs::metadata(path.join("ns/net")).ok()?.ino() == inode).then_some(())?;
            Some((pid, fs::read_to_string(path.join("comm")).ok()?.trim_end().to_owned()))
        };
        fs::read_dir("/proc").unwrap().filter_map(ours).collect()
    }

    /// Ends what the test's programs left here, such as a keeper.
    pub fn clear(&self) {
        for (pid, _) in self.processes() {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.clear();
    }
}
