//! Receiving.

use std::io::{self, IoSliceMut};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use super::{Core, Flag, Socket};
use crate::shared::records::Notice;
use crate::{Cookie, Datagram, Notification, Received, Result, Status};

impl Core {
    /// Runs `take` as the only receiver. It says whether the keeper must be told.
    fn receiving<T>(&self, take: impl FnOnce() -> Option<(T, bool)>) -> Result<Option<T>> {
        let receiving = self.mailbox()?.receiving.hold()?;
        let taken = take();
        self.mailbox.settle(self.near.as_fd(), self.far.as_fd(), false);
        drop(receiving);
        if let Some((_, true)) = taken {
            self.recover();
        }
        Ok(taken.map(|(it, _)| it))
    }

    fn take_notification(&self) -> Option<(Notification, bool)> {
        let mut record = self.mailbox.notices().front()?;
        let notice = record.take::<Notice>();
        record.remove();
        let Notice { token, status } = notice?;
        let overflows = self.mailbox.congestion.overflows.load(SeqCst);
        Some((Notification { token, status: Status::from_code(status) }, overflows))
    }

    fn take(&self, into: &mut [IoSliceMut<'_>], peeks: bool) -> Option<(Received, bool)> {
        if let Some((notification, is_news)) = self.take_notification() {
            return Some((Received::Notification(notification), is_news));
        }
        if self.mailbox.relieved.load(SeqCst) != 0 {
            let ports = self.mailbox.relieved.swap(0, SeqCst);
            if self.mailbox.options.has(Flag::CongestionMonitor) {
                return Some((Received::Uncongested(ports), false));
            }
        }
        let (postmark, mut record) = self.mailbox.oldest()?;
        let datagram = Datagram {
            len: record.left(),
            from: postmark.from.get()?,
            cookie: (postmark.cookie != 0).then_some(Cookie(postmark.cookie)),
            time: (postmark.time != 0)
                .then(|| SystemTime::UNIX_EPOCH + Duration::from_nanos(postmark.time)),
        };
        into.iter_mut().for_each(|piece| _ = record.fill(piece));
        let is_news = !peeks && {
            record.remove();
            self.mailbox.discharge(datagram.len.max(1) as u64)
        };
        Some((Received::Message(datagram), is_news))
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
    /// `EBADF` in a forked child.
    pub fn look(&self, into: &mut [IoSliceMut<'_>], peeks: bool) -> io::Result<Option<Received>> {
        let mailbox = self.0.mailbox()?;
        if !mailbox.has_input() {
            mailbox.watch();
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
        let _receiving = self.0.mailbox()?.receiving.hold()?;
        self.0.mailbox.settle(self.as_fd(), self.0.far.as_fd(), true);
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
