//! The system calls that a cluster is made with.

pub mod mounts;
pub mod process;
pub mod signals;
pub mod user;

/// Turns the result of a C function into ours.
fn check(result: impl Into<i64>) -> std::io::Result<()> {
    if result.into() < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}
