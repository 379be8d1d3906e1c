//! What C programs and their manuals call things, since that is what users search for.

use std::fmt;

use crate::verbs::{Access, Opcode, QpEvent, QpMask, QpState, Status};

macro_rules! statuses {
    ($($variant:ident = $name:literal, $text:literal;)*) => {
        /// Each constant without its `IBV_WC_`. Success comes first.
        pub const NAMES: &[(&str, Self)] = &[$(($name, Self::$variant)),*];

        /// The constant, and what `ibv_wc_status_str` gives.
        pub const fn names(self) -> (&'static str, &'static str) {
            match self {
                $(Self::$variant => (concat!("IBV_WC_", $name), $text),)*
            }
        }
    };
}

impl Status {
    statuses! {
        Success = "SUCCESS", "success";
        LocalLength = "LOC_LEN_ERR", "local length error";
        LocalQpOperation = "LOC_QP_OP_ERR", "local QP operation error";
        LocalProtection = "LOC_PROT_ERR", "local protection error";
        Flushed = "WR_FLUSH_ERR", "Work Request Flushed Error";
        MemoryManagement = "MW_BIND_ERR", "memory management operation error";
        BadResponse = "BAD_RESP_ERR", "bad response error";
        LocalAccess = "LOC_ACCESS_ERR", "local access error";
        RemoteInvalidRequest = "REM_INV_REQ_ERR", "remote invalid request error";
        RemoteAccess = "REM_ACCESS_ERR", "remote access error";
        RemoteOperation = "REM_OP_ERR", "remote operation error";
        RetryExceeded = "RETRY_EXC_ERR", "transport retry counter exceeded";
        RnrRetryExceeded = "RNR_RETRY_EXC_ERR", "RNR retry counter exceeded";
        RemoteAbort = "REM_ABORT_ERR", "aborted error";
        Fatal = "FATAL_ERR", "fatal error";
        ResponseTimeout = "RESP_TIMEOUT_ERR", "response timeout error";
        General = "GENERAL_ERR", "general error";
    }

    /// What a NAK with this status can mean (IBTA 9.9.3).
    pub(super) const fn suspects(self) -> &'static str {
        match self {
            Self::RemoteAccess => "the rkey, the range or the region's access flags are wrong",
            Self::RemoteOperation => "the key or the range of its receive is wrong",
            _ => {
                "its receive is too short, an atomic is misaligned, or its qp_access_flags, path \
                 MTU or read depth do not allow the request"
            }
        }
    }
}

impl Opcode {
    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Send => "Send",
            Self::Write => "Write",
            Self::Read => "Read",
            Self::CompareSwap => "compare-and-swap",
            Self::FetchAdd => "fetch-and-add",
            Self::Bind => "bind",
            Self::LocalInvalidate => "local invalidate",
            Self::Flush => "FLUSH",
            Self::AtomicWrite => "ATOMIC WRITE",
            Self::Receive | Self::ReceiveWriteImmediate => "receive",
        }
    }
}

impl QpEvent {
    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Fatal => "IBV_EVENT_QP_FATAL",
            Self::InvalidRequest => "IBV_EVENT_QP_REQ_ERR",
            Self::AccessError => "IBV_EVENT_QP_ACCESS_ERR",
            Self::CommunicationEstablished => "IBV_EVENT_COMM_EST",
            Self::SendQueueDrained => "IBV_EVENT_SQ_DRAINED",
            Self::PathMigrated => "IBV_EVENT_PATH_MIG",
            Self::PathMigrationError => "IBV_EVENT_PATH_MIG_ERR",
            Self::LastWqeReached => "IBV_EVENT_QP_LAST_WQE_REACHED",
        }
    }

    /// Whether it reports a failure, which has a cause.
    pub const fn is_error(self) -> bool {
        self.is_fatal() || matches!(self, Self::PathMigrationError)
    }

    /// Whether the QP leaves service with it.
    pub const fn is_fatal(self) -> bool {
        matches!(self, Self::Fatal | Self::InvalidRequest | Self::AccessError)
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

fn flags(f: &mut fmt::Formatter<'_>, prefix: &str, set: &impl bitflags::Flags) -> fmt::Result {
    let names: Vec<_> = set.iter_names().map(|(name, _)| format!("{prefix}{name}")).collect();
    f.write_str(&names.join(" | "))
}

impl fmt::Display for QpMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        flags(f, "IBV_QP_", self)
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        flags(f, "IBV_ACCESS_", self)
    }
}
