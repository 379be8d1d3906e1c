//! Why a call failed, and the errno that C programs get for it.

use std::collections::TryReserveError;
use std::io;
use std::net::{IpAddr, SocketAddr};

use softverbs_config::{Call, FileError, SettingsError};
use softverbs_os::Epoch;
use softverbs_proto::explain::Cause;
use softverbs_proto::verbs::{KeyError, ModifyError, PostError};
use softverbs_wire::{Gid, Lid};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Config(#[from] FileError),
    #[error(transparent)]
    Post(#[from] PostError),
    #[error(transparent)]
    Modify(#[from] ModifyError),
    #[error("{what} is {value}, outside the range from {min} to {max}")]
    Range { what: &'static str, value: u64, min: u64, max: u64 },
    #[error("{0}")]
    Invalid(&'static str),
    #[error("port {port} has no GID at the source index {index}")]
    NoGid { port: u8, index: u8 },
    #[error("{}", Cause::NoSuchLid { lid: *.0 })]
    NoSuchLid(Lid),
    #[error("{}", Cause::LidClash { lid: *lid, first: *first, second: *second })]
    LidClash { lid: Lid, first: Gid, second: Gid },
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("{0}")]
    Busy(&'static str),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("the device's limits allow no {0}")]
    Absent(&'static str),
    #[error("all {max} {what} are in use")]
    Exhausted { what: &'static str, max: u32 },
    #[error("{asked} more bytes of locked memory would exceed the memlock limit of {max}")]
    Memlock { asked: u64, max: u64 },
    #[error("there is not enough memory for the queue")]
    OutOfMemory(#[from] TryReserveError),
    #[error("there is no device {0:?}")]
    NoDevice(String),
    #[error("the {len} bytes at {addr:#x} are not all mapped with the access asked for")]
    NotMapped { addr: usize, len: usize },
    #[error("the CQ has overrun")]
    Overrun,
    #[error("the handle was inherited through fork; open the device again")]
    Inherited,
    #[error(
        "cannot use RoCE on {address}: the UDP port is taken, by the kernel's rxe, another user or \
         another fabric; free it, or give both ends another with --udp-port"
    )]
    PortTaken { address: SocketAddr },
    #[error("cannot reach {peer}: {}: {}", obstacle(*errno), io::Error::from_raw_os_error(*errno))]
    Unreachable { peer: IpAddr, errno: i32 },
    #[error("an injected fault has made {} fail: {}", call.name(), io::Error::from_raw_os_error(*errno))]
    Injected { call: Call, errno: i32 },
    #[error("an injected fault has killed the device")]
    DeviceDead,
    #[error("cannot {action}: {source}")]
    Os { action: &'static str, source: io::Error },
}

fn obstacle(errno: i32) -> &'static str {
    match errno {
        libc::ETIMEDOUT => "its next hop does not answer ARP or neighbour discovery",
        _ => "there is no route to it from the source address",
    }
}

impl From<softverbs_config::Error> for Error {
    fn from(error: softverbs_config::Error) -> Self {
        match error {
            softverbs_config::Error::Variable(error) => error.into(),
            softverbs_config::Error::File(error) => error.into(),
        }
    }
}

/// Refuses a handle that a forked child has inherited.
#[inline]
pub fn check_epoch(epoch: Epoch) -> Result<()> {
    if epoch.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
}

impl Error {
    pub fn errno(&self) -> i32 {
        match self {
            Self::Post(PostError::Full { .. }) | Self::Exhausted { .. } => libc::ENOMEM,
            Self::Memlock { .. } | Self::OutOfMemory(_) => libc::ENOMEM,
            Self::NoDevice(_) => libc::ENODEV,
            Self::Settings(_)
            | Self::Config(_)
            | Self::Post(_)
            | Self::Modify(_)
            | Self::Range { .. }
            | Self::NoGid { .. }
            | Self::Invalid(_) => libc::EINVAL,
            Self::Unsupported(_) | Self::Absent(_) => libc::EOPNOTSUPP,
            Self::Forbidden(_) => libc::EPERM,
            Self::Busy(_) => libc::EBUSY,
            Self::Key(KeyError::Rights | KeyError::Domain) => libc::EPERM,
            Self::Key(KeyError::Unknown) => libc::ENOENT,
            Self::NotMapped { .. } | Self::Key(_) => libc::EFAULT,
            Self::Overrun => libc::EOVERFLOW,
            Self::PortTaken { .. } => libc::EADDRINUSE,
            Self::Injected { errno, .. } | Self::Unreachable { errno, .. } => *errno,
            Self::NoSuchLid(_) | Self::LidClash { .. } => libc::EHOSTUNREACH,
            Self::DeviceDead => libc::EIO,
            Self::Inherited => libc::EACCES,
            Self::Os { source, .. } => source.raw_os_error().unwrap_or(libc::EIO),
        }
    }

    /// What most likely puts it right, where the message does not say.
    pub fn fix(&self) -> Option<&'static str> {
        Some(match self {
            Self::Post(PostError::Full { .. }) => {
                "ask for a deeper queue, or wait: a send's slot is free only once its completion, \
                 or a later one, has been polled"
            }
            Self::Post(PostError::State(_)) => "post receives from INIT on, and sends from RTS on",
            Self::Post(PostError::TooManySges { .. } | PostError::InlineTooLong { .. }) => {
                "ask for more when creating the queue"
            }
            Self::Post(PostError::InlineSink) => "leave out IBV_SEND_INLINE",
            Self::Post(PostError::SharedQueue) => "use ibv_post_srq_recv",
            Self::Post(PostError::NotInIwarp) => "use a Write with immediate data and --rfc7306 on",
            Self::Post(_) => "man ibv_post_send lists what each type of QP can do",
            Self::Modify(ModifyError::Transition { .. }) => {
                "go from RESET to INIT, RTR and RTS in turn; on iWARP only rdma_cm leads to RTS"
            }
            Self::Modify(ModifyError::Mask { .. }) => {
                "man ibv_modify_qp lists the attributes of each transition"
            }
            &Self::NoSuchLid(lid) => Cause::NoSuchLid { lid }.fix(),
            &Self::LidClash { lid, first, second } => Cause::LidClash { lid, first, second }.fix(),
            Self::Modify(ModifyError::Draining) => "wait for IBV_EVENT_SQ_DRAINED",
            Self::Modify(ModifyError::Range { .. }) | Self::Range { .. } => {
                "keep within the limits that ibv_devinfo -v shows; ports count from 1"
            }
            Self::NoGid { .. } => "set grh.sgid_index to one that `softverbs devices` lists",
            Self::Unreachable { .. } => {
                "check that both ends use GIDs of one network, and that ping gets from one to the other"
            }
            Self::Exhausted { .. } => "look for a leak: --strict lists what is left at exit",
            Self::NotMapped { .. } => {
                "check the address and the length; read-only memory cannot have \
                 IBV_ACCESS_LOCAL_WRITE"
            }
            Self::Overrun => Cause::CqOverrun { capacity: 0 }.fix(),
            _ => return None,
        })
    }

    /// For `map_err` on a system call that was meant to `action`.
    pub fn os<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Os { action, source: source.into() }
    }
}

/// Refuses a `value` outside `min..=max`.
pub fn within(what: &'static str, value: u32, min: u32, max: u32) -> Result<u32> {
    if (min..=max).contains(&value) {
        Ok(value)
    } else {
        Err(Error::Range { what, value: value.into(), min: min.into(), max: max.into() })
    }
}
