//! What a program asks of the keeper. Each request has one answer: a [`Reply`] or an `errno`.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use softverbs_os::Fd;

use crate::Transport;

pub const MAX_LEN: usize = 512;
pub const SURVEYED_KEYS: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Comes with the channel by which the keeper asks for access to the program's memory, and then
    /// with the store if the program has one. `EAGAIN` means that the keeper still waits for that.
    /// `settings` is a hash of those that the program would have given a new keeper.
    Hello { settings: u64 },
    /// Binds a socket, or finds one that is bound. Comes with its memory file and its far end.
    Attach { address: SocketAddr, transport: Option<Transport>, inode: u64 },
    /// Comes with a descriptor, which is closed when any port has stopped being congested.
    AwaitRelief,
    /// The reply comes with a file that holds a [`crate::Report`].
    Report,
    /// Something about the socket in this slot.
    Socket(usize, SocketRequest),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SocketRequest {
    /// `ENOBUFS` for a congested local socket whose program has not yet come to this keeper.
    Route(SocketAddr),
    /// `private_key` is that of the same memory on the program's private device.
    Register {
        address: u64,
        len: u64,
        private_key: u32,
        is_single_use: bool,
    },
    Free(u32),
    Check(u32),
    /// Which of these keys are alive.
    Survey([u32; SURVEYED_KEYS]),
    /// Like `Check`, once the keeper has caught up with all local senders.
    Sync(u32),
    Cancel(SocketAddr),
    Reset(IpAddr),
    /// Ends all use of the program's memory on the socket's behalf.
    Release,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Comes with the pending slots, the doorbell and the store. `keeper` tells one keeper from the
    /// next.
    Welcome {
        session: u64,
        keeper: u64,
    },
    /// The keeper steps down in favour of one with the program's settings. Comes with the store.
    MakingWay,
    Slot(usize),
    Key(u32),
    Alive([bool; SURVEYED_KEYS]),
    /// Another host. Comes with its congestion map.
    Remote,
    /// A socket of this keeper. Comes with its memory file and its far end.
    Local {
        inode: u64,
        lane: Option<usize>,
    },
    /// An address of this keeper, and a port that nobody has or whose program has not come yet.
    Vacant,
}

pub type Answer = Result<Reply, i32>;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data")
}

/// The descriptors of a request or a reply, some of which the kernel drops if the process has too many.
pub fn exactly<const N: usize>(descriptors: Vec<Fd>) -> Result<[Fd; N], Errno> {
    descriptors.try_into().or(Err(Errno::MFILE))
}
