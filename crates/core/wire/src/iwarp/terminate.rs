//! The Terminate message, which ends a stream and says why (RFC 5040 4.8).

use std::fmt;

use super::{Header, Opcode, ReadRequest};

const HAS_LENGTH: u8 = 0x80;
const HAS_DDP_HEADER: u8 = 0x40;
const HAS_READ_HEADER: u8 = 0x20;

/// The layer that found an error, the error's type in that layer, and its code in that type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause {
    pub layer: u8,
    pub kind: u8,
    pub code: u8,
}

macro_rules! causes {
    ($($name:ident = ($layer:literal, $kind:literal, $code:literal) $text:literal,)*) => {
        impl Cause {
            $(#[doc = $text]
            pub const $name: Self = Self { layer: $layer, kind: $kind, code: $code };)*

            fn text(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                    _ => "unspecified error",
                }
            }
        }
    };
}

causes! {
    RDMAP_CATASTROPHIC = (0, 0, 0) "local RDMAP error",
    STAG = (0, 1, 0) "invalid STag",
    BOUNDS = (0, 1, 1) "range outside the region",
    RIGHTS = (0, 1, 2) "the region lacks the right",
    DOMAIN = (0, 1, 3) "STag of another protection domain",
    WRAP = (0, 1, 4) "tagged offset wraps",
    CANNOT_INVALIDATE = (0, 1, 9) "the STag cannot be invalidated",
    RDMAP_VERSION = (0, 2, 5) "invalid RDMAP version",
    OPCODE = (0, 2, 6) "unexpected opcode",
    STREAM_CATASTROPHIC = (0, 2, 7) "invalid RDMAP message",
    DDP_CATASTROPHIC = (1, 0, 0) "the segment cannot be processed",
    TAGGED_STAG = (1, 1, 0) "invalid STag in a tagged segment",
    TAGGED_BOUNDS = (1, 1, 1) "tagged segment outside the region",
    TAGGED_DOMAIN = (1, 1, 2) "tagged segment for another protection domain",
    TAGGED_WRAP = (1, 1, 3) "the offset of a tagged segment wraps",
    TAGGED_VERSION = (1, 1, 4) "invalid DDP version in a tagged segment",
    QUEUE = (1, 2, 1) "invalid queue number",
    NO_BUFFER = (1, 2, 2) "no receive is posted, or too many Reads are outstanding",
    MSN = (1, 2, 3) "message out of sequence",
    OFFSET = (1, 2, 4) "invalid message offset",
    TOO_LONG = (1, 2, 5) "message longer than the receive",
    UNTAGGED_VERSION = (1, 2, 6) "invalid DDP version in an untagged segment",
    CRC = (2, 0, 2) "wrong CRC",
    MARKER_OR_LENGTH = (2, 0, 3) "wrong marker or FPDU length",
    INSUFFICIENT_IRD = (2, 0, 6) "the peer would issue more Reads than can be served",
    NO_MATCHING_RTR = (2, 0, 7) "no matching ready-to-receive message",
}

impl Cause {
    /// Whether a key did not allow an access.
    pub const fn is_protection(self) -> bool {
        matches!((self.layer, self.kind, self.code), (0, 1, _) | (1, 1, 0..=3))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (layer {}, type {}, code {})", self.text(), self.layer, self.kind, self.code)
    }
}

/// A Terminate that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminate {
    pub cause: Cause,
    /// The header of the segment at fault, if it is attached and makes sense.
    pub culprit: Option<Header>,
}

impl Terminate {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&[mut class, code, mut flags, _], attached) = payload.split_first_chunk()?;
        // Linux's siw lays out the fields of each byte from the other end.
        if (1..=7).contains(&flags) {
            (class, flags) = (class.rotate_left(4), flags.reverse_bits());
        }
        let header = attached.get(2..).filter(|_| flags & HAS_DDP_HEADER != 0);
        Some(Self {
            cause: Cause { layer: class >> 4, kind: class & 15, code },
            culprit: header.and_then(|bytes| Some(Header::parse(bytes).ok()?.0)),
        })
    }

    /// The payload of a Terminate. `culprit` is the segment at fault, or empty if there is none.
    pub fn payload(cause: Cause, culprit: &[u8]) -> Vec<u8> {
        let mut payload = vec![cause.layer << 4 | cause.kind, cause.code, 0, 0];
        if let Some(header) = Header::bytes_in(culprit) {
            payload[2] = HAS_LENGTH | HAS_DDP_HEADER;
            payload.extend((culprit.len() as u16).to_be_bytes());
            payload.extend(header);
        }
        if let Ok((Header { opcode: Opcode::ReadRequest, .. }, request)) = Header::parse(culprit)
            && cause.layer == 0
            && ReadRequest::parse(request).is_some()
        {
            payload[2] |= HAS_READ_HEADER;
            payload.extend(request);
        }
        payload
    }
}
