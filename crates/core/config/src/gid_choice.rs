//! What the first indexes of a port's GID table hold, for scripts that hard-code one.

use std::net::IpAddr;

use crate::limits::GID_TABLE_LEN;
use crate::text::suggest;

/// What one index holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GidChoice {
    Ipv4,
    /// Any IPv6 address but a link-local one.
    Ipv6,
    LinkLocal,
    Address(IpAddr),
    None,
}

impl GidChoice {
    const NAMES: [(&str, Self); 4] = [
        ("ipv4", Self::Ipv4),
        ("ipv6", Self::Ipv6),
        ("link-local", Self::LinkLocal),
        ("none", Self::None),
    ];

    fn parse(name: &str) -> Result<Self, String> {
        let named = Self::NAMES.into_iter().find(|(known, _)| *known == name);
        let address = || name.parse().ok().map(|ip: IpAddr| Self::Address(ip.to_canonical()));
        named.map(|(_, choice)| choice).or_else(address).ok_or_else(|| {
            let nearest = suggest(name, Self::NAMES.map(|(name, _)| name));
            format!("expected ipv4, ipv6, link-local, none or an address, and perhaps v1{nearest}")
        })
    }

    /// The kind of address that `ip` is.
    pub fn like(ip: IpAddr) -> Self {
        match ip.to_canonical() {
            IpAddr::V4(_) => Self::Ipv4,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Self::LinkLocal,
            IpAddr::V6(_) => Self::Ipv6,
        }
    }
}

impl std::fmt::Display for GidChoice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Address(ip) => ip.fmt(f),
            _ => Self::NAMES
                .iter()
                .filter(|(_, it)| it == self)
                .try_for_each(|(name, _)| name.fmt(f)),
        }
    }
}

/// One index of the table: its address, and the type that it reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidSlot {
    pub choice: GidChoice,
    pub is_roce_v1: bool,
}

impl GidSlot {
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let parse = |item: &str| {
            let item = item.trim().to_ascii_lowercase().replace('_', "-");
            let (name, is_roce_v1) = match item.split_whitespace().collect::<Vec<_>>()[..] {
                [name, version @ ("v1" | "v2")] | [name, "roce", version @ ("v1" | "v2")] => {
                    (name, version == "v1")
                }
                _ => (&*item, false),
            };
            GidChoice::parse(name).map(|choice| Self { choice, is_roce_v1 })
        };
        if text.split(',').count() > GID_TABLE_LEN {
            return Err(format!("a port has at most {GID_TABLE_LEN} GIDs"));
        }
        text.split(',').map(parse).collect()
    }
}

impl std::fmt::Display for GidSlot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.choice, if self.is_roce_v1 { " v1" } else { "" })
    }
}
