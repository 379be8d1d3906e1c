//! Socket options. Those of a datagram socket that are not about RDMA belong to its UDP socket.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, socklen_t, timeval};
use softverbs_rsocket::{Family, Options, Socket, Stream};

use super::table::{self, FileKind};
use crate::errno::{Result, checked, invalid, null, unsupported};
use crate::export::or_minus_one;
use crate::sockets::common::{
    Identity, OptionKey, TCP_CLOSE, TCP_ESTABLISHED, TCP_LISTEN, int, linger, read_timeval,
    timeval_bytes,
};

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;
/// What `TCP_MAXSEG` is before there is a path.
const DEFAULT_SEGMENT: u32 = 2048;
/// The fields of `struct tcp_info` that every release of the C library has.
const TCP_INFO_LEN: usize = 104;

pub(super) fn duration(time: timeval) -> Result<Duration> {
    let part = |count: i64| u64::try_from(count).map_err(|_| invalid("the time is negative"));
    Ok(Duration::from_secs(part(time.tv_sec)?) + Duration::from_micros(part(time.tv_usec)?))
}

/// Sets one option, or returns `EOPNOTSUPP` if rsockets lack it.
fn change(options: &mut Options, option: OptionKey, value: &[u8]) -> Result<()> {
    let (flag, size) = (|| int(value).map(|on| on != 0), || int(value).map(c_int::cast_unsigned));
    let timeout = || read_timeval(value).and_then(duration).map(|it| (!it.is_zero()).then_some(it));
    match option {
        (SOL_SOCKET, libc::SO_REUSEADDR) => options.reuse_address = flag()?,
        (SOL_SOCKET, libc::SO_KEEPALIVE) => options.keepalive = flag()?,
        (SOL_SOCKET, libc::SO_OOBINLINE) => options.urgent_inline = flag()?,
        // Linux doubles these too.
        (SOL_SOCKET, libc::SO_SNDBUF) => options.send_buffer = size()?.saturating_mul(2),
        (SOL_SOCKET, libc::SO_RCVBUF) => options.receive_buffer = size()?.saturating_mul(2),
        (SOL_SOCKET, libc::SO_SNDTIMEO) => options.send_timeout = timeout()?,
        (SOL_SOCKET, libc::SO_RCVTIMEO) => options.receive_timeout = timeout()?,
        (SOL_SOCKET, libc::SO_LINGER) => options.linger = linger(value)?,
        (IPPROTO_IP, libc::IP_TOS) | (IPPROTO_IPV6, libc::IPV6_TCLASS) => {
            options.traffic_class = size()? as u8;
        }
        (IPPROTO_IPV6, libc::IPV6_V6ONLY) => options.v6_only = Some(flag()?),
        (IPPROTO_TCP, libc::TCP_NODELAY) => options.no_delay = flag()?,
        (IPPROTO_TCP, libc::TCP_KEEPIDLE) if int(value)? <= 0 => {
            return Err(invalid("the time must be above 0"));
        }
        (IPPROTO_TCP, libc::TCP_KEEPIDLE) => {
            options.keepalive_period = Duration::from_secs(size()?.into());
        }
        // The QP decides these.
        (IPPROTO_TCP, libc::TCP_KEEPCNT | libc::TCP_KEEPINTVL) => {}
        (IPPROTO_TCP, libc::TCP_MAXSEG | libc::TCP_CONGESTION) => {}
        (SOL_RDMA, RDMA_SQSIZE) => options.send_queue = size()?,
        (SOL_RDMA, RDMA_RQSIZE) => options.receive_queue = size()?,
        (SOL_RDMA, RDMA_INLINE) => options.inline = size()?,
        (SOL_RDMA, RDMA_IOMAPSIZE) => options.mappings = size()?,
        _ => return Err(unsupported("rsockets have no such option")),
    }
    Ok(())
}

fn number(value: u32) -> Vec<u8> {
    value.to_ne_bytes().into()
}

/// The value of an option that is ours for any kind of socket.
fn common_value(options: &Options, option: OptionKey) -> Option<Vec<u8>> {
    let timeout = |time: Option<Duration>| timeval_bytes(time.unwrap_or_default());
    Some(match option {
        (SOL_SOCKET, libc::SO_SNDBUF) => number(options.send_buffer),
        (SOL_SOCKET, libc::SO_RCVBUF) => number(options.receive_buffer),
        (SOL_SOCKET, libc::SO_SNDTIMEO) => timeout(options.send_timeout),
        (SOL_SOCKET, libc::SO_RCVTIMEO) => timeout(options.receive_timeout),
        (SOL_RDMA, RDMA_SQSIZE) => number(options.send_queue),
        (SOL_RDMA, RDMA_RQSIZE) => number(options.receive_queue),
        (SOL_RDMA, RDMA_INLINE) => number(options.inline),
        (SOL_RDMA, RDMA_IOMAPSIZE) => number(options.mappings),
        // Path records come from a subnet manager, and there is none.
        (SOL_RDMA, RDMA_ROUTE) => Vec::new(),
        _ => return None,
    })
}

fn stream_value(stream: &Stream, option: OptionKey) -> Result<Vec<u8>> {
    let domain = if stream.family() == Family::V4 { libc::AF_INET } else { libc::AF_INET6 };
    if let Some(value) = Identity::tcp(domain).option(option) {
        return Ok(value.to_ne_bytes().into());
    }
    let options = stream.options();
    let segment = || stream.route().path.map_or(DEFAULT_SEGMENT, |(_, mtu)| mtu.bytes());
    Ok(number(match option {
        (SOL_SOCKET, libc::SO_REUSEADDR) => options.reuse_address.into(),
        (SOL_SOCKET, libc::SO_KEEPALIVE) => options.keepalive.into(),
        (SOL_SOCKET, libc::SO_OOBINLINE) => options.urgent_inline.into(),
        (SOL_SOCKET, libc::SO_ERROR) => {
            stream.take_error().map_or(0, |it| it.raw_os_error() as u32)
        }
        (SOL_SOCKET, libc::SO_ACCEPTCONN) => stream.is_listening().into(),
        (SOL_SOCKET, libc::SO_BROADCAST) => 0,
        (SOL_SOCKET, libc::SO_LINGER) => {
            let seconds = options.linger.map(|time| time.as_secs() as u32);
            return Ok([seconds.is_some().into(), seconds.unwrap_or(0)].map(number).concat());
        }
        (IPPROTO_IP, libc::IP_TOS) | (IPPROTO_IPV6, libc::IPV6_TCLASS) => {
            options.traffic_class.into()
        }
        (IPPROTO_IPV6, libc::IPV6_V6ONLY) => options.v6_only.unwrap_or(false).into(),
        (IPPROTO_TCP, libc::TCP_NODELAY) => options.no_delay.into(),
        (IPPROTO_TCP, libc::TCP_KEEPIDLE | libc::TCP_KEEPINTVL) => {
            options.keepalive_period.as_secs() as u32
        }
        (IPPROTO_TCP, libc::TCP_KEEPCNT) => 1,
        (IPPROTO_TCP, libc::TCP_MAXSEG) => segment(),
        (IPPROTO_TCP, libc::TCP_CONGESTION) => return Ok(b"none\0".into()),
        // Only its first field, the state, has a meaning here.
        (IPPROTO_TCP, libc::TCP_INFO) => {
            let mut info = vec![0; TCP_INFO_LEN];
            info[0] = match stream.peer_address() {
                Ok(_) => TCP_ESTABLISHED,
                Err(_) if stream.is_listening() => TCP_LISTEN,
                Err(_) => TCP_CLOSE,
            };
            return Ok(info);
        }
        _ => return Err(unsupported("rsockets have no such option")),
    }))
}

pub(crate) unsafe extern "C" fn rsetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> c_int {
    // SAFETY: the C caller passes null or a value of `len` bytes.
    or_minus_one(|| unsafe {
        let entry = table::get(fd)?;
        let (socket, mut options) = (entry.socket()?, entry.socket()?.options());
        if value.is_null() {
            return Err(null());
        }
        if level == SOL_RDMA && entry.stream().is_ok_and(|it| it.route().path.is_some()) {
            return Err(invalid(
                "the option can be set only before the socket has a route or a connection",
            ));
        }
        let bytes = std::slice::from_raw_parts(value.cast(), len as usize);
        let changed = change(&mut options, (level, name), bytes);
        match &entry.kind {
            FileKind::Datagram(socket) if level != SOL_RDMA => {
                checked(libc::setsockopt(socket.udp().as_raw_fd(), level, name, value, len))?;
            }
            _ => changed?,
        }
        Ok(socket.set_options(options)?)
    })
}

pub(crate) unsafe extern "C" fn rgetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers, with room for `len` bytes.
    or_minus_one(|| unsafe {
        let (entry, len) = (table::get(fd)?, len.as_mut().filter(|_| !value.is_null()));
        let len = len.ok_or_else(null)?;
        let bytes = match (common_value(&entry.socket()?.options(), (level, name)), &entry.kind) {
            (Some(bytes), _) => bytes,
            (None, FileKind::Datagram(socket)) => {
                let udp = socket.udp().as_raw_fd();
                return checked(libc::getsockopt(udp, level, name, value, len)).map(drop);
            }
            (None, _) => stream_value(entry.stream()?, (level, name))?,
        };
        *len = (*len).min(bytes.len() as socklen_t);
        value.cast::<u8>().copy_from(bytes.as_ptr(), *len as usize);
        Ok(())
    })
}
