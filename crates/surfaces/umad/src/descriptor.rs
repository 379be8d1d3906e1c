//! A program's end of a connection to the keeper.

use std::collections::BTreeMap;
use std::io::{IoSliceMut, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use softverbs_engine::{Setting, Settings};
use softverbs_mad::Mad;
use softverbs_os::{Fd, lock, unix};

use crate::call::{self, Message, Opening, tag};
use crate::failure::{Failure, Result};
use crate::keeper;

/// Keepers that may end just as we call.
const ATTEMPTS: usize = 5;

fn outcome(errno: u8, reason: &[u8]) -> Result<()> {
    if errno == 0 {
        return Ok(());
    }
    let reason = String::from_utf8_lossy(reason).into_owned().into();
    Err(Failure { errno: Errno::from_raw_os_error(errno.into()), reason })
}

fn send_opening(socket: &Fd, opening: &Opening) -> rustix::io::Result<Message> {
    call::call(socket.as_fd(), tag::OPEN, &serde_json::to_vec(opening).unwrap_or_default())
}

fn connect(fabric: &str, opening: &Opening) -> Result<Fd> {
    for _ in 0..ATTEMPTS {
        let socket = keeper::connect_or_launch(fabric).map_err(|error| {
            let errno = Errno::from_io_error(&error).unwrap_or(Errno::IO);
            Failure::new(errno, "the management keeper cannot be started or reached")
        })?;
        match send_opening(&socket, opening) {
            Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(errno) => return Err(errno.into()),
            Ok(reply) => return outcome(reply.tag, &reply.bytes).map(|()| socket),
        }
    }
    Err(Errno::PIPE.into())
}

/// The keeper has another working directory.
fn own_variables() -> BTreeMap<String, String> {
    let variable = |name: &str| {
        let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
        let is_path = [Settings::CONFIG, Settings::CAPTURE].contains(&name);
        let value = if is_path { std::path::absolute(value).ok()?.into() } else { value };
        Some((name.into(), value.to_string_lossy().into()))
    };
    Setting::all().filter_map(|setting| variable(setting.variable)).collect()
}

/// An open `/dev/infiniband/umad*`. Its socket is readable when [`Self::read`] has something.
pub struct Descriptor {
    socket: Fd,
    /// Held from looking at a message until it is taken.
    reading: Mutex<()>,
}

impl Descriptor {
    /// `device` must be one of those that this process's environment describes.
    pub fn open(device: &Settings, port: u8) -> Result<Self> {
        let opening =
            Opening { variables: own_variables(), port: Some((device.name.clone(), port)) };
        connect(&device.fabric, &opening).map(Self::from)
    }

    /// `argument` has the [length](crate::argument_len) that goes with the request. It may be changed
    /// even if the call fails.
    pub fn ioctl(&self, request: u32, argument: &mut [u8]) -> Result<()> {
        let bytes = [&request.to_ne_bytes(), &*argument].concat();
        let reply = call::call(self.as_fd(), tag::IOCTL, &bytes)?;
        let (changed, reason) = reply.bytes.split_at_checked(bytes.len()).ok_or(Errno::IO)?;
        argument.copy_from_slice(&changed[size_of::<u32>()..]);
        outcome(reply.tag, reason)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let reply = call::call(self.as_fd(), tag::WRITE, bytes)?;
        outcome(reply.tag, &reply.bytes)
    }

    /// Never blocks. A message that does not fit stays, and fails the call. If its first segment
    /// fits, that is given, whose header has the whole length, and the error is `NOSPC`.
    pub fn read(&self, buffers: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let room: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        if room < crate::user_mad::OLD_HEADER_LEN {
            return Err(Failure::invalid("the buffer has no room for the header"));
        }
        let _reading = lock(&self.reading);
        let Message { tag, bytes, .. } = call::receive(&self.socket, RecvFlags::PEEK)?;
        let first = bytes.len().min(usize::from(tag) + Mad::LEN);
        if room < first {
            return Err(Failure::invalid("the buffer has no room for the MAD"));
        }
        let fits = room >= bytes.len();
        let _ = (&bytes[..if fits { bytes.len() } else { first }]).read_vectored(buffers);
        if !fits {
            return Err(Errno::NOSPC.into());
        }
        Ok(net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT).map(|_| bytes.len())?)
    }
}

/// For another descriptor of the same socket.
impl From<Fd> for Descriptor {
    fn from(socket: Fd) -> Self {
        Self { socket, reading: Mutex::default() }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// While this exists, a cluster's host answers for its ports although no program has opened them.
pub struct Attendance(Fd);

impl Attendance {
    const OPENING: Opening = Opening { variables: BTreeMap::new(), port: None };

    pub fn begin(fabric: &str) -> Result<Self> {
        connect(fabric, &Self::OPENING).map(Self)
    }

    /// Whether the keeper has been killed.
    pub fn has_ended(&self) -> bool {
        unix::has_hung_up(&self.0)
    }

    /// Has the keeper look at the ports, so that it counts a link that has gone down.
    pub fn refresh(&self) {
        let _ = send_opening(&self.0, &Self::OPENING);
    }
}
