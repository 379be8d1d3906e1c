//! Writing to the files that the user has named, and to standard error.

use crate::{fork, mapping};

/// Appends to a file by one write, or fails with `EFBIG` if that would go beyond `ulimit -f`.
pub fn append(file: &fork::Fd, bytes: &[u8]) -> rustix::io::Result<usize> {
    let limit = mapping::max_file_len();
    if limit != usize::MAX && rustix::fs::fstat(file)?.st_size as usize + bytes.len() > limit {
        return Err(rustix::io::Errno::FBIG);
    }
    rustix::io::retry_on_intr(|| rustix::io::write(file, bytes))
}

/// Writes one line to standard error: for a failure of something that the user asked for, which no
/// errno could explain.
pub fn warn(message: std::fmt::Arguments<'_>) {
    let _ = rustix::io::write(std::io::stderr(), format!("softverbs: {message}\n").as_bytes());
}
