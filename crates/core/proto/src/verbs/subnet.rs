//! A QP's place in its subnet: its partition, and the LIDs of its path.

use softverbs_wire::Lid;
use softverbs_wire::infiniband::{Lrh, pkeys_match};
use softverbs_wire::roce::DEFAULT_PKEY;

use super::{Core, Host, Origin};

/// What the attributes come to on the QP's device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Membership {
    pkey: u16,
    /// The bits of a LID that choose a path. `None` where there are no LIDs.
    path_mask: Option<u8>,
    /// That of the latest packet.
    pub origin: Origin,
}

impl Default for Membership {
    fn default() -> Self {
        Self { pkey: DEFAULT_PKEY, path_mask: None, origin: Origin::default() }
    }
}

impl Core {
    /// The path or the P_Key index may have changed.
    pub(super) fn follow_attributes(&mut self, host: &impl Host) {
        let (address, pkey_index) = (self.attr.address, self.attr.pkey_index);
        let path_mask = host.lmc().map(|lmc| (1 << lmc) - 1);
        let origin = path_mask.map_or_else(Origin::default, |mask| Origin {
            slid: Lid(address.dlid),
            pkey_index,
            sl: self.membership.origin.sl,
            dlid_path_bits: address.src_path_bits & mask,
        });
        self.membership = Membership { pkey: host.pkey(pkey_index), path_mask, origin };
    }

    #[inline]
    pub const fn is_on_infiniband(&self) -> bool {
        self.membership.path_mask.is_some()
    }

    #[inline]
    pub const fn pkey(&self) -> u16 {
        self.membership.pkey
    }

    #[inline]
    pub const fn admits_pkey(&self, pkey: u16) -> bool {
        pkeys_match(self.pkey(), pkey)
    }

    /// The next receives complete with what this header says.
    #[inline]
    pub fn note_lrh(&mut self, lrh: &Lrh) {
        if let Membership { path_mask: Some(mask), origin, .. } = &mut self.membership {
            (origin.slid, origin.sl) = (lrh.source, lrh.service_level);
            let is_to_port = lrh.destination.is_unicast();
            origin.dlid_path_bits = if is_to_port { lrh.destination.0 as u8 & *mask } else { 0 };
        }
    }

    /// Like [`Self::note_lrh`], for a link that leaves the LIDs to the connection.
    #[inline]
    pub fn note_service_level(&mut self, sl: u8) {
        self.membership.origin.sl = if self.is_on_infiniband() { sl } else { 0 };
    }
}
