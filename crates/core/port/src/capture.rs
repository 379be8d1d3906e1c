//! Writing what a device sends and receives to a pcapng file, as raw IP packets or, from an
//! InfiniBand device, as the packets that a cable would carry.
//!
//! Any number of processes may share the file, since each block is appended by one write. Each
//! locks the byte whose offset is its slot, so that a packet between two of them is written once. For
//! other hosts, as in a cluster, it also locks a byte for its slot at each address that it sends from.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use arc_swap::ArcSwapOption;
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use rustix::fs::{self, FileType, Mode, OFlags};
use softverbs_config::{Settings, SettingsError};
use softverbs_os::{self as os, Fd, lock};
use softverbs_proto::cm::Slot;
use softverbs_report::{Error, Result};
use softverbs_volatile::VolatileSlice;
use softverbs_wire::infiniband::{Lrh, Routing, vcrc};
use softverbs_wire::roce::{
    DEFAULT_HOP_LIMIT, Envelope, FIRST_SOURCE_PORT, Header, MAX_HEADER_LEN, Service, UDP_PORT,
    icrc, pad_len,
};
use softverbs_wire::{Gid, Mtu};

use crate::mad::{self, MAD_LEN};
use crate::topology::Topology;

/// How a section header block begins, in either byte order.
const MAGIC: [u8; 4] = *b"\n\r\r\n";

pub struct Capture {
    path: Box<Path>,
    /// Opened with the first packet. `None` inside after a failure: a capture never stops traffic.
    output: Mutex<Option<Option<Output>>>,
    file: Fd,
    own_slot: OnceLock<Slot>,
    /// The processes, by address and slot, that are known to record here what they send on the wire.
    senders: Mutex<HashSet<(Gid, Slot)>>,
    /// That of an InfiniBand device, for the LIDs of packets that come with IP addresses alone.
    subnet: Option<Arc<ArcSwapOption<Topology>>>,
}

/// A file describes only the kinds of link that it holds, since tcpdump reads no other.
struct Output {
    writer: PcapNgWriter<Vec<u8>>,
    /// The kind of the file's interface 0. Any others are of the second kind.
    first: DataLink,
    has_second: bool,
}

fn link_of(is_infiniband: bool) -> DataLink {
    if is_infiniband { DataLink::ERF } else { DataLink::RAW }
}

impl Output {
    fn describe(&mut self, link: DataLink) -> io::Result<()> {
        let block = InterfaceDescriptionBlock::new(link, 0);
        self.writer.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }
}

/// Opens a capture file, which must be new, empty or a capture already.
fn open(path: &Path) -> io::Result<Fd> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC;
    let file = Fd::open(|| fs::open(path, flags, Mode::from_raw_mode(0o666)))?;
    let mut start = MAGIC;
    if FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file() {
        let len = rustix::io::pread(&file, &mut start, 0)?;
        if len > 0 && start[..len] != MAGIC {
            let problem = "it holds something other than pcapng";
            return Err(io::Error::new(ErrorKind::InvalidData, problem));
        }
    }
    Ok(file)
}

/// Readies `path` for a new capture: empties it, unless a running process is writing to it.
pub fn restart_capture(path: &Path, is_infiniband: bool) -> Result<()> {
    let capture = Capture::open(path)?;
    let restart = || {
        if fs::fstat(&capture.file)?.st_size > 0 && !is_locked(&capture.file, 0, 0) {
            fs::ftruncate(&capture.file, 0)?;
        }
        capture.start(link_of(is_infiniband)).map(drop)
    };
    restart().map_err(Error::os("start the capture"))
}

/// Runs an open file description lock `command` on `len` bytes at `start`, and returns its answer.
fn byte_lock(file: &Fd, command: i32, kind: i32, start: impl Into<i64>, len: u8) -> Option<i32> {
    // SAFETY: all zeros is a valid `flock`, and both commands take a pointer to one.
    unsafe {
        let mut range: libc::flock = std::mem::zeroed();
        (range.l_type, range.l_start, range.l_len) = (kind as _, start.into(), len.into());
        (libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut range) == 0)
            .then_some(range.l_type.into())
    }
}

/// Whether another writer holds any of the bytes. A `len` of 0 means all from `start` on.
fn is_locked(file: &Fd, start: impl Into<i64>, len: u8) -> bool {
    byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, start, len)
        .is_some_and(|kind| kind != libc::F_UNLCK)
}

/// The byte that stands for `name`, which lies beyond those of the slots.
fn byte_of(name: u64) -> i64 {
    (name >> 2 | 1 << 8).cast_signed()
}

fn sender_byte((address, slot): (Gid, Slot)) -> i64 {
    byte_of(os::stable_hash(address.0.into_iter().chain([slot.get()])))
}

impl Capture {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open(path).map_err(|error| SettingsError {
            variable: Settings::CAPTURE,
            value: path.display().to_string(),
            problem: error.to_string(),
        })?;
        let (output, own_slot, senders) = Default::default();
        Ok(Self { path: path.into(), output, file, own_slot, senders, subnet: None })
    }

    /// Has every packet recorded as InfiniBand's, with the LIDs of this topology if it has none.
    #[must_use]
    pub fn on_subnet(self, topology: &Arc<ArcSwapOption<Topology>>) -> Self {
        Self { subnet: Some(Arc::clone(topology)), ..self }
    }

    /// Tells the other writers that the process in `slot` records its own packets here.
    pub fn announce(&self, slot: Slot) {
        self.own_slot.get_or_init(|| slot);
        byte_lock(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, slot.get(), 1);
    }

    /// Whether what the local process in `slot` sends is in this file already.
    pub fn has_packets_of(&self, slot: Slot) -> bool {
        self.own_slot.get() == Some(&slot) || is_locked(&self.file, slot.get(), 1)
    }

    /// The same for the process in `slot` at another host's `address`.
    pub fn has_packets_from(&self, address: Gid, slot: Slot) -> bool {
        let (mut senders, sender) = (lock(&self.senders), (address, slot));
        // It is remembered, since the lock goes with its process, ahead of the last packets.
        senders.contains(&sender)
            || (is_locked(&self.file, sender_byte(sender), 1) && senders.insert(sender))
    }

    /// Claims, for as long as the result lives, the recording of what `name` stands for. Fails if
    /// someone else who writes to this file has. Where files cannot be locked, everyone may.
    pub fn claim(&self, name: u64) -> Result<Option<Fd>, io::Error> {
        // By a description of its own, so as to hold within a process.
        let Ok(file) = open(&self.path) else { return Ok(None) };
        if byte_lock(&file, libc::F_OFD_SETLK, libc::F_WRLCK, byte_of(name), 1).is_some() {
            return Ok(Some(file));
        }
        let error = io::Error::last_os_error();
        if error.kind() == ErrorKind::WouldBlock { Err(error) } else { Ok(None) }
    }

    /// Writes the file's header, if it has none.
    fn start(&self, link: DataLink) -> io::Result<Output> {
        let mut writer = PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?;
        // The kind follows the type and the length of the block that follows the section's header.
        let (at, mut kind) = (writer.get_mut().len() as u64 + 8, [0; 2]);
        let is_new = fs::fstat(&self.file)?.st_size == 0;
        let first = match rustix::io::pread(&self.file, &mut kind, at) {
            Ok(2) if !is_new => {
                let little = u32::from(u16::from_le_bytes(kind));
                let big = u32::from(u16::from_be_bytes(kind));
                link_of([little, big].contains(&DataLink::ERF.into()))
            }
            _ => link,
        };
        let mut output = Output { writer, first, has_second: false };
        output.describe(first)?;
        let header = std::mem::take(output.writer.get_mut());
        if is_new {
            self.append(&header)?;
        }
        Ok(output)
    }

    fn append(&self, block: &[u8]) -> io::Result<()> {
        let written = os::append(&self.file, block)?;
        if written == block.len() { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    /// Records one IP packet, given in pieces.
    #[cold]
    pub fn write_ip(&self, pieces: &[&[u8]]) {
        self.write(DataLink::RAW, pieces);
    }

    /// Records an InfiniBand packet, from its LRH to its ICRC. Wireshark takes such a packet only in
    /// an ERF record, as ibdump writes it.
    pub fn write_infiniband(&self, packet: &[u8]) {
        const INFINIBAND_OF_VARYING_LENGTH: [u8; 2] = [21, 4];
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let time = ((now.as_nanos() << 32) / 1_000_000_000) as u64;
        let (crc, lost) = (vcrc(packet), 0);
        let len = (packet.len() + crc.len()).min(usize::from(u16::MAX) - 16) as u16;
        let lengths = [16 + len, lost, len].map(u16::to_be_bytes);
        let header =
            [&time.to_le_bytes()[..], &INFINIBAND_OF_VARYING_LENGTH, lengths.as_flattened()];
        self.write(DataLink::ERF, &[&header.concat(), packet, &crc]);
    }

    /// The headers that an InfiniBand device's packet has, or stands for.
    fn routing(&self, envelope: &Envelope) -> Option<Routing> {
        envelope.infiniband.or_else(|| {
            let topology = self.subnet.as_ref()?.load_full()?;
            let lid = |address| topology.port_at(address).map(|(lid, _)| lid);
            let (source, destination) = (lid(envelope.source)?, lid(envelope.destination)?);
            Some(Routing { lrh: Lrh { source, destination, ..Lrh::default() }, grh: None })
        })
    }

    fn write(&self, link: DataLink, pieces: &[&[u8]]) {
        let mut output = lock(&self.output);
        let mut write = || {
            if output.is_none() {
                *output = Some(Some(self.start(link)?));
            }
            let Some(Some(output)) = &mut *output else { return Ok(()) };
            output.writer.get_mut().clear();
            if link != output.first && !std::mem::replace(&mut output.has_second, true) {
                output.describe(link)?;
            }
            let data = pieces.concat();
            let block = EnhancedPacketBlock {
                interface_id: (link != output.first).into(),
                timestamp: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
                original_len: data.len() as u32,
                data: Cow::Owned(data),
                options: Vec::new(),
            };
            output.writer.write_pcapng_block(block).map_err(io::Error::other)?;
            self.append(output.writer.get_ref())
        };
        if let Err(error) = write() {
            os::warn(format_args!("the capture {:?} ends here: {error}", self.path));
            *output = Some(None);
        }
    }

    /// Records a UDP datagram that this process is about to send.
    #[cold]
    pub fn write_sent(&self, envelope: &Envelope, datagram: &[u8]) {
        if let Some(sender) = self.own_slot.get().map(|&slot| (envelope.source, slot))
            && lock(&self.senders).insert(sender)
        {
            byte_lock(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, sender_byte(sender), 1);
        }
        self.write_udp(envelope, datagram);
    }

    /// Records a UDP datagram, or the whole InfiniBand packet that one or more have carried.
    #[cold]
    pub fn write_udp(&self, envelope: &Envelope, datagram: &[u8]) {
        if envelope.infiniband.is_some() {
            return self.write_infiniband(datagram);
        } else if let Some(routing) = self.routing(envelope)
            && let Some((transport, _)) = datagram.split_last_chunk::<{ icrc::LEN }>()
            && Header::parse(transport).is_ok()
        {
            return self.write_infiniband(&routing.wrap(transport));
        }
        let mut headers = [0; Envelope::MAX_LEN];
        let len = envelope.encode(datagram.len(), &mut headers);
        self.write_ip(&[&headers[..len], datagram]);
    }

    /// Records a MAD that this process has not seen as a packet.
    pub fn write_mad(&self, (source, destination): (Gid, Gid), mad: &[u8; MAD_LEN]) {
        let envelope =
            Envelope { source, destination, hop_limit: DEFAULT_HOP_LIMIT, ..Envelope::default() };
        self.write_burst(&envelope, &mad::header(), Mtu::B256, mad[..].into());
    }

    /// Records a packet or burst that took no wire, as the packets that it stands for.
    #[cold]
    pub fn write_burst(
        &self,
        envelope: &Envelope,
        header: &Header,
        mtu: Mtu,
        payload: VolatileSlice<'_>,
    ) {
        let envelope =
            Envelope { source_port: FIRST_SOURCE_PORT, destination_port: UDP_PORT, ..*envelope };
        let mtu = if header.service == Service::Ud { Mtu::B4096 } else { mtu };
        for (header, payload) in header.split(mtu, &payload.to_vec()) {
            let (mut headers, pad) = ([0; MAX_HEADER_LEN], pad_len(payload.len()));
            let len = header.encode(pad, &mut headers);
            let mut datagram = [&headers[..len], payload, &[0; 3][..pad]].concat();
            if let Some(routing) = self.routing(&envelope) {
                self.write_infiniband(&routing.wrap(&datagram));
            } else {
                datagram.extend(icrc::compute(&envelope, &datagram));
                self.write_udp(&envelope, &datagram);
            }
        }
    }
}
