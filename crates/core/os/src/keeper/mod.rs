//! Starting the keeper from inside any program, without that program noticing.
//!
//! There may be no `softverbs` program to run. So the keeper is this very code, entered from a
//! constructor before `main`: either the program itself is run again, or, where this is a shared
//! library, a shell is run with it preloaded. If a change of user or root has put those files out of
//! reach, the keeper is a fork of the program.

mod spawn;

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
use rustix::process::{Pid, getppid};

use self::spawn::{Image, init_keeper, spawn};
use crate::fork::Fd;
use crate::wait::Countdown;
use crate::{process, sleep, unix};

/// Holds the keeper's task, in the keeper's environment only.
const VARIABLE: &str = "SOFTVERBS_BE_KEEPER";
/// What the program may need in order to load.
const PASSED_ON: [&str; 2] = ["LD_LIBRARY_PATH", "ASAN_OPTIONS"];
/// A fork fails if it has copied a lock that another thread held.
const FORK_ATTEMPTS: usize = 3;
/// How long a rival may take from claiming the keeper's name to listening on it.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(5);
const CLAIM_INTERVAL: Duration = Duration::from_micros(100);

/// One kind of keeper: the name by which a new process learns that it is to be that keeper, and the
/// function that it then runs, with the argument and the socket that [`Self::launch`] was given.
pub struct Entry<F = fn(&str, Fd)> {
    name: &'static str,
    serve: F,
}

impl<F: Fn(&str, Fd)> Entry<F> {
    /// No other entry's name may begin with `name`. The process ends when `serve` returns.
    ///
    /// # Safety
    /// The same program or library must have a [constructor](crate::keeper_constructor) for it.
    /// Otherwise launching the keeper would run the program again.
    pub const unsafe fn new(name: &'static str, serve: F) -> Self {
        Self { name, serve }
    }

    /// Does not return if this process was launched to be the keeper.
    ///
    /// # Safety
    /// Only a constructor may call this, since it closes descriptors.
    pub unsafe fn enter_if_asked(&self) {
        let Ok(task) = std::env::var(VARIABLE) else { return };
        let Some(argument) = task.strip_prefix(self.name) else { return };
        // SAFETY: nothing of this process has run that could own a descriptor, and the process ends
        // before `main` or a destructor can run.
        unsafe {
            if is_secure() {
                libc::_exit(1);
            }
            (self.serve)(argument, init_keeper().into());
            libc::_exit(0);
        }
    }

    /// Starts the keeper, with `variables` in its environment. If this fails, connections to
    /// `socket` are hung up when it is dropped.
    pub fn launch(
        &self,
        argument: &str,
        socket: &Fd,
        variables: Vec<(&str, OsString)>,
    ) -> io::Result<()> {
        let library = own_library();
        let passed_on = PASSED_ON.iter().filter_map(|&name| Some((name, std::env::var_os(name)?)));
        let variables: BTreeMap<_, _> = passed_on
            .chain(variables)
            .chain([(VARIABLE, [self.name, argument].concat().into())])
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
        let serve = |socket: OwnedFd| (self.serve)(argument, socket.into());
        let forks = [Image::Fork(&serve); FORK_ATTEMPTS];
        for image in [Image::Exec { programs, variables: &variables }].into_iter().chain(forks) {
            if spawn(image, socket)? {
                return Ok(());
            }
        }
        Err(Errno::SRCH.into())
    }
}

/// Declares `CONSTRUCTOR`, which enters the keeper of a static [`Entry`].
/// A keeper that uses the engine needs the priority `"00102"`, which follows the engine's own.
///
/// Pass `&CONSTRUCTOR` to [`std::hint::black_box`] before launching, or a static link may drop it.
#[macro_export]
macro_rules! keeper_constructor {
    ($entry:ident, $priority:literal) => {
        #[used]
        #[unsafe(link_section = concat!(".init_array.", $priority))]
        static CONSTRUCTOR: extern "C" fn() = {
            extern "C" fn enter() {
                let entry = &$entry;
                // SAFETY: this is a constructor.
                unsafe { entry.enter_if_asked() }
            }
            enter
        };
    };
}

/// Whether our parent cannot have seen all its children end while process `pid` runs.
pub fn keeps_parent_waiting(pid: i32) -> bool {
    match Pid::as_raw(getppid()) {
        // We have entered a pid namespace, and have a parent outside it. Nothing is known of that.
        0 => true,
        parent => process::is_descendant(pid, parent),
    }
}

fn is_secure() -> bool {
    // SAFETY: `getauxval` only reads.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Connects to this user's keeper at `name`. If there is none, `launch` is given its listener, at
/// which the keeper finds its first client waiting.
pub fn connect_or_launch(name: &str, launch: impl FnOnce(Fd) -> io::Result<()>) -> io::Result<Fd> {
    let mut countdown = Countdown::new(CLAIM_TIMEOUT);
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
            Err(Errno::ADDRINUSE) if !countdown.has_run_out() => sleep(CLAIM_INTERVAL),
            Err(error) => return Err(error.into()),
        }
    }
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

/// The shared library that this code is in, or `None` if it is in the program itself.
pub fn own_library() -> Option<&'static OsStr> {
    let object_at = |address: *const c_void| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: `dladdr` fills `info` when it succeeds.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    let ours = object_at(own_library as *const c_void)?;
    // SAFETY: `getauxval` only reads.
    let program =
        object_at(ptr::without_provenance(unsafe { libc::getauxval(libc::AT_PHDR) } as usize))?;
    // SAFETY: the loader keeps a loaded object's name, and this one is never unloaded.
    (ours.dli_fbase != program.dli_fbase)
        .then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(ours.dli_fname) }.to_bytes()))
}
