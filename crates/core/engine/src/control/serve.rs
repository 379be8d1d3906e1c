//! The device's end of the control channel.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde_json::Value;

use super::message::{self, Unreadable};
use super::{Request, ledger, own_user, socket_names};
use crate::node::Node;
use crate::os::{self, lock, unix};
use crate::progress::{Wake, Watch};
use crate::shm::trust;

/// Connections whose request has yet to come. The oldest makes way for a new one.
const MAX_WAITING: usize = 16;
/// Connections taken at once, before packets get their turn.
const BATCH: usize = 8;
/// How long to leave connections waiting when we are out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Listener {
    node: Weak<Node>,
    pub socket: Watch,
    waiting: Mutex<VecDeque<Watch>>,
}

impl Listener {
    /// Also catches up with earlier changes. `None` if no name can be had: the device then works,
    /// out of the reach of commands.
    pub fn open(node: &Arc<Node>) -> Option<Arc<Self>> {
        let socket = socket_names(&node.settings.fabric)
            .map(|name| unix::listen(&name))
            .find(|outcome| !matches!(outcome, Err(Errno::ADDRINUSE)))?
            .ok()?;
        // It is looked up now, since the program may change its root.
        trust::maps_every_user();
        // With the name bound and not yet served, no change is missed or made out of order.
        ledger::catch_up(node, true);
        let listener = Arc::new(Self {
            node: Arc::downgrade(node),
            socket: node.reactor.watch(socket),
            waiting: Mutex::default(),
        });
        listener.socket.start(&listener).ok().map(|()| listener)
    }
}

/// Answers the request on `socket`. Returns `false` if it has not come yet.
fn serve(node: &Arc<Node>, socket: &Watch) -> bool {
    let answer = match message::receive::<Request>(socket) {
        Err(Unreadable::NotYet) => return false,
        Ok(request) if !request.changes_anything() && unix::has_hung_up(socket) => return true,
        Ok(request) => request.carry_out(node),
        Err(error) => Err(error.to_string()),
    };
    if let Err(error) = message::send(socket, &answer) {
        let _ = message::send(socket, &Err::<Value, _>(format!("cannot answer: {error}")));
    }
    true
}

impl Wake for Listener {
    fn on_ready(self: Arc<Self>) {
        let Some(node) = self.node.upgrade() else { return };
        let mut waiting = lock(&self.waiting);
        waiting.retain(|socket| !serve(&node, socket));
        for _ in 0..BATCH {
            let socket = match unix::accept(&self.socket) {
                Ok(socket) if own_user(&socket).is_some() => node.reactor.watch(socket),
                Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(Errno::AGAIN) => break,
                Err(_) => {
                    self.socket.set_interest(EventFlags::empty());
                    node.reactor.wake_at(os::now() + ACCEPT_PAUSE, Arc::<Self>::downgrade(&self));
                    break;
                }
            };
            if !serve(&node, &socket) && socket.start(&self).is_ok() {
                if waiting.len() == MAX_WAITING {
                    waiting.pop_front();
                }
                waiting.push_back(socket);
            }
        }
    }

    fn on_timer(self: Arc<Self>) {
        self.socket.set_interest(EventFlags::IN);
    }
}
