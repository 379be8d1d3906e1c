//! The backtrace of a program's call.

use std::backtrace::Backtrace;
use std::ffi::CStr;
use std::fmt;
use std::mem::MaybeUninit;
use std::sync::Arc;

const MAX_FRAMES: usize = 16;
/// Frames up to the outermost of these are ours.
const OURS: [&str; 2] = ["softverbs_abi", "softverbs_engine"];

/// Taking one is cheap. Names are looked up when it is shown.
#[derive(Clone, Debug, Default)]
pub(super) struct Trace(Option<Arc<Backtrace>>);

struct Frame<'a> {
    address: usize,
    name: &'a str,
    line: Option<&'a str>,
}

impl Trace {
    pub fn here() -> Self {
        Self(Some(Arc::new(Backtrace::force_capture())))
    }
}

/// The standard library gives frames only as text: `N: 0xADDRESS - NAME`, and `at FILE:LINE` below.
fn frames(text: &str) -> Vec<Frame<'_>> {
    let mut frames = Vec::<Frame<'_>>::new();
    for line in text.lines().map(str::trim) {
        if let (Some(place), Some(frame)) = (line.strip_prefix("at "), frames.last_mut()) {
            frame.line = Some(place);
        } else if let Some((head, name)) = line.split_once(" - ") {
            let address =
                head.rsplit("0x").next().and_then(|hex| usize::from_str_radix(hex, 16).ok());
            frames.push(Frame { address: address.unwrap_or(0), name, line: None });
        }
    }
    frames
}

/// The file that `address` was loaded from, and the offset in it, as `addr2line` takes them.
fn origin(address: usize) -> Option<String> {
    let mut info = MaybeUninit::zeroed();
    // SAFETY: the address is only compared, and on success `info` is filled, with a C string or null
    // as the name.
    unsafe {
        let found = libc::dladdr(std::ptr::without_provenance(address), info.as_mut_ptr()) != 0;
        let info: libc::Dl_info = info.assume_init();
        let file = (found && !info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))?;
        Some(format!("({}+{:#x})", file.to_string_lossy(), address - info.dli_fbase.addr()))
    }
}

/// A crate's name may be followed by its hash, in brackets.
fn is_ours(frame: &Frame<'_>) -> bool {
    OURS.iter().any(|name| frame.name.split(name).skip(1).any(|rest| rest.starts_with(['[', ':'])))
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.0.as_ref().map(|trace| format!("{trace:#}")).unwrap_or_default();
        let frames = frames(&text);
        let first = frames.iter().rposition(is_ours).map_or(0, |last| last + 1);
        let theirs = frames[first..].iter().filter(|frame| frame.address != 0);
        for (number, frame) in theirs.take(MAX_FRAMES).enumerate() {
            let place = frame.line.map(String::from).or_else(|| origin(frame.address));
            let line = format!("{} {}", frame.name, place.unwrap_or_default());
            // Names come from files that anyone may have made.
            writeln!(f, "    #{number} {}", line.replace(char::is_control, "?"))?;
            if frame.name == "main" {
                break;
            }
        }
        Ok(())
    }
}
