//! ACKs that wait for the reply.
//!
//! An ACK of its own costs as much as the message that it answers, which doubles the time of a
//! ping-pong. So once a QP's program has shown that it answers each Send at once, the ACK leaves
//! with that answer. If none comes, it leaves at the next poll, when the progress thread takes
//! over, or when the QP is modified or the process exits. If the process ends in another way, the
//! keeper finds the ACK among its pending responses.
//!
//! A ping-pong of Writes gains more. Its programs poll for their own completion and then spin on
//! memory, so a reply that comes after the ACK needs our thread to take their processor. One that
//! comes with the ACK is placed by the poll.

use std::time::Duration;

use crate::time::Time;

/// Sends in a row that were each followed by a reply. Short exchanges never get this far.
const PING_PONGS: u32 = 64;

/// Whether a QP's program replies to what it receives.
#[derive(Debug, Default)]
pub struct ReplyPredictor {
    replies: u32,
    awaits_reply: bool,
}

impl ReplyPredictor {
    /// A lone Send has been received. Returns whether its ACK should wait for the reply.
    #[inline]
    pub fn on_message(&mut self) -> bool {
        if std::mem::replace(&mut self.awaits_reply, true) {
            self.replies = 0;
        }
        self.replies >= PING_PONGS
    }

    #[inline]
    pub fn on_request_sent(&mut self) {
        self.replies = self.replies.saturating_add(std::mem::take(&mut self.awaits_reply).into());
    }
}

/// Like [`ReplyPredictor`], for Writes. No poll need follow a Write, so a wrong guess costs the peer
/// up to 2 ms, and is paid for with a run of right ones.
#[derive(Debug, Default)]
pub struct WriteReplyPredictor {
    score: i32,
    /// When the Write that awaits its reply came.
    arrived_at: Option<Time>,
}

impl WriteReplyPredictor {
    const PROMPT: Duration = Duration::from_micros(200);
    const ENOUGH: i32 = 8;
    const PENALTY: i32 = 128;
    const MAX_SCORE: i32 = 200;

    /// A lone, short Write has been received. Returns whether its ACK should wait for the reply.
    #[inline]
    pub fn on_write(&mut self, now: Time) -> bool {
        self.on_other_request();
        self.arrived_at = Some(now);
        self.score >= Self::ENOUGH
    }

    /// The peer may have needed the ACK to send this request.
    #[inline]
    pub fn on_other_request(&mut self) {
        if self.arrived_at.take().is_some() {
            self.miss();
        }
    }

    #[inline]
    pub fn on_request_sent(&mut self, now: impl FnOnce() -> Time) {
        if self.arrived_at.is_some() {
            self.on_reply(now());
        }
    }

    fn on_reply(&mut self, now: Time) {
        if self.arrived_at.take().is_some_and(|time| now - time <= Self::PROMPT) {
            self.score = (self.score + 1).min(Self::MAX_SCORE);
        } else {
            self.miss();
        }
    }

    fn miss(&mut self) {
        let has_waited = self.score >= Self::ENOUGH;
        self.score = if has_waited { self.score - Self::PENALTY } else { self.score.min(0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many ACKs wait in `count` exchanges, with replies that take `delay`.
    fn held(predictor: &mut WriteReplyPredictor, count: usize, delay: Option<Duration>) -> usize {
        let exchange = |_: &usize| {
            let holds = predictor.on_write(Time::default());
            delay.inspect(|&delay| predictor.on_reply(Time::default() + delay));
            holds
        };
        (0..count).filter(exchange).count()
    }

    #[test]
    fn acks_of_writes_wait_only_while_replies_are_prompt() {
        let (it, prompt) = (&mut WriteReplyPredictor::default(), Some(Duration::ZERO));
        assert_eq!(held(it, 100, Some(Duration::from_millis(1))), 0);
        assert_eq!(held(it, 1000, prompt), 992);
        assert_eq!(held(it, 1000, None), 2);
        assert_eq!(held(it, 60, prompt), 0);
    }
}
