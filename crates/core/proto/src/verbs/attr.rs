//! The attributes of a queue pair. Numeric values are those of libibverbs.

use softverbs_wire::{Gid, Mtu, Psn, Qpn};

use super::Access;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum QpType {
    Rc = 2,
    Uc = 3,
    Ud = 4,
    /// The requester's half of an extended reliable connection.
    XrcSend = 9,
    /// The responder's half, which serves every SRQ of its domain.
    XrcRecv = 10,
}

impl QpType {
    /// Whether it sends requests that are acknowledged.
    pub const fn requests_reliably(self) -> bool {
        matches!(self, Self::Rc | Self::XrcSend)
    }

    /// Whether it acknowledges requests.
    pub const fn responds_reliably(self) -> bool {
        matches!(self, Self::Rc | Self::XrcRecv)
    }

    pub const fn is_reliable(self) -> bool {
        self.requests_reliably() || self.responds_reliably()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum QpState {
    #[default]
    Reset,
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// Send queue drained, or draining.
    Sqd,
    /// Send queue error: UC and UD only.
    Sqe,
    Error,
}

impl QpState {
    pub fn from_code(code: u32) -> Option<Self> {
        use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(code as usize).copied()
    }

    /// Whether arriving packets are acted on.
    pub const fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }

    /// Whether requests that have started go on.
    pub const fn sends(self) -> bool {
        matches!(self, Self::Rts | Self::Sqd)
    }
}

/// The state of automatic path migration (IBTA 17.2.8).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum MigState {
    /// There is no path to migrate to.
    #[default]
    Migrated,
    /// This end has one, and waits to hear that the peer has too.
    Rearm,
    Armed,
}

/// The sizes of a QP's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCaps {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// An address vector. Without `is_global` the GRH's fields are unused, and on RoCE it names the
/// local host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub is_global: bool,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub port: u8,
}

/// What takes the place of the attributes of the same names when a QP migrates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AlternatePath {
    pub address: Address,
    pub port: u8,
    pub pkey_index: u16,
    pub timeout: u8,
}

bitflags::bitflags! {
    /// Which fields of a [`QpAttr`] a modification sets.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct QpMask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttr {
    pub state: QpState,
    /// The state that the caller believes the QP to be in.
    pub cur_state: QpState,
    pub path_mtu: Mtu,
    pub path_mig_state: MigState,
    pub qkey: u32,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub dest_qp: Qpn,
    pub access: Access,
    pub address: Address,
    pub alternate: AlternatePath,
    pub pkey_index: u16,
    pub port: u8,
    pub en_sqd_async_notify: bool,
    /// Reported by a query only.
    pub sq_draining: bool,
    /// Reads and atomics that this QP issues at once.
    pub max_rd_atomic: u8,
    /// Reads and atomics that this QP serves at once.
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    /// A time-out code, or 0 to wait for ever.
    pub timeout: u8,
    pub retry_cnt: u8,
    /// 7 means for ever.
    pub rnr_retry: u8,
}

impl QpAttr {
    /// Takes over the fields of `new` that `mask` selects, except for the state.
    pub(super) fn apply(&mut self, new: &Self, mask: QpMask) {
        macro_rules! take {
            ($($bit:ident => $field:ident),*) => {
                $(if mask.contains(QpMask::$bit) { self.$field = new.$field; })*
            };
        }
        take!(
            EN_SQD_ASYNC_NOTIFY => en_sqd_async_notify, ACCESS_FLAGS => access,
            PKEY_INDEX => pkey_index, PORT => port, QKEY => qkey, AV => address,
            PATH_MTU => path_mtu, TIMEOUT => timeout, RETRY_CNT => retry_cnt,
            RNR_RETRY => rnr_retry, RQ_PSN => rq_psn, MAX_QP_RD_ATOMIC => max_rd_atomic,
            MIN_RNR_TIMER => min_rnr_timer, SQ_PSN => sq_psn,
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic, PATH_MIG_STATE => path_mig_state,
            DEST_QPN => dest_qp, ALT_PATH => alternate
        );
        // Both counts have three bits, and Linux refuses no larger value.
        self.retry_cnt = self.retry_cnt.min(7);
        self.rnr_retry = self.rnr_retry.min(7);
    }
}
