//! The management datagram that carries a message (IBTA 13.4.2).

use std::fmt;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::field::Field;
use super::vendor::VendorMessage;
use super::{Apr, CommId, Drep, Dreq, Error, Lap, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq};

const BASE_VERSION: u8 = 1;
const CLASS: u8 = 0x07;
const CLASS_VERSION: u8 = 2;
const METHOD_SEND: u8 = 0x03;
const DATA_LEN: usize = 232;

/// The first of the classes that the specification leaves to vendors (IBTA 13.4.4).
const VENDOR_CLASS: u8 = 0x09;

/// A management datagram as it is on the wire.
#[derive(Clone, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Mad {
    base_version: u8,
    class: u8,
    class_version: u8,
    method: u8,
    status: U16,
    class_specific: U16,
    transaction_id: U64,
    attribute_id: U16,
    reserved: U16,
    attribute_modifier: U32,
    data: [u8; DATA_LEN],
}

impl Mad {
    pub const LEN: usize = size_of::<Self>();

    pub fn new(transaction_id: u64, message: impl Into<Message>) -> Self {
        let mut mad = Self {
            base_version: BASE_VERSION,
            class: CLASS,
            class_version: CLASS_VERSION,
            method: METHOD_SEND,
            transaction_id: transaction_id.into(),
            ..Self::new_zeroed()
        };
        mad.attribute_id = message.into().write(&mut mad.data).into();
        mad
    }

    pub fn of_vendor(transaction_id: u64, message: &VendorMessage) -> Self {
        let mut data = [0; DATA_LEN];
        message.write(&mut data);
        Self {
            base_version: BASE_VERSION,
            class: VENDOR_CLASS,
            class_version: 1,
            method: METHOD_SEND,
            transaction_id: transaction_id.into(),
            data,
            ..Self::new_zeroed()
        }
    }

    pub fn vendor_message(&self) -> Option<VendorMessage> {
        VendorMessage::read(&self.data).filter(|_| self.class == VENDOR_CLASS)
    }

    /// Checks only the length: [`Self::message`] checks the rest.
    pub fn parse(bytes: &[u8]) -> Result<&Self, Error> {
        Self::ref_from_bytes(bytes).or(Err(Error::Length(bytes.len())))
    }

    pub fn bytes(&self) -> &[u8; Self::LEN] {
        zerocopy::transmute_ref!(self)
    }

    pub fn message(&self) -> Result<Message, Error> {
        if self.class != CLASS {
            return Err(Error::Class(self.class));
        }
        if (self.base_version, self.class_version) != (BASE_VERSION, CLASS_VERSION) {
            return Err(Error::Version { base: self.base_version, class: self.class_version });
        }
        if self.method != METHOD_SEND {
            return Err(Error::Method(self.method));
        }
        Message::read(self.attribute_id.get(), &self.data)
    }

    /// The id that every message begins with: its sender's, or that of a SIDR request.
    pub fn sender(&self) -> CommId {
        Field::read(&self.data, 0, 32)
    }

    /// The id that follows it in all but a REQ and SIDR's messages: the receiver's.
    pub fn receiver(&self) -> CommId {
        Field::read(&self.data, 32, 32)
    }

    pub fn transaction_id(&self) -> u64 {
        self.transaction_id.get()
    }

    /// In a REQ, REP or SIDR_REP: the options of enhanced connection establishment (ECE).
    pub fn attribute_modifier(&self) -> u32 {
        self.attribute_modifier.get()
    }

    #[must_use]
    pub fn with_attribute_modifier(self, modifier: u32) -> Self {
        Self { attribute_modifier: modifier.into(), ..self }
    }
}

impl fmt::Debug for Mad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mad({:#x}, {:?})", self.transaction_id(), self.message())
    }
}

macro_rules! messages {
    ($($name:ident = $attribute_id:literal, $text:literal;)*) => {
        /// Any CM message.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $($name($name),)*
        }

        $(impl From<$name> for Message {
            fn from(message: $name) -> Self {
                Self::$name(message)
            }
        })*

        impl Message {
            /// The specification's abbreviation, such as `REQ`.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $text,)*
                }
            }

            fn read(attribute_id: u16, data: &[u8; DATA_LEN]) -> Result<Self, Error> {
                match attribute_id {
                    $($attribute_id => Ok(Self::$name(Field::read(data, 0, DATA_LEN * 8))),)*
                    other => Err(Error::Attribute(other)),
                }
            }

            /// Returns the attribute id.
            fn write(&self, data: &mut [u8; DATA_LEN]) -> u16 {
                match self {
                    $(Self::$name(message) => {
                        message.write(data, 0, DATA_LEN * 8);
                        $attribute_id
                    })*
                }
            }
        }
    };
}

messages! {
    Req = 0x10, "REQ";
    Mra = 0x11, "MRA";
    Rej = 0x12, "REJ";
    Rep = 0x13, "REP";
    Rtu = 0x14, "RTU";
    Dreq = 0x15, "DREQ";
    Drep = 0x16, "DREP";
    SidrReq = 0x17, "SIDR_REQ";
    SidrRep = 0x18, "SIDR_REP";
    Lap = 0x19, "LAP";
    Apr = 0x1a, "APR";
}
