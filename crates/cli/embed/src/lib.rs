//! Puts the built libraries into the `softverbs` program.
//!
//! `libsoftverbs.so` is an ordinary dependency of the program, so the two share every crate that
//! they have in common. Cargo links it before it compiles the program, but possibly after it has run
//! the program's build script. That is why a macro has to find it.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use proc_macro::TokenStream;

/// Takes the library's place under `cargo check`, which builds none. It cannot be linked.
const NOT_BUILT: &str = r#"{
    unsafe extern "C" {
        safe static libsoftverbs_so_was_not_built: [u8; 1];
    }
    &libsoftverbs_so_was_not_built
}"#;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// Cargo does not say where it has put the library, so the library's build script has the linker
/// write a dependency file, which begins with the path.
fn find_library(out: &Path) -> Option<PathBuf> {
    let shared = out.ancestors().nth(3)?;
    let rule = fs::read(shared.join("libsoftverbs.link")).ok()?;
    let rule = String::from_utf8_lossy(&rule);
    let recorded = &rule[..rule.find(".so:")? + ".so".len()];
    // Cargo reuses a target folder that has been moved or copied, so only the path's end is trusted.
    let endings = recorded.match_indices('/').map(|(slash, _)| &recorded[slash + 1..]);
    endings.map(|ending| shared.join(ending)).find(|path| path.is_file())
}

/// Defines `LIBRARY` and `FACADES`, as names with contents, and `CONTENT_HASH` over them all.
#[proc_macro]
pub fn libraries(_: TokenStream) -> TokenStream {
    let out = PathBuf::from(variable("OUT_DIR"));
    let mut hasher = DefaultHasher::new();
    let mut include = |path: PathBuf| {
        hasher.write(&fs::read(&path).unwrap_or_else(|error| panic!("{path:?}: {error}")));
        format!("include_bytes!({path:?})")
    };
    let library = find_library(&out).map_or(NOT_BUILT.to_owned(), &mut include);
    let facades: String = variable("SOFTVERBS_FACADES")
        .split_whitespace()
        .map(|name| format!("({name:?}, {}),", include(out.join(name))))
        .collect();
    let source = format!(
        r#"pub static LIBRARY: (&str, &[u8]) = ("libsoftverbs.so", {library});
        pub static FACADES: &[(&str, &[u8])] = &[{facades}];
        const CONTENT_HASH: &str = "{:016x}";"#,
        hasher.finish()
    );
    source.parse().expect("the definitions are valid Rust")
}
