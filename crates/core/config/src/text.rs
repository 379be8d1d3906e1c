//! Reading a text file, and the wording of errors about what it holds.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// A file that cannot be used, and where it goes wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}: {problem}", path.display(), line.map_or(String::new(), |line| format!(":{line}")))]
pub struct FileError {
    pub path: PathBuf,
    /// Counted from 1. `None` if the problem is with the whole file.
    pub line: Option<usize>,
    pub problem: String,
}

impl FileError {
    pub fn new(path: &Path, line: Option<usize>, problem: impl Into<String>) -> Self {
        Self { path: path.into(), line, problem: problem.into() }
    }
}

/// Reads up to `max_mib` MiB of UTF-8, or of UTF-16 that begins with a byte order mark. Every line
/// end becomes `\n`.
pub fn read_text(source: impl Read, max_mib: u64) -> io::Result<String> {
    let (mut bytes, max) = (Vec::new(), max_mib << 20);
    if source.take(max + 1).read_to_end(&mut bytes)? as u64 > max {
        return Err(io::Error::other(format!(
            "the file is larger than the limit of {max_mib} MiB"
        )));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(io::Error::other(
            "this is not a text file in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8",
        ));
    }
    // Files that were concatenated have a mark each, and only the first has been removed.
    let text = text.replace('\u{feff}', "");
    Ok(text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n"))
}

/// The end of an error message, which names the `valid` name that is nearest to `wrong`.
pub fn suggest(wrong: &str, valid: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    // No name is longer, and the distance takes quadratic time.
    let wrong: String = wrong.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |name: &str| {
        let is_part = wrong.len() >= 3 && (name.contains(&wrong) || wrong.contains(name));
        let likeness = strsim::normalized_damerau_levenshtein(&wrong, name);
        if is_part { likeness.max(0.5 + likeness / 4.0) } else { likeness }
    };
    let nearest =
        valid.into_iter().min_by(|a, b| likeness(b.as_ref()).total_cmp(&likeness(a.as_ref())));
    nearest.map_or_else(String::new, |name| format!("; the nearest is `{}`", name.as_ref()))
}

/// What the user wrote, cut short for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", text[..end].escape_debug()),
        None => text.escape_debug().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16 =
            |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
        let saved: [Vec<u8>; 5] = [
            "a é\nb\n".into(),
            "\u{feff}a é\r\nb\r\n".into(),
            "a é\rb\r".into(),
            utf16("\u{feff}a é\r\nb\r\n", u16::to_le_bytes),
            utf16("\u{feff}a é\r\nb\r\n", u16::to_be_bytes),
        ];
        for bytes in saved {
            assert_eq!(read_text(&bytes[..], 1).unwrap(), "a é\nb\n", "{bytes:?}");
        }
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let unmarked: Vec<u8> = utf16("a é\nb\n", unit);
            let error = read_text(&unmarked[..], 1).unwrap_err().to_string();
            assert!(error.contains("byte order mark; save it as UTF-8"), "{error}");
        }
    }

    #[test]
    fn endless_input_is_refused() {
        let error = read_text(io::repeat(b'#'), 1).unwrap_err();
        assert_eq!(error.to_string(), "the file is larger than the limit of 1 MiB");
    }
}
