//! The files that all hosts have in common: the cluster's folder, the hosts' names, the libraries and `ssh`.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use softverbs_config::cluster::{CONFIG, FOLDER};

use super::identity;
use crate::error::{Context, Result};
use crate::folder::{self, DESCRIPTION, HOST, HOSTFILE, LIBRARIES, PROGRAMS, SOCKETS};
use crate::layout::Layout;
use crate::linux::mounts;
use crate::plan::{Driver, Plan};

/// Holds what is mounted elsewhere. `/dev` is the first folder that can take a new entry.
const STAGING: &str = "/dev/.softverbs";
const PROGRAM: &str = "softverbs";
const PROGRAM_NAMES: [&str; 3] = [PROGRAM, "ssh", "rsh"];
/// Where name services of the machine listen, which would answer in place of the cluster's files.
const NAME_CACHES: [&str; 2] = ["/run/nscd", "/var/run/nscd"];

pub fn install(plan: &Plan) -> Result<()> {
    let (layout, driver) = (plan.description.layout, &plan.driver);
    extend_dev().to("mount /dev")?;
    extend_etc(layout, driver).to("mount /etc")?;
    fill_folder(plan).to(format_args!("fill {FOLDER}"))?;

    let program = folder::path(PROGRAMS).join(PROGRAM);
    let programs = PROGRAM_NAMES.map(|name| (name, program.clone()));
    put_in_system("/usr/bin".as_ref(), programs).to("mount the stand-in for ssh")?;
    let libraries =
        driver.preloaded.iter().map(|name| (&**name, folder::path(LIBRARIES).join(name)));
    let system = system_library_folder();
    system.map_or(Ok(()), |system| put_in_system(&system, libraries)).to("mount the libraries")
}

fn staging(name: &str) -> io::Result<PathBuf> {
    let path = Path::new(STAGING).join(name);
    fs::create_dir_all(&path).map(|()| path)
}

/// Leaves an empty folder for each host's devices. An overlay would not do, as its devices do not open.
fn extend_dev() -> io::Result<()> {
    let (dev, pts) = (Path::new("/dev"), Path::new("/dev/pts"));
    if pts.is_dir() {
        // `ptmx` works only from the folder that it is in, so the whole of that is kept. It is mounted on
        // one of its own entries until there is a better place.
        mounts::bind(dev, pts)?;
        let original =
            mounts::make_extensible(dev, &["pts", "ptmx", "infiniband"].map(Into::into))?;
        let machine = staging("machine")?;
        mounts::bind(&original.join("pts"), &machine)?;
        mounts::attach(&machine.join("pts"), pts)?;
        symlink(machine.join("ptmx"), "/dev/ptmx")?;
    } else {
        mounts::make_extensible(dev, &["infiniband".into()])?;
    }
    fs::create_dir("/dev/infiniband")
}

fn hosts_file(layout: Layout) -> String {
    let mut text = String::from("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n");
    for host in layout.hosts() {
        for (index, rail) in layout.rails().enumerate() {
            let name = if index == 0 { format!("{host} ") } else { String::new() };
            text += &format!("{} {name}{}\n", host.address(rail), host.name_on(rail));
        }
    }
    text
}

/// The machine's own, but with no other source of host names than the file.
fn nsswitch_file() -> String {
    let original = fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
    let others = original.lines().filter(|line| !line.trim_start().starts_with("hosts:"));
    others.chain(["hosts: files", ""]).collect::<Vec<_>>().join("\n")
}

/// The dynamic loader reads this whatever a program's environment holds.
fn preload_file(driver: &Driver) -> String {
    let original = fs::read_to_string("/etc/ld.so.preload").unwrap_or_default();
    let ours = driver.preloaded.iter().map(|name| folder::path(LIBRARIES).join(name));
    ours.map(|path| format!("{}\n", path.display())).chain([original]).collect()
}

fn extend_etc(layout: Layout, driver: &Driver) -> io::Result<()> {
    let (etc, additions) = (Path::new("/etc"), staging("etc")?);
    fs::write(additions.join("hosts"), hosts_file(layout))?;
    fs::write(additions.join("nsswitch.conf"), nsswitch_file())?;
    fs::write(additions.join("ld.so.preload"), preload_file(driver))?;
    identity::FILES_IN_ETC.iter().try_for_each(|name| fs::write(additions.join(name), ""))?;
    fs::create_dir(additions.join(Path::new(FOLDER).strip_prefix(etc).expect("it is in /etc")))?;
    if mounts::overlay(&additions, etc).is_err() {
        mounts::add_entries(&additions, &mounts::entries(&additions)?, etc)?;
    }
    let mut caches =
        NAME_CACHES.iter().map(Path::new).filter(|cache| cache.join("socket").exists());
    caches.try_for_each(|cache| mounts::tmpfs(cache, 0o755))
}

fn fill_folder(Plan { description, driver, .. }: &Plan) -> io::Result<()> {
    mounts::tmpfs(FOLDER.as_ref(), 0o755)?;
    let hosts: String = description.layout.hosts().map(|host| format!("{host}\n")).collect();
    fs::write(HOSTFILE, hosts)?;
    fs::write(folder::path(DESCRIPTION), serde_json::to_vec(description)?)?;
    fs::write(CONFIG, &driver.configuration)?;
    DirBuilder::new().mode(0o700).create(folder::path(SOCKETS))?;
    fs::create_dir(folder::path(HOST))?;
    // Only the files are shown, so that what the libraries write beside them ends with the cluster.
    let libraries = folder::path(LIBRARIES);
    fs::create_dir(&libraries)?;
    for name in mounts::entries(&driver.libraries)? {
        if driver.libraries.join(&name).is_file() && !name.as_encoded_bytes().starts_with(b".") {
            mounts::attach(&driver.libraries.join(&name), &libraries.join(&name))?;
        }
    }

    let programs = folder::path(PROGRAMS);
    fs::create_dir(&programs)?;
    mounts::attach(&driver.program, &programs.join(PROGRAM))?;
    PROGRAM_NAMES[1..].iter().try_for_each(|name| symlink(PROGRAM, programs.join(name)))
}

/// The folder of the C library, which is where rdma-core's are too.
fn system_library_folder() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_libc = |name: &str| name.starts_with("libc.so") || name.starts_with("libc-2.");
    let libc = files.find(|file| file.file_name().and_then(|it| it.to_str()).is_some_and(is_libc));
    libc?.parent().map(Into::into)
}

/// Shows each file under its name in a folder of the system. Where the folder cannot take new names,
/// programs still find those by the search path and the preload.
fn put_in_system<'a>(
    system: &Path,
    files: impl IntoIterator<Item = (&'a str, PathBuf)>,
) -> io::Result<()> {
    let (present, absent): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|(name, _)| system.join(name).exists());
    if let Some((first, _)) = absent.first() {
        let additions = staging(first)?;
        absent.iter().try_for_each(|(name, file)| symlink(file, additions.join(name)))?;
        let _ = mounts::overlay(&additions, system);
    }
    present.iter().try_for_each(|(name, file)| mounts::bind(file, &system.join(name)))
}
