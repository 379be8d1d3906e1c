//! One call's data, address and control messages.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};

use libc::cmsghdr;

use crate::address::SockAddr;
use crate::errno::{Result, invalid};

const HEADER: usize = size_of::<cmsghdr>();
const WORD: usize = size_of::<usize>();

/// What a program sends.
#[derive(Default)]
pub(crate) struct Outgoing<'a> {
    pub data: &'a [IoSlice<'a>],
    pub to: Option<&'a [u8]>,
    pub control: &'a [u8],
    pub flags: c_int,
    /// Whether the call blocks, and whether it does so with no time-out.
    pub blocks: bool,
    pub waits_forever: bool,
    /// Whether it has sent some bytes already, and so will report those and no error.
    pub is_continued: bool,
}

impl<'a> Outgoing<'a> {
    pub fn length(&self) -> usize {
        self.data.iter().map(|part| part.len()).sum()
    }

    /// The level, type and data of each control message.
    pub fn controls(&self) -> impl Iterator<Item = Result<(c_int, c_int, &'a [u8])>> + use<'a> {
        let mut rest = self.control;
        std::iter::from_fn(move || {
            // SAFETY: there are enough bytes, and any are a valid header.
            let header = unsafe { rest.get(..HEADER)?.as_ptr().cast::<cmsghdr>().read_unaligned() };
            let all = std::mem::take(&mut rest);
            let Some(data) = all.get(HEADER..header.cmsg_len) else {
                return Some(Err(invalid("a control message has a wrong length")));
            };
            rest = all.get(header.cmsg_len.next_multiple_of(WORD)..).unwrap_or_default();
            Some(Ok((header.cmsg_level, header.cmsg_type, data)))
        })
    }
}

/// Where a program receives.
pub(crate) struct Incoming<'a, 'b> {
    pub data: &'a mut [IoSliceMut<'b>],
    pub flags: c_int,
    pub blocks: bool,
    /// These two are for the socket to set.
    pub from: Option<SockAddr>,
    pub result_flags: c_int,
    pub(crate) control: &'a mut [u8],
    pub(crate) control_len: usize,
}

impl Incoming<'_, '_> {
    pub fn capacity(&self) -> usize {
        self.data.iter().map(|part| part.len()).sum()
    }

    /// How many more bytes of control messages fit, headers included.
    pub fn control_room(&self) -> usize {
        self.control.len() - self.control_len
    }

    /// Adds a control message, or as much of it as fits.
    pub fn put_control(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let room = &mut self.control[self.control_len..];
        let len = room.len().min(HEADER + data.len());
        if len < HEADER + data.len() {
            self.result_flags |= libc::MSG_CTRUNC;
        }
        if len >= HEADER {
            let header = cmsghdr { cmsg_len: len, cmsg_level: level, cmsg_type: kind };
            // SAFETY: there is room for a header.
            unsafe { room.as_mut_ptr().cast::<cmsghdr>().write_unaligned(header) };
            room[HEADER..len].copy_from_slice(&data[..len - HEADER]);
            self.control_len += room.len().min(len.next_multiple_of(WORD));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::errno::Errno;

    fn outgoing(control: &[u8]) -> Outgoing<'_> {
        Outgoing { control, ..Outgoing::default() }
    }

    #[test]
    fn control_messages_are_cut_to_fit_and_read_back() {
        let mut control = [0; 44];
        let mut message = Incoming {
            data: &mut [],
            flags: 0,
            blocks: false,
            from: None,
            result_flags: 0,
            control: &mut control,
            control_len: 0,
        };
        message.put_control(276, 1, b"one");
        assert_eq!((message.control_len, message.result_flags), (24, 0));
        message.put_control(276, 2, b"too long");
        assert_eq!((message.control_len, message.result_flags), (44, libc::MSG_CTRUNC));
        let read: Vec<_> = outgoing(&control).controls().collect();
        assert_eq!(read, [Ok((276, 1, &b"one"[..])), Ok((276, 2, b"too "))]);
    }

    #[test]
    fn a_control_message_must_lie_inside_its_buffer() {
        for len in [0, HEADER - 1, 33, usize::MAX] {
            let mut control = [0; 32];
            control[..WORD].copy_from_slice(&len.to_ne_bytes());
            let read: Vec<_> = outgoing(&control).controls().collect();
            assert_eq!(read, [Err(Errno(libc::EINVAL))]);
        }
    }
}
