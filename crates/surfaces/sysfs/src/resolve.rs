//! Following a path through the tree's links and the machine's.

use crate::tree::{Node, Tree, parent_of};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

#[derive(Debug, PartialEq)]
pub enum Resolved<'a> {
    /// The machine has the path, if anybody does. `via_tree` says that it cannot be reached as it
    /// was written without the tree.
    Real { path: String, via_tree: bool },
    /// It lies in the tree, where it may be missing.
    Ours { path: String, node: Option<&'a Node> },
}

/// Follows an absolute path, but for a link at its very end.
pub fn resolve<'a>(tree: &'a Tree, path: &str) -> Resolved<'a> {
    // The names that are still to come, the next one last.
    let mut rest: Vec<String> = path.rsplit('/').map(String::from).collect();
    let (mut at, mut via_tree, mut links) = (String::new(), false, 0);
    let is_ours = |path: &str| tree.get(path).is_some_and(|node| *node != Node::Shared);
    while let Some(name) = rest.pop() {
        let whole =
            |at: &str| rest.iter().rfold(format!("{at}/{name}"), |it, next| it + "/" + next);
        let next = match name.as_str() {
            _ if is_ours(&at) && tree.get(&at) != Some(&Node::Folder) => {
                return Resolved::Ours { path: whole(&at), node: None };
            }
            "" | "." => continue,
            ".." => parent_of(&at).into(),
            _ => format!("{at}/{name}"),
        };
        via_tree |= is_ours(&next);
        let target = match tree.get(&next) {
            Some(Node::Symlink(target)) => Some(target.clone()),
            Some(_) => None,
            None if is_ours(&at) => return Resolved::Ours { path: whole(&at), node: None },
            // Its links lead to open files, and not to the paths that they show.
            None if next == "/proc" => return Resolved::Real { path: whole(&at), via_tree },
            None => rustix::fs::readlink(&next, []).ok().and_then(|it| it.into_string().ok()),
        };
        match target.filter(|_| !rest.is_empty() && links < MAX_LINKS) {
            Some(target) => {
                links += 1;
                at.truncate(if target.starts_with('/') { 0 } else { at.len() });
                rest.extend(target.rsplit('/').map(String::from));
            }
            None => at = next,
        }
    }
    match is_ours(&at) {
        true => Resolved::Ours { node: tree.get(&at), path: at },
        false if at.is_empty() => Resolved::Real { path: "/".into(), via_tree },
        false => Resolved::Real { path: at, via_tree },
    }
}

/// Where the machine has a folder, with every link followed.
pub(crate) fn real_folder(path: &str) -> String {
    let (Resolved::Real { path, .. } | Resolved::Ours { path, .. }) =
        resolve(&Tree::default(), &format!("{path}/"));
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_leads_into_the_tree_and_out_again() {
        let mut tree = Tree::default();
        tree.folder("/dev/ours/deep").file("name", 1);
        tree.link("/dev/ours/link", "/dev/ours/deep");
        let ours = |path: &str| match resolve(&tree, path) {
            Resolved::Ours { path, node } => (path, node.is_some()),
            real => panic!("{real:?}"),
        };
        assert_eq!(ours("//dev/./ours/link/name"), ("/dev/ours/deep/name".into(), true));
        assert_eq!(ours("/dev/ours/link"), ("/dev/ours/link".into(), true));
        assert_eq!(ours("/dev/ours/link/"), ("/dev/ours/deep".into(), true));
        assert_eq!(ours("/dev/ours/absent/.."), ("/dev/ours/absent/..".into(), false));
        assert_eq!(ours("/dev/ours/deep/name/"), ("/dev/ours/deep/name/".into(), false));
        let real = |path: &str, via_tree| Resolved::Real { path: path.into(), via_tree };
        assert_eq!(resolve(&tree, "/dev/ours/link/../../null"), real("/dev/null", true));
        assert_eq!(resolve(&tree, "/dev/ours.old"), real("/dev/ours.old", false));
        assert_eq!(tree.additions_to("/dev").map(|it| it.0).collect::<Vec<_>>(), ["ours"]);
    }
}
