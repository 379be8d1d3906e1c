//! Writes the embedded libraries to a folder that no other user can change.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{StatVfsMountFlags, statvfs};
use softverbs_os::user;

use crate::failure::Failure;

softverbs_embed::libraries!();

/// Readable by all, since a program may change its user before its first RDMA call.
const MODE: u32 = 0o755;
const GROUP_WRITE: u32 = 0o020;
const OTHER_WRITE: u32 = 0o002;
const STICKY: u32 = 0o1000;

/// What the dynamic loader takes as a separator or a substitution, with no way to escape it.
const LOADER_SYNTAX: &[u8] = b":;$";

pub fn has_any(path: &Path, bytes: &[u8]) -> bool {
    path.as_os_str().as_bytes().iter().any(|byte| bytes.contains(byte))
}

fn require(condition: bool, otherwise: &str) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::Error::other(otherwise)) }
}

/// Checks that libraries can be loaded from under `folder`, and that it cannot be swapped.
fn check_place(folder: &Path) -> io::Result<()> {
    require(!has_any(folder, LOADER_SYNTAX), "a library's path cannot contain ':', ';' or '$'")?;
    require(!statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "mounted noexec")?;
    for ancestor in folder.ancestors() {
        let mode = fs::metadata(ancestor)?.mode();
        require(mode & (OTHER_WRITE | STICKY) != OTHER_WRITE, "other users can replace it")?;
    }
    Ok(())
}

/// Creates `folder` if need be, and checks that it is this user's alone.
fn own_folder(folder: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(MODE).create(folder) {
        Ok(()) => fs::set_permissions(folder, Permissions::from_mode(MODE))?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    let metadata = fs::symlink_metadata(folder)?;
    require(metadata.is_dir(), "not a folder")?;
    require(metadata.uid() == user(), "it belongs to another user")?;
    require(metadata.mode() & (GROUP_WRITE | OTHER_WRITE) == 0, "other users can write to it")
}

/// The nanoseconds of the time of a file that this build has written and nobody has changed since.
/// Checking that is far quicker than reading it.
fn mark() -> u32 {
    let hash = u64::from_str_radix(CONTENT_HASH, 16).expect("the macro wrote a number");
    (hash % 999_999_999 + 1) as u32
}

fn holds(path: &Path, contents: &[u8]) -> bool {
    let Ok(metadata) = fs::metadata(path) else { return false };
    // Archives and some file systems keep whole seconds only.
    metadata.len() == contents.len() as u64
        && (metadata.mtime_nsec() == i64::from(mark())
            || fs::read(path).is_ok_and(|found| found == contents))
}

/// Replaces the file in one step, so that neither a running program nor a parallel `run` sees
/// part of it.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    // The kernel would refuse with SIGXFSZ, which kills.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    let advice = "the libraries are longer than `ulimit -f` allows; run softverbs once without it";
    require(limit.is_none_or(|limit| contents.len() as u64 <= limit), advice)?;
    // Containers that share a folder may also share a pid.
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let name = format!(".unpacking-{}-{}", std::process::id(), now.as_nanos());
    let temporary = path.with_file_name(name);
    let mut file = File::create_new(&temporary)?;
    file.write_all(contents)
        .and_then(|()| file.set_permissions(Permissions::from_mode(MODE)))
        // A crash must not leave the mark on a file whose contents were lost.
        .and_then(|()| file.sync_data())
        .map(|()| drop(file.set_modified(UNIX_EPOCH + Duration::new(now.as_secs(), mark()))))
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// Writes whichever libraries are missing or differ.
fn fill(folder: &Path) -> io::Result<()> {
    for &(name, contents) in [&LIBRARY].into_iter().chain(FACADES) {
        let path = folder.join(name);
        if !holds(&path, contents) {
            replace(&path, contents)?;
        }
    }
    Ok(())
}

/// Whether `folder` has our libraries, and none of the user's.
pub fn holds_only_ours(folder: &Path) -> bool {
    let is_ours = |entry: fs::DirEntry| {
        let name = entry.file_name();
        name.as_bytes().starts_with(b".")
            || [&LIBRARY].into_iter().chain(FACADES).any(|(ours, _)| name == *ours)
    };
    folder.join(LIBRARY.0).exists()
        && fs::read_dir(folder).is_ok_and(|all| all.flatten().all(is_ours))
}

/// Places for the cache, best first. Shared ones come last because they are cleaned from time to
/// time, after which another user could take the name.
fn places() -> impl Iterator<Item = PathBuf> {
    let named = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    // Under sudo these may still name the caller's folders, which must not gain root's files.
    let is_ours = |path: &PathBuf| {
        let nearest = path.ancestors().find_map(|ancestor| fs::metadata(ancestor).ok());
        nearest.is_some_and(|metadata| metadata.uid() == user())
    };
    let home = named("HOME").filter(|home| home.is_dir());
    let personal = [
        named("XDG_CACHE_HOME"),
        // Root's home is closed to the users that its programs may become.
        (user() == 0).then(|| "/var/cache".into()),
        home.map(|home| home.join(".cache")),
        named("XDG_RUNTIME_DIR"),
    ];
    let shared =
        named("TMPDIR").into_iter().chain(["/tmp", "/var/tmp", "/dev/shm"].map(Into::into));
    personal.into_iter().flatten().filter(is_ours).chain(shared)
}

fn into_place(place: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(MODE).create(place)?;
    let place = place.canonicalize()?;
    require(!has_any(&place, b" "), "a preloaded library's path cannot contain a space")?;
    check_place(&place)?;
    let cache = place.join(format!("softverbs-{}", user()));
    let folder = cache.join(CONTENT_HASH);
    own_folder(&cache)?;
    own_folder(&folder)?;
    fill(&folder)?;
    Ok(folder)
}

/// Unpacks into the first place that will do, in a folder named after the libraries' contents.
pub fn into_cache() -> Result<PathBuf, Failure> {
    // A cluster's hosts load theirs into every program, and a second copy would be loaded beside them.
    let installed = softverbs_cluster::library_folder();
    if holds(&installed.join(LIBRARY.0), LIBRARY.1) {
        return Ok(installed);
    }
    let mut reasons = Vec::new();
    for place in places() {
        match into_place(&place) {
            Ok(folder) => return Ok(folder),
            Err(error) => reasons.push(format!("{}: {error}", place.display())),
        }
    }
    let reasons = reasons.join("; ");
    Err(Failure::new(format!("nowhere to unpack the libraries, so set XDG_CACHE_HOME ({reasons})")))
}

/// Unpacks straight into the user's folder, so that the paths outlast an upgrade.
pub fn into_chosen(dir: &Path) -> Result<PathBuf, Failure> {
    let attempt = || {
        DirBuilder::new().recursive(true).mode(MODE).create(dir)?;
        let folder = dir.canonicalize()?;
        check_place(&folder)?;
        let metadata = fs::metadata(&folder)?;
        require([0, user()].contains(&metadata.uid()), "it belongs to another user")?;
        require(metadata.mode() & OTHER_WRITE == 0, "other users can write to it")?;
        let foreign = FACADES.iter().any(|(name, _)| folder.join(name).exists())
            && !folder.join(LIBRARY.0).exists();
        require(!foreign, "it holds rdma-core's own libraries")?;
        fill(&folder).map(|()| folder)
    };
    attempt()
        .map_err(|error| Failure::new(format!("cannot unpack into {}: {error}", dir.display())))
}
