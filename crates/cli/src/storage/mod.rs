//! The `target` and `copy` commands.

pub mod copy;
mod output;
mod serials;
pub mod target;

use std::sync::Arc;

/// Makes a closed pipe, or a file beyond the size limit, an error in place of the process's end.
fn survive_failed_writes() -> std::io::Result<()> {
    [libc::SIGPIPE, libc::SIGXFSZ]
        .into_iter()
        .try_for_each(|signal| signal_hook::flag::register(signal, Arc::default()).map(drop))
}
