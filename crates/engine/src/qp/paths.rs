//! A QP and the state of its port.

use softverbs_proto::ib::{Context, Shape};
use softverbs_proto::verbs::{Host, QpType};

use super::{QpLink, QpShared, Route};
use crate::shm;

impl Route {
    #[cold]
    pub(super) fn shape_when_up(&self) -> Shape {
        match self {
            Self::Wire(route) => route.shape,
            _ => shm::SHAPE,
        }
    }

    fn set_down(&mut self, down: bool) {
        *self = match (std::mem::take(self), down) {
            (Self::Down(route), false) => *route,
            (route @ Self::Down(_), true) | (route, false) => route,
            (route, true) => Self::Down(Box::new(route)),
        };
    }
}

impl QpShared {
    /// Acts on a change of the ports.
    pub fn follow_ports(&self) {
        if self.node.settings.is_iwarp() {
            self.enter_iwarp(|attachment, core| {
                // TCP sees to an interface that is down, but knows nothing of our switch.
                if self.node.ports.topology().is_disabled(core.attr().port) {
                    attachment.cut();
                }
            });
        } else {
            self.enter(|_, cx| follow_ports(cx));
        }
    }
}

/// The ports are read under the QP's lock, so whoever comes last sees the latest.
pub(super) fn follow_ports(cx: &mut Context<'_, QpShared, QpLink<'_>>) {
    let attr = cx.core.attr();
    let port = if cx.core.spec().kind == QpType::Ud { attr.port } else { attr.address.port };
    let down = attr.state.receives() && !cx.host.node.ports.topology().is_active(port);
    if down {
        cx.host.shut_out_peers();
    }
    cx.link.route.set_down(down);
}
