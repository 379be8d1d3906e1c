//! Reads the captures of Linux's rxe and siw drivers in `tests/captures`.

use std::fs::{self, File};
use std::path::PathBuf;

use pcap_file::pcap::PcapReader;

const ETHERNET_HEADER: usize = 14;
const IPV6_HEADER: usize = 40;

/// The fuzz targets use this file too, from their own crate.
fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../core/wire/tests/captures")
}

/// The name of every capture, without `.pcap`.
pub fn captures() -> Vec<String> {
    let files = fs::read_dir(folder()).unwrap().map(|file| file.unwrap().file_name());
    let mut names: Vec<_> =
        files.filter_map(|name| Some(name.to_str()?.strip_suffix(".pcap")?.to_owned())).collect();
    names.sort();
    names
}

/// The IPv4 and IPv6 packets of a capture, without Ethernet's header and padding.
pub fn ip_packets(capture: &str) -> Vec<Vec<u8>> {
    let file = File::open(folder().join(format!("{capture}.pcap"))).unwrap();
    let mut reader = PcapReader::new(file).unwrap();
    let mut packets = Vec::new();
    while let Some(frame) = reader.next_packet() {
        let frame = frame.unwrap();
        let (ethernet, ip) = frame.data().split_at(ETHERNET_HEADER);
        let length_at = |at: usize| usize::from(u16::from_be_bytes([ip[at], ip[at + 1]]));
        match ethernet[12..] {
            [0x08, 0x00] => packets.push(ip[..length_at(2)].to_vec()),
            [0x86, 0xdd] => packets.push(ip[..IPV6_HEADER + length_at(4)].to_vec()),
            _ => {}
        }
    }
    packets
}

/// What follows the UDP header, if the packet is for the RoCEv2 port: BTH to ICRC.
pub fn roce_payload(ip: &[u8]) -> Option<&[u8]> {
    let (protocol, udp) = match ip[0] >> 4 {
        4 => (ip[9], &ip[usize::from(ip[0] & 15) * 4..]),
        _ => (ip[6], &ip[IPV6_HEADER..]),
    };
    (protocol == 17 && udp[2..4] == 4791u16.to_be_bytes()).then(|| &udp[8..])
}
