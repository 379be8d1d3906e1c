//! Further handles on a receive QP, in its own process or another.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use softverbs_os::reactor::{Reactor, Wake, Watch};
use softverbs_os::wait::Countdown;
use softverbs_os::{Fd, lock};
use softverbs_proto::verbs::{QpAttr, QpEvent, QpMask};
use softverbs_report::{Error, Result};
use softverbs_wire::Qpn;

use super::calls::{self, Answer, Call};

/// The QP's process may be stopped, or itself be waiting for a neighbour.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Room for any answer about a QP.
const ANSWER_LEN: usize = 256;

/// It is called with the QP locked.
pub type Observer = dyn Fn(QpEvent) + Send + Sync;

pub trait ReceiveQp: Send + Sync {
    fn query(&self) -> Result<QpAttr>;

    fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()>;

    /// Gives `observer` the QP's events for as long as it lives.
    fn observe(&self, observer: Weak<Observer>);
}

#[derive(Default)]
pub(super) struct Observers(Mutex<Vec<Weak<Observer>>>);

impl Observers {
    pub fn add(&self, observer: Weak<Observer>) {
        let mut all = lock(&self.0);
        all.retain(|it| it.strong_count() > 0);
        all.push(observer);
    }

    pub fn tell(&self, event: QpEvent) {
        lock(&self.0).iter().filter_map(Weak::upgrade).for_each(|observer| observer(event));
    }
}

/// A receive QP of another member.
pub(super) struct ForeignQp {
    member: String,
    number: Qpn,
    /// Keeps the QP alive, and brings its events.
    connection: Watch,
    observers: Observers,
}

/// Makes a call on a connection of its own.
fn call(member: &str, call: &Call) -> Result<(Answer, Fd), Errno> {
    let (socket, mut countdown) = (calls::connect(member)?, Countdown::new(TIMEOUT));
    calls::send(&socket, call)?;
    while countdown.wait_for(&socket, PollFlags::IN) {
        match calls::receive(&socket, &mut [0; ANSWER_LEN]) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(Answer::Failed(errno)) => return Err(Errno::from_raw_os_error(errno)),
            answer => return Ok((answer?, socket)),
        }
    }
    Err(Errno::TIMEDOUT)
}

impl ForeignQp {
    pub fn open(member: String, number: Qpn, reactor: &Arc<Reactor>) -> Result<Option<Arc<Self>>> {
        let failed = Error::os("open the QP of another process");
        let connection = match call(&member, &Call::Open(number)) {
            Ok((Answer::Done, socket)) => reactor.watch(socket),
            Ok(_) | Err(Errno::CONNREFUSED) => return Ok(None),
            Err(errno) => return Err(failed(errno.into())),
        };
        let qp = Arc::new(Self { member, number, connection, observers: Observers::default() });
        qp.connection.start(&qp).map(|()| Some(Arc::clone(&qp))).map_err(failed)
    }

    fn call(&self, action: &'static str, request: &Call) -> Result<Answer> {
        match call(&self.member, request) {
            Ok((Answer::Absent, _)) | Err(Errno::CONNREFUSED) => {
                Err(Error::Invalid("the QP has ended with the process that created it"))
            }
            outcome => outcome.map(|(answer, _)| answer).map_err(Error::os(action)),
        }
    }
}

impl ReceiveQp for ForeignQp {
    fn query(&self) -> Result<QpAttr> {
        const ACTION: &str = "query the QP of another process";
        match self.call(ACTION, &Call::Query(self.number))? {
            Answer::Attributes(attr) => Ok(attr),
            _ => Err(Error::os(ACTION)(Errno::PROTO)),
        }
    }

    fn modify(&self, &attr: &QpAttr, mask: QpMask) -> Result<()> {
        let request = Call::Modify { qp: self.number, attr, mask };
        self.call("modify the QP of another process", &request).map(drop)
    }

    fn observe(&self, observer: Weak<Observer>) {
        self.observers.add(observer);
    }
}

impl Wake for ForeignQp {
    fn on_ready(self: Arc<Self>) {
        match calls::receive(&self.connection, &mut [0; ANSWER_LEN]) {
            Ok(Answer::Event(event)) => self.observers.tell(event),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => {
                self.connection.stop();
                self.observers.tell(QpEvent::Fatal);
            }
        }
    }
}
