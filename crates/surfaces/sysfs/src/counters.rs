//! A port's counters, under the names that Linux gives them.

use softverbs_engine::control::{self, Request};
use softverbs_engine::verbs::{Counter, Discard};
use softverbs_engine::{Congestion, HostCounts, PortCounts, Settings};

/// The counts of all this user's processes on this host, past and present. A process that is
/// stopped adds its last moments when it resumes.
pub fn gather(device: &Settings) -> HostCounts {
    let _ = control::ask(&device.fabric, &Request::SaveCounters);
    HostCounts::load(device).unwrap_or_default()
}

/// The folder `counters`, which is InfiniBand's PortCounters (IBTA 16.1.3.5).
pub fn standard(counts: &PortCounts) -> Vec<(&'static str, u64)> {
    let since_cleared = |(name, total)| (name, counts.since_cleared(name, total));
    totals(counts).into_iter().map(since_cleared).collect()
}

/// What those would be if no management datagram had ever cleared them.
pub fn totals(counts: &PortCounts) -> Vec<(&'static str, u64)> {
    use Discard::*;
    let get = |counter: Counter| counts.get(counter.name());
    let dropped = |reasons: &[Discard]| reasons.iter().map(|it| counts.get(it.name())).sum();
    let (sent, received) = (get(Counter::PacketsSent), get(Counter::PacketsReceived));
    let (to_groups, from_groups) = (get(Counter::MulticastSent), get(Counter::MulticastReceived));
    vec![
        // These two count words of four bytes.
        ("port_xmit_data", counts.get(PortCounts::BYTES_SENT) / 4),
        ("port_rcv_data", counts.get(PortCounts::BYTES_RECEIVED) / 4),
        ("port_xmit_packets", sent),
        ("port_rcv_packets", received),
        ("unicast_xmit_packets", sent.saturating_sub(to_groups)),
        ("unicast_rcv_packets", received.saturating_sub(from_groups)),
        ("multicast_xmit_packets", to_groups),
        ("multicast_rcv_packets", from_groups),
        ("link_downed", counts.get(PortCounts::LINK_DOWNED)),
        ("port_rcv_errors", dropped(&[Malformed, BadIcrc])),
        ("port_xmit_discards", dropped(&[Unsent, PortDown])),
        ("port_rcv_constraint_errors", dropped(&[BadPkey])),
        // These concern cables, switches and virtual lanes, of which there are none.
        ("port_xmit_constraint_errors", 0),
        ("port_xmit_wait", 0),
        ("port_rcv_remote_physical_errors", 0),
        ("port_rcv_switch_relay_errors", 0),
        ("symbol_error", 0),
        ("link_error_recovery", 0),
        ("local_link_integrity_errors", 0),
        ("excessive_buffer_overrun_errors", 0),
        ("VL15_dropped", 0),
    ]
}

/// The folder `hw_counters`, and `rdma statistic`: those of Linux's rxe, and of congestion control.
pub fn hardware(counts: &PortCounts) -> Vec<(&'static str, u64)> {
    use Counter::*;
    let of_transport = [
        PacketsSent,
        PacketsReceived,
        DuplicateRequest,
        OutOfSequenceRequest,
        RnrNakReceived,
        RnrNakSent,
        SequenceNakReceived,
        AckDeferred,
        RetriesExceeded,
        RnrRetriesExceeded,
        Resend,
    ];
    let own = |name| (name, counts.get(name));
    let mut all = of_transport.map(Counter::name).map(own).to_vec();
    all.push(("send_err", counts.get(Discard::Unsent.name())));
    all.extend([PortCounts::LINK_DOWNED, Sends.name(), Receives.name()].map(own));
    all.extend(Congestion::ALL.map(Congestion::name).map(own));
    all
}

/// Every counter's path in its port's folder, with its value.
pub(crate) fn files(counts: &PortCounts, has_ib_cm: bool) -> Vec<(String, u64)> {
    const CM_GROUPS: [&str; 4] = ["cm_tx_msgs", "cm_tx_retries", "cm_rx_msgs", "cm_rx_duplicates"];
    const CM_MESSAGES: [&str; 11] =
        ["req", "mra", "rej", "rep", "rtu", "dreq", "drep", "sidr_req", "sidr_rep", "lap", "apr"];
    let mut all = Vec::new();
    for (folder, counters) in [("counters", standard(counts)), ("hw_counters", hardware(counts))] {
        all.extend(counters.into_iter().map(|(name, count)| (format!("{folder}/{name}"), count)));
    }
    for group in CM_GROUPS.iter().filter(|_| has_ib_cm) {
        let paths = CM_MESSAGES.map(|message| format!("{group}/{message}"));
        all.extend(paths.map(|path| (path.clone(), counts.get(&path))));
    }
    all
}
