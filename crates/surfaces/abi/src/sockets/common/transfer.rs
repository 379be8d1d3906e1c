//! The plainer calls that send and receive, in terms of the two that take a message.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use libc::{iovec, msghdr, sockaddr, socklen_t};

pub(crate) type SendMsg = unsafe extern "C-unwind" fn(c_int, *const msghdr, c_int) -> isize;
pub(crate) type RecvMsg = unsafe extern "C-unwind" fn(c_int, *mut msghdr, c_int) -> isize;

pub(crate) fn one(buffer: *const c_void, len: usize) -> iovec {
    iovec { iov_base: buffer.cast_mut(), iov_len: len }
}

/// A message with no address and no control data.
pub(crate) fn header(list: *const iovec, count: usize) -> msghdr {
    // SAFETY: all zeros is a valid message.
    msghdr { msg_iov: list.cast_mut(), msg_iovlen: count, ..unsafe { std::mem::zeroed() } }
}

/// Each provided function has the contract of the C library's function of its name.
pub(crate) trait Transfer {
    const SENDMSG: SendMsg;
    const RECVMSG: RecvMsg;

    /// The result of `readv` or `writev`, if they are to fail for this count of buffers.
    fn refuse_count(_fd: c_int, _count: c_int) -> Option<isize> {
        None
    }

    unsafe extern "C-unwind" fn sendto(
        fd: c_int,
        buffer: *const c_void,
        len: usize,
        flags: c_int,
        to: *const sockaddr,
        to_len: socklen_t,
    ) -> isize {
        let (part, msg_name) = (one(buffer, len), to.cast_mut().cast());
        let message = msghdr { msg_name, msg_namelen: to_len, ..header(&part, 1) };
        // SAFETY: the C caller passes a buffer, and null or an address, of the stated lengths.
        unsafe { Self::SENDMSG(fd, &message, flags) }
    }

    unsafe extern "C-unwind" fn send(
        fd: c_int,
        data: *const c_void,
        len: usize,
        flags: c_int,
    ) -> isize {
        // SAFETY: the C caller's promise is passed on.
        unsafe { Self::sendto(fd, data, len, flags, null_mut(), 0) }
    }

    unsafe extern "C-unwind" fn write(fd: c_int, data: *const c_void, len: usize) -> isize {
        // SAFETY: the C caller's promise is passed on.
        unsafe { Self::send(fd, data, len, 0) }
    }

    unsafe extern "C-unwind" fn writev(fd: c_int, list: *const iovec, count: c_int) -> isize {
        // SAFETY: the C caller passes `count` buffers.
        let send = || unsafe { Self::SENDMSG(fd, &header(list, count as usize), 0) };
        Self::refuse_count(fd, count).unwrap_or_else(send)
    }

    unsafe extern "C-unwind" fn recvfrom(
        fd: c_int,
        buffer: *mut c_void,
        len: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_len: *mut socklen_t,
    ) -> isize {
        let part = one(buffer, len);
        let mut message = header(&part, 1);
        // SAFETY: the C caller passes a buffer, and null or room for an address.
        unsafe {
            let from_len = from_len.as_mut().filter(|_| !from.is_null());
            if let Some(len) = &from_len {
                (message.msg_name, message.msg_namelen) = (from.cast(), **len);
            }
            let result = Self::RECVMSG(fd, &mut message, flags);
            if let Some(len) = from_len {
                *len = message.msg_namelen;
            }
            result
        }
    }

    unsafe extern "C-unwind" fn recv(
        fd: c_int,
        into: *mut c_void,
        len: usize,
        flags: c_int,
    ) -> isize {
        // SAFETY: the C caller's promise is passed on.
        unsafe { Self::recvfrom(fd, into, len, flags, null_mut(), null_mut()) }
    }

    unsafe extern "C-unwind" fn read(fd: c_int, into: *mut c_void, len: usize) -> isize {
        // SAFETY: the C caller's promise is passed on.
        unsafe { Self::recv(fd, into, len, 0) }
    }

    unsafe extern "C-unwind" fn readv(fd: c_int, list: *const iovec, count: c_int) -> isize {
        // SAFETY: the C caller passes `count` buffers.
        let receive = || unsafe { Self::RECVMSG(fd, &mut header(list, count as usize), 0) };
        Self::refuse_count(fd, count).unwrap_or_else(receive)
    }
}
