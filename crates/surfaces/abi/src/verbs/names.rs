//! Conversions that need no device. Programs print these texts and scripts match them, so they
//! are rdma-core's to the letter.

use std::ffi::{CStr, c_char, c_int};

use softverbs_sys::*;

/// Picks from texts that are numbered from 0.
fn text(texts: &[&'static CStr], code: c_int) -> *const c_char {
    let found = usize::try_from(code).ok().and_then(|index| texts.get(index));
    found.unwrap_or(&UNKNOWN).as_ptr()
}

const UNKNOWN: &CStr = c"unknown";

pub(crate) extern "C" fn ibv_node_type_str(code: c_int) -> *const c_char {
    const TEXTS: &[&CStr] = &[
        UNKNOWN,
        c"InfiniBand channel adapter",
        c"InfiniBand switch",
        c"InfiniBand router",
        c"iWARP NIC",
        c"usNIC",
        c"usNIC UDP",
        c"unspecified",
    ];
    text(TEXTS, code)
}

pub(crate) extern "C" fn ibv_port_state_str(code: c_int) -> *const c_char {
    const TEXTS: &[&CStr] =
        &[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"];
    text(TEXTS, code)
}

pub(crate) extern "C" fn ibv_event_type_str(code: c_int) -> *const c_char {
    const TEXTS: &[&CStr] = &[
        c"CQ error",
        c"local work queue catastrophic error",
        c"invalid request local work queue error",
        c"local access violation work queue error",
        c"communication established",
        c"send queue drained",
        c"path migrated",
        c"path migration request error",
        c"local catastrophic error",
        c"port active",
        c"port error",
        c"LID change",
        c"P_Key change",
        c"SM change",
        c"SRQ catastrophic error",
        c"SRQ limit reached",
        c"last WQE reached",
        c"client reregistration",
        c"GID table change",
        c"WQ fatal",
        c"Device link speed change",
    ];
    text(TEXTS, code)
}

pub(crate) extern "C" fn ibv_wc_status_str(code: c_int) -> *const c_char {
    const TEXTS: &[&CStr] = &[
        c"success",
        c"local length error",
        c"local QP operation error",
        c"local EE context operation error",
        c"local protection error",
        c"Work Request Flushed Error",
        c"memory management operation error",
        c"bad response error",
        c"local access error",
        c"remote invalid request error",
        c"remote access error",
        c"remote operation error",
        c"transport retry counter exceeded",
        c"RNR retry counter exceeded",
        c"local RDD violation error",
        c"remote invalid RD request",
        c"aborted error",
        c"invalid EE context number",
        c"invalid EE context state",
        c"fatal error",
        c"response timeout error",
        c"general error",
        c"TM error",
        c"TM software rendezvous",
    ];
    text(TEXTS, code)
}

pub(crate) extern "C" fn ibv_wr_opcode_str(code: c_int) -> *const c_char {
    const TEXTS: &[&CStr] = &[
        c"rdma-write",
        c"rdma-write-with-imm",
        c"send",
        c"send-with-imm",
        c"rdma-read",
        c"atomic-cmp-and-swp",
        c"atomic-fetch-and-add",
        c"local-inv",
        c"bind-mw",
        c"send-with-inv",
        c"tso",
        c"driver1",
        UNKNOWN,
        UNKNOWN,
        c"flush",
        c"atomic-write",
    ];
    text(TEXTS, code)
}

/// Each rate code with its Mb/s, and its multiple of 2.5 Gb/s where callers expect one.
const RATES: [(u32, c_int, Option<c_int>); 23] = [
    (IBV_RATE_2_5_GBPS, 2_500, Some(1)),
    (IBV_RATE_5_GBPS, 5_000, Some(2)),
    (IBV_RATE_10_GBPS, 10_000, Some(4)),
    (IBV_RATE_14_GBPS, 14_062, None),
    (IBV_RATE_20_GBPS, 20_000, Some(8)),
    (IBV_RATE_25_GBPS, 25_781, None),
    (IBV_RATE_28_GBPS, 28_125, Some(11)),
    (IBV_RATE_30_GBPS, 30_000, Some(12)),
    (IBV_RATE_40_GBPS, 40_000, Some(16)),
    (IBV_RATE_50_GBPS, 53_125, Some(20)),
    (IBV_RATE_56_GBPS, 56_250, None),
    (IBV_RATE_60_GBPS, 60_000, Some(24)),
    (IBV_RATE_80_GBPS, 80_000, Some(32)),
    (IBV_RATE_100_GBPS, 103_125, None),
    (IBV_RATE_112_GBPS, 112_500, None),
    (IBV_RATE_120_GBPS, 120_000, Some(48)),
    (IBV_RATE_168_GBPS, 168_750, None),
    (IBV_RATE_200_GBPS, 206_250, None),
    (IBV_RATE_300_GBPS, 309_375, None),
    (IBV_RATE_400_GBPS, 425_000, Some(160)),
    (IBV_RATE_600_GBPS, 637_500, Some(240)),
    (IBV_RATE_800_GBPS, 850_000, Some(320)),
    (IBV_RATE_1200_GBPS, 1_275_000, Some(480)),
];

pub(crate) extern "C" fn ibv_rate_to_mbps(rate: u32) -> c_int {
    RATES.iter().find(|row| row.0 == rate).map_or(-1, |row| row.1)
}

pub(crate) extern "C" fn ibv_rate_to_mult(rate: u32) -> c_int {
    RATES.iter().find(|row| row.0 == rate).and_then(|row| row.2).unwrap_or(-1)
}

pub(crate) extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> u32 {
    RATES.iter().find(|row| row.1 == mbps).map_or(IBV_RATE_MAX, |row| row.0)
}

pub(crate) extern "C" fn mult_to_ibv_rate(multiple: c_int) -> u32 {
    RATES.iter().find(|row| row.2 == Some(multiple)).map_or(IBV_RATE_MAX, |row| row.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(function: extern "C" fn(c_int) -> *const c_char, code: u32) -> &'static CStr {
        // SAFETY: these functions return static strings.
        unsafe { CStr::from_ptr(function(code.cast_signed())) }
    }

    #[test]
    fn texts_line_up_with_their_codes() {
        assert_eq!(said(ibv_node_type_str, IBV_NODE_RNIC as u32), c"iWARP NIC");
        assert_eq!(said(ibv_port_state_str, IBV_PORT_ACTIVE), c"active");
        assert_eq!(said(ibv_event_type_str, IBV_EVENT_WQ_FATAL), c"WQ fatal");
        assert_eq!(said(ibv_wc_status_str, IBV_WC_GENERAL_ERR), c"general error");
        assert_eq!(said(ibv_wr_opcode_str, IBV_WR_FLUSH), c"flush");
        assert_eq!([24, u32::MAX].map(|code| said(ibv_wc_status_str, code)), [UNKNOWN; 2]);
    }

    #[test]
    fn rates_convert_both_ways() {
        for rate in IBV_RATE_2_5_GBPS..=IBV_RATE_1200_GBPS {
            assert_eq!(mbps_to_ibv_rate(ibv_rate_to_mbps(rate)), rate);
        }
        assert_eq!(mult_to_ibv_rate(ibv_rate_to_mult(IBV_RATE_40_GBPS)), IBV_RATE_40_GBPS);
        assert_eq!((ibv_rate_to_mult(IBV_RATE_100_GBPS), mult_to_ibv_rate(-1)), (-1, IBV_RATE_MAX));
    }
}
