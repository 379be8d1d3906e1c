//! Keys, and what they let a request do.

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::Key;
use softverbs_wire::roce::{AtomicOp, Feth};

use super::KeyChange;

bitflags::bitflags! {
    /// Rights to a region, or operations that a QP serves. Reading locally needs none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        /// The region's pages need not be mapped until they are used.
        const ON_DEMAND = 1 << 6;
        const FLUSH_GLOBAL = 1 << 8;
        const FLUSH_PERSISTENT = 1 << 9;
    }
}

impl Access {
    /// The rights that only a peer's requests need.
    pub const REMOTE: Self = Self::REMOTE_READ.union(Self::CHANGING).union(Self::FLUSH);
    /// The remote rights that need local write access behind them.
    pub const CHANGING: Self = Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC);
    const FLUSH: Self = Self::FLUSH_GLOBAL.union(Self::FLUSH_PERSISTENT);

    /// What a FLUSH needs, of the QP and of the region.
    pub fn to_flush(feth: Feth) -> Self {
        let mut needs = Self::empty();
        needs.set(Self::FLUSH_GLOBAL, feth.global);
        needs.set(Self::FLUSH_PERSISTENT, feth.persistent);
        needs
    }
}

/// A protection domain, unique in its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PdId(pub u32);

/// An address under a key, with the rights that the access needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub pd: PdId,
    pub key: Key,
    pub addr: u64,
    pub needs: Access,
}

/// Why a key does not allow an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("no region has this key")]
    Unknown,
    #[error("the region is in another protection domain")]
    Domain,
    #[error("the region lacks the right")]
    Rights,
    #[error("the range lies outside the region")]
    Bounds,
    #[error("the word is not aligned in the region's memory")]
    Misaligned,
    #[error("the region's memory is no longer mapped")]
    Unmapped,
    #[error("the window is bound through another QP")]
    OtherQp,
    #[error("the window's type or state does not allow the change")]
    WindowState,
}

/// What a key stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub pd: PdId,
    pub access: Access,
    /// The address by which requests name the first byte.
    pub iova: u64,
    pub len: u64,
}

impl Region {
    /// The offset in the region of `len` bytes at `place`, if the access is allowed.
    #[inline]
    pub fn locate(&self, place: &Place, len: u64) -> Result<u64, KeyError> {
        if place.pd != self.pd {
            return Err(KeyError::Domain);
        }
        if !self.access.contains(place.needs) {
            return Err(KeyError::Rights);
        }
        let offset = place.addr.checked_sub(self.iova).ok_or(KeyError::Bounds)?;
        match self.len.checked_sub(offset) {
            Some(room) if len <= room => Ok(offset),
            _ => Err(KeyError::Bounds),
        }
    }
}

/// Registered memory. Every call checks its key anew.
pub trait Memory {
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError>;

    fn read(&self, place: &Place, into: VolatileSliceMut<'_>) -> Result<(), KeyError>;

    /// Splits no aligned word, and stores the last one last: programs poll on it.
    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError>;

    /// Returns the word's old value.
    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError>;

    /// Whether the access is allowed, and is to memory that ends with its process.
    fn is_private(&self, _place: &Place, _len: u64) -> bool {
        false
    }

    /// Ends a key's life at the request of a peer, if the key is of a kind that allows it.
    fn invalidate(&self, _pd: PdId, _key: Key) -> Result<(), KeyError> {
        Err(KeyError::Rights)
    }

    /// Binds or invalidates a window at the program's request.
    fn change_key(&self, _pd: PdId, _change: &KeyChange) -> Result<(), KeyError> {
        Err(KeyError::Unknown)
    }
}
