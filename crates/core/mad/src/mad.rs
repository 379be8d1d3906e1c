//! One management datagram, and the values of its header.

use crate::attributes::{directed, header, rmpp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(pub u8);

impl Class {
    pub const SUBNET: Self = Self(0x01);
    pub const ADMINISTRATION: Self = Self(0x03);
    pub const PERFORMANCE: Self = Self(0x04);
    pub const BASEBOARD: Self = Self(0x05);
    pub const CONNECTION: Self = Self(0x07);
    pub const DIRECTED: Self = Self(0x81);

    /// Whether its MADs are SMPs, which use QP 0.
    pub fn is_subnet_management(self) -> bool {
        self == Self::SUBNET || self == Self::DIRECTED
    }

    /// Whether its agents are told apart by a vendor's OUI.
    pub fn has_oui(self) -> bool {
        (0x30..=0x4f).contains(&self.0)
    }

    /// The length of the headers that each segment repeats, for a class that has RMPP.
    pub fn rmpp_header_len(self) -> Option<usize> {
        match self.0 {
            0x03 => Some(56),
            // Device management, device administration and boot information.
            0x06 | 0x10 | 0x12 => Some(64),
            _ => self.has_oui().then_some(40),
        }
    }

    /// The version that the built-in agents speak.
    pub fn version(self) -> u8 {
        if self == Self::ADMINISTRATION { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method(pub u8);

impl Method {
    pub const GET: Self = Self(0x01);
    pub const SET: Self = Self(0x02);
    pub const SEND: Self = Self(0x03);
    pub const TRAP: Self = Self(0x05);
    pub const TRAP_REPRESS: Self = Self(0x07);
    pub const GET_TABLE: Self = Self(0x12);
    pub const GET_TRACE_TABLE: Self = Self(0x13);
    pub const DELETE: Self = Self(0x15);
    pub const GET_RESPONSE: Self = Self(0x81);
    pub(crate) const RESPONSE_BIT: u8 = 0x80;

    fn of_response(self) -> Self {
        match self {
            Self::SET => Self::GET_RESPONSE,
            Self::TRAP => Self::TRAP_REPRESS,
            Self::GET_TRACE_TABLE => Self::GET_TABLE.of_response(),
            _ => Self(self.0 | Self::RESPONSE_BIT),
        }
    }
}

/// The common values (IBTA 13.4.7), and those of subnet administration (IBTA 15.2.1.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u16);

impl Status {
    pub const OK: Self = Self(0);
    pub const BUSY: Self = Self(0x01);
    pub const BAD_VERSION: Self = Self(0x04);
    pub const BAD_METHOD: Self = Self(0x08);
    /// The method does not go with the attribute, or the attribute is unknown.
    pub const BAD_ATTRIBUTE: Self = Self(0x0c);
    /// A field of the attribute or its modifier has a value that is not allowed.
    pub const BAD_VALUE: Self = Self(0x1c);

    pub const NO_RESOURCES: Self = Self(0x100);
    pub const INVALID_REQUEST: Self = Self(0x200);
    pub const NO_RECORDS: Self = Self(0x300);
    pub const TOO_MANY_RECORDS: Self = Self(0x400);
    pub const INVALID_GID: Self = Self(0x500);
    pub const INSUFFICIENT_COMPONENTS: Self = Self(0x600);

    /// Whether the agent does not know this kind of request at all.
    pub fn is_unsupported(self) -> bool {
        matches!(self, Self::BAD_VERSION | Self::BAD_METHOD | Self::BAD_ATTRIBUTE)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad(pub [u8; Self::LEN]);

impl Mad {
    pub const LEN: usize = 256;
    pub const BASE_VERSION: u8 = 1;

    /// Takes what fits, and fills up with zeros.
    pub fn padded(bytes: &[u8]) -> Self {
        let (mut mad, len) = ([0; Self::LEN], bytes.len().min(Self::LEN));
        mad[..len].copy_from_slice(&bytes[..len]);
        Self(mad)
    }

    pub fn request(class: Class, method: Method, attribute: u16, modifier: u32) -> Self {
        let mut mad = Self::padded(&[Self::BASE_VERSION, class.0, class.version(), method.0]);
        header::ATTRIBUTE.set(&mut mad.0, attribute);
        header::MODIFIER.set(&mut mad.0, modifier);
        mad
    }

    pub fn base_version(&self) -> u8 {
        self.0[0]
    }

    pub fn class(&self) -> Class {
        Class(self.0[1])
    }

    pub fn class_version(&self) -> u8 {
        self.0[2]
    }

    pub fn method(&self) -> Method {
        Method(self.0[3])
    }

    pub fn status(&self) -> Status {
        let field = if self.class() == Class::DIRECTED { directed::STATUS } else { header::STATUS };
        Status(field.get(&self.0) as u16)
    }

    pub fn transaction(&self) -> u64 {
        u64::from_be_bytes(self.0.as_chunks().0[1])
    }

    pub fn attribute(&self) -> u16 {
        header::ATTRIBUTE.get(&self.0) as u16
    }

    pub fn modifier(&self) -> u32 {
        header::MODIFIER.get(&self.0) as u32
    }

    /// Baseboard management marks a response in the modifier (IBTA 16.2.3.1).
    pub fn is_response(&self) -> bool {
        self.method().0 & Method::RESPONSE_BIT != 0
            || self.method() == Method::TRAP_REPRESS
            || self.class() == Class::BASEBOARD && self.modifier() & 1 != 0
    }

    pub fn is_rmpp_active(&self) -> bool {
        self.class().rmpp_header_len().is_some() && rmpp::IS_ACTIVE.get(&self.0) != 0
    }

    fn data_range(&self) -> std::ops::Range<usize> {
        match self.class() {
            Class::SUBNET | Class::DIRECTED => 64..128,
            Class::PERFORMANCE => 64..Self::LEN,
            class => class.rmpp_header_len().unwrap_or(header::LEN)..Self::LEN,
        }
    }

    /// The attribute.
    pub fn data(&self) -> &[u8] {
        &self.0[self.data_range()]
    }

    /// The rest of the attribute becomes zero.
    #[must_use]
    pub fn with_data(mut self, data: &[u8]) -> Self {
        let range = self.data_range();
        self.0[range.clone()].copy_from_slice(&Self::padded(data).0[..range.len()]);
        self
    }

    /// A copy that answers this request.
    #[must_use]
    pub fn response(&self, status: Status) -> Self {
        let mut response = self.clone();
        response.0[3] = self.method().of_response().0;
        header::STATUS.set(&mut response.0, status.0);
        if self.class() == Class::DIRECTED {
            directed::IS_RETURNING.set(&mut response.0, true);
        } else if self.class().rmpp_header_len().is_some() {
            response.0[header::LEN..rmpp::LEN].fill(0);
        }
        response
    }
}
