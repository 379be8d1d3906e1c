//! Good inputs to start from: the kernel's own traffic, where there are captures of it.

use softverbs_sdp::wire::{Flow, Message, Terms};
use softverbs_wire::Qpn;
use softverbs_wire::roce::{Body, Header, icrc};

use crate::captures::{captures, ip_packets, roce_payload};

type Seeds = Vec<Vec<u8>>;

fn texts(texts: &[&str]) -> Seeds {
    texts.iter().map(|text| text.as_bytes().to_vec()).collect()
}

/// The IP packets of the captures whose names begin so.
fn packets(prefix: &str) -> Seeds {
    let names = captures().into_iter().filter(|name| name.starts_with(prefix));
    names.flat_map(|name| ip_packets(&name)).collect()
}

pub fn roce() -> Seeds {
    packets("rxe")
}

fn payloads(prefix: &str, is_wanted: fn(&Header) -> bool) -> Seeds {
    let payload = |ip: &Vec<u8>| {
        let datagram = roce_payload(ip)?;
        let (header, payload) = Header::parse(&datagram[..datagram.len() - icrc::LEN]).ok()?;
        is_wanted(&header).then(|| payload.to_vec())
    };
    packets(prefix).iter().filter_map(payload).collect()
}

pub fn mads() -> Seeds {
    payloads("", |header| header.dest_qp == Qpn::GSI)
}

pub fn sends(prefix: &str) -> Seeds {
    payloads(prefix, |header| matches!(header.body, Body::Send { .. }))
}

pub fn tcp() -> Seeds {
    let payload = |ip: &Vec<u8>| {
        let segment = (ip[0] == 0x45 && ip[9] == 6).then(|| &ip[20..])?;
        Some(segment[usize::from(segment[12] >> 4) * 4..].to_vec()).filter(|it| !it.is_empty())
    };
    packets("siw").iter().filter_map(payload).collect()
}

pub fn rings() -> Seeds {
    // Each kind of record, with the headers of a real packet.
    let record = |(index, ip): (usize, &Vec<u8>)| {
        let (kind, headers) = (index as u8 % 8 + 1, roce_payload(ip)?);
        let mut record = vec![if index % 2 == 0 { 88 } else { 8 }, 96, index as u8 % 3 * 60, 0];
        record.extend([kind, 3, 0, 0, 0, 0, 0, 0]);
        record.extend([0; 32].iter().filter(|_| kind == 2).chain(headers));
        record.resize(124, 0);
        Some(record)
    };
    let records: Seeds = roce().iter().enumerate().filter_map(record).collect();
    records.chunks(16).map(crate::joined).collect()
}

pub fn qp_rings() -> Seeds {
    // Each kind of request, in its cell, in the data area and in fragments. The third word is also
    // the reader's progress.
    let cell = |(number, len): (u64, u64)| {
        [(number % 5) << 56, len, number, 7, 1, 2, 3, 4].map(u64::to_ne_bytes).concat()
    };
    let cells = |len| (0..12).zip([16, len].into_iter().cycle()).map(cell).collect::<Seeds>();
    [0, 40, 5000, 70_000].map(|len| crate::joined(&cells(len))).into()
}

pub fn requests() -> Seeds {
    let mut seeds = texts(&[
        r#"{"status":{"from":0}}"#,
        r#"{"change":{"link":{"port":"sv0/1","up":false}}}"#,
        r#"{"change":{"add_faults":{"faults":["loss=1%,for=2s"],"seed":1,"at":2}}}"#,
        r#"{"change":{"clear_faults":{"which":"loss","at":0}}}"#,
    ]);
    // The keeper's messages have one length.
    seeds.push(vec![5; 304]);
    seeds
}

pub fn umad() -> Seeds {
    softverbs_umad::fuzz::seeds().iter().map(|calls| crate::joined(calls)).collect()
}

/// Each kind of call and answer. Their lengths differ, so some of these are whole.
pub fn xrc() -> Seeds {
    let message = |kind, len| [vec![kind], [1, 0, 0, 0].repeat(40)].concat()[..len].to_vec();
    (0..=10).flat_map(|kind| (1..=160).map(move |len| message(kind, len))).collect()
}

pub fn cluster() -> Seeds {
    texts(softverbs_cluster::fuzz::SEEDS)
}

pub fn configs() -> Seeds {
    texts(&[
        "transport = 'iwarp'\nmpa-rtr = 'write'\nmpa_crc = true\npatience = 0.5\nudp_port = 4792\n",
        "fault = ['loss=1%']\nseed = 7\nexplain = 'log'\ndirect = 'off'\nport = ['lo', '::1']\n",
        "transport = 'infiniband'\nlmc = 2\npkey = ['0xffff', '0x8001']\nlid = ['192.0.2.7=8']\n\
         subnet_prefix = 'fe80::'\nspeed = '200Gbit'\npromote = 'never'\nhosts = 3\nrails = 2\n",
        "vendor_id = 0x2c9\nfw_ver = '20.1.2'\npci_address = '0000:3b:00.0'\nnuma_node = 1\ndown = [1]\n",
        "fabric = 'a'\r\n[[device]]\r\nname = 'mlx5_0'\r\ngids = ['link-local', 'ipv4']\r\n\
         [device.limits]\r\nmax_qp_wr = 32768\r\nmemlock = '8 MiB'\r\nmax_mtu = 1024\r\n[[device]]\r\n",
    ])
}

pub fn devinfo() -> Seeds {
    texts(&["hca_id:\tmlx5_0\n\ttransport:\tInfiniBand (0)\n\tmax_qp:\t131072\n\
             \tmax_mr_size:\t0xffffffffffffffff\n\tatomic_cap:\tATOMIC_HCA (1)\n\tmax_srq:\t0\n\
             \t\tport:\t1\n\t\t\tactive_mtu:\t1024 (3)\n\t\t\tmax_msg_sz:\t0x40000000\n\
             \t\t\tGID[  0]:\tfe80::1, RoCE v2\n\t\t\tGID[  3]:\t::ffff:192.0.2.1, RoCE v2\n"])
}

pub fn faults() -> Seeds {
    texts(&[
        "loss=1.5%,reorder=1%,duplicate,dir=both,port=2,after=10s,for=1min",
        "delay=20ms:2ms,rate=100Mbit,peer=192.0.2.1;partition=out,qp=0x1a2b",
        "fail=reg_mr:ENOMEM,nth=3;status=REM_ACCESS_ERR:send,every=9,skip=2",
        "cm-delay=REP:3s,count=1;cm-reject=REQ,chance=50%,device=sv0",
        "fatal=cq;ack-and-die=50ms;rnr=50%;bitflip=0.1%;corrupt",
    ])
}

pub fn rsockets() -> Seeds {
    let start = |bytes: &[u8]| [bytes, &[0; 56]].concat();
    vec![start(&[1, 2, 1, 128, 0, 0, 0, 130]), start(&[1, 8]), start(&[0, 0, 0, 0x55, 4, 0, 16])]
}

pub fn sdp() -> Seeds {
    let terms = Terms { buffers: 32, buffer_size: 0x8010 };
    let encode = |message: Message| {
        let mut bytes = vec![1; 64];
        let len = message.encode(Flow::default(), 20, &mut bytes);
        bytes[..len + 20].to_vec()
    };
    let hello = terms.hello(([192, 0, 2, 1], 7).into(), [192, 0, 2, 2].into());
    vec![hello, terms.hello_ack(), encode(Message::Data), encode(Message::RdmaRdCompl(9))]
}

pub fn ipoib() -> Seeds {
    let frame = |ip: &Vec<u8>| {
        let header = if ip[0] >> 4 == 4 { [8, 0, 0, 0] } else { [0x86, 0xdd, 0, 0] };
        [&header, &ip[..]].concat()
    };
    let mut seeds: Seeds = packets("").iter().step_by(5).map(frame).collect();
    let link = [0x80, 1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1];
    let arp = [8, 6, 0, 0, 0, 32, 8, 0, 20, 4, 0, 1];
    seeds.push([&arp[..], &link, &[10, 0, 0, 1], &[0; 20], &[10, 0, 0, 2]].concat());
    seeds
}

pub fn scsi() -> Seeds {
    let command = |opcode| [&[opcode, 0, 0, 0, 0, 0, 0, 0, 1][..], &[0; 55]].concat();
    (0..=0xaf).map(command).collect()
}

pub fn names() -> Seeds {
    texts(&[
        "!*:22,connect=10.0.0.0/8:8000-8099,listen=[2001:db8::]/32:443",
        "iqn.2026-01.org.example:disk",
        "192.0.2.0/24",
        "\x70\0\x05\0\0\0\0\x0a\0\0\0\0\x21\0\0\0\0\0",
    ])
}
