//! The UDP sockets by which MADs and queries reach other hosts.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use softverbs_mad::Packet;

use super::port::Port;
use super::survey::MAX_DATAGRAM;

const SOL_SOCKET: i32 = 1;
const SO_BINDTOIFINDEX: i32 = 62;
/// The datagrams that are read from one socket before anything else is done.
const BATCH: usize = 256;
const MAX_ASKERS: usize = 4096;

struct Sockets {
    own: Arc<UdpSocket>,
    /// Someone else has the usual port, so that only responses reach us.
    is_displaced: bool,
    broadcast: Option<UdpSocket>,
}

fn bind(address: SocketAddr) -> io::Result<Arc<UdpSocket>> {
    let socket = UdpSocket::bind(address)?;
    socket.set_nonblocking(true).map(|()| Arc::new(socket))
}

fn bind_broadcast(port: &Port) -> io::Result<UdpSocket> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    // Before Linux 5.7 this needs privilege. A query from another subnet is ignored all the same.
    let _ = softverbs_os::set_option(&socket, SOL_SOCKET, SO_BINDTOIFINDEX, &port.ifindex);
    net::bind(&socket, &port.keeper_at(Ipv4Addr::BROADCAST.into()))?;
    Ok(socket.into())
}

impl Sockets {
    fn open(port: &Port) -> io::Result<Self> {
        let mut address = port.keeper_at(port.address);
        let usual = bind(address);
        let is_displaced = usual.is_err();
        address.set_port(0);
        let is_sought = !is_displaced
            && port.rail.is_none()
            && address.is_ipv4()
            && !port.address.is_loopback();
        let broadcast = is_sought.then(|| bind_broadcast(port).ok()).flatten();
        Ok(Self { own: usual.or_else(|_| bind(address))?, is_displaced, broadcast })
    }

    fn all(&self) -> impl Iterator<Item = &UdpSocket> {
        self.broadcast.iter().chain([&*self.own])
    }
}

pub struct Arrival {
    /// The socket by which to answer, and the address for which it stands.
    pub socket: Arc<UdpSocket>,
    pub local: SocketAddr,
    pub source: SocketAddr,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Network {
    sockets: HashMap<SocketAddr, Sockets>,
    /// The agents whose keepers do not have the usual UDP port, by LID and agent id, with the address
    /// to which their responses must go.
    displaced_askers: HashMap<(u16, u32), SocketAddr>,
    buffer: Vec<u8>,
}

fn agent_of(packet: &Packet) -> u32 {
    (packet.mad.transaction() >> 32) as u32
}

impl Network {
    /// Opens and closes sockets, so that there are those of these ports.
    pub fn follow(&mut self, ports: &[Arc<Port>]) {
        let mut old = std::mem::take(&mut self.sockets);
        for port in ports {
            let address = port.keeper_at(port.address);
            let open = || Sockets::open(port).ok();
            let sockets = match old.remove(&address) {
                _ if self.sockets.contains_key(&address) => None,
                Some(kept) if kept.is_displaced => {
                    open().filter(|new| !new.is_displaced).or(Some(kept))
                }
                kept => kept.or_else(open),
            };
            self.sockets.extend(sockets.map(|sockets| (address, sockets)));
        }
    }

    /// Whether [`Self::follow`] should try again for a port that was taken.
    pub fn is_displaced(&self) -> bool {
        self.sockets.values().any(|sockets| sockets.is_displaced)
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.values().flat_map(Sockets::all).map(AsFd::as_fd)
    }

    pub fn send(&self, port: &Port, packet: &Packet) -> Option<usize> {
        let usual = port.keeper_at(port.address_of(packet.dlid)?);
        let asker = self.displaced_askers.get(&(packet.dlid, agent_of(packet)));
        let to = asker.filter(|_| packet.mad.is_response()).unwrap_or(&usual);
        self.sockets.get(&port.keeper_at(port.address))?.own.send_to(&packet.encode(), to).ok()
    }

    /// Notes where the responses to a packet must go.
    pub fn note_sender(&mut self, arrival: &Arrival, packet: &Packet) {
        if arrival.source.port() != arrival.local.port() && !packet.mad.is_response() {
            if self.displaced_askers.len() >= MAX_ASKERS {
                self.displaced_askers.clear();
            }
            self.displaced_askers.insert((packet.slid, agent_of(packet)), arrival.source);
        }
    }

    pub fn receive(&mut self) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        self.buffer.resize(MAX_DATAGRAM, 0);
        for (&local, sockets) in &self.sockets {
            for socket in sockets.all() {
                let next = || {
                    let (len, source) = socket.recv_from(&mut self.buffer).ok()?;
                    let (socket, bytes) = (Arc::clone(&sockets.own), self.buffer[..len].to_vec());
                    Some(Arrival { socket, local, source, bytes })
                };
                arrivals.extend(std::iter::from_fn(next).take(BATCH));
            }
        }
        arrivals
    }
}
