//! The id: an RDMA program's socket.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use softverbs_proto::cm::{Ece, ReadDepths};
use softverbs_proto::verbs::{QpAttr, QpMask, QpState, QpType};
use softverbs_wire::cm::{PortSpace, RejectReason};

use super::record::{Phase, Record};
use super::{Access, Channel, Error, IdOption, Params, PathEnds, Result, Route, State, several};
use crate::explain::Diagnosis;
use crate::{Call, Device, Qp};

/// Names an id in its events. No two ids ever have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IdKey(pub(super) u64);

/// A listener, one end of a connection, or one end of a datagram service's lookup.
///
/// No call waits for a peer: what follows from it arrives on the id's [`Channel`]. An id does not
/// own a QP. Calls that move one through its states take it as an argument, and with `None` leave
/// that to the caller and [`Id::qp_attributes`].
///
/// Dropping an id rejects or disconnects its connection, and frees its port.
pub struct Id {
    /// The devices of its channel, and which of them it uses.
    all: Arc<[Access]>,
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
            (several::first_for(&channel.all, qp_type), Record::new(channel.key, space, qp_type));
        channel.all[home].device.check_call(Call::CreateId)?;
        let key = channel.all[home].update(|state| Ok(state.insert(record)))?;
        Ok(Self::adopt(channel.all.clone(), home, key))
    }

    pub(super) fn adopt(all: Arc<[Access]>, home: usize, key: IdKey) -> Self {
        Self { all, home: home.into(), key }
    }

    fn access(&self) -> &Access {
        &self.all[self.home.load(SeqCst)]
    }

    fn update<T>(&self, change: impl FnOnce(&mut State, IdKey) -> Result<T>) -> Result<T> {
        self.access().update(|state| change(state, self.key))
    }

    /// For what also concerns the other devices of a wildcard listener.
    fn update_all(&self, change: impl Fn(&mut State, IdKey)) -> Result<()> {
        let update = |state: &mut State| {
            change(state, self.key);
            Ok(())
        };
        self.all.iter().try_for_each(|access| access.update(update))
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
        let (phase, route, qp_type) = self.update(|state, id| {
            state.record(id).map(|record| (record.phase, record.route.clone(), record.qp_type))
        })?;
        let source = match phase {
            Phase::Unbound => source.map(|source| source.ip()),
            Phase::Bound if route.endpoint.is_none() => None,
            _ => return Ok(()),
        };
        let chosen = several::choose(&self.all, qp_type, source, destination);
        if let Some(chosen) = chosen.filter(|&chosen| chosen != self.home.load(SeqCst)) {
            several::relocate(self.key, self.access(), &self.all[chosen])?;
            self.home.store(chosen, SeqCst);
        }
        Ok(())
    }

    /// The device that it uses, once it has an address other than a wildcard.
    pub fn device(&self) -> &Arc<Device> {
        &self.access().device
    }

    pub fn key(&self) -> IdKey {
        self.key
    }

    /// Whether its connections are made by MPA, which readies the QP by itself.
    pub fn is_iwarp(&self) -> bool {
        self.device().settings().is_iwarp()
    }

    pub fn route(&self) -> Route {
        self.update(|state, id| Ok(state.record(id)?.route.clone())).unwrap_or_default()
    }

    /// Why the latest of its events that report a failure came about.
    pub fn last_error(&self) -> Option<Diagnosis> {
        self.update(|state, id| Ok(state.record(id)?.last_error)).ok().flatten()
    }

    /// The vendor options that the peer sent, if any.
    pub fn remote_ece(&self) -> Ece {
        self.update(|state, id| Ok(state.ib_remote_ece(id))).unwrap_or_default()
    }

    pub fn set_option(&self, option: IdOption) -> Result<()> {
        if let IdOption::AlternatePath(_) = option {
            self.require_paths()?;
        }
        self.update(|state, id| state.record_mut(id)?.set_option(option))
    }

    /// Sends the id's events to another channel, including those that wait.
    pub fn migrate(&self, channel: &Channel) -> Result<()> {
        let same =
            self.all.iter().zip(channel.all.iter()).all(|(ours, theirs)| ours.is_same(theirs));
        if !same || self.all.len() != channel.all.len() {
            return Err(Error::OtherDevice);
        }
        self.update_all(|state, id| state.migrate(id, channel.key))
    }

    /// Port 0 asks for any free one.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.choose_device(Some(address), None)?;
        self.device().check_call(Call::BindAddr)?;
        self.update(|state, id| state.bind(id, address))
    }

    /// `backlog` limits the requests from other hosts that wait in the channel. 0 means 1,024.
    /// On iWARP it is ignored: 128 wait there, and the rest in the kernel.
    pub fn listen(&self, backlog: usize) -> Result<()> {
        self.device().check_call(Call::Listen)?;
        self.update(|state, id| state.listen(id, backlog))?;
        // A listener that serves only some of its addresses would fail without a word.
        several::listen_on_others(&self.all, self.home.load(SeqCst), self.key)
            .inspect_err(|_| self.close())
    }

    /// Chooses the device, and binds an id that is not bound yet.
    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<()> {
        self.choose_device(source, Some(destination))?;
        self.device().check_call(Call::ResolveAddr)?;
        self.update(|state, id| state.resolve_address(id, source, destination))
    }

    pub fn resolve_route(&self) -> Result<()> {
        self.device().check_call(Call::ResolveRoute)?;
        self.update(State::ib_resolve_route)
    }

    /// Finds the way from a datagram id to a multicast group. To receive, use [`Qp::attach`] too.
    pub fn join_group(&self, group: IpAddr) -> Result<()> {
        self.update(|state, id| state.join_group(id, group))
    }

    /// The attributes that take this id's QP into `state`: Init, Rtr or Rts.
    pub fn qp_attributes(&self, state: QpState) -> Result<(QpAttr, QpMask)> {
        if self.is_iwarp() {
            return self.update(|cm, id| cm.iwarp_qp_attributes(id, state));
        }
        self.update(|cm, id| cm.ib_qp_attributes(id, state))
    }

    /// Readies a new QP for receives to be posted. A UD QP can send as well.
    pub fn prepare(&self, qp: &Qp) -> Result<()> {
        let (attr, mask) = self.qp_attributes(QpState::Init)?;
        qp.modify(&attr, mask)?;
        if self.qp_type()? == QpType::Ud {
            qp.modify(&QpAttr { state: QpState::Rtr, ..attr }, QpMask::STATE)?;
            qp.modify(&QpAttr { state: QpState::Rts, ..attr }, QpMask::STATE | QpMask::SQ_PSN)?;
        }
        Ok(())
    }

    /// Asks the listener for a connection, or for the address of its UD QP.
    pub fn connect(&self, qp: Option<&Qp>, params: &Params) -> Result<()> {
        self.device().check_call(Call::Connect)?;
        let params = describing(qp, params);
        let connect = if self.is_iwarp() { State::iwarp_connect } else { State::ib_connect };
        self.begin(&params, |state, id| connect(state, id, &params))
    }

    /// Answers a request. The QP is ready to send when this returns.
    pub fn accept(&self, qp: Option<&Qp>, params: &Params) -> Result<()> {
        self.device().check_call(Call::Accept)?;
        let params = describing(qp, params);
        if self.is_iwarp() {
            return self.begin(&params, |state, id| state.iwarp_accept(id, &params));
        }
        if self.qp_type()? == QpType::Ud {
            return self.update(|state, id| state.ib_accept_datagrams(id, &params));
        }
        let depths = self.update(|state, id| state.ib_accept_depths(id, &params))?;
        if let Some(qp) = qp {
            // Until it has accepted, this is what the peer serves.
            qp.shared.note_peer_depth(self.qp_attributes(QpState::Rts)?.0.max_rd_atomic);
        }
        self.make_ready(qp, Some(depths))?;
        let accepted = self.begin(&params, |state, id| state.ib_accept(id, &params, depths));
        accepted.inspect_err(|_| Self::abandon(qp))
    }

    /// Takes the step that gives the connection its QP.
    fn begin(
        &self,
        params: &Params,
        step: impl FnOnce(&mut State, IdKey) -> Result<()>,
    ) -> Result<()> {
        self.update(|state, id| step(state, id).map(|()| state.order_after(id, Some(params.qpn))))
    }

    /// Completes the connection after [`EventKind::ConnectResponse`](super::EventKind).
    pub fn establish(&self, qp: Option<&Qp>) -> Result<()> {
        if self.is_iwarp() {
            return self.update(State::iwarp_ignore);
        }
        let established = self.make_ready(qp, None).and_then(|()| self.update(State::ib_establish));
        established.inspect_err(|_| Self::abandon(qp))
    }

    /// A program's reasons are [`RejectReason::CONSUMER`] and [`RejectReason::VENDOR_OPTION`].
    pub fn reject(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        if self.is_iwarp() {
            return self.update(|state, id| state.iwarp_reject(id, private_data));
        }
        self.update(|state, id| state.ib_reject(id, reason, private_data))
    }

    /// Reports the accepted connection as established, because data has arrived on it.
    pub fn notify_established(&self) -> Result<()> {
        if self.is_iwarp() {
            return self.update(State::iwarp_ignore);
        }
        self.update(State::ib_notify_established)
    }

    /// Asks the peer of an established connection to take an alternate path. If it does, both QPs
    /// load it and arm themselves. [`EventKind::AlternatePathLoaded`](super::EventKind) or
    /// `AlternatePathRefused` follows. Call it again after each migration.
    pub fn load_alternate_path(&self, ends: PathEnds) -> Result<()> {
        self.require_paths()?;
        self.update(|state, id| state.ib_load_alternate(id, ends))
    }

    /// Has the CM's messages follow a QP that has migrated, as they soon would by themselves.
    pub fn notify_migrated(&self) -> Result<()> {
        self.require_paths()?;
        self.update(State::ib_notify_migrated)
    }

    fn require_paths(&self) -> Result<()> {
        let unsupported = crate::Error::Unsupported("iWARP has no path migration");
        if self.is_iwarp() { Err(unsupported.into()) } else { Ok(()) }
    }

    /// Flushes the QP, and starts a disconnection or answers the peer's.
    pub fn disconnect(&self, qp: Option<&Qp>) -> Result<()> {
        Self::abandon(qp);
        let disconnect =
            if self.is_iwarp() { State::iwarp_disconnect } else { State::ib_disconnect };
        self.update(|state, id| {
            state.order_after(id, None);
            disconnect(state, id)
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
        self.update(|state, id| {
            state.report(id, super::EventKind::Posted { code, status, value }, &[]);
            Ok(())
        })
    }

    /// Does what dropping does, for an id that other threads may still be using.
    pub fn close(&self) {
        self.update_all(State::close).unwrap_or_default();
    }

    fn qp_type(&self) -> Result<QpType> {
        self.update(|state, id| Ok(state.record(id)?.qp_type))
    }

    /// The CM's lock is not held meanwhile, as a QP's transition can wait for its own.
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

fn describing<'a>(qp: Option<&Qp>, params: &Params<'a>) -> Params<'a> {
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
