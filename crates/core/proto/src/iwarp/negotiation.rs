//! What the two sides agree on in the MPA request and reply (RFC 5044 7.1, RFC 6581 section 9).

use softverbs_wire::iwarp::{Cause, Enhanced, Frame, FrameError, Kind, Rtr};

use crate::verbs::Operation;

/// What one side asks for and can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// The highest MPA revision spoken: 1 or 2.
    pub revision: u8,
    pub crc: bool,
    /// Ask the peer to send markers.
    pub markers: bool,
    /// With none, an initiator does not ask for peer-to-peer mode, and a responder takes any.
    pub rtr: Rtr,
    /// The immediate data and atomics of RFC 7306, which MPA does not negotiate.
    pub extensions: bool,
    /// The device's limit on both read depths.
    pub max_read_depth: u8,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            revision: 2,
            crc: true,
            markers: false,
            rtr: Rtr::all(),
            extensions: true,
            max_read_depth: 128,
        }
    }
}

impl Options {
    /// Whether RDMAP has messages for an operation. No RFC defines a Send with immediate data.
    #[inline]
    pub const fn carries(&self, operation: &Operation) -> bool {
        match operation {
            Operation::Send { immediate: Some(_) }
            | Operation::Datagram { .. }
            | Operation::AtomicWrite { .. }
            | Operation::Flush { .. } => false,
            Operation::Write { immediate: Some(_), .. } | Operation::Atomic { .. } => {
                self.extensions
            }
            _ => true,
        }
    }

    fn terms(&self, role: Role, peer: &Frame<'_>, depths: Depths, rtr: Rtr) -> Negotiated {
        Negotiated {
            role,
            crc: self.crc || peer.crc,
            sends_markers: peer.markers,
            receives_markers: self.markers,
            depths,
            rtr,
            extensions: self.extensions,
            refusal: None,
        }
    }
}

/// The Reads and atomics that one side serves at once, and those that it issues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depths {
    pub ird: u8,
    pub ord: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
}

/// The outcome of the start-up, for one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Negotiated {
    pub role: Role,
    pub crc: bool,
    pub sends_markers: bool,
    pub receives_markers: bool,
    pub depths: Depths,
    /// The initiator's first FPDU is one of these. Empty without peer-to-peer mode.
    pub rtr: Rtr,
    pub extensions: bool,
    /// The reply cannot be lived with: the stream only sends a Terminate.
    pub refusal: Option<Cause>,
}

fn preferred(types: Rtr) -> Option<Rtr> {
    types.iter().next()
}

/// `depth`, lowered to what the peer named. "Not negotiated" is above every depth.
fn at_most(depth: u8, limit: u16) -> u8 {
    depth.min(limit.try_into().unwrap_or(u8::MAX))
}

/// The side that opened the TCP connection.
#[derive(Clone, Debug)]
pub struct Initiator {
    options: Options,
    depths: Depths,
    private_data: Vec<u8>,
}

impl Initiator {
    pub fn new(options: Options, depths: Depths, private_data: &[u8]) -> Self {
        Self { options, depths, private_data: private_data.to_vec() }
    }

    pub fn request(&self) -> Vec<u8> {
        let Options { revision, markers, crc, rtr, .. } = self.options;
        let (ird, ord) = (self.depths.ird.into(), self.depths.ord.into());
        let enhanced = Enhanced { peer_to_peer: !rtr.is_empty(), rtr, ird, ord };
        let frame = Frame {
            kind: Kind::Request,
            revision,
            markers,
            crc,
            reject: false,
            enhanced: (revision > 1).then_some(enhanced),
            private_data: &self.private_data,
        };
        frame.to_bytes()
    }

    /// The peer has closed without a reply, as one that knows only revision 1 does. Returns whether
    /// to connect again, in which case the request is now of revision 1.
    pub fn fall_back(&mut self) -> bool {
        std::mem::replace(&mut self.options.revision, 1) > 1
    }

    /// Takes a reply that does not reject.
    pub fn conclude(&self, reply: &Frame<'_>) -> Negotiated {
        let mut terms = self.options.terms(Role::Initiator, reply, self.depths, Rtr::empty());
        let Some(theirs) = reply.enhanced.filter(|_| self.options.revision > 1) else {
            return terms;
        };
        terms.depths.ord = at_most(self.depths.ord, theirs.ird);
        match u8::try_from(theirs.ord) {
            Ok(ord) if ord <= self.options.max_read_depth => terms.depths.ird = ord,
            _ if theirs.ord == Enhanced::UNNEGOTIATED => {}
            _ => terms.refusal = Some(Cause::INSUFFICIENT_IRD),
        }
        if theirs.peer_to_peer {
            match preferred(theirs.rtr & self.options.rtr) {
                Some(rtr) => terms.rtr = rtr,
                None => terms.refusal = Some(Cause::NO_MATCHING_RTR),
            }
        }
        terms
    }
}

/// A request that awaits the program's decision. It is answered in the form that it came in.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    options: Options,
    theirs: Frame<'static>,
}

impl Request {
    /// On an error, close the connection without a reply.
    pub fn new(options: Options, request: &Frame<'_>) -> Result<Self, FrameError> {
        if request.revision > options.revision {
            return Err(FrameError::Revision(request.revision));
        }
        Ok(Self { options, theirs: Frame { private_data: &[], ..*request } })
    }

    /// The depths with which this side would match the initiator's, or the device's limit where
    /// it named none.
    pub fn depths(&self) -> Depths {
        let max = self.options.max_read_depth;
        self.theirs.enhanced.map_or(Depths { ird: max, ord: max }, |theirs| Depths {
            ird: at_most(max, theirs.ord),
            ord: at_most(max, theirs.ird),
        })
    }

    /// Returns the reply to send, and what holds from then on.
    pub fn accept(&self, depths: Depths, private_data: &[u8]) -> (Vec<u8>, Negotiated) {
        let depths = Depths { ord: depths.ord.min(self.depths().ord), ..depths };
        let terms = self.options.terms(Role::Responder, &self.theirs, depths, self.rtr());
        (self.reply(depths, private_data, false), terms)
    }

    pub fn reject(&self, private_data: &[u8]) -> Vec<u8> {
        self.reply(Depths::default(), private_data, true)
    }

    /// One type that both sides have, or else all of ours, so that the initiator sees why it fails.
    fn rtr(&self) -> Rtr {
        let ours = if self.options.rtr.is_empty() { Rtr::all() } else { self.options.rtr };
        match self.theirs.enhanced {
            Some(Enhanced { peer_to_peer: true, rtr, .. }) => preferred(rtr & ours).unwrap_or(ours),
            _ => Rtr::empty(),
        }
    }

    fn reply(&self, depths: Depths, private_data: &[u8], reject: bool) -> Vec<u8> {
        let rtr = self.rtr();
        let unless_open = |theirs, ours: u8| match theirs {
            Enhanced::UNNEGOTIATED => theirs,
            _ => ours.into(),
        };
        let enhanced = self.theirs.enhanced.map(|theirs| Enhanced {
            peer_to_peer: theirs.peer_to_peer,
            rtr,
            ird: unless_open(theirs.ord, depths.ird.max(rtr.contains(Rtr::READ).into())),
            ord: unless_open(theirs.ird, depths.ord),
        });
        let frame = Frame {
            kind: Kind::Reply,
            revision: self.theirs.revision,
            markers: self.options.markers,
            // siw heeds only the reply, so that shows the outcome.
            crc: self.options.crc || self.theirs.crc,
            reject,
            enhanced,
            private_data,
        };
        frame.to_bytes()
    }
}
