//! Many processes on one port.
//!
//! The port's sockets form an `SO_REUSEPORT` group, and a two-instruction program makes the kernel
//! deliver each packet to the socket whose position is the top byte of its destination QP number.
//! Closing a socket would move the last one into its place, so none may close while any is in use.
//! They are all parked, in flight, on one *anchor* socket, of which every member holds a copy.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};

use crate::os::fork::Fd;
use crate::os::unix::{self, MAX_FDS};
use crate::udp::{Binding, set_option};

/// In the BTH.
const QPN_TOP_BYTE: u32 = 5;

pub struct Group {
    /// By position. The first receives for QP 1.
    sockets: Vec<Fd>,
    /// A datagram socket that is connected to itself. Its name tells a new keeper that the port is
    /// still held by its own clients.
    anchor: Fd,
}

/// Why there is no group yet.
pub enum Obstacle {
    /// An earlier keeper's clients have it, and should hand it over soon.
    Orphaned,
    Other(io::Error),
}

impl<E: Into<io::Error>> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

fn anchor_name(keeper_name: &str, binding: &Binding) -> Result<net::SocketAddrUnix, Errno> {
    // Hashed, since a socket's name is short.
    let hash = crate::device::fingerprint(binding.address().to_string().bytes());
    net::SocketAddrUnix::new_abstract_name(format!("{keeper_name}/{hash:x}").as_bytes())
}

/// Whether this user's programs in `fabric` have a group for `binding`.
pub fn holds(fabric: &str, binding: &Binding) -> bool {
    let knock = || {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        net::connect(socket, &anchor_name(&super::socket_name(fabric), binding)?)
    };
    // An anchor is connected to itself, and so turns others away.
    matches!(knock(), Ok(()) | Err(Errno::PERM))
}

impl Group {
    pub fn create(keeper_name: &str, binding: &Binding) -> Result<Self, Obstacle> {
        let name = anchor_name(keeper_name, binding)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let anchor =
            Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None))?;
        match net::bind(&anchor, &name) {
            Err(Errno::ADDRINUSE) => return Err(Obstacle::Orphaned),
            bound => bound?,
        }
        // Nobody else can send to it from now on.
        net::connect(&anchor, &name)?;
        // Bound alone at first, since groups of one user would otherwise merge in silence.
        let first = binding.receiver(false)?;
        sockopt::set_socket_reuseport(&first, true)?;
        let mut group = Self { sockets: Vec::new(), anchor };
        group.grow(binding, Some(first))?;
        steer_by_qp(&group.sockets[0])?;
        Ok(group)
    }

    /// Takes over a group from a client.
    pub fn adopt(anchor: Fd) -> io::Result<Self> {
        set_option(&anchor, libc::SOL_SOCKET, libc::SO_PEEK_OFF, &0_i32)?;
        let mut sockets = Vec::new();
        loop {
            match unix::receive(&anchor, &mut [0], RecvFlags::PEEK) {
                Ok((_, parked)) if parked.len() == MAX_FDS => sockets.extend(parked),
                Err(Errno::AGAIN) if !sockets.is_empty() => return Ok(Self { sockets, anchor }),
                Ok(_) => return Err(Errno::MFILE.into()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Adds and parks one message's worth of sockets. If that fails they close, and being the last,
    /// move no other.
    fn grow(&mut self, binding: &Binding, first: Option<Fd>) -> io::Result<()> {
        let more =
            first.into_iter().map(Ok).chain(std::iter::repeat_with(|| binding.receiver(true)));
        let more: Vec<Fd> = more.take(MAX_FDS).collect::<io::Result<_>>()?;
        unix::send(&self.anchor, &[0], &more.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        self.sockets.extend(more);
        Ok(())
    }

    /// The socket for `slot`, emptied of what came for its last holder, and the anchor.
    pub fn share(&mut self, binding: &Binding, slot: u8) -> io::Result<[&Fd; 2]> {
        while self.sockets.len() <= slot.into() {
            self.grow(binding, None)?;
        }
        let socket = &self.sockets[usize::from(slot)];
        // Bounded, in case packets keep coming.
        let _ = (0..1 << 16)
            .try_for_each(|_| net::recv(socket, &mut [0], RecvFlags::DONTWAIT).map(drop));
        Ok([socket, &self.anchor])
    }

    /// Where the CM's messages arrive.
    pub fn management(&self) -> &Fd {
        &self.sockets[0]
    }
}

/// A position beyond the group makes the kernel pick any socket, whose owner then drops the packet.
fn steer_by_qp(socket: &Fd) -> io::Result<()> {
    let instruction = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut code = [
        instruction(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, QPN_TOP_BYTE),
        instruction(libc::BPF_RET | libc::BPF_A, 0),
    ];
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}
