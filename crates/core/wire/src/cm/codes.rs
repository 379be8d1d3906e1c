//! Identifiers and status codes. A peer may send any value, so none is a closed enum.

use std::fmt;

use super::field::field_via;

/// One end's name for a connection, or the id of a SIDR request. Zero means "not known".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub u32);

field_via!(CommId as u32, CommId, |id: CommId| id.0);

impl CommId {
    pub const UNKNOWN: Self = Self(0);
}

impl fmt::Display for CommId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

macro_rules! codes {
    ($(#[$doc:meta])* $name:ident($raw:ty) { $($code:ident = $value:literal, $text:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub $raw);

        field_via!($name as $raw, $name, |code: $name| code.0);

        impl $name {
            $(pub const $code: Self = Self($value);)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => f.write_str($text),)*
                    other => write!(f, "code {other}"),
                }
            }
        }
    };
}

codes! {
    /// The message that an MRA or a REJ answers.
    Subject(u8) {
        REQ = 0, "REQ";
        REP = 1, "REP";
        OTHER = 2, "another message";
    }
}

codes! {
    /// The service that a REQ asks for.
    TransportType(u8) {
        RC = 0, "RC";
        UC = 1, "UC";
        RD = 2, "RD";
        EXTENDED = 3, "an extended transport";
    }
}

codes! {
    /// What a REP says of the REQ's alternate path.
    Failover(u8) {
        ACCEPTED = 0, "accepted";
        UNSUPPORTED = 1, "not supported";
        REJECTED = 2, "rejected";
    }
}

codes! {
    /// Why a REJ was sent (IBTA 12.6.7.2).
    RejectReason(u16) {
        NO_QP = 1, "no QP is available";
        NO_EEC = 2, "no EE context is available";
        NO_RESOURCES = 3, "out of resources";
        TIMEOUT = 4, "the peer gave up waiting";
        UNSUPPORTED = 5, "the request is not supported";
        INVALID_COMM_ID = 6, "bad communication id";
        INVALID_COMM_INSTANCE = 7, "bad communication instance";
        INVALID_SERVICE_ID = 8, "nothing listens on that port";
        INVALID_TRANSPORT_TYPE = 9, "bad transport type";
        STALE_CONNECTION = 10, "the QP belongs to an older connection";
        NO_RDC = 11, "the RD channel does not exist";
        INVALID_GID = 12, "bad primary GID";
        INVALID_LID = 13, "bad primary LID";
        INVALID_SL = 14, "bad primary service level";
        INVALID_TRAFFIC_CLASS = 15, "bad primary traffic class";
        INVALID_HOP_LIMIT = 16, "bad primary hop limit";
        INVALID_PACKET_RATE = 17, "bad primary packet rate";
        INVALID_ALT_GID = 18, "bad alternate GID";
        INVALID_ALT_LID = 19, "bad alternate LID";
        INVALID_ALT_SL = 20, "bad alternate service level";
        INVALID_ALT_TRAFFIC_CLASS = 21, "bad alternate traffic class";
        INVALID_ALT_HOP_LIMIT = 22, "bad alternate hop limit";
        INVALID_ALT_PACKET_RATE = 23, "bad alternate packet rate";
        PORT_AND_CM_REDIRECT = 24, "redirected to another port and CM";
        PORT_REDIRECT = 25, "redirected to another port";
        INVALID_MTU = 26, "bad path MTU";
        INSUFFICIENT_RESPONDER_RESOURCES = 27, "too few responder resources";
        CONSUMER = 28, "the program refused";
        INVALID_RNR_RETRY = 29, "bad RNR retry count";
        DUPLICATE_COMM_ID = 30, "duplicate communication id";
        INVALID_CLASS_VERSION = 31, "bad class version";
        INVALID_FLOW_LABEL = 32, "bad primary flow label";
        INVALID_ALT_FLOW_LABEL = 33, "bad alternate flow label";
        VENDOR_OPTION = 35, "a vendor option is not supported";
    }
}

codes! {
    /// The outcome in a SIDR_REP.
    SidrStatus(u8) {
        SUCCESS = 0, "success";
        UNSUPPORTED = 1, "nothing listens on that port";
        REJECTED = 2, "the program refused";
        NO_QP = 3, "no QP is available";
        REDIRECT = 4, "redirected";
        INVALID_CLASS_VERSION = 5, "bad class version";
    }
}

codes! {
    /// The outcome in an APR.
    AprStatus(u8) {
        LOADED = 0, "loaded";
        INVALID_COMM_ID = 1, "bad communication id";
        UNSUPPORTED = 2, "alternate paths are not supported";
        REJECTED = 3, "rejected";
        REDIRECT = 4, "redirected";
        SAME_AS_CURRENT = 5, "the path is the current one";
        INVALID_QPN = 6, "bad QP number";
        INVALID_LID = 7, "bad LID";
        INVALID_GID = 8, "bad GID";
        INVALID_FLOW_LABEL = 9, "bad flow label";
        INVALID_TRAFFIC_CLASS = 10, "bad traffic class";
        INVALID_HOP_LIMIT = 11, "bad hop limit";
        INVALID_PACKET_RATE = 12, "bad packet rate";
        INVALID_SL = 13, "bad service level";
    }
}
