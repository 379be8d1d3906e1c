//! The figures that perftest and UCX report, taken as they take them: inline data, few completions,
//! and nothing checked inside a timed loop but a sequence number.

use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use serde::Serialize;
use softverbs::{
    Completion, ErrorKind, Operation, PostError, RemoteAccess, RemoteRegion, SharedRegion, Work,
};

use super::endpoint::Endpoint;
use super::payload::PATTERN;
use super::protocol::{DEPTH, LARGE, REMOTE_LEN, SMALL, STREAM_DEPTH, STREAM_RECEIVES};
use crate::failure::Failure;

/// How many timed runs there are.
pub const RUNS: u32 = 5;
/// The sequence number that ends a run.
const LAST: u64 = u64::MAX;
/// The server grants credits for this many Sends at a time, since iWARP drops a connection on which
/// a Send finds no receive.
const GRANT: u64 = STREAM_DEPTH as u64;

/// They take about a quarter of a microsecond.
const SPINS_BEFORE_POLLING: u64 = 512;

/// Ends a benchmark that has no peak figures.
pub const END_MESSAGE: &[u8] = b"end";

pub fn is_supported(end: &Endpoint) -> bool {
    end.qp.inline_limit() >= REMOTE_LEN
}

pub fn skip(end: &Endpoint) -> Result<(), Failure> {
    end.qp.post(Work::send(end.domain.create_buffer_from(END_MESSAGE)?))?;
    Ok(end.next_completion()?.check()?)
}

#[derive(Serialize)]
pub struct Peak {
    pub send_one_way_us: f64,
    pub write_one_way_us: f64,
    pub sends_per_second: f64,
    pub writes_per_second: f64,
    pub write_bytes_per_second: f64,
}

#[inline(always)]
fn number(completion: &Completion) -> Result<u64, Failure> {
    completion.check()?;
    let bytes = completion.buffer().and_then(|buffer| buffer[..].try_into().ok());
    bytes.map(u64::from_ne_bytes).ok_or_else(|| Failure::new("a message has the wrong length"))
}

impl Endpoint {
    /// Posts work that reports no completion, waiting for room. No receive may complete meanwhile,
    /// except to `received`.
    #[inline(always)]
    fn stream(&self, work: Work<'_>, received: impl FnMut(u64)) -> Result<(), Failure> {
        self.qp.post(work.unsignalled()).or_else(|refused| self.await_room(refused, received))
    }

    #[cold]
    fn await_room(
        &self,
        mut refused: PostError,
        mut received: impl FnMut(u64),
    ) -> Result<(), Failure> {
        while refused.error().kind() == ErrorKind::QueueFull {
            self.poll_number()?.map(&mut received);
            let Err(again) = self.qp.post(refused.into_work()) else { return Ok(()) };
            refused = again;
        }
        Err(refused.into())
    }

    /// Takes the number in a message, and posts its buffer again.
    #[inline(always)]
    fn recycle(&self, completion: Completion) -> Result<u64, Failure> {
        let number = number(&completion)?;
        self.qp.post(Work::receive(completion.into_payload()))?;
        Ok(number)
    }

    #[inline]
    fn poll_number(&self) -> Result<Option<u64>, Failure> {
        self.cq.poll()?.map(|completion| self.recycle(completion)).transpose()
    }

    fn send_number(&self, number: u64) -> Result<(), Failure> {
        self.stream(Work::send_inline(&number.to_ne_bytes()), drop)
    }

    /// Spins until the first word of `region` is no longer `old`. Polling lets softverbs place it, unless
    /// the peer stores it there itself. That is over before the first poll.
    #[inline]
    fn watch(&self, region: &SharedRegion, old: u64) -> Result<u64, Failure> {
        let (word, mut since) = (region.word(0), None);
        for spins in 1_u64.. {
            if word.load(Acquire) != old {
                break;
            }
            if spins > SPINS_BEFORE_POLLING {
                self.poll_number()?;
            }
            if spins % (1 << 16) == 0
                && since.get_or_insert_with(Instant::now).elapsed() > self.timeout
            {
                return Err(Failure::new("the peer has stopped answering"));
            }
        }
        Ok(word.load(Acquire))
    }
}

/// Half the median round trip, in microseconds. The clock is read while the message is under way.
fn one_way(
    duration: Duration,
    mut ping: impl FnMut(u64) -> Result<(), Failure>,
    mut pong: impl FnMut(u64) -> Result<u64, Failure>,
) -> Result<f64, Failure> {
    let (mut times, start) = (Vec::with_capacity(1 << 20), Instant::now());
    for sequence in 1.. {
        let is_last = times.len() > DEPTH && times.last().is_some_and(|&at| at > duration);
        let number = if is_last { LAST } else { sequence };
        ping(number)?;
        times.push(start.elapsed());
        if pong(sequence - 1)? != number {
            return Err(Failure::new("an echo came back with the wrong number"));
        }
        if is_last {
            break;
        }
    }
    let mut trips: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    trips.sort_unstable();
    Ok(trips[trips.len() / 2].as_nanos() as f64 / 2e3)
}

/// Requests a second, after a warm-up of a twentieth, and counting the time that `finish` takes.
fn rate(
    duration: Duration,
    mut post: impl FnMut(u64) -> Result<(), Failure>,
    finish: impl FnOnce(u64) -> Result<(), Failure>,
) -> Result<f64, Failure> {
    let mut posted = 0;
    let mut post_for = |duration| {
        let (first, start) = (posted, Instant::now());
        while posted == first || start.elapsed() < duration {
            (posted..posted + GRANT).try_for_each(&mut post)?;
            posted += GRANT;
        }
        Ok::<_, Failure>((first, start))
    };
    post_for(duration / 20)?;
    let (first, start) = post_for(duration)?;
    finish(posted)?;
    Ok((posted - first) as f64 / start.elapsed().as_secs_f64())
}

/// The client's side. `region` is the server's.
pub fn measure(end: &Endpoint, region: RemoteRegion, duration: Duration) -> Result<Peak, Failure> {
    let read_back = |expected: &[u8]| {
        let mut read = vec![Work::read(end.domain.create_buffer(expected.len())?, region)];
        // Work that reports nothing may still fill the queue.
        while end.qp.post_all(&mut read).is_err() && end.qp.is_connected() {
            end.poll_number()?;
        }
        let is_intact = end.next_completion()?.into_buffer()?[..] == *expected;
        is_intact.then_some(()).ok_or_else(|| Failure::new("a Write left the wrong data"))
    };
    let source = end.domain.create_shared_region(LARGE, RemoteAccess::NONE)?;
    source.write_at(0, &PATTERN);
    let large = |_| end.stream(Work::write(source.clone(), region), drop);
    let write_bytes_per_second = rate(duration, large, |_| read_back(&PATTERN))? * LARGE as f64;
    let small = |number: u64| end.stream(Work::write_inline(&number.to_ne_bytes(), region), drop);
    let writes_per_second = rate(duration, small, |count| read_back(&(count - 1).to_ne_bytes()))?;
    small(0)?;

    // This message takes the server from `answer` to `serve`.
    let client_region = end.domain.create_shared_region(SMALL, RemoteAccess::WRITE)?;
    end.stream(Work::send_inline(&client_region.remote().to_bytes()), drop)?;
    let next_number = || end.recycle(end.next_completion()?);
    next_number()?;
    let write_one_way_us = one_way(duration, small, |old| end.watch(&client_region, old))?;
    let send_one_way_us = one_way(duration, |number| end.send_number(number), |_| next_number())?;

    let granted = std::cell::Cell::new(2 * GRANT);
    let send = |number: u64| {
        while number >= granted.get() {
            granted.set(next_number()?);
        }
        end.stream(Work::send_inline(&number.to_ne_bytes()), |grant| granted.set(grant))
    };
    let finish = |_| {
        end.send_number(LAST)?;
        while next_number()? != LAST {}
        Ok(())
    };
    let sends_per_second = rate(duration, send, finish)?;
    Ok(Peak {
        send_one_way_us,
        write_one_way_us,
        sends_per_second,
        writes_per_second,
        write_bytes_per_second,
    })
}

/// The server's side, from the client's message about its `client_region` to the end.
pub fn serve(
    end: &Endpoint,
    region: &SharedRegion,
    client_region: RemoteRegion,
) -> Result<(), Failure> {
    end.post_receives(STREAM_RECEIVES - DEPTH, SMALL)?;
    end.send_number(0)?;
    let mut seen = 0;
    while seen != LAST {
        seen = end.watch(region, seen)?;
        end.stream(Work::write_inline(&seen.to_ne_bytes(), client_region), drop)?;
    }
    loop {
        let completion = end.next_completion()?;
        let number = number(&completion)?;
        end.send_number(number)?;
        end.qp.post(Work::receive(completion.into_payload()))?;
        if number == LAST {
            break;
        }
    }
    receive_stream(end)
}

fn receive_stream(end: &Endpoint) -> Result<(), Failure> {
    let (mut batch, mut expected) = (Vec::new(), 0);
    loop {
        if end.cq.poll_many(&mut batch, DEPTH)? == 0 {
            batch.push(end.next_completion()?);
        }
        let before = expected;
        for completion in batch.drain(..) {
            match end.recycle(completion)? {
                LAST => return finish(end),
                number if number == expected => expected += 1,
                _ => return Err(Failure::new(format!("Send {expected} arrived out of order"))),
            }
        }
        if expected / GRANT > before / GRANT {
            end.send_number((expected / GRANT + 2) * GRANT)?;
        }
    }
}

/// Confirms the last Send, and waits until the client has disconnected.
fn finish(end: &Endpoint) -> Result<(), Failure> {
    end.send_number(LAST)?;
    while end.next_completion()?.operation() != Operation::Receive {}
    Ok(())
}
