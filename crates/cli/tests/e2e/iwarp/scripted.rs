//! A client on a plain TCP socket, which can say what no adapter would, and the server that it
//! talks to.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use softverbs_wire::Key;
use softverbs_wire::iwarp::{
    Cause, Enhanced, Frame, FrameError, Framing, Header, Kind, Opcode, ReadRequest, Rtr, Terminate,
};

use crate::link::{Pair, free_port};
use crate::process::Process;
use crate::site::{Listener, Site};
use crate::stage;

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// How long we watch for something that must not happen.
const QUIET: Duration = Duration::from_millis(300);

pub const PEER_TO_PEER: Option<Enhanced> =
    Some(Enhanced { peer_to_peer: true, rtr: Rtr::WRITE, ird: 1, ord: 1 });

/// programs/greeter.c
pub struct Greeter {
    pub process: Process,
    address: (&'static str, u16),
    client: Site,
}

impl Greeter {
    pub fn start(pair: &Pair, options: &str) -> Self {
        let program = stage::compile("greeter", "programs/greeter.c", "-libverbs -lrdmacm");
        let (address, port) = (pair.server.address, free_port());
        let line = format!("{program} {address} {port}");
        let process = pair.server.with_options(options).serve(&line, Listener::RdmaCm(port));
        Self { process, address: (address, port), client: pair.client.clone() }
    }

    pub fn dial(&self) -> TcpStream {
        let address = self.address;
        let socket = self.client.host.inside(|| TcpStream::connect(address).unwrap());
        socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        socket
    }

    /// Exchanges request and reply, of revision 1 unless `enhanced`.
    pub fn connect(&self, enhanced: Option<Enhanced>) -> Client {
        let mut socket = self.dial();
        let request = Frame {
            kind: Kind::Request,
            revision: 1 + u8::from(enhanced.is_some()),
            markers: false,
            crc: true,
            reject: false,
            enhanced,
            private_data: &[],
        };
        socket.write_all(&request.to_bytes()).unwrap();
        let mut bytes = Vec::new();
        while let Err(FrameError::Incomplete(missing)) = Frame::parse(Kind::Reply, &bytes) {
            bytes.extend(read(&mut socket, missing));
        }
        let reply = Frame::parse(Kind::Reply, &bytes).unwrap();
        assert_eq!((reply.revision, reply.reject), (request.revision, false));
        let word =
            |at: usize| u64::from_be_bytes(reply.private_data[at..][..8].try_into().unwrap());
        Client { socket, addr: word(0), rkey: Key(word(8) as u32), reads: 0 }
    }

    /// A client that has been greeted.
    pub fn established(&self) -> Client {
        let mut client = self.connect(PEER_TO_PEER);
        client.send_empty_write();
        client.assert_greeted();
        client
    }
}

fn read(socket: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

/// Waits for the other end to close, having sent nothing more.
#[track_caller]
pub fn assert_closes(socket: &mut TcpStream) {
    let outcome = socket.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
}

pub fn fpdu(header: Header, payload: &[u8]) -> Vec<u8> {
    let (mut framing, len) = (Framing::new(true, false), header.size() + payload.len());
    let mut bytes = vec![0; framing.wire_len(len)];
    header.write(Framing::ulpdu(&mut bytes, len)).copy_from_slice(payload);
    framing.seal(&mut bytes, len);
    bytes
}

pub struct Client {
    pub socket: TcpStream,
    /// The server's buffer.
    pub addr: u64,
    pub rkey: Key,
    reads: u32,
}

impl Client {
    pub fn send(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    pub fn send_empty_write(&mut self) {
        self.send(&fpdu(Header::tagged(Opcode::Write, Key(0), 0, true), &[]));
    }

    #[track_caller]
    fn receive(&mut self, opcode: Opcode) -> Vec<u8> {
        let (mut framing, mut bytes) = (Framing::new(true, false), read(&mut self.socket, 2));
        let len = framing.wire_len(u16::from_be_bytes([bytes[0], bytes[1]]).into());
        bytes.extend(read(&mut self.socket, len - 2));
        let (header, payload) =
            Header::parse(framing.open(&mut bytes).unwrap().unwrap().0).unwrap();
        assert_eq!(header.opcode, opcode);
        payload.to_vec()
    }

    #[track_caller]
    pub fn assert_silence(&mut self) {
        self.socket.set_read_timeout(Some(QUIET)).unwrap();
        assert_eq!(self.socket.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        self.socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    }

    #[track_caller]
    pub fn assert_greeted(&mut self) {
        assert_eq!(self.receive(Opcode::Send), b"hello");
    }

    /// Reads the server's buffer, which must be as it was.
    #[track_caller]
    pub fn assert_served(&mut self) {
        let (source_stag, source_offset) = (self.rkey.0.into(), self.addr.into());
        let read = ReadRequest { len: 5.into(), source_stag, source_offset, ..Default::default() };
        self.reads += 1;
        self.send(&fpdu(Header::untagged(Opcode::ReadRequest, self.reads, 0, true), read.bytes()));
        assert_eq!(self.receive(Opcode::ReadResponse), b"hello");
    }

    #[track_caller]
    pub fn assert_terminated(mut self, cause: Cause) {
        assert_eq!(Terminate::parse(&self.receive(Opcode::Terminate)).unwrap().cause, cause);
        assert_closes(&mut self.socket);
    }
}
