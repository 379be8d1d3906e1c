//! The structures of Linux's `<rdma/ib_user_mad.h>`.

use std::time::Duration;

use softverbs_mad::{Address, GlobalRoute, Registration, Sending};

pub const REGISTER_AGENT: u32 = 0xc01c_1b01;
pub const UNREGISTER_AGENT: u32 = 0x4004_1b02;
pub const ENABLE_PKEY: u32 = 0x1b03;
pub const REGISTER_AGENT_2: u32 = 0xc028_1b04;

/// The header before each message, with and without the index of a P_Key.
pub const HEADER_LEN: usize = 64;
pub const OLD_HEADER_LEN: usize = 56;
pub const MAX_AGENTS: usize = 32;
/// The one flag of [`REGISTER_AGENT_2`], and where the flags are.
pub const USER_RMPP: u32 = 1;
pub const FLAGS: usize = 12;

/// The length of what an `ioctl` points to, if the device knows that request.
pub fn argument_len(request: u32) -> Option<usize> {
    let is_known =
        [REGISTER_AGENT, UNREGISTER_AGENT, ENABLE_PKEY, REGISTER_AGENT_2].contains(&request);
    is_known.then_some(request as usize >> 16 & 0xff)
}

/// Bytes beyond the end are zero, as an old header's index of a P_Key is.
fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(|rest| rest.first_chunk().copied()).unwrap_or([0; N])
}

pub fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(array(bytes, at))
}

pub fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

fn methods(argument: &[u8], at: usize) -> u128 {
    let [low, high] = [at, at + 8].map(|at| u128::from(u64::from_ne_bytes(array(argument, at))));
    high << 64 | low
}

pub fn registration(argument: &[u8]) -> Registration {
    let [qpn, class, class_version, high, middle, low, rmpp_version] = array(argument, 20);
    let (methods, oui) = (methods(argument, 4), u32::from_be_bytes([0, high, middle, low]));
    Registration { qpn, class, class_version, methods, oui, rmpp_version, does_own_rmpp: false }
}

pub fn registration_2(argument: &[u8]) -> Registration {
    let ([class, class_version], [rmpp_version]) = (array(argument, 8), array(argument, 36));
    Registration {
        qpn: word(argument, 4).try_into().unwrap_or(u8::MAX),
        class,
        class_version,
        methods: methods(argument, 16),
        oui: word(argument, 32),
        rmpp_version,
        does_own_rmpp: word(argument, FLAGS) & USER_RMPP != 0,
    }
}

/// What the header of a `write` asks for, unless it names a GID that the port does not have. The
/// Q_Key is ignored, since Linux sends that of the QP.
pub fn sending(header: &[u8]) -> Option<Sending> {
    let [sl, path_bits, has_grh, gid_index, hop_limit, traffic_class] = array(header, 30);
    let (gid, flow_label) =
        (u128::from_be_bytes(array(header, 36)), u32::from_be_bytes(array(header, 52)));
    let to = Address {
        lid: u16::from_be_bytes(array(header, 28)),
        qpn: u32::from_be_bytes(array(header, 20)),
        sl: sl & 0xf,
        path_bits,
        pkey_index: u16::from_ne_bytes(array(header, 56)),
        global: (has_grh != 0).then_some(GlobalRoute { gid, hop_limit, traffic_class, flow_label }),
    };
    let (timeout, retries) = (Duration::from_millis(word(header, 8).into()), word(header, 12));
    (has_grh == 0 || gid_index == 0).then(|| Sending {
        to,
        timeout,
        retries,
        context: header.into(),
    })
}

/// What `read` gives for a message that has come for `agent`.
pub fn received(header_len: usize, agent: usize, from: &Address, message: &[u8]) -> Vec<u8> {
    let (mut header, route) = ([0; HEADER_LEN], from.global.unwrap_or_default());
    put(&mut header, 0, &(agent as u32).to_ne_bytes());
    put(&mut header, 16, &((header_len + message.len()) as u32).to_ne_bytes());
    put(&mut header, 20, &from.qpn.to_be_bytes());
    put(&mut header, 28, &from.lid.to_be_bytes());
    let has_grh = from.global.is_some().into();
    put(
        &mut header,
        30,
        &[from.sl, from.path_bits, has_grh, 0, route.hop_limit, route.traffic_class],
    );
    put(&mut header, 36, &route.gid.to_be_bytes());
    put(&mut header, 52, &route.flow_label.to_be_bytes());
    put(&mut header, 56, &from.pkey_index.to_ne_bytes());
    [&header[..header_len], message].concat()
}

/// What `read` gives for a `write` that had this header and has had no response.
pub fn timed_out(mut header: Vec<u8>, mad_header: &[u8]) -> Vec<u8> {
    put(&mut header, 4, &rustix::io::Errno::TIMEDOUT.raw_os_error().to_ne_bytes());
    header.extend(mad_header);
    header
}
