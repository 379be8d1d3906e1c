//! The fields of each message (IBTA 12.6 to 12.11). "Local" always means the message's sender.
//!
//! Time-outs are five-bit codes for 4.096 µs × 2^code.

use super::field::{Field, layout};
use super::{
    AprStatus, CommId, Failover, Padded, RejectReason, ServiceId, SidrStatus, Subject,
    TransportType,
};
use crate::{Gid, Mtu, Psn, Qpn};

layout! {
    /// The primary or alternate path of a REQ.
    Path {
        local_lid: u16 = [0, 0, 16],
        remote_lid: u16 = [2, 0, 16],
        local_gid: Gid = [4, 0, 128],
        remote_gid: Gid = [20, 0, 128],
        flow_label: u32 = [36, 0, 20],
        packet_rate: u8 = [39, 2, 6],
        traffic_class: u8 = [40, 0, 8],
        hop_limit: u8 = [41, 0, 8],
        service_level: u8 = [42, 0, 4],
        subnet_local: bool = [42, 4, 1],
        local_ack_timeout: u8 = [43, 0, 5],
    }
}

impl Path {
    /// The LID of a path that is routed by GID, as all RoCE paths are.
    pub const PERMISSIVE_LID: u16 = 0xffff;

    /// An alternate path that is not offered has no LID.
    pub fn is_present(&self) -> bool {
        self.local_lid != 0
    }

    /// The same path as the other end sees it.
    #[must_use]
    pub fn reversed(&self) -> Self {
        Self {
            local_lid: self.remote_lid,
            remote_lid: self.local_lid,
            local_gid: self.remote_gid,
            remote_gid: self.local_gid,
            ..*self
        }
    }
}

layout! {
    /// Request for a connection.
    Req {
        local_comm_id: CommId = [0, 0, 32],
        /// Whose ECE options the attribute modifier holds.
        vendor_id: u32 = [5, 0, 24],
        service_id: ServiceId = [8, 0, 64],
        local_ca_guid: u64 = [16, 0, 64],
        local_qkey: u32 = [28, 0, 32],
        local_qpn: Qpn = [32, 0, 24],
        /// The Reads and atomics that the sender serves at once.
        responder_resources: u8 = [35, 0, 8],
        local_eecn: u32 = [36, 0, 24],
        /// The Reads and atomics that the sender issues at once.
        initiator_depth: u8 = [39, 0, 8],
        remote_eecn: u32 = [40, 0, 24],
        /// How long the receiver may take to answer.
        remote_cm_response_timeout: u8 = [43, 0, 5],
        transport_type: TransportType = [43, 5, 2],
        flow_control: bool = [43, 7, 1],
        /// The first PSN that the sender expects to receive.
        starting_psn: Psn = [44, 0, 24],
        /// How long the sender may take to answer.
        local_cm_response_timeout: u8 = [47, 0, 5],
        /// For both QPs.
        retry_count: u8 = [47, 5, 3],
        pkey: u16 = [48, 0, 16],
        /// `None` if the code is not a valid one.
        path_mtu: Option<Mtu> = [50, 0, 4],
        rdc_exists: bool = [50, 4, 1],
        /// For the receiver's QP.
        rnr_retry_count: u8 = [50, 5, 3],
        max_cm_retries: u8 = [51, 0, 4],
        srq: bool = [51, 4, 1],
        extended_transport_type: u8 = [51, 5, 3],
        primary: Path = [52, 0, 44 * 8],
        alternate: Path = [96, 0, 44 * 8],
        sap_supported: bool = [139, 5, 1],
        private_data: Padded<92> = [140, 0, 92 * 8],
    }
}

impl Req {
    /// The one extended transport type.
    pub const XRC: u8 = 1;

    pub fn is_xrc(&self) -> bool {
        self.transport_type == TransportType::EXTENDED && self.extended_transport_type == Self::XRC
    }
}

layout! {
    /// Message receipt acknowledgement: the answer will take longer.
    Mra {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        subject: Subject = [8, 0, 2],
        service_timeout: u8 = [9, 0, 5],
        private_data: Padded<222> = [10, 0, 222 * 8],
    }
}

layout! {
    /// Reject.
    Rej {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        subject: Subject = [8, 0, 2],
        info_len: u8 = [9, 0, 7],
        reason: RejectReason = [10, 0, 16],
        /// Additional reject information. For a time-out, the sender's CA GUID.
        info: Padded<72> = [12, 0, 72 * 8],
        private_data: Padded<148> = [84, 0, 148 * 8],
    }
}

layout! {
    /// Reply to a REQ. Fields mean what they do there.
    Rep {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        local_qkey: u32 = [8, 0, 32],
        local_qpn: Qpn = [12, 0, 24],
        vendor_id_high: u8 = [15, 0, 8],
        local_eecn: u32 = [16, 0, 24],
        vendor_id_middle: u8 = [19, 0, 8],
        starting_psn: Psn = [20, 0, 24],
        vendor_id_low: u8 = [23, 0, 8],
        responder_resources: u8 = [24, 0, 8],
        initiator_depth: u8 = [25, 0, 8],
        target_ack_delay: u8 = [26, 0, 5],
        failover: Failover = [26, 5, 2],
        flow_control: bool = [26, 7, 1],
        rnr_retry_count: u8 = [27, 0, 3],
        srq: bool = [27, 3, 1],
        local_ca_guid: u64 = [28, 0, 64],
        private_data: Padded<196> = [36, 0, 196 * 8],
    }
}

impl Rep {
    pub fn vendor_id(&self) -> u32 {
        u32::from_be_bytes([0, self.vendor_id_high, self.vendor_id_middle, self.vendor_id_low])
    }

    #[must_use]
    pub fn with_vendor_id(self, vendor_id: u32) -> Self {
        let [_, vendor_id_high, vendor_id_middle, vendor_id_low] = vendor_id.to_be_bytes();
        Self { vendor_id_high, vendor_id_middle, vendor_id_low, ..self }
    }
}

layout! {
    /// Ready to use.
    Rtu {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        private_data: Padded<224> = [8, 0, 224 * 8],
    }
}

layout! {
    /// Request to disconnect.
    Dreq {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        remote_qpn: Qpn = [8, 0, 24],
        private_data: Padded<220> = [12, 0, 220 * 8],
    }
}

layout! {
    /// Reply to a DREQ.
    Drep {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        private_data: Padded<224> = [8, 0, 224 * 8],
    }
}

layout! {
    /// Service id resolution request: which UD QP offers this service?
    SidrReq {
        request_id: CommId = [0, 0, 32],
        pkey: u16 = [4, 0, 16],
        service_id: ServiceId = [8, 0, 64],
        private_data: Padded<216> = [16, 0, 216 * 8],
    }
}

layout! {
    /// Reply to a SIDR_REQ.
    SidrRep {
        request_id: CommId = [0, 0, 32],
        status: SidrStatus = [4, 0, 8],
        info_len: u8 = [5, 0, 8],
        vendor_id_high: u16 = [6, 0, 16],
        qpn: Qpn = [8, 0, 24],
        vendor_id_low: u8 = [11, 0, 8],
        service_id: ServiceId = [12, 0, 64],
        qkey: u32 = [20, 0, 32],
        info: Padded<72> = [24, 0, 72 * 8],
        private_data: Padded<136> = [96, 0, 136 * 8],
    }
}

layout! {
    /// Load alternate path.
    Lap {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        remote_qpn: Qpn = [12, 0, 24],
        remote_cm_response_timeout: u8 = [15, 0, 5],
        local_lid: u16 = [20, 0, 16],
        remote_lid: u16 = [22, 0, 16],
        local_gid: Gid = [24, 0, 128],
        remote_gid: Gid = [40, 0, 128],
        flow_label: u32 = [56, 0, 20],
        traffic_class: u8 = [59, 0, 8],
        hop_limit: u8 = [60, 0, 8],
        packet_rate: u8 = [61, 2, 6],
        service_level: u8 = [62, 0, 4],
        subnet_local: bool = [62, 4, 1],
        local_ack_timeout: u8 = [63, 0, 5],
        private_data: Padded<168> = [64, 0, 168 * 8],
    }
}

/// Copies the fields that a LAP and a path have in common into a new value of the other type.
macro_rules! path_fields {
    ($from:expr => $to:ident) => {
        path_fields!($from => $to: local_lid remote_lid local_gid remote_gid flow_label
            traffic_class hop_limit packet_rate service_level subnet_local local_ack_timeout)
    };
    ($from:expr => $to:ident: $($field:ident)*) => {{
        let mut to = $to::default();
        $(to.$field = $from.$field;)*
        to
    }};
}

impl Lap {
    /// A LAP for `path`, with all else still to be filled in.
    pub fn for_path(path: &Path) -> Self {
        path_fields!(path => Self)
    }

    /// As the sender sees it.
    pub fn path(&self) -> Path {
        path_fields!(self => Path)
    }
}

layout! {
    /// Alternate path response.
    Apr {
        local_comm_id: CommId = [0, 0, 32],
        remote_comm_id: CommId = [4, 0, 32],
        info_len: u8 = [8, 0, 8],
        status: AprStatus = [9, 0, 8],
        info: Padded<72> = [12, 0, 72 * 8],
        private_data: Padded<148> = [84, 0, 148 * 8],
    }
}
