//! What a stack's streams and listeners share. They keep this alive, and not the stack itself.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs::{ConnectOptions, Device, ErrorKind, ProtectionDomain, QueuePair, Target};

use crate::link::Failure;
use crate::reactor::Reactor;
use crate::wire::{SHORT_HELLO_LEN, service_id};

const FIRST_EPHEMERAL: u16 = 0x8000;
/// How many ports a listener that asks for any will try.
const TRIES: usize = 256;

pub struct StackContext {
    pub domain: ProtectionDomain,
    pub reactor: Arc<Reactor>,
    /// Whether dropping the last handle leaves closed streams to the reactor.
    pub is_in_background: bool,
    next_port: AtomicU16,
}

impl StackContext {
    pub fn new(device: &Device, on_idle: Option<fn()>) -> io::Result<Self> {
        Ok(Self {
            domain: device.create_domain()?,
            reactor: Reactor::start(device.events()?, on_idle.unwrap_or(|| ()))?,
            is_in_background: on_idle.is_some(),
            next_port: fastrand::u16(..).into(),
        })
    }

    pub fn ephemeral_port(&self) -> u16 {
        self.next_port.fetch_add(1, Relaxed) | FIRST_EPHEMERAL
    }

    /// Where the device lacks SDP's port space, as on iWARP, rdma_cm's for TCP stands in.
    fn target(&self, address: SocketAddr) -> Target {
        if self.domain.device().capabilities().service_ids {
            Target::Service { address: address.ip().to_canonical(), id: service_id(address.port()) }
        } else {
            Target::Socket(address)
        }
    }

    /// Listens for requests. Port 0 picks a free one.
    pub fn claim(
        &self,
        mut address: SocketAddr,
        is_v6_only: bool,
    ) -> io::Result<(softverbs::Listener, SocketAddr)> {
        let picks = address.port() == 0;
        for _ in 0..if picks { TRIES } else { 1 } {
            if picks {
                address.set_port(self.ephemeral_port());
            }
            let (device, target) = (self.domain.device(), self.target(address));
            let is_v6_only = is_v6_only && address.is_ipv6();
            match if is_v6_only { device.listen_v6_only(target) } else { device.listen(target) } {
                Ok(requests) => return Ok((requests, address)),
                Err(error) if error.kind() == ErrorKind::AddressInUse => {}
                Err(error) if error.kind() == ErrorKind::Unreachable => {
                    return Err(Errno::ADDRNOTAVAIL.into());
                }
                Err(error) => return Err(Failure::of_set_up(&error).errno.into()),
            }
        }
        Err(Errno::ADDRINUSE.into())
    }

    /// Sends a request with as much of `hello` as the device has room for.
    pub fn request(
        &self,
        qp: &QueuePair,
        (from, to): (Option<IpAddr>, SocketAddr),
        hello: &[u8],
        options: ConnectOptions,
    ) -> softverbs::Result<()> {
        let target = self.target(to);
        let is_service = matches!(target, Target::Service { .. });
        let options =
            options.private_data(if is_service { hello } else { &hello[..SHORT_HELLO_LEN] });
        let source = from.map(|ip| SocketAddr::new(ip, 0));
        qp.start_connect(target, &source.into_iter().fold(options, ConnectOptions::source))
    }
}

/// Repeats `bind` for up to a second while its port is in use, as by a process that is exiting.
///
/// # Errors
///
/// Those of the last attempt.
pub fn retry_while_in_use<T>(bind: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(1));
            }
            outcome => return outcome,
        }
    }
}
