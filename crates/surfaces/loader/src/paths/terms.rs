//! What the preload and the library agree on about paths. Both compile this file.

/// The last name in the path of each private folder that holds the devices' files. What follows it
/// is the path that the program sees, so it is a name that nobody would give a folder of their own.
pub const ROOT: &[u8] = b"/softverbs@root";

/// The end of the path of the folder that lists the devices. libibumad takes the first that it
/// finds there, so they must come in their own order and not in the file system's.
pub const DEVICE_LIST: &[u8] = b"/softverbs@root/sys/class/infiniband";

/// Stands for a device whose calls the library serves. To a call that cannot be given one, it is a
/// way to spell `/dev/null`.
pub const SERVED_DEVICE: &[u8] = b"/dev/./null";

/// What a call does with its path.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum Intent {
    /// Anything but to open it for its contents.
    Look,
    Read,
    Write,
    /// The file is open already, and is about to be read from its start.
    Reread,
}

pub fn starts_with(text: &[u8], start: &[u8]) -> bool {
    text.len() >= start.len() && text.iter().zip(start).all(|(a, b)| a == b)
}

pub fn ends_with(text: &[u8], end: &[u8]) -> bool {
    text.len() >= end.len() && text.iter().rev().zip(end.iter().rev()).all(|(a, b)| a == b)
}

/// What follows the first `word` in `text`.
pub fn after<'a>(mut text: &'a [u8], word: &[u8]) -> Option<&'a [u8]> {
    while !starts_with(text, word) {
        text = text.split_first()?.1;
    }
    text.get(word.len()..)
}

pub fn contains(text: &[u8], word: &[u8]) -> bool {
    after(text, word).is_some()
}

/// Whether a path has a word that every file of ours has, unless it belongs to a PCI function.
pub fn has_keyword(path: &[u8]) -> bool {
    let of_interface = |rest| contains(rest, b"/device/") || ends_with(rest, b"/device");
    contains(path, b"infiniband")
        || contains(path, b"rdma_cm")
        || contains(path, b"softverbs")
        || after(path, b"net/").is_some_and(of_interface)
}
