//! The messages of the control channel: a header with the version, and then JSON.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, MemfdFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use softverbs_os::files::read_memory_file;
use softverbs_os::{Fd, unix};

/// The last byte changes when a request changes its meaning. A new request needs no new version.
const HEADER: [u8; 4] = *b"svc\x01";
/// Longer JSON goes in a memory file, so that sending never waits for the reader.
const MAX_INLINE: usize = 16 << 10;
const MAX_LEN: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("nothing has arrived")]
    NotYet,
    #[error("the other end has hung up")]
    HungUp,
    #[error("the command and the process are of different versions of softverbs")]
    Version,
    #[error("the message was not understood: {0}")]
    Malformed(String),
}

pub fn send(socket: impl AsFd, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    if json.len() <= MAX_INLINE {
        return Ok(unix::send(socket, &[&HEADER[..], &json].concat(), &[])?);
    } else if json.len() > MAX_LEN {
        return Err(Errno::MSGSIZE.into());
    }
    let file = Fd::open(|| fs::memfd_create("softverbs-control", MemfdFlags::CLOEXEC))?;
    if rustix::io::write(&file, &json)? < json.len() {
        return Err(Errno::NOSPC.into());
    }
    Ok(unix::send(socket, &HEADER, &[file.as_fd()])?)
}

/// Never blocks.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> Result<T, Unreadable> {
    let mut buffer = vec![0; HEADER.len() + MAX_INLINE];
    let (len, files) = match unix::receive(socket, &mut buffer, RecvFlags::empty()) {
        Err(Errno::AGAIN | Errno::INTR) => return Err(Unreadable::NotYet),
        Ok((0, _)) | Err(_) => return Err(Unreadable::HungUp),
        Ok(received) => received,
    };
    let inline = buffer[..len].strip_prefix(&HEADER).ok_or(Unreadable::Version)?;
    let parsed = match files.first() {
        Some(file) => (read_memory_file(file, MAX_LEN).map_err(io::Error::from))
            .and_then(|json| Ok(serde_json::from_slice(&json)?)),
        None => serde_json::from_slice(inline).map_err(io::Error::from),
    };
    parsed.map_err(|error| Unreadable::Malformed(error.to_string()))
}
