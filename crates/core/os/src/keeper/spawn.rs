//! Making the keeper's process, such that the program gets no `SIGCHLD` and its `wait` sees no child.
//!
//! Only a child that has no exit signal is hidden from `wait`, and `exec` gives it one. So the
//! keeper is a grandchild. Its parent normally exits at once, and the keeper is adopted. But the
//! first process of a pid namespace, or a subreaper, would be the one to adopt it. There the parent
//! stays for as long as the keeper does.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::{self, Resource, Rlimit, WaitOptions, getrlimit, setrlimit};

use crate::fork::Fd;
use crate::mapped_vec::MappedVec;
use crate::maps::{self, Line};
use crate::unix;
use crate::wait::poll_one;

const NAME: &CStr = c"softverbs-keeper";
const PARENT_NAME: &CStr = c"softverbs-wait";
/// The socket that the keeper is given, and the one on which it says that it runs.
const SOCKET_FD: c_int = 3;
const READY_FD: c_int = 4;
/// A keeper that has neither spoken nor ended by then is taken to be slow.
const READY_TIMEOUT: Duration = Duration::from_secs(5);
/// A forked keeper goes on using its parent's.
const STACK_BYTES: usize = 2 << 20;
const EXEC_STACK_BYTES: usize = 64 << 10;
/// The smallest of the program's mappings that a parent which stays does not keep a copy of.
const MIN_DISCARDED_BYTES: usize = 256 << 10;

/// What the grandchild becomes.
#[derive(Clone, Copy)]
pub enum Image<'a> {
    /// The first of these programs that exists, which must call [`init_keeper`].
    Exec { programs: &'a [&'a CStr], variables: &'a [CString] },
    /// A copy of this process, which needs no file.
    Fork(&'a dyn Fn(OwnedFd)),
}

/// All that the children need, made beforehand since they may not allocate.
struct Plan<'a> {
    image: Image<'a>,
    envp: Vec<*const c_char>,
    /// What become [`SOCKET_FD`] and [`READY_FD`].
    fds: [c_int; 2],
    stacks: Range<*mut u8>,
    unneeded_memory: ArrayVec<Range<usize>, 512>,
}

/// Starts a keeper with `socket`. Returns `false` if it has ended before it could serve.
pub fn spawn(image: Image<'_>, socket: &Fd) -> io::Result<bool> {
    let [ready, theirs] = unix::pair(SocketType::STREAM, SocketFlags::empty())?;
    let variables = if let Image::Exec { variables, .. } = image { variables } else { &[] };
    // Once glibc has freed so long a block, it takes the program's long blocks from the heap.
    let mut stacks = MappedVec::with_capacity(STACK_BYTES);
    let mut plan = Plan {
        image,
        envp: variables.iter().map(|entry| entry.as_ptr()).chain([ptr::null()]).collect(),
        fds: [socket, &theirs].map(|fd| fd.as_fd().as_raw_fd()),
        stacks: stacks.room(),
        unneeded_memory: ArrayVec::new(),
    };
    // Copying a large process may fail where sharing it does not.
    if !adopts_orphans() || start_staying_parent(&mut plan).is_err() {
        reap(clone(exiting_parent, libc::CLONE_VM | libc::CLONE_VFORK, &plan)?, 0);
    }
    drop(theirs);
    rustix::io::retry_on_intr(|| poll_one(&ready, PollFlags::IN, Some(READY_TIMEOUT)))?;
    Ok(!matches!(net::recv(&ready, &mut [0], RecvFlags::DONTWAIT), Ok((0, _))))
}

fn adopts_orphans() -> bool {
    process::getpid().is_init() || process::child_subreaper().is_ok_and(|flag| flag.is_some())
}

/// Returns `false` if the child, which has no exit signal, is still running.
fn reap(child: c_int, options: c_int) -> bool {
    // SAFETY: the call is given nothing to write to.
    unsafe {
        libc::syscall(libc::SYS_wait4, child, 0_usize, libc::__WCLONE | options, 0_usize) != 0
    }
}

fn start_staying_parent(plan: &mut Plan<'_>) -> io::Result<()> {
    /// Earlier ones, or 0, so that those that have ended do not add up.
    static PARENTS: [AtomicI32; 64] = [const { AtomicI32::new(0) }; _];
    for location in &PARENTS {
        let _ = location.fetch_update(Relaxed, Relaxed, |pid| {
            (pid != 0 && reap(pid, libc::WNOHANG)).then_some(0)
        });
    }
    plan.unneeded_memory.extend(large_anonymous_mappings().into_iter().take(512));
    // It shares no memory, or it would keep its privileges in a program that has given them up.
    let parent = clone(staying_parent, 0, plan)?;
    let _ = PARENTS.iter().find(|it| it.compare_exchange(0, parent, Relaxed, Relaxed).is_ok());
    Ok(())
}

/// The largest first. The static variables of programs and libraries are left out, and so is the
/// mapping that has this thread's own.
fn large_anonymous_mappings() -> Vec<Range<usize>> {
    // SAFETY: the call has no precondition.
    let thread = unsafe { libc::pthread_self() } as usize;
    let mut end_of_data = 0;
    let parse = |line: &str| {
        let Line { range, rights, inode, name, .. } = Line::parse(line)?;
        let (is_private_data, has_file) = (rights == "rw-p", inode != 0);
        if is_private_data && has_file {
            end_of_data = range.end;
        }
        let is_static = range.start == end_of_data && name != "[heap]";
        (is_private_data && !has_file && !is_static).then_some(range)
    };
    let maps = std::fs::read(maps::PATH).unwrap_or_default();
    let mut all: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(parse).collect();
    all.retain(|range| range.len() >= MIN_DISCARDED_BYTES && !range.contains(&thread));
    all.sort_by_key(|range| std::cmp::Reverse(range.len()));
    all
}

/// Runs `body` in a child that has no exit signal.
fn clone(
    body: extern "C" fn(*mut c_void) -> c_int,
    flags: c_int,
    plan: &Plan<'_>,
) -> io::Result<c_int> {
    let (mut all, mut saved) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: with every signal blocked, no handler runs on the children's stacks. The child has
    // either its own copy of `plan` and the stacks, or we are suspended for as long as it runs.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), saved.as_mut_ptr());
        let argument = ptr::from_ref(plan).cast_mut().cast();
        let child = libc::clone(body, plan.stacks.end.cast(), flags, argument);
        let outcome = if child < 0 { Err(io::Error::last_os_error()) } else { Ok(child) };
        libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), ptr::null_mut());
        outcome
    }
}

extern "C" fn exiting_parent(plan: *mut c_void) -> c_int {
    // SAFETY: `clone` passes the plan, and this is its child.
    unsafe { start_grandchild(&*plan.cast()) };
    0
}

extern "C" fn staying_parent(plan: *mut c_void) -> c_int {
    // SAFETY: `clone` passes the plan, and this is its child. All descriptors and all memory are
    // its own copies, of which it needs no more than its stack from the first `madvise` on.
    unsafe {
        let plan = &*plan.cast::<Plan<'_>>();
        // The keeper may start keepers of its own.
        let _ = (process::setsid(), process::set_child_subreaper(Some(process::getpid())));
        // If another thread had a lock when we were copied, `fork` waits for it in vain.
        reset_signals(&[libc::SIGALRM]);
        libc::alarm(2);
        start_grandchild(plan);
        libc::alarm(0);
        close_from(0);
        let _ = (rustix::thread::set_name(PARENT_NAME), process::chdir(c"/"));
        let page = rustix::param::page_size();
        let (low, high) = (plan.stacks.start.addr(), plan.stacks.end.addr());
        let (low, high) = (low / page * page, high.next_multiple_of(page));
        for Range { start, end } in plan.unneeded_memory.clone() {
            for part in [start..end.min(low), start.max(high)..end] {
                let first = ptr::without_provenance_mut(part.start);
                let _ = madvise(first, part.len(), Advice::LinuxDontNeed);
            }
        }
    }
    while let Ok(_) | Err(Errno::INTR) = process::wait(WaitOptions::empty()) {}
    0
}

/// # Safety
/// Only a child of [`clone`] may call this.
unsafe fn start_grandchild(plan: &Plan<'_>) {
    // SAFETY: the descriptors are this process's own copies, and the bottom of the stacks is unused.
    // A child that shares the program's memory forks in the place of the suspended thread.
    unsafe {
        let Image::Fork(serve) = plan.image else {
            let stack = plan.stacks.start.add(EXEC_STACK_BYTES).cast();
            let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
            libc::clone(execute, stack, flags, ptr::from_ref(plan).cast_mut().cast());
            return;
        };
        // Our own handler of `fork` closes the originals.
        let fds = duplicate(plan.fds);
        if libc::fork() == 0 {
            arrange_descriptors(fds);
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| serve(init_keeper())));
            libc::_exit(0);
        }
    }
}

/// The grandchild. It makes only raw system calls, since it still shares its parent's memory.
extern "C" fn execute(plan: *mut c_void) -> c_int {
    // SAFETY: `start_grandchild` passes the plan, whose strings and arrays are terminated. The
    // descriptors are this process's own copies.
    unsafe {
        let plan = &*plan.cast::<Plan<'_>>();
        let (Image::Exec { programs, .. }, argv) = (plan.image, [NAME.as_ptr(), ptr::null()])
        else {
            return 1;
        };
        arrange_descriptors(duplicate(plan.fds));
        for program in programs {
            libc::syscall(libc::SYS_execve, program.as_ptr(), argv.as_ptr(), plan.envp.as_ptr());
        }
    }
    1
}

/// Copies that lie above the numbers which the keeper expects.
fn duplicate(fds: [c_int; 2]) -> [c_int; 2] {
    // SAFETY: the call only adds a descriptor.
    fds.map(|fd| unsafe { libc::syscall(libc::SYS_fcntl, fd, libc::F_DUPFD_CLOEXEC, READY_FD + 1) }
        as c_int)
}

/// Leaves the program's session and standard streams, and puts `fds` in their places.
///
/// # Safety
/// Nothing may own a descriptor up to [`READY_FD`].
unsafe fn arrange_descriptors(fds: [c_int; 2]) {
    // SAFETY: the caller's promise, and the paths are terminated.
    unsafe {
        libc::syscall(libc::SYS_setsid);
        let open = |path: &CStr, flags: c_int| {
            libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) >= 0
        };
        for fd in 0..SOCKET_FD {
            libc::syscall(libc::SYS_close, fd);
            let _ = open(c"/dev/null", libc::O_RDWR) || open(c"/", libc::O_PATH);
        }
        for (fd, location) in fds.into_iter().zip([SOCKET_FD, READY_FD]) {
            if libc::syscall(libc::SYS_dup3, fd, location, 0) < 0 {
                libc::syscall(libc::SYS_exit_group, 1);
            }
        }
    }
}

/// Sheds what the keeper has inherited, says that it runs, and returns its socket.
///
/// # Safety
/// Only a new keeper may call this, once, before it owns any descriptor.
pub unsafe fn init_keeper() -> OwnedFd {
    // SAFETY: the caller's promise, and `arrange_descriptors` has left both at these numbers.
    let (socket, ready) = unsafe {
        close_from(READY_FD + 1);
        (OwnedFd::from_raw_fd(SOCKET_FD), OwnedFd::from_raw_fd(READY_FD))
    };
    let _ = (rustix::thread::set_name(NAME), process::chdir(c"/"));
    crate::sched::begin_process();
    let limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    reset_signals(&(1..=libc::SIGRTMAX()).collect::<Vec<_>>());
    let _ = net::send(ready, &[0], SendFlags::NOSIGNAL);
    socket
}

/// Gives `signals` their default actions, and unblocks them.
fn reset_signals(signals: &[c_int]) {
    // SAFETY: all zeros is the default action, and an empty set.
    unsafe {
        let (action, mut set) = std::mem::zeroed();
        for &signal in signals {
            libc::sigaction(signal, &raw const action, ptr::null_mut());
            libc::sigaddset(&mut set, signal);
        }
        libc::sigprocmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
    }
}

/// # Safety
/// Nothing may own a descriptor from `first` up.
unsafe fn close_from(first: c_int) {
    // SAFETY: as the caller promises.
    unsafe {
        if libc::syscall(libc::SYS_close_range, first, c_int::MAX, 0) != 0 {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20);
            (first..limit as c_int).for_each(|fd| _ = libc::syscall(libc::SYS_close, fd));
        }
    }
}
