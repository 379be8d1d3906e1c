//! The options of an RDS socket.

use std::ffi::c_int;
use std::net::SocketAddr;

use libc::{SO_RCVBUF, SO_RCVBUFFORCE, SO_SNDBUF, SO_SNDBUFFORCE, SO_TIMESTAMP, SOL_SOCKET};
use softverbs_rds::{Buffer, Cookie, Flag, Socket, Transport};

use super::control::{SOL_RDS, register, words};
use crate::address;
use crate::errno::{Errno, INVALID, Result, UNSUPPORTED, invalid};
use crate::sockets::common::{NO_SUCH_OPTION, OptionKey, int};

const CANCEL_SENT_TO: c_int = 1;
const GET_MR: c_int = 2;
const FREE_MR: c_int = 3;
const RECVERR: c_int = 5;
const CONG_MONITOR: c_int = 6;
const GET_MR_FOR_DEST: c_int = 7;
const TRANSPORT: c_int = 8;

const TRANS_IB: c_int = 0;
/// This number was iWARP's, until Linux removed that transport.
const TRANS_GAP: c_int = 1;
const TRANS_TCP: c_int = 2;
const TRANS_NONE: c_int = -1;

fn buffer(name: c_int) -> Buffer {
    if matches!(name, SO_SNDBUF | SO_SNDBUFFORCE) { Buffer::Send } else { Buffer::Receive }
}

/// A structure that must have exactly its size.
fn exact<const N: usize>(value: &[u8]) -> Result<[u64; N]> {
    if value.len() == 8 * N {
        words(value)
    } else {
        Err(invalid("optlen is not the structure's size"))
    }
}

/// Linux goes by the length, whatever the family says.
fn cancelled_peer(value: &[u8]) -> Result<SocketAddr> {
    let (family, len) = match value.len() {
        ..16 => return Err(INVALID),
        _ if address::family(value) == Some(libc::AF_INET) => (libc::AF_INET, 16),
        16..28 => (libc::AF_INET, 16),
        _ => (libc::AF_INET6, 28),
    };
    address::parse(&[&(family as u16).to_ne_bytes(), &value[2..len]].concat())
}

fn set_transport(socket: &Socket, value: &[u8]) -> Result<()> {
    if socket.transport().is_some() {
        return Err(UNSUPPORTED);
    }
    match value.try_into().map(c_int::from_ne_bytes) {
        Ok(TRANS_IB) => Ok(socket.set_transport(Transport::Rdma)?),
        Ok(TRANS_TCP) => Ok(socket.set_transport(Transport::Tcp)?),
        Ok(TRANS_GAP) => Err(NO_SUCH_OPTION),
        _ => Err(invalid("there is no such RDS transport")),
    }
}

pub fn set(socket: &Socket, (level, name): OptionKey, value: &[u8]) -> Result<()> {
    let size = || int(value).map(|size| size.cast_unsigned() as usize);
    match (level, name) {
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => socket.set_buffer_size(buffer(name), size()?)?,
        (SOL_SOCKET, SO_SNDBUFFORCE | SO_RCVBUFFORCE) => {
            socket.force_buffer_size(buffer(name), size()?)?
        }
        (SOL_SOCKET | SOL_RDS, SO_TIMESTAMP) => socket.set_flag(Flag::Timestamps, int(value)? != 0),
        (SOL_RDS, RECVERR) => socket.set_flag(Flag::ReportErrors, int(value)? != 0),
        (SOL_RDS, CONG_MONITOR) => socket.set_flag(Flag::CongestionMonitor, int(value)? != 0),
        (SOL_RDS, TRANSPORT) => set_transport(socket, value)?,
        (SOL_RDS, CANCEL_SENT_TO) => {
            socket.local_address().ok_or(Errno(libc::ENOTCONN))?;
            socket.cancel(cancelled_peer(value)?)?;
        }
        (SOL_RDS, GET_MR) => _ = register(socket, exact(value)?)?,
        (SOL_RDS, GET_MR_FOR_DEST) => {
            // A key is good for every peer, so the address is not needed.
            let [.., address, len, cookie_address, flags] = exact::<20>(value)?;
            register(socket, [address, len, cookie_address, flags])?;
        }
        // Freeing a key invalidates it at once, which leaves nothing for cookie 0 to flush.
        (SOL_RDS, FREE_MR) => match exact(value)? {
            [0, _] if socket.transport() == Some(Transport::Rdma) => {}
            [cookie, _] => socket.free_key(Cookie(cookie))?,
        },
        _ => return Err(NO_SUCH_OPTION),
    }
    Ok(())
}

pub fn get(socket: &Socket, (level, name): OptionKey) -> Result<c_int> {
    Ok(match (level, name) {
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => 2 * socket.buffer_size(buffer(name)) as c_int,
        (SOL_SOCKET, SO_TIMESTAMP) => socket.flag(Flag::Timestamps).into(),
        (SOL_RDS, RECVERR) => socket.flag(Flag::ReportErrors).into(),
        (SOL_RDS, TRANSPORT) => match socket.transport() {
            Some(Transport::Rdma) => TRANS_IB,
            Some(Transport::Tcp) => TRANS_TCP,
            None => TRANS_NONE,
        },
        _ => return Err(NO_SUCH_OPTION),
    })
}
