//! The order of a port's GID table.

use std::collections::{HashMap, HashSet};

use softverbs_config::limits::GID_TABLE_LEN;
use softverbs_config::{GidChoice, GidSlot};

use super::GidEntry;

/// `entries` are the port's, best first. An index keeps what it `had` while that exists and fits.
fn choose(slot: GidSlot, entries: &[GidEntry], had: Option<&GidEntry>) -> Option<GidEntry> {
    let GidSlot { choice, is_roce_v1 } = slot;
    let had = had.map(|had| GidEntry { is_roce_v1: false, ..had.clone() });
    let fits = |entry: &&GidEntry| {
        choice == GidChoice::Address(entry.gid.ip()) || choice == GidChoice::like(entry.gid.ip())
    };
    let found = had.iter().filter(|had| entries.contains(had)).chain(entries).find(fits);
    // The index is to work even on a port that has no address of its kind, such as loopback.
    let stand_in =
        entries.first().filter(|_| !matches!(choice, GidChoice::Address(_) | GidChoice::None));
    found.or(stand_in).map(|entry| GidEntry { is_roce_v1, ..entry.clone() })
}

/// The table for `entries`, which are best first: the `choices`, and then the other entries, each at
/// the index that it has in `old` or else at the first free one.
pub(super) fn arrange(
    choices: &[GidSlot],
    entries: &[GidEntry],
    old: &[Option<GidEntry>],
) -> Vec<Option<GidEntry>> {
    let had = |index: usize| old.get(index).and_then(Option::as_ref);
    let mut gids: Vec<_> = choices
        .iter()
        .enumerate()
        .map(|(index, choice)| choose(*choice, entries, had(index)))
        .collect();
    for old in old.iter().skip(choices.len()) {
        let stays = old.as_ref().is_some_and(|old| entries.contains(old)) && !gids.contains(old);
        gids.push(old.clone().filter(|_| stays));
    }
    let room = GID_TABLE_LEN - choices.len() - gids[choices.len()..].iter().flatten().count();
    for entry in newcomers(entries, &gids, room) {
        match gids[choices.len()..].iter_mut().find(|slot| slot.is_none()) {
            Some(hole) => *hole = Some(entry.clone()),
            None => gids.push(Some(entry.clone())),
        }
    }
    gids
}

/// Those of `entries` that `gids` lacks, in order. If there is not `room` for all, each interface's
/// addresses of each kind take turns, so that one with hundreds does not shut out loopback.
fn newcomers<'a>(
    entries: &'a [GidEntry],
    gids: &[Option<GidEntry>],
    room: usize,
) -> impl Iterator<Item = &'a GidEntry> + use<'a> {
    let (mut seen, mut turns) = (HashSet::new(), HashMap::new());
    let mut ranked = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let turn = turns.entry((entry.ifindex, GidChoice::like(entry.gid.ip()))).or_insert(0);
        *turn += 1;
        if seen.insert((entry.gid, entry.ifindex)) && !gids.iter().flatten().any(|it| it == entry) {
            ranked.push((*turn, index));
        }
    }
    ranked.sort();
    ranked.truncate(room);
    ranked.sort_by_key(|&(_, index)| index);
    ranked.into_iter().map(|(_, index)| &entries[index])
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::IpAddr;

    fn table(choices: &str, addresses: &[&str], old: &[Option<GidEntry>]) -> Vec<Option<GidEntry>> {
        let entry = |ip: &&str| GidEntry {
            gid: ip.parse::<IpAddr>().unwrap().into(),
            interface: "net0".into(),
            ifindex: 2,
            is_roce_v1: false,
        };
        let entries: Vec<_> = addresses.iter().map(entry).collect();
        arrange(&GidSlot::parse_list(choices).unwrap(), &entries, old)
    }

    fn text(gids: &[Option<GidEntry>]) -> String {
        let each =
            gids.iter().map(|entry| entry.as_ref().map_or("-".into(), |it| it.gid.to_string()));
        each.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn chosen_indexes_come_first_and_keep_their_addresses() {
        let order = "link-local,none,ipv4,ipv4,192.0.2.9";
        let before = table(order, &["192.0.2.1", "2001:db8::1", "fe80::1"], &[]);
        assert_eq!(text(&before), "fe80::1 - 192.0.2.1 192.0.2.1 - 2001:db8::1");
        let after = table(order, &["192.0.2.9", "192.0.2.1", "192.0.2.2", "fe80::1"], &before);
        assert_eq!(text(&after), "fe80::1 - 192.0.2.1 192.0.2.1 192.0.2.9 192.0.2.2");
    }

    #[test]
    fn an_address_that_is_only_a_v1_entry_gets_a_v2_entry_too() {
        let gids = table("ipv4 v1", &["192.0.2.1"], &[]);
        assert_eq!(text(&gids), "192.0.2.1 192.0.2.1");
        assert_eq!(Vec::from_iter(gids.iter().flatten().map(|it| it.is_roce_v1)), [true, false]);
        assert_eq!(table("ipv4 v1", &["192.0.2.1"], &gids), gids);
    }

    #[test]
    fn the_best_address_stands_in_for_a_missing_kind() {
        assert_eq!(
            text(&table("link-local,ipv6,ipv4", &["127.0.0.1"], &[])),
            "127.0.0.1 127.0.0.1 127.0.0.1"
        );
    }
}
