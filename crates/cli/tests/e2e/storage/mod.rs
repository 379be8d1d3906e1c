//! `softverbs target` and `softverbs copy`, with libiscsi, QEMU, tgt and the kernel as their peers.

mod commands;
mod failures;
mod identity;
mod in_use;
mod kernel;
mod libiscsi;
mod stalls;
mod tgt;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use softverbs::{Device, Fabric};
use softverbs_storage::{InitiatorOptions, RemoteDisk};
use tempfile::TempDir;

pub use self::tgt::Tgt;
use crate::applications::noise;
use crate::link::{free_port, lone_site};
use crate::plan::Plan;
use crate::process::Process;
use crate::site::Site;
use crate::stage;

pub const TARGET: &str = "iqn.2026-01.org.example:disk";
/// QEMU's default name.
pub const INITIATOR: &str = "iqn.2008-11.org.linux-kvm";
pub const ISER_PORT: u16 = 3260;
const SCHEMES: [&str; 2] = ["iser", "srp"];

/// Makes a file that every user can write to.
pub fn create(path: &Path, contents: &[u8]) {
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
}

/// A folder with the file `disk`, which holds `noise(len, 0)`.
struct Folder(TempDir);

impl Folder {
    fn with_disk(len: usize) -> Self {
        Self::filled(stage::scratch(), len)
    }

    /// For libiscsi's tools, which give up on a command after a second: a busy disk may take that.
    fn in_memory(len: usize) -> Self {
        Self::filled(stage::folder_in(Path::new("/dev/shm"), 0o1777), len)
    }

    fn filled(folder: TempDir, len: usize) -> Self {
        create(&folder.path().join("disk"), &noise(len, 0));
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn create(&self, name: &str, contents: &[u8]) {
        create(&self.path(name), contents);
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Starts a program in the folder.
    fn start(&self, site: &Site, line: &str) -> Process {
        site.start(&format!("env -C {} {line}", self.0.path().display()))
    }

    /// Runs a program that must fail, and say why in these words.
    #[track_caller]
    fn fails(&self, site: &Site, line: &str, words: &str) {
        let mut process = self.start(site, line);
        let (status, output) = (process.ends(), process.output());
        assert!(status.code().is_some_and(|code| code > 0) && output.contains(words), "{output}");
    }

    /// Serves both protocols, with further options and the files in `arguments`.
    fn serve(&self, site: &Site, arguments: &str) -> Served {
        Served::ready(self.start(site, &target_line(site, arguments)))
    }

    /// Copies new data of an odd length to a disk and back, and returns it.
    fn round_trip(&self, site: &Site, url: &str, len: usize) -> Vec<u8> {
        let data = noise(len | 1, fastrand::u64(..));
        self.create("there", &data);
        self.start(site, &format!("softverbs copy there {url}")).succeeds();
        self.start(site, &format!("softverbs copy --length {} {url} back", data.len())).succeeds();
        assert!(self.read("back") == data, "what came back from {url} differs");
        data
    }
}

fn target_line(site: &Site, arguments: &str) -> String {
    let [iser, srp] = [(); 2].map(|()| format!("{}:{}", site.address, free_port()));
    format!("softverbs target --iser {iser} --srp {srp} --name {TARGET} {arguments}")
}

/// A running `softverbs target`. Tests connect by what it has printed.
struct Served(Process);

impl Served {
    fn ready(mut process: Process) -> Self {
        process.prints("\nready\n");
        Self(process)
    }

    /// The first word of its output that begins so.
    fn word(&self, start: &str) -> String {
        let output = self.0.output();
        output.split([' ', '\n', '\'']).find(|word| word.starts_with(start)).unwrap().into()
    }

    fn url(&self, scheme: &str, lun: u8) -> String {
        format!("{}{lun}", self.word(&format!("{scheme}://")).strip_suffix('0').unwrap())
    }

    /// Returns all that it has printed.
    fn stop(mut self) -> String {
        self.0.signal(Signal::TERM);
        self.0.succeeds()
    }
}

/// A target on a fabric that this process can join.
struct Nearby {
    fabric: Fabric,
    site: Site,
}

impl Nearby {
    fn new() -> Self {
        let (fabric, site) = (Fabric::new().unwrap(), lone_site());
        let options = format!("--port 127.0.0.1 --fabric {}", fabric.name());
        Self { fabric, site: Site { options, ..site } }
    }

    fn with_device<T: Send>(&self, work: impl FnOnce(&Device) -> T + Send) -> T {
        self.site.host.inside(|| work(&self.fabric.device().unwrap()))
    }

    fn with_disk<T: Send>(&self, url: &str, work: impl FnOnce(RemoteDisk) -> T + Send) -> T {
        let (url, options) = (url.parse().unwrap(), InitiatorOptions::new());
        self.with_device(|device| work(RemoteDisk::open(device, &url, &options).unwrap()))
    }
}

/// Root's commands in a folder, and those that undo them however the test ends.
struct Setup(Process, String);

impl Setup {
    fn new(folder: &Folder, site: &Site, commands: &str, undoing: &str) -> Self {
        let place = folder.0.path().display();
        let mut setup = Self(
            site.host.start(&format!("cd {place}; {commands}")),
            format!("cd {place}; {undoing}"),
        );
        setup.0.succeeds();
        setup
    }

    /// Makes ext4 in the file `disk`, and mounts it on the folder `mount`, which all may write to.
    fn ext4(folder: &Folder, site: &Site) -> Self {
        let mount = "mkfs.ext4 -qF disk; mkdir -p mount; mount -o loop disk mount; chmod 777 mount";
        Self::new(folder, site, mount, "fsfreeze -u mount; umount -l mount")
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        let mut shell = std::process::Command::new("sh");
        shell.env("PATH", stage::search_path()).args(["-c", &self.1]);
        Process::start(self.1.clone(), &mut shell).ends();
    }
}

pub fn add_tests(plan: &mut Plan) {
    commands::add_tests(plan);
    failures::add_tests(plan);
    identity::add_tests(plan);
    in_use::add_tests(plan);
    stalls::add_tests(plan);
    libiscsi::add_tests(plan);
    tgt::add_tests(plan);
    kernel::add_tests(plan);
}
