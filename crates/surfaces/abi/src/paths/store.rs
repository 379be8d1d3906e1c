//! Keeps trees on disk. Each is named after its contents, and only its live files change, so
//! processes with other settings or in other network namespaces can share the folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use softverbs_os::files::{network_namespace, private_folder, user_folders};
use softverbs_os::keeper::own_library;
use softverbs_sysfs::{Adapter, Tree, write_new};

use super::terms::ROOT;

/// A tree that has not been used for this long is removed when another is made.
const LIFETIME: Duration = Duration::from_secs(3600);

/// Hosts and fabrics that are alike in all else have counters of their own.
pub(super) fn hash(tree: &Tree, adapters: &[Adapter]) -> u64 {
    let fabrics: Vec<_> = adapters.iter().map(|adapter| &adapter.settings.fabric).collect();
    BuildHasherDefault::<DefaultHasher>::new().hash_one((tree, fabrics, network_namespace()))
}

fn root_in(folder: &Path) -> PathBuf {
    folder.join(OsStr::from_bytes(&ROOT[1..]))
}

fn age(tree: &Path) -> io::Result<Duration> {
    Ok(fs::symlink_metadata(tree)?.modified()?.elapsed().unwrap_or_default())
}

/// A name that no other thread or process is using.
fn unique_name(store: &Path) -> PathBuf {
    let random = RandomState::new().hash_one(SystemTime::now());
    store.join(format!(".{}-{random:x}", std::process::id()))
}

fn remove_unused(store: &Path) -> io::Result<()> {
    for entry in fs::read_dir(store)? {
        let (tree, renamed) = (entry?.path(), unique_name(store));
        // Renamed first, so that nobody finds part of a tree.
        if age(&tree)? > LIFETIME && fs::rename(&tree, &renamed).is_ok() {
            fs::remove_dir_all(renamed)?;
        }
    }
    Ok(())
}

fn keep_in(store: &Path, tree: &Tree, hash: u64) -> io::Result<PathBuf> {
    let root = store.join(format!("{hash:016x}"));
    match age(&root) {
        Ok(age) if age > LIFETIME / 2 => {
            let _ = File::open(&root).and_then(|root| root.set_modified(SystemTime::now()));
        }
        Ok(_) => {}
        Err(_) => {
            let _ = remove_unused(store);
            let temporary = unique_name(store);
            let written = write_new(tree, &root_in(&temporary));
            if let Err(error) = written.and_then(|()| fs::rename(&temporary, &root)) {
                let _ = fs::remove_dir_all(temporary);
                // Another process may have been quicker.
                age(&root).or(Err(error))?;
            }
        }
    }
    Ok(root_in(&root))
}

/// Returns a folder that holds `tree`: beside the libraries, or where those are another user's or
/// read-only, in this user's folder in a shared place.
pub(super) fn keep(tree: &Tree, hash: u64) -> io::Result<PathBuf> {
    let attempt =
        |folder| keep_in(&private_folder(private_folder(folder)?.join("devices"))?, tree, hash);
    let beside_library =
        own_library().and_then(|library| Some(Path::new(library).parent()?.into()));
    let folders =
        beside_library.into_iter().chain(user_folders()).filter(|folder| folder.is_absolute());
    folders.map(attempt).find(Result::is_ok).unwrap_or(Err(io::ErrorKind::PermissionDenied.into()))
}
