//! The active side, which times and checks every operation.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use softverbs::{Buffer, Completion, ConnectOptions, Device, Operation, RemoteRegion, Work};

use super::endpoint::Endpoint;
use super::payload::{self, PATTERN};
use super::peak;
use super::protocol::{DEPTH, LARGE, MAGIC, REGION_LEN, REMOTE_LEN, SMALL};
use super::report::{Measurement, Report};
use crate::failure::Failure;

const PEER_TIMEOUT: Duration = Duration::from_secs(20);
/// Measurements that follow the Sends, during which the server sees no completion.
const ONE_SIDED_RUNS: u32 = 10 + peak::RUNS;
/// Stamped on a buffer before a Read, so that a Read which brings nothing cannot pass.
const NEVER_WRITTEN: u64 = u64::MAX;

/// One operation at one size, from posting to checking.
#[derive(Clone, Copy)]
struct Load {
    operation: Operation,
    len: usize,
}

struct Client {
    end: Endpoint,
    region: RemoteRegion,
    has_atomics: bool,
    has_peak: bool,
    duration: Duration,
    /// Sends so far, which is the number of the next.
    sends: u64,
    /// Replies so far.
    replies: u64,
    writes: u64,
    /// The number of the last Write to each slot.
    written: [u64; DEPTH],
    /// The atomics' word, once all that are posted have run. Each adds 1.
    word: u64,
}

impl Client {
    fn connect(device: &Device, address: SocketAddr, duration: Duration) -> Result<Self, Failure> {
        let end = Endpoint::new(device, PEER_TIMEOUT)?;
        end.post_receives(DEPTH, SMALL)?;
        let server_timeout = (duration * ONE_SIDED_RUNS + PEER_TIMEOUT).as_secs() as u32;
        let private_data = [MAGIC, &server_timeout.to_be_bytes()].concat();
        let peer = end.qp.connect(address, &ConnectOptions::new().private_data(&private_data))?;
        let region = peer.private_data.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
        let region = region
            .map(|bytes| RemoteRegion::from_bytes(*bytes))
            .filter(|region| region.slice(REGION_LEN as u64, 0).is_some())
            .ok_or_else(|| Failure::new(format!("{address} is not a `softverbs bench` server")))?;
        let offers = |index| peer.private_data.get(MAGIC.len() + REMOTE_LEN + index) == Some(&1);
        let has_atomics = offers(0) && device.capabilities().atomics;
        let has_peak = offers(1) && peak::is_supported(&end);
        Ok(Self {
            end,
            region,
            has_atomics,
            has_peak,
            duration,
            sends: 0,
            replies: 0,
            writes: 0,
            written: [0; DEPTH],
            word: 0,
        })
    }

    fn remote(&self, offset: usize, len: usize) -> RemoteRegion {
        self.region.slice(offset as u64, len as u64).expect("the region's length was checked")
    }

    /// Posts request `index` of a run. Its id is what its completion will be checked against.
    fn post(&mut self, load: Load, index: u64, mut buffer: Buffer) -> Result<(), Failure> {
        let slot = index as usize % DEPTH;
        let (place, word) = (self.remote(slot * LARGE, load.len), self.remote(DEPTH * LARGE, 8));
        let next = |counter: &mut u64| std::mem::replace(counter, *counter + 1);
        let work = match load.operation {
            Operation::Send => {
                payload::stamp(&mut buffer, next(&mut self.sends));
                Work::send(buffer)
            }
            Operation::Write => {
                self.written[slot] = next(&mut self.writes);
                payload::stamp(&mut buffer, self.written[slot]);
                Work::write(buffer, place)
            }
            Operation::Read => {
                payload::stamp(&mut buffer, NEVER_WRITTEN);
                Work::read(buffer, place).with_id(self.written[slot])
            }
            Operation::FetchAdd => Work::fetch_add(buffer, word, 1).with_id(next(&mut self.word)),
            _ => {
                let old = next(&mut self.word);
                Work::compare_swap(buffer, word, old, old + 1).with_id(old)
            }
        };
        Ok(self.end.qp.post(work)?)
    }

    /// Checks a completion, and returns its buffer unless that was a reply's.
    fn check(&mut self, completion: Completion) -> Result<Option<Buffer>, Failure> {
        let (operation, expected, fetched) =
            (completion.operation(), completion.id(), completion.fetched());
        let buffer = completion.into_buffer()?;
        let intact = match operation {
            Operation::Receive => payload::is_intact(&buffer, self.replies),
            Operation::Read => payload::is_intact(&buffer, expected),
            Operation::FetchAdd | Operation::CompareSwap => fetched == Some(expected),
            _ => true,
        };
        if !intact {
            return Err(Failure::new(format!("a {operation:?} brought back the wrong data")));
        }
        if operation != Operation::Receive {
            return Ok(Some(buffer));
        }
        self.replies += 1;
        self.end.qp.post(Work::receive(buffer))?;
        Ok(None)
    }

    /// Keeps `depth` requests in flight for the duration, calling `finished` as each is done.
    /// Returns requests a second. It visits every slot, however short the duration.
    fn run(
        &mut self,
        load: Load,
        depth: usize,
        mut finished: impl FnMut(),
    ) -> Result<f64, Failure> {
        let mut idle = self.end.buffers(depth, load.len)?;
        for buffer in &mut idle {
            buffer.copy_from_slice(&PATTERN[..load.len]);
        }
        let (mut posted, mut done, mut stopping) = (0, 0, false);
        let start = Instant::now();
        while !stopping || done < posted {
            while let Some(buffer) = idle.pop_if(|_| !stopping && posted - done < depth as u64) {
                self.post(load, posted, buffer)?;
                posted += 1;
                stopping = posted % DEPTH as u64 == 0 && start.elapsed() >= self.duration;
            }
            let completion = self.end.next_completion()?;
            idle.extend(self.check(completion)?);
            // A Send is done once it has both completed and been answered.
            let in_flight = ((depth - idle.len()) as u64).max(self.sends - self.replies);
            while done < posted - in_flight {
                done += 1;
                finished();
            }
        }
        Ok(done as f64 / start.elapsed().as_secs_f64())
    }

    /// The figures for small messages.
    fn small(&mut self, name: &'static str, operation: Operation) -> Result<Measurement, Failure> {
        let load = Load { operation, len: SMALL };
        let (mut times, mut last) = (Vec::new(), Instant::now());
        self.run(load, 1, || {
            let now = Instant::now();
            times.push((now - std::mem::replace(&mut last, now)).as_nanos() as f64 / 1e3);
        })?;
        times.sort_unstable_by(f64::total_cmp);
        Ok(Measurement {
            operation: name,
            median_us: times[times.len() / 2],
            p99_us: times[times.len() * 99 / 100],
            operations_per_second: self.run(load, DEPTH, || ())?,
            bytes_per_second: None,
        })
    }

    fn bandwidth(&mut self, operation: Operation) -> Result<Option<f64>, Failure> {
        Ok(Some(self.run(Load { operation, len: LARGE }, DEPTH, || ())? * LARGE as f64))
    }
}

pub fn measure(device: &Device, server: SocketAddr, duration: Duration) -> Result<Report, Failure> {
    let mut client = Client::connect(device, server, duration)?;
    let mut send = client.small("send", Operation::Send)?;
    send.bytes_per_second = client.bandwidth(Operation::Send)?;
    // The Reads of each size check the Writes before them.
    let mut write = client.small("write", Operation::Write)?;
    let mut read = client.small("read", Operation::Read)?;
    write.bytes_per_second = client.bandwidth(Operation::Write)?;
    read.bytes_per_second = client.bandwidth(Operation::Read)?;
    let mut results = vec![send, write, read];
    if client.has_atomics {
        results.push(client.small("fetch-add", Operation::FetchAdd)?);
        results.push(client.small("compare-swap", Operation::CompareSwap)?);
    }
    let peak = if client.has_peak {
        Some(peak::measure(&client.end, client.region, duration)?)
    } else {
        peak::skip(&client.end).map(|()| None)?
    };
    Ok(Report { server, results, peak })
}
