//! The objects that this user's processes have on a device.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use softverbs_engine::control;
use softverbs_engine::resources::{CmId, Number, QpAttributes, Resource, ResourcePage};
use softverbs_engine::verbs::QpType;
use softverbs_sys::{IBV_SRQT_BASIC, IBV_SRQT_XRC};
use softverbs_sysfs::Adapter;

use crate::attributes::{Attr, Attributes};
use crate::request::{Refusal, Reply, Request, about};

/// So many of the longest entries fit the page that libmnl reads into.
const ENTRIES_PER_MESSAGE: usize = 8;
/// The `rdma` program shows no more of an SRQ's QPs.
const QPS_PER_SRQ: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Pd,
    Cq,
    Qp,
    CmId,
    Mr,
    Context,
    Srq,
}

impl Kind {
    const NAMED: [(Self, &str); 7] = [
        (Self::Pd, "pd"),
        (Self::Cq, "cq"),
        (Self::Qp, "qp"),
        (Self::CmId, "cm_id"),
        (Self::Mr, "mr"),
        (Self::Context, "ctx"),
        (Self::Srq, "srq"),
    ];

    fn of(resource: &Resource) -> Self {
        match resource {
            Resource::Pd { .. } => Self::Pd,
            Resource::Cq { .. } => Self::Cq,
            Resource::Qp { .. } => Self::Qp,
            Resource::CmId(_) => Self::CmId,
            Resource::Mr { .. } => Self::Mr,
            Resource::Context => Self::Context,
            Resource::Srq { .. } => Self::Srq,
        }
    }

    /// Those of its table, of an entry there, and of the number that names one.
    const fn attributes(self) -> [Attr; 3] {
        match self {
            Self::Pd => [Attr::ResPd, Attr::ResPdEntry, Attr::ResPdn],
            Self::Cq => [Attr::ResCq, Attr::ResCqEntry, Attr::ResCqn],
            Self::Qp => [Attr::ResQp, Attr::ResQpEntry, Attr::ResLqpn],
            Self::CmId => [Attr::ResCmId, Attr::ResCmIdEntry, Attr::ResCmIdn],
            Self::Mr => [Attr::ResMr, Attr::ResMrEntry, Attr::ResMrn],
            Self::Context => [Attr::ResCtx, Attr::ResCtxEntry, Attr::ResCtxn],
            Self::Srq => [Attr::ResSrq, Attr::ResSrqEntry, Attr::ResSrqn],
        }
    }
}

struct Owned {
    /// 0 for a process outside our pid namespace.
    pid: i32,
    number: Number,
    resource: Resource,
}

/// A process that is stopped cannot say what it has, and is left out.
fn gather(adapter: &Adapter) -> Result<Vec<Owned>, Refusal> {
    let mut all = Vec::new();
    for page in 0.. {
        let answers = control::ask(&adapter.settings.fabric, &control::Request::Resources { page })
            .map_err(|error| Refusal(error.errno(), "cannot reach the running processes"))?;
        let pages = answers.into_iter().filter_map(|answer| {
            Some((answer.pid, serde_json::from_value::<ResourcePage>(answer.outcome.ok()?).ok()?))
        });
        let mut is_last = true;
        for (pid, page) in pages.filter(|(_, page)| page.device == adapter.name()) {
            is_last &= page.is_last;
            let owned = |(number, resource)| Owned { pid, number, resource };
            all.extend(page.resources.into_iter().map(owned));
        }
        if is_last {
            break;
        }
    }
    // These were being destroyed.
    all.retain(|it| !matches!(it.resource, Resource::Qp { attributes: None, .. }));
    all.sort_by_key(|it| (it.pid, it.number));
    Ok(all)
}

pub(crate) fn summary(request: &Request<'_>) -> Reply {
    let summarise = |adapter| {
        let all = gather(adapter)?;
        let entries = Kind::NAMED.map(|(kind, name)| {
            let count = all.iter().filter(|it| Kind::of(&it.resource) == kind).count();
            Attributes::default()
                .with(Attr::ResSummaryEntryName, name)
                .with(Attr::ResSummaryEntryCurr, count as u64)
        });
        Ok(about(adapter).with(Attr::ResSummary, Attributes::table(Attr::ResSummaryEntry, entries)))
    };
    request.adapters()?.iter().map(summarise).collect()
}

pub(crate) fn list(request: &Request<'_>, kind: Kind) -> Reply {
    let (adapter, port, [table, entry, id]) =
        (request.adapter()?, request.optional_port()?, kind.attributes());
    let all = gather(adapter)?;
    let (uses, is_on_port) = (Uses::of(&all), |it: &&Owned| port.is_none_or(|port| it.is_on(port)));
    let mut chosen = all.iter().filter(|it| Kind::of(&it.resource) == kind).filter(is_on_port);
    if !request.is_dump {
        let wanted = request.number(id).ok_or(Refusal(libc::EINVAL, "no object is named"))?;
        let found = chosen.find(|it| it.id() == wanted);
        let found = found.ok_or(Refusal(libc::ENOENT, "there is no such object"))?;
        return Ok(vec![found.describe(about(adapter), &uses)]);
    }
    let entries: Vec<_> = chosen.map(|it| it.describe(Attributes::default(), &uses)).collect();
    let message = |some: &[_]| about(adapter).with(table, Attributes::table(entry, some.to_vec()));
    Ok(entries.chunks(ENTRIES_PER_MESSAGE).map(message).collect())
}

#[derive(Default)]
struct Uses {
    /// How many objects use each PD and each CQ.
    counts: HashMap<Number, u64>,
    /// The QPs of each SRQ.
    qps: HashMap<Number, Vec<u32>>,
}

impl Uses {
    fn of(all: &[Owned]) -> Self {
        let mut uses = Self::default();
        for owned in all {
            let used = match owned.resource {
                Resource::Mr { pd, .. } => [Some(pd), None, None],
                Resource::Srq { pd, cq } => [Some(pd), cq, None],
                Resource::Qp { qpn, pd, cqs: [send, receive], srq, .. } => {
                    srq.into_iter().for_each(|srq| uses.qps.entry(srq).or_default().push(qpn));
                    [pd, send, receive].map(Some)
                }
                _ => continue,
            };
            used.into_iter().flatten().for_each(|it| *uses.counts.entry(it).or_default() += 1);
        }
        uses.qps.values_mut().for_each(|qps| qps.sort());
        uses
    }
}

impl Owned {
    fn id(&self) -> u32 {
        if let Resource::Qp { qpn, .. } = self.resource { qpn } else { self.number }
    }

    /// The other kinds belong to all ports.
    fn is_on(&self, port: u8) -> bool {
        match &self.resource {
            Resource::Qp { attributes, .. } => {
                attributes.as_ref().is_some_and(|it| it.port == port)
            }
            Resource::CmId(id) => id.port == Some(port),
            _ => true,
        }
    }

    fn describe(&self, start: Attributes, uses: &Uses) -> Attributes {
        let [.., id] = Kind::of(&self.resource).attributes();
        let pid = Some(self.pid.cast_unsigned()).filter(|&pid| pid > 0);
        let entry = start.with(id, self.id()).with_some(Attr::ResPid, pid);
        let users = uses.counts.get(&self.number).copied().unwrap_or(0);
        match self.resource {
            Resource::Context | Resource::Qp { attributes: None, .. } => entry,
            Resource::Pd { context } => {
                entry.with(Attr::ResUsecnt, users).with(Attr::ResCtxn, context)
            }
            Resource::Cq { context, entries } => entry
                .with(Attr::ResCqe, entries)
                .with(Attr::ResUsecnt, users)
                .with(Attr::DevDim, 0_u8)
                .with(Attr::ResCtxn, context),
            Resource::Mr { pd, key, len } => {
                // Linux shows keys only to the administrator.
                let key = (softverbs_os::user() == 0).then_some(key);
                let entry = entry.with_some(Attr::ResRkey, key).with_some(Attr::ResLkey, key);
                entry.with(Attr::ResMrlen, len).with(Attr::ResPdn, pd)
            }
            Resource::Srq { pd, cq } => {
                let qps = uses.qps.get(&self.number).into_iter().flatten().take(QPS_PER_SRQ);
                let qps = qps.map(|&qpn| Attributes::default().with(Attr::ResLqpn, qpn));
                entry
                    .with(
                        Attr::ResType,
                        if cq.is_some() { IBV_SRQT_XRC } else { IBV_SRQT_BASIC } as u8,
                    )
                    .with(Attr::ResPdn, pd)
                    .with_some(Attr::ResCqn, cq)
                    .with(Attr::ResQp, Attributes::table(Attr::ResQpEntry, qps))
            }
            Resource::Qp { pd, attributes: Some(ref qp), .. } => {
                describe_qp(entry.with(Attr::ResPdn, pd), qp)
            }
            Resource::CmId(ref id) => describe_id(entry, id),
        }
    }
}

fn describe_qp(entry: Attributes, qp: &QpAttributes) -> Attributes {
    let has_peer = [QpType::Rc as u8, QpType::Uc as u8].contains(&qp.kind);
    entry
        .with_some(Attr::PortIndex, Some(u32::from(qp.port)).filter(|&port| port > 0))
        .with_some(Attr::ResRqpn, has_peer.then_some(qp.peer))
        .with_some(Attr::ResRqPsn, has_peer.then_some(qp.rq_psn))
        .with(Attr::ResSqPsn, qp.sq_psn)
        .with_some(Attr::ResPathMigState, (qp.kind != QpType::Ud as u8).then_some(qp.migration))
        .with(Attr::ResType, qp.kind)
        .with(Attr::ResState, qp.state)
}

fn describe_id(entry: Attributes, id: &CmId) -> Attributes {
    let nowhere: SocketAddr = match id.source {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    };
    entry
        .with_some(Attr::PortIndex, id.port.map(u32::from))
        .with_some(Attr::ResLqpn, id.qp.map(|(number, _)| number))
        .with_some(Attr::ResType, id.qp.map(|(_, kind)| kind))
        .with(Attr::ResPs, id.port_space)
        .with(Attr::ResState, id.state as u8)
        .with(Attr::ResSrcAddr, id.source)
        .with(Attr::ResDstAddr, id.destination.unwrap_or(nowhere))
}
