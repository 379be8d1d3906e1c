//! Socket options: those that every family has, and help with the rest.

use std::ffi::{c_int, c_void};

use libc::{SO_RCVTIMEO, SO_SNDTIMEO, SOL_SOCKET, socklen_t};

use super::NATIVE;
use super::table::{self, offered};
use crate::errno::{Errno, FAULT, Result, invalid};
use crate::export::{bytes, bytes_mut};

pub(crate) const NO_SUCH_OPTION: Errno = Errno(libc::ENOPROTOOPT);
const MICROS: u64 = 1_000_000;

fn too_short() -> Errno {
    invalid("optlen is too short for the option")
}

/// The value of an option that is an `int`.
pub(crate) fn int(value: &[u8]) -> Result<c_int> {
    value.first_chunk().map(|&bytes| c_int::from_ne_bytes(bytes)).ok_or_else(too_short)
}

/// Gives as much of an answer as fits.
pub(crate) fn put(value: &mut [u8], length: &mut usize, answer: &[u8]) {
    *length = answer.len().min(value.len());
    value[..*length].copy_from_slice(&answer[..*length]);
}

/// A `timeval` in microseconds. Linux takes a negative one for no wait at all.
fn read_timeout(value: &[u8]) -> Result<u64> {
    let [seconds, micros, ..] = *value.as_chunks().0 else { return Err(too_short()) };
    let micros = u64::from_ne_bytes(micros);
    if micros >= MICROS {
        return Err(Errno(libc::EDOM));
    }
    let seconds = u64::try_from(i64::from_ne_bytes(seconds));
    Ok(seconds.map_or(1, |seconds| seconds.saturating_mul(MICROS).saturating_add(micros)))
}

fn or_native(level: c_int, outcome: Result<c_int>) -> Result<isize> {
    match outcome {
        Err(NO_SUCH_OPTION) if level == SOL_SOCKET => Err(NATIVE),
        outcome => outcome.map(|result| result as isize),
    }
}

pub(super) unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> isize {
    offered(|| {
        let open = table::find(fd)?;
        let len = usize::try_from(len.cast_signed()).map_err(|_| too_short())?;
        // SAFETY: the C caller passes a value of that length.
        let value = unsafe { bytes(value, len) }?;
        if let (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) = (level, name) {
            let mut timeouts = open.timeouts();
            timeouts[usize::from(name == SO_SNDTIMEO)] = read_timeout(value)?;
            open.set_timeouts(fd, timeouts);
            return Ok(0);
        }
        or_native(level, table::with_socket(fd, |it| it.set_option(level, name, value)).map(|()| 0))
    })
}

pub(super) unsafe extern "C" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> isize {
    offered(|| {
        let open = table::find(fd)?;
        let socket = open.socket(fd)?;
        // SAFETY: the C caller passes null or a length, and room for that many bytes.
        let (value, len) = unsafe {
            let len = len.as_mut().ok_or(FAULT)?;
            let room = usize::try_from(len.cast_signed()).map_err(|_| too_short())?;
            (bytes_mut(value, room)?, len)
        };
        let (identity, mut length) = (socket.identity(), value.len());
        let mut answer = |answer: &[u8]| {
            put(value, &mut length, answer);
            Ok(0)
        };
        let outcome = match (level, name) {
            (SOL_SOCKET, libc::SO_DOMAIN) => answer(&identity.domain.to_ne_bytes()),
            (SOL_SOCKET, libc::SO_TYPE) => answer(&identity.kind.to_ne_bytes()),
            (SOL_SOCKET, libc::SO_PROTOCOL) => answer(&identity.protocol.to_ne_bytes()),
            (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => {
                let micros = open.timeouts()[usize::from(name == SO_SNDTIMEO)];
                answer([micros / MICROS, micros % MICROS].map(u64::to_ne_bytes).as_flattened())
            }
            _ => socket.option(level, name, value, &mut length),
        };
        socket.refresh(table::borrowed(fd));
        *len = length as socklen_t;
        or_native(level, outcome)
    })
}
