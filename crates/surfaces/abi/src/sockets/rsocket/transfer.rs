//! Sending and receiving, and the iomap calls.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::Read;
use std::ops::Deref;

use libc::{msghdr, off_t};
use softverbs_engine::Origin;
use softverbs_engine::verbs::Access;
use softverbs_rsocket::{Mapping, Socket};

use super::socket::{read_address, write_address};
use super::table::{self, FileKind};
use super::wait::block;
use crate::errno::{Errno, FAULT, Result, invalid, unsupported};
use crate::export::{guarded, input, or_minus_one};
use crate::sockets::common::{Buffers, RecvMsg, SendMsg, Transfer, header, one};

const MAX_DATAGRAM: usize = u16::MAX as usize;

struct Rsockets;

impl Transfer for Rsockets {
    const SENDMSG: SendMsg = send;
    const RECVMSG: RecvMsg = receive;
}

macro_rules! exports {
    ($($name:ident = $function:ident)*) => {$(
        #[expect(non_upper_case_globals, reason = "it has the name of its C symbol")]
        pub(crate) const $name: *const c_void = Rsockets::$function as _;
    )*};
}

exports! {
    rsendto = sendto rsend = send rwrite = write rwritev = writev
    rrecvfrom = recvfrom rrecv = recv rread = read rreadv = readv
}

/// # Safety
///
/// As for [`Buffers::of`].
unsafe fn buffers<'a>(message: &msghdr) -> Result<Buffers<'a>> {
    if message.msg_iovlen > libc::UIO_MAXIOV as usize {
        return Err(invalid("the list has more than UIO_MAXIOV parts"));
    }
    // SAFETY: the caller's promise.
    unsafe { Buffers::of(message) }
}

/// Moves the bytes of `parts` and counts them in `done`, until `step` moves none or fails. That is
/// given a part and an offset in it.
fn advance<P: Deref<Target = [u8]>>(
    parts: impl IntoIterator<Item = P>,
    done: &Cell<usize>,
    step: impl Fn(&mut P, usize) -> softverbs_rsocket::Result<usize>,
) -> Result<usize> {
    for mut part in parts {
        let start = done.get();
        while done.get() - start < part.len() {
            match step(&mut part, done.get() - start)? {
                0 => return Ok(done.get()),
                moved => done.update(|done| done + moved),
            }
        }
    }
    Ok(done.get())
}

/// # Safety
///
/// `message` must be valid.
unsafe extern "C-unwind" fn send(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    block(fd, libc::POLLOUT, flags, |entry, done| unsafe {
        if flags & libc::MSG_OOB != 0 {
            return Err(unsupported("rsockets have no MSG_OOB"));
        }
        let message @ &msghdr { msg_name, msg_namelen, .. } = &*message;
        let FileKind::Datagram(socket) = &entry.kind else {
            // Like TCP, a stream ignores the address.
            let stream = entry.stream()?;
            stream.connected()?;
            return buffers(message)?.read(done.get(), |parts| {
                advance(parts.iter().copied(), done, |part, at| stream.send(&part[at..]))
            });
        };
        let data = buffers(message)?;
        data.read(0, |parts| {
            if data.size() > MAX_DATAGRAM {
                return Err(Errno(libc::EMSGSIZE));
            }
            let to = (!msg_name.is_null()).then(|| read_address(msg_name.cast(), msg_namelen));
            let mut whole = Vec::new();
            parts.iter().for_each(|part| whole.extend_from_slice(part));
            Ok(socket.send(&whole, to.transpose()?).map(|()| whole.len())?)
        })
    })
}

/// # Safety
///
/// `message` must be valid.
unsafe extern "C-unwind" fn receive(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    block(fd, libc::POLLIN, flags, |entry, done| unsafe {
        if flags & libc::MSG_OOB != 0 {
            return Err(invalid("rsockets have no MSG_OOB"));
        }
        let (message, peeks) = (&mut *message, flags & libc::MSG_PEEK != 0);
        let from = message.msg_name.cast::<libc::sockaddr>();
        if let FileKind::Datagram(socket) = &entry.kind {
            return buffers(message)?.fill(0, |parts| {
                let Some((sender, data)) = socket.receive(peeks)? else { return Ok(0) };
                let copied = (&data[..]).read_vectored(parts)?;
                if !from.is_null() {
                    write_address(sender, from, &mut message.msg_namelen);
                }
                if copied < data.len() {
                    message.msg_flags = libc::MSG_TRUNC;
                }
                Ok(if flags & libc::MSG_TRUNC == 0 { copied } else { data.len() })
            });
        }
        let stream = entry.stream()?;
        stream.connected()?;
        if !from.is_null() {
            write_address(stream.peer_address()?, from, &mut message.msg_namelen);
        }
        let outcome = buffers(message)?.fill(done.get(), |parts| {
            advance(parts.iter_mut().map(|part| &mut **part), done, |part, at| match peeks {
                true => stream.peek(done.get(), &mut part[at..]),
                false => stream.receive(&mut part[at..]),
            })
        });
        if done.get() > 0 && flags & libc::MSG_WAITALL == 0 { Ok(done.get()) } else { outcome }
    })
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
        plain.map_or(-1, |message| send(fd, message, flags))
    }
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
        receive(fd, message, flags)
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
        let (access, peer_offset) = match protection {
            libc::PROT_WRITE => (Access::LOCAL_WRITE | Access::REMOTE_WRITE, Some(offset)),
            libc::PROT_NONE => (Access::empty(), None),
            _ => return Err(invalid("prot must be PROT_WRITE or PROT_NONE")),
        };
        // SAFETY: the C caller lends the buffer until it is unmapped or the socket is closed.
        let region =
            unsafe { stream.pd().register(Origin::Program, (buffer.cast(), len), addr, access) }?;
        stream.map(Mapping { region, addr, len: short_len, offset: peer_offset })?;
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
    // SAFETY: the C caller passes a buffer of `len` bytes.
    block(fd, libc::POLLOUT, flags, |entry, done| unsafe {
        let stream = entry.stream()?;
        let offset = u64::try_from(offset).map_err(|_| invalid("the offset is negative"))?;
        buffers(&header(&one(buffer, len), 1))?.read(done.get(), |parts| {
            let position = || offset + done.get() as u64;
            advance([parts[0]], done, |part, at| stream.write_at(position(), &part[at..]))
        })
    })
}
