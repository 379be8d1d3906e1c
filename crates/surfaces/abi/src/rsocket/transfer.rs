//! Sending and receiving. Every form of call is turned into the one that takes a message.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::slice;

use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};
use softverbs_engine::verbs::Access;
use softverbs_rsocket::{Datagram, Mapping, Socket};

use super::sleep::block;
use super::socket::{read_address, write_address};
use super::table::{self, Entry, Object};
use crate::errno::{Errno, FAULT, Result, invalid, unsupported};
use crate::export::{guarded, input, or_minus_one};

const MAX_DATAGRAM: usize = u16::MAX as usize;

/// The caller's buffers.
#[derive(Clone, Copy)]
struct Vectors(*const iovec, usize);

impl Vectors {
    /// Those that are not empty, beginning `skip` bytes in.
    ///
    /// # Safety
    ///
    /// The list must be null or have the stated length.
    unsafe fn after(self, mut skip: usize) -> Result<impl Iterator<Item = *mut [u8]>> {
        let list = match self {
            Self(_, 0) => &[],
            Self(_, count) if count > libc::UIO_MAXIOV as usize => {
                return Err(invalid("the list has more than UIO_MAXIOV parts"));
            }
            Self(list, _) if list.is_null() => return Err(FAULT),
            // SAFETY: the caller's promise.
            Self(list, count) => unsafe { slice::from_raw_parts(list, count) },
        };
        if list.iter().any(|part| part.iov_len.cast_signed() < 0) {
            return Err(invalid("a part is too long"));
        }
        if list.iter().any(|part| part.iov_base.is_null() && part.iov_len > 0) {
            return Err(FAULT);
        }
        Ok(list.iter().filter_map(move |part| {
            let skipped = skip.min(part.iov_len);
            skip -= skipped;
            let (start, len) =
                (part.iov_base.cast::<u8>().wrapping_add(skipped), part.iov_len - skipped);
            (len > 0).then_some(std::ptr::slice_from_raw_parts_mut(start, len))
        }))
    }

    /// Goes on from `done` bytes, until all have moved or `step` moves none or fails.
    ///
    /// # Safety
    ///
    /// As for [`Self::after`].
    unsafe fn advance(
        self,
        done: &Cell<usize>,
        step: impl Fn(*mut [u8]) -> softverbs_rsocket::Result<usize>,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        while let Some(part) = unsafe { self.after(done.get()) }?.next() {
            match step(part)? {
                0 => break,
                moved => done.set(done.get() + moved),
            }
        }
        Ok(done.get())
    }
}

/// A call that has moved some bytes reports those, whatever stopped it.
fn partial(result: isize, done: &Cell<usize>) -> isize {
    if done.get() > 0 { done.get().cast_signed() } else { result }
}

fn one(buffer: *const c_void, len: usize) -> iovec {
    iovec { iov_base: buffer.cast_mut(), iov_len: len }
}

/// # Safety
///
/// The buffers must be readable, and `to` null or `to_len` bytes long.
unsafe fn send(
    fd: c_int,
    data: Vectors,
    flags: c_int,
    (to, to_len): (*const sockaddr, socklen_t),
) -> isize {
    let done = Cell::new(0);
    // SAFETY: the caller's promise.
    let call = |entry: &Entry| unsafe {
        if flags & libc::MSG_OOB != 0 {
            return Err(unsupported("rsockets have no MSG_OOB"));
        }
        let Object::Datagram(socket) = &entry.object else {
            // Like TCP, a stream ignores the address.
            let stream = entry.stream()?;
            stream.connected()?;
            return data.advance(&done, |part| stream.send(&*part));
        };
        let (to, mut whole) = ((!to.is_null()).then(|| read_address(to, to_len)), Vec::new());
        for part in data.after(0)? {
            if whole.len() + part.len() > MAX_DATAGRAM {
                return Err(Errno(libc::EMSGSIZE));
            }
            whole.extend_from_slice(&*part);
        }
        Ok(socket.send(&whole, to.transpose()?).map(|()| whole.len())?)
    };
    partial(block(fd, flags, |options| options.send_timeout, call), &done)
}

/// Where a receive reports the sender and the message's flags. Each pointer may be null.
#[derive(Clone, Copy)]
struct Report(*mut sockaddr, *mut socklen_t, *mut c_int);

const NO_REPORT: Report = Report(null_mut(), null_mut(), null_mut());

/// # Safety
///
/// The buffers and the report must be writable.
unsafe fn receive(fd: c_int, into: Vectors, flags: c_int, report: Report) -> isize {
    let done = Cell::new(0);
    // SAFETY: the caller's promise.
    let call = |entry: &Entry| unsafe {
        if flags & libc::MSG_OOB != 0 {
            return Err(invalid("rsockets have no MSG_OOB"));
        }
        if let Object::Datagram(socket) = &entry.object {
            return receive_datagram(socket, into, flags, report);
        }
        let stream = entry.stream()?;
        stream.connected()?;
        if !report.0.is_null() {
            write_address(stream.peer_address()?, report.0, report.1);
        }
        let outcome = into.advance(&done, |part| match flags & libc::MSG_PEEK {
            0 => stream.receive(&mut *part),
            _ => stream.peek(done.get(), &mut *part),
        });
        if done.get() > 0 && flags & libc::MSG_WAITALL == 0 { Ok(done.get()) } else { outcome }
    };
    partial(block(fd, flags, |options| options.receive_timeout, call), &done)
}

/// # Safety
///
/// As for [`receive`].
unsafe fn receive_datagram(
    socket: &Datagram,
    into: Vectors,
    flags: c_int,
    Report(from, from_len, message_flags): Report,
) -> Result<usize> {
    // SAFETY: the caller's promise.
    unsafe {
        let parts = into.after(0)?;
        let Some((sender, data)) = socket.receive(flags & libc::MSG_PEEK != 0)? else {
            return Ok(0);
        };
        let mut rest = &data[..];
        for part in parts {
            let (piece, later) = rest.split_at(rest.len().min(part.len()));
            part.cast::<u8>().copy_from(piece.as_ptr(), piece.len());
            rest = later;
        }
        if !from.is_null() {
            write_address(sender, from, from_len);
        }
        if !rest.is_empty() && !message_flags.is_null() {
            *message_flags = libc::MSG_TRUNC;
        }
        Ok(if flags & libc::MSG_TRUNC == 0 { data.len() - rest.len() } else { data.len() })
    }
}

pub(crate) unsafe extern "C-unwind" fn rsendto(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
    flags: c_int,
    to: *const sockaddr,
    to_len: socklen_t,
) -> isize {
    // SAFETY: the C caller passes a buffer, and null or an address, of the stated lengths.
    unsafe { send(fd, Vectors(&one(buffer, len), 1), flags, (to, to_len)) }
}

pub(crate) unsafe extern "C-unwind" fn rsend(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller's promise is passed on.
    unsafe { rsendto(fd, buffer, len, flags, null(), 0) }
}

pub(crate) unsafe extern "C-unwind" fn rwrite(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
) -> isize {
    // SAFETY: the C caller's promise is passed on.
    unsafe { rsend(fd, buffer, len, 0) }
}

pub(crate) unsafe extern "C-unwind" fn rwritev(
    fd: c_int,
    list: *const iovec,
    count: c_int,
) -> isize {
    // SAFETY: the C caller passes `count` buffers.
    unsafe { send(fd, Vectors(list, count as usize), 0, (null(), 0)) }
}

pub(crate) unsafe extern "C-unwind" fn rsendmsg(
    fd: c_int,
    message: *const msghdr,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller passes null or a valid message.
    unsafe {
        let plain = guarded(|| match input(message)? {
            message if message.msg_control.is_null() || message.msg_controllen == 0 => Ok(message),
            _ => Err(unsupported("rsockets have no control messages")),
        });
        let Ok(&msghdr { msg_iov, msg_iovlen, msg_name, msg_namelen, .. }) = plain else {
            return -1;
        };
        send(fd, Vectors(msg_iov, msg_iovlen), flags, (msg_name.cast(), msg_namelen))
    }
}

pub(crate) unsafe extern "C-unwind" fn rrecvfrom(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> isize {
    // SAFETY: the C caller passes a buffer, and null or room for an address.
    unsafe { receive(fd, Vectors(&one(buffer, len), 1), flags, Report(from, from_len, null_mut())) }
}

pub(crate) unsafe extern "C-unwind" fn rrecv(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller's promise is passed on.
    unsafe { rrecvfrom(fd, buffer, len, flags, null_mut(), null_mut()) }
}

pub(crate) unsafe extern "C-unwind" fn rread(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    // SAFETY: the C caller's promise is passed on.
    unsafe { rrecv(fd, buffer, len, 0) }
}

pub(crate) unsafe extern "C-unwind" fn rreadv(
    fd: c_int,
    list: *const iovec,
    count: c_int,
) -> isize {
    // SAFETY: the C caller passes `count` buffers.
    unsafe { receive(fd, Vectors(list, count as usize), 0, NO_REPORT) }
}

pub(crate) unsafe extern "C-unwind" fn rrecvmsg(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
) -> isize {
    // SAFETY: the C caller passes null or a valid message.
    unsafe {
        let Ok(message) = guarded(|| message.as_mut().ok_or(FAULT)) else { return -1 };
        (message.msg_controllen, message.msg_flags) = (0, 0);
        let msghdr { msg_name, msg_namelen, msg_flags, msg_iov, msg_iovlen, .. } = message;
        let report = Report(msg_name.cast(), msg_namelen, msg_flags);
        receive(fd, Vectors(*msg_iov, *msg_iovlen), flags, report)
    }
}

/// An `offset` of -1 maps the buffer at its own address.
pub(crate) unsafe extern "C" fn riomap(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    protection: c_int,
    _flags: c_int,
    offset: off_t,
) -> off_t {
    let mapped = guarded(|| {
        let (entry, addr) = (table::get(fd)?, buffer.addr() as u64);
        let (stream, short_len) =
            (entry.stream()?, len.try_into().map_err(|_| invalid("the mapping is too long"))?);
        let offset = if offset == -1 {
            addr
        } else {
            offset.try_into().map_err(|_| invalid("the offset is negative"))?
        };
        let (access, shown) = match protection {
            libc::PROT_WRITE => (Access::LOCAL_WRITE | Access::REMOTE_WRITE, Some(offset)),
            libc::PROT_NONE => (Access::empty(), None),
            _ => return Err(invalid("prot must be PROT_WRITE or PROT_NONE")),
        };
        // SAFETY: the C caller lends the buffer until it is unmapped or the socket is closed.
        let region = unsafe { stream.pd().register(buffer.cast(), len, addr, access) }?;
        stream.map(Mapping { region, addr, len: short_len, offset: shown })?;
        Ok(offset.cast_signed())
    });
    mapped.unwrap_or(-1)
}

pub(crate) extern "C" fn riounmap(fd: c_int, buffer: *mut c_void, len: usize) -> c_int {
    or_minus_one(|| Ok(table::get(fd)?.stream()?.unmap(buffer.addr() as u64, len).map(drop)?))
}

pub(crate) unsafe extern "C-unwind" fn riowrite(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
    offset: off_t,
    flags: c_int,
) -> isize {
    let (done, data) = (Cell::new(0), one(buffer, len));
    // SAFETY: the C caller passes a buffer of `len` bytes.
    let call = |entry: &Entry| unsafe {
        let (stream, offset) = (
            entry.stream()?,
            u64::try_from(offset).map_err(|_| invalid("the offset is negative"))?,
        );
        Vectors(&data, 1).advance(&done, |part| stream.write_at(offset + done.get() as u64, &*part))
    };
    partial(block(fd, flags, |options| options.send_timeout, call), &done)
}
