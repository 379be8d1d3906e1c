//! Ids whose address is resolved as soon as their next hop has answered.

use std::time::Duration;

use softverbs_os as os;
use softverbs_port::Neighbour;
use softverbs_proto::time::Time;
use softverbs_report::explain::Leniency;

use super::event::{EventKind, IdKey};
use super::ids::Ids;
use super::record::Route;
use crate::error::{Phase, Result};

/// Programs give time-outs that suit a neighbour which does not have to wait for a processor.
const MIN_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Resolving {
    id: IdKey,
    route: Route,
    neighbour: Neighbour,
    since: Time,
    /// The program's.
    timeout: Duration,
    /// The neighbour was still silent when that had passed.
    is_overdue: bool,
    pub next_check: Time,
}

impl Ids {
    /// Gives the id its `route`: now, or if the `awaited` neighbour answers within its time.
    pub(super) fn finish_resolving(
        &mut self,
        id: IdKey,
        route: Route,
        awaited: Option<(Neighbour, Duration)>,
    ) -> Result<()> {
        if let Some((neighbour, timeout)) = awaited {
            // The progress thread does the waiting.
            self.host.join()?;
            self.record_mut(id)?.phase = Phase::ResolvingAddress;
            let since = os::now();
            self.resolving.push(Resolving {
                id,
                route,
                neighbour,
                since,
                timeout,
                is_overdue: false,
                next_check: since,
            });
        } else {
            let record = self.record_mut(id)?;
            (record.route, record.phase) = (route, Phase::AddressResolved);
            self.report(id, EventKind::AddressResolved, &[]);
        }
        Ok(())
    }

    pub(super) fn check_neighbours(&mut self, now: Time) {
        let is_lenient = self.host.grants(Leniency::ShortResolveTimeout);
        let least = if is_lenient { MIN_TIMEOUT } else { Duration::ZERO };
        for mut each in std::mem::take(&mut self.resolving) {
            let Some(record) = self.records.get_mut(&each.id) else { continue };
            let waited = now - each.since;
            if now < each.next_check {
                self.resolving.push(each);
            } else if !each.neighbour.is_silent() {
                if is_lenient && each.is_overdue {
                    Leniency::ShortResolveTimeout.note();
                }
                let _ = self.finish_resolving(each.id, each.route, None);
            } else if waited >= each.timeout.max(least) {
                record.phase = Phase::Bound;
                record.silent_address = each.route.destination.map(|it| it.ip());
                self.report(each.id, EventKind::AddressTimedOut, &[]);
            } else {
                each.is_overdue = waited >= each.timeout;
                each.next_check = now + Neighbour::pause_after(waited);
                self.resolving.push(each);
            }
        }
    }
}
