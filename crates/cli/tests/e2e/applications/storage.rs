//! fio's rdma engine, and libiscsi against tgt over iSER.

use std::fs;
use std::path::Path;

use super::{add, noise};
use crate::clients::{assert_mentions, converse};
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::site::Listener;
use crate::stage;
use crate::storage::{INITIATOR, ISER_PORT, TARGET, Tgt, create};

const DISK_SIZE: usize = 4 << 20;

/// A forked job ends by `_exit` and leaves no counts, so the client's is a thread.
fn fio(pair: &Pair, verb: &str) {
    let port = free_port();
    let common =
        format!("fio --name=job --ioengine=rdma --port={port} --bs=64k --size=2m --iodepth=4");
    let client =
        format!("{common} --thread --rw=write --hostname={} --verb={verb}", pair.server.address);
    let [_, output] =
        converse(pair, Listener::RdmaCm(port), &format!("{common} --rw=read"), &client);
    assert_mentions(&output, &["err= 0", "io=2048KiB"]);
}

/// Reads the whole disk and then overwrites it, in the largest transfers that libiscsi can make.
fn use_disk(pair: &Pair, folder: &Path) {
    let portal = format!("{}:{ISER_PORT}", pair.server.address);
    let url = format!("iser://{portal}/{TARGET}/1");
    // Under `--strict` nothing else gives libiscsi the zeros that it expects of `malloc`.
    let zeros = if pair.client.options.contains("--strict") { "MALLOC_PERTURB_=255" } else { "" };
    let run = |line: String| {
        pair.client.start(&format!("env -C {} {zeros} {line}", folder.display())).succeeds()
    };
    let same_as_disk =
        |name| fs::read(folder.join(name)).unwrap() == fs::read(folder.join("disk")).unwrap();

    assert_mentions(&run(format!("iscsi-inq -i {INITIATOR} {url}")), &["VIRTUAL-DISK"]);
    run(format!("qemu-img dd -f raw -O raw bs=256k if={url} of=copy"));
    assert!(same_as_disk("copy"), "what was read differs");

    create(&folder.join("new"), &noise(DISK_SIZE, 2));
    run(format!(
        "qemu-img convert -n -f raw --target-image-opts new driver=raw,file.driver=blkdebug,\
         file.max-transfer=262144,file.image.driver=iser,file.image.transport=iser,\
         file.image.portal={portal},file.image.target={TARGET},file.image.lun=1"
    ));
    assert!(same_as_disk("new"), "what was written differs");
}

fn iser(pair: &Pair) {
    let scratch = stage::scratch();
    let disk = scratch.path().join("disk");
    create(&disk, &noise(DISK_SIZE, 1));
    let tgt = Tgt::start(&pair.server, &disk);
    use_disk(pair, scratch.path());
    tgt.stop();
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        for verb in ["write", "read", "send"] {
            add(plan, link, (&format!("fio_{verb}"), "fio"), (32, 2 << 20), move |pair| {
                fio(pair, verb)
            })
            .long_if(link != Link::Shm && verb != "write");
        }
    }
    for link in [Link::Shm, Link::Veth] {
        add(plan, link, ("iser", "tgtd"), (64, 2 * DISK_SIZE as u64), iser)
            .needs(&[Need::Program("iscsi-inq"), Need::Program("qemu-img")]);
    }
}
