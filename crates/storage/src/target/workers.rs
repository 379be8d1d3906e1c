//! The threads that wait for the medium on a session's behalf.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use softverbs::Buffer;

use super::Shared;
use super::roster::Seat;
use crate::Tag;
use crate::scsi::{Halt, Operation, Pace};

const MAX_THREADS: usize = 8;

pub struct Job {
    pub tag: Tag,
    pub unit: usize,
    pub resets: u64,
    pub operation: Operation,
    pub buffer: Buffer,
}

type Done = (Job, Result<usize, Halt>);

/// Threads start as they are needed. Dropping this waits for every job.
pub struct Workers {
    jobs: Option<Sender<Job>>,
    queue: Arc<Mutex<Receiver<Job>>>,
    results: (Sender<Done>, Receiver<Done>),
    threads: Vec<JoinHandle<()>>,
    unfinished: usize,
}

impl Workers {
    pub fn new() -> Self {
        let (jobs, queue) = channel();
        let queue = Arc::new(Mutex::new(queue));
        Self { jobs: Some(jobs), queue, results: channel(), threads: Vec::new(), unfinished: 0 }
    }

    /// The seat's bell rings when the job is done.
    pub fn submit(&mut self, job: Job, shared: &Arc<Shared>, seat: &Arc<Seat>) -> io::Result<()> {
        self.unfinished += 1;
        if self.threads.len() < self.unfinished.min(MAX_THREADS) {
            let (shared, seat) = (shared.clone(), seat.clone());
            let (queue, results) = (self.queue.clone(), self.results.0.clone());
            let work = move || {
                while let Some(mut job) = queue.lock().ok().and_then(|queue| queue.recv().ok()) {
                    let unit = &shared.units[job.unit];
                    let outcome =
                        unit.execute(&job.operation, &mut job.buffer, job.resets, Pace::Patient);
                    let _ = results.send((job, outcome));
                    seat.bell.ring();
                }
            };
            match thread::Builder::new().name("storage-disk".into()).spawn(work) {
                Ok(thread) => self.threads.push(thread),
                Err(error) if self.threads.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        // The receiver lives as long as we do.
        let _ = self.jobs.as_ref().map(|jobs| jobs.send(job));
        Ok(())
    }

    pub fn next_done(&mut self) -> Option<Done> {
        self.results.1.try_recv().ok().inspect(|_| self.unfinished -= 1)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.jobs = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
