//! Socket options. Those that every family has are answered here, and the rest by the socket.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use libc::{SO_RCVTIMEO, SO_SNDTIMEO, SOL_SOCKET, socklen_t};

use crate::errno::{Errno, FAULT, Result};
use crate::export::{bytes, bytes_mut};
use crate::sockets::common::{
    NATIVE, NO_SUCH_OPTION, OptionOutput, read_timeval, timeval_bytes, too_short, uninterrupted,
};
use crate::sockets::family::table;

const MICROS: u64 = 1_000_000;

/// A `timeval` in microseconds. Linux takes a negative one for no wait at all.
fn read_timeout(value: &[u8]) -> Result<u64> {
    let time = read_timeval(value)?;
    let (seconds, micros) = (u64::try_from(time.tv_sec), time.tv_usec.cast_unsigned());
    if micros >= MICROS {
        return Err(Errno(libc::EDOM));
    }
    Ok(seconds.map_or(1, |seconds| seconds.saturating_mul(MICROS).saturating_add(micros)))
}

fn or_native(level: c_int, outcome: Result<c_int>) -> Result<isize> {
    match outcome {
        Err(NO_SUCH_OPTION) if level == SOL_SOCKET => Err(NATIVE),
        outcome => outcome.map(|result| result as isize),
    }
}

pub(crate) unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> isize {
    uninterrupted(|| {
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
        let outcome = table::with_socket(fd, |it| it.set_option((level, name), value));
        or_native(level, outcome.map(|()| 0))
    })
}

pub(crate) unsafe extern "C" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> isize {
    uninterrupted(|| {
        let open = table::find(fd)?;
        let socket = open.socket(fd)?;
        // SAFETY: the C caller passes null or a length, and room for that many bytes.
        let (value, len) = unsafe {
            let len = len.as_mut().ok_or(FAULT)?;
            let room = usize::try_from(len.cast_signed()).map_err(|_| too_short())?;
            (bytes_mut(value, room)?, len)
        };
        let mut output = OptionOutput { len: value.len(), buffer: value };
        let outcome = match (socket.identity().option((level, name)), level, name) {
            (Some(number), ..) => Ok(output.put(&number.to_ne_bytes())),
            (_, SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => {
                let micros = open.timeouts()[usize::from(name == SO_SNDTIMEO)];
                Ok(output.put(&timeval_bytes(Duration::from_micros(micros))))
            }
            _ => socket.option((level, name), &mut output),
        };
        socket.refresh(table::borrowed(fd));
        *len = output.len as socklen_t;
        or_native(level, outcome)
    })
}
