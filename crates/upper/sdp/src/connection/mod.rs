//! One connection's protocol, in the annex's combined mode. Nothing here waits or locks.

mod redirect;
mod sink;
mod source;

use std::collections::VecDeque;
use std::net::SocketAddr;

use rustix::io::Errno;
use softverbs::{Buffer, Completion, Operation, Status, Transport};

use self::redirect::Phase;
pub use self::redirect::{Handoff, Reconnect};
use self::sink::Sink;
use self::source::{Queued, Source};
use crate::credits::Purpose;
use crate::link::{Failure, StreamLink};
use crate::wire::{Message, Redirect, Terms, Violation};

/// The most completions that one poll takes, so that a flood cannot hold the caller.
const BATCH: usize = 256;
/// This many posted bytes fit in a ring or a socket buffer, so they arrive even if our process
/// ends.
const MAX_BYTES_OUTLIVING_EXIT: usize = 128 << 10;

/// How far our half of the stream is from its end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Output {
    #[default]
    Open,
    /// A DisConn is to follow what is queued.
    Closing,
    Closed,
    /// An AbortConn is on its way.
    Aborting,
}

#[derive(Default)]
pub struct Connection {
    /// Gone once the connection has ended, in whatever way.
    pub link: Option<StreamLink>,
    pub terms: Terms,
    /// Ours and the peer's, once the handshake is over.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    pub failure: Option<Failure>,
    sink: Sink,
    source: Source,
    /// Whether a call has told the program of the failure.
    pub has_reported: bool,
    pub has_written: bool,
    outbox: VecDeque<Queued>,
    /// The longest message that both sides' buffers hold.
    message_size: usize,
    output: Output,
    /// Whether the peer has ended its stream, so that all of the input is here.
    pub has_dis_conn: bool,
    pub is_input_shut: bool,
    /// The program has closed it, and only what is queued remains to be sent.
    pub is_orphan: bool,
    owes_size: bool,
    /// Whether the next write is to vanish, as the first does after a TCP peer has closed.
    swallows_write: bool,
    /// Whether the peer is to buffer the rest of the output unread, and whether a MakeRoom has told
    /// it so.
    is_hurried: bool,
    has_asked_for_room: bool,
    /// On iWARP a Send completes before the peer has it. There the peer answers our DisConn, whose
    /// number is kept here, and we answer the peer's.
    is_iwarp: bool,
    awaited_receipt: Option<u32>,
    owes_receipt: bool,
    /// Where the stream is to go on without this process, and how far that has got.
    successor: Option<Redirect>,
    phase: Phase,
    batch: Vec<Completion>,
}

impl Connection {
    pub fn new(link: StreamLink, terms: Terms, zero_copy: usize) -> Self {
        Self {
            is_iwarp: link.qp.domain().device().transport() == Transport::Iwarp,
            link: Some(link),
            terms,
            source: Source::new(zero_copy),
            ..Self::default()
        }
    }

    /// A stream that has been redirected keeps its addresses, and the size of what it has queued.
    pub fn establish(&mut self, peer: Terms, addresses: (SocketAddr, SocketAddr)) {
        let Some(link) = &mut self.link else { return };
        link.credits.open(peer.buffers);
        let size = peer.buffer_size.min(self.terms.buffer_size) as usize;
        if size < self.message_size {
            return self.fail(Violation("its successor has shorter buffers").into());
        }
        (self.message_size, self.phase) = (size, Phase::Settled);
        self.addresses.get_or_insert(addresses);
        self.transmit();
    }

    /// Whether a handshake has opened the link.
    fn is_open(&self) -> bool {
        self.addresses.is_some() && !matches!(self.phase, Phase::Due(_) | Phase::Resuming)
    }

    pub fn is_connecting(&self) -> bool {
        self.addresses.is_none() && self.link.is_some()
    }

    /// Takes in what has arrived, and sends what it can. Returns whether more may be waiting.
    pub fn pump(&mut self) -> bool {
        let Some(link) = self.link.as_ref().filter(|_| self.is_open()) else {
            return false;
        };
        let mut batch = std::mem::take(&mut self.batch);
        let mut taken = 0;
        let mut outcome = loop {
            match link.completions.poll_many(&mut batch, BATCH - taken) {
                Ok(0) => break Ok(()),
                Ok(count) => taken += count,
                Err(error) => break Err(error.into()),
            }
        };
        if let Err(failure) = batch.drain(..).try_for_each(|it| self.on_completion(it)) {
            outcome = Err(failure);
        }
        self.batch = batch;
        match outcome {
            Ok(()) if taken > 0 => self.transmit(),
            Ok(()) => {}
            Err(failure) => self.fail(failure),
        }
        taken == BATCH
    }

    fn on_completion(&mut self, completion: Completion) -> Result<(), Failure> {
        let Some(link) = &mut self.link else { return Ok(()) };
        if completion.status() == Status::Flushed && completion.diagnosis().is_none() {
            return Err(Failure::reset("the connection was ended before the stream"));
        }
        completion.check()?;
        if completion.operation() == Operation::Receive {
            return self.on_message(completion.into_buffer()?);
        }
        if completion.operation() == Operation::ReceiveWrite {
            return Err(Violation("it sent immediate data").into());
        }
        link.in_flight -= 1;
        if completion.operation() == Operation::Read {
            self.sink.on_read(completion.into_payload().into_buffer());
        } else if let Some(buffer) = completion.into_payload().into_buffer() {
            link.bytes_in_flight = link.bytes_in_flight.saturating_sub(buffer.len());
            link.put_back(buffer);
        }
        Ok(())
    }

    fn on_message(&mut self, mut buffer: Buffer) -> Result<(), Failure> {
        let Some(link) = &mut self.link else { return Ok(()) };
        let (flow, message, payload) = Message::parse(&buffer)?;
        let (end, payload) = (buffer.len(), payload.len());
        link.credits.on_receive(flow)?;
        if self.output == Output::Aborting {
            return Ok(());
        }
        let is_of_stream =
            payload > 0 || matches!(message, Message::SrcAvail(_) | Message::DisConn);
        if is_of_stream
            && (self.has_dis_conn || self.sink.has_advert() || self.phase.has_peer_left())
        {
            return Err(Violation("its stream goes on past a DisConn, SrcAvail or Redirect").into());
        }
        match message {
            Message::Data | Message::Urgent | Message::ChRcvBufAck(_) => {}
            Message::MakeRoom => self.sink.makes_room = true,
            Message::Redirect(to) => {
                self.phase.on_redirect(to)?;
                // The peer will read no more of what is on offer, and will not say so.
                let _ = self.source.on_send_sm();
            }
            Message::RedirectAck => self.phase.on_ack()?,
            Message::DisConn => (self.has_dis_conn, self.owes_receipt) = (true, self.is_iwarp),
            Message::AbortConn => {
                self.output = Output::Aborting;
                return Err(Failure::reset("the peer has aborted the connection"));
            }
            Message::SendSm => self.source.on_send_sm()?,
            Message::RdmaRdCompl(len) => self.source.on_read(len)?,
            Message::SrcAvailCancel => self.sink.on_cancel(),
            Message::ChRcvBuf(_) => self.owes_size = true,
            Message::SrcAvail(_) if self.phase == Phase::Asked => {}
            Message::SrcAvail(region) => self.sink.on_advert(region, payload),
        }
        if payload == 0 {
            return Ok(link.post_receive(buffer)?);
        }
        buffer.set_range(end - payload..end);
        self.sink.on_data(buffer, message == Message::Urgent);
        Ok(())
    }

    /// Sends what the credits allow, and ends the connection if nothing is left to do.
    pub fn transmit(&mut self) {
        if self.is_orphan && self.sink.has_bytes() && self.output != Output::Aborting {
            return self.abort("data came for a socket that was closed");
        }
        if let Err(failure) = self.try_transmit() {
            self.fail(failure);
        }
    }

    fn try_transmit(&mut self) -> Result<(), Failure> {
        if !self.is_open() {
            return Ok(());
        }
        if self.output != Output::Aborting {
            self.make_room()?;
            if self.phase == Phase::Settled {
                self.send_answers()?;
                self.send_stream()?;
            }
            self.send_redirect()?;
            let link = self.link.as_mut().filter(|link| link.may_send(Purpose::Update));
            if let Some(link) = link.filter(|it| self.owes_receipt || it.credits.owe_update()) {
                self.owes_receipt = false;
                link.signal(Message::Data)?;
            }
        }
        let has_ended = self.has_closed_both_ways() && !self.owes_receipt && self.has_receipt();
        let is_over = self.output == Output::Aborting || has_ended;
        self.link.take_if(|link| is_over && link.in_flight == 0);
        Ok(())
    }

    fn send_answers(&mut self) -> Result<(), Failure> {
        let Some(link) = &mut self.link else { return Ok(()) };
        while link.may_send(Purpose::Control)
            && let Some(message) =
                (self.sink.next_answer()).or_else(|| self.source.next_request()).or_else(|| {
                    let size = Message::ChRcvBufAck(self.terms.buffer_size);
                    std::mem::take(&mut self.owes_size).then_some(size)
                })
        {
            link.signal(message)?;
        }
        Ok(())
    }

    fn send_stream(&mut self) -> Result<(), Failure> {
        let Some(link) = &mut self.link else { return Ok(()) };
        // Short messages must not tie up all the buffers. A completion is sure to come.
        let (size, is_hurried) = (self.message_size, self.is_hurried);
        let waits = |first: &Queued, link: &StreamLink| {
            first.room(size) > 0 && link.is_short_of_buffers() && !is_hurried
        };
        while link.may_send(Purpose::Payload)
            && let Some(first) = self.outbox.pop_front_if(|first| !waits(first, link))
        {
            link.send(first.message, first.buffer)?;
        }
        if !link.may_send(Purpose::Control) {
            return Ok(());
        }
        if !self.outbox.is_empty() {
            let lacks_credit = is_hurried && !link.credits.allow(Purpose::Payload);
            if lacks_credit && !std::mem::replace(&mut self.has_asked_for_room, true) {
                link.signal(Message::MakeRoom)?;
            }
        } else if self.output == Output::Closing && !self.source.is_busy() {
            link.signal(Message::DisConn)?;
            self.output = Output::Closed;
            self.awaited_receipt = self.is_iwarp.then_some(link.credits.last_sent);
        }
        Ok(())
    }

    fn has_receipt(&self) -> bool {
        let awaited = self.awaited_receipt.zip(self.link.as_ref());
        awaited.is_none_or(|(mseq, link)| link.credits.is_acknowledged(mseq))
    }

    /// Has the peer take the rest of the output whether or not its program reads.
    pub fn hurry(&mut self) {
        if !std::mem::replace(&mut self.is_hurried, true) {
            self.transmit();
        }
    }

    /// Finds out whether a silent peer's host is still there.
    pub fn probe(&mut self) {
        let is_open = self.is_open();
        let link = self.link.as_mut().filter(|link| is_open && link.in_flight == 0);
        if let Some(Err(failure)) = link.map(StreamLink::probe) {
            self.fail(failure);
        }
    }

    fn has_closed_both_ways(&self) -> bool {
        self.output == Output::Closed && self.has_dis_conn
    }

    /// Ends the connection now. What has arrived can still be read.
    pub fn fail(&mut self, failure: Failure) {
        if self.expects_end() {
            return;
        }
        let Some(link) = self.link.take() else { return };
        let has_lost_nothing = self.outbox.is_empty() && link.in_flight == 0;
        drop(link);
        self.swallows_write = self.has_dis_conn && self.output == Output::Open && has_lost_nothing;
        self.outbox.clear();
        self.sink.on_failure();
        if !self.has_closed_both_ways() {
            self.failure.get_or_insert(failure);
        }
    }

    /// Resets the connection, and drops what is queued either way.
    pub fn abort(&mut self, cause: &str) {
        if self.output == Output::Aborting {
            return;
        }
        let failure = Failure { errno: Errno::CONNABORTED, cause: cause.into() };
        (self.output, self.has_dis_conn) = (Output::Aborting, false);
        self.outbox.clear();
        self.sink.discard();
        // A buffer that is lent or being filled comes back only with the queue pair's end.
        let is_idle = self.is_open() && !self.source.is_busy() && !self.sink.is_reading();
        let link = self.link.as_mut().filter(|link| is_idle && link.may_send(Purpose::Control));
        if link.is_none_or(|link| link.signal(Message::AbortConn).is_err()) {
            self.fail(failure.clone());
        }
        self.failure.get_or_insert(failure);
    }

    pub fn shut_output(&mut self) {
        if self.output == Output::Open {
            (self.output, self.is_hurried) = (Output::Closing, true);
            self.transmit();
        }
    }

    pub fn is_output_shut(&self) -> bool {
        self.output != Output::Open
    }

    /// The program has no more use for it. As on TCP, unread data makes that a reset.
    pub fn close(&mut self) {
        self.is_orphan = true;
        if self.is_connecting() || self.sink.has_bytes() {
            self.abort("the socket was closed with data unread");
        }
        self.shut_output();
    }

    /// Whether the peer's device has all that was written, or never will.
    pub fn is_flushed(&self) -> bool {
        let is_queued = !self.outbox.is_empty() || self.output == Output::Closing;
        self.link.as_ref().is_none_or(|link| link.in_flight == 0 && !is_queued)
            && self.has_receipt()
    }

    /// Whether some of the output is sure to be lost if this process ends now.
    pub fn needs_process(&self) -> bool {
        let is_queued = !self.outbox.is_empty() || self.output == Output::Closing;
        self.link
            .as_ref()
            .is_some_and(|link| is_queued || link.bytes_in_flight > MAX_BYTES_OUTLIVING_EXIT)
    }

    /// What a read gives once it has had all the data: `Ok` is the end of the stream.
    pub fn end_of_input(&self) -> Option<Result<(), Errno>> {
        self.ending().filter(|_| !self.sink.has_bytes())
    }

    /// Likewise, but as soon as it is known.
    pub fn ending(&self) -> Option<Result<(), Errno>> {
        match &self.failure {
            _ if self.has_dis_conn => Some(Ok(())),
            Some(failure) => Some(Err(failure.errno)),
            None => self.is_input_shut.then_some(Ok(())),
        }
    }
}

/// Copies as much as fits, and returns how much that was.
fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}
