//! A QP's stream on its socket.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_proto::iwarp::{Ending, Role, Stream, Terms};
use softverbs_proto::verbs::{Core, QpState};

use super::closing;
use super::tcp::{self, Tap, Tcp};
use crate::fault::{Direction, Impaired, Stalls};
use crate::node::Node;
use crate::os::fork::Fd;
use crate::os::{self, lock};
use crate::progress::{Contention, Polled, Socket, Wake};
use crate::qp::QpShared;
use crate::{Carrier, Error, Result};

/// Under `--strict`, a server that speaks first is reported, and must get to its exit status.
const STRICT_HOLD: Duration = Duration::from_secs(1);
/// When a server on another host that has said nothing is reminded of our first FPDU.
const REMINDERS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];

/// How an iWARP QP's connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamState {
    /// The QP has accepted, and its requests wait until the peer has sent its first FPDU.
    AwaitingFirstFpdu,
    Open,
    Ended(Ending),
}

/// What the pollers and the connection manager hold of a stream.
pub(crate) struct Connection {
    qp: Weak<QpShared>,
    peer: Option<SocketAddr>,
    /// It can be read without the QP, which may have gone.
    state: Mutex<StreamState>,
    /// Told of each change by way of the progress thread: its lock comes before the QP's.
    observer: Weak<dyn Wake>,
}

struct Live {
    stream: Stream,
    socket: Socket,
    tap: Tap,
    stalls: Stalls,
    /// What has been passed on so far.
    holding: bool,
    awaits: (bool, bool),
}

/// The part of a QP that iWARP has in place of a transport. It lies behind the QP's lock.
#[derive(Default)]
pub(crate) struct Attachment {
    /// Kept after the end, to say why.
    connection: Option<Arc<Connection>>,
    live: Option<Box<Live>>,
}

impl Attachment {
    /// Whether requests wait for a first FPDU that is no ready-to-receive message.
    #[inline]
    pub fn is_holding(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.holding && live.stream.terms().rtr.is_empty())
    }

    /// The other end of its latest connection.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.connection.as_ref()?.peer
    }

    /// Whether a connection may be made with the QP.
    pub fn is_idle(&self, core: &Core) -> bool {
        self.live.is_none() && matches!(core.state(), QpState::Reset | QpState::Init | QpState::Rtr)
    }

    /// Ends the connection as a broken path would, but at once.
    pub fn cut(&self) {
        if let Some(live) = &self.live {
            let _ = rustix::net::shutdown(&live.socket, rustix::net::Shutdown::Both);
        }
    }

    /// Sends what can be sent, and notices if the QP has left service.
    #[inline]
    pub fn transmit(&mut self, core: &mut Core, qp: &QpShared) {
        core.flush(qp);
        self.drive(qp, |stream, tcp| stream.transmit(core, qp, tcp));
    }

    /// Goes on in both directions, after a fault has stalled the stream.
    pub fn resume(&mut self, core: &mut Core, qp: &QpShared) {
        self.live.iter_mut().for_each(|live| live.stalls.stop_waiting());
        self.drive(qp, |stream, tcp| stream.receive(core, qp, tcp));
        self.transmit(core, qp);
    }

    /// Runs `call` on the stream, if there is one, and acts on how that leaves it.
    #[inline]
    fn drive<R: Default>(
        &mut self,
        qp: &QpShared,
        call: impl FnOnce(&mut Stream, &mut Impaired<'_>) -> R,
    ) -> R {
        let Some((live, connection)) = self.live.as_mut().zip(self.connection.as_ref()) else {
            return R::default();
        };
        let tcp = Tcp { socket: live.socket.as_fd(), tap: &mut live.tap };
        let pipe = &mut Impaired { tcp, qp, stalls: &mut live.stalls };
        let result = call(&mut live.stream, pipe);
        let waits = |direction| live.stalls.waits(direction);
        let awaits = (!waits(Direction::In), live.stream.is_blocked() && !waits(Direction::Out));
        if live.holding && !live.stream.is_holding() {
            live.holding = false;
            connection.publish(qp, StreamState::Open);
        }
        if let Some(ending) = live.stream.ending() {
            connection.publish(qp, StreamState::Ended(ending));
            self.hang_up(qp);
        } else if live.awaits != awaits {
            live.awaits = awaits;
            live.socket.await_only(awaits);
        }
        result
    }

    #[cold]
    fn hang_up(&mut self, qp: &QpShared) {
        if let Some(live) = self.live.take()
            && let Ok(socket) = tcp::duplicate(&live.socket)
        {
            closing::close(&qp.node, socket, live.tap, live.stream.into_unsent());
        }
    }
}

impl Connection {
    /// Makes `qp` ready to send on a socket whose start-up is over.
    pub fn open(
        qp: &QpShared,
        terms: Terms,
        (socket, mut tap): (Fd, Tap),
        observer: Weak<dyn Wake>,
    ) -> Result<Arc<Self>> {
        tap.follow(&terms);
        let holding = terms.role == Role::Responder;
        let state = if holding { StreamState::AwaitingFirstFpdu } else { StreamState::Open };
        let peer = tcp::peer_address(&socket).ok();
        let is_far = tcp::ends(&socket).is_some_and(|(ours, theirs)| ours.ip() != theirs.ip());
        let connection =
            Arc::new(Self { qp: qp.me.clone(), peer, state: Mutex::new(state), observer });
        qp.enter_iwarp(|attachment, core| {
            if !attachment.is_idle(core) {
                return Err(Error::Invalid("the QP has been connected or taken out of service"));
            }
            qp.faults.set_stream_ends(tcp::ends(&socket));
            let socket = qp.node.sockets.add(socket);
            socket.start(&connection).map_err(Error::os("poll a connection"))?;
            qp.meter.switch_to(Carrier::Iwarp);
            let stream = Stream::new(terms, core, qp);
            *attachment = Attachment {
                connection: Some(Arc::clone(&connection)),
                live: Some(Box::new(Live {
                    stream,
                    socket,
                    tap,
                    stalls: Stalls::default(),
                    holding,
                    awaits: (true, false),
                })),
            };
            attachment.transmit(core, qp);
            Ok(())
        })?;
        let settings = &qp.node.settings;
        let hold = settings.iwarp.hold.or(settings.strict.then_some(STRICT_HOLD));
        let reminders = REMINDERS.into_iter().filter(|_| !holding && is_far);
        for delay in hold.filter(|_| holding && terms.rtr.is_empty()).into_iter().chain(reminders) {
            qp.node.reactor.wake_at(os::now() + delay, Arc::<Self>::downgrade(&connection));
        }
        Ok(connection)
    }

    pub fn state(&self) -> StreamState {
        *lock(&self.state)
    }

    #[cold]
    fn publish(&self, qp: &QpShared, new: StreamState) {
        *lock(&self.state) = new;
        qp.node.reactor.wake_at(os::now(), self.observer.clone());
    }

    /// Does nothing if the QP has gone, or has gone on to another connection.
    #[inline]
    fn drive<R: Default>(
        &self,
        contention: Contention,
        call: impl FnOnce(&mut Stream, &mut Core, &QpShared, &mut Impaired<'_>) -> R,
    ) -> Option<R> {
        let qp = self.qp.upgrade()?;
        qp.try_enter_iwarp(contention, |attachment, core| {
            let is_ours = attachment.connection.as_deref().is_some_and(|it| std::ptr::eq(it, self));
            is_ours.then(|| attachment.drive(&qp, |stream, tcp| call(stream, core, &qp, tcp)))
        })?
    }

    /// Returns whether any bytes moved.
    #[inline]
    pub fn receive(&self, contention: Contention) -> bool {
        let moved = self.drive(contention, |stream, core, qp, tcp| {
            stream.receive(core, qp, tcp) || (stream.is_blocked() && stream.transmit(core, qp, tcp))
        });
        moved == Some(true)
    }

    pub fn close(&self) {
        self.drive(Contention::Wait, |stream, core, qp, _| stream.close(core, qp));
    }
}

impl Polled for Connection {
    #[inline]
    fn poll(&self, _: &Node, contention: Contention) -> bool {
        self.receive(contention)
    }
}

/// A server's limit on holding has passed, or a client's reminder is due.
impl Wake for Connection {
    fn on_timer(self: Arc<Self>) {
        self.drive(Contention::Wait, |stream, core, qp, tcp| {
            stream.stop_holding();
            stream.remind_server();
            stream.transmit(core, qp, tcp)
        });
    }
}
