//! The backtrace of a program's call.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use backtrace::{Backtrace, BacktraceSymbol};
use softverbs_os::lock;

const MAX_FRAMES: usize = 16;
/// Frames up to the outermost in one of these crates are ours, and not the program's.
const OURS: [&str; 6] = ["abi", "engine", "cm", "device", "report", "os"];

/// Taking one is cheap. Names are looked up when it is shown.
#[derive(Clone, Debug, Default)]
pub struct Trace(Option<Arc<Mutex<Backtrace>>>);

/// A call. Inlined ones share their address with the caller.
struct Call {
    address: *mut c_void,
    name: String,
    line: Option<String>,
}

impl Trace {
    pub fn here() -> Self {
        Self(Some(Arc::new(Mutex::new(Backtrace::new_unresolved()))))
    }
}

impl Call {
    fn new(address: *mut c_void, symbol: Option<&BacktraceSymbol>) -> Self {
        let name = symbol.and_then(BacktraceSymbol::name);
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
        let Some(mut trace) = self.0.as_deref().map(lock) else { return Ok(()) };
        trace.resolve();
        let mut calls = Vec::new();
        for frame in trace.frames().iter().filter(|frame| !frame.ip().is_null()) {
            let symbols = frame.symbols().iter().map(Some);
            let symbols = symbols.chain(frame.symbols().is_empty().then_some(None));
            calls.extend(symbols.map(|symbol| Call::new(frame.ip(), symbol)));
        }
        let first = calls.iter().rposition(Call::is_ours).map_or(0, |last| last + 1);
        for (number, call) in calls[first..].iter().take(MAX_FRAMES).enumerate() {
            let place = call.line.clone().or_else(|| call.origin());
            let line = format!("{} {}", call.name, place.unwrap_or_default());
            // Names come from files that anyone may have made.
            writeln!(f, "    #{number} {}", line.replace(char::is_control, "?"))?;
            if call.name == "main" {
                break;
            }
        }
        Ok(())
    }
}
