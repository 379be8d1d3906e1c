//! Many processes on one port.
//!
//! The port's sockets form an `SO_REUSEPORT` group, and a small program makes the kernel deliver
//! each packet to the socket of the slot that is the top byte of its destination QP number. The
//! program knows sockets by their positions, and closing one would move the last into its place. So
//! the keeper holds them all for as long as any is in use.
//!
//! If the keeper is killed, the members close their sockets and the next keeper makes the group
//! anew. A stopped member would hold that up for the others. So the sockets of a group with several
//! members are also kept in a [descriptor store](fd_store) of which every member has a copy, and the
//! next keeper takes them from there.

use std::io;
use std::os::fd::AsFd;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use softverbs_os::unix::MAX_FDS;
use softverbs_os::{Fd, fd_store, set_option, wait};

use crate::names;
use crate::udp::Binding;

/// In the BTH.
const QPN_TOP_BYTE: u32 = 5;
/// That of QP 1, which no process has.
const MANAGEMENT_SLOT: u8 = 0;
/// Nothing is stored while the user has more descriptors in flight than this, in all namespaces
/// together. Beyond a program's soft limit on open files, the kernel lets it pass none.
const MAX_IN_FLIGHT: u64 = 112;

pub struct Group {
    /// By position, each with its slot. The first receives for QP 1, and for slots that have none.
    pub(super) sockets: Vec<(u8, Fd)>,
    /// The descriptor store. Its name tells a new keeper that the port is
    /// still held by its own clients.
    pub(super) store: Fd,
    /// How many of the sockets are stored. Between calls it is all or none.
    pub(super) stored: usize,
}

/// Why there is no group yet.
pub enum GroupError {
    /// An earlier keeper's clients have it, and should hand it over soon.
    Orphaned,
    Other(io::Error),
}

impl<E: Into<io::Error>> From<E> for GroupError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

fn store_name(keeper_name: &str, binding: &Binding) -> String {
    // Hashed, since a socket's name is short.
    let hash = softverbs_os::stable_hash(binding.address().to_string().bytes());
    format!("{keeper_name}/{hash:x}")
}

/// Whether this user's programs in `fabric` have a group for `binding`.
pub fn holds(fabric: &str, binding: &Binding) -> bool {
    let probe = || {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let name = store_name(&names::own_keeper(fabric), binding);
        net::connect(socket, &net::SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    };
    // A store is connected to itself, and so turns others away.
    matches!(probe(), Ok(()) | Err(Errno::PERM))
}

impl Group {
    pub fn create(keeper_name: &str, binding: &Binding) -> Result<Self, GroupError> {
        let store = match fd_store::create(&store_name(keeper_name, binding)) {
            Err(Errno::ADDRINUSE) => return Err(GroupError::Orphaned),
            made => made?,
        };
        // Bound alone at first, since groups of one user would otherwise merge in silence.
        let first = binding.receiver(false)?;
        sockopt::set_socket_reuseport(&first, true)?;
        Ok(Self { sockets: vec![(MANAGEMENT_SLOT, first)], store, stored: 0 })
    }

    /// Takes over a stored group from a client.
    pub fn adopt(store: Fd) -> io::Result<Self> {
        let stored = fd_store::read(&store)?.into_iter();
        let sockets: Vec<_> = stored.flat_map(|(slots, fds)| slots.into_iter().zip(fds)).collect();
        if sockets.is_empty() {
            return Err(Errno::AGAIN.into());
        }
        steer_by_qp(&sockets)?;
        Ok(Self { stored: sockets.len(), sockets, store })
    }

    /// The socket for `slot`, emptied of what came for its last holder.
    pub fn share(&mut self, binding: &Binding, slot: u8) -> io::Result<&Fd> {
        let known = self.sockets.iter().position(|&(owner, _)| owner == slot);
        let position = known.unwrap_or(self.sockets.len());
        if known.is_none() {
            self.sockets.push((slot, binding.receiver(true)?));
            // Being the last, it moves no other when it closes.
            steer_by_qp(&self.sockets).inspect_err(|_| _ = self.sockets.pop())?;
        }
        // It takes a second member, beside the socket of QP 1, for one to wait for another.
        if self.sockets.len() > 2 && self.store_sockets().is_err() {
            while fd_store::remove_oldest(&self.store).is_ok() {}
            self.stored = 0;
        }
        let (_, socket) = &self.sockets[position];
        // Bounded, in case packets keep coming.
        let _ = (0..1 << 16)
            .try_for_each(|_| net::recv(socket, &mut [0], RecvFlags::DONTWAIT).map(drop));
        Ok(socket)
    }

    /// Stores the sockets that are not yet. Each message holds their slots.
    fn store_sockets(&mut self) -> rustix::io::Result<()> {
        // Only the kernel knows the user's count, and it compares that with the sender's limit.
        let limit = getrlimit(Resource::Nofile);
        let lowered = limit.current.map_or(MAX_IN_FLIGHT, |current| current.min(MAX_IN_FLIGHT));
        setrlimit(Resource::Nofile, Rlimit { current: Some(lowered), ..limit })?;
        let sent = self.sockets[self.stored..].chunks(MAX_FDS).try_for_each(|chunk| {
            let (slots, fds): (Vec<_>, Vec<_>) =
                chunk.iter().map(|(slot, socket)| (*slot, socket.as_fd())).unzip();
            fd_store::add(&self.store, &slots, &fds)
        });
        self.stored = self.sockets.len();
        setrlimit(Resource::Nofile, limit).and(sent)
    }

    pub fn socket_of(&self, slot: u8) -> Option<&Fd> {
        self.sockets.iter().find(|&&(owner, _)| owner == slot).map(|(_, socket)| socket)
    }

    /// Where the CM's messages arrive.
    pub fn management(&self) -> &Fd {
        &self.sockets[0].1
    }
}

/// Whether a group's sockets can be had from its store.
pub fn has_sockets(store: &Fd) -> bool {
    !wait::ready_now(store, PollFlags::IN).is_empty()
}

fn steer_by_qp(sockets: &[(u8, Fd)]) -> io::Result<()> {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let choose = |position| instruction(libc::BPF_RET | libc::BPF_K, 0, position);
    let mut code = vec![instruction(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, 0, QPN_TOP_BYTE)];
    for (position, &(slot, _)) in (0..).zip(sockets).skip(1) {
        let skip_unless_equal = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
        code.extend([instruction(skip_unless_equal, 1, slot.into()), choose(position)]);
    }
    code.push(choose(0));
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    Ok(set_option(&sockets[0].1, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)?)
}
