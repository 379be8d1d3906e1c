//! Handles on XRC domains, and their SRQs and receive QPs.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use softverbs_config::Call;
use softverbs_proto::verbs::{QpCaps, QpType};
use softverbs_queues::{OpenMode, XrcDomain, XrcSrq, XrcTarget};
use softverbs_report::resources::Resource;
use softverbs_report::{Error, Result};
use softverbs_wire::Qpn;

use super::context::{Context, Pd};
use super::cq::Cq;
use super::qp::{Qp, QpInit};
use super::srq::Srq;

/// One context's handle on an XRC domain.
#[derive(Debug)]
pub struct Xrcd {
    domain: Arc<XrcDomain>,
    /// A receive QP has neither of these, and uses those of each SRQ. They stay empty.
    pd: Arc<Pd>,
    cq: Arc<Cq>,
}

impl Context {
    /// Opens the domain that belongs to `file` in all processes, or makes one that belongs to none.
    pub fn open_xrcd(self: &Arc<Self>, file: Option<(BorrowedFd<'_>, OpenMode)>) -> Result<Xrcd> {
        let device = self.device();
        device.check_call(Call::OpenXrcd)?;
        let domain = match file {
            Some(file) => {
                let member = (device.join()?, &**device.links(), &device.memory);
                device.xrc_files.open(file, member).map_err(Error::os("open the XRC domain"))?
            }
            None => Arc::default(),
        };
        Ok(Xrcd { domain, pd: self.alloc_pd()?, cq: self.create_cq(1, None, u64::MAX)? })
    }
}

impl Xrcd {
    /// Like [`Pd::create_srq`]. Its receives complete to `cq`.
    pub fn create_srq(
        &self,
        (pd, cq): (&Arc<Pd>, &Arc<Cq>),
        max_wr: u32,
        max_sge: u32,
        tag: u64,
    ) -> Result<Arc<Srq>> {
        if ![pd.context(), cq.context()].iter().all(|other| Arc::ptr_eq(other, self.pd.context())) {
            return Err(Error::Invalid("the XRC domain, the PD and the CQ must be of one context"));
        }
        let mut srq = pd.new_srq(max_wr, max_sge, tag)?;
        let member =
            XrcSrq { receives: Arc::clone(&srq.shared), cq: Arc::clone(&cq.ring), pd: pd.id() };
        srq.xrc = Some((self.domain.add_srq(member), Arc::clone(cq)));
        srq.listing
            .update(Resource::Srq { pd: pd.listing.number(), cq: Some(cq.listing.number()) });
        Ok(Arc::new(srq))
    }

    /// Creates a receive QP. `tag` identifies it in its events.
    pub fn create_qp(&self, tag: u64) -> Result<Arc<Qp>> {
        let qp = Arc::new(self.pd.new_qp(self.init(tag), Some(XrcTarget::new(&self.domain)))?);
        self.domain.add_qp(qp.qpn(), Arc::<Qp>::downgrade(&qp));
        Ok(qp)
    }

    /// Another handle on a receive QP of the domain, which any of its processes may have created.
    pub fn open_qp(&self, qpn: Qpn, tag: u64) -> Result<Arc<Qp>> {
        self.pd.device().live()?;
        self.pd.new_handle(self.init(tag), qpn, self.domain.open_qp(qpn)?).map(Arc::new)
    }

    fn init(&self, tag: u64) -> QpInit {
        QpInit {
            kind: QpType::XrcRecv,
            send_cq: Arc::clone(&self.cq),
            recv_cq: Arc::clone(&self.cq),
            srq: None,
            caps: QpCaps::default(),
            signal_all: false,
            tag,
        }
    }
}
