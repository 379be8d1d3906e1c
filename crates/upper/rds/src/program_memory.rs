//! How the keeper accesses a program's memory: by RDMA between two devices of a private fabric.
//!
//! The program opens its address space to one queue pair, whose peer only the keeper has. Where the
//! kernel allows it the keeper copies directly, and otherwise the program's own device does.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use softverbs::keeper::Channel;
use softverbs::{
    Buffer, CompletionQueue, ConnectOptions, Endpoint, Fabric, ProtectionDomain, QueuePair,
    QueuePairOptions, RegionOptions, RemoteAccess, RemoteRegion, SharedRegion, Work,
};
use softverbs_os::lock;
use softverbs_os::wait::Spin;
use softverbs_volatile::VolatileSlice;

use crate::MAX_MESSAGE;
use crate::rdma::PAGE;

/// How long a program that is stopped, and cannot be reached directly, may hold up the keeper.
const ACCESS_TIMEOUT: Duration = Duration::from_secs(2);
const SPIN: Spin = Spin::yielding(20);
const ADDRESS_SPACE: usize = 1 << 56;
const ENDPOINT_LEN: usize = 32;

/// A domain on the private fabric of `keeper`.
pub fn private_domain(keeper: u64) -> softverbs::Result<ProtectionDomain> {
    let fabric = format!("rds-{keeper:016x}");
    let direct = std::env::var("SOFTVERBS_DIRECT").unwrap_or_default();
    Fabric::with_options(&[("fabric", &fabric), ("direct", &direct)])?.device()?.create_domain()
}

fn queue_pair(domain: &ProtectionDomain) -> softverbs::Result<(QueuePair, CompletionQueue)> {
    let completions = domain.device().create_completion_queue(2)?;
    let options = QueuePairOptions::reliable(&completions).sends(1).receives(1);
    Ok((domain.create_queue_pair(&options)?, completions))
}

/// A live local peer never times out, so these only decide how soon a dead one is given up.
fn connect_options() -> ConnectOptions {
    ConnectOptions::new().ack_timeout(Duration::from_millis(8)).retries(2)
}

#[derive(Default)]
struct ExportState {
    domain: Option<ProtectionDomain>,
    access: Option<(QueuePair, SharedRegion)>,
    is_shut: bool,
}

/// The program's side, which opens its address space to the keeper.
pub struct MemoryExport {
    keeper: u64,
    state: Mutex<ExportState>,
}

impl MemoryExport {
    pub fn new(keeper: u64) -> Self {
        Self { keeper, state: Mutex::default() }
    }

    /// The device is opened on first use.
    pub fn domain(&self) -> softverbs::Result<ProtectionDomain> {
        let mut state = lock(&self.state);
        let domain = state.domain.take().map_or_else(|| private_domain(self.keeper), Ok)?;
        Ok(state.domain.insert(domain).clone())
    }

    /// Gives the keeper a queue pair whenever it asks, until it has gone.
    pub fn serve(&self, channel: &Channel) {
        let mut endpoint = [0; ENDPOINT_LEN];
        while channel.receive(&mut endpoint, None).is_ok() {
            let answer = self.open(&Endpoint::from_bytes(endpoint)).unwrap_or(vec![0]);
            let _ = channel.send(&answer, &[]);
        }
    }

    fn open(&self, keeper: &Endpoint) -> io::Result<Vec<u8>> {
        let domain = self.domain()?;
        let mut state = lock(&self.state);
        if state.is_shut {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (queue_pair, _) = queue_pair(&domain)?;
        let start = std::ptr::with_exposed_provenance_mut(PAGE as usize);
        let options = RegionOptions::new(RemoteAccess::ALL).on_demand();
        // SAFETY: only the keeper has the key and a way to use it, and it touches only the spans
        // that this process has named in an operation.
        let everything = unsafe { domain.register(start, ADDRESS_SPACE, options) }?;
        queue_pair.connect_manually(keeper, &connect_options())?;
        let answer =
            [&queue_pair.endpoint()?.to_bytes()[..], &everything.remote().to_bytes()].concat();
        state.access = Some((queue_pair, everything));
        Ok(answer)
    }

    /// On return, nothing that the keeper has asked for will happen any more.
    pub fn shut(&self) {
        let mut state = lock(&self.state);
        (state.access, state.is_shut) = (None, true);
    }
}

struct ImportQp {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    /// `None` until the program has answered.
    everything: Option<RemoteRegion>,
    /// `None` while a request has it.
    buffer: Option<Buffer>,
}

#[derive(Default)]
struct ImportState {
    link: Option<ImportQp>,
    /// The program has missed a timeout, so it is not waited for again until it has answered.
    is_late: bool,
}

/// The keeper's side. Each access waits until it is done.
pub struct MemoryImport {
    channel: Channel,
    state: Mutex<ImportState>,
}

impl MemoryImport {
    pub fn new(channel: Channel) -> Self {
        Self { channel, state: Mutex::default() }
    }

    /// While the program runs: connects, or waits for a request that it was late for.
    pub fn prepare(&self, domain: &ProtectionDomain) -> bool {
        let mut state = lock(&self.state);
        state.is_late = false;
        self.make_ready(&mut state, domain).is_some()
    }

    fn make_ready(&self, state: &mut ImportState, domain: &ProtectionDomain) -> Option<()> {
        let timeout = if state.is_late { Duration::ZERO } else { ACCESS_TIMEOUT };
        if state.link.as_ref().is_some_and(|link| link.buffer.is_none()) {
            Self::finish(state, timeout);
        }
        let link = match &mut state.link {
            Some(link) => link,
            None => {
                let (queue_pair, completions) = queue_pair(domain).ok()?;
                let buffer = Some(domain.create_buffer(MAX_MESSAGE).ok()?);
                self.channel.send(&queue_pair.endpoint().ok()?.to_bytes(), &[]).ok()?;
                state.link.insert(ImportQp { queue_pair, completions, everything: None, buffer })
            }
        };
        if link.everything.is_none() {
            let mut answer = [0; ENDPOINT_LEN + 20];
            let received = self.channel.receive(&mut answer, timeout);
            state.is_late = received.is_err();
            let is_whole = received.ok()?.0 == answer.len();
            let program = Endpoint::from_bytes(*answer.first_chunk()?);
            if !is_whole || link.queue_pair.connect_manually(&program, &connect_options()).is_err()
            {
                state.link = None;
                return None;
            }
            let everything =
                *link.everything.insert(RemoteRegion::from_bytes(*answer.last_chunk()?));
            // The program's device opens the direct route before it answers this, which it could
            // not do later if it were stopped.
            let mut buffer = link.buffer.take()?;
            buffer.set_len(0);
            if link.queue_pair.post(Work::read(buffer, everything.slice(0, 0)?)).is_err() {
                state.link = None;
            }
            Self::finish(state, timeout);
        }
        state.link.as_ref()?.buffer.is_some().then_some(())
    }

    /// Waits for the request under way, and returns what an atomic has fetched.
    fn finish(state: &mut ImportState, timeout: Duration) -> Option<u64> {
        let (link, start) = (state.link.as_mut()?, Instant::now());
        let completion = loop {
            match link.completions.poll() {
                Ok(None) if SPIN.again(start.elapsed()) => {}
                Ok(None) => break link.completions.wait(timeout).ok(),
                polled => break polled.ok().flatten(),
            }
        };
        state.is_late = completion.is_none();
        let completion = completion?;
        let fetched = completion.fetched().unwrap_or(0);
        link.buffer = completion.into_buffer().ok();
        if link.buffer.is_none() {
            state.link = None;
        }
        state.link.is_some().then_some(fetched)
    }

    fn run<T>(
        &self,
        MemoryView { domain, region, .. }: &MemoryView,
        (address, len): (u64, usize),
        work: impl FnOnce(Buffer, RemoteRegion) -> Work<'static>,
        result: impl FnOnce(&[u8], u64) -> T,
    ) -> Option<T> {
        let mut state = lock(&self.state);
        self.make_ready(&mut state, domain).filter(|()| len <= MAX_MESSAGE)?;
        let link = state.link.as_mut()?;
        let region = region.or(link.everything)?;
        let remote = region.slice(address.checked_sub(region.address())?, len as u64)?;
        let mut buffer = link.buffer.take()?;
        buffer.set_len(len);
        if link.queue_pair.post(work(buffer, remote)).is_err() {
            state.link = None;
        }
        let fetched = Self::finish(&mut state, ACCESS_TIMEOUT)?;
        Some(result(state.link.as_ref()?.buffer.as_ref()?, fetched))
    }
}

/// A program's memory from `base` on.
#[derive(Clone)]
pub struct MemoryView {
    pub import: std::sync::Arc<MemoryImport>,
    pub domain: ProtectionDomain,
    pub base: u64,
    /// The region behind a key, which keeps its pages. Otherwise it follows the addresses.
    pub region: Option<RemoteRegion>,
}

impl MemoryView {
    pub fn store(&self, address: u64, data: VolatileSlice<'_>) -> bool {
        let work = |mut buffer: Buffer, to| {
            data.copy_to(&mut buffer);
            Work::write(buffer, to)
        };
        let range = (self.base.wrapping_add(address), data.len());
        self.import.run(self, range, work, |_, _| ()).is_some()
    }

    /// Makes several Writes to a region at once, each an address and a length, whose bytes lie end to
    /// end in `data`. Returns how many of the first are done. The rest are for [`Self::store`].
    pub fn scatter(&self, writes: &[(u64, usize)], data: &[u8]) -> usize {
        let mut state = lock(&self.import.state);
        let is_ready = self.import.make_ready(&mut state, &self.domain).is_some();
        let (Some(link), Some(region), true) = (&state.link, self.region, is_ready) else {
            return 0;
        };
        let writes: Vec<_> = writes.iter().map(|&(at, len)| (self.base + at, len)).collect();
        link.queue_pair.scatter(region.key(), &writes, data)
    }

    fn atomic(
        &self,
        address: u64,
        work: impl FnOnce(Buffer, RemoteRegion) -> Work<'static>,
    ) -> Option<u64> {
        let word = (self.base.checked_add(address).filter(|it| it.is_multiple_of(8))?, 8);
        self.import.run(self, word, work, |_, fetched| fetched)
    }
}

impl softverbs::Proxy for MemoryView {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let range = (self.base.wrapping_add(address), into.len());
        self.import.run(self, range, Work::read, |data, _| into.copy_from_slice(data)).is_some()
    }

    fn write(&self, address: u64, data: &[u8]) -> bool {
        self.store(address, data.into())
    }

    fn fetch_add(&self, address: u64, add: u64) -> Option<u64> {
        self.atomic(address, |buffer, at| Work::fetch_add(buffer, at, add))
    }

    fn compare_swap(&self, address: u64, expected: u64, new: u64) -> Option<u64> {
        self.atomic(address, |buffer, at| Work::compare_swap(buffer, at, expected, new))
    }
}
