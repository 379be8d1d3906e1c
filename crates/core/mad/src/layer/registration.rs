//! Which requests an agent takes.

use crate::attributes::vendor;
use crate::mad::{Class, Mad, Method};

/// Linux has tables for the classes and the versions below these.
const CLASS_LIMIT: u8 = 0x50;
const VERSION_LIMIT: u8 = 0x83;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registration {
    /// 0 or 1.
    pub qpn: u8,
    /// An agent of class 0 gets only responses.
    pub class: u8,
    pub class_version: u8,
    /// A bit for each method of request.
    pub methods: u128,
    pub oui: u32,
    pub rmpp_version: u8,
    /// The agent sends and receives RMPP's segments itself.
    pub does_own_rmpp: bool,
}

impl Registration {
    /// What Linux's connection manager holds on every port.
    pub(super) const CONNECTION_MANAGER: Self = Self {
        qpn: 1,
        class: Class::CONNECTION.0,
        class_version: 2,
        methods: 1 << Method::SEND.0,
        oui: 0,
        rmpp_version: 0,
        does_own_rmpp: false,
    };

    /// What Linux would refuse it for.
    pub(super) fn mistake(&self) -> Option<&'static str> {
        let class = Class(self.class);
        Some(match self.class {
            _ if self.qpn > 1 => "an agent uses QP 0 or QP 1",
            _ if self.rmpp_version > 1 => "RMPP has only version 1",
            0 if self.does_own_rmpp => "an agent that does its own RMPP needs a class",
            0 => return None,
            CLASS_LIMIT.. if class != Class::DIRECTED => "there is no such class",
            _ if self.class_version >= VERSION_LIMIT => "the class's version is too high",
            _ if class.has_oui() && !(1..1 << 24).contains(&self.oui) => "the class needs an OUI",
            _ if self.rmpp_version != 0 && class.rmpp_header_len().is_none() => {
                "the class has no RMPP"
            }
            _ if class.is_subnet_management() != (self.qpn == 0) => {
                "subnet management uses QP 0, and all other classes QP 1"
            }
            _ => return None,
        })
    }

    /// Whether the layer cuts and joins its messages.
    pub(super) fn has_rmpp(&self) -> bool {
        self.rmpp_version != 0 && !self.does_own_rmpp
    }

    fn is_for(&self, class: Class, version: u8, oui: u32) -> bool {
        self.class != 0
            && (self.class, self.class_version) == (class.0, version)
            && (!class.has_oui() || self.oui == oui)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.is_for(Class(other.class), other.class_version, other.oui)
            && self.methods & other.methods != 0
    }

    pub(super) fn takes(&self, request: &Mad) -> bool {
        let oui = vendor::OUI.get(&request.0) as u32;
        self.is_for(request.class(), request.class_version(), oui)
            && self.methods >> (request.method().0 & !Method::RESPONSE_BIT) & 1 != 0
    }
}
