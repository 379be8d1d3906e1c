//! What peers may do to memory, and how they name it.

use std::ops::BitOr;

use softverbs_engine::verbs::Access;

/// What peers may do to memory. Combine rights with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteAccess(u32);

impl RemoteAccess {
    /// Nothing, except through a [`MemoryWindow`](crate::MemoryWindow).
    pub const NONE: Self = Self(0);
    /// RDMA Read.
    pub const READ: Self = Self(Access::REMOTE_READ.bits());
    /// RDMA Write.
    pub const WRITE: Self = Self(Access::REMOTE_WRITE.bits());
    /// Fetch-and-add and compare-and-swap.
    pub const ATOMIC: Self = Self(Access::REMOTE_ATOMIC.bits());
    /// Reads, Writes and atomics.
    pub const ALL: Self = Self(Self::READ.0 | Self::WRITE.0 | Self::ATOMIC.0);

    /// Whether this has every right of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) fn rights(self) -> Access {
        Access::from_bits_retain(self.0)
    }

    pub(crate) fn with_local_write(self) -> Access {
        self.rights() | Access::LOCAL_WRITE
    }
}

impl BitOr for RemoteAccess {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A range of a peer's memory, with the key that opens it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    address: u64,
    len: u64,
    key: u32,
}

impl RemoteRegion {
    /// From the three numbers by which any verbs program describes a region.
    pub const fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key }
    }

    /// The address of its first byte, as the peer registered it.
    pub const fn address(self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    pub const fn len(self) -> u64 {
        self.len
    }

    /// Whether its length is zero.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Its R_Key.
    pub const fn key(self) -> u32 {
        self.key
    }

    /// The `len` bytes at `offset`, or `None` if they do not all lie inside.
    pub fn slice(self, offset: u64, len: u64) -> Option<Self> {
        let address = self.address.checked_add(offset)?;
        (offset.checked_add(len)? <= self.len).then_some(Self { address, len, ..self })
    }

    /// The address, length and key, each big-endian, for sending to a peer.
    pub fn to_bytes(self) -> [u8; 20] {
        let mut bytes = [0; 20];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// The reverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 20]) -> Self {
        let number = |part: &[u8]| part.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        Self::new(number(&bytes[..8]), number(&bytes[8..16]), number(&bytes[16..]) as u32)
    }
}
