//! The responder's side of the direct route, which opens our memory to trusted peers.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{SealFlags, fcntl_add_seals};
use rustix::process::{PTracer, set_ptracer};
use softverbs_os::mapping::{Mapping, View};
use softverbs_os::{Fd, unix};
use softverbs_proto::verbs::Core;
use softverbs_wire::{Psn, Qpn};

use super::qps::{PublishedQps, QpAccess};
use crate::guard::rseq::RseqCopier;
use crate::keys::Keys;

/// What a device publishes for the direct route, other than its keys.
pub struct Owner {
    qps: Mapping<PublishedQps>,
    qps_fd: Fd,
    /// A page at a random address, which every direct access touches first.
    ///
    /// A pid is not an address space: after `exec`, or once the pid is reused, it names another
    /// program. That program lacks this page, so the call fails with nothing written.
    probe: View,
}

impl Owner {
    /// `lift_yama` lets any process of our user attach to this one.
    pub fn new(lift_yama: bool) -> io::Result<Self> {
        let (qps, qps_fd) = Mapping::shared("softverbs-qps")?;
        // One peer must not be able to publish a QP of ours to another.
        fcntl_add_seals(&qps_fd, SealFlags::FUTURE_WRITE)?;
        RseqCopier::prepare();
        if lift_yama {
            // It fails where there is no Yama, and so nothing to lift.
            let _ = set_ptracer(PTracer::Any);
        }
        Ok(Self { qps, qps_fd, probe: View::distant_page()? })
    }

    /// Sends the message from which the peer makes a `Grant`.
    pub fn grant(&self, keys: &Keys, peer: impl AsFd) {
        if let Some(keys) = keys.published_file() {
            let files = [keys.as_fd(), self.qps_fd.as_fd()];
            let _ = unix::send(peer, &self.probe.start().expose_provenance().to_ne_bytes(), &files);
        }
    }

    #[inline]
    pub fn publish_qp(&self, core: &Core, expected: Psn, path_tag: u16) {
        if core.is_on_infiniband() {
            self.qps.of(core.spec().qpn).publish_path(path_tag, core.pkey());
        }
        let access =
            QpAccess::new(core.attr().dest_qp, core.attr().path_mtu, core.serves(), core.spec().pd);
        self.qps.of(core.spec().qpn).publish(access, expected);
    }

    /// Returns whether it was published.
    pub fn withdraw_qp(&self, qpn: Qpn) -> bool {
        self.qps.of(qpn).withdraw()
    }
}
