//! Shows the devices under `/sys` and `/dev/infiniband`, where programs look for them.
//!
//! Each function here stands in front of the C library's function of the same name. It passes most
//! paths on after a look at their text. For one that may be ours it asks `libsoftverbs.so`, which
//! keeps real files in a private folder, for the path to use instead.

mod files;
mod folders;
mod redirect;
mod terms;

pub use files::before_read;
pub use redirect::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, FSTATAT, LibraryFunction, for_system_call};
