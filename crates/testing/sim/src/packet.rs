//! Packets as bytes, and as words for scripts and traces.

use std::net::IpAddr;

use softverbs_wire::Gid;
use softverbs_wire::roce::{
    AtomicOp, Body, Envelope, Extra, Header, MAX_HEADER_LEN, Part, Syndrome, UDP_PORT, icrc,
    pad_len,
};

#[derive(Clone, Debug)]
pub struct Frame {
    /// A UDP payload: from the BTH to the ICRC.
    pub bytes: Vec<u8>,
    /// The number of the path that it takes.
    pub path: u8,
}

/// The network has no addresses of its own, so every packet has these.
pub(crate) fn envelope() -> Envelope {
    Envelope {
        source: Gid::from(IpAddr::from([192, 0, 2, 1])),
        destination: Gid::from(IpAddr::from([192, 0, 2, 2])),
        destination_port: UDP_PORT,
        ..Envelope::default()
    }
}

impl Frame {
    pub fn new(header: &Header, payload: &[u8]) -> Self {
        let (mut headers, pad) = ([0; MAX_HEADER_LEN], pad_len(payload.len()));
        let len = header.encode(pad, &mut headers);
        Self::seal([&headers[..len], payload, &[0; 3][..pad]].concat())
    }

    /// Adds the ICRC to anything that is as long as a BTH.
    pub fn seal(mut packet: Vec<u8>) -> Self {
        packet.extend(icrc::compute(&envelope(), &packet));
        Self { bytes: packet, path: 0 }
    }

    #[must_use]
    pub fn by(self, path: u8) -> Self {
        Self { path, ..self }
    }

    pub fn without_icrc(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - icrc::LEN]
    }

    /// # Panics
    /// If the packet is malformed.
    pub fn parse(&self) -> (Header, &[u8]) {
        Header::parse(self.without_icrc()).expect("a well-formed packet")
    }
}

/// The PSN, the operation, the payload's length if it has one, and `!` for AckReq on a Send or
/// Write: `7 send last 100B!`.
pub fn describe(frame: &Frame) -> String {
    let (header, payload) = frame.parse();
    let piece = |name, part: Part, immediate: bool| {
        let immediate = if immediate { " immediate" } else { "" };
        let ack_req = if header.ack_req { "!" } else { "" };
        let part = format!("{part:?}").to_lowercase();
        format!("{name} {part}{immediate} {}B{ack_req}", payload.len())
    };
    let operation = match header.body {
        Body::Send { part, extra } => piece("send", part, extra != Extra::None),
        Body::Write { part, immediate, .. } => piece("write", part, immediate.is_some()),
        Body::Datagram { immediate, .. } => piece("datagram", Part::Only, immediate.is_some()),
        Body::ReadResponse { part, .. } => piece("data", part, false),
        Body::ReadRequest(reth) => format!("read {}B", reth.len),
        Body::Atomic(request) => match request.op {
            AtomicOp::FetchAdd { add } => format!("add {add}"),
            AtomicOp::CompareSwap { compare, swap } => format!("swap {compare} for {swap}"),
        },
        Body::Flush { reth, .. } => format!("flush {}B", reth.len),
        Body::AtomicWrite { .. } => "atomic write".to_owned(),
        Body::AtomicAcknowledge { original, .. } => format!("was {original}"),
        Body::Acknowledge(aeth) => match aeth.syndrome {
            Syndrome::Ack { .. } => "ack".to_owned(),
            Syndrome::Rnr { timer } => format!("rnr {timer}"),
            Syndrome::Nak(nak) => format!("nak {nak:?}"),
        },
    };
    format!("{} {operation}", header.psn)
}
