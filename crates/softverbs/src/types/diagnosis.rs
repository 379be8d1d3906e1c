//! Why something failed, where the device knows.

use std::fmt;

use softverbs_engine::explain;

/// The kind of cause that a failure has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// A key is revoked or unknown, or does not allow that operation on that range.
    Key,
    /// No receive was posted.
    NoReceive,
    /// The receive was shorter than the message.
    ReceiveTooShort,
    /// The read depths do not allow that many Reads and atomics, or any.
    ReadDepth,
    /// The two queue pairs do not agree on their numbers, path, PSNs, MTU or Q_Key.
    Mismatch,
    /// A queue pair is not connected yet, or no longer.
    NotReady,
    /// A queue pair, its process or its connection has gone.
    Gone,
    /// Nothing came back in time.
    NoAnswer,
    /// The program asked for it, for example by disconnecting.
    Requested,
    /// A fault was injected.
    Injected,
    /// A port or a path is down.
    PathDown,
    /// The peer refused the connection.
    Rejected,
    /// Nothing listens there.
    NoListener,
    /// Anything else. It may later get a name of its own.
    Other,
}

/// Why something failed. It displays as a phrase, such as "the peer QP 0x2c01 has no receive
/// posted". Adapters give none.
#[derive(Clone, Debug)]
pub struct Diagnosis(Box<explain::Diagnosis>);

impl Diagnosis {
    #[cold]
    pub(crate) fn new(diagnosis: explain::Diagnosis) -> Self {
        Self(Box::new(diagnosis))
    }

    /// The kind of cause.
    pub fn cause(&self) -> Cause {
        use explain::Cause as C;
        match self.0.cause {
            C::Key { .. } | C::ReadSink { .. } => Cause::Key,
            C::NoReceive => Cause::NoReceive,
            C::ReceiveTooShort { .. } | C::DatagramTooLong { .. } => Cause::ReceiveTooShort,
            C::NotServed { .. }
            | C::TooManyReads { .. }
            | C::NoReadDepth
            | C::ReadDepths { .. } => Cause::ReadDepth,
            C::PathMtu { .. } | C::PacketLength { .. } | C::Psn { .. } | C::Qkey { .. } => {
                Cause::Mismatch
            }
            C::OtherPeer { .. } | C::OtherPath | C::OtherService => Cause::Mismatch,
            C::NotReady { .. } => Cause::NotReady,
            C::NoSuchQp | C::PeerGone | C::PeerDied | C::PeerClosed | C::ConnectionBroken => {
                Cause::Gone
            }
            C::PeerStopped | C::Lost | C::Silent { .. } | C::NoAnswer => Cause::NoAnswer,
            C::SilentToLongPackets { .. } | C::NoRoute { .. } | C::NoNeighbour { .. } => {
                Cause::NoAnswer
            }
            C::MtuAboveLink { .. } | C::NoGid { .. } => Cause::Mismatch,
            C::Requested => Cause::Requested,
            C::Injected => Cause::Injected,
            C::PortDown { .. } | C::PathDown => Cause::PathDown,
            C::Rejected { .. } | C::Backlog => Cause::Rejected,
            C::NoListener | C::OtherListener => Cause::NoListener,
            _ => Cause::Other,
        }
    }

    /// Whether the cause lies at the other end of the connection.
    pub fn is_at_peer(&self) -> bool {
        self.0.peer.is_some()
    }

    /// The most likely fix, in the terms of the C API.
    pub fn advice(&self) -> &'static str {
        self.0.cause.fix()
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.reason())
    }
}
