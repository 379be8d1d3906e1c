//! The control messages of `sendmsg`. Their structures are all made of 64-bit words.

use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut;

use softverbs_rds::{Atomic, Cookie, KeyUse, Message, Operation, Socket, Span};

use crate::errno::{Errno, FAULT, Result, invalid};
use crate::sockets::family::Outgoing;

pub(super) const SOL_RDS: c_int = 276;
const RDMA_ARGS: c_int = 1;
pub const RDMA_DEST: c_int = 2;
const RDMA_MAP: c_int = 3;
pub const RDMA_STATUS: c_int = 4;
pub const CONG_UPDATE: c_int = 5;
const ATOMIC_FADD: c_int = 6;
const ATOMIC_CSWP: c_int = 7;
const MASKED_ATOMIC_FADD: c_int = 8;
const MASKED_ATOMIC_CSWP: c_int = 9;

const READWRITE: u64 = 0x01;
const USE_ONCE: u64 = 0x08;
const NOTIFY_ME: u64 = 0x20;
const SILENT: u64 = 0x40;

pub fn words<const N: usize>(bytes: &[u8]) -> Result<[u64; N]> {
    let words = bytes.as_chunks().0.first_chunk::<N>();
    Ok(words.ok_or_else(|| invalid("an RDS structure is too short"))?.map(u64::from_ne_bytes))
}

/// Carries out a `struct rds_get_mr_args`.
pub fn register(
    socket: &Socket,
    [address, len, cookie_address, flags]: [u64; 4],
) -> Result<Cookie> {
    let usage = if flags & USE_ONCE == 0 { KeyUse::Many } else { KeyUse::Once };
    // SAFETY: the program has asked for peers to reach this memory.
    let cookie = unsafe { socket.register_raw(Span { address, len }, usage) }?;
    if cookie_address != 0 {
        if (Span { address: cookie_address, len: 8 }).probe(true).is_err() {
            return socket.free_key(cookie).map_err(Errno::from).and(Err(FAULT));
        }
        // SAFETY: the program has asked for the cookie to be stored there, and it is writable.
        unsafe {
            with_exposed_provenance_mut::<u64>(cookie_address as usize).write_unaligned(cookie.0)
        };
    }
    Ok(cookie)
}

/// Every message is fenced, so `RDS_RDMA_FENCE` adds nothing.
fn with_flags(operation: Operation, flags: u64, token: u64) -> Operation {
    let operation = if flags & NOTIFY_ME == 0 { operation } else { operation.notify() };
    if flags & SILENT == 0 { operation } else { operation.silent() }.token(token)
}

/// From a `struct rds_rdma_args`.
fn transfer([cookie, offset, room, list, count, flags, token]: [u64; 7]) -> Result<Operation> {
    if count > libc::UIO_MAXIOV as u64 || room > softverbs_rds::MAX_MESSAGE as u64 {
        return Err(Errno(libc::EMSGSIZE));
    }
    // SAFETY: the program has named the list for this.
    let spans =
        unsafe { Span { address: list, len: count * size_of::<Span>() as u64 }.read_spans() }?;
    if spans.iter().fold(0_u64, |sum, span| sum.saturating_add(span.len)) > room {
        return Err(invalid("the local vector is longer than the remote one"));
    }
    // SAFETY: the program has asked for this use of its memory.
    let operation =
        unsafe { Operation::transfer_raw(flags & READWRITE != 0, spans, Cookie(cookie), offset) };
    Ok(with_flags(operation, flags, token))
}

/// From a `struct rds_atomic_args`.
fn atomic(kind: c_int, [cookie, old, offset, operands @ .., flags, token]: [u64; 9]) -> Operation {
    let change = match (kind, operands) {
        (ATOMIC_FADD, [add, ..]) => Atomic::fetch_add(add),
        (MASKED_ATOMIC_FADD, [add, no_carry, ..]) => Atomic::FetchAdd { add, no_carry },
        (ATOMIC_CSWP, [compare, swap, ..]) => Atomic::compare_swap(compare, swap),
        (_, [compare, swap, compare_mask, swap_mask]) => {
            Atomic::CompareSwap { compare, swap, compare_mask, swap_mask }
        }
    };
    // SAFETY: the program has asked for this use of its memory.
    with_flags(unsafe { Operation::atomic_raw(change, old, Cookie(cookie), offset) }, flags, token)
}

/// Frees the key that a message has mapped, unless the message is sent.
pub struct Attachments<'a> {
    socket: &'a Socket,
    mapped: Option<Cookie>,
}

impl<'a> Attachments<'a> {
    pub fn add<'m>(
        socket: &'a Socket,
        mut message: Message<'m>,
        outgoing: &Outgoing<'_>,
    ) -> Result<(Message<'m>, Self)> {
        let (mut this, mut has_cookie) = (Self { socket, mapped: None }, false);
        for control in outgoing.controls() {
            let (SOL_RDS, kind, data) = control? else { continue };
            message = match kind {
                RDMA_ARGS => message.with(transfer(words(data)?)?),
                ATOMIC_FADD | ATOMIC_CSWP | MASKED_ATOMIC_FADD | MASKED_ATOMIC_CSWP => {
                    message.with(atomic(kind, words(data)?))
                }
                RDMA_DEST | RDMA_MAP if std::mem::replace(&mut has_cookie, true) => {
                    return Err(invalid("a message has at most one cookie"));
                }
                RDMA_DEST => message.with_cookie(Cookie(words::<1>(data)?[0])),
                RDMA_MAP => {
                    message.with_cookie(*this.mapped.insert(register(socket, words(data)?)?))
                }
                _ => return Err(invalid(format_args!("RDS has no control message {kind}"))),
            };
        }
        Ok((message, this))
    }

    pub fn keep(mut self) {
        self.mapped = None;
    }
}

impl Drop for Attachments<'_> {
    fn drop(&mut self) {
        if let Some(cookie) = self.mapped {
            let _ = self.socket.free_key(cookie);
        }
    }
}
