//! The iSER target under PDUs that our initiator never sends.

use softverbs::RemoteRegion;
use softverbs_storage::Protocol;

use crate::script::{Script, layout, word};
use crate::{NAME, Rig, SIZE, noise, read, write};

/// Where the iSCSI header and the data begin.
const BHS: usize = 28;
const DATA: usize = 76;
const IN_BAND: &str = "InitialR2T=No ImmediateData=Yes FirstBurstLength=65536";

/// `fields` are at their offsets in the iSCSI header.
fn pdu(opcode: u8, flags: u8, tag: u32, fields: &[(usize, &[u8])], data: &[u8]) -> Vec<u8> {
    let mut header = layout(48, fields);
    header[..2].copy_from_slice(&[opcode, flags]);
    header[5..8].copy_from_slice(&(data.len() as u32).to_be_bytes()[1..]);
    header[16..20].copy_from_slice(&tag.to_be_bytes());
    [&layout(BHS, &[(0, &[0x10])]), &header, data].concat()
}

/// An immediate command, so that it needs no number. Its tag is its first block.
fn command(
    flags: u8,
    cdb: [u8; 16],
    len: u32,
    data: &[u8],
    buffer: Option<RemoteRegion>,
) -> Vec<u8> {
    let mut message =
        pdu(0x41, flags, word(&cdb, 6), &[(20, &len.to_be_bytes()), (32, &cdb)], data);
    if let Some(buffer) = buffer {
        let (valid, at) = if flags & 0x20 != 0 { (0x08, 4) } else { (0x04, 16) };
        message[0] |= valid;
        message[at..at + 4].copy_from_slice(&buffer.key().to_be_bytes());
        message[at + 4..at + 12].copy_from_slice(&buffer.address().to_be_bytes());
    }
    message
}

fn data_out(flags: u8, tag: u32, offset: u32, data: &[u8]) -> Vec<u8> {
    pdu(0x05, flags, tag, &[(20, &[0xff; 4]), (40, &offset.to_be_bytes())], data)
}

fn login(flags: u8, keys: &str) -> Vec<u8> {
    pdu(0x43, flags, 0, &[(8, &[0x80, 1, 2, 3, 4, 5])], (keys.replace(' ', "\0") + "\0").as_bytes())
}

fn names() -> String {
    format!("InitiatorName=iqn.script TargetName={NAME}")
}

fn keys(response: &[u8]) -> String {
    String::from_utf8_lossy(&response[DATA..]).replace('\0', " ").trim().into()
}

fn connect(rig: &Rig) -> Script {
    Script::connect(rig, Protocol::Iser, &[0xc0, 0, 0, 0]).unwrap()
}

fn log_in(rig: &Rig, keys: &str) -> Script {
    let script = connect(rig);
    let response = script.ask(&login(0x87, &format!("{} {keys}", names())));
    assert_eq!((response[BHS + 1], word(&response, BHS + 36)), (0x87, 0));
    script
}

/// Logs in, and takes LUN 0's power-on unit attention.
fn start(rig: &Rig, keys: &str) -> Script {
    let script = log_in(rig, keys);
    assert_eq!(script.ask(&command(0x81, [0; 16], 0, &[], None))[DATA + 14], 0x29);
    script
}

#[test]
fn a_login_goes_through_its_stages() {
    let rig = Rig::new();
    let script = connect(&rig);
    let mut first = login(0x40, "InitiatorName=iqn.scr");
    first.pop();
    first[BHS + 7] -= 1;
    assert_eq!(keys(&script.ask(&first)), "");
    let security = script.ask(&login(0x81, &format!("ipt TargetName={NAME} AuthMethod=CHAP,None")));
    assert_eq!(
        (security[BHS + 1], &*keys(&security)),
        (0x81, "TargetPortalGroupTag=1 AuthMethod=None")
    );
    let offers = "FirstBurstLength=0x10000 InitialR2T=No TargetRecvDataSegmentLength=1024 \
                  ErrorRecoveryLevel=2 HeaderDigest=CRC32C,None MaxBurstLength=7 X-mine=1";
    let last = script.ask(&login(0x87, offers));
    let answers = "FirstBurstLength=4096 InitialR2T=No TargetRecvDataSegmentLength=1024 \
                   ErrorRecoveryLevel=0 HeaderDigest=None MaxBurstLength=Reject X-mine=NotUnderstood";
    assert_eq!(keys(&last), answers);
    assert_ne!(last[BHS + 14..BHS + 16], [0, 0]);
    assert_eq!(rig.target.sessions()[0].initiator, "iqn.script");
    assert_eq!([24, 28, 32].map(|at| word(&last, BHS + at)), [2, 0, 127]);

    let pong = script.ask(&pdu(0x00, 0x80, 9, &[(20, &[0xff; 4])], b"ping"));
    assert_eq!((pong[BHS], word(&pong, BHS + 16), &pong[DATA..]), (0x20, 9, &b"ping"[..]));
    // The same number again, and one beyond the window, are ignored.
    script.send(&pdu(0x00, 0x80, 10, &[], &[]));
    script.send(&pdu(0x00, 0x80, 11, &[(24, &[0, 0, 1, 0])], &[]));
    let reject = script.ask(&pdu(0x1c, 0x80, 12, &[], &[]));
    assert_eq!((reject[BHS], reject[BHS + 2], reject[DATA]), (0x3f, 0x05, 0x1c));
    assert_eq!(script.ask(&pdu(0x46, 0x80, 13, &[], &[]))[BHS..BHS + 3], [0x26, 0x80, 0]);
    assert_eq!(script.receive(), None);
}

#[test]
fn a_bad_login_gets_its_status() {
    let rig = Rig::new();
    for (flags, keys, status) in [
        (0x87, format!("TargetName={NAME}"), 0x0207),
        (0x87, "InitiatorName=iqn.a TargetName=iqn.b".into(), 0x0203),
        (0x81, names() + " AuthMethod=CHAP", 0x0201),
        (0x87, names() + " RDMAExtensions=No", 0x0200),
        (0x87, names() + " SessionType=Other", 0x0209),
        (0x87, names() + " nonsense", 0x0200),
        (0x84, names(), 0x0200),
    ] {
        assert_eq!(
            word(&connect(&rig).ask(&login(flags, &keys)), BHS + 36) >> 16,
            status,
            "{keys}"
        );
    }
    assert!(rig.target.sessions().is_empty());
}

#[test]
fn a_malformed_pdu_ends_only_its_session() {
    let rig = Rig::new();
    let mut bystander = rig.session(Protocol::Iser);
    let unfinished = command(0x21, write(0, 2), 1024, &[7; 512], None);
    let whole = command(0xa1, write(0, 1), 512, &[7; 512], None);
    let dead_key = Some(RemoteRegion::new(4096, 512, 0x1234));
    let cases: [&[&[u8]]; _] = [
        &[&[]],
        &[&whole[..60]],
        &[&whole[..DATA + 100]],
        &[&[&[0x70], &whole[1..]].concat()],
        &[&command(0xa1, write(0, 1), 512, &[7; 1024], None)],
        &[&command(0xa1, write(0, 20), 10240, &[7; 10240], None)],
        &[&command(0xa1, write(0, 1), 512, &[], dead_key)],
        &[&command(0xc1, read(0, 1), 512, &[], dead_key)],
        &[&unfinished, &unfinished],
        &[&unfinished, &data_out(0x80, 0, 0, &[7; 512])],
        &[&unfinished, &data_out(0x80, 0, 512, &[7; 1024])],
        &[&pdu(0x00, 0x80, 1, &[(24, &[0, 0, 0, 5])], &[])],
        &[&login(0x87, &names())],
    ];
    for (index, messages) in cases.into_iter().enumerate() {
        let script = start(&rig, IN_BAND);
        messages.iter().for_each(|message| script.send(message));
        assert_eq!(script.receive(), None, "case {index}");
    }
    let early = connect(&rig);
    early.send(&whole);
    assert_eq!(early.receive(), None);

    let script = start(&rig, IN_BAND);
    for lacks_a_buffer in [(0xa1, write(0, 1)), (0xc1, read(0, 1)), (0xe1, write(0, 1))] {
        let response = script.ask(&command(lacks_a_buffer.0, lacks_a_buffer.1, 512, &[], None));
        assert_eq!((response[BHS + 3], &response[DATA + 14..DATA + 16]), (2, &[0x0e, 0x03][..]));
    }
    bystander.ping().unwrap();
    rig.assert_untouched();
}

#[test]
fn a_write_joins_immediate_unsolicited_and_solicited_data() {
    let (rig, data) = (Rig::new(), noise(4096, 9));
    for (block, declared, skip) in [
        (0, "", 2048),
        (8, "TaggedBufferForSolicitedDataOnly=No", 0),
        (16, "iSERHelloRequired=No", 0),
        (24, "iSERHelloRequired=No TaggedBufferForSolicitedDataOnly=Yes", 2048),
    ] {
        let script = start(&rig, &format!("{IN_BAND} {declared}"));
        script.memory.write_at(2048, &data[2048..]);
        let buffer = script.memory.slice(skip..).remote();
        script.send(&command(0x21, write(block, 8), 4096, &data[..1000], Some(buffer)));
        script.send(&data_out(0x00, block as u32, 1000, &data[1000..1500]));
        let response = script.ask(&data_out(0x80, block as u32, 1500, &data[1500..2048]));
        assert_eq!(response[BHS..BHS + 4], [0x21, 0x80, 0, 0]);
        assert!(rig.contents(0)[block as usize * 512..][..4096] == data);
    }
}

/// A write whose data is held back stands for a slow command.
#[test]
fn tasks_are_ordered_aborted_and_reset() {
    let rig = Rig::new();
    let script = start(&rig, IN_BAND);
    let slow = |block| command(0x21, write(block, 1), 512, &[], None);
    let rest = |block| data_out(0x80, block, 0, &[7; 512]);
    let abort = |task: u32| pdu(0x42, 0x81, 99, &[(20, &task.to_be_bytes())], &[]);
    let summary =
        |response: Vec<u8>| (word(&response, BHS + 16), response[BHS + 2], response[BHS + 3]);

    script.send(&slow(1));
    assert_eq!(summary(script.ask(&abort(1))), (99, 0, 0));
    script.send(&rest(1));
    assert_eq!(summary(script.ask(&abort(1))), (99, 1, 0));

    script.send(&slow(2));
    script.send(&command(0x82, read(3, 0), 0, &[], None));
    assert_eq!(summary(script.ask(&command(0x83, read(4, 0), 0, &[], None))), (4, 0, 0));
    let reset = softverbs_storage::Function::LogicalUnitReset;
    rig.session(Protocol::Srp).manage(0.into(), reset).unwrap();
    assert_eq!(summary(script.ask(&rest(2))), (2, 0, 0x40));
    assert_eq!(summary(script.receive().unwrap()), (3, 0, 0x40));
    rig.assert_untouched();
}

#[test]
fn an_ordered_task_holds_up_only_its_own_unit() {
    let rig = Rig::with(&[], &[softverbs_storage::DiskOptions::new(); 2], |it| it);
    let script = start(&rig, IN_BAND);
    script.send(&command(0x22, write(1, 1), 512, &[], None));
    script.send(&command(0x81, read(2, 0), 0, &[], None));
    let mut elsewhere = command(0x82, read(3, 0), 0, &[], None);
    elsewhere[BHS + 9] = 1;
    assert_eq!(word(&script.ask(&elsewhere), BHS + 16), 3);
    assert_eq!(word(&script.ask(&data_out(0x80, 1, 0, &[7; 512])), BHS + 16), 1);
    assert_eq!(word(&script.receive().unwrap(), BHS + 16), 2);
}

#[test]
fn libiscsi_hears_from_the_target_during_a_slow_command() {
    let rig = Rig::new();
    let script = connect(&rig);
    // It shows itself only once it has leave to hold data back.
    script.ask(&login(0x04, &format!("{} {IN_BAND}", names())));
    script.ask(&login(0x87, "MaxRecvDataSegmentLength=8192"));
    script.ask(&command(0x81, [0; 16], 0, &[], None));
    let nop = script.ask(&command(0x21, write(1, 1), 512, &[], None));
    assert_eq!((nop[BHS], &nop[BHS + 16..BHS + 24]), (0x20, &[0xff; 8][..]));
    script.send(&data_out(0x80, 1, 0, &[7; 512]));
    let response = std::iter::from_fn(|| script.receive()).find(|it| it[BHS] != 0x20).unwrap();
    assert_eq!(response[BHS..BHS + 4], [0x21, 0x80, 0, 0]);
    assert_eq!(word(&response, BHS + 24), word(&nop, BHS + 24));
}

#[test]
fn a_hello_lowers_the_read_depth() {
    let rig = Rig::new();
    let hello = |depth| layout(28, &[(0, &[0x20, 0xaa, 0, depth])]);
    for (offered, reply) in
        [(100, [0x30, 0xaa, 0, 4]), (1, [0x30, 0xaa, 0, 1]), (0, [0x31, 0xaa, 0, 0])]
    {
        let script = log_in(&rig, "iSERHelloRequired=Yes");
        assert_eq!(script.ask(&hello(offered))[..4], reply);
        assert_eq!(rig.target.sessions().pop().unwrap().read_depth, reply[3]);
    }
}

#[test]
fn a_new_login_replaces_the_session_and_its_writes() {
    let rig = Rig::new();
    let old = start(&rig, IN_BAND);
    old.send(&command(0x21, write(0, 1), 512, &[], None));
    let _new = log_in(&rig, IN_BAND);
    assert_eq!((old.receive(), rig.target.sessions().len()), (None, 1));
    assert!(rig.contents(0) == noise(SIZE, 0));
}
