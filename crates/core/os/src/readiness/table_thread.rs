//! A thread with a descriptor table of its own.
//!
//! It never calls the C library about a descriptor, because the loader stands in front of those
//! calls and knows only the program's table.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags, SocketType,
};
use rustix::process::{Resource, getrlimit};

use crate::{Fd, Worker, lock, unix};

type Job<'a> = &'a mut (dyn FnMut() + Send);

#[derive(Default)]
enum JobState {
    #[default]
    Free,
    Asked(Job<'static>),
    Running,
    Done,
    Stop,
}

/// The slot through which one caller at a time hands the thread a job, and waits for its end.
#[derive(Default)]
struct JobSlot {
    turn: Mutex<JobState>,
    changed: Condvar,
}

impl JobSlot {
    /// Waits for a turn that `is_due` picks, and puts `next` in its place.
    fn advance(&self, is_due: impl Fn(&JobState) -> bool, next: JobState) -> JobState {
        let woken = self.changed.wait_while(lock(&self.turn), |turn| !is_due(turn));
        let before = std::mem::replace(&mut *woken.unwrap_or_else(PoisonError::into_inner), next);
        self.changed.notify_all();
        before
    }

    fn serve(&self) {
        let has_request = |turn: &JobState| matches!(turn, JobState::Asked(_) | JobState::Stop);
        while let JobState::Asked(job) = self.advance(has_request, JobState::Running) {
            job();
            self.advance(|_| true, JobState::Done);
        }
    }

    fn run<T: Send>(&self, job: impl FnOnce() -> T + Send) -> T {
        let (mut job, mut outcome) = (Some(job), None);
        let once: Job<'_> = &mut || outcome = job.take().map(|job| job());
        // SAFETY: only the lifetime changes, and the thread is done with the job before this returns.
        let once = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(once) };
        self.advance(|turn| matches!(turn, JobState::Free), JobState::Asked(once));
        self.advance(|turn| matches!(turn, JobState::Done), JobState::Free);
        outcome.expect("the thread has run the job")
    }
}

/// The thread ends when this is dropped.
pub struct FdTableThread {
    worker: Worker,
    jobs: Arc<JobSlot>,
    /// Descriptors travel through this socket, whose other end has the number in the thread's table.
    socket: Mutex<Fd>,
    other_end: RawFd,
}

impl FdTableThread {
    pub fn start() -> io::Result<Arc<Self>> {
        let [ours, theirs] = unix::pair(SocketType::SEQPACKET, SocketFlags::empty())?;
        let (jobs, other_end) = (Arc::<JobSlot>::default(), theirs.as_fd().as_raw_fd());
        let served = Arc::clone(&jobs);
        let worker = Worker::spawn("softverbs-fds", move || served.serve())?;
        let table_thread = Self { worker, jobs, socket: Mutex::new(ours), other_end };
        table_thread.jobs.run(|| unshare_table(other_end))?;
        Ok(Arc::new(table_thread))
    }

    /// Returns the number of the thread's duplicate, or `None` if its table is full.
    pub fn keep(&self, fd: BorrowedFd<'_>) -> Option<RawFd> {
        let socket = lock(&self.socket);
        unix::send(&*socket, &[0], &[fd]).ok()?;
        self.with(self.other_end, |other_end| {
            let (mut byte, mut space) = ([0], [MaybeUninit::uninit(); 32]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let data = &mut [IoSliceMut::new(&mut byte)];
            net::recvmsg(other_end, data, &mut control, RecvFlags::DONTWAIT).ok()?;
            control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut all) => all.next().map(IntoRawFd::into_raw_fd),
                _ => None,
            })
        })
    }

    pub fn lend(&self, number: RawFd) -> io::Result<Fd> {
        let socket = lock(&self.socket);
        // SAFETY: the number is used only on the thread, where it is open.
        let other_end = unsafe { BorrowedFd::borrow_raw(self.other_end) };
        self.with(number, |fd| unix::send(other_end, &[0], &[fd]))?;
        Ok(unix::receive(&*socket, &mut [0], RecvFlags::empty())?.1.pop().ok_or(Errno::MFILE)?)
    }

    pub fn with<T: Send>(&self, number: RawFd, call: impl FnOnce(BorrowedFd<'_>) -> T + Send) -> T {
        // SAFETY: callers pass only numbers that the thread has given them and they have not closed.
        self.jobs.run(|| call(unsafe { BorrowedFd::borrow_raw(number) }))
    }

    pub fn close(&self, number: RawFd) {
        // SAFETY: as in `with`, and the caller does not use the number again.
        self.jobs.run(|| unsafe { rustix::io::close(number) });
    }
}

impl Drop for FdTableThread {
    fn drop(&mut self) {
        self.jobs.advance(|turn| matches!(turn, JobState::Free), JobState::Stop);
        self.worker.join();
    }
}

/// Gives this thread a table in which only `kept` is open.
fn unshare_table(kept: RawFd) -> io::Result<()> {
    // SAFETY: descriptors are closed only once the table is a copy, in which nothing owns any.
    unsafe {
        let unshare = libc::CLOSE_RANGE_UNSHARE;
        // Containers forbid `unshare`, and Linux before 5.9 has nothing else.
        if libc::syscall(libc::SYS_close_range, kept + 1, RawFd::MAX, unshare) != 0 {
            if libc::unshare(libc::CLONE_FILES) != 0 {
                return Err(io::Error::last_os_error());
            }
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20);
            (kept + 1..limit as RawFd).for_each(|fd| _ = libc::syscall(libc::SYS_close, fd));
        }
        (0..kept).for_each(|fd| _ = libc::syscall(libc::SYS_close, fd));
        // A panic's message must not land in a program's stream.
        for standard in 0..=libc::STDERR_FILENO {
            libc::syscall(libc::SYS_dup3, kept, standard, 0);
        }
    }
    Ok(())
}
