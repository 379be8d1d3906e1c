//! The neighbour table: which interface has each IP address, and when to ask again. It has no I/O
//! and no clock.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::backlog::{Backlog, BacklogBytes};
use crate::wire::link::{LinkAddress, UdQp};

const ATTEMPTS: u8 = 6;
const INTERVAL: Duration = Duration::from_millis(500);
/// A neighbour in use is probed once it has been silent this long, since it may have restarted.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(2);
/// It is probed after this long even if it is not silent, since the address may have moved.
const REACHABLE_TIME: Duration = Duration::from_secs(30);
/// An entry that is not used for this long is removed.
const LIFETIME: Duration = Duration::from_secs(300);

/// An ARP request or a neighbour solicitation that has had no answer yet.
struct Probe {
    /// The source of the packet that caused it.
    source: IpAddr,
    attempts: u8,
    due: Instant,
}

pub struct Neighbour {
    pub link: Option<LinkAddress>,
    /// The packets that wait for `link` to be resolved.
    pub backlog: Backlog,
    probe: Option<Probe>,
    confirmed: Instant,
    used: Instant,
    /// Whether this host has sent to it, rather than only been asked by it.
    is_wanted: bool,
}

impl Neighbour {
    pub fn state(&self) -> &'static str {
        match (self.link, &self.probe) {
            (None, _) => "incomplete",
            (Some(_), Some(_)) => "probing",
            (Some(_), None) => "resolved",
        }
    }

    /// Records that a packet from `source` is for this neighbour, and returns whether to send a
    /// probe now.
    pub fn note_use(&mut self, source: IpAddr, last_heard: Option<Instant>, now: Instant) -> bool {
        (self.used, self.is_wanted) = (now, true);
        let alive = last_heard.map_or(self.confirmed, |last_heard| last_heard.max(self.confirmed));
        let is_stale = self.link.is_none()
            || now > alive + SILENCE_TIMEOUT
            || now > self.confirmed + REACHABLE_TIME;
        let asks = is_stale && self.probe.is_none();
        if asks {
            self.probe = Some(Probe { source, attempts: 1, due: now + INTERVAL });
        }
        asks
    }
}

/// What the caller must do for an entry whose timer has expired.
pub enum NeighbourAction {
    /// Its probe is to be sent again.
    Ask { target: IpAddr, source: IpAddr },
    /// It has not answered, and has left the table.
    GiveUp(Neighbour),
}

pub struct Neighbours {
    entries: HashMap<IpAddr, Neighbour>,
    limit: usize,
    waiting: BacklogBytes,
    /// How many entries were evicted from a full table, and the packets that they held.
    pub evicted: u64,
    pub evicted_packets: u64,
}

impl Neighbours {
    pub fn new(limit: usize, waiting: BacklogBytes) -> Self {
        Self { entries: HashMap::new(), limit, waiting, evicted: 0, evicted_packets: 0 }
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, &Neighbour)> {
        self.entries.iter().map(|(&address, neighbour)| (address, neighbour))
    }

    pub fn get(&self, address: IpAddr) -> Option<&Neighbour> {
        self.entries.get(&address)
    }

    /// Finds the entry, or makes an incomplete one.
    pub fn entry(&mut self, address: IpAddr, now: Instant) -> &mut Neighbour {
        if self.entries.len() >= self.limit && !self.entries.contains_key(&address) {
            self.evict();
        }
        self.entries.entry(address).or_insert_with(|| Neighbour {
            link: None,
            backlog: self.waiting.backlog(),
            probe: None,
            confirmed: now,
            used: now,
            is_wanted: false,
        })
    }

    /// Removes the oldest eighth, so that a flood costs little for each address. Entries that have
    /// carried packets go only when there are no others: neither a scan nor requests displace them.
    fn evict(&mut self) {
        let has_worked = |it: &Neighbour| it.is_wanted && it.link.is_some();
        let all_have = self.entries.values().all(has_worked);
        let candidates = self.iter().filter(|(_, it)| all_have || !has_worked(it));
        let mut ranked: Vec<_> = candidates.map(|(address, it)| (it.used, address)).collect();
        ranked.sort_unstable();
        for (_, address) in ranked.into_iter().take(self.limit.div_ceil(8)) {
            let lost = self.entries.remove(&address).map_or(0, |it| it.backlog.len());
            self.evicted += 1;
            self.evicted_packets += lost as u64;
        }
    }

    /// Records that `address` is at `link`, and returns its entry.
    pub fn confirm(&mut self, address: IpAddr, link: LinkAddress, now: Instant) -> &mut Neighbour {
        let entry = self.entry(address, now);
        (entry.link, entry.probe, entry.confirmed) = (Some(link), None, now);
        entry
    }

    /// Removes every address of an interface that has gone.
    pub fn forget(&mut self, ud_qp: UdQp) {
        self.entries.retain(|_, entry| entry.link.is_none_or(|link| link.ud_qp != ud_qp));
    }

    /// Returns what is due, and when to call again.
    pub fn advance(&mut self, now: Instant) -> (Vec<NeighbourAction>, Option<Instant>) {
        let has_failed = |it: &Probe| it.due <= now && it.attempts == ATTEMPTS;
        let failed = self.entries.extract_if(|_, it| it.probe.as_ref().is_some_and(has_failed));
        let mut actions: Vec<_> = failed.map(|(_, entry)| NeighbourAction::GiveUp(entry)).collect();
        self.entries.retain(|_, entry| now < entry.used + LIFETIME);
        for (&target, entry) in &mut self.entries {
            if let Some(probe) = entry.probe.as_mut().filter(|it| it.due <= now) {
                (probe.attempts, probe.due) = (probe.attempts + 1, now + INTERVAL);
                actions.push(NeighbourAction::Ask { target, source: probe.source });
            }
        }
        let due = |it: &Neighbour| it.probe.as_ref().map_or(it.used + LIFETIME, |it| it.due);
        (actions, self.entries.values().map(due).min())
    }

    /// The target and the source of each probe that has had no answer.
    pub fn open_probes(&self) -> Vec<(IpAddr, IpAddr)> {
        self.iter().filter_map(|(target, it)| Some((target, it.probe.as_ref()?.source))).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use softverbs::Qpn;

    use super::*;

    fn ip(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(0x0a00_0000 + number).into()
    }

    fn link() -> LinkAddress {
        LinkAddress { ud_qp: UdQp { qpn: Qpn(77), gid: ip(0) }, takes_connections: true }
    }

    #[test]
    fn an_unanswered_question_is_repeated_and_given_up_after_three_seconds() {
        let (mut table, start) = (Neighbours::new(8, BacklogBytes::default()), Instant::now());
        assert!(table.entry(ip(2), start).note_use(ip(1), None, start));
        assert!(!table.entry(ip(2), start).note_use(ip(1), None, start));
        let (mut log, mut next) = (Vec::new(), Some(start));
        while let Some(now) = next {
            let actions;
            (actions, next) = table.advance(now);
            let elapsed = (now - start).as_millis();
            log.extend(
                actions
                    .iter()
                    .map(|action| (elapsed, matches!(action, NeighbourAction::GiveUp(_)))),
            );
        }
        let asked = [500, 1000, 1500, 2000, 2500].map(|at| (at, false));
        assert_eq!(log, [&asked[..], &[(3000, true)]].concat());
    }

    #[test]
    fn a_neighbour_is_asked_again_when_silent_and_now_and_then() {
        let (mut table, start) = (Neighbours::new(8, BacklogBytes::default()), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut asks = |last_heard, now| {
            table.confirm(ip(2), link(), start).note_use(ip(1), Some(at(last_heard)), at(now))
        };
        assert_eq!(
            [asks(0, 1), asks(0, 3), asks(19, 20), asks(31, 31)],
            [false, true, false, true]
        );
    }

    #[test]
    fn floods_neither_grow_the_table_nor_displace_a_working_neighbour() {
        let (mut table, start) = (Neighbours::new(16, BacklogBytes::default()), Instant::now());
        table.confirm(ip(2), link(), start).note_use(ip(1), None, start);
        for number in 3..2000 {
            let now = start + Duration::from_micros(number.into());
            if number % 2 == 0 {
                table.confirm(ip(number), link(), now);
            } else {
                table.entry(ip(number), now).note_use(ip(1), None, now);
            }
            assert!(table.iter().count() <= 16 && table.get(ip(number)).is_some());
        }
        assert!(table.get(ip(2)).is_some());
        assert!(table.advance(start + LIFETIME * 2).1.is_none());
    }
}
