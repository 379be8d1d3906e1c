//! Moves data between two new processes, to see which route it takes on this machine.
//!
//! They are siblings, as two programs would be: Yama lets a parent reach into its child.

use std::error::Error;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use softverbs_config::{PortSpec, Settings};
use softverbs_engine::cm::{Channel, Event, EventKind, Id, Params, PortSpace};
use softverbs_engine::verbs::{
    Access, Data, Operation, QpCaps, QpType, Remote, SendFlags, SendRequest, Sge, Status,
};
use softverbs_engine::wire::Key;
use softverbs_engine::{Carrier, Device, Mr, Origin, Qp, QpInit};

/// Large enough for the direct route.
const LEN: usize = 64 << 10;
/// The peer may allow the direct route only after the first requests have gone.
const ROUNDS: u8 = 16;
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

type Outcome<T> = Result<T, Box<dyn Error>>;

/// A child process that writes one line, which begins with `!` for an error. It is killed when this
/// is dropped.
struct Child(Pid, BufReader<io::PipeReader>);

impl Child {
    /// The caller must have only one thread.
    fn start(body: impl FnOnce(&mut PipeWriter) -> Outcome<()>) -> io::Result<Self> {
        let (reader, mut writer) = io::pipe()?;
        // SAFETY: with one thread, the child may do all that the parent could.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                // SAFETY: it has no precondition. It ends a child that hangs or is orphaned.
                unsafe { libc::alarm(2 * STEP_TIMEOUT.as_secs() as u32) };
                if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(|| body(&mut writer))) {
                    let _ = writeln!(writer, "!{error}");
                }
                // SAFETY: it has no precondition, and leaves the parent's buffers alone.
                unsafe { libc::_exit(0) }
            }
            pid => Ok(Self(
                Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData)?,
                BufReader::new(reader),
            )),
        }
    }

    fn read_result(&mut self) -> Outcome<String> {
        let mut line = String::new();
        self.1.read_line(&mut line)?;
        match line.trim_end().strip_prefix('!') {
            Some(error) => Err(error.into()),
            None if line.is_empty() => Err("the trial's process was killed".into()),
            None => Ok(line.trim_end().into()),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
        let _ = waitpid(Some(self.0), WaitOptions::empty());
    }
}

/// One end, with a region of ordinary memory: twice [`LEN`].
struct TrialEndpoint {
    device: Arc<Device>,
    channel: Channel,
    qp: Qp,
    region: Mr,
    memory: *mut u8,
}

impl TrialEndpoint {
    fn new(settings: &Settings) -> Outcome<Self> {
        let device = softverbs_engine::devices::create(settings.clone())?;
        let context = device.open()?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(4, None, 0)?);
        let memory = vec![0_u8; 2 * LEN].leak().as_mut_ptr();
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        // SAFETY: the memory is never freed, and is touched only while no request is under way.
        let region = unsafe { pd.register(Origin::Program, (memory, 2 * LEN), 0, access) }?;
        let caps = QpCaps { max_send_wr: 1, max_send_sge: 1, ..QpCaps::default() };
        let (send_cq, recv_cq) = (cq.clone(), cq);
        let init = QpInit {
            kind: QpType::Rc,
            send_cq,
            recv_cq,
            srq: None,
            caps,
            signal_all: true,
            tag: 0,
        };
        Ok(Self {
            channel: Channel::new(&device)?,
            qp: pd.create_qp(init)?,
            device,
            region,
            memory,
        })
    }

    fn next(&self) -> Outcome<Event> {
        Ok(self.channel.next(Some(STEP_TIMEOUT)).ok_or("the other process did not answer")?)
    }

    /// Carries out a request on the half of the region that begins at `addr`.
    fn perform(&self, operation: Operation, addr: usize) -> Outcome<()> {
        let sges = [Sge { addr: addr as u64, len: LEN as u32, lkey: self.region.key() }];
        let request = SendRequest {
            wr_id: 0,
            operation,
            flags: SendFlags::empty(),
            data: Data::Registered(&sges),
        };
        self.qp.post_send(|batch| batch.push(&request))??;
        let (deadline, mut status) = (Instant::now() + STEP_TIMEOUT, None);
        while self.qp.init().send_cq.poll(1, |done| status = Some(done.status))? == 0
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_micros(200));
        }
        match (status, self.qp.last_error()) {
            (Some(Status::Success), _) => Ok(()),
            (_, Some(diagnosis)) => Err(diagnosis.to_string().into()),
            _ => Err("a request did not complete".into()),
        }
    }
}

fn serve(settings: &Settings, out: &mut PipeWriter) -> Outcome<()> {
    let end = TrialEndpoint::new(settings)?;
    let listener = Id::new(&end.channel, PortSpace::Tcp, QpType::Rc)?;
    listener.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    listener.listen(1)?;
    writeln!(out, "{} {}", listener.route().source.ok_or("no port")?, end.region.key().0)?;
    let id = end.next()?.request.ok_or("no request came")?;
    id.prepare(&end.qp)?;
    id.accept(Some(&end.qp), &Params::default())?;
    loop {
        end.channel.next(None);
    }
}

/// Writes and reads back, and says whether any of it went directly.
fn run_client(
    settings: &Settings,
    (server, rkey): (SocketAddr, Key),
    out: &mut PipeWriter,
) -> Outcome<()> {
    let end = TrialEndpoint::new(settings)?;
    let id = Id::new(&end.channel, PortSpace::Tcp, QpType::Rc)?;
    id.resolve_address(None, server)?;
    loop {
        match end.next()?.kind {
            EventKind::AddressResolved => id.resolve_route()?,
            EventKind::RouteResolved => {
                id.prepare(&end.qp)?;
                id.connect(Some(&end.qp), &Params::default())?;
            }
            EventKind::ConnectResponse(_) => break id.establish(Some(&end.qp))?,
            other => {
                let reason = id.last_error().map_or(format!("{other:?}"), |it| it.to_string());
                return Err(reason.into());
            }
        }
    }
    let (remote, went_directly) = (Remote { addr: 0, rkey }, || {
        end.device.counters().traffic(Carrier::Direct).messages_sent > 0
    });
    for round in (1..=ROUNDS).take_while(|_| !went_directly()) {
        // SAFETY: the first half of the region, which no request is using.
        unsafe { end.memory.write_bytes(round, LEN) };
        end.perform(Operation::Write { to: remote, immediate: None }, 0)?;
        end.perform(Operation::Read { from: remote }, LEN)?;
        // SAFETY: the second half, whose Read has completed.
        if unsafe { std::slice::from_raw_parts(end.memory.add(LEN), LEN) } != [round; LEN] {
            return Err("the data came back changed".into());
        }
    }
    Ok(writeln!(out, "{}", went_directly())?)
}

/// Returns whether the direct route was taken. The trial keeps to loopback and a fabric of its own.
pub fn run(settings: Settings) -> Result<bool, String> {
    let unique = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), Instant::now());
    let (ports, fabric) =
        (vec![PortSpec::Address(Ipv4Addr::LOCALHOST.into())], format!("doctor-{unique:x}"));
    let settings = Settings { ports, fabric, ..settings };
    let trial = || -> Outcome<bool> {
        let mut server = Child::start(|out| serve(&settings, out))?;
        let line = server.read_result()?;
        let (address, key) = line.split_once(' ').ok_or("the server did not start")?;
        let target = (address.parse()?, Key(key.parse()?));
        Ok(Child::start(|out| run_client(&settings, target, out))?.read_result()?.parse()?)
    };
    trial().map_err(|error| error.to_string())
}
