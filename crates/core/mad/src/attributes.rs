//! The layouts of headers, attributes and records, as widths in bits.

use crate::field::tables;

/// The values of a MAD's `AttributeID`.
pub mod id {
    pub const CLASS_PORT_INFO: u16 = 0x01;

    pub const NODE_DESCRIPTION: u16 = 0x10;
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const GUID_INFO: u16 = 0x14;
    pub const PORT_INFO: u16 = 0x15;
    pub const PKEY_TABLE: u16 = 0x16;
    pub const SL_TO_VL_TABLE: u16 = 0x17;
    pub const LINEAR_FORWARDING_TABLE: u16 = 0x19;
    pub const MULTICAST_FORWARDING_TABLE: u16 = 0x1b;
    pub const SM_INFO: u16 = 0x20;

    pub const PORT_COUNTERS: u16 = 0x12;
    pub const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

    pub const NODE_RECORD: u16 = 0x11;
    pub const PORT_INFO_RECORD: u16 = 0x12;
    pub const SL_TO_VL_RECORD: u16 = 0x13;
    pub const SWITCH_INFO_RECORD: u16 = 0x14;
    pub const LINEAR_FORWARDING_RECORD: u16 = 0x15;
    pub const MULTICAST_FORWARDING_RECORD: u16 = 0x17;
    pub const SM_INFO_RECORD: u16 = 0x18;
    pub const LINK_RECORD: u16 = 0x20;
    pub const GUID_INFO_RECORD: u16 = 0x30;
    pub const SERVICE_RECORD: u16 = 0x31;
    pub const PKEY_TABLE_RECORD: u16 = 0x33;
    pub const PATH_RECORD: u16 = 0x35;
    pub const VL_ARBITRATION_RECORD: u16 = 0x36;
    pub const MEMBER_RECORD: u16 = 0x38;
    pub const INFORM_INFO_RECORD: u16 = 0xf3;
}

tables! {
    /// What every MAD begins with (IBTA 13.4.3).
    header {
        BASE_VERSION: 8, CLASS: 8, CLASS_VERSION: 8, METHOD: 8, STATUS: 16, CLASS_SPECIFIC: 16,
        TRANSACTION: 64, ATTRIBUTE: 16, RESERVED: 16, MODIFIER: 32,
    }
    /// The start of a directed-route SMP (IBTA 14.2.1.2).
    directed {
        VERSIONS: 32, IS_RETURNING: 1, STATUS: 15, HOP_POINTER: 8, HOP_COUNT: 8, COMMON: 128,
        M_KEY: 64, SLID: 16, DLID: 16,
    }
    /// The start of a MAD whose class has RMPP (IBTA 13.6.2.1). `LENGTH` is an ACK's new window.
    rmpp {
        COMMON: 192, VERSION: 8, KIND: 8, RESPONSE_TIME: 5, IS_LAST: 1, IS_FIRST: 1, IS_ACTIVE: 1,
        STATUS: 8, SEGMENT: 32, LENGTH: 32,
    }
    /// The start of a MAD of the second range of vendor classes (IBTA 16.5.1).
    vendor { COMMON: 288, RESERVED: 8, OUI: 24 }
    /// The start of a MAD of subnet administration (IBTA 15.2.1.1).
    administration { COMMON: 288, SM_KEY: 64, RECORD_WORDS: 16, RESERVED: 16, COMPONENTS: 64 }

    /// IBTA 13.4.8.1.
    class_port_info {
        BASE_VERSION: 8, CLASS_VERSION: 8, CAPABILITIES: 16, CAPABILITIES_2: 27, RESPONSE_TIME: 5,
        REDIRECTION: 256, TRAPS: 256,
    }

    /// IBTA 14.2.5.3.
    node_info {
        BASE_VERSION: 8, CLASS_VERSION: 8, NODE_TYPE: 8, PORT_COUNT: 8, SYSTEM_GUID: 64,
        NODE_GUID: 64, PORT_GUID: 64, PARTITION_CAP: 16, DEVICE_ID: 16, REVISION: 32,
        LOCAL_PORT: 8, VENDOR_ID: 24,
    }
    /// IBTA 14.2.5.4.
    switch_info {
        LINEAR_CAP: 16, RANDOM_CAP: 16, MULTICAST_CAP: 16, LINEAR_TOP: 16, DEFAULT_PORT: 8,
        DEFAULT_MULTICAST_PORT: 8, DEFAULT_OTHER_MULTICAST_PORT: 8, LIFE_TIME: 5,
        PORT_STATE_CHANGE: 1, OPTIMIZED_SL_TO_VL: 2, LIDS_PER_PORT: 16, ENFORCEMENT_CAP: 16,
        INBOUND_ENFORCEMENT: 1, OUTBOUND_ENFORCEMENT: 1, FILTER_RAW_INBOUND: 1,
        FILTER_RAW_OUTBOUND: 1, ENHANCED_PORT_0: 1, RESERVED: 11, MULTICAST_TOP: 16,
    }
    /// IBTA 14.2.5.6.
    port_info {
        M_KEY: 64, GID_PREFIX: 64, LID: 16, SM_LID: 16, CAPABILITIES: 32, DIAG_CODE: 16,
        M_KEY_LEASE: 16, LOCAL_PORT: 8, WIDTH_ENABLED: 8, WIDTH_SUPPORTED: 8, WIDTH_ACTIVE: 8,
        SPEED_SUPPORTED: 4, STATE: 4, PHYSICAL_STATE: 4, DOWN_DEFAULT_STATE: 4, M_KEY_PROTECT: 2,
        RESERVED_1: 3, LMC: 3, SPEED_ACTIVE: 4, SPEED_ENABLED: 4, NEIGHBOUR_MTU: 4, SM_SL: 4,
        VL_CAP: 4, INIT_TYPE: 4, VL_HIGH_LIMIT: 8, VL_ARBITRATION_HIGH_CAP: 8,
        VL_ARBITRATION_LOW_CAP: 8, INIT_TYPE_REPLY: 4, MTU_CAP: 4, VL_STALL_COUNT: 3, HOQ_LIFE: 5,
        OPERATIONAL_VLS: 4, ENFORCE_INBOUND: 1, ENFORCE_OUTBOUND: 1, FILTER_RAW_INBOUND: 1,
        FILTER_RAW_OUTBOUND: 1, M_KEY_VIOLATIONS: 16, P_KEY_VIOLATIONS: 16, Q_KEY_VIOLATIONS: 16,
        GUID_CAP: 8, CLIENT_REREGISTER: 1, TRAP_SUPPRESSION: 2, SUBNET_TIMEOUT: 5, RESERVED_2: 3,
        RESPONSE_TIME: 5, LOCAL_PHYSICAL_ERRORS: 4, OVERRUN_ERRORS: 4, MAX_CREDIT_HINT: 16,
        RESERVED_3: 8, ROUND_TRIP: 24, CAPABILITIES_2: 16, EXTENDED_SPEED_ACTIVE: 4,
        EXTENDED_SPEED_SUPPORTED: 4, RESERVED_4: 3, EXTENDED_SPEED_ENABLED: 5,
    }
    /// IBTA 14.2.5.13.
    sm_info { GUID: 64, SM_KEY: 64, ACTIVITY: 32, PRIORITY: 4, STATE: 4 }

    /// IBTA 16.1.3.5.
    port_counters {
        RESERVED_1: 8, PORT: 8, SELECT: 16, SYMBOL_ERRORS: 16, LINK_RECOVERIES: 8, LINK_DOWNED: 8,
        RCV_ERRORS: 16, RCV_REMOTE_ERRORS: 16, RCV_RELAY_ERRORS: 16, XMIT_DISCARDS: 16,
        XMIT_CONSTRAINT_ERRORS: 8, RCV_CONSTRAINT_ERRORS: 8, SELECT_2: 8, INTEGRITY_ERRORS: 4,
        OVERRUN_ERRORS: 4, QP1_DROPPED: 16, VL15_DROPPED: 16, XMIT_DATA: 32, RCV_DATA: 32,
        XMIT_PACKETS: 32, RCV_PACKETS: 32, XMIT_WAIT: 32,
    }
    /// IBTA 16.1.4.11.
    extended_counters {
        RESERVED_1: 8, PORT: 8, SELECT: 16, SELECT_2: 32, XMIT_DATA: 64, RCV_DATA: 64,
        XMIT_PACKETS: 64, RCV_PACKETS: 64, UNICAST_XMIT: 64, UNICAST_RCV: 64, MULTICAST_XMIT: 64,
        MULTICAST_RCV: 64, SYMBOL_ERRORS: 64, LINK_RECOVERIES: 64, LINK_DOWNED: 64, RCV_ERRORS: 64,
        RCV_REMOTE_ERRORS: 64, RCV_RELAY_ERRORS: 64, XMIT_DISCARDS: 64, XMIT_CONSTRAINT_ERRORS: 64,
        RCV_CONSTRAINT_ERRORS: 64, INTEGRITY_ERRORS: 64, OVERRUN_ERRORS: 64, VL15_DROPPED: 64,
        XMIT_WAIT: 64, QP1_DROPPED: 64,
    }

    /// IBTA 15.2.5.16.
    path_record {
        SERVICE_ID_HIGH: 8, SERVICE_ID_LOW: 56, DGID: 128, SGID: 128, DLID: 16, SLID: 16,
        IS_RAW: 1, RESERVED_1: 3, FLOW_LABEL: 20, HOP_LIMIT: 8, TRAFFIC_CLASS: 8,
        IS_REVERSIBLE: 1, PATH_COUNT: 7, P_KEY: 16, QOS_CLASS: 12, SL: 4, MTU_SELECTOR: 2, MTU: 6,
        RATE_SELECTOR: 2, RATE: 6, LIFE_SELECTOR: 2, LIFE: 6, PREFERENCE: 8, RESERVED_2: 48,
    }
    /// MCMemberRecord (IBTA 15.2.5.17).
    member_record {
        MGID: 128, PORT_GID: 128, Q_KEY: 32, MLID: 16, MTU_SELECTOR: 2, MTU: 6, TRAFFIC_CLASS: 8,
        P_KEY: 16, RATE_SELECTOR: 2, RATE: 6, LIFE_SELECTOR: 2, LIFE: 6, SL: 4, FLOW_LABEL: 20,
        HOP_LIMIT: 8, SCOPE: 4, JOIN_STATE: 4, IS_PROXY: 1, RESERVED: 23,
    }
    /// The start of a ServiceRecord (IBTA 15.2.5.14). The service's own data follows.
    service_record { ID: 64, GID: 128, P_KEY: 16, RESERVED: 16, LEASE: 32, KEY: 128, NAME: 512 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_have_the_lengths_of_the_specification() {
        let headers = [header::LEN, directed::LEN, rmpp::LEN, vendor::LEN, administration::LEN];
        assert_eq!(headers, [24, 36, 36, 40, 56]);
        let subnet = [node_info::LEN, switch_info::LEN, port_info::LEN, sm_info::LEN];
        assert_eq!(subnet, [40, 20, 64, 21]);
        let counters = [class_port_info::LEN, port_counters::LEN, extended_counters::LEN];
        assert_eq!(counters, [72, 44, 184]);
        assert_eq!([path_record::LEN, member_record::LEN, service_record::LEN], [64, 52, 112]);
    }
}
