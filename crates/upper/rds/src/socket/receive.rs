//! Receiving.

use std::io::{self, IoSliceMut};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use super::{Core, Socket};
use crate::shared::Queue;
use crate::shared::records::{Notice, weight};
use crate::{Cookie, Datagram, Flag, Notification, Received, Result, Status};

impl Core {
    /// Runs `take` as the only receiver. It says whether the keeper must be told.
    fn receiving<T>(&self, take: impl FnOnce() -> Result<Option<(T, bool)>>) -> Result<Option<T>> {
        let receiving = self.sock()?.receiving.hold()?;
        let taken = take();
        self.sock.update_readable(self.near.as_fd(), self.far.as_fd(), false);
        drop(receiving);
        if let Ok(Some((_, true))) = taken {
            let _ = self.recover();
        }
        Ok(taken?.map(|(it, _)| it))
    }

    fn take_notification(&self) -> Result<Option<(Notification, bool)>> {
        if self.sock.positions(Queue::Notices).is_empty() {
            return Ok(None);
        }
        let notices = self.sock.map(Queue::Notices, &self.file)?;
        let Some(mut record) = notices.front() else { return Ok(None) };
        let notice = record.take::<Notice>();
        record.remove();
        let overflows = self.sock.congestion.overflows.load(SeqCst);
        match notice {
            Some(Notice { status: Notice::STATE_LOST, .. }) => Err(Errno::CONNRESET),
            Some(Notice { token, status }) => {
                Ok(Some((Notification { token, status: Status::from_code(status) }, overflows)))
            }
            None => Ok(None),
        }
    }

    fn take(&self, into: &mut [IoSliceMut<'_>], peeks: bool) -> Result<Option<(Received, bool)>> {
        if let Some((notification, tells_keeper)) = self.take_notification()? {
            return Ok(Some((Received::Notification(notification), tells_keeper)));
        }
        if self.sock.relieved.load(SeqCst) != 0 {
            let ports = self.sock.relieved.swap(0, SeqCst);
            if self.sock.options.has(Flag::CongestionMonitor) {
                return Ok(Some((Received::Uncongested(ports), false)));
            }
        }
        let Some((header, mut record)) = self.sock.oldest(self.file.as_fd())? else {
            return Ok(None);
        };
        let datagram = Datagram {
            len: record.left(),
            from: header.from.get().ok_or(Errno::PROTO)?,
            cookie: (header.cookie != 0).then_some(Cookie(header.cookie)),
            time: (header.time != 0)
                .then(|| SystemTime::UNIX_EPOCH + Duration::from_nanos(header.time)),
        };
        into.iter_mut().for_each(|piece| _ = record.fill(piece));
        let tells_keeper = !peeks && {
            record.remove();
            self.sock.uncharge(weight(datagram.len))
        };
        Ok(Some((Received::Message(datagram), tells_keeper)))
    }
}

impl Socket {
    /// Takes what is next. It never waits.
    ///
    /// # Errors
    ///
    /// `EAGAIN` if there is nothing.
    pub fn try_receive(&self, into: &mut [u8]) -> io::Result<Received> {
        let received = self.look(&mut [IoSliceMut::new(into)], false)?;
        if received.is_none() {
            self.rest()?;
        }
        Ok(received.ok_or(Errno::AGAIN)?)
    }

    /// Takes what is next, or with `peeks` leaves a message where it is. This is for a caller that
    /// does its own waiting, and costs no system call. After `None`, senders count on the caller to
    /// look again at once, or else to call [`Self::rest`].
    ///
    /// # Errors
    ///
    /// `EBADF` in a forked child, and `ENOMEM` if its buffers cannot be mapped. `ECONNRESET`, once,
    /// if a keeper was killed and the next had to begin afresh, so that messages may be lost.
    pub fn look(&self, into: &mut [IoSliceMut<'_>], peeks: bool) -> io::Result<Option<Received>> {
        let sock = self.0.sock()?;
        if !sock.has_input() {
            sock.watch();
            return Ok(None);
        }
        Ok(self.0.receiving(|| self.0.take(into, peeks))?)
    }

    /// Ends a run of [`Self::look`]s, so that the descriptor can be waited on.
    ///
    /// # Errors
    ///
    /// `EBADF` in a forked child.
    pub fn rest(&self) -> io::Result<()> {
        let _receiving = self.0.sock()?.receiving.hold()?;
        self.0.sock.update_readable(self.as_fd(), self.0.far.as_fd(), true);
        Ok(())
    }

    /// Takes the next notification, if there is one, and nothing else.
    ///
    /// # Errors
    ///
    /// `EBADF` in a forked child.
    pub fn take_notification(&self) -> io::Result<Option<Notification>> {
        Ok(self.0.receiving(|| self.0.take_notification())?)
    }
}
