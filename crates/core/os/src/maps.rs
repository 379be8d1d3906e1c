//! The kernel's list of this process's mappings, in order of address.

use std::ops::Range;

/// The process's own list is empty once its first thread has exited.
pub const PATH: &str = "/proc/thread-self/maps";

#[derive(Debug)]
pub struct Line<'a> {
    pub range: Range<usize>,
    /// Such as `rw-p`.
    pub rights: &'a str,
    pub offset: usize,
    /// It is 0 where no file is mapped.
    pub inode: u64,
    /// A path, a label such as `[heap]`, or nothing.
    pub name: &'a str,
}

impl<'a> Line<'a> {
    /// A line is `start-end rwxp offset device inode name`.
    pub fn parse(line: &'a str) -> Option<Self> {
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            rights: fields.next()?,
            offset: hex(fields.next()?)?,
            inode: fields.nth(1)?.parse().ok()?,
            name: fields.next().unwrap_or_default().trim_start(),
        })
    }
}
