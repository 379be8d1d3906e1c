//! The targets for InfiniBand's pieces, and for what other hosts say of their ports.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::LazyLock;
use std::time::Duration;

use rustix::event::PollFlags;
use softverbs_mad::{EndPort, Packet, Subnet, agents, follow_directed_route};
use softverbs_os::wait::Countdown;
use softverbs_os::{Fd, set_option};
use softverbs_port::udp::{Binding, InboundBatch};
use softverbs_wire::Qpn;
use softverbs_wire::infiniband::{Grh, Piece, Routing};

/// A receiving socket on loopback, and two senders.
struct Sockets {
    binding: Binding,
    receiver: Fd,
    senders: [UdpSocket; 2],
}

impl Sockets {
    fn new() -> Self {
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let mut binding = Binding { gid: loopback.into(), scope: 0, port: 0 };
        let receiver = binding.receiver(false).expect("a socket on loopback");
        let address = rustix::net::getsockname(&receiver).and_then(SocketAddr::try_from);
        binding.port = address.expect("its address").port();
        let senders =
            [(); 2].map(|()| UdpSocket::bind((loopback, 0)).expect("a socket on loopback"));
        Self { binding, receiver, senders }
    }

    /// Sends `run` in datagrams of `step` bytes, which the receiver gets in one piece.
    fn send(&self, sender: usize, run: &[u8], step: u8) {
        let socket = &self.senders[sender];
        let _ = set_option(socket, libc::SOL_UDP, libc::UDP_SEGMENT, &i32::from(step));
        // The kernel refuses a run of too many.
        let _ = socket.send_to(run, self.binding.address());
    }

    /// Reads all that waits, and returns whether `wanted` was among the intact packets.
    fn receive(&self, batch: &mut InboundBatch, wanted: &[u8]) -> bool {
        let mut has_come = false;
        while batch.fill(&self.receiver, &self.binding) {
            for arrival in batch.arrivals() {
                let _ = (arrival.alone(), arrival.dest_qp());
                has_come |= arrival.packet == Ok(wanted);
            }
        }
        has_come
    }
}

fn cut(packet: &[u8], count: u8) -> Vec<Vec<u8>> {
    let len = packet.len().div_ceil(count.into());
    let datagram = |(index, bytes): (u8, &[u8])| {
        let header = Piece { index, count, packet: count.into(), dest_qp: Qpn::new(7) }.encode();
        [&header, bytes, &vec![0; len - bytes.len()]].concat()
    };
    (0..).zip(packet.chunks(len)).map(datagram).collect()
}

/// Runs of datagrams, each after the length of its datagrams and a byte that says whether the
/// receiver reads at that point. Whatever they are, another sender's packet must still be joined.
pub fn pieces(bytes: &[u8]) {
    thread_local!(static SOCKETS: Sockets = Sockets::new());
    const GOOD: [u8; 100] = [5; 100];
    SOCKETS.with(|sockets| {
        let (mut batch, good) = (InboundBatch::default(), cut(&Routing::default().wrap(&GOOD), 3));
        sockets.send(1, &good[1], 0);
        for run in crate::pieces(bytes).take(64) {
            let [step, reads, run @ ..] = run else { continue };
            sockets.send(0, run, *step);
            if reads & 1 != 0 {
                sockets.receive(&mut batch, &[]);
            }
        }
        sockets.receive(&mut batch, &[]);
        // Too many other packets may have displaced the early piece.
        [2, 0, 1].into_iter().for_each(|index| sockets.send(1, &good[index], 0));
        let mut countdown = Countdown::new(Duration::from_secs(10));
        while !sockets.receive(&mut batch, &GOOD) {
            assert!(
                countdown.wait_for(&sockets.receiver, PollFlags::IN),
                "the good packet is lost"
            );
        }
    });
}

/// Packets with and without a GRH: whole, in one run, and in pieces that come backwards.
pub fn runs() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (grh, count) in [(None, 1), (None, 2), (Some(Grh::default()), 4), (None, 16)] {
        let pieces = cut(&Routing { grh, ..Routing::default() }.wrap(&[0x80; 148]), count);
        let run = |bytes: &Vec<u8>| [&[pieces[0].len() as u8, 1], &bytes[..]].concat();
        seeds.push(crate::joined(&[run(&pieces.concat())]));
        seeds.push(crate::joined(&pieces.iter().rev().map(run).collect::<Vec<_>>()));
    }
    seeds
}

static REQUESTS: LazyLock<Vec<Packet>> = LazyLock::new(|| {
    softverbs_mad::fuzz::seeds().iter().filter_map(|bytes| Packet::parse(bytes)).collect()
});

/// The number of a request, and the JSON in which other hosts describe their ports.
pub fn subnet(bytes: &[u8]) {
    let Some((&number, json)) = bytes.split_first() else { return };
    let Ok(others) = serde_json::from_slice::<Vec<EndPort>>(json) else { return };
    let own = softverbs_mad::fuzz::subnet().cables.swap_remove(0).expect("the first host is on");
    let ports = [own.clone()].into_iter().chain(others.into_iter().filter(EndPort::is_well_formed));
    let subnet = Subnet::new(&own, 9, "switch".into(), ports.map(Some).collect());
    let Packet { mad, dlid, .. } = &REQUESTS[usize::from(number) % REQUESTS.len()];
    agents::answer_as_switch(mad, &subnet, 1);
    follow_directed_route(&mut mad.clone(), &subnet, 1, *dlid);
}

pub fn ports() -> Vec<Vec<u8>> {
    let mut port = softverbs_mad::fuzz::subnet().cables.swap_remove(1).expect("a second host");
    port.switch_counters.0.insert("port_xmit_data".into(), u64::MAX);
    port.attached.push(0xff12 << 112 | 1);
    port.memberships.push(vec![0xff; softverbs_mad::attributes::member_record::LEN]);
    port.services.push(vec![1; EndPort::SERVICE_LEN]);
    let json = serde_json::to_vec(&[port]).expect("a port can be written");
    (0..REQUESTS.len() as u8).map(|number| [&[number], &json[..]].concat()).collect()
}
