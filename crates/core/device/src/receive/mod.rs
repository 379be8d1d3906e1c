//! Where the links deliver: finding the QP for a packet, and handing the packet to its transport.

mod local;
mod multicast;
mod wire;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use softverbs_link::Environment;
use softverbs_proto::ib::Packet;
use softverbs_proto::verbs::Discard;
use softverbs_report::Carrier;
use softverbs_wire::Gid;

use crate::qp::{self, QpContext, QpTable};

pub(crate) struct Dispatcher {
    env: Arc<Environment>,
    qps: Arc<QpTable>,
    /// The multicast groups to which QPs are attached.
    groups: Mutex<HashMap<Gid, multicast::Group>>,
}

impl Dispatcher {
    pub fn new(env: &Arc<Environment>, qps: &Arc<QpTable>) -> Arc<Self> {
        Arc::new(Self { env: Arc::clone(env), qps: Arc::clone(qps), groups: Mutex::default() })
    }
}

fn deliver_datagram(qp: &QpContext, packet: &Packet<'_>, by: Carrier) -> Result<(), Discard> {
    qp.enter_ib(|transport, cx| qp::receive_datagram(transport, cx, packet, by))
        .unwrap_or(Err(Discard::BadOpcode))
}
