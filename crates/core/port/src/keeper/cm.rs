//! Whom a CM message is for, and what the keeper answers when there is no such process.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use softverbs_wire::Gid;
use softverbs_wire::cm::{CommId, Drep, Mad, Message, Rej, RejectReason, SidrRep, SidrStatus};

use super::message::Listener;

pub enum Addressee {
    /// The first of these that exists.
    Listeners([Listener; 2]),
    /// The process whose slot is this id's top byte.
    Connection(CommId),
    /// A requester has given up before it learnt our id, so only its listener's process can tell.
    AnyListener,
}

/// `local` is the address that the message came to.
pub fn addressee(mad: &Mad, message: &Message, local: Gid) -> Addressee {
    let any = if local.ip().is_ipv4() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED)
    } else {
        IpAddr::V6(Ipv6Addr::UNSPECIFIED)
    };
    let listeners = |service| {
        Addressee::Listeners([local, any.into()].map(|address| Listener { service, address }))
    };
    match message {
        Message::Req(req) => listeners(req.service_id),
        Message::SidrReq(req) => listeners(req.service_id),
        Message::SidrRep(rep) => Addressee::Connection(rep.request_id),
        Message::Rej(rej) if rej.remote_comm_id == CommId::UNKNOWN => Addressee::AnyListener,
        _ => Addressee::Connection(mad.receiver()),
    }
}

/// What a kernel's CM says to a message for a service or connection that it does not have.
pub fn answer_for_nobody(transaction: u64, message: &Message) -> Option<Mad> {
    let answer = match message {
        Message::Req(req) => Message::Rej(Rej {
            remote_comm_id: req.local_comm_id,
            reason: RejectReason::INVALID_SERVICE_ID,
            ..Rej::default()
        }),
        Message::SidrReq(req) => Message::SidrRep(SidrRep {
            request_id: req.request_id,
            service_id: req.service_id,
            status: SidrStatus::UNSUPPORTED,
            ..SidrRep::default()
        }),
        Message::Dreq(dreq) => Message::Drep(Drep {
            local_comm_id: dreq.remote_comm_id,
            remote_comm_id: dreq.local_comm_id,
            ..Drep::default()
        }),
        _ => return None,
    };
    Some(Mad::new(transaction, answer))
}
