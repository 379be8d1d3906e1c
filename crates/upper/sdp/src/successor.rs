//! The process that takes over shared streams and listeners when theirs exits or execs.
//!
//! It is told of them over a channel. Each request is a byte for its kind, text or bytes, and perhaps
//! descriptors. Each answer is a number, which is 0 for a failure.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::str::{FromStr, Split};
use std::sync::{Arc, Mutex};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use softverbs::keeper::Channel;
use softverbs::{Backend, ConnectRequest};
use softverbs_os::readiness::SpillableFd;
use softverbs_os::{Fd, lock};

use crate::connection::{Handoff, Reconnect};
use crate::driver::{Driver, FLUSH_TIMEOUT, Handshake};
use crate::reactor::{Token, Wakeup, Watcher};
use crate::relay::reset_on_close;
use crate::wire::{Redirect, Terms};
use crate::{Listener, Options, Stack, retry_while_in_use};

mod kind {
    pub const DEVICE: u8 = b'D';
    pub const PORT: u8 = b'P';
    pub const INPUT: u8 = b'I';
    pub const URGENT_INPUT: u8 = b'U';
    pub const STREAM: u8 = b'S';
    pub const LISTENER: u8 = b'L';
    pub const BRIDGE: u8 = b'B';
}

const MAX_INPUT: usize = 32 << 10;
/// How many requests may wait for their streams to be handed over.
const MAX_EARLY: usize = 4096;

/// A process that has been started to [`succeed`] this one.
#[derive(Debug)]
pub struct Successor(Channel);

impl Successor {
    /// `channel` leads to it. It stays for as long as that is open or it has work.
    pub fn new(channel: Channel) -> Self {
        Self(channel)
    }

    fn ask(&self, kind: u8, body: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<u16> {
        self.0.send(&[&[kind], body].concat(), descriptors)?;
        let mut answer = [0; 2];
        self.0.receive(&mut answer, FLUSH_TIMEOUT)?;
        Ok(Some(u16::from_be_bytes(answer)).filter(|&it| it != 0).ok_or(Errno::IO)?)
    }

    pub(crate) fn open(&self, device: &str) -> io::Result<()> {
        self.ask(kind::DEVICE, device.as_bytes(), &[]).map(drop)
    }

    /// The port on which it waits for the peers of streams that have this address.
    pub(crate) fn port(&self, ip: IpAddr) -> io::Result<u16> {
        self.ask(kind::PORT, ip.to_string().as_bytes(), &[])
    }

    pub(crate) fn take_stream<'a>(
        &self,
        Handoff { addresses: (local, peer), reconnect, has_dis_conn, is_output_shut }: Handoff,
        input: impl Iterator<Item = (&'a [u8], bool)>,
        far: BorrowedFd<'_>,
    ) -> io::Result<()> {
        for (bytes, is_urgent) in input {
            let mut pieces = bytes.chunks(MAX_INPUT).peekable();
            while let Some(piece) = pieces.next() {
                let is_urgent = is_urgent && pieces.peek().is_none();
                self.ask(if is_urgent { kind::URGENT_INPUT } else { kind::INPUT }, piece, &[])?;
            }
        }
        let reconnect = match reconnect {
            Reconnect::Await(token) => format!("await {token}"),
            Reconnect::Connect(Redirect { port, token }) => format!("connect {port} {token}"),
            Reconnect::None => "none".into(),
        };
        let text = format!("{local} {peer} {has_dis_conn} {is_output_shut} {reconnect}");
        self.ask(kind::STREAM, text.as_bytes(), &[far]).map(drop)
    }

    pub(crate) fn take_listener(
        &self,
        address: SocketAddr,
        Options { backlog, is_v6_only, label, .. }: &Options,
        far: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let text = format!("{address} {backlog} {is_v6_only} {label}");
        self.ask(kind::LISTENER, text.as_bytes(), &[far]).map(drop)
    }

    /// Has it copy both ways between a shared stream's descriptor and a TCP connection.
    ///
    /// # Errors
    ///
    /// If it has gone.
    pub fn bridge(&self, shared: BorrowedFd<'_>, tcp: BorrowedFd<'_>) -> io::Result<()> {
        self.ask(kind::BRIDGE, &[], &[shared, tcp]).map(drop)
    }
}

/// Where the peers of streams that were handed over connect again.
struct Rendezvous {
    state: Mutex<Expected>,
    token: Token,
}

#[derive(Default)]
struct Expected {
    ports: Vec<softverbs::Listener>,
    streams: HashMap<u64, Arc<Driver>>,
    /// If both ends leave, one's successor may be here before the other's stream.
    early: Vec<ConnectRequest>,
}

impl Watcher for Rendezvous {
    fn react(&self, _: Wakeup<'_>) {
        let Expected { ports, streams, early } = &mut *lock(&self.state);
        let new = ports.iter().flat_map(|port| std::iter::from_fn(|| port.poll()));
        for request in std::mem::take(early).into_iter().chain(new) {
            let hello = &request.peer().private_data;
            let Ok((terms, _)) = Terms::parse_hello(hello) else { continue };
            let Some(driver) = Redirect::token_of(hello).and_then(|it| streams.remove(&it)) else {
                early.extend(Some(request).filter(|_| early.len() < MAX_EARLY));
                continue;
            };
            let Ok(mut state) = driver.lock() else { continue };
            if let Some(addresses) = state.connection.addresses {
                let handshake = Handshake::Accepting { terms, addresses, listener: self.token };
                driver.accept(&mut state, handshake, request);
            }
        }
    }

    fn close(&self) {}
}

#[derive(Default)]
struct Takeover {
    stack: Option<(Stack, Arc<Rendezvous>)>,
    input: Vec<(Vec<u8>, bool)>,
}

fn word<T: FromStr>(words: &mut Split<'_, char>) -> io::Result<T> {
    Ok(words.next().and_then(|word| word.parse().ok()).ok_or(Errno::INVAL)?)
}

impl Takeover {
    fn answer(&mut self, kind: u8, body: &[u8], far: Option<Fd>) -> io::Result<u16> {
        let words = &mut str::from_utf8(body).unwrap_or_default().split(' ');
        match (kind, &self.stack, far) {
            (kind::DEVICE, None, _) => {
                let device = Backend::Softverbs.open(&word::<String>(words)?)?;
                let stack = Stack::in_background(device, || ())?;
                let (reactor, state) = (&stack.context().reactor, Mutex::default());
                let rendezvous = Arc::new(Rendezvous { state, token: reactor.token() });
                reactor.add(rendezvous.token, rendezvous.clone());
                self.stack = Some((stack, rendezvous));
            }
            (kind::PORT, Some((stack, rendezvous)), _) => {
                let ip = word(words)?;
                let (requests, address) = stack.context().claim(SocketAddr::new(ip, 0), false)?;
                stack.context().reactor.watch(rendezvous.token, &requests, EventFlags::IN)?;
                lock(&rendezvous.state).ports.push(requests);
                return Ok(address.port());
            }
            (kind::INPUT | kind::URGENT_INPUT, ..) => {
                self.input.push((body.to_vec(), kind == kind::URGENT_INPUT));
            }
            (kind::STREAM, Some((stack, rendezvous)), Some(far)) => {
                resume(stack, rendezvous, (words, std::mem::take(&mut self.input)), far)?;
            }
            (kind::LISTENER, Some((stack, _)), Some(far)) => listen(stack, words, far)?,
            _ => return Err(Errno::INVAL.into()),
        }
        Ok(1)
    }
}

fn resume(
    stack: &Stack,
    rendezvous: &Rendezvous,
    (words, input): (&mut Split<'_, char>, Vec<(Vec<u8>, bool)>),
    far: Fd,
) -> io::Result<()> {
    let addresses = (word(words)?, word(words)?);
    let (has_dis_conn, is_output_shut) = (word(words)?, word(words)?);
    let reconnect = match words.next() {
        Some("await") => Reconnect::Await(word(words)?),
        Some("connect") => Reconnect::Connect(Redirect { port: word(words)?, token: word(words)? }),
        _ => Reconnect::None,
    };
    let driver = Driver::new(stack.context(), &Options::new())?;
    let mut state = driver.lock()?;
    input.into_iter().for_each(|(bytes, is_urgent)| state.connection.add_input(bytes, is_urgent));
    state.connection.inherit(Handoff { addresses, reconnect, has_dis_conn, is_output_shut });
    if let Err(error) = driver.start_relay(&mut state, SpillableFd::new(far)) {
        drop(state);
        driver.discard();
        return Err(error);
    }
    match reconnect {
        Reconnect::Await(_) => driver.await_peer(&mut state),
        Reconnect::Connect(to) => driver.follow(&mut state, to),
        Reconnect::None => {}
    }
    driver.leave(&mut state);
    drop(state);
    if let Reconnect::Await(token) = reconnect {
        lock(&rendezvous.state).streams.insert(token, driver);
        rendezvous.react(Wakeup::Time);
    }
    Ok(())
}

/// Goes on with another process's shared listener.
fn listen(stack: &Stack, words: &mut Split<'_, char>, far: Fd) -> io::Result<()> {
    let address = word(words)?;
    let options = Options::new().backlog(word(words)?).v6_only(word(words)?).label(word(words)?);
    let claim = || stack.context().claim(address, options.is_v6_only);
    let (requests, address) = retry_while_in_use(claim)?;
    Listener::new(stack.clone(), requests, address, Some((far, &options))).map(drop)
}

/// A failure to pass on the client's bytes resets the TCP connection, so that a shortened stream
/// has no end of file. So does the reverse for the shared stream.
fn bridge(shared: &UnixStream, tcp: &TcpStream) {
    let reset = || {
        let _ = reset_on_close(shared.as_fd());
        let _ = (rustix::net::connect_unspec(tcp), shared.shutdown(Shutdown::Both));
    };
    std::thread::scope(|threads| {
        threads.spawn(|| match io::copy(&mut &*shared, &mut &*tcp) {
            Ok(_) => _ = tcp.shutdown(Shutdown::Write),
            Err(_) => reset(),
        });
        match io::copy(&mut &*tcp, &mut &*shared) {
            Ok(_) => _ = shared.shutdown(Shutdown::Write),
            // The client has closed, and what it sent before is still to be passed on.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Err(_) => reset(),
        }
    });
}

/// The whole life of a successor: serves what comes through `channel`, until all of that has ended.
pub fn succeed(channel: &Channel) {
    // SAFETY: ignoring a signal needs no handler. A bridge's writes would raise it.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let (mut takeover, mut request) = (Takeover::default(), vec![0; 1 + MAX_INPUT]);
    std::thread::scope(|threads| {
        while let Ok((len, mut descriptors)) = channel.receive(&mut request, None) {
            let answer = match (request[0], &descriptors[..]) {
                (kind::BRIDGE, [shared, tcp]) => {
                    let own = |fd: &Fd| fd.as_fd().try_clone_to_owned();
                    own(shared).and_then(|shared| Ok((shared, own(tcp)?))).map(|(shared, tcp)| {
                        threads.spawn(|| bridge(&shared.into(), &tcp.into()));
                        1
                    })
                }
                (kind, _) => takeover.answer(kind, &request[1..len], descriptors.pop()),
            };
            let _ = channel.send(&answer.unwrap_or(0).to_be_bytes(), &[]);
        }
        if let Some((stack, _)) = takeover.stack.take() {
            let reactor = stack.context().reactor.clone();
            drop(stack);
            reactor.wait_until_stopped();
        }
    });
}
