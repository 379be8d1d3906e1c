//! The id: an RDMA program's socket.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use softverbs_config::Call;
use softverbs_device::{Device, Qp};
use softverbs_proto::cm::{Ece, ReadDepths};
use softverbs_proto::explain::Diagnosis;
use softverbs_proto::verbs::{QpAttr, QpMask, QpState, QpType};
use softverbs_wire::Gid;
use softverbs_wire::cm::{PortSpace, RejectReason};

use super::channel::Channel;
use super::devices::{self, DeviceCm, update_each};
use crate::common::{EventKind, IdKey, IdOption, Params, PathEnds, Record, Route, Transport};
use crate::error::{Error, Phase, Result};
use crate::ib::IbCm;

/// A listener, one end of a connection, or one end of a datagram service's lookup.
///
/// No call waits for a peer: what follows from it arrives on the id's [`Channel`]. An id does not
/// own a QP. Calls that move one through its states take it as an argument, and with `None` leave
/// that to the caller and [`Id::qp_attributes`].
///
/// Dropping an id rejects or disconnects its connection, and frees its port.
pub struct Id {
    /// The devices of its channel. `home` is the index of the one that it uses.
    all: Arc<[DeviceCm]>,
    home: AtomicUsize,
    key: IdKey,
}

impl Id {
    /// The TCP port space is for RC and the UDP one for UD. IB's takes any type.
    pub fn new(channel: &Channel, space: PortSpace, qp_type: QpType) -> Result<Self> {
        match (space, qp_type) {
            (PortSpace::Ipoib, _) => return Err(Error::PortSpace(space)),
            (PortSpace::Tcp, QpType::Rc) | (PortSpace::Udp, QpType::Ud) | (PortSpace::Ib, _) => {}
            (PortSpace::Raw(_), QpType::Rc | QpType::Uc) => {}
            _ => return Err(Error::QpType { action: "use that port space for", qp_type }),
        }
        let (home, record) =
            (devices::first_for(&channel.all, qp_type), Record::new(channel.key, space, qp_type));
        channel.all[home].device.check_call(Call::CreateId)?;
        let key = channel.all[home].update(|cm| Ok(cm.ids().insert(record)))?;
        Ok(Self::adopt(channel.all.clone(), home, key))
    }

    pub(super) fn adopt(all: Arc<[DeviceCm]>, home: usize, key: IdKey) -> Self {
        Self { all, home: home.into(), key }
    }

    fn home(&self) -> &DeviceCm {
        &self.all[self.home.load(SeqCst)]
    }

    fn update<T>(&self, change: impl FnOnce(&mut dyn Transport, IdKey) -> Result<T>) -> Result<T> {
        self.home().update(|cm| change(cm, self.key))
    }

    fn update_ib<T>(&self, change: impl FnOnce(&mut IbCm, IdKey) -> Result<T>) -> Result<T> {
        self.device().live()?;
        let result = self.home().service.update_ib(|cm| change(cm, self.key));
        result.ok_or(softverbs_report::Error::Unsupported("iWARP has no path migration"))?
    }

    /// Moves an id that has no device yet to the one that its addresses call for.
    fn choose_device(
        &self,
        source: Option<SocketAddr>,
        destination: Option<SocketAddr>,
    ) -> Result<()> {
        if self.all.len() == 1 {
            return Ok(());
        }
        let (phase, route, qp_type) = self.update(|cm, id| {
            cm.ids().record(id).map(|record| (record.phase, record.route.clone(), record.qp_type))
        })?;
        let source = match phase {
            Phase::Unbound => source.map(|source| source.ip()),
            Phase::Bound if route.endpoint.is_none() => None,
            _ => return Ok(()),
        };
        let chosen = devices::choose(&self.all, qp_type, source, destination);
        if let Some(chosen) = chosen.filter(|&chosen| chosen != self.home.load(SeqCst)) {
            devices::relocate(self.key, self.home(), &self.all[chosen])?;
            self.home.store(chosen, SeqCst);
        }
        Ok(())
    }

    /// The device that it uses, once it has an address other than a wildcard.
    pub fn device(&self) -> &Arc<Device> {
        &self.home().device
    }

    pub fn key(&self) -> IdKey {
        self.key
    }

    /// Whether its connections are made by MPA, which readies the QP by itself.
    /// The GID that programs know for the port at this address, here or on another host.
    pub fn gid_at(&self, address: Gid) -> Gid {
        self.device().links().env.ports.topology().port_at(address).map_or(address, |(_, gid)| gid)
    }

    pub fn is_iwarp(&self) -> bool {
        self.device().settings().is_iwarp()
    }

    pub fn route(&self) -> Route {
        self.update(|cm, id| Ok(cm.ids().record(id)?.route.clone())).unwrap_or_default()
    }

    /// Why the latest of its events that report a failure came about.
    pub fn last_error(&self) -> Option<Diagnosis> {
        self.update(|cm, id| Ok(cm.ids().record(id)?.last_error)).ok().flatten()
    }

    /// The vendor options that the peer sent, if any.
    pub fn remote_ece(&self) -> Ece {
        self.update_ib(|cm, id| Ok(cm.remote_ece(id))).unwrap_or_default()
    }

    pub fn set_option(&self, option: IdOption) -> Result<()> {
        let set = |cm: &mut dyn Transport, id| cm.ids().record_mut(id)?.set_option(option);
        match option {
            IdOption::AlternatePath(_) => self.update_ib(|cm, id| set(cm, id)),
            _ => self.update(set),
        }
    }

    /// Sends the id's events to another channel, including those that wait.
    pub fn migrate(&self, channel: &Channel) -> Result<()> {
        let service = |device: &DeviceCm| Arc::as_ptr(&device.service);
        if !self.all.iter().map(service).eq(channel.all.iter().map(service)) {
            return Err(Error::OtherDevice);
        }
        update_each(&self.all, |cm| cm.ids().migrate(self.key, channel.key))
    }

    /// Port 0 asks for any free one.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.choose_device(Some(address), None)?;
        self.device().check_call(Call::BindAddr)?;
        self.update(|cm, id| cm.bind(id, address))
    }

    /// `backlog` limits the requests from other hosts that wait in the channel. 0 means 1,024.
    /// On iWARP it is ignored: 128 wait there, and the rest in the kernel.
    pub fn listen(&self, backlog: usize) -> Result<()> {
        self.device().check_call(Call::Listen)?;
        self.update(|cm, id| cm.listen(id, backlog))?;
        // A listener that serves only some of its addresses would fail silently.
        devices::listen_on_others(&self.all, self.home.load(SeqCst), self.key)
            .inspect_err(|_| self.close())
    }

    /// Chooses the device, and binds an id that is not bound yet.
    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<()> {
        self.resolve_address_within(source, destination, None)
    }

    /// Like [`Self::resolve_address`]. With a `timeout`, the event waits until the next hop towards
    /// the destination has answered.
    pub fn resolve_address_within(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.choose_device(source, Some(destination))?;
        self.device().check_call(Call::ResolveAddr)?;
        self.update(|cm, id| cm.resolve_address(id, source, destination, timeout))
    }

    pub fn resolve_route(&self) -> Result<()> {
        self.device().check_call(Call::ResolveRoute)?;
        self.update(|cm, id| cm.ids().resolve_route(id))
    }

    /// Finds the way from a datagram id to a multicast group. To receive, use [`Qp::attach`] too.
    pub fn join_group(&self, group: IpAddr) -> Result<Gid> {
        self.update(|cm, id| cm.ids().join_group(id, group))
    }

    /// The attributes that take this id's QP into `state`: Init, Rtr or Rts.
    pub fn qp_attributes(&self, state: QpState) -> Result<(QpAttr, QpMask)> {
        self.update(|cm, id| cm.qp_attributes(id, state))
    }

    /// Readies a new QP for receives to be posted. A UD QP can send as well.
    pub fn prepare(&self, qp: &Qp) -> Result<()> {
        let (attr, mask) = self.qp_attributes(QpState::Init)?;
        qp.modify(&attr, mask)?;
        if self.update(|cm, id| Ok(cm.ids().record(id)?.qp_type))? == QpType::Ud {
            qp.modify(&QpAttr { state: QpState::Rtr, ..attr }, QpMask::STATE)?;
            qp.modify(&QpAttr { state: QpState::Rts, ..attr }, QpMask::STATE | QpMask::SQ_PSN)?;
        }
        Ok(())
    }

    /// Asks the listener for a connection, or for the address of its UD QP.
    pub fn connect(&self, qp: Option<&Qp>, params: &Params) -> Result<()> {
        self.device().check_call(Call::Connect)?;
        self.begin(&with_qp(qp, params), Transport::connect)
    }

    /// Answers a request. The QP is ready to send when this returns.
    pub fn accept(&self, qp: Option<&Qp>, params: &Params) -> Result<()> {
        self.device().check_call(Call::Accept)?;
        let params = with_qp(qp, params);
        let Some(depths) = self.update(|cm, id| cm.prepare_accept(id, &params))? else {
            return self.begin(&params, Transport::accept);
        };
        if let Some(qp) = qp {
            // Until the request is accepted, the attributes give the depth that the peer serves.
            qp.note_peer_depth(self.qp_attributes(QpState::Rts)?.0.max_rd_atomic);
        }
        self.make_ready(qp, Some(depths))?;
        let (incoming_reads, outgoing_reads) = (Some(depths.incoming), Some(depths.outgoing));
        let params = Params { incoming_reads, outgoing_reads, ..params };
        self.begin(&params, Transport::accept).inspect_err(|_| Self::abandon(qp))
    }

    /// Connects or accepts by `step`, and then records the connection's QP.
    fn begin(
        &self,
        params: &Params,
        step: fn(&mut dyn Transport, IdKey, &Params) -> Result<()>,
    ) -> Result<()> {
        self.update(|cm, id| {
            step(cm, id, params)?;
            cm.ids().record_mut(id)?.is_unaccepted = false;
            cm.ids().set_qp(id, Some(params.qpn));
            Ok(())
        })
    }

    /// Completes the connection after [`EventKind::ConnectResponse`].
    pub fn establish(&self, qp: Option<&Qp>) -> Result<()> {
        self.device().live()?;
        let qp = qp.filter(|_| !self.is_iwarp());
        let ready = self.make_ready(qp, None);
        ready.and_then(|()| self.update(Transport::establish)).inspect_err(|_| Self::abandon(qp))
    }

    /// A program's reasons are [`RejectReason::CONSUMER`] and [`RejectReason::VENDOR_OPTION`].
    pub fn reject(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        self.update(|cm, id| cm.reject(id, reason, private_data))
    }

    /// Reports the accepted connection as established, because data has arrived on it.
    pub fn notify_established(&self) -> Result<()> {
        self.update(Transport::notify_established)
    }

    /// Asks the peer of an established connection to take an alternate path. If it does, both QPs
    /// load it and arm themselves. [`EventKind::AlternatePathLoaded`] or `AlternatePathRefused`
    /// follows. Call it again after each migration.
    pub fn load_alternate_path(&self, ends: PathEnds) -> Result<()> {
        self.update_ib(|cm, id| cm.load_alternate_path(id, ends))
    }

    /// Has the CM's messages follow a QP that has migrated, as they soon would by themselves.
    pub fn notify_migrated(&self) -> Result<()> {
        self.update_ib(IbCm::notify_migrated)
    }

    /// Flushes the QP, and starts a disconnection or answers the peer's.
    pub fn disconnect(&self, qp: Option<&Qp>) -> Result<()> {
        Self::abandon(qp);
        self.update(|cm, id| {
            cm.ids().set_qp(id, None);
            cm.ids().record(id)?.require(Phase::Connecting, "disconnect")?;
            cm.disconnect(id)
        })
    }

    /// Flushes the QP of a connection that has failed.
    pub fn abandon(qp: Option<&Qp>) {
        if let Some(qp) = qp {
            // Every state leads to this one.
            let _ =
                qp.modify(&QpAttr { state: QpState::Error, ..QpAttr::default() }, QpMask::STATE);
        }
    }

    /// Puts an event of the caller's own among the id's.
    pub fn post(&self, code: u32, status: i32, value: u64) -> Result<()> {
        self.update(|cm, id| {
            cm.ids().report(id, EventKind::Posted { code, status, value }, &[]);
            Ok(())
        })
    }

    /// Does what dropping does, for an id that other threads may still be using.
    pub fn close(&self) {
        update_each(&self.all, |cm| cm.close(self.key)).unwrap_or_default();
    }

    /// Takes the QP to RTS. The CM's lock is not held meanwhile, as a transition may have to wait.
    fn make_ready(&self, qp: Option<&Qp>, depths: Option<ReadDepths>) -> Result<()> {
        let Some(qp) = qp else { return Ok(()) };
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            let (mut attr, mask) = self.qp_attributes(state)?;
            if let Some(ReadDepths { incoming, outgoing }) = depths {
                (attr.max_dest_rd_atomic, attr.max_rd_atomic) = (incoming, outgoing);
            }
            qp.modify(&attr, mask)?;
        }
        Ok(())
    }
}

/// Fills in the parameters that a QP determines.
fn with_qp<'a>(qp: Option<&Qp>, params: &Params<'a>) -> Params<'a> {
    qp.map_or(*params, |qp| Params { qpn: qp.qpn(), srq: qp.init().srq.is_some(), ..*params })
}

impl Drop for Id {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Id").field(&self.key.0).finish()
    }
}
