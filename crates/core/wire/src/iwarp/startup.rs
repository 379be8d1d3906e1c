//! The MPA request and reply (RFC 5044 7.1), with the enhanced words of RFC 6581.

const KEY: usize = 16;
const HEADER: usize = 20;
const WORDS: usize = 4;
/// The limit includes the enhanced words.
pub const MAX_PRIVATE_DATA: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;
const PEER_TO_PEER: u32 = 0x8000_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request,
    Reply,
}

impl Kind {
    const fn key(self) -> &'static [u8; KEY] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

bitflags::bitflags! {
    /// The empty messages that can serve as "ready to receive", in our order of preference.
    /// The values are their bits in the enhanced words.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Rtr: u32 {
        const WRITE = 0x8000;
        const READ = 0x4000;
        const SEND = 0x4000_0000;
    }
}

/// What RFC 6581 puts before the private data. The depths are those of the frame's sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    pub peer_to_peer: bool,
    pub rtr: Rtr,
    pub ird: u16,
    pub ord: u16,
}

impl Enhanced {
    /// A depth that the programs agree on by themselves.
    pub const UNNEGOTIATED: u16 = 0x3fff;

    fn from_words(words: u32) -> Self {
        Self {
            peer_to_peer: words & PEER_TO_PEER != 0,
            rtr: Rtr::from_bits_truncate(words),
            ird: (words >> 16) as u16 & Self::UNNEGOTIATED,
            ord: words as u16 & Self::UNNEGOTIATED,
        }
    }

    fn words(self) -> u32 {
        let depth = |depth| u32::from(depth & Self::UNNEGOTIATED);
        let model = if self.peer_to_peer { PEER_TO_PEER } else { 0 };
        model | self.rtr.bits() | depth(self.ird) << 16 | depth(self.ord)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// Not a fault on a stream: read this many bytes more and parse again.
    #[error("the frame lacks {0} bytes")]
    Incomplete(usize),
    #[error("the peer does not speak MPA, or has taken the same role")]
    Key,
    #[error("MPA revision {0} is not supported")]
    Revision(u8),
    #[error("the private data cannot have {0} bytes")]
    Length(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub revision: u8,
    /// The frame's sender wants to receive markers.
    pub markers: bool,
    pub crc: bool,
    pub reject: bool,
    pub enhanced: Option<Enhanced>,
    pub private_data: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Parses the frame that `bytes` begin with. Another protocol is refused at its first wrong byte.
    pub fn parse(kind: Kind, bytes: &'a [u8]) -> Result<Self, FrameError> {
        if !kind.key().starts_with(&bytes[..bytes.len().min(KEY)]) {
            return Err(FrameError::Key);
        }
        let Some((&[.., flags, revision, high, low], rest)) = bytes.split_first_chunk::<HEADER>()
        else {
            return Err(FrameError::Incomplete(HEADER - bytes.len()));
        };
        if !(1..=2).contains(&revision) {
            return Err(FrameError::Revision(revision));
        }
        // In revision 1 the flag is a reserved bit, which receivers ignore.
        let words = if revision == 2 && flags & ENHANCED != 0 { WORDS } else { 0 };
        let len = u16::from_be_bytes([high, low]);
        if !(words..=MAX_PRIVATE_DATA).contains(&len.into()) {
            return Err(FrameError::Length(len));
        }
        let Some(data) = rest.get(..len.into()) else {
            return Err(FrameError::Incomplete(usize::from(len) - rest.len()));
        };
        let (words, private_data) = data.split_at(words);
        Ok(Self {
            kind,
            revision,
            markers: flags & MARKERS != 0,
            crc: flags & CRC != 0,
            reject: kind == Kind::Reply && flags & REJECT != 0,
            enhanced: words.try_into().ok().map(u32::from_be_bytes).map(Enhanced::from_words),
            private_data,
        })
    }

    /// The caller keeps the private data within [`MAX_PRIVATE_DATA`].
    pub fn to_bytes(&self) -> Vec<u8> {
        let words = self.enhanced.map(|enhanced| enhanced.words().to_be_bytes());
        let words = words.as_ref().map_or(&[][..], |words| words);
        let flags = (u8::from(self.markers) * MARKERS)
            | (u8::from(self.crc) * CRC)
            | (u8::from(self.reject) * REJECT)
            | (u8::from(self.enhanced.is_some()) * ENHANCED);
        let len = ((words.len() + self.private_data.len()) as u16).to_be_bytes();
        [self.kind.key(), &[flags, self.revision][..], &len, words, self.private_data].concat()
    }
}
