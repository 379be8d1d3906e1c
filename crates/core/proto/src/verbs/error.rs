//! A caller's mistakes, which are refused, and a peer's, which are counted.

use super::{MigState, QpMask, QpState, QpType};

/// Why a work request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    #[error("the queue is full: it holds {depth} requests")]
    Full { depth: u32 },
    #[error("the QP is in state {0}")]
    State(QpState),
    #[error("{given} scatter/gather entries were given, and the queue takes {max}")]
    TooManySges { given: usize, max: u32 },
    #[error("{given} bytes of inline data were given, and the queue takes {max}")]
    InlineTooLong { given: usize, max: u32 },
    #[error("only Sends and Writes can have inline data")]
    InlineSink,
    #[error("a QP of type {0:?} has no such operation")]
    Operation(QpType),
    #[error("iWARP has no Send with immediate data, and the other extensions need RFC 7306")]
    NotInIwarp,
    #[error("the device's limits allow no atomics")]
    NoAtomics,
    #[error("the message has {given} bytes, and the device's limits allow {max}")]
    TooLong { given: u64, max: u32 },
    #[error("the QP takes its receives from an SRQ")]
    SharedQueue,
    #[error("a QP of type {0:?} has no receive queue")]
    NoReceiveQueue(QpType),
}

/// Why a QP was not modified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ModifyError {
    #[error("{from}->{to}: there is no such transition")]
    Transition { from: QpState, to: QpState },
    #[error("{from}->{to}: the mask {}", mask_faults(*missing, *surplus))]
    Mask { from: QpState, to: QpState, missing: QpMask, surplus: QpMask },
    #[error("the QP is in state {actual}, not {believed}")]
    CurrentState { believed: QpState, actual: QpState },
    #[error("{attribute} is {value}, and the most is {max}")]
    Range { attribute: QpMask, value: u16, max: u16 },
    #[error("a program cannot take the migration state from {from:?} to {to:?}")]
    Migration { from: MigState, to: MigState },
    #[error("the QP cannot be rearmed until it has a new alternate path")]
    NoAlternatePath,
    #[error("the alternate port is {port}, and its address vector names port {in_address}")]
    AlternatePort { port: u8, in_address: u8 },
    #[error("the send queue is still draining")]
    Draining,
}

fn mask_faults(missing: QpMask, surplus: QpMask) -> String {
    let faults = [("lacks", missing), ("must not have", surplus)].into_iter();
    let faults = faults.filter(|(_, mask)| !mask.is_empty());
    faults.map(|(verb, mask)| format!("{verb} {mask}")).collect::<Vec<_>>().join(", and ")
}

macro_rules! discards {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a packet was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Discard {
            $($(#[$doc])* $variant,)*
        }

        impl Discard {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The name of its counter.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

discards! {
    /// Too short, or with a reserved version or syndrome.
    Malformed = "malformed",
    BadIcrc = "bad_icrc",
    /// Reserved, unsupported, or of another transport service than the QP's.
    BadOpcode = "bad_opcode",
    BadPkey = "bad_pkey",
    BadQkey = "bad_qkey",
    NoSuchQp = "no_such_qp",
    /// The QP is not in a state that receives.
    QpState = "qp_state",
    /// It did not come from the QP's peer, or not by the QP's link.
    WrongPath = "wrong_path",
    /// It came by another path, and the QP has migrated: the peer has yet to follow.
    OldPath = "old_path",
    OutOfSequence = "out_of_sequence",
    /// It follows a request that was refused for want of a receive, and will be sent again.
    BehindRnr = "behind_rnr",
    /// A repeated Read or atomic of which no record is left.
    StaleDuplicate = "stale_duplicate",
    /// A response to nothing that is outstanding.
    UnexpectedResponse = "unexpected_response",
    NoReceive = "no_receive",
    BadLength = "bad_length",
    /// Its key, range or operation is not allowed.
    BadAccess = "bad_access",
    /// The packet could not be sent.
    Unsent = "unsent",
    /// An injected fault has lost it.
    Injected = "injected",
    /// It was to leave or arrive by a port that is down.
    PortDown = "port_down",
}
