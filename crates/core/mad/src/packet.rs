//! A MAD with the fields of its packet's headers, and the form in which hosts exchange the two.

use crate::field::{record, tables};
use crate::layer::GlobalRoute;
use crate::mad::Mad;

/// "SVM" and a version.
const MAGIC: u32 = 0x5356_4d01;

tables! {
    prefix {
        MAGIC: 32, SLID: 16, DLID: 16, P_KEY: 16, SL: 4, SOURCE_QP: 1, DESTINATION_QP: 1, HAS_GRH: 6,
        FLOW_LABEL: 20, TRAFFIC_CLASS: 8, HOP_LIMIT: 8, SGID: 128,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub slid: u16,
    pub dlid: u16,
    pub pkey: u16,
    pub sl: u8,
    /// Each is 0 or 1.
    pub source_qp: u8,
    pub destination_qp: u8,
    /// It has the sender's GID.
    pub global: Option<GlobalRoute>,
    pub mad: Mad,
}

impl Packet {
    /// QP 0 takes SMPs, and QP 1 all other classes.
    pub fn suits_its_qp(&self) -> bool {
        self.mad.class().is_subnet_management() == (self.destination_qp == 0)
    }

    /// The packet that takes `mad` back to the sender of this one, from the port with `gid` and `pkey`.
    #[must_use]
    pub fn reversed(&self, mad: Mad, gid: u128, pkey: u16) -> Self {
        Self {
            slid: self.dlid,
            dlid: self.slid,
            pkey,
            sl: self.sl,
            source_qp: self.destination_qp,
            destination_qp: self.source_qp,
            global: self.global.map(|route| GlobalRoute { gid, ..route }),
            mad,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let route = self.global.unwrap_or_default();
        let mut bytes = record!(prefix {
            MAGIC: MAGIC,
            SLID: self.slid,
            DLID: self.dlid,
            P_KEY: self.pkey,
            SL: self.sl,
            SOURCE_QP: self.source_qp,
            DESTINATION_QP: self.destination_qp,
            HAS_GRH: self.global.is_some(),
            FLOW_LABEL: route.flow_label,
            TRAFFIC_CLASS: route.traffic_class,
            HOP_LIMIT: route.hop_limit,
            SGID: route.gid,
        });
        bytes.extend(self.mad.0);
        bytes
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (fields, mad) = bytes.split_at_checked(prefix::LEN)?;
        let mad = Mad(mad.try_into().ok().filter(|_| prefix::MAGIC.get(fields) == MAGIC.into())?);
        let route = GlobalRoute {
            gid: prefix::SGID.get(fields),
            hop_limit: prefix::HOP_LIMIT.get(fields) as u8,
            traffic_class: prefix::TRAFFIC_CLASS.get(fields) as u8,
            flow_label: prefix::FLOW_LABEL.get(fields) as u32,
        };
        Some(Self {
            slid: prefix::SLID.get(fields) as u16,
            dlid: prefix::DLID.get(fields) as u16,
            pkey: prefix::P_KEY.get(fields) as u16,
            sl: prefix::SL.get(fields) as u8,
            source_qp: prefix::SOURCE_QP.get(fields) as u8,
            destination_qp: prefix::DESTINATION_QP.get(fields) as u8,
            global: (prefix::HAS_GRH.get(fields) != 0).then_some(route),
            mad,
        })
    }
}
