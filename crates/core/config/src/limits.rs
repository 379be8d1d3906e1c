//! What the device allows. A request beyond a limit is refused.

use std::ops::RangeInclusive;

use softverbs_proto::cm::ReadDepths;
use softverbs_proto::verbs::{
    Data, MAX_MESSAGE, ModifyError, Operation, PostError, QpAttr, QpMask, SendRequest,
};
use softverbs_wire::Mtu;

use crate::units::{parse_bytes, parse_switch};

pub const MAX_QP: u32 = 60_000;
pub const MAX_QP_WR: u32 = 1 << 16;
pub const MAX_SGE: u32 = 32;
pub const MAX_INLINE_DATA: u32 = 1024;
pub const MAX_CQ: u32 = 1 << 20;
pub const MAX_CQE: u32 = (1 << 22) - 1;
/// Regions and windows together.
pub const MAX_MR: u32 = 1 << 20;
pub const MAX_PD: u32 = 1 << 20;
pub const MAX_AH: u32 = 1 << 24;
pub const MAX_SRQ: u32 = 1 << 16;
pub const MAX_SRQ_WR: u32 = 1 << 18;
/// The bytes of one allocation of device memory.
pub const MAX_DM_SIZE: usize = 1 << 20;
/// The outstanding Reads and atomics of a QP, in each direction. librdmacm takes 255 to mean "the most".
pub const MAX_READ_DEPTH: u8 = 128;
/// The multicast groups of one process. Each takes two descriptors.
pub const MAX_MCAST_GROUPS: u32 = 256;
/// The QPs of one process in one group.
pub const MAX_MCAST_QP_ATTACH: u32 = 1024;
pub const MAX_PORTS: usize = 8;
pub const GID_TABLE_LEN: usize = 128;
/// The processes of one fabric that may have QPs or CM ids at once.
pub const MAX_PROCESSES: u8 = 254;
/// The open devices of a fabric that commands can reach. Twice the slots, since a device takes one
/// of those only with its first QP.
pub const MAX_OPEN_DEVICES: u32 = 512;
/// The devices of one process.
pub const MAX_DEVICES: usize = 32;

/// A key of the configuration file's `[limits]`.
pub struct Limit {
    /// The name that `ibv_devinfo -v` prints, for the limits that it shows.
    pub key: &'static str,
    /// The numbers that it takes, unless its value is of another kind.
    pub range: Option<RangeInclusive<u64>>,
    parse: fn(&mut Limits, &str) -> Option<()>,
    expected: &'static str,
}

macro_rules! limits {
    ($($(#[$doc:meta])* $key:ident: $type:ty = $min:literal ..= $max:expr,)*) => {
        /// What one device allows: the most that softverbs can do, or less, to imitate an adapter.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Limits {
            $($(#[$doc])* pub $key: $type,)*
            pub max_mtu: Mtu,
            pub atomics: bool,
            /// The bytes that may be registered, which are counted as Linux counts pinned pages.
            pub memlock: u64,
        }

        impl Default for Limits {
            fn default() -> Self {
                Self { $($key: $max,)* max_mtu: Mtu::B4096, atomics: true, memlock: u64::MAX }
            }
        }

        impl Limit {
            const COUNTS: &[Self] = &[$(Self {
                key: stringify!($key),
                range: Some($min..=$max as u64),
                parse: |limits, text| {
                    text.parse().ok().filter(|it| ($min..=$max).contains(it)).map(|it| limits.$key = it)
                },
                expected: "a number",
            },)*];
        }
    };
}

limits! {
    max_qp: u32 = 1..=MAX_QP,
    max_qp_wr: u32 = 1..=MAX_QP_WR,
    max_sge: u32 = 1..=MAX_SGE,
    /// The scatter/gather entries of an RDMA Read.
    max_sge_rd: u32 = 1..=MAX_SGE,
    max_inline_data: u32 = 0..=MAX_INLINE_DATA,
    /// The Reads and atomics that a QP serves at once.
    max_qp_rd_atom: u8 = 0..=MAX_READ_DEPTH,
    /// Those that it issues at once.
    max_qp_init_rd_atom: u8 = 0..=MAX_READ_DEPTH,
    max_cq: u32 = 1..=MAX_CQ,
    max_cqe: u32 = 1..=MAX_CQE,
    max_mr: u32 = 1..=MAX_MR,
    max_mw: u32 = 0..=MAX_MR,
    max_pd: u32 = 1..=MAX_PD,
    max_ah: u32 = 0..=MAX_AH,
    max_srq: u32 = 0..=MAX_SRQ,
    max_srq_wr: u32 = 0..=MAX_SRQ_WR,
    max_srq_sge: u32 = 0..=MAX_SGE,
    max_mcast_grp: u32 = 0..=MAX_MCAST_GROUPS,
    max_mcast_qp_attach: u32 = 0..=MAX_MCAST_QP_ATTACH,
    max_msg_sz: u32 = 1..=MAX_MESSAGE,
    max_mr_size: u64 = 1..=u64::MAX,
}

impl Limit {
    const OTHERS: &[Self] = &[
        Self {
            key: "max_mtu",
            range: None,
            parse: |limits, text| parse_mtu(text).map(|it| limits.max_mtu = it),
            expected: "256, 512, 1024, 2048 or 4096",
        },
        Self {
            key: "atomics",
            range: None,
            parse: |limits, text| parse_switch(text).ok().map(|it| limits.atomics = it),
            expected: "true or false",
        },
        Self {
            key: "memlock",
            range: None,
            parse: |limits, text| parse_size(text).map(|it| limits.memlock = it),
            expected: "a number of bytes, a size such as \"64 KiB\", or \"unlimited\"",
        },
    ];

    pub fn all() -> impl Iterator<Item = &'static Self> {
        Self::COUNTS.iter().chain(Self::OTHERS)
    }

    pub fn store(&self, limits: &mut Limits, text: &str) -> Result<(), String> {
        (self.parse)(limits, text).ok_or_else(|| match &self.range {
            Some(range) => {
                format!("expected {} from {} to {}", self.expected, range.start(), range.end())
            }
            None => format!("expected {}", self.expected),
        })
    }
}

fn parse_mtu(text: &str) -> Option<Mtu> {
    (1..).map_while(Mtu::from_code).find(|mtu| text.parse() == Ok(mtu.bytes()))
}

fn parse_size(text: &str) -> Option<u64> {
    if text.eq_ignore_ascii_case("unlimited") { Some(u64::MAX) } else { parse_bytes(text) }
}

impl Limits {
    /// Whether [`Self::check_request`] can refuse anything that a queue would take.
    pub fn restrict_requests(&self) -> bool {
        !self.atomics || self.max_sge_rd < self.max_sge || self.max_msg_sz < MAX_MESSAGE
    }

    #[cold]
    pub fn check_request(&self, request: &SendRequest<'_>) -> Result<(), PostError> {
        let (sges, len) = match request.data {
            Data::Registered(sges) => (sges.len(), sges.iter().map(|sge| u64::from(sge.len)).sum()),
            Data::Inline(parts) => (0, parts.iter().map(|part| part.len() as u64).sum()),
        };
        match request.operation {
            Operation::Atomic { .. } if !self.atomics => Err(PostError::NoAtomics),
            Operation::Read { .. } if sges > self.max_sge_rd as usize => {
                Err(PostError::TooManySges { given: sges, max: self.max_sge_rd })
            }
            // Beyond softverbs's own limit the request completes with an error, as it always does.
            _ if len > self.max_msg_sz.into() && len <= MAX_MESSAGE.into() => {
                Err(PostError::TooLong { given: len, max: self.max_msg_sz })
            }
            _ => Ok(()),
        }
    }

    pub fn check_modify(&self, attr: &QpAttr, mask: QpMask) -> Result<(), ModifyError> {
        let check = |attribute, value: u16, max: u16| {
            if mask.contains(attribute) && value > max {
                return Err(ModifyError::Range { attribute, value, max });
            }
            Ok(())
        };
        let (serves, issues) = (attr.max_dest_rd_atomic.into(), attr.max_rd_atomic.into());
        check(QpMask::MAX_DEST_RD_ATOMIC, serves, self.max_qp_rd_atom.into())?;
        check(QpMask::MAX_QP_RD_ATOMIC, issues, self.max_qp_init_rd_atom.into())?;
        check(QpMask::PATH_MTU, attr.path_mtu.bytes() as u16, self.max_mtu.bytes() as u16)
    }

    pub fn read_depths(&self) -> ReadDepths {
        ReadDepths { incoming: self.max_qp_rd_atom, outgoing: self.max_qp_init_rd_atom }
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_have_binary_units() {
        let sizes = ["65536", "64k", "64 KiB", "64KB"].map(parse_size);
        assert_eq!(sizes, [Some(65536); 4]);
        assert_eq!(parse_size("Unlimited"), Some(u64::MAX));
        assert_eq!(
            ["-1", "k", "1.5M", "99999999999999 G", "1 unlimited"].map(parse_size),
            [None; 5]
        );
    }
}
