//! An access that its key did not allow.

use std::fmt;

use softverbs_wire::Key;

use crate::verbs::{Access, KeyError, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyFault {
    pub error: KeyError,
    pub key: Key,
    pub addr: u64,
    pub len: u64,
    pub needs: Access,
    /// The first address and the length of the key's region, if it names one.
    pub region: Option<(u64, u64)>,
    /// The key named a region a short while ago.
    pub deregistered: bool,
    pub misuse: Option<KeyMisuse>,
}

/// What a refused key is known to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyMisuse {
    FreedWindow,
    UnboundWindow,
    /// A window has had it, or has yet to be given it.
    OtherBinding,
    LkeyAsRkey,
    RkeyAsLkey,
    /// With its bytes reversed it would be valid.
    ByteOrder,
}

impl KeyMisuse {
    pub(super) const ALL: [Self; 6] = {
        use KeyMisuse::*;
        [FreedWindow, UnboundWindow, OtherBinding, LkeyAsRkey, RkeyAsLkey, ByteOrder]
    };

    /// What follows the key in a message, and the fix.
    const fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::FreedWindow => (
                "whose window was freed",
                "call ibv_dealloc_mw only once the peer has finished with the window",
            ),
            Self::UnboundWindow => (
                "whose window is not bound, or was invalidated",
                "give the peer a window's rkey once the bind has completed, and invalidate it last",
            ),
            Self::OtherBinding => (
                "which is not the present key of its window",
                "each bind changes a window's rkey: use that of the latest bind that has completed",
            ),
            Self::LkeyAsRkey => (
                "which is the lkey of its region",
                "give the peer the region's rkey: on some adapters the two differ",
            ),
            Self::RkeyAsLkey => (
                "which is an rkey",
                "put the region's lkey in scatter/gather entries: on some adapters the two differ",
            ),
            Self::ByteOrder => (
                "which is a valid key with its bytes reversed",
                "convert the key's byte order at both ends or at neither",
            ),
        }
    }
}

impl KeyFault {
    pub const fn new(error: KeyError, place: &Place, len: u64) -> Self {
        let &Place { key, addr, needs, .. } = place;
        Self { error, key, addr, len, needs, region: None, deregistered: false, misuse: None }
    }

    /// Whether the key came in a peer's request.
    pub const fn is_remote(&self) -> bool {
        self.needs.intersects(Access::REMOTE)
    }

    pub(super) const fn fix(&self) -> &'static str {
        if let Some(misuse) = self.misuse {
            return misuse.words().1;
        }
        match self.error {
            KeyError::Unknown if self.deregistered => {
                "keep a region registered until all requests that use it have completed"
            }
            KeyError::Unknown if self.is_remote() => "use the rkey of the peer's region",
            KeyError::Unknown => "use the lkey of the region that holds the buffer",
            KeyError::Domain => "register the region in the protection domain of the QP",
            KeyError::Rights => "add the flag when registering the region or binding the window",
            KeyError::Bounds => "check the address and the length against what was registered",
            KeyError::Misaligned => "aim atomics at an address that is a multiple of 8",
            KeyError::Unmapped => "deregister a region before freeing its memory",
            KeyError::OtherQp => "use a window of type 2 only through the QP that bound it",
            KeyError::WindowState => "invalidate a window of type 2 before binding it again",
        }
    }

    fn access(&self) -> &'static str {
        match self.needs & Access::REMOTE {
            Access::REMOTE_WRITE => "Write",
            Access::REMOTE_READ => "Read",
            Access::REMOTE_ATOMIC => "atomic",
            _ if self.is_remote() => "FLUSH",
            _ => "buffer",
        }
    }

    fn fmt_bounds(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, addr, len, .. } = *self;
        let Some((start, size)) = self.region else {
            return write!(f, "lies outside window {key}");
        };
        if addr < start {
            write!(f, "starts {} B before region {key}", start - addr)?;
        } else {
            let past = (addr - start).saturating_add(len).saturating_sub(size);
            write!(f, "ends {past} B past region {key}")?;
        }
        write!(f, " of {size} B at {start:#x}")
    }
}

impl fmt::Display for KeyFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, addr, len, needs, .. } = *self;
        // Invalidation names a key and no memory.
        if len == 0 {
            f.write_str("the request ")?;
        } else {
            write!(f, "{} of {len} B at {addr:#x} ", self.access())?;
        }
        let name = if self.is_remote() { "rkey" } else { "lkey" };
        if let Some(misuse) = self.misuse {
            return write!(f, "has {name} {key}, {}", misuse.words().0);
        }
        match self.error {
            KeyError::Unknown if self.deregistered => {
                write!(f, "has {name} {key}, whose region was deregistered")
            }
            KeyError::Unknown => {
                write!(f, "has {name} {key}, which names no region or bound window")
            }
            KeyError::Domain => write!(f, "uses region {key} of another protection domain"),
            KeyError::Rights => write!(f, "needs {needs}, which region {key} lacks"),
            KeyError::Bounds => self.fmt_bounds(f),
            KeyError::Misaligned => f.write_str("is not aligned to 8 bytes"),
            KeyError::Unmapped => write!(f, "lies in region {key}, whose memory was unmapped"),
            KeyError::OtherQp => write!(f, "uses window {key}, which is bound through another QP"),
            KeyError::WindowState => write!(f, "does not suit the type or state of window {key}"),
        }
    }
}
