//! Which local processes have joined a group.
//!
//! A member holds a socket's name that is made of the group and its slot. A sender finds the
//! members by trying every slot, and remembers them until a process that has joined or left some
//! group sends a datagram to its *change socket*.

use std::collections::HashMap;
use std::sync::Mutex;

use rustix::io::Result;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use softverbs_config::limits::MAX_MCAST_GROUPS;
use softverbs_os::{Fd, lock, stable_hash, unix};
use softverbs_proto::cm::Slot;
use softverbs_wire::Gid;

use super::fabric::Fabric;

fn socket() -> Result<Fd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None))
}

fn claim(name: &SocketAddrUnix) -> Result<Fd> {
    socket().and_then(|socket| unix::when_free(|| net::bind(&socket, name)).map(|()| socket))
}

/// The MGID is hashed, since a name is short. A process drops what is not for its groups.
fn member_name(prefix: &str, mgid: Gid, slot: Slot) -> Result<SocketAddrUnix> {
    let hash = stable_hash(mgid.0);
    SocketAddrUnix::new_abstract_name(format!("{prefix}/group/{hash:x}/{slot}").as_bytes())
}

fn change_socket_name(prefix: &str, slot: Slot) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("{prefix}/group/bell/{slot}").as_bytes())
}

fn slots() -> impl Iterator<Item = Slot> {
    (0..=u8::MAX).filter_map(Slot::new)
}

fn announce_change(prefix: &str) -> Result<()> {
    let socket = socket()?;
    for slot in slots() {
        // This fails for a slot that has no change socket, or whose socket is full.
        let _ = net::sendto(&socket, &[], SendFlags::NOSIGNAL, &change_socket_name(prefix, slot)?);
    }
    Ok(())
}

/// This process's entry for one group. Every datagram that is sent after it is made comes here.
pub struct LocalMembership {
    name: Option<Fd>,
    prefix: String,
}

impl LocalMembership {
    pub fn new(fabric: &Fabric, mgid: Gid) -> Result<Self> {
        let name = claim(&member_name(fabric.prefix(), mgid, fabric.slot())?)?;
        announce_change(fabric.prefix())?;
        Ok(Self { name: Some(name), prefix: fabric.prefix().into() })
    }
}

impl Drop for LocalMembership {
    fn drop(&mut self) {
        self.name = None;
        let _ = announce_change(&self.prefix);
    }
}

struct Known {
    change_socket: Fd,
    members: HashMap<Gid, Vec<Slot>>,
}

/// What a sender knows of the groups that it sends to.
#[derive(Default)]
pub struct GroupMembers(Mutex<Option<Known>>);

impl GroupMembers {
    /// The processes in a group, this one included. Some may have died.
    pub fn members(&self, fabric: &Fabric, mgid: Gid) -> Result<Vec<Slot>> {
        let (mut known, prefix) = (lock(&self.0), fabric.prefix());
        let known = match &mut *known {
            Some(known) => known,
            none => {
                let change_socket = claim(&change_socket_name(prefix, fabric.slot())?)?;
                none.insert(Known { change_socket, members: HashMap::new() })
            }
        };
        let changes = slots()
            .map_while(|_| net::recv(&known.change_socket, &mut [0], RecvFlags::empty()).ok());
        if changes.count() > 0 || known.members.len() > MAX_MCAST_GROUPS as usize {
            known.members.clear();
        }
        if let Some(members) = known.members.get(&mgid) {
            return Ok(members.clone());
        }
        let probe = socket()?;
        let is_member = |&slot: &Slot| {
            member_name(prefix, mgid, slot).and_then(|name| net::connect(&probe, &name)).is_ok()
        };
        Ok(known.members.entry(mgid).or_insert(slots().filter(is_member).collect()).clone())
    }
}
