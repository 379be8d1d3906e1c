//! ACKs that wait for the reply.
//!
//! An ACK of its own costs as much as the message that it answers, which doubles the time of a
//! ping-pong. So once a QP's program has shown that it answers each Send at once, the ACK leaves
//! with that answer. If none comes, it leaves at the next poll, when the progress thread takes
//! over, or when the QP is modified or the process exits. If the process ends in another way, the
//! keeper finds the ACK among its [pending responses](softverbs_port::pending).

/// Sends in a row that were each followed by a reply. Short exchanges never get this far.
const PING_PONGS: u32 = 64;

/// Whether a QP's program replies to what it receives.
#[derive(Debug, Default)]
pub(crate) struct ReplyPredictor {
    replies: u32,
    awaits_reply: bool,
}

impl ReplyPredictor {
    /// A lone Send has been received. Returns whether its ACK should wait for the reply.
    #[inline]
    pub(super) fn on_message(&mut self) -> bool {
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
