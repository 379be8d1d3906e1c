//! Netlink's messages: which command each is, and the replies, ends and errors that answer it.

use softverbs_rtnetlink::packet::{
    NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_CAPPED, NLM_F_DUMP, NLM_F_MULTIPART, NLM_F_REQUEST,
    NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use softverbs_sysfs::Adapter;

use crate::attributes::Attributes;
use crate::request::{Refusal, Reply, Request};
use crate::resources::{self, Kind};
use crate::{devices, statistics};

const HEADER_LEN: usize = 16;
/// A message's type is its client in the top six bits, and then its command.
const DEVICE_CLIENT: u16 = 5 << 10;
/// Lower types are netlink's own.
const FIRST_TYPE: u16 = 16;
/// The attribute of an error that has its words.
const ERROR_TEXT: u16 = 1;

const GET: u16 = 1;
const SET: u16 = 2;
const NEWLINK: u16 = 3;
const DELLINK: u16 = 4;
const PORT_GET: u16 = 5;
const SYS_GET: u16 = 6;
const SYS_SET: u16 = 7;
const RES_GET: u16 = 9;
const RES_QP_GET: u16 = 10;
const RES_CM_ID_GET: u16 = 11;
const RES_CQ_GET: u16 = 12;
const RES_MR_GET: u16 = 13;
const RES_PD_GET: u16 = 14;
const GET_CHARDEV: u16 = 15;
const STAT_SET: u16 = 16;
const STAT_GET: u16 = 17;
const STAT_DEL: u16 = 18;
const RES_CTX_GET: u16 = 22;
const RES_SRQ_GET: u16 = 23;
const STAT_GET_STATUS: u16 = 24;
const NEWDEV: u16 = 26;
const DELDEV: u16 = 27;

/// What a socket has been told.
#[derive(Clone, Copy, Debug, Default)]
pub struct Session {
    /// The socket's address.
    pub port_id: u32,
    /// `NETLINK_EXT_ACK`: an error comes with words.
    pub explains_errors: bool,
    /// `NETLINK_CAP_ACK`: an error repeats only the request's header.
    pub caps_errors: bool,
}

/// The replies to the requests in `datagram`. Each is a datagram of its own.
pub fn answer(datagram: &[u8], session: &Session, adapters: &[Adapter]) -> Vec<Vec<u8>> {
    let mut replies = Vec::new();
    for message in softverbs_rtnetlink::messages(datagram) {
        let (kind, flags) = (message.message_type(), message.flags());
        let is_dump = flags & NLM_F_DUMP != 0;
        let outcome = if flags & NLM_F_REQUEST == 0 || kind < FIRST_TYPE {
            Ok(Vec::new())
        } else {
            carry_out(kind, &Request { adapters, is_dump, attributes: message.payload() })
        };
        let mut reply = |kind, flags, payload: &[u8]| {
            let mut bytes = [&[0; HEADER_LEN], payload].concat();
            let mut header = NetlinkBuffer::new(&mut bytes[..]);
            header.set_length((HEADER_LEN + payload.len()) as u32);
            header.set_message_type(kind);
            header.set_flags(flags);
            header.set_sequence_number(message.sequence_number());
            header.set_port_number(session.port_id);
            replies.push(bytes);
        };
        let request = &message.clone().into_inner()[..message.length() as usize];
        match outcome {
            Ok(parts) if is_dump => {
                parts.iter().for_each(|part| reply(kind, NLM_F_MULTIPART, &part.0));
                reply(NLMSG_DONE, NLM_F_MULTIPART, &[0; 4]);
            }
            Ok(parts) => {
                parts.iter().for_each(|part| reply(kind, 0, &part.0));
                if flags & NLM_F_ACK != 0 {
                    reply(NLMSG_ERROR, NLM_F_CAPPED, &[&[0; 4], &request[..HEADER_LEN]].concat());
                }
            }
            Err(refusal) => {
                let (flags, payload) = error(refusal, request, session);
                reply(NLMSG_ERROR, flags, &payload);
            }
        }
    }
    replies
}

/// The flags and the payload of the message that refuses `request`.
fn error(Refusal(errno, text): Refusal, request: &[u8], session: &Session) -> (u16, Vec<u8>) {
    let (mut flags, repeated) =
        if session.caps_errors { (NLM_F_CAPPED, &request[..HEADER_LEN]) } else { (0, request) };
    let mut payload = [&(-errno).to_ne_bytes(), repeated].concat();
    payload.resize(payload.len().next_multiple_of(4), 0);
    if session.explains_errors {
        flags |= NLM_F_ACK_TLVS;
        payload.extend(Attributes::default().with_code(ERROR_TEXT, text).0);
    }
    (flags, payload)
}

fn carry_out(kind: u16, request: &Request<'_>) -> Reply {
    let refuse = |text| Err(Refusal(libc::EOPNOTSUPP, text));
    match kind.wrapping_sub(DEVICE_CLIENT) {
        GET => devices::devices(request),
        PORT_GET => devices::ports(request),
        SYS_GET => devices::system(),
        GET_CHARDEV => devices::character_device(request),
        RES_GET => resources::summary(request),
        RES_QP_GET => resources::list(request, Kind::Qp),
        RES_CM_ID_GET => resources::list(request, Kind::CmId),
        RES_CQ_GET => resources::list(request, Kind::Cq),
        RES_MR_GET => resources::list(request, Kind::Mr),
        RES_PD_GET => resources::list(request, Kind::Pd),
        RES_CTX_GET => resources::list(request, Kind::Context),
        RES_SRQ_GET => resources::list(request, Kind::Srq),
        STAT_GET => statistics::values(request),
        STAT_GET_STATUS => statistics::status(request),
        SET | NEWLINK | DELLINK | NEWDEV | DELDEV => {
            refuse("softverbs takes its devices from the file of --config, and not from netlink")
        }
        SYS_SET => refuse("softverbs has no system settings to change"),
        STAT_SET | STAT_DEL => {
            refuse("softverbs has only the counters of ports, which are always on")
        }
        _ => Err(Refusal(libc::EINVAL, "softverbs does not know the request")),
    }
}

#[cfg(test)]
mod tests {
    use softverbs_engine::{Settings, devices};

    use super::*;
    use crate::attributes::Attr;

    fn request(command: u16, attributes: &Attributes) -> Vec<u8> {
        let len = (HEADER_LEN + attributes.0.len()) as u32;
        let kind_and_flags =
            [DEVICE_CLIENT + command, NLM_F_REQUEST].map(u16::to_ne_bytes).concat();
        [&len.to_ne_bytes()[..], &kind_and_flags, &[0; 8], &attributes.0].concat()
    }

    #[test]
    fn each_request_gets_one_reply_however_it_is_cut() {
        let settings = Settings {
            fabric: format!("test-{:x}", softverbs_os::random()),
            ports: vec!["127.0.0.1".parse().unwrap()],
            ..Settings::default()
        };
        let adapters = Adapter::all(&[devices::create(settings).unwrap()]).unwrap();
        let all = Attributes::default()
            .with(Attr::DevIndex, 0_u32)
            .with(Attr::PortIndex, 1_u32)
            .with(Attr::ChardevType, "umad");
        let kind_of_reply = |command, len| {
            let request = request(command, &Attributes(all.0[..len].into()));
            let [reply] = &answer(&request, &Session::default(), &adapters)[..] else { panic!() };
            NetlinkBuffer::new(reply).message_type()
        };
        for command in 0..=DELDEV + 1 {
            (0..all.0.len()).for_each(|len| _ = kind_of_reply(command, len));
        }
        assert_eq!(kind_of_reply(GET_CHARDEV, all.0.len()), DEVICE_CLIENT + GET_CHARDEV);
        assert_eq!(kind_of_reply(PORT_GET, 8), NLMSG_ERROR);
        assert_eq!(kind_of_reply(NEWLINK, all.0.len()), NLMSG_ERROR);
    }
}
