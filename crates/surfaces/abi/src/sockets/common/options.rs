//! The values of socket options, and other small arguments.

use std::ffi::c_int;
use std::net::Shutdown;
use std::time::Duration;

use crate::errno::{Errno, Result, invalid};

pub(crate) const NO_SUCH_OPTION: Errno = Errno(libc::ENOPROTOOPT);
// The states in the first byte of `TCP_INFO`.
pub(crate) const TCP_ESTABLISHED: u8 = 1;
pub(crate) const TCP_CLOSE: u8 = 7;
pub(crate) const TCP_LISTEN: u8 = 10;

/// An option's level and name.
pub(crate) type OptionKey = (c_int, c_int);

/// Where `getsockopt` puts its answer.
pub(crate) struct OptionOutput<'a> {
    pub buffer: &'a mut [u8],
    /// The program gets this back, even after a failure.
    pub len: usize,
}

impl OptionOutput<'_> {
    /// Stores as much of `value` as fits. Returns 0, the call's result.
    pub fn put(&mut self, value: &[u8]) -> c_int {
        self.len = value.len().min(self.buffer.len());
        self.buffer[..self.len].copy_from_slice(&value[..self.len]);
        0
    }
}

/// The arguments with which `socket` would make a socket.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    pub domain: c_int,
    pub kind: c_int,
    pub protocol: c_int,
}

impl Identity {
    pub fn tcp(domain: c_int) -> Self {
        Self { domain, kind: libc::SOCK_STREAM, protocol: libc::IPPROTO_TCP }
    }

    /// The value of an option, if it is one of the three that report these.
    pub fn option(self, key: OptionKey) -> Option<c_int> {
        match key {
            (libc::SOL_SOCKET, libc::SO_DOMAIN) => Some(self.domain),
            (libc::SOL_SOCKET, libc::SO_TYPE) => Some(self.kind),
            (libc::SOL_SOCKET, libc::SO_PROTOCOL) => Some(self.protocol),
            _ => None,
        }
    }
}

pub(crate) fn too_short() -> Errno {
    invalid("optlen is too short for the option")
}

/// The value of an option that is an `int`.
pub(crate) fn int(value: &[u8]) -> Result<c_int> {
    value.first_chunk().map(|&bytes| c_int::from_ne_bytes(bytes)).ok_or_else(too_short)
}

/// The value of `SO_LINGER`, which is `None` if lingering is off.
pub(crate) fn linger(value: &[u8]) -> Result<Option<Duration>> {
    let [is_on, seconds, ..] = *value.as_chunks().0 else { return Err(too_short()) };
    Ok((is_on != [0; 4]).then(|| Duration::from_secs(u32::from_ne_bytes(seconds).into())))
}

pub(crate) fn read_timeval(value: &[u8]) -> Result<libc::timeval> {
    let [seconds, micros, ..] = *value.as_chunks().0 else { return Err(too_short()) };
    Ok(libc::timeval { tv_sec: i64::from_ne_bytes(seconds), tv_usec: i64::from_ne_bytes(micros) })
}

pub(crate) fn timeval_bytes(time: Duration) -> Vec<u8> {
    [time.as_secs(), time.subsec_micros().into()].map(u64::to_ne_bytes).concat()
}

pub(crate) fn shutdown_direction(how: c_int) -> Result<Shutdown> {
    match how {
        libc::SHUT_RD => Ok(Shutdown::Read),
        libc::SHUT_WR => Ok(Shutdown::Write),
        libc::SHUT_RDWR => Ok(Shutdown::Both),
        _ => Err(invalid("how is not one of SHUT_RD, SHUT_WR and SHUT_RDWR")),
    }
}
