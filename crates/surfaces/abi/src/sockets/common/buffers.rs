//! The lists of buffers that programs pass.

use std::ffi::c_void;
use std::io::{IoSlice, IoSliceMut};

use libc::{iovec, msghdr};

use crate::errno::{Errno, FAULT, Result, invalid};
use crate::export::{bytes, bytes_mut};

/// A message's list of buffers, of which the length and the total size have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a>(&'a [iovec]);

impl Buffers<'_> {
    /// # Safety
    ///
    /// The list must be null or have the stated length. Each buffer must be null or valid for what
    /// is then done with it.
    pub unsafe fn of(message: &msghdr) -> Result<Self> {
        let list = match message.msg_iovlen {
            0 => &[],
            count if count > libc::UIO_MAXIOV as usize => return Err(Errno(libc::EMSGSIZE)),
            _ if message.msg_iov.is_null() => return Err(FAULT),
            // SAFETY: the caller's promise.
            count => unsafe { std::slice::from_raw_parts(message.msg_iov, count) },
        };
        let total = list.iter().try_fold(0_isize, |sum, it| sum.checked_add_unsigned(it.iov_len));
        total.map(|_| Self(list)).ok_or_else(|| invalid("the buffers are too long"))
    }

    pub fn size(self) -> usize {
        self.0.iter().map(|part| part.iov_len).sum()
    }

    /// Lends the data to be sent, less the first `skip` bytes.
    pub fn read<T>(self, skip: usize, with: impl FnOnce(&[IoSlice<'_>]) -> Result<T>) -> Result<T> {
        // SAFETY: the promise made to `of`.
        self.lend(skip, |start, len| unsafe { bytes(start, len) }.map(IoSlice::new), |it| with(it))
    }

    /// Lends the room to be filled, less the first `skip` bytes.
    pub fn fill<T>(
        self,
        skip: usize,
        with: impl FnOnce(&mut [IoSliceMut<'_>]) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the promise made to `of`.
        self.lend(skip, |start, len| unsafe { bytes_mut(start, len) }.map(IoSliceMut::new), with)
    }

    /// It allocates only if there are several buffers.
    fn lend<P, T>(
        self,
        mut skip: usize,
        make: impl Fn(*mut c_void, usize) -> Result<P>,
        with: impl FnOnce(&mut [P]) -> Result<T>,
    ) -> Result<T> {
        let mut rest = |part: &iovec| {
            let skipped = skip.min(part.iov_len);
            skip -= skipped;
            make(part.iov_base.wrapping_byte_add(skipped), part.iov_len - skipped)
        };
        match self.0 {
            [only] => with(&mut [rest(only)?]),
            list => with(&mut list.iter().map(rest).collect::<Result<Vec<_>>>()?),
        }
    }
}
