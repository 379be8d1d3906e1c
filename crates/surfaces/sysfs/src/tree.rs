//! Files, folders and links by their paths, laid over those that the machine has.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::live::Live;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// A folder of the machine's, such as `/sys/class`, to which we only add.
    Shared,
    /// One that holds only what the tree says.
    Folder,
    File(Vec<u8>),
    /// A file whose text changes while the rest of the tree stays as it is.
    Live(Live),
    /// A file that can be opened, and that fails each read with this error number.
    Failing(i32),
    /// Programs check only that it is a character device which they may read and write.
    Device,
    Symlink(String),
}

/// Each key is an absolute path that leads through no link. Every entry's parent is an entry too.
#[derive(Debug, Default, Hash)]
pub struct Tree(BTreeMap<String, Node>);

pub(crate) fn parent_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// The call is made directly, since the preload would answer from the tree.
pub(crate) fn really_exists(path: &str) -> bool {
    rustix::fs::lstat(path).is_ok()
}

impl Tree {
    pub fn get(&self, path: &str) -> Option<&Node> {
        self.0.get(path)
    }

    /// Each folder comes before what it holds.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (&str, &Node)> {
        self.0.iter().map(|(path, node)| (path.as_str(), node))
    }

    /// What a listing of a [shared](Node::Shared) folder lacks.
    pub fn additions_to(&self, folder: &str) -> impl Iterator<Item = (&str, &Node)> {
        let is_shared = self.get(folder) == Some(&Node::Shared);
        self.entries().filter_map(move |(path, node)| {
            let is_added = is_shared && parent_of(path) == folder && !really_exists(path);
            is_added.then(|| (&path[folder.len() + 1..], node))
        })
    }

    pub(crate) fn add(&mut self, path: &str, node: Node) {
        self.add_parent_of(path);
        self.0.insert(path.into(), node);
    }

    fn add_parent_of(&mut self, path: &str) {
        let parent = parent_of(path);
        if !parent.is_empty() && self.get(parent).is_none() {
            self.add_parent_of(parent);
            let is_in_shared = self.get(parent_of(parent)).is_none_or(|it| *it == Node::Shared);
            let node =
                if is_in_shared && really_exists(parent) { Node::Shared } else { Node::Folder };
            self.0.insert(parent.into(), node);
        }
    }

    /// For adding to `path`, which hides anything that the machine has there.
    pub(crate) fn folder(&mut self, path: impl Into<String>) -> Folder<'_> {
        let path = path.into();
        self.add(&path, Node::Folder);
        Folder { tree: self, path }
    }

    /// The link is relative, as in sysfs, so that it holds wherever the tree is written.
    pub(crate) fn link(&mut self, path: &str, target: &str) {
        let (from, to) = (parent_of(path).split('/'), target.split('/'));
        // As in sysfs, the way leads through the target's own name even if it is an ancestor.
        let common =
            from.clone().zip(parent_of(target).split('/')).take_while(|(a, b)| a == b).count();
        let steps: Vec<_> = from.skip(common).map(|_| "..").chain(to.skip(common)).collect();
        self.add(path, Node::Symlink(steps.join("/")));
    }
}

pub(crate) struct Folder<'a> {
    tree: &'a mut Tree,
    path: String,
}

impl Folder<'_> {
    pub fn add(&mut self, name: &str, node: Node) {
        self.tree.add(&format!("{}/{name}", self.path), node);
    }

    /// A file with this text and a newline.
    pub fn file(&mut self, name: &str, text: impl Display) {
        self.add(name, Node::File(format!("{text}\n").into()));
    }

    pub fn link(&mut self, name: &str, target: &str) {
        self.tree.link(&format!("{}/{name}", self.path), target);
    }

    /// What the kernel gives every device, for one that has no power management.
    pub fn add_common(&mut self, subsystem: &str, uevent: impl Display) {
        self.link("subsystem", subsystem);
        self.file("uevent", uevent);
        self.add("power/autosuspend_delay_ms", Node::Failing(libc::EIO));
        let states = [
            ("async", "disabled"),
            ("control", "auto"),
            ("runtime_active_kids", "0"),
            ("runtime_active_time", "0"),
            ("runtime_enabled", "disabled"),
            ("runtime_status", "unsupported"),
            ("runtime_suspended_time", "0"),
            ("runtime_usage", "0"),
        ];
        states.iter().for_each(|(name, state)| self.file(&format!("power/{name}"), state));
    }
}
