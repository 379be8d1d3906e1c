//! Who gets a broadcast: a multicast group, or a list of peers.
//!
//! A list names GIDs, but a datagram needs a QP number too, and that changes with each start. So an
//! interface *introduces* itself to each listed peer, by a REQ to a service that depends only on
//! the Q_Key. The answer is always a REJ, with the peer's own introduction.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use softverbs::{
    CompletionQueue, ConnectOptions, ConnectRequest, Destination, ErrorKind, Listener,
    ProtectionDomain, Qpn, QueuePair, QueuePairOptions, Target,
};

use crate::datagrams::Datagrams;
use crate::wire::link::{LinkAddress, UdQp};
use crate::{Config, Error, Result};

/// How often a peer is tried that has not answered, or that would not find us if it restarted.
const INTERVAL: Duration = Duration::from_secs(2);
/// The same, for one that lists us too.
const MUTUAL_INTERVAL: Duration = Duration::from_secs(30);
/// How long a peer that we do not list stays after its last introduction.
const LIFETIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    link: LinkAddress,
    lists_receiver: bool,
}

impl Introduction {
    const MAGIC: &[u8] = b"svipoib1";

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (link, rest) = bytes.strip_prefix(Self::MAGIC)?.split_at_checked(LinkAddress::LEN)?;
        Some(Self { link: LinkAddress::parse(link).ok()?, lists_receiver: *rest.first()? != 0 })
    }

    fn to_bytes(self) -> Vec<u8> {
        [Self::MAGIC, &self.link.to_bytes(), &[self.lists_receiver.into()]].concat()
    }
}

struct Member {
    is_listed: bool,
    destination: Option<Destination>,
    /// Carries our introduction, while that is under way.
    request_qp: Option<QueuePair>,
    /// When to introduce ourselves, or if it is not listed, to remove it.
    due: Instant,
}

/// A member that has become known, or has restarted.
pub struct NewMember {
    pub destination: Destination,
    pub replaces: Option<UdQp>,
}

pub struct Members {
    pub group: Option<Destination>,
    /// Absent if another interface at this GID has the service.
    pub listener: Option<Listener>,
    members: HashMap<IpAddr, Member>,
    own: LinkAddress,
    service: u64,
    domain: ProtectionDomain,
    qp_options: QueuePairOptions,
}

impl Members {
    pub fn new(
        config: &Config,
        own: LinkAddress,
        datagrams: &Datagrams,
        (domain, completions): (&ProtectionDomain, &CompletionQueue),
    ) -> Result<Self> {
        let (gid, due) = (own.gid(), Instant::now());
        // Beside the services of connected mode, whose second byte is 0.
        let service = 0x10ff << 48 | u64::from(config.qkey);
        let listener = match domain.device().listen(Target::Service { address: gid, id: service }) {
            Err(error) if error.kind() == ErrorKind::AddressInUse && config.peers.is_empty() => {
                None
            }
            Err(error) if error.kind() == ErrorKind::AddressInUse => {
                let problem = format!("another interface at {gid} has the same Q_Key: {error}");
                return Err(Error::Invalid(problem));
            }
            listener => Some(listener?),
        };
        let listed = || Member { is_listed: true, destination: None, request_qp: None, due };
        let others = config.peers.iter().filter(|&&peer| peer != gid);
        Ok(Self {
            group: config.group_for(gid).map(|group| datagrams.join(group)).transpose()?,
            members: others.map(|&peer| (peer, listed())).collect(),
            domain: domain.clone(),
            qp_options: QueuePairOptions::reliable(completions).sends(1).receives(1),
            listener,
            own,
            service,
        })
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.group
            .iter()
            .chain(self.members.values().filter_map(|member| member.destination.as_ref()))
    }

    /// The listed peers that have not answered.
    pub fn missing(&self) -> impl Iterator<Item = IpAddr> {
        self.members.iter().filter(|(_, member)| member.destination.is_none()).map(|(&gid, _)| gid)
    }

    fn introduction_for(&self, gid: IpAddr) -> Vec<u8> {
        let lists_receiver = self.members.get(&gid).is_some_and(|member| member.is_listed);
        Introduction { link: self.own, lists_receiver }.to_bytes()
    }

    fn introduce(&self, gid: IpAddr) -> softverbs::Result<QueuePair> {
        let qp = self.domain.create_queue_pair(&self.qp_options)?;
        let options = ConnectOptions::new().private_data(&self.introduction_for(gid));
        let options = options.source((self.own.gid(), 0).into()).timeout(INTERVAL);
        qp.start_connect(Target::Service { address: gid, id: self.service }, &options).map(|()| qp)
    }

    /// Makes the introductions that are due, and returns when to call again.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        self.members.retain(|_, member| member.is_listed || now < member.due);
        let due = self.members.iter().filter(|(_, member)| member.due <= now);
        let started: Vec<_> = due.map(|(&gid, _)| (gid, self.introduce(gid).ok())).collect();
        for (gid, request_qp) in started {
            self.members
                .entry(gid)
                .and_modify(|it| (it.request_qp, it.due) = (request_qp, now + INTERVAL));
        }
        self.members.values().map(|member| member.due).min()
    }

    /// Introduces us again at once to `gid`, which has not answered a probe. It may have restarted
    /// with a list that lacks us, and then our probes go to a QP that has gone.
    pub fn suspect_restart(&mut self, gid: IpAddr, now: Instant) {
        let member = self.members.get_mut(&gid);
        if let Some(member) = member.filter(|it| it.is_listed && it.due > now + INTERVAL) {
            member.due = now;
        }
    }

    /// Answers a peer's introduction, and returns it if it is well-formed.
    pub fn answer(&self, request: ConnectRequest) -> Option<Introduction> {
        let gid = request.peer().address.ip().to_canonical();
        let introduction = Introduction::parse(&request.peer().private_data);
        let introduction = introduction.filter(|it| it.link.gid() == gid)?;
        // The peer will try again.
        let _ = request.reject(&self.introduction_for(gid));
        Some(introduction)
    }

    /// Ends our introduction by `qp`, if it was one, and returns the answer that `error` brings.
    pub fn finish_introduction(
        &mut self,
        qp: Qpn,
        error: &softverbs::Error,
    ) -> Option<Introduction> {
        let is_it = |request: &QueuePair| request.number() == qp;
        let (&gid, member) =
            self.members.iter_mut().find(|(_, it)| it.request_qp.as_ref().is_some_and(is_it))?;
        member.request_qp = None;
        Introduction::parse(&error.rejection()?.private_data).filter(|it| it.link.gid() == gid)
    }

    pub fn admit(&mut self, who: Introduction, via: &Datagrams, now: Instant) -> Option<NewMember> {
        let ud_qp = who.link.ud_qp;
        if self.members.len() >= Config::MAX_PEERS && !self.members.contains_key(&ud_qp.gid) {
            return None;
        }
        let unlisted = Member { is_listed: false, destination: None, request_qp: None, due: now };
        let member = self.members.entry(ud_qp.gid).or_insert(unlisted);
        member.due = now
            + match (member.is_listed, who.lists_receiver) {
                (false, _) => LIFETIME,
                (true, false) => INTERVAL,
                (true, true) => MUTUAL_INTERVAL,
            };
        let replaces = member.destination.as_ref().map(|it| UdQp { qpn: it.queue_pair(), ..ud_qp });
        if replaces == Some(ud_qp) {
            return None;
        }
        let destination = member.destination.insert(via.destination(ud_qp).ok()?).clone();
        Some(NewMember { destination, replaces })
    }
}

#[cfg(test)]
mod tests {
    use softverbs::Fabric;

    use super::*;

    #[test]
    fn a_silent_peer_is_called_at_once_but_not_again_and_again() -> Result<()> {
        let device = Fabric::new()?.device()?;
        let (domain, completions) = (device.create_domain()?, device.create_completion_queue(1)?);
        let (mut config, gid) = (Config::new("ib0"), IpAddr::from([127, 0, 0, 2]));
        config.peers.push(gid);
        let datagrams = Datagrams::new(&domain, &completions, (Fabric::ADDRESS, config.qkey), 1)?;
        let own = LinkAddress { ud_qp: datagrams.own, takes_connections: true };
        let mut members = Members::new(&config, own, &datagrams, (&domain, &completions))?;

        let link = LinkAddress { ud_qp: UdQp { qpn: Qpn(77), gid }, ..own };
        let now = Instant::now();
        members.admit(Introduction { link, lists_receiver: true }, &datagrams, now);
        assert_eq!(members.advance(now), Some(now + MUTUAL_INTERVAL));
        for later in [now, now + INTERVAL / 2] {
            members.suspect_restart(gid, later);
            assert_eq!(members.advance(later), Some(now + INTERVAL));
        }
        Ok(())
    }
}
