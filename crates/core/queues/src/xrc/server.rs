//! The thread that carries out the other members' calls.
//!
//! The progress thread could not: two members whose QPs serve each other's SRQs would wait for
//! each other.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{SocketFlags, SocketType};
use softverbs_memory::{MemoryTable, QpMemory};
use softverbs_os::wait::Poller;
use softverbs_os::{self as os, Fd, Worker, unix};
use softverbs_proto::verbs::{KeyError, Memory, PdId, Place, Receive};
use softverbs_report::Error;
use softverbs_wire::Qpn;

use super::calls::{self, Answer, Call, MAX_LEN, srq_of};
use super::domain::Contents;
use super::opened::{Observer, ReceiveQp};

const STOP: u64 = 0;
const LISTENER: u64 = 1;
/// How long to leave connections waiting when we are out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Dropping it ends the thread.
pub(super) struct Server {
    /// The thread sees it hang up.
    stop: Option<Fd>,
    worker: Worker,
}

struct Client {
    socket: Arc<Fd>,
    /// The QP that it has opened, and what passes on the events.
    opened: Option<(Arc<dyn ReceiveQp>, Arc<Observer>)>,
}

struct Service {
    contents: Arc<Contents>,
    memory: Arc<MemoryTable>,
}

impl Server {
    pub fn start(
        listener: Fd,
        contents: &Arc<Contents>,
        memory: &Arc<MemoryTable>,
    ) -> io::Result<Self> {
        let [stop, stopped] = unix::pair(SocketType::STREAM, SocketFlags::empty())?;
        let poller = Poller::new()?;
        poller.add(&stopped, STOP, EventFlags::IN)?;
        poller.add(&listener, LISTENER, EventFlags::IN)?;
        let service = Service { contents: Arc::clone(contents), memory: Arc::clone(memory) };
        let worker = Worker::spawn("softverbs-xrc", move || {
            let _stopped = stopped;
            service.run(&poller, &listener);
        })?;
        Ok(Self { stop: Some(stop), worker })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop = None;
        self.worker.join();
    }
}

impl Service {
    fn run(&self, poller: &Poller, listener: &Fd) {
        let (mut clients, mut last_token) = (HashMap::new(), LISTENER);
        let mut buffer = vec![0; MAX_LEN];
        while let Some(ready) = poller.wait(None).ok().filter(|ready| !ready.contains(&STOP)) {
            for token in ready {
                if let Some(client) = clients.get_mut(&token) {
                    if self.serve(client, &mut buffer).is_err() {
                        poller.remove(&client.socket);
                        clients.remove(&token);
                    }
                    continue;
                }
                match unix::accept(listener) {
                    Ok(socket) if calls::is_own_user(&socket) => {
                        last_token += 1;
                        if poller.add(&socket, last_token, EventFlags::IN).is_ok() {
                            let socket = Arc::new(socket);
                            clients.insert(last_token, Client { socket, opened: None });
                        }
                    }
                    Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                    Err(_) => os::sleep(ACCEPT_PAUSE),
                }
            }
        }
    }

    /// Fails if the connection is at an end.
    fn serve(&self, client: &mut Client, buffer: &mut [u8]) -> Result<(), Errno> {
        let call = match calls::receive(&client.socket, buffer) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            call => call?,
        };
        let opened = if let Call::Open(number) = call { self.contents.qp(number) } else { None };
        let Some(qp) = opened else {
            return calls::send(&client.socket, &self.carry_out(call).unwrap_or(Answer::Absent));
        };
        calls::send(&client.socket, &Answer::Done)?;
        let socket = Arc::clone(&client.socket);
        let observer: Arc<Observer> =
            Arc::new(move |it| _ = calls::send(&socket, &Answer::Event(it)));
        qp.observe(Arc::downgrade(&observer));
        client.opened = Some((qp, observer));
        Ok(())
    }

    /// `None` if there is nothing to carry it out on.
    fn carry_out(&self, call: Call) -> Option<Answer> {
        let (on_fault, on_translated) = (|_| (), |_: &_, _| ());
        let memory = QpMemory { table: &self.memory, qpn: Qpn::default(), on_fault, on_translated };
        let own_pd = |pd: PdId| Some(self.contents.srq(srq_of(pd)?)?.pd);
        let own = |place: Place| Some(Place { pd: own_pd(place.pd)?, ..place });
        let done =
            |outcome: Result<(), KeyError>| outcome.map_or_else(Answer::Refused, |()| Answer::Done);
        let failed = |error: Error| Answer::Failed(error.errno());
        Some(match call {
            Call::Find(srq) => self.contents.srq(srq).map(|_| Answer::Done)?,
            Call::TakeReceive(srq) => {
                let mut receive = Receive::default();
                self.contents.srq(srq)?.receives.take(&mut receive).then_some(())?;
                Answer::Receive { wr_id: receive.wr_id(), sges: receive.sges().into() }
            }
            Call::Complete { srq, completion } => {
                let position = self.contents.srq(srq)?.cq.push(&completion);
                position.map_or(failed(Error::Overrun), |_| Answer::Done)
            }
            Call::Check { place, len } => done(memory.check(&own(place)?, len)),
            Call::Read { place, len } => {
                let mut data = vec![0; MAX_LEN.min(len as usize)];
                let read = memory.read(&own(place)?, data.as_mut_slice().into());
                read.map_or_else(Answer::Refused, |()| Answer::Data(data))
            }
            Call::Write { place, data } => done(memory.write(&own(place)?, data[..].into())),
            Call::Atomic { place, op } => {
                memory.atomic(&own(place)?, op).map_or_else(Answer::Refused, Answer::Word)
            }
            Call::Invalidate { pd, key } => done(memory.invalidate(own_pd(pd)?, key)),
            Call::Open(_) => return None,
            Call::Query(qp) => {
                self.contents.qp(qp)?.query().map_or_else(failed, Answer::Attributes)
            }
            Call::Modify { qp, attr, mask } => {
                self.contents.qp(qp)?.modify(&attr, mask).map_or_else(failed, |()| Answer::Done)
            }
        })
    }
}
