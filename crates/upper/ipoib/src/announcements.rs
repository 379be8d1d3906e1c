//! Gratuitous ARP and unsolicited neighbour advertisements, by which neighbours learn of a restart.
//!
//! Each announcement wakes every interface of the link, so hosts that start together pay for them
//! by the square of their number. A neighbour that misses them finds out by asking.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::Prefix;

const INTERVAL: Duration = Duration::from_secs(1);

pub struct Announcements {
    configured: Vec<IpAddr>,
    /// The addresses at the last call of [`Self::advance`].
    known: Vec<IpAddr>,
    /// Those that have been announced once, each with the time for the second and last.
    repeats: Vec<(IpAddr, Instant)>,
}

impl Announcements {
    pub fn new(configured: &[Prefix]) -> Self {
        let configured = configured.iter().map(|prefix| prefix.0.addr()).collect();
        Self { configured, known: Vec::new(), repeats: Vec::new() }
    }

    /// Has every address announced again.
    pub fn restart(&mut self) {
        self.known.clear();
        self.repeats.clear();
    }

    /// The kernel draws a link-local address at random for each start, so no neighbour has it.
    fn may_be_cached(&self, address: IpAddr) -> bool {
        !matches!(address, IpAddr::V6(ip) if ip.is_unicast_link_local())
            || self.configured.contains(&address)
    }

    /// Which of the interface's `addresses` are to be announced now.
    pub fn advance(&mut self, addresses: &[IpAddr], now: Instant) -> Vec<IpAddr> {
        let mut due = Vec::new();
        if self.known != addresses {
            let new = addresses.iter().filter(|address| !self.known.contains(address));
            due.extend(new.copied().filter(|&address| self.may_be_cached(address)));
            self.repeats.retain(|(address, _)| addresses.contains(address));
            self.repeats.extend(due.iter().map(|&address| (address, now + INTERVAL)));
            self.known = addresses.to_vec();
        }
        due.extend(self.repeats.extract_if(.., |(_, at)| *at <= now).map(|(address, _)| address));
        due
    }

    pub fn due(&self) -> Option<Instant> {
        self.repeats.iter().map(|&(_, at)| at).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_announced_twice_however_many_others_follow() {
        let [first, second, chosen, random] =
            ["10.0.0.1", "10.0.0.2", "fe80::1", "fe80::9c3e"].map(|it| it.parse().unwrap());
        let mut all = Announcements::new(&["fe80::1/64".parse().unwrap()]);
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        assert_eq!(all.advance(&[first, chosen], at(0)), [first, chosen]);
        assert!(all.advance(&[first, chosen, random], at(1)).is_empty());
        let last = [first, second, random];
        assert_eq!(all.advance(&last, at(500)), [second]);
        assert_eq!((all.advance(&last, at(1000)), all.due()), (vec![first], Some(at(1500))));
        assert_eq!((all.advance(&last, at(1500)), all.due()), (vec![second], None));
        all.restart();
        assert_eq!(all.advance(&last, at(2000)), [first, second]);
    }
}
