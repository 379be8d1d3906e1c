//! An InfiniBand subnet with no manager to ask: LIDs and GUIDs follow from IP addresses, and an
//! address from its LID.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use softverbs_wire::infiniband::FULL_MEMBER;
use softverbs_wire::roce::DEFAULT_PKEY;
use softverbs_wire::{Gid, Lid};

use crate::identity::OWN_VENDOR_ID;
use crate::units::parse_integer;

pub(crate) const MAX_LMC: u8 = 7;
const MAX_PKEYS: usize = 128;
const DEFAULT_PREFIX: u64 = 0xfe80 << 48;
/// Loopback addresses have the LIDs from here on, so that none is also another host's.
const FIRST_LOOPBACK: u16 = 0xb000;
/// An address that would get LID 0, or one beyond the hosts', gets the one that differs in this bit.
const FOLD: u16 = 0x8000;
/// The most bits of a LID that tell paths and devices apart, and not addresses.
const MAX_SHIFT: u8 = 8;

/// The settings that apply when the transport is InfiniBand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subnet {
    /// The LID mask control: a port has 2 to this power of LIDs.
    pub lmc: u8,
    pub pkeys: Vec<u16>,
    pub prefix: u64,
    /// The addresses whose LIDs are given.
    pub lids: Vec<(IpAddr, Lid)>,
    /// Devices that share an address have neighbouring LIDs. This is the device's place among them.
    place: u8,
    place_bits: u8,
}

impl Default for Subnet {
    fn default() -> Self {
        let (pkeys, lids) = (vec![DEFAULT_PKEY], Vec::new());
        Self { lmc: 0, pkeys, prefix: DEFAULT_PREFIX, lids, place: 0, place_bits: 0 }
    }
}

fn number(ip: IpAddr) -> u128 {
    u128::from_be_bytes(Gid::from(ip).0)
}

impl Subnet {
    /// A port has one GID, at index 0 of a table as long as this.
    pub const GID_TABLE_LEN: usize = 8;
    pub const SM_SL: u8 = 0;
    /// The time-out code of the longest way through the subnet.
    pub const TIMEOUT: u8 = 18;

    pub(crate) fn share(&mut self, place: u8, count: u8) {
        (self.place, self.place_bits) = (place, count.next_power_of_two().ilog2() as u8);
    }

    /// An address has 2 to this power of LIDs.
    fn shift(&self) -> u8 {
        (self.lmc + self.place_bits).min(MAX_SHIFT)
    }

    /// The first of the LIDs that belong to the same address as `lid`.
    #[inline]
    pub fn first_of(&self, lid: Lid) -> Lid {
        Lid(lid.0 >> self.shift() << self.shift())
    }

    /// The highest LMC that leaves room for the devices which share an address.
    pub(crate) fn max_lmc(&self) -> u8 {
        MAX_SHIFT - self.place_bits
    }

    pub(crate) fn lids_per_address(&self) -> u16 {
        1 << self.shift()
    }

    /// The base LID of this device's port at `ip`, on any host.
    pub fn lid_of(&self, ip: IpAddr) -> Lid {
        let listed = self.lids.iter().find(|(listed, _)| *listed == ip).map(|&(_, lid)| lid.0);
        let first = listed.unwrap_or_else(|| match (number(ip) as u16) << self.shift() {
            low if ip.is_loopback() => {
                FIRST_LOOPBACK + low % (Lid::FIRST_RESERVED.0 - FIRST_LOOPBACK)
            }
            low @ 1..FIRST_LOOPBACK => low,
            low => low ^ FOLD,
        });
        Lid(first + (u16::from(self.place) << self.lmc))
    }

    /// Whether `lid` is one of those of `ip`.
    pub fn is_lid_of(&self, lid: Lid, ip: IpAddr) -> bool {
        self.first_of(self.lid_of(ip)) == self.first_of(lid)
    }

    /// The address that has `lid` on whichever host we are: a listed one, or one of loopback's.
    pub fn fixed_address(&self, lid: Lid) -> Option<IpAddr> {
        let listed = self.lids.iter().find(|&&(_, listed)| listed == self.first_of(lid));
        listed.map(|&(ip, _)| ip).or_else(|| {
            let host = lid.0.checked_sub(FIRST_LOOPBACK)? >> self.shift();
            let ip = Ipv4Addr::from_bits(127 << 24 | u32::from(host)).into();
            Some(ip).filter(|&ip| host != 0 && self.is_lid_of(lid, ip))
        })
    }

    /// The address in the `own` network that has `lid`. If the network is so large that several
    /// have, it is the one nearest to ours.
    pub fn address_in(&self, own: IpNet, lid: Lid) -> Option<IpAddr> {
        let (ours, step) = (number(own.addr()), u128::from(FOLD >> self.shift()));
        let near = ours - ours % step + u128::from(lid.0 >> self.shift()) % step;
        let candidates = (-2..=2).filter_map(|it| near.checked_add_signed(it * step as i128));
        let is_host = |ip: &IpAddr| {
            let is_at_edge = [own.network(), own.broadcast()].contains(ip);
            own.contains(ip) && !(is_at_edge && own.max_prefix_len() - own.prefix_len() > 1)
        };
        candidates
            .map(|it| Ipv6Addr::from_bits(it).to_canonical())
            .filter(|ip| is_host(ip) && self.is_lid_of(lid, *ip))
            .min_by_key(|&ip| number(ip).abs_diff(ours))
    }

    /// Whether no two addresses of `network` get the same LID.
    pub fn fits(&self, network: IpNet) -> bool {
        network.max_prefix_len() - network.prefix_len() + self.shift() <= FOLD.ilog2() as u8
    }

    /// The GUID of this device's port at `ip`. It ends in the last four bytes of the address.
    pub fn guid_of(&self, ip: IpAddr) -> u64 {
        u64::from(OWN_VENDOR_ID) << 40 | u64::from(self.place) << 32 | u64::from(number(ip) as u32)
    }

    pub fn gid_of(&self, ip: IpAddr) -> Gid {
        Gid::new(self.prefix, self.guid_of(ip))
    }

    /// Whether `gid` is of the kind that [`Self::gid_of`] gives, and not an IP address.
    pub fn is_port_gid(&self, gid: Gid) -> bool {
        gid.guid() >> 40 == u64::from(OWN_VENDOR_ID)
    }

    /// The MGID that Linux's rdma_cm joins for an IP group: that of RFC 4391, with a mark of its own
    /// for IPv4. An IPv6 address of the kind that a subnet administrator assigns stands for itself.
    pub fn mgid_of(group: IpAddr, pkey: u16) -> Gid {
        let start =
            |signature: u64| 0xff12 << 48 | signature << 32 | u64::from(pkey | FULL_MEMBER) << 16;
        match group {
            IpAddr::V4(ip) => Gid::new(start(0x401b) | 1, (ip.to_bits() & 0x0fff_ffff).into()),
            IpAddr::V6(ip) if (ip.to_bits() >> 96) & 0xff10_ffff == 0xff10_a01b => Gid(ip.octets()),
            IpAddr::V6(ip) => {
                let above = (ip.to_bits() >> 64) as u64 & 0xff00;
                Gid::new(start(0x601b) | above | 1, ip.to_bits() as u64)
            }
        }
    }
}

pub(crate) fn parse_pkeys(text: &str) -> Result<Vec<u16>, String> {
    let pkey = |text: &str| u16::try_from(parse_integer(text.trim())?).ok();
    match text.split(',').map(pkey).collect::<Option<Vec<_>>>() {
        None => Err("expected P_Keys such as 0xffff or 0x8001".into()),
        Some(all) if all.len() > MAX_PKEYS => Err(format!("a port has at most {MAX_PKEYS} P_Keys")),
        Some(all) if all.iter().all(|pkey| pkey & !FULL_MEMBER == 0) => {
            Err("0x0000 and 0x8000 leave an entry empty, and the table needs one that is not"
                .into())
        }
        Some(all) => Ok(all),
    }
}

pub(crate) fn parse_lids(text: &str) -> Result<Vec<(IpAddr, Lid)>, String> {
    let parse = |item: &str| {
        let (ip, lid) = item.split_once('=')?;
        let lid = Lid(parse_integer(lid.trim())?.try_into().ok()?);
        let ip = ip.trim().parse::<IpAddr>().ok()?.to_canonical();
        let is_host = !ip.is_unspecified() && !ip.is_multicast();
        (is_host && lid.is_unicast() && lid < Lid::FIRST_RESERVED).then_some((ip, lid))
    };
    let mut all: Vec<(IpAddr, Lid)> = Vec::new();
    for item in text.split(',') {
        let (ip, lid) = parse(item).ok_or_else(|| {
            let max = Lid::FIRST_RESERVED.0 - 1;
            format!("expected an IP address and a LID from 1 to {max}, such as 192.0.2.7=5")
        })?;
        match all.iter().find(|earlier| earlier.0 == ip || earlier.1 == lid) {
            Some(&(other, _)) if other == ip => return Err(format!("{ip} is named twice")),
            Some((other, _)) => return Err(format!("{other} and {ip} clash: both have LID {lid}")),
            None => all.push((ip, lid)),
        }
    }
    Ok(all)
}

/// Takes an IPv6 prefix, or a number as OpenSM's configuration has it.
pub(crate) fn parse_prefix(text: &str) -> Result<u64, String> {
    let text = text.strip_suffix("/64").unwrap_or(text);
    let address = [text, &format!("{text}::")].into_iter().find_map(|it| it.parse().ok());
    let prefix = match address.filter(|_| text.contains(':')).map(Ipv6Addr::to_bits) {
        Some(bits) => (bits as u64 == 0).then_some((bits >> 64) as u64),
        None => parse_integer(text),
    };
    let is_unicast = |prefix: &u64| *prefix != 0 && prefix >> 56 != 0xff;
    prefix.filter(is_unicast).ok_or("expected 64 bits, such as fe80:: or 0xfe80000000000001".into())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{Config, Settings};

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn each_host_of_a_network_that_fits_has_its_own_lids_which_lead_back_to_it() {
        let networks = [
            (0, "10.1.128.9/17"),
            (0, "10.1.0.9/17"),
            (3, "192.168.255.1/20"),
            (7, "198.18.1.200/24"),
            (0, "192.0.2.0/31"),
        ];
        for (lmc, network) in networks {
            let (subnet, own) = (Subnet { lmc, ..Subnet::default() }, network.parse().unwrap());
            let mut seen = HashSet::new();
            assert!(subnet.fits(own));
            for host in own.hosts() {
                let lid = subnet.lid_of(host);
                assert!(seen.insert(lid) && lid.is_unicast() && lid.0 < FIRST_LOOPBACK, "{host}");
                assert_eq!(subnet.address_in(own, Lid(lid.0 + (1 << lmc) - 1)), Some(host));
            }
            assert_eq!(subnet.address_in(own, Lid::SM), None);
        }
    }

    #[test]
    fn in_a_larger_network_a_lid_leads_to_the_nearest_host() {
        let subnet = Subnet::default();
        let pairs = [
            ("10.7.255.250/8", "10.8.0.3"),
            ("172.17.0.2/16", "172.17.128.2"),
            ("10.0.200.1/16", "10.0.201.7"),
            ("2001:db8::1/64", "2001:db8::2"),
        ];
        for (own, peer) in pairs {
            let lid = subnet.lid_of(ip(peer));
            assert_eq!(subnet.address_in(own.parse().unwrap(), lid), Some(ip(peer)));
        }
    }

    #[test]
    fn loopback_and_listed_addresses_need_no_network() {
        let subnet = Subnet { lids: parse_lids("192.0.2.7 = 0x10").unwrap(), ..Subnet::default() };
        for address in ["127.0.0.1", "127.0.1.1", "192.0.2.7"].map(ip) {
            assert_eq!(subnet.fixed_address(subnet.lid_of(address)), Some(address));
        }
        assert_eq!([Lid(0), Lid(7), Lid::SM].map(|lid| subnet.fixed_address(lid)), [None; 3]);
        assert_eq!(subnet.address_in("192.0.2.1/24".parse().unwrap(), Lid(0x207)), None);
        let settings = Settings { subnet: Subnet { lmc: 5, ..subnet }, ..Settings::default() };
        assert_eq!(settings.check_subnet().unwrap_err().variable, Settings::LID);
    }

    #[test]
    fn devices_on_one_address_have_lids_and_guids_of_their_own() {
        let text = "transport = 'infiniband'\nlmc = 1\n[[device]]\n[[device]]\n[[device]]";
        let devices = Config::from_text("a.toml".as_ref(), text, |_| None).unwrap().devices;
        let lids = Vec::from_iter(devices.iter().map(|it| it.subnet.lid_of(ip("10.0.0.2")).0));
        let guids = devices.iter().map(|it| it.subnet.guid_of(ip("10.0.0.2")));
        assert_eq!((lids, guids.collect::<HashSet<_>>().len()), (vec![16, 18, 20], 3));
    }

    #[test]
    fn groups_and_prefixes_are_written_as_elsewhere() {
        let mgid = |group| Subnet::mgid_of(ip(group), 1).to_string();
        assert_eq!(mgid("239.1.2.3"), "ff12:401b:8001:1::f01:203");
        assert_eq!(mgid("ff05::2"), "ff12:601b:8001:1::2");
        for text in ["fe80:0:0:1", "fe80:0:0:1::/64", "0xfe80000000000001"] {
            assert_eq!(parse_prefix(text), Ok(DEFAULT_PREFIX + 1));
        }
    }
}
