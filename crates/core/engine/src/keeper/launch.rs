//! Starting the keeper from inside any program, without that program noticing.
//!
//! There may be no `softverbs` program to run. So the keeper is this very code, entered from a
//! constructor before `main`: either the program itself is run again, or, where this is a shared
//! library, a shell is run with it preloaded. If a change of user or root has put those files out of
//! reach, the keeper is a fork of the program.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::time::Duration;

use rustix::io::Errno;

use super::spawn::{Image, settle_in, spawn};
use crate::control::ledger;
use crate::os::fork::Fd;
use crate::os::{self, unix};

/// Holds the keeper's task, in the keeper's environment only.
const VARIABLE: &str = "SOFTVERBS_BE_KEEPER";
/// Comes before the name of an upper layer, whose own constructor then takes over.
const LAYER: &str = "layer/";
/// What the program may need in order to load.
const PASSED_ON: [&str; 2] = ["LD_LIBRARY_PATH", "ASAN_OPTIONS"];
/// A fork fails if it has copied a lock that another thread held.
const FORK_ATTEMPTS: usize = 3;
/// How long a rival may take from claiming the keeper's name to listening on it.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(5);
const CLAIM_INTERVAL: Duration = Duration::from_micros(100);

/// What one of the engine's keepers is started for, with the name of its fabric.
#[derive(Clone, Copy)]
pub(crate) enum Task<'a> {
    /// Its socket is its listener.
    Wire(&'a str),
    Ledger(&'a str),
    /// Its socket is connected to the keeper that it replaces.
    NextWire(&'a str),
    /// The same, with the pid of the process that starts it.
    NextLedger(&'a str, i32),
}

impl<'a> Task<'a> {
    /// No fabric's name has a slash.
    fn text(self) -> String {
        match self {
            Self::Wire(fabric) => format!("wire/{fabric}"),
            Self::Ledger(fabric) => format!("ledger/{fabric}"),
            Self::NextWire(fabric) => format!("wire/{fabric}/next"),
            Self::NextLedger(fabric, pid) => format!("ledger/{fabric}/{pid}"),
        }
    }

    fn parse(text: &'a str) -> Option<Self> {
        Some(match text.split('/').collect::<Vec<_>>()[..] {
            ["wire", fabric] => Self::Wire(fabric),
            ["ledger", fabric] => Self::Ledger(fabric),
            ["wire", fabric, _] => Self::NextWire(fabric),
            ["ledger", fabric, pid] => Self::NextLedger(fabric, pid.parse().ok()?),
            _ => return None,
        })
    }

    fn run(self, socket: OwnedFd) {
        let Ok(socket) = Fd::open(|| Ok::<_, Errno>(socket)) else { return };
        match self {
            Self::Wire(fabric) => super::serve::run(fabric, socket),
            Self::Ledger(fabric) => ledger::run(fabric, socket),
            Self::NextWire(fabric) => super::serve::succeed(fabric, socket),
            Self::NextLedger(fabric, pid) => ledger::succeed(fabric, socket, pid),
        }
    }
}

#[used]
#[unsafe(link_section = ".init_array.00101")]
static CONSTRUCTOR: extern "C" fn() = become_keeper_if_asked;

extern "C" fn become_keeper_if_asked() {
    let Some(task) = std::env::var_os(VARIABLE) else { return };
    let task = task.to_string_lossy();
    if task.starts_with(LAYER) {
        return;
    }
    // SAFETY: this is a constructor. It ends the process before the host program's `main` or
    // destructors can run.
    unsafe {
        let socket = settle_in_after_exec();
        Task::parse(&task).inspect(|task| task.run(socket));
        libc::_exit(0)
    }
}

/// If this process was started by [`launch_for_layer`] for `layer`, what it is to serve.
///
/// # Safety
/// Only a constructor may call this, once. It must end the process if it gets a listener.
pub unsafe fn layer_listener(layer: &str) -> Option<OwnedFd> {
    let is_asked = std::env::var(VARIABLE).ok()?.strip_prefix(LAYER)? == layer;
    // SAFETY: the caller's promise.
    is_asked.then(|| unsafe { settle_in_after_exec() })
}

/// # Safety
/// Only a constructor may call this, once.
unsafe fn settle_in_after_exec() -> OwnedFd {
    // SAFETY: nothing of this process has run that could own a descriptor.
    unsafe {
        if is_secure() {
            libc::_exit(1);
        }
        settle_in()
    }
}

fn is_secure() -> bool {
    // SAFETY: `getauxval` only reads.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Connects to this user's keeper at `name`. If there is none, `launch` is given its listener, at
/// which the keeper finds its first client waiting.
pub fn connect_or_launch(name: &str, launch: impl FnOnce(Fd) -> io::Result<()>) -> io::Result<Fd> {
    let deadline = os::now() + CLAIM_TIMEOUT;
    loop {
        match unix::connect(name) {
            Ok(socket) if unix::is_own_user(&socket) => return Ok(socket),
            Ok(_) => return Err(Errno::ACCESS.into()),
            Err(Errno::CONNREFUSED) => {}
            Err(error) => return Err(error.into()),
        }
        match unix::listen(name) {
            Ok(listener) => {
                let socket = unix::connect(name)?;
                return launch(listener).map(|()| socket);
            }
            Err(Errno::ADDRINUSE) if os::now() < deadline => os::sleep(CLAIM_INTERVAL),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Starts a keeper with `socket`. If that fails, connections to it are hung up.
pub(crate) fn launch(task: Task<'_>, socket: Fd) -> io::Result<()> {
    launch_with(&task.text(), &socket, Vec::new(), &|socket| task.run(socket))
}

/// Like [`launch`], for an upper layer whose constructor calls [`layer_listener`] and then `serve`.
/// That keeper has `variables`, which are among this process's, in its environment.
pub fn launch_for_layer(
    layer: &str,
    listener: Fd,
    variables: Vec<(&str, OsString)>,
    serve: &dyn Fn(OwnedFd),
) -> io::Result<()> {
    launch_with(&format!("{LAYER}{layer}"), &listener, variables, serve)
}

/// The variables that load `library`. A space would split its path, but not a search path.
fn preloading(library: &Path) -> Vec<(&'static str, OsString)> {
    match (library.parent(), library.file_name()) {
        (Some(folder), Some(name)) if folder.as_os_str().as_bytes().contains(&b' ') => {
            let mut search = OsString::from(folder);
            if let Some(rest) = std::env::var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty()) {
                search.extend([":".into(), rest]);
            }
            vec![("LD_PRELOAD", name.into()), ("LD_LIBRARY_PATH", search)]
        }
        _ => vec![("LD_PRELOAD", library.into())],
    }
}

fn launch_with(
    task: &str,
    socket: &Fd,
    variables: Vec<(&str, OsString)>,
    serve: &dyn Fn(OwnedFd),
) -> io::Result<()> {
    let library = own_library();
    let passed_on = PASSED_ON.iter().filter_map(|&name| Some((name, std::env::var_os(name)?)));
    let variables: BTreeMap<_, _> = passed_on
        .chain(variables)
        .chain([(VARIABLE, task.into())])
        .chain(library.into_iter().flat_map(|path| preloading(Path::new(path))))
        .collect();
    let entry = |(name, value): (&str, OsString)| {
        CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())
    };
    let variables: Vec<CString> = variables.into_iter().map(entry).collect::<Result<_, _>>()?;
    let programs: &[&CStr] = match library {
        Some(_) => &[c"/bin/sh", c"/usr/bin/env"],
        // The program must not be run again unless the constructor is sure to stop it.
        None if is_secure() => &[],
        None => &[c"/proc/self/exe"],
    };
    // Keeps the constructor in a program that is linked statically.
    std::hint::black_box(&CONSTRUCTOR);
    let forks = [Image::Fork(serve); FORK_ATTEMPTS];
    for image in [Image::Exec { programs, variables: &variables }].into_iter().chain(forks) {
        if spawn(image, socket)? {
            return Ok(());
        }
    }
    Err(Errno::SRCH.into())
}

/// The shared library that this code is in, or `None` if it is in the program itself.
fn own_library() -> Option<&'static OsStr> {
    let object_at = |address: *const c_void| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: `dladdr` fills `info` when it succeeds.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    let ours = object_at(CONSTRUCTOR as *const c_void)?;
    // SAFETY: `getauxval` only reads.
    let program =
        object_at(ptr::without_provenance(unsafe { libc::getauxval(libc::AT_PHDR) } as usize))?;
    // SAFETY: the loader keeps a loaded object's name, and this one is never unloaded.
    (ours.dli_fbase != program.dli_fbase)
        .then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(ours.dli_fname) }.to_bytes()))
}
