//! Keeps trees on disk. Each is named after its contents and never changes, so processes with
//! other settings or in other network namespaces can share the folder.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use softverbs_os::keeper::own_library;

use super::tree::{Node, Tree};

/// A tree that has not been used for this long is removed when another is made.
const LIFETIME: Duration = Duration::from_secs(3600);
const OTHERS_WRITE: u32 = 0o022;

/// Creates `folder` if need be, and checks that only this user can write to it.
fn private_folder(folder: PathBuf, user: u32) -> io::Result<PathBuf> {
    let found = fs::symlink_metadata(&folder).or_else(|_| {
        let _ = DirBuilder::new().mode(0o755).create(&folder);
        fs::symlink_metadata(&folder)
    })?;
    let ours = found.is_dir() && found.uid() == user && found.mode() & OTHERS_WRITE == 0;
    if ours { Ok(folder) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn write(tree: &Tree, root: &Path) -> io::Result<()> {
    for (path, entry) in tree {
        let path = root.join(path.trim_start_matches('/'));
        let folder = if *entry == Node::Folder { &path } else { path.parent().unwrap_or(root) };
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        match entry {
            Node::Folder => {}
            Node::Symlink(target) => symlink(target, &path)?,
            Node::Text(text) => {
                let mut file =
                    OpenOptions::new().write(true).create_new(true).mode(0o444).open(path)?;
                writeln!(file, "{text}")?;
            }
        }
    }
    Ok(())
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

fn keep_in(store: &Path, tree: &Tree) -> io::Result<PathBuf> {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(tree);
    let root = store.join(format!("{hash:016x}"));
    match age(&root) {
        Ok(age) if age > LIFETIME / 2 => {
            let _ = File::open(&root).and_then(|root| root.set_modified(SystemTime::now()));
        }
        Ok(_) => {}
        Err(_) => {
            let _ = remove_unused(store);
            let temporary = unique_name(store);
            if let Err(error) = write(tree, &temporary).and_then(|()| fs::rename(&temporary, &root))
            {
                let _ = fs::remove_dir_all(temporary);
                // Another process may have been quicker.
                age(&root).or(Err(error))?;
            }
        }
    }
    Ok(root)
}

/// Returns a folder that holds `tree`: beside the libraries, or where those are another user's or
/// read-only, in this user's folder in a shared place.
pub(super) fn keep(tree: &Tree) -> io::Result<PathBuf> {
    // SAFETY: the call has no precondition.
    let user = unsafe { libc::geteuid() };
    let shared = [std::env::temp_dir(), "/dev/shm".into()];
    let shared = shared.map(|place| place.join(format!("softverbs-{user}")));
    let attempt = |folder| {
        keep_in(&private_folder(private_folder(folder, user)?.join("devices"), user)?, tree)
    };
    let beside_library =
        own_library().and_then(|library| Some(Path::new(library).parent()?.into()));
    let folders = beside_library.into_iter().chain(shared).filter(|folder| folder.is_absolute());
    folders.map(attempt).find(Result::is_ok).unwrap_or(Err(io::ErrorKind::PermissionDenied.into()))
}
