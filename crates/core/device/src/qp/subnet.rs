//! What InfiniBand adds to the checks of an arriving packet, and to the causes of a silence.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use softverbs_link::Route;
use softverbs_os as os;
use softverbs_proto::explain::Cause;
use softverbs_proto::verbs::Core;
use softverbs_wire::Gid;
use softverbs_wire::roce::Envelope;

/// Whether a datagram has come by the QP's link layer, and on InfiniBand to a LID of its device.
#[inline]
pub fn reaches(envelope: &Envelope, core: &Core) -> bool {
    match envelope.infiniband {
        Some(_) => core.is_on_infiniband() && envelope.destination != Gid::ZERO,
        None => !core.is_on_infiniband(),
    }
}

/// A LID of this host at which there is no such QP may be another host's too.
#[cold]
pub fn cause_on(route: &Route, cause: Cause) -> Cause {
    let Route::Local(route) = route else { return cause };
    let is_absent = cause == Cause::NoSuchQp || cause == Cause::PeerGone && !route.had_peer();
    match route.envelope.infiniband {
        Some(routing) if is_absent && !route.envelope.destination.ip().is_loopback() => {
            Cause::OwnLid { lid: routing.lrh.destination }
        }
        _ => cause,
    }
}

/// Why a packet from the wire is not on the QP's `route`. It may have the peer's LID and another
/// host's address.
#[cold]
pub fn wrong_path(route: &Route, arrival: &Envelope) -> Cause {
    match (route.envelope(), arrival.infiniband) {
        (Some(&Envelope { infiniband: Some(ours), destination: first, .. }), Some(theirs))
            if ours.lrh.destination == theirs.lrh.source && first != arrival.source =>
        {
            let clash = Cause::LidClash { lid: theirs.lrh.source, first, second: arrival.source };
            warn_of_clash(clash);
            clash
        }
        _ => Cause::OtherPath,
    }
}

/// Tells the user of the first clash in this process, since no errno or status could describe it.
pub fn warn_of_clash(clash: Cause) {
    static TOLD: AtomicBool = AtomicBool::new(false);
    if !TOLD.swap(true, Relaxed) {
        os::warn(format_args!("LID clash: {clash}; {}", clash.fix()));
    }
}
