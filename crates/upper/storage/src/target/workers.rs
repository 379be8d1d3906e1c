//! The threads that wait for the medium on a session's behalf.
//!
//! Each lane has its own share of them, so that jobs which stall hold up no other lane.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use softverbs::Buffer;

use super::Shared;
use super::registry::SessionEntry;
use super::schedule::Lane;
use crate::Tag;
use crate::scsi::{ExecError, Operation, Permit};

const THREADS_PER_LANE: usize = 8;

pub struct Job {
    pub tag: Tag,
    pub lane: Lane,
    pub permit: Arc<Permit>,
    pub operation: Operation,
    pub buffer: Buffer,
}

type Done = (Job, Result<usize, ExecError>);

#[derive(Default)]
struct Share {
    /// How many of the lane's jobs the threads have been given.
    started: usize,
    held: VecDeque<Job>,
}

/// Threads start as they are needed. Dropping this waits for the jobs that they have been given.
pub struct Workers {
    shared: Arc<Shared>,
    entry: Arc<SessionEntry>,
    jobs: Option<Sender<Job>>,
    queue: Arc<Mutex<Receiver<Job>>>,
    results: (Sender<Done>, Receiver<Done>),
    threads: Vec<JoinHandle<()>>,
    lanes: HashMap<Lane, Share>,
    started: usize,
}

impl Workers {
    pub fn new(shared: &Arc<Shared>, entry: &Arc<SessionEntry>) -> Self {
        let (jobs, queue) = channel();
        Self {
            shared: shared.clone(),
            entry: entry.clone(),
            jobs: Some(jobs),
            queue: Arc::new(Mutex::new(queue)),
            results: channel(),
            threads: Vec::new(),
            lanes: HashMap::new(),
            started: 0,
        }
    }

    /// How many jobs, each with a buffer, have not come back.
    pub fn unfinished(&self) -> usize {
        self.started + self.lanes.values().map(|share| share.held.len()).sum::<usize>()
    }

    /// The session's thread is woken when the job is done.
    pub fn submit(&mut self, job: Job) -> io::Result<()> {
        let share = self.lanes.entry(job.lane).or_default();
        if share.started == THREADS_PER_LANE {
            share.held.push_back(job);
            return Ok(());
        }
        share.started += 1;
        self.started += 1;
        if self.threads.len() < self.started {
            match self.spawn() {
                Ok(thread) => self.threads.push(thread),
                Err(error) if self.threads.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        // The receiver lives as long as we do.
        let _ = self.jobs.as_ref().map(|jobs| jobs.send(job));
        Ok(())
    }

    fn spawn(&self) -> io::Result<JoinHandle<()>> {
        let (shared, entry) = (self.shared.clone(), self.entry.clone());
        let (queue, results) = (self.queue.clone(), self.results.0.clone());
        thread::Builder::new().name("storage-disk".into()).spawn(move || {
            while let Some(mut job) = queue.lock().ok().and_then(|queue| queue.recv().ok()) {
                let unit = &shared.units[job.lane.unit.unwrap_or(0)];
                let outcome = unit.execute(&job.operation, &mut job.buffer, &job.permit);
                // The session that reset the unit may be waiting for this job.
                if unit.fence.was_reset_since(&job.permit) {
                    shared.registry.wake_all();
                }
                let _ = results.send((job, outcome));
                entry.waker.notify();
            }
        })
    }

    /// Drops the jobs that have lost their permits, and that no thread has been given.
    pub fn discard_revoked(&mut self) {
        for share in self.lanes.values_mut() {
            share.held.retain(|job| !job.permit.is_revoked());
        }
    }

    pub fn next_done(&mut self) -> io::Result<Option<Done>> {
        let Ok(done) = self.results.1.try_recv() else { return Ok(None) };
        let share = self.lanes.entry(done.0.lane).or_default();
        share.started -= 1;
        self.started -= 1;
        share.held.pop_front().map(|next| self.submit(next)).transpose()?;
        Ok(Some(done))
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
