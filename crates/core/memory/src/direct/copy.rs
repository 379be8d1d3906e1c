//! What a direct access copies.

use softverbs_proto::ib::Shortcut;
use softverbs_proto::verbs::{Access, Buffers, Remote};

/// Bytes to be copied to or from a peer.
#[derive(Clone, Copy)]
pub struct DirectCopy<'a> {
    pub writes: bool,
    pub local: Buffers<'a>,
    pub local_needs: Access,
    pub remote: Remote,
    pub remote_needs: Access,
    pub len: u32,
    /// Its last word must be stored last.
    pub ends_write: bool,
}

impl<'a> From<&Shortcut<'a>> for DirectCopy<'a> {
    #[inline(always)]
    fn from(&Shortcut { writes, local, remote, len, .. }: &Shortcut<'a>) -> Self {
        let (local_needs, remote_needs) = if writes {
            (Access::empty(), Access::REMOTE_WRITE)
        } else {
            (Access::LOCAL_WRITE, Access::REMOTE_READ)
        };
        Self { writes, local, local_needs, remote, remote_needs, len, ends_write: writes }
    }
}

impl DirectCopy<'_> {
    /// The rights that the peer's QP must give too.
    #[inline]
    pub(super) fn qp_needs(&self) -> Access {
        self.remote_needs.difference(Access::LOCAL_WRITE)
    }

    /// Whether it is part of a Write or a Read, whose words a program may be watching.
    #[inline]
    pub(super) fn is_one_sided(&self) -> bool {
        (self.local_needs | self.remote_needs)
            .intersects(Access::REMOTE_WRITE | Access::REMOTE_READ)
    }
}
