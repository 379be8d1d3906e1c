//! Sending and receiving.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::io::IoSlice;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use libc::{mmsghdr, msghdr, off_t, timespec};

use super::wait::{CallContext, block};
use crate::address::{self, SockAddr};
use crate::errno::{Errno, FAULT, Result, WOULD_BLOCK, checked, invalid};
use crate::export::{bytes, bytes_mut};
use crate::sockets::common::{
    Buffers, DECLINED, NATIVE, RecvMsg, SendMsg, Transfer, header, offered, one,
};
use crate::sockets::family::{Incoming, Outgoing, table};
use crate::sockets::sdp::exit;

/// How much of a file `sendfile` reads at a time.
const FILE_CHUNK: usize = 1 << 16;
/// How much of a stream one step of `MSG_TRUNC` discards.
const DISCARD_CHUNK: usize = 16 << 10;

mod libc_calls {
    use super::{c_int, msghdr};

    // These go through the loader again, and are cancellation points.
    unsafe extern "C-unwind" {
        pub fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
        pub fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    }
}

pub(crate) struct Families;

impl Transfer for Families {
    const SENDMSG: SendMsg = sendmsg;
    const RECVMSG: RecvMsg = recvmsg;

    /// `readv` and `writev` refuse a count with another error than `sendmsg`.
    fn refuse_count(fd: c_int, count: c_int) -> Option<isize> {
        let refusal = || table::find(fd).and(Err(invalid("iovcnt is out of range")));
        (!(0..=libc::UIO_MAXIOV).contains(&count)).then(|| offered(refusal))
    }
}

/// Whether the descriptor is a Unix socket that stands for a TCP stream.
fn is_relayed(fd: c_int) -> bool {
    offered(|| Ok(table::socket(fd)?.is_relayed().into())) == 1
}

/// Prepares any sockets of ours that a message on an ordinary descriptor passes by `SCM_RIGHTS`.
///
/// # Safety
///
/// `message` must be null or valid.
unsafe fn pass_rights(message: *const msghdr) -> isize {
    offered(|| {
        // SAFETY: the caller's promise.
        let message = unsafe { message.as_ref() }.ok_or(NATIVE)?;
        // SAFETY: likewise.
        let control =
            unsafe { bytes(message.msg_control, message.msg_controllen) }.or(Err(NATIVE))?;
        let controls = Outgoing { control, ..Outgoing::default() }.controls().flatten();
        let rights = controls.filter(|it| (it.0, it.1) == (libc::SOL_SOCKET, libc::SCM_RIGHTS));
        for fd in rights.flat_map(|it| it.2.as_chunks().0).copied().map(c_int::from_ne_bytes) {
            match table::find(fd) {
                Ok(open) if open.can_be_passed() => open.pass(fd),
                Ok(_) => return Err(Errno(libc::EOPNOTSUPP)),
                Err(_) => {}
            }
        }
        Err(NATIVE)
    })
}

/// Blocks for a call that may move a stream's bytes in several steps. `step` is given the count so
/// far, and returns how many more it has moved and whether the call wants still more.
fn in_steps(
    (fd, events, flags): (c_int, i16, c_int),
    step: impl Fn(&CallContext<'_>, usize) -> Result<(usize, bool)> + Copy,
) -> isize {
    let is_broken = Cell::new(false);
    let result = block(fd, events, flags, |call: &CallContext<'_>| {
        let outcome = step(call, call.done.get());
        is_broken.set(call.is_stream && outcome == Err(Errno(libc::EPIPE)));
        let (moved, wants_more) = outcome?;
        call.done.update(|done| done + moved);
        if call.is_stream && wants_more && moved > 0 { Err(WOULD_BLOCK) } else { Ok(moved) }
    });
    if result < 0 && is_broken.get() && flags & libc::MSG_NOSIGNAL == 0 && !exit::has_begun() {
        // SAFETY: the call has no precondition.
        unsafe { libc::raise(libc::SIGPIPE) };
        Errno(libc::EPIPE).set();
    }
    result
}

fn outgoing<'a>(call: &CallContext<'_>, data: &'a [IoSlice<'a>], flags: c_int) -> Outgoing<'a> {
    let (blocks, is_continued) = (call.blocks, call.done.get() > 0);
    let waits_forever = blocks && call.open.timeout(libc::POLLOUT).is_none();
    Outgoing { data, to: None, control: &[], flags, blocks, waits_forever, is_continued }
}

pub(crate) unsafe extern "C-unwind" fn sendmsg(
    fd: c_int,
    message: *const msghdr,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller passes null or a valid message.
    let result = in_steps((fd, libc::POLLOUT, flags), |call, done| unsafe {
        let message = message.as_ref().ok_or(FAULT)?;
        let has_address = !message.msg_name.is_null() && message.msg_namelen > 0;
        let to = has_address.then(|| address::given(message.msg_name.cast(), message.msg_namelen));
        let (to, control) = (to.transpose()?, bytes(message.msg_control, message.msg_controllen)?);
        Buffers::of(message)?.read(done, |data| {
            let message = Outgoing { to, control, ..outgoing(call, data, flags) };
            call.socket.send(&message).map(|sent| (sent, sent < message.length()))
        })
    });
    // SAFETY: as above.
    unsafe {
        match message.as_ref() {
            _ if result != DECLINED => result,
            // TCP ignores the address, and a Unix socket refuses it.
            Some(given) if !given.msg_name.is_null() && is_relayed(fd) => {
                let plain = msghdr { msg_name: null_mut(), msg_namelen: 0, ..*given };
                libc_calls::sendmsg(fd, &plain, flags)
            }
            Some(given) if given.msg_controllen > 0 => pass_rights(message),
            _ => DECLINED,
        }
    }
}

pub(crate) unsafe extern "C-unwind" fn sendfile(
    fd: c_int,
    file: c_int,
    offset: *mut off_t,
    count: usize,
) -> isize {
    // SAFETY: the C caller passes null or an offset, and the chunk is as long as stated.
    in_steps((fd, libc::POLLOUT, 0), |call, done| unsafe {
        let position = || checked(libc::lseek(file, 0, libc::SEEK_CUR));
        let at = offset.as_ref().map_or_else(position, |&at| Ok(at))?;
        let mut chunk = Vec::<u8>::with_capacity(FILE_CHUNK);
        let wanted = FILE_CHUNK.min(count - done);
        let read = checked(libc::pread(file, chunk.as_mut_ptr().cast(), wanted, at))?;
        chunk.set_len(read as usize);
        if chunk.is_empty() {
            return Ok((0, false));
        }
        let sent = call.socket.send(&outgoing(call, &[IoSlice::new(&chunk)], 0))?;
        match offset.as_mut() {
            Some(offset) => *offset += sent as off_t,
            None => _ = libc::lseek(file, sent as off_t, libc::SEEK_CUR),
        }
        Ok((sent, done + sent < count))
    })
}

pub(crate) unsafe extern "C-unwind" fn recvmsg(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller passes null or a valid message.
    unsafe {
        if flags & libc::MSG_TRUNC != 0
            && let Some(given) = message.as_mut()
            && let Some(len) = length_to_discard(fd, given)
        {
            (given.msg_namelen, given.msg_controllen, given.msg_flags) = (0, 0, 0);
            return discard(fd, len, flags & !libc::MSG_TRUNC);
        }
        let result = receive(fd, message, flags);
        match message.as_mut() {
            // TCP gives no address, and a Unix socket gives its peer's.
            Some(given) if result == DECLINED && !given.msg_name.is_null() && is_relayed(fd) => {
                let mut plain = msghdr { msg_name: null_mut(), msg_namelen: 0, ..*given };
                let result = libc_calls::recvmsg(fd, &mut plain, flags);
                *given = msghdr { msg_name: given.msg_name, ..plain };
                result
            }
            _ => result,
        }
    }
}

/// On a stream, `MSG_TRUNC` takes as many bytes as the buffers have room for, and stores none.
///
/// # Safety
///
/// The message's list of buffers must be null or valid.
unsafe fn length_to_discard(fd: c_int, message: &msghdr) -> Option<usize> {
    let length = offered(|| {
        if table::socket(fd)?.identity().kind != libc::SOCK_STREAM {
            return Err(NATIVE);
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Buffers::of(message) }.or(Err(NATIVE))?.size().cast_signed())
    });
    length.try_into().ok()
}

fn discard(fd: c_int, len: usize, flags: c_int) -> isize {
    let (mut room, mut done) = ([0_u8; DISCARD_CHUNK], 0);
    loop {
        let part = one(room.as_mut_ptr().cast(), DISCARD_CHUNK.min(len - done));
        let may_wait = done == 0 || flags & libc::MSG_WAITALL != 0;
        let flags = flags | if may_wait { 0 } else { libc::MSG_DONTWAIT };
        // SAFETY: the message is valid.
        match unsafe { libc_calls::recvmsg(fd, &mut header(&part, 1), flags) } {
            taken @ 1.. => done += taken as usize,
            end => return if done == 0 { end } else { done.cast_signed() },
        }
        if done == len || flags & libc::MSG_PEEK != 0 {
            return done.cast_signed();
        }
    }
}

/// # Safety
///
/// `message` must be null or valid.
unsafe fn receive(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    in_steps((fd, libc::POLLIN, flags), |call, done| unsafe {
        let message = message.as_mut().ok_or(FAULT)?;
        let room = if message.msg_control.is_null() { 0 } else { message.msg_controllen };
        let control = bytes_mut(message.msg_control, room)?;
        Buffers::of(message)?.fill(done, |data| {
            let (blocks, from, result_flags, control_len) = (call.blocks, None, 0, 0);
            let mut incoming =
                Incoming { data, flags, blocks, from, result_flags, control, control_len };
            let (capacity, received) = (incoming.capacity(), call.socket.receive(&mut incoming)?);
            (message.msg_flags, message.msg_controllen) =
                (incoming.result_flags, incoming.control_len);
            if !message.msg_name.is_null() {
                let from = incoming.from.unwrap_or_else(|| SockAddr::from_bytes(&[]));
                from.report(message.msg_name.cast(), &mut message.msg_namelen)?;
            }
            let waits_for_all = flags & (libc::MSG_WAITALL | libc::MSG_PEEK) == libc::MSG_WAITALL;
            Ok((received, waits_for_all && received < capacity))
        })
    })
}

pub(crate) unsafe extern "C-unwind" fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    // SAFETY: the C caller's promise is passed on.
    if len == 0 { DECLINED } else { unsafe { Families::read(fd, buffer, len) } }
}

// The fortified calls. The C library reports an overflow itself.

pub(crate) unsafe extern "C-unwind" fn __read_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
) -> isize {
    // SAFETY: the C caller's promise is passed on.
    if len > room { DECLINED } else { unsafe { read(fd, buffer, len) } }
}

pub(crate) unsafe extern "C-unwind" fn __recv_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller's promise is passed on.
    if len > room { DECLINED } else { unsafe { Families::recv(fd, buffer, len, flags) } }
}

/// Handles each of `count` messages with `call`, until one fails or `goes_on` says otherwise.
///
/// # Safety
///
/// `list` must be null or have `count` messages.
unsafe fn each(
    (list, count): (*mut mmsghdr, c_uint),
    call: impl Fn(usize, *mut msghdr) -> isize + Copy,
    goes_on: impl Fn() -> bool + Copy,
) -> isize {
    let count = count.min(libc::UIO_MAXIOV as c_uint) as usize;
    for index in 0..count {
        let entry = list.wrapping_add(index);
        match call(index, entry.cast()) {
            result @ ..0 => return if index == 0 { result } else { index.cast_signed() },
            // SAFETY: the caller's promise, and `call` has refused null.
            len => unsafe { (*entry).msg_len = len as c_uint },
        }
        if !goes_on() {
            return index.cast_signed() + 1;
        }
    }
    count.cast_signed()
}

pub(crate) unsafe extern "C-unwind" fn sendmmsg(
    fd: c_int,
    list: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller passes `count` messages.
    unsafe {
        let result = each((list, count), |_, message| sendmsg(fd, message, flags), || true);
        if result != DECLINED {
            return result;
        }
        let mut rest =
            (1..count as usize).map(|index| pass_rights(list.wrapping_add(index).cast()));
        rest.find(|&result| result != DECLINED).unwrap_or(DECLINED)
    }
}

/// As on Linux, the time limit is looked at only between messages.
pub(crate) unsafe extern "C-unwind" fn recvmmsg(
    fd: c_int,
    list: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    limit: *const timespec,
) -> isize {
    let later = if flags & libc::MSG_WAITFORONE == 0 { 0 } else { libc::MSG_DONTWAIT };
    let flags = |index| flags & !libc::MSG_WAITFORONE | if index == 0 { 0 } else { later };
    // SAFETY: the C caller passes `count` messages, and null or a time.
    unsafe {
        let limit = limit.as_ref().map_or(Duration::MAX, |limit| {
            let nanos = Duration::from_nanos(limit.tv_nsec as u64);
            Duration::from_secs(limit.tv_sec as u64).saturating_add(nanos)
        });
        let (start, call) = (Instant::now(), |index, message| recvmsg(fd, message, flags(index)));
        each((list, count), call, || start.elapsed() < limit)
    }
}
