//! A TCP stream as packets for the capture. The kernel's real segments cannot be seen from here,
//! so they are made up: a handshake, then one segment for each MPA frame and each FPDU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use softverbs_os::Fd;
use softverbs_port::Capture;
use softverbs_proto::iwarp::Negotiated;
use softverbs_wire::iwarp::{Frame, FrameError, Framing, Kind};
use softverbs_wire::roce::{Envelope, internet_checksum};

use super::socket as tcp;

const PROTOCOL: u8 = 6;
const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
/// What an IP packet holds, with room for the headers.
const MAX_SEGMENT: usize = 65_400;
/// The greatest window scale, after a no-op: nothing here ever seems to wait for the window.
const SYN_OPTIONS: [u8; 4] = [1, 3, 3, 14];

const SENT: usize = 0;
const RECEIVED: usize = 1;

/// Does nothing, at no cost, without a capture.
#[derive(Default)]
pub struct Tap(Option<Box<Recording>>);

struct Recording {
    capture: Arc<Capture>,
    flows: [Flow; 2],
    _claim: Option<Fd>,
}

struct Flow {
    source: SocketAddr,
    sequence: u32,
    shape: Shape,
    /// The beginning of a frame or FPDU.
    partial: Vec<u8>,
}

enum Shape {
    Startup(Kind),
    Fpdus(Framing),
}

impl Flow {
    /// How much of `partial` makes the next segment, once that much is there.
    fn next_segment(&mut self) -> Option<usize> {
        let all = Some(self.partial.len()).filter(|&len| len > 0);
        match &mut self.shape {
            Shape::Startup(kind) => all.filter(|_| {
                !matches!(Frame::parse(*kind, &self.partial), Err(FrameError::Incomplete(_)))
            }),
            Shape::Fpdus(framing) => framing.skip(&self.partial),
        }
    }
}

impl Tap {
    pub fn new(capture: Option<&Arc<Capture>>, socket: impl AsFd, initiates: bool) -> Self {
        Self(capture.and_then(|it| Recording::start(it, socket, initiates)).map(Box::new))
    }

    /// The start-up is over.
    pub fn follow(&mut self, terms: &Negotiated) {
        let flows = self.0.iter_mut().flat_map(|recording| &mut recording.flows);
        for (flow, markers) in flows.zip([terms.sends_markers, terms.receives_markers]) {
            flow.shape = Shape::Fpdus(Framing::new(false, markers));
        }
    }

    #[inline]
    pub fn sent(&mut self, bytes: &[u8]) {
        self.0.iter_mut().for_each(|recording| recording.add(SENT, bytes));
    }

    #[inline]
    pub fn received(&mut self, bytes: &[u8]) {
        self.0.iter_mut().for_each(|recording| recording.add(RECEIVED, bytes));
    }

    pub fn sent_fin(&mut self) {
        self.0.iter_mut().for_each(|recording| recording.finish(SENT, FIN));
    }

    pub fn received_fin(&mut self) {
        self.0.iter_mut().for_each(|recording| recording.finish(RECEIVED, FIN));
    }
}

impl Recording {
    fn start(capture: &Arc<Capture>, socket: impl AsFd, initiates: bool) -> Option<Self> {
        let ends = [tcp::local_address(&socket).ok()?, tcp::peer_address(&socket).ok()?];
        let (client, server) = if initiates { (SENT, RECEIVED) } else { (RECEIVED, SENT) };
        // If both ends write to one file, the first to come records the connection.
        let mut name = DefaultHasher::new();
        [client, server].map(|end| (ends[end].ip(), ends[end].port())).hash(&mut name);
        let _claim = capture.claim(name.finish()).ok()?;
        let flows = [SENT, RECEIVED].map(|end| Flow {
            source: ends[end],
            // Distinct, so that a port that is used again shows as a new connection.
            sequence: softverbs_os::random() as u32,
            shape: Shape::Startup(if end == client { Kind::Request } else { Kind::Reply }),
            partial: Vec::new(),
        });
        let mut recording = Self { capture: Arc::clone(capture), flows, _claim };
        for (from, flags) in [(client, SYN), (server, SYN | ACK), (client, ACK)] {
            recording.write(from, flags, &[]);
        }
        Some(recording)
    }

    #[cold]
    fn add(&mut self, from: usize, bytes: &[u8]) {
        self.flows[from].partial.extend(bytes);
        while let Some(len) = self.flows[from].next_segment() {
            self.write_partial(from, len);
        }
    }

    fn write_partial(&mut self, from: usize, len: usize) {
        let bytes: Vec<u8> = self.flows[from].partial.drain(..len).collect();
        bytes.chunks(MAX_SEGMENT).for_each(|segment| self.write(from, ACK, segment));
    }

    fn finish(&mut self, from: usize, flags: u8) {
        self.write_partial(from, self.flows[from].partial.len());
        if flags != 0 {
            self.write(from, flags | ACK, &[]);
        }
    }

    fn write(&mut self, from: usize, flags: u8, payload: &[u8]) {
        let (flow, back) = (&self.flows[from], &self.flows[1 - from]);
        let options = if flags & SYN != 0 { &SYN_OPTIONS[..] } else { &[] };
        let acknowledged = if flags & ACK != 0 { back.sequence } else { 0 };
        let mut segment = [
            &flow.source.port().to_be_bytes()[..],
            &back.source.port().to_be_bytes(),
            &flow.sequence.to_be_bytes(),
            &acknowledged.to_be_bytes(),
            &[(20 + options.len() as u8) << 2, flags, 0xff, 0xff, 0, 0, 0, 0],
            options,
            payload,
        ]
        .concat();
        let [source, destination] = [flow, back].map(|flow| flow.source.ip().into());
        let envelope = Envelope { source, destination, hop_limit: 64, ..Envelope::default() };
        // The ones that a mapped IPv4 address begins with add nothing to this sum.
        let [high, low] = (segment.len() as u16).to_be_bytes();
        let summed =
            [&source.0[..], &destination.0, &[0, PROTOCOL, high, low], &segment, &[0]].concat();
        segment[16..18]
            .copy_from_slice(&internet_checksum(&summed[..summed.len() & !1]).to_be_bytes());
        let mut ip = [0; Envelope::MAX_LEN];
        let ip_len = envelope.encode_ip(PROTOCOL, segment.len(), &mut ip);
        self.capture.write_ip(&[&ip[..ip_len], &segment]);
        let len = payload.len() as u32 + u32::from(flags & (SYN | FIN) != 0);
        self.flows[from].sequence = flow.sequence.wrapping_add(len);
    }
}

/// What never became whole is often what one is looking for.
impl Drop for Recording {
    fn drop(&mut self) {
        self.finish(SENT, 0);
        self.finish(RECEIVED, 0);
    }
}
