//! Cargo keeps the crates in layers. This checks the layers inside each crate of the core.
//!
//! The files and folders of a crate's `src`, and of any folder that has a subfolder, may not import
//! each other in a circle. Only the files of a folder with no subfolder may. Tests do not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree, Visibility};

/// The most lines of a crate's sources, its unit tests included.
const MAX_LINES: usize = 8000;
const CRATES: [&str; 12] = [
    "os",
    "config",
    "report",
    "memory",
    "port",
    "ring",
    "link",
    "queues",
    "diagnostics",
    "device",
    "cm",
    "engine",
];

/// From the crate's root.
type ModulePath = Vec<String>;

#[derive(Default)]
struct Module {
    path: ModulePath,
    is_folder: bool,
    children: Vec<String>,
    /// Every path that it names, as written, but for those of `exports`.
    imports: Vec<Vec<String>>,
    /// Where each name comes from that it only passes on.
    exports: BTreeMap<String, Vec<String>>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.into_iter().any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<Vec<String>> {
    let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(&path.ident)),
        UseTree::Name(name) => vec![with(&name.ident)],
        UseTree::Rename(rename) => vec![with(&rename.ident)],
        UseTree::Glob(_) => vec![prefix.to_vec()],
        UseTree::Group(group) => group.items.iter().flat_map(|it| flatten(it, prefix)).collect(),
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        for path in flatten(&item.tree, &[]).into_iter().filter(|_| !is_for_tests(&item.attrs)) {
            match item.vis {
                Visibility::Inherited => self.imports.push(path),
                _ => drop(self.exports.insert(path[path.len() - 1].clone(), path)),
            }
        }
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.content.is_none() && !is_for_tests(&item.attrs) {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item_fn(&mut self, item: &syn::ItemFn) {
        if !is_for_tests(&item.attrs) {
            visit::visit_item_fn(self, item);
        }
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.imports.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<ModulePath, Module>,
    lines: usize,
}

impl Crate {
    /// `read` gives the text of a file under `src`, if there is one.
    fn add(&mut self, path: ModulePath, read: &dyn Fn(&str) -> Option<String>) {
        let folder = if path.is_empty() { "lib.rs".into() } else { path.join("/") + "/mod.rs" };
        let mut module = Module { path, is_folder: read(&folder).is_some(), ..Module::default() };
        let text = read(&folder).or_else(|| read(&(module.path.join("/") + ".rs"))).unwrap();
        module.visit_file(&syn::parse_file(&text).unwrap());
        self.lines += text.lines().count();
        for child in &module.children {
            self.add([&module.path[..], std::slice::from_ref(child)].concat(), read);
        }
        self.modules.insert(module.path.clone(), module);
    }

    /// The module that defines what `path` names in `from`, if that is in this crate.
    fn resolve<'a>(&'a self, from: &'a Module, path: &[String]) -> Option<&'a Module> {
        let mut at = from;
        for (index, name) in path.iter().enumerate() {
            at = match name.as_str() {
                "crate" => &self.modules[&Vec::new()],
                "super" => &self.modules[&at.path[..at.path.len() - 1]],
                "self" => at,
                _ if at.children.contains(name) => {
                    &self.modules[&[&at.path[..], std::slice::from_ref(name)].concat()]
                }
                _ if index == 0 => return None,
                _ => return at.exports.get(name).map_or(Some(at), |it| self.resolve(at, it)),
            };
        }
        Some(at)
    }

    /// The members of `folder` that lie on a circle, or between two. `self` is its `mod.rs`.
    fn circle_in(&self, folder: &Module) -> BTreeSet<(String, String)> {
        let member = |module: &Module| {
            let rest = module.path.strip_prefix(&folder.path[..])?;
            Some(rest.first().cloned().unwrap_or("self".into()))
        };
        let mut edges = BTreeSet::new();
        for from in self.modules.values() {
            let targets = from.imports.iter().filter_map(|path| self.resolve(from, path));
            edges.extend(targets.filter_map(|to| member(from).zip(member(to))));
        }
        loop {
            let all = edges.clone();
            let continues = |(from, to): &(String, String)| {
                from != to && all.iter().any(|it| it.0 == *to) && all.iter().any(|it| it.1 == *from)
            };
            edges.retain(continues);
            if edges == all {
                return edges;
            }
        }
    }

    fn circles(&self) -> Vec<String> {
        let has_subfolder = |folder: &Module| {
            self.modules.values().any(|it| {
                it.is_folder && it.path.split_last().is_some_and(|(_, up)| up == folder.path)
            })
        };
        let checked = self.modules.values().filter(|it| it.path.is_empty() || has_subfolder(it));
        let describe = |folder: &Module| {
            let edges = self.circle_in(folder).into_iter();
            edges
                .map(|(from, to)| format!("src/{}: {from} imports {to}", folder.path.join("/")))
                .collect::<Vec<_>>()
        };
        checked.flat_map(describe).collect()
    }
}

#[test]
fn the_crates_of_the_core_are_small_and_import_one_way() {
    let mut faults = Vec::new();
    for name in CRATES {
        let (mut sources, src) = (Crate::default(), Path::new("..").join(name).join("src"));
        sources.add(Vec::new(), &|file| fs::read_to_string(src.join(file)).ok());
        faults.extend(sources.circles().into_iter().map(|edge| format!("{name}/{edge}")));
        faults.extend(
            (sources.lines > MAX_LINES).then(|| format!("{name}: {} lines", sources.lines)),
        );
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_circle_is_found_even_behind_a_re_export() {
    let files = BTreeMap::from([
        ("lib.rs", "mod a; mod b; mod c; pub use a::A;"),
        ("a/mod.rs", "mod inner; pub struct A;"),
        ("a/inner.rs", "fn f() { crate::b::g() }"),
        ("b.rs", "use crate::{A, c::C};"),
        ("c.rs", "#[cfg(test)] mod tests { use crate::b; }"),
    ]);
    let mut sources = Crate::default();
    sources.add(Vec::new(), &|file| files.get(file).map(ToString::to_string));
    assert_eq!(sources.circles(), ["src/: a imports b", "src/: b imports a"]);
}
