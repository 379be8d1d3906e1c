//! Taking a queue pair through its states without the connection manager.

use std::net::{IpAddr, Ipv6Addr};

use softverbs_engine::verbs::{Access, QpAttr, QpMask, QpState};
use softverbs_engine::wire::{self, Gid, Mtu, Psn};

use super::{QueuePair, QueuePairOptions};
use crate::types::During;
use crate::{ConnectOptions, Device, Error, ErrorKind, Path, Qpn, Result, Service, Transport};

/// The time-out code for 537 ms, which the connection manager uses too.
pub(super) const ACK_TIMEOUT: u8 = 17;

/// What a peer must know of a queue pair to connect to it manually, or to send it datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its GID.
    pub address: IpAddr,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// Its number.
    pub queue_pair: Qpn,
    /// The first packet sequence number that it sends.
    pub psn: u32,
    /// Its port's MTU. A connection uses the lesser of the two.
    pub mtu: u32,
}

impl Endpoint {
    /// From the numbers that any verbs program exchanges. The LID is 0.
    pub const fn new(address: IpAddr, queue_pair: Qpn, psn: u32, mtu: u32) -> Self {
        Self { address, lid: 0, queue_pair, psn, mtu }
    }

    /// The way to it.
    pub const fn path(&self) -> Path {
        Path::to(self.address).lid(self.lid)
    }

    /// The GID, and then the LID, number, PSN and MTU in four big-endian bytes each.
    pub fn to_bytes(&self) -> [u8; 32] {
        let mut bytes = [0; 32];
        let numbers = [self.lid.into(), self.queue_pair.0, self.psn, self.mtu];
        bytes[..16].copy_from_slice(&Gid::from(self.address).0);
        bytes[16..].copy_from_slice(numbers.map(u32::to_be_bytes).as_flattened());
        bytes
    }

    /// The reverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        let address = Ipv6Addr::from(bytes.as_chunks::<16>().0[0]).to_canonical();
        let [lid, number, psn, mtu] =
            [4, 5, 6, 7].map(|at| u32::from_be_bytes(bytes.as_chunks().0[at]));
        Self { lid: lid as u16, ..Self::new(address, Qpn(number), psn, mtu) }
    }
}

fn is_link_local(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

pub(super) fn random_psn() -> u32 {
    Psn::new(softverbs_os::random() as u32).get()
}

/// The port, and the address if one was chosen.
pub(super) fn local(device: &Device, options: &QueuePairOptions) -> Result<(u8, Option<IpAddr>)> {
    let source = options.source.map(|ip| ip.to_canonical());
    let ports = device.info()?.ports.into_iter().filter(|port| {
        options.port.is_none_or(|number| number == port.number)
            && source.is_none_or(|ip| port.addresses.contains(&ip))
    });
    let port = ports.min_by_key(|port| !port.active);
    let port = port.ok_or_else(|| Error::invalid("the device has no such port or address"))?;
    Ok((port.number, source))
}

impl QueuePair {
    /// Makes it take receives, and a datagram queue pair send as well.
    pub(super) fn initialise(&self, qkey: u32) -> Result<()> {
        let attr = QpAttr {
            state: QpState::Init,
            port: self.local.0,
            qkey,
            sq_psn: Psn::new(self.psn),
            ..QpAttr::default()
        };
        let mask = QpMask::STATE | QpMask::PORT | QpMask::PKEY_INDEX;
        if self.service != Service::Datagram {
            return self.raw.modify(&attr, mask | QpMask::ACCESS_FLAGS);
        }
        self.raw.modify(&attr, mask | QpMask::QKEY)?;
        self.raw.enter(QpState::Rtr)?;
        self.raw.modify(&QpAttr { state: QpState::Rts, ..attr }, QpMask::STATE | QpMask::SQ_PSN)
    }

    /// What to tell a peer, by some other way, for [`Self::connect_manually`] or for datagrams.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unreachable`] if its port has no address.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let port = self.domain.device().port(self.local.0)?;
        let usual =
            || port.addresses.iter().copied().min_by_key(|ip| (ip.is_ipv6(), is_link_local(ip)));
        let address = self.local.1.or_else(usual);
        let address =
            address.ok_or_else(|| Error::new(ErrorKind::Unreachable, "the port has no address"))?;
        Ok(Endpoint { lid: port.lid, ..Endpoint::new(address, self.number, self.psn, port.mtu) })
    }

    /// Connects to a peer's [`Self::endpoint`], at once and without the connection manager. The peer
    /// must do the same before work is posted. Nothing is negotiated, and nobody is told when the
    /// connection ends. The options' private data, source and time limit are not used.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] on iWARP; [`ErrorKind::InvalidInput`] if it was connected before.
    pub fn connect_manually(&self, peer: &Endpoint, options: &ConnectOptions) -> Result<()> {
        let connected = self.require_unused().and_then(|()| self.move_to_rts(peer, options));
        connected.during(format_args!("connect to {} at {}", peer.queue_pair, peer.address))
    }

    fn move_to_rts(&self, peer: &Endpoint, options: &ConnectOptions) -> Result<()> {
        use QpMask as M;
        let device = self.domain.device();
        if device.transport() == Transport::Iwarp {
            return Err(Error::unsupported("iWARP needs the connection manager"));
        }
        let (own, limits) = (self.endpoint()?, device.capabilities());
        let path = peer.path().source(own.address).port(self.local.0);
        let mtu =
            (1..=5).filter_map(Mtu::from_code).rfind(|it| it.bytes() <= own.mtu.min(peer.mtu));
        let reliable = |mask| if self.service == Service::Reliable { mask } else { M::empty() };
        let mut access = Access::REMOTE_WRITE;
        access.set(Access::REMOTE_READ | Access::REMOTE_ATOMIC, self.service == Service::Reliable);
        let attr = QpAttr {
            state: QpState::Rtr,
            access,
            address: path.traffic_class(options.traffic_class.unwrap_or(0)).resolve(device)?.0,
            path_mtu: mtu.ok_or_else(|| Error::invalid("the MTU is below 256"))?,
            dest_qp: wire::Qpn::new(peer.queue_pair.0),
            rq_psn: Psn::new(peer.psn),
            sq_psn: Psn::new(self.psn),
            // With nothing negotiated, ask for no more than any adapter serves.
            max_rd_atomic: options.outgoing_reads.unwrap_or(limits.max_outgoing_reads.min(16)),
            max_dest_rd_atomic: options.incoming_reads.unwrap_or(limits.max_incoming_reads),
            min_rnr_timer: options.rnr_wait,
            timeout: options.ack_timeout.unwrap_or(ACK_TIMEOUT),
            retry_cnt: options.retries,
            rnr_retry: options.rnr_retries,
            ..QpAttr::default()
        };
        let receiving = M::STATE | M::ACCESS_FLAGS | M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN;
        self.raw.modify(&attr, receiving | reliable(M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER))?;
        let sending = reliable(M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC);
        self.raw.modify(&QpAttr { state: QpState::Rts, ..attr }, M::STATE | M::SQ_PSN | sending)?;
        options.alternate.map_or(Ok(()), |path| self.load_manually(&path, options.ack_timeout))
    }
}
