//! Starting the keeper from inside any program, without that program noticing.
//!
//! There may be no `softverbs` program to run. So the keeper is this very code, entered from a
//! constructor before `main`: either the program itself is run again, or, where this is a shared
//! library, a shell is run with it preloaded.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::control::ledger;
use crate::os::fork::Fd;

/// Holds the fabric's name, perhaps after [`ledger::TASK`], in the keeper's environment only.
const VARIABLE: &str = "SOFTVERBS_BE_KEEPER";
/// Comes before the name of an upper layer, whose own constructor then takes over.
const LAYER: &str = "layer/";
const NAME: &CStr = c"softverbs-keeper";
const LISTENER_FD: c_int = 3;
/// What the program may need in order to load.
const PASSED_ON: [&str; 2] = ["LD_LIBRARY_PATH", "ASAN_OPTIONS"];
const STACK_BYTES: usize = 64 << 10;

#[used]
#[unsafe(link_section = ".init_array.00101")]
static CONSTRUCTOR: extern "C" fn() = become_keeper_if_asked;

extern "C" fn become_keeper_if_asked() {
    let Some(task) = std::env::var_os(VARIABLE) else { return };
    let task = task.to_string_lossy();
    if task.starts_with(LAYER) {
        return;
    }
    let listener = settle_in();
    match task.strip_prefix(ledger::TASK) {
        Some(fabric) => ledger::run(fabric, &listener),
        None => super::serve::run(&task, &listener),
    }
    // SAFETY: ends the process before the host program's `main` or destructors can run.
    unsafe { libc::_exit(0) }
}

/// If this process was started by [`launch_for_layer`] for `layer`, what it is to serve.
///
/// # Safety
/// Only a constructor may call this, once. It must end the process if it gets a listener.
pub unsafe fn layer_listener(layer: &str) -> Option<OwnedFd> {
    (std::env::var(VARIABLE).ok()?.strip_prefix(LAYER)? == layer).then(settle_in)
}

/// Sheds what the keeper has inherited, but for its listener.
fn settle_in() -> OwnedFd {
    // SAFETY: `getauxval` only reads. `launch` leaves the listener at this number, and nothing of
    // this process has run that could own it or any descriptor above it.
    let listener = unsafe {
        if libc::getauxval(libc::AT_SECURE) != 0 {
            libc::_exit(1);
        }
        close_from(LISTENER_FD + 1);
        OwnedFd::from_raw_fd(LISTENER_FD)
    };
    let _ = rustix::thread::set_name(NAME);
    crate::os::sched::begin_process();
    let _ = rustix::process::chdir("/");
    let limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    // SAFETY: an empty set is a valid mask. The launcher blocked every signal.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut()) };
    listener
}

/// # Safety
/// Nothing may own a descriptor from `first` up.
unsafe fn close_from(first: c_int) {
    // SAFETY: as the caller promises.
    unsafe {
        if libc::syscall(libc::SYS_close_range, first, c_int::MAX, 0) != 0 {
            let limit =
                getrlimit(Resource::Nofile).current.map_or(c_int::MAX, |limit| limit as c_int);
            (first..limit.min(1 << 20)).for_each(|fd| _ = libc::close(fd));
        }
    }
}

/// All that the children need, made beforehand since they share our memory and may not allocate.
struct Plan {
    programs: Vec<&'static CStr>,
    argv: [*const c_char; 2],
    envp: Vec<*const c_char>,
    listener: c_int,
    inner_stack: *mut c_void,
}

/// Starts a keeper that serves `listener`. If that fails, connections to it are hung up.
pub fn launch(fabric: &str, listener: Fd) -> io::Result<()> {
    launch_with(fabric, listener, Vec::new())
}

/// Like [`launch`], for an upper layer whose constructor calls [`layer_listener`]. That keeper has
/// `variables` in its environment.
pub fn launch_for_layer(
    layer: &str,
    listener: Fd,
    variables: Vec<(&str, OsString)>,
) -> io::Result<()> {
    launch_with(&format!("{LAYER}{layer}"), listener, variables)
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

fn launch_with(task: &str, listener: Fd, variables: Vec<(&str, OsString)>) -> io::Result<()> {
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
    // The program must not be run again unless the constructor is sure to stop it.
    // SAFETY: `getauxval` only reads.
    let secure = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let variables: Vec<CString> = variables.into_iter().map(entry).collect::<Result<_, _>>()?;
    let mut stacks = vec![0_u128; 2 * STACK_BYTES / size_of::<u128>()];
    let top = stacks.as_mut_ptr_range().end.cast::<c_void>();
    let mut plan = Plan {
        programs: match library {
            Some(_) => vec![c"/bin/sh", c"/usr/bin/env"],
            None if secure => Vec::new(),
            None => vec![c"/proc/self/exe"],
        },
        argv: [NAME.as_ptr(), ptr::null()],
        envp: variables.iter().map(|entry| entry.as_ptr()).chain([ptr::null()]).collect(),
        listener: listener.as_fd().as_raw_fd(),
        inner_stack: top.wrapping_byte_sub(STACK_BYTES),
    };
    // Keeps the constructor in a program that is linked statically.
    std::hint::black_box(&CONSTRUCTOR);
    let (mut all, mut saved) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: with every signal blocked, no handler runs on the children's stacks, and we are
    // suspended for as long as they use `plan` and `stacks`. The child has no exit signal, so the
    // program gets no SIGCHLD and its `wait` does not see it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), saved.as_mut_ptr());
        let child =
            libc::clone(detach, top, libc::CLONE_VM | libc::CLONE_VFORK, (&raw mut plan).cast());
        let outcome = if child < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
        if child > 0 {
            libc::syscall(libc::SYS_wait4, child, 0_usize, libc::__WALL, 0_usize);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), ptr::null_mut());
        outcome
    }
}

/// The child, which exits at once so that the keeper belongs to nobody.
extern "C" fn detach(plan: *mut c_void) -> c_int {
    // SAFETY: `plan` is that of `launch`, and the inner stack is unused.
    unsafe {
        let stack = (*plan.cast::<Plan>()).inner_stack;
        libc::clone(execute, stack, libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD, plan);
    }
    0
}

/// The grandchild. It makes only raw system calls, since it still shares the program's memory.
extern "C" fn execute(plan: *mut c_void) -> c_int {
    // SAFETY: `plan` is that of `launch`, whose strings and arrays are terminated. The descriptors
    // that change are this process's own copies.
    unsafe {
        let plan = &*plan.cast::<Plan>();
        libc::syscall(libc::SYS_setsid);
        let listener =
            libc::syscall(libc::SYS_fcntl, plan.listener, libc::F_DUPFD_CLOEXEC, LISTENER_FD + 1);
        for fd in 0..LISTENER_FD {
            libc::syscall(libc::SYS_close, fd);
            libc::syscall(libc::SYS_openat, libc::AT_FDCWD, c"/dev/null".as_ptr(), libc::O_RDWR);
        }
        libc::syscall(libc::SYS_dup3, listener, LISTENER_FD, 0);
        for program in &plan.programs {
            libc::syscall(
                libc::SYS_execve,
                program.as_ptr(),
                plan.argv.as_ptr(),
                plan.envp.as_ptr(),
            );
        }
    }
    1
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
