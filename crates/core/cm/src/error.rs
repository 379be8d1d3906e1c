//! Why a call on an id failed.

use std::net::{IpAddr, SocketAddr};
use std::{fmt, io};

use softverbs_proto::cm as proto;
use softverbs_proto::verbs::QpType;
use softverbs_wire::cm::{self as wire, PortSpace};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} an id that is {phase}")]
    Phase { action: &'static str, phase: Phase },
    #[error("the id is closed")]
    Closed,
    #[error("the channel belongs to another device")]
    OtherDevice,
    #[error("cannot {action} an id of QP type {qp_type:?}")]
    QpType { action: &'static str, qp_type: QpType },
    #[error("port space {0:?} is not supported")]
    PortSpace(PortSpace),
    #[error("{0} is already bound")]
    AddressInUse(SocketAddr),
    #[error("{0} overlaps a binding of the same port, and one of them is a wildcard")]
    WildcardInUse(SocketAddr),
    #[error("no ephemeral port is free")]
    NoPort,
    #[error("{0} is not an address of this host")]
    ForeignAddress(IpAddr),
    #[error("no RDMA device has the address {0}")]
    NoDevice(IpAddr),
    #[error("the link-local address {0} needs a scope")]
    NoScope(IpAddr),
    #[error("{from} and {to} are of different families")]
    Family { from: IpAddr, to: IpAddr },
    #[error("a read depth of {given} was asked for, and the device allows {max}")]
    ReadDepth { given: u8, max: u8 },
    #[error("the connection is established already")]
    AlreadyEstablished,
    #[error(transparent)]
    Connection(#[from] proto::Error),
    #[error(transparent)]
    Device(#[from] softverbs_report::Error),
    #[error(transparent)]
    System(#[from] io::Error),
}

impl Error {
    /// What most likely puts it right, where the message does not say.
    pub fn fix(&self) -> Option<&'static str> {
        Some(match self {
            Self::Phase { .. } => {
                "a client resolves its address, then its route, and then connects, each after the \
                 event of the step before; a server accepts the new id of a request"
            }
            Self::AddressInUse(_) | Self::WildcardInUse(_) => {
                "choose another port, or keep parallel jobs apart with --fabric"
            }
            Self::ForeignAddress(_) | Self::NoDevice(_) => {
                "use an address that `softverbs devices` lists, or add its interface with --port"
            }
            Self::ReadDepth { .. } => "keep within max_qp_rd_atom, which ibv_devinfo -v shows",
            Self::Device(error) => return error.fix(),
            _ => return None,
        })
    }
}

impl From<wire::Error> for Error {
    fn from(error: wire::Error) -> Self {
        Self::Connection(error.into())
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::System(errno.into())
    }
}

/// How far an id has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Unbound,
    Bound,
    Listening,
    ResolvingAddress,
    AddressResolved,
    RouteResolved,
    /// From the request onwards. The connection's own CM knows more.
    Connecting,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unbound => "not bound",
            Self::Bound => "only bound",
            Self::Listening => "listening",
            Self::ResolvingAddress => "still resolving its address",
            Self::AddressResolved => "resolved to an address but not to a route",
            Self::RouteResolved => "resolved but not connecting",
            Self::Connecting => "in use for a connection",
        })
    }
}
