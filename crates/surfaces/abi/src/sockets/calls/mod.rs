//! The C library's socket calls, for the families that live in this library.
//!
//! The loader offers each call on a marked descriptor to the function of that name in [`CALLS`].
//! These do what is the same for all families, and leave the rest to the socket.

mod control;
mod files;
mod options;
mod poll;
mod process;
mod transfer;
mod wait;
mod watchdog;

use std::ffi::c_void;

use self::transfer::Families;
use super::common::Transfer;
use super::family::table;
use super::{sdp, umad};

macro_rules! calls {
    ($($module:ident: $($name:ident $(= $function:ident)?)*;)*) => {
        &[
            ("socket_marks", (&raw const table::MARKS).cast()),
            $($((stringify!($name), calls!(@ $module, $name $($function)?)),)*)*
        ]
    };
    (@ $module:ident, $name:ident) => { $module::$name as *const c_void };
    (@ $module:ident, $name:ident $function:ident) => { $module::$function as *const c_void };
}

/// What the loader asks for. Each function returns a whole register, which may be `DECLINED`.
pub(crate) const CALLS: &[(&str, *const c_void)] = calls! {
    control: socket bind connect listen accept accept4 shutdown getsockname getpeername;
    options: getsockopt setsockopt;
    Families: write writev send sendto readv recv recvfrom;
    transfer: sendmsg sendmmsg sendfile sendfile64 = sendfile read recvmsg recvmmsg __read_chk
        __recv_chk;
    files: ioctl fcntl fcntl64 = fcntl dup dup2 dup3 close fdopen splice epoll_ctl
        posix_spawn_file_actions_adddup2 dprintf = fdopen vdprintf = fdopen __dprintf_chk = fdopen
        __vdprintf_chk = fdopen preadv2 = fdopen pwritev2 = fdopen preadv64v2 = fdopen
        pwritev64v2 = fdopen;
    poll: poll __poll_chk = poll ppoll __ppoll_chk = ppoll select pselect epoll_wait
        epoll_pwait = epoll_wait epoll_pwait2;
    process: close_range closefrom _exit = exit_at_once _Exit = exit_at_once daemon = detach
        quick_exit = detach execve = exec execv = exec execvp = exec execvpe = exec execveat = exec
        fexecve = exec execl = exec execle = exec execlp = exec posix_spawn = spawn
        posix_spawnp = spawn system = spawn popen = spawn;
    sdp: recognise;
    umad: open_served_device;
};
