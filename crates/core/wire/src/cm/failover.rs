//! softverbs' extension of LAP and APR, by which two ends find each other's other ports. It lies
//! in their private data, which no rdma_cm program can see. docs/migration.md describes its use.

use super::Padded;
use crate::Gid;

const SIGNATURE: [u8; 7] = *b"SVFAIL1";

/// The addresses that the sender has besides the connection's first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spares(pub Vec<Gid>);

impl Spares {
    /// As many as an APR has room for. Further ones are left out.
    pub const MAX: usize = 8;

    /// The signature, a count in one byte, and that many GIDs.
    pub fn encode<const N: usize>(&self) -> Padded<N> {
        const { assert!(N > SIGNATURE.len() + Self::MAX * size_of::<Gid>()) };
        let gids = &self.0[..self.0.len().min(Self::MAX)];
        let head = SIGNATURE.into_iter().chain([gids.len() as u8]);
        let mut bytes = head.chain(gids.iter().flat_map(|gid| gid.0));
        Padded(std::array::from_fn(|_| bytes.next().unwrap_or(0)))
    }

    /// `None` if the message is a plain one.
    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let (&count, rest) = private_data.strip_prefix(&SIGNATURE)?.split_first()?;
        let gids = rest.as_chunks().0.get(..count.into()).filter(|gids| gids.len() <= Self::MAX)?;
        Some(Self(gids.iter().copied().map(Gid).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_fixed_and_a_wrong_count_is_refused() {
        let spares = Spares(vec![Gid([7; 16]), Gid([9; 16])]);
        let mut bytes = spares.encode::<148>();
        assert_eq!(bytes[..41], [&b"SVFAIL1\x02"[..], &[7; 16], &[9; 16], &[0]].concat());
        assert_eq!(Spares::parse(&bytes), Some(spares));
        bytes.0[7] = 9;
        assert_eq!(Spares::parse(&bytes), None);
        assert_eq!(Spares::parse(&[0; 148]), None);
    }
}
