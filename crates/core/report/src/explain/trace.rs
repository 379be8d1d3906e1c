//! The backtrace of a program's call.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use backtrace::Symbol;

const MAX_FRAMES: usize = 16;
/// Ours come first, and a build with no optimisation has many.
const MAX_TAKEN: usize = 64;
/// Frames up to the outermost in one of these crates are ours, and not the program's.
const OURS: [&str; 6] = ["abi", "engine", "cm", "device", "report", "os"];

/// Taking one is cheap. Names are looked up when it is shown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Trace(Arc<[usize]>);

/// The return addresses of a [`Trace`], followed by zeros. Taking them allocates nothing.
#[derive(Clone, Copy)]
pub struct Frames([usize; MAX_TAKEN]);

/// A call. Inlined ones share their address with the caller.
struct Call {
    address: *mut c_void,
    name: String,
    line: Option<String>,
}

impl Trace {
    pub fn here() -> Self {
        Frames::here().into()
    }
}

impl Frames {
    pub const NONE: Self = Self([0; MAX_TAKEN]);

    pub fn here() -> Self {
        let mut frames = Self::NONE;
        let mut slots = frames.0.iter_mut();
        // SAFETY: Linux's unwinder may run in several threads at once.
        unsafe {
            backtrace::trace_unsynchronized(|frame| {
                slots.next().map(|slot| *slot = frame.ip().addr()).is_some()
            });
        }
        frames
    }
}

impl From<Frames> for Trace {
    fn from(frames: Frames) -> Self {
        Self(frames.0.into_iter().take_while(|&address| address != 0).collect())
    }
}

impl Call {
    fn new(address: *mut c_void, symbol: Option<&Symbol>) -> Self {
        let name = symbol.and_then(Symbol::name);
        let line = symbol.and_then(|it| {
            let column = it.colno().map(|column| format!(":{column}")).unwrap_or_default();
            Some(format!("{}:{}{column}", it.filename()?.display(), it.lineno()?))
        });
        Self { address, name: name.map_or("<unknown>".into(), |name| format!("{name:#}")), line }
    }

    fn is_ours(&self) -> bool {
        OURS.iter().any(|name| self.name.contains(&format!("softverbs_{name}::")))
    }

    /// The file that the code was loaded from, and the offset in it, as `addr2line` takes them.
    fn origin(&self) -> Option<String> {
        let mut info = MaybeUninit::zeroed();
        // SAFETY: the address is only compared, and on success `info` is filled, with a C string or
        // null as the name.
        unsafe {
            let found = libc::dladdr(self.address, info.as_mut_ptr()) != 0;
            let libc::Dl_info { dli_fname: name, dli_fbase: base, .. } = info.assume_init();
            let file = (found && !name.is_null()).then(|| CStr::from_ptr(name))?;
            Some(format!("({}+{:#x})", file.to_string_lossy(), self.address.addr() - base.addr()))
        }
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut calls = Vec::new();
        for address in self.0.iter().copied().map(without_provenance_mut) {
            let before = calls.len();
            backtrace::resolve(address, |symbol| calls.push(Call::new(address, Some(symbol))));
            if calls.len() == before {
                calls.push(Call::new(address, None));
            }
            if calls.last().is_some_and(|call| call.name == "main") {
                break;
            }
        }
        let first = calls.iter().rposition(Call::is_ours).map_or(0, |last| last + 1);
        for (number, call) in calls[first..].iter().take(MAX_FRAMES).enumerate() {
            let place = call.line.clone().or_else(|| call.origin());
            let line = format!("{} {}", call.name, place.unwrap_or_default());
            // Names come from files that anyone may have made.
            writeln!(f, "    #{number} {}", line.replace(char::is_control, "?"))?;
        }
        Ok(())
    }
}
