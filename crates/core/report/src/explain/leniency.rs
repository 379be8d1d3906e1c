//! Every mistake that softverbs forgives and an adapter may not.
//!
//! Code that forgives one asks [`Leniency::is_granted`] first, and calls [`Leniency::note`] when that
//! has made a difference. None changes a setting of the program's.

use std::fmt::Display;

use softverbs_config::Settings;

use super::print::{self, with_records};

macro_rules! leniencies {
    ($($variant:ident = $name:literal, $mistake:literal, $fix:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Leniency {
            $($variant,)*
        }

        /// Each one's name, what the program has done, and what puts that right.
        const TABLE: &[(&str, &str, &str)] = &[$(($name, $mistake, $fix)),*];
    };
}

leniencies! {
    LateListener = "late-listener",
        "a connection request came before its listener",
        "call rdma_listen before telling the client to connect, or have the client try again";
    SwallowedReject = "swallowed-reject",
        "another host rejected a request for a port that had just been open",
        "keep one listener for all connections, or have the client try again";
    ShortResolveTimeout = "short-resolve-timeout",
        "the next hop answered only after the time-out of rdma_resolve_addr",
        "give rdma_resolve_addr a time-out of a second or more";
    HeldDisconnect = "held-disconnect",
        "a connection ended between an empty poll and the next, with a completion still to be polled",
        "after RDMA_CM_EVENT_DISCONNECTED, empty the CQ before destroying the QP";
    DestroyedChannel = "destroyed-channel",
        "an rdma_cm event channel was used after it was destroyed",
        "stop the thread that fetches events before calling rdma_destroy_event_channel";
    RnrRetries = "rnr-retries",
        "a Send ran out of RNR retries while its peer had no receive posted",
        "post receives before the sender can send, or set rnr_retry to 7";
    NoGrh = "no-grh",
        "an address has no GRH with a destination GID, which RoCE requires",
        "set is_global to 1, and fill in grh.dgid, grh.sgid_index and grh.hop_limit";
    ServerSpeaksFirst = "server-speaks-first",
        "the passive iWARP side speaks first, and there is no ready-to-receive message",
        "have the client send first, or use MPA revision 2 with --mpa-rtr at both ends";
    LibiscsiMemory = "libiscsi-memory",
        "libiscsi takes the state of an iSER connection from malloc and expects zeros",
        "use libiscsi 1.20 or later, or set MALLOC_PERTURB_=255";
}

impl Leniency {
    /// `--strict` turns every one off.
    pub fn is_granted(self, settings: &Settings) -> bool {
        !settings.strict
    }

    /// For what concerns no one device.
    pub fn is_granted_to_process(self) -> bool {
        !print::is_strict()
    }

    /// The program has relied on it. `--explain` says so once.
    #[cold]
    pub fn note(self) {
        self.note_as(TABLE[self as usize].1);
    }

    /// Like [`Self::note`], with a fuller account of the `mistake`.
    pub fn note_as(self, mistake: impl Display) {
        if print::is_explaining() && with_records(|records| records.leniencies.insert(self)) {
            let (name, _, fix) = TABLE[self as usize];
            let message =
                format_args!("the program relies on the leniency {name}, which --strict turns off");
            print::print(format_args!("{message}: {mistake}"), Some(fix), "");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_leniency_and_no_other() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/strict.md");
        let page = std::fs::read_to_string(page).unwrap().replace('`', "").to_lowercase();
        let section = page.split("\n## ").find(|it| it.starts_with("leniencies")).unwrap();
        let rows = section.lines().filter(|line| line.starts_with('|')).skip(2);
        let listed: Vec<_> = rows.map(|row| Vec::from_iter(row.split(" | ").take(2))).collect();
        let ours = TABLE.iter().map(|(name, what, _)| [format!("| {name}"), what.to_lowercase()]);
        assert_eq!(listed, Vec::from_iter(ours));
    }
}
