//! The device's end of the control channel.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde_json::Value;
use softverbs_device::{Control, Management};
use softverbs_link::progress::{Wake, Watch};
use softverbs_os::{self as os, lock, trust, unix};
use softverbs_port::names::control_sockets;
use softverbs_proto::time::Time;

use super::message::{self, Unreadable};
use super::{Request, change_log, own_user};

/// Connections whose request has yet to come. Beyond this the oldest is closed.
const MAX_WAITING: usize = 16;
/// Connections taken at once, before packets get their turn.
const BATCH: usize = 8;
/// How long to leave connections waiting when we are out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct ControlChannel;

struct Listener {
    device: Weak<Management>,
    socket: Watch,
    waiting: Mutex<VecDeque<Watch>>,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Control for ControlChannel {
    fn catch_up(&self, device: &Management) {
        change_log::catch_up(device, None);
    }

    /// `None` if no name can be had: the device then works, out of the reach of commands.
    fn listen(
        &self,
        device: &Arc<Management>,
        heard_until: Time,
    ) -> Option<Arc<dyn AsFd + Send + Sync>> {
        let (socket, place) = control_sockets(&device.env().settings.fabric)
            .map(|name| unix::listen(&name))
            .zip(0..)
            .find(|(outcome, _)| !matches!(outcome, Err(Errno::ADDRINUSE)))?;
        let socket = socket.ok()?;
        device.inventory.set_place(place);
        // It is looked up now, since the program may change its root.
        trust::maps_every_user();
        // With the name bound and not yet served, no change is missed or made out of order.
        change_log::catch_up(device, Some(heard_until));
        let listener = Arc::new(Listener {
            device: Arc::downgrade(device),
            socket: device.env().reactor.watch(socket),
            waiting: Mutex::default(),
        });
        listener.socket.start(&listener).ok()?;
        Some(listener)
    }
}

/// Answers the request on `socket`. Returns `false` if it has not come yet.
fn serve(device: &Management, socket: &Watch) -> bool {
    let answer = match message::receive::<Request>(socket) {
        Err(Unreadable::NotYet) => return false,
        Ok(request) if !request.changes_anything() && unix::has_hung_up(socket) => return true,
        Ok(request) => request.carry_out(device),
        Err(error) => Err(error.to_string()),
    };
    if let Err(error) = message::send(socket, &answer) {
        let _ = message::send(socket, &Err::<Value, _>(format!("cannot answer: {error}")));
    }
    true
}

impl Wake for Listener {
    fn on_ready(self: Arc<Self>) {
        let Some(device) = self.device.upgrade() else { return };
        let reactor = &device.env().reactor;
        let mut waiting = lock(&self.waiting);
        waiting.retain(|socket| !serve(&device, socket));
        for _ in 0..BATCH {
            let socket = match unix::accept(&self.socket) {
                Ok(socket) if own_user(&socket).is_some() => reactor.watch(socket),
                Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(Errno::AGAIN) => break,
                Err(_) => {
                    self.socket.set_interest(EventFlags::empty());
                    reactor.wake_at(os::now() + ACCEPT_PAUSE, Arc::<Self>::downgrade(&self));
                    break;
                }
            };
            if !serve(&device, &socket) && socket.start(&self).is_ok() {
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
