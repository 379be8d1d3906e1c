//! The connection by which this process's receive QPs call another member.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use softverbs_os::wait::{Deadline, poll_one};
use softverbs_os::{Fd, lock};

use super::calls::{self, Answer, Call, MAX_LEN};

/// How long a member may hold up all our QPs. After that, calls to it fail until it has caught up.
const PATIENCE: Duration = Duration::from_millis(50);

/// Where a call that must not be made twice is left with its answer, if that comes late.
pub(super) type LateAnswer = Arc<Mutex<Option<(Call, Answer)>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoAnswer {
    /// The member is stopped or slow.
    Yet,
    Gone,
    /// It has ended while it was carrying out the call.
    Interrupted,
}

struct Connection {
    socket: Fd,
    buffer: Box<[u8]>,
    /// The calls for which we have stopped waiting.
    overdue: VecDeque<Option<(Call, LateAnswer)>>,
}

pub(super) struct Member {
    name: String,
    connection: Mutex<Option<Connection>>,
}

impl Connection {
    fn receive(&mut self) -> Result<Answer, NoAnswer> {
        calls::receive(&self.socket, &mut self.buffer).map_err(|errno| match errno {
            Errno::AGAIN | Errno::INTR => NoAnswer::Yet,
            Errno::PIPE => NoAnswer::Interrupted,
            _ => NoAnswer::Gone,
        })
    }

    /// Takes the answers to all overdue calls.
    fn catch_up(&mut self) -> Result<(), NoAnswer> {
        while !self.overdue.is_empty() {
            let answer = self.receive()?;
            if let Some((call, late)) = self.overdue.pop_front().flatten() {
                *lock(&late) = Some((call, answer));
            }
        }
        Ok(())
    }

    fn call(&mut self, call: &Call, late: &LateAnswer) -> Result<Answer, NoAnswer> {
        let is_behind = match self.catch_up() {
            Ok(()) => false,
            // A completion needs no answer, and may wait its turn.
            Err(NoAnswer::Yet) if matches!(call, Call::Complete { .. }) => true,
            Err(NoAnswer::Yet) => return Err(NoAnswer::Yet),
            Err(_) => return Err(NoAnswer::Gone),
        };
        if let Some((_, answer)) = lock(late).take_if(|(earlier, _)| earlier == call) {
            return Ok(answer);
        }
        calls::send(&self.socket, call).or(Err(NoAnswer::Gone))?;
        let deadline = Deadline::after(Some(PATIENCE));
        while !is_behind && !deadline.has_passed() {
            let _ = poll_one(&self.socket, PollFlags::IN, deadline.left());
            match self.receive() {
                Err(NoAnswer::Yet) => {}
                outcome => return outcome,
            }
        }
        let is_kept = !call.is_repeatable() && !matches!(call, Call::Complete { .. });
        self.overdue.push_back(is_kept.then(|| (call.clone(), Arc::clone(late))));
        Err(NoAnswer::Yet)
    }
}

impl Member {
    pub fn new(name: String) -> Self {
        Self { name, connection: Mutex::default() }
    }

    /// If `late` has the answer to this very call, that is returned instead.
    pub fn call(&self, call: &Call, late: &LateAnswer) -> Result<Answer, NoAnswer> {
        let mut connection = lock(&self.connection);
        // The member may have left, and another have come in its slot.
        if let Some(open) = &mut *connection {
            match open.call(call, late) {
                Err(NoAnswer::Gone) => *connection = None,
                outcome => return outcome,
            }
        }
        let socket = calls::connect(&self.name).or(Err(NoAnswer::Gone))?;
        let (buffer, overdue) = (vec![0; MAX_LEN].into(), VecDeque::new());
        connection.insert(Connection { socket, buffer, overdue }).call(call, late)
    }

    pub fn is_behind(&self) -> bool {
        lock(&self.connection).as_mut().is_some_and(|it| it.catch_up() == Err(NoAnswer::Yet))
    }
}
