//! The iWARP transport: a QP's stream on its socket. Connections are made by the connection manager.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_config::IwarpSettings;
use softverbs_config::fault::Direction;
use softverbs_link::Gatherer;
use softverbs_link::progress::{Contention, Polled, Socket, Wake};
use softverbs_link::tcp::{self, Tap, Tcp};
use softverbs_os::{self as os, Fd, lock};
use softverbs_proto::explain::Cause;
use softverbs_proto::iwarp::{self, Ending, Negotiated, Role, Stream};
use softverbs_proto::verbs::{Core, Host, QpAttr, QpMask, QpState};
use softverbs_report::explain::Leniency;
use softverbs_report::{Carrier, Error, Result};

use super::context::QpContext;
use super::host::QpHost;
use softverbs_diagnostics::fault::{FaultyTcp, Stalls};

/// When a server on another host that has said nothing is reminded of our first FPDU.
const REMINDERS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];

/// How an iWARP QP's connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamState {
    /// The QP has accepted, and its requests wait until the peer has sent its first FPDU.
    AwaitingFirstFpdu,
    Open,
    Ended(Ending),
}

/// What the pollers and the connection manager hold of a stream.
pub struct Connection {
    qp: Weak<QpContext>,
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

#[derive(Default)]
pub(crate) struct IwarpTransport {
    /// Kept after the end, to say why.
    connection: Option<Arc<Connection>>,
    live: Option<Box<Live>>,
    gatherer: Gatherer,
}

impl IwarpTransport {
    /// Whether requests wait for a first FPDU that is no ready-to-receive message.
    #[inline]
    fn is_holding(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.holding && live.stream.terms().rtr.is_empty())
    }

    /// The other end of its latest connection.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.connection.as_ref()?.peer
    }

    /// Whether a connection may be made with the QP.
    fn is_idle(&self, core: &Core) -> bool {
        self.live.is_none() && matches!(core.state(), QpState::Reset | QpState::Init | QpState::Rtr)
    }

    /// Runs `call`, and fails the QP if it has lost a completion.
    #[inline]
    pub(super) fn run<R>(
        &mut self,
        core: &mut Core,
        qp: &QpHost,
        call: impl FnOnce(&mut Self, &mut Core) -> R,
    ) -> R {
        let result = call(self, core);
        if qp.fail_if_overrun(core) {
            self.transmit(core, qp);
        }
        result
    }

    /// Requests have been posted, from number `first` on.
    #[inline]
    pub(super) fn transmit_posted(&mut self, core: &mut Core, qp: &QpHost, first: u64) {
        if qp.is_strict() {
            qp.diagnostics.audit_posted(core, first);
            qp.diagnostics.audit_read_sinks(core, first);
        }
        if qp.faults.are_engaged() {
            qp.inject_into_requests(core, first);
        }
        if self.is_holding() && core.sq.posted() > first {
            qp.diagnostics.note_holding();
        }
        if qp.holds_requests(core) {
            return;
        }
        if !(qp.may_gather() && self.gatherer.holds(&qp.links, core, first)) {
            self.run(core, qp, |it, core| it.transmit(core, qp));
            self.gatherer.note_sent();
        }
    }

    /// Sends the requests that have been gathered, if there are any.
    pub(super) fn send_pending(&mut self, core: &mut Core, qp: &QpHost) {
        if self.gatherer.release() {
            self.run(core, qp, |it, core| it.transmit(core, qp));
        }
    }

    pub(super) fn modify(
        &mut self,
        core: &mut Core,
        qp: &QpHost,
        (attr, mask): (&QpAttr, QpMask),
    ) -> Result<()> {
        self.send_pending(core, qp);
        self.run(core, qp, |it, core| {
            iwarp::modify(core, qp, attr, mask)?;
            it.transmit(core, qp);
            if core.state() == QpState::Reset {
                qp.purge();
            }
            Ok(())
        })
    }

    /// TCP sees to an interface that is down, but knows nothing of a port that a command has switched
    /// off. That ends the connection as a broken path would, but at once.
    pub(super) fn follow_ports(&self, core: &Core, qp: &QpHost) {
        let is_disabled = qp.links.env.ports.topology().is_disabled(core.attr().port);
        if let Some(live) = self.live.as_ref().filter(|_| is_disabled) {
            let _ = rustix::net::shutdown(&live.socket, rustix::net::Shutdown::Both);
        }
    }

    /// Sends what can be sent, and notices if the QP has left service.
    #[inline]
    pub(super) fn transmit(&mut self, core: &mut Core, qp: &QpHost) {
        core.flush(qp);
        self.drive(qp, |stream, tcp| stream.transmit(core, qp, tcp));
    }

    /// Goes on in both directions, after a fault has stalled the stream.
    pub(super) fn resume_after_fault(&mut self, core: &mut Core, qp: &QpHost) {
        self.live.iter_mut().for_each(|live| live.stalls.stop_waiting());
        self.run(core, qp, |it, core| {
            it.drive(qp, |stream, tcp| stream.receive(core, qp, tcp));
            it.transmit(core, qp);
            qp.faults.plan(os::now());
        });
    }

    /// Runs `call` on the stream, if there is one, and acts on how that leaves it.
    #[inline]
    fn drive<R: Default>(
        &mut self,
        qp: &QpHost,
        call: impl FnOnce(&mut Stream, &mut FaultyTcp<'_>) -> R,
    ) -> R {
        let Some((live, connection)) = self.live.as_mut().zip(self.connection.as_ref()) else {
            return R::default();
        };
        let tcp = Tcp { socket: live.socket.as_fd(), tap: &mut live.tap };
        let pipe = &mut FaultyTcp {
            tcp,
            faults: &qp.faults,
            diagnostics: &qp.diagnostics,
            stalls: &mut live.stalls,
        };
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
    fn hang_up(&mut self, qp: &QpHost) {
        if let Some(live) = self.live.take()
            && let Ok(socket) = tcp::duplicate(&live.socket)
        {
            qp.links.closings.close(socket, live.tap, live.stream.into_unsent());
        }
    }
}

impl QpContext {
    /// Whether an iWARP connection may be made with the QP.
    pub fn is_idle(&self) -> bool {
        self.enter_iwarp(Contention::Wait, |iwarp, core| iwarp.is_idle(core)) == Some(true)
    }
}

impl Connection {
    /// Makes `qp` ready to send on a socket whose start-up is over.
    pub fn open(
        context: &Arc<QpContext>,
        terms: Negotiated,
        (socket, mut tap): (Fd, Tap),
        observer: Weak<dyn Wake>,
    ) -> Result<Arc<Self>> {
        tap.follow(&terms);
        let holding = terms.role == Role::Responder;
        let state = if holding { StreamState::AwaitingFirstFpdu } else { StreamState::Open };
        let peer = tcp::peer_address(&socket).ok();
        let is_far = tcp::ends(&socket).is_some_and(|(ours, theirs)| ours.ip() != theirs.ip());
        let connection = Arc::new(Self {
            qp: Arc::downgrade(context),
            peer,
            state: Mutex::new(state),
            observer,
        });
        let qp = &context.host;
        let attach = |iwarp: &mut IwarpTransport, core: &mut Core| {
            if !iwarp.is_idle(core) {
                return Err(Error::Invalid("the QP has been connected or taken out of service"));
            }
            qp.faults.set_stream_ends(tcp::ends(&socket));
            let socket = qp.links.env.sockets.add(socket);
            socket.start(&connection).map_err(Error::os("poll a connection"))?;
            qp.meter.switch_to(Carrier::Iwarp);
            let stream = Stream::new(terms, core, qp);
            *iwarp = IwarpTransport {
                connection: Some(Arc::clone(&connection)),
                live: Some(Box::new(Live {
                    stream,
                    socket,
                    tap,
                    stalls: Stalls::default(),
                    holding,
                    awaits: (true, false),
                })),
                gatherer: Gatherer::default(),
            };
            iwarp.transmit(core, qp);
            Ok(())
        };
        context
            .enter_iwarp(Contention::Wait, attach)
            .unwrap_or(Err(Error::Invalid("it is not an iWARP QP")))?;
        // Under `--strict`, a server that speaks first is reported, and must get to its exit status.
        let settings = &qp.links.env.settings;
        let hold =
            settings.iwarp.hold.or(IwarpSettings::default().hold.filter(|_| settings.strict));
        let reminders = REMINDERS.into_iter().filter(|_| !holding && is_far);
        for delay in hold.filter(|_| holding && terms.rtr.is_empty()).into_iter().chain(reminders) {
            qp.links.env.reactor.wake_at(os::now() + delay, Arc::<Self>::downgrade(&connection));
        }
        Ok(connection)
    }

    pub fn state(&self) -> StreamState {
        *lock(&self.state)
    }

    #[cold]
    fn publish(&self, qp: &QpHost, new: StreamState) {
        *lock(&self.state) = new;
        qp.links.env.reactor.wake_at(os::now(), self.observer.clone());
    }

    /// Does nothing if the QP has gone, or has gone on to another connection.
    #[inline]
    fn drive<R: Default>(
        &self,
        contention: Contention,
        call: impl FnOnce(&mut Stream, &mut Core, &QpHost, &mut FaultyTcp<'_>) -> R,
    ) -> Option<R> {
        let context = self.qp.upgrade()?;
        let qp = &context.host;
        context.enter_iwarp(contention, |iwarp, core| {
            let is_ours = iwarp.connection.as_deref().is_some_and(|it| std::ptr::eq(it, self));
            is_ours.then(|| iwarp.drive(qp, |stream, tcp| call(stream, core, qp, tcp)))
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

    /// Returns once what another thread has read from the socket shows in [`Self::state`].
    pub fn await_reader(&self) {
        self.drive(Contention::Wait, |_, _, _, _| ());
    }

    pub fn close(&self) {
        self.qp.upgrade().inspect(|qp| qp.send_pending());
        self.drive(Contention::Wait, |stream, core, qp, _| stream.close(core, qp));
    }
}

impl Polled for Connection {
    #[inline]
    fn poll(&self, contention: Contention) -> bool {
        self.receive(contention)
    }
}

/// A server's limit on holding has passed, or a client's reminder is due.
impl Wake for Connection {
    fn on_timer(self: Arc<Self>) {
        self.drive(Contention::Wait, |stream, core, qp, tcp| {
            let (env, has_requests) = (&qp.links.env, core.sq.completed() < core.sq.posted());
            if !stream.is_holding() || Leniency::ServerSpeaksFirst.is_granted(&env.settings) {
                if stream.is_holding() && has_requests {
                    qp.diagnostics.note_hold_ended(core);
                }
                stream.stop_holding();
            } else if has_requests {
                qp.blame(Cause::SpeaksFirst);
                stream.close(core, qp);
            } else {
                env.reactor.wake_at(os::now() + REMINDERS[0], Arc::<Self>::downgrade(&self));
            }
            stream.remind_server();
            stream.transmit(core, qp, tcp)
        });
    }
}
