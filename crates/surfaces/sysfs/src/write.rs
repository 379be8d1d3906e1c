//! Writing a tree as real files.

use std::cell::OnceCell;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use softverbs_engine::{Device, HostCounts, Settings};
use softverbs_os::files::with_lock;

use crate::adapter::Adapter;
use crate::tree::{Node, Tree};
use crate::{counters, describe};

const READ_ONLY: u32 = 0o444;
/// A live file is rewritten in place, so that a program which keeps it open sees the change.
const REWRITABLE: u32 = 0o644;

/// A file of Linux's that anyone can open, and that fails a read from its start with `errno`.
pub fn failing_file(errno: i32) -> &'static str {
    if errno == libc::EIO { "/proc/self/mem" } else { "/proc/self/ns/mnt" }
}

fn place(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}

fn create_file(path: &Path, mode: u32, contents: &[u8]) -> io::Result<()> {
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(contents)
}

fn create(path: &Path, node: &Node) -> io::Result<()> {
    match node {
        Node::Shared | Node::Folder => DirBuilder::new().mode(0o755).create(path),
        Node::File(contents) => create_file(path, READ_ONLY, contents),
        Node::Live(_) => create_file(path, REWRITABLE, b""),
        Node::Failing(_) => create_file(path, READ_ONLY, b""),
        Node::Device => symlink("/dev/null", path),
        Node::Symlink(target) => symlink(target, path),
    }
}

/// Writes the tree into a new folder. Its live and its failing files are left empty.
pub fn write_new(tree: &Tree, root: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(root)?;
    tree.entries().try_for_each(|(path, node)| create(&place(root, path), node))
}

/// Gives a live file the text of this moment. The lock keeps an older count from replacing a newer.
pub fn update_file(path: &Path, text: impl FnOnce() -> String) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    with_lock(&file, || {
        let (mut old, new) = (String::new(), text());
        (&file).read_to_string(&mut old)?;
        if old != new {
            file.write_all_at(new.as_bytes(), 0)?;
            file.set_len(new.len() as u64)?;
        }
        Ok(())
    })
}

/// Whether the file at `path` is what [`create`] would make, but for a live file's text.
fn is_current(path: &Path, node: &Node) -> bool {
    let Ok(found) = fs::symlink_metadata(path) else { return false };
    let leads_to = |target: &str| fs::read_link(path).is_ok_and(|it| it == Path::new(target));
    match node {
        Node::Shared | Node::Folder => found.is_dir(),
        Node::File(contents) => found.is_file() && fs::read(path).is_ok_and(|it| it == *contents),
        Node::Live(_) | Node::Failing(_) => found.is_file(),
        Node::Device => leads_to("/dev/null"),
        Node::Symlink(target) => leads_to(target),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Removes from one of our own folders whatever the tree no longer has.
fn prune(tree: &Tree, root: &Path, folder: &str) -> io::Result<()> {
    for entry in fs::read_dir(place(root, folder))? {
        let entry = entry?;
        if tree.get(&format!("{folder}/{}", entry.file_name().to_string_lossy())).is_none() {
            remove(&entry.path())?;
        }
    }
    Ok(())
}

/// Writes the files of `devices` under `root`, as `root/sys` and `root/dev/infiniband`, with the
/// counters of this moment. Called again, it changes only what has changed, and keeps the folders,
/// so they may be mounted elsewhere. The caller must be in the devices' network namespace.
pub fn export(devices: &[Arc<Device>], root: &Path) -> io::Result<()> {
    export_with(devices, root, counters::gather)
}

/// Like [`export`], with the counts that `counts_of` gives for each device.
pub fn export_with(
    devices: &[Arc<Device>],
    root: &Path,
    counts_of: fn(&Settings) -> HostCounts,
) -> io::Result<()> {
    let adapters = Adapter::all(devices).map_err(io::Error::other)?;
    let (tree, counts) = (describe(&adapters), vec![OnceCell::new(); adapters.len()]);
    fs::create_dir_all(root)?;
    for (name, node) in tree.entries() {
        let path = place(root, name);
        let node = match *node {
            Node::Failing(libc::EINVAL) => &Node::Symlink(failing_file(libc::EINVAL).into()),
            _ => node,
        };
        if !is_current(&path, node) {
            remove(&path).and_then(|()| create(&path, node))?;
        } else if *node == Node::Folder {
            prune(&tree, root, name)?;
        }
        if let Node::Live(live) = node {
            let (adapter, counts) =
                (&adapters[live.adapter as usize], &counts[live.adapter as usize]);
            let counts = || counts.get_or_init(|| counts_of(&adapter.settings)).clone();
            update_file(&path, || live.text(adapter, counts))?;
        }
    }
    Ok(())
}
