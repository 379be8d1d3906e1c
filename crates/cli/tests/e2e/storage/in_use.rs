//! Files that are mounted, or that QEMU has open.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use super::{Folder, Served, Setup, target_line};
use crate::applications::noise;
use crate::clients::assert_mentions;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::site::Site;

/// Neither command may write to `name`.
#[track_caller]
fn assert_refused(folder: &Folder, site: &Site, source: &Served, name: &str, words: &str) {
    let inode = || fs::metadata(folder.path(name)).unwrap().ino();
    let before = inode();
    folder.fails(site, &target_line(site, name), words);
    folder.fails(site, &format!("softverbs copy {} {name}", source.url("iser", 0)), words);
    assert_eq!(inode(), before);
}

fn a_mounted_image_is_refused(Pair { server: user, .. }: &Pair) {
    let (folder, root) = (Folder::with_disk(4 << 20), &Site { user: 0, ..user.clone() });
    folder.create("source", &noise(4096, 1));
    let (source, mounted) = (folder.serve(user, "source"), Setup::ext4(&folder, user));
    let words = "it is mounted, or otherwise in use, through /dev/loop";
    assert_refused(&folder, user, &source, "disk", words);
    folder.create(
        "job",
        format!("softverbs copy {} /dev/stdout 1<>disk", source.url("srp", 0)).as_bytes(),
    );
    folder.fails(user, "sh job", words);
    assert_mentions(
        &folder.serve(user, "--read-only disk").stop(),
        &["may change under its readers"],
    );

    // As in a container, the path that the loop device gives now leads nowhere.
    let commands = "chown 65534 disk; ln disk link; rm disk; ln -s $(losetup -f --show link) twin";
    let twin = Setup::new(&folder, user, commands, "losetup -d $(readlink twin)");
    assert_refused(&folder, root, &source, "twin", words);
    drop(twin);
    for site in [user, root] {
        assert_refused(&folder, site, &source, "link", words);
    }
    drop(mounted);
    source.stop();
}

/// strace stops the copy once its draft is whole.
fn an_image_that_is_mounted_during_a_copy_is_kept(Pair { server, client }: &Pair) {
    let folder = Folder::with_disk(4 << 20);
    folder.create("source", &noise(4096, 1));
    let source = folder.serve(server, "source");
    let strace = "strace -e trace=fsync -e inject=fsync:signal=STOP:when=1";
    let line = format!("{strace} softverbs copy {} disk", source.url("iser", 0));
    let mut copy = folder.start(&Site { user: 0, ..client.clone() }, &line);
    copy.prints("stopped by SIGSTOP");
    let _mounted = Setup::ext4(&folder, server);
    rustix::process::kill_process_group(copy.pid(), Signal::CONT).unwrap();
    assert!(!copy.ends().success() && folder.read("disk").len() == 4 << 20);
    assert_mentions(&copy.output(), &["it is mounted"]);
    source.stop();
}

fn readers_share_a_block_device(Pair { server, .. }: &Pair) {
    let (folder, root) = (Folder::with_disk(4096), &Site { user: 0, ..server.clone() });
    let commands = "ln -s $(losetup -f --show disk) device";
    let _attached = Setup::new(&folder, root, commands, "losetup -d $(readlink device)");
    let readers = [(); 2].map(|()| folder.serve(root, "--read-only device"));
    assert_refused(&folder, root, &readers[0], "device", "mounted or already served");
    drop(readers.map(Served::stop));
    let writer = folder.serve(root, "device");
    folder.fails(root, &target_line(root, "--read-only device"), "mounted or already served");
    writer.stop();
}

fn qemu_and_the_target_keep_off_each_other(Pair { server: site, .. }: &Pair) {
    let folder = Folder::with_disk(4096);
    folder.create("source", &noise(4096, 1));
    let source = folder.serve(site, "source");
    folder.create("job", b"exec stdbuf -oL qemu-io -f raw -c length -c 'sleep 90000' disk");
    let mut qemu = folder.start(site, "sh job");
    qemu.prints("4 KiB");
    assert_refused(&folder, site, &source, "disk", "locked by another program");
    assert_mentions(
        &folder.serve(site, "--read-only disk").stop(),
        &["may change under its readers"],
    );
    drop(qemu);

    for arguments in ["disk", "--read-only disk"] {
        let target = folder.serve(site, arguments);
        folder.fails(site, "qemu-img resize -f raw disk 8k", "lock");
        folder.start(site, "qemu-img compare -f raw -F raw disk disk").succeeds();
        target.stop();
    }
    assert!(folder.read("disk") == noise(4096, 0));
    source.stop();
}

pub fn add_tests(plan: &mut Plan) {
    let mounts = [Need::Root, Need::Program("mkfs.ext4")];
    Link::Shm.add(plan, "storage::a_mounted_image", a_mounted_image_is_refused).needs(&mounts);
    Link::Shm
        .add(plan, "storage::mounted_during_a_copy", an_image_that_is_mounted_during_a_copy_is_kept)
        .needs(&mounts)
        .needs(&[Need::Program("strace")]);
    Link::Shm
        .add(plan, "storage::readers_share_a_device", readers_share_a_block_device)
        .needs(&[Need::Root]);
    Link::Shm
        .add(plan, "storage::qemus_locks", qemu_and_the_target_keep_off_each_other)
        .needs(&[Need::Program("qemu-io")]);
}
