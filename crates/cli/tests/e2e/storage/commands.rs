//! The two commands with each other: their options, and what they refuse.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use rustix::fs::XattrFlags;

use super::{Folder, SCHEMES, target_line};
use crate::applications::noise;
use crate::clients::assert_mentions;
use crate::counters::crossing;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};

const SIZE: usize = 12 << 20;

fn round_trips(pair: &Pair) {
    let folder = Folder::with_disk(SIZE);
    folder.create("second", &noise(SIZE, 1));
    let target = folder.serve(&pair.server, "disk second");
    for (lun, (scheme, name)) in (0..).zip(SCHEMES.into_iter().zip(["disk", "second"])) {
        let data = folder.round_trip(&pair.client, &target.url(scheme, lun), 9_000_000);
        assert!(folder.read(name) == [&data, &noise(SIZE, lun.into())[data.len()..]].concat());
    }
    assert_mentions(&target.stop(), &["LUN 1: second, 12.00 MiB", "logged in", "logged out"]);
}

/// The target's device issues at most 8 Reads at once.
fn read_depths(pair: &Pair) {
    let folder = Folder::with_disk(4 << 20);
    folder.create("limits.toml", b"[limits]\nmax_qp_init_rd_atom = 8\n");
    let pair = pair.with_options("--strict");
    let mut target = folder.serve(&pair.server, "--config limits.toml disk");
    for scheme in SCHEMES {
        let url = target.url(scheme, 0);
        for depth in [1, 4, 16] {
            let (before, data) = (target.0.output().len(), noise(4 << 20, depth));
            folder.create("new", &data);
            let line = format!("softverbs copy --read-depth {depth} new {url}");
            assert_eq!(folder.start(&pair.client, &line).succeeds(), "copied 4194304 bytes\n");
            let agreed = format!("with a read depth of {}\n", depth.min(8));
            assert_mentions(&target.0.output()[before..], &[&agreed]);
            assert!(folder.read("disk") == data);
        }
        let line = format!("softverbs copy --read-depth 0 new {url}");
        folder.fails(&pair.client, &line, "needs a read depth of 1 or more");
    }
    target.0.prints("refused: writing needs a read depth of 1 or more");
    target.stop();
}

fn bad_starts(Pair { server, .. }: &Pair) {
    let folder = Folder::with_disk(4096);
    folder.create("other", &[0; 4096]);
    let target = folder.serve(server, "disk");
    let taken = target.word("iser://").split('/').nth(2).unwrap().to_owned();
    for (arguments, words) in [
        ("missing\x1b", "cannot serve missing\\u{1b}: No such file"),
        ("disk", "cannot serve disk: it is already served"),
        ("other ./other", "cannot serve ./other: it is already served"),
        (".", "neither a file nor a block device"),
        ("--read-only=1 other", "LUN 1, which has no file"),
        ("--serial 1=A other", "LUN 1 has no file"),
        ("--serial A,0=B other", "LUN 0 has been given one already"),
        ("--serial x=A other", "expected [LUN=]SERIAL"),
        ("--serial é other", "ASCII characters"),
        ("--read-only other other", "LUNs 0 and 1 have the same serial number"),
        ("--block-size 513 other", "block size must be"),
        ("--allow-address 1.2.3/4 other", "expected an IP address"),
        (&format!("--iser {taken} other"), "cannot listen on"),
    ] {
        folder.fails(server, &target_line(server, arguments), words);
    }
    folder.fails(server, "softverbs target other", "--iser");
    target.stop();
    assert!(folder.read("disk") == noise(4096, 0));
}

fn bad_copies(Pair { server, client }: &Pair) {
    let folder = Folder::with_disk(4096);
    for (name, len) in [("protected", 4096), ("long", 4097), ("kept", 10)] {
        folder.create(name, &noise(len, 1));
    }
    let allowed = "--allow-initiator iqn.a,iqn.b --allow-address 127.0.0.0/8";
    let target = folder.serve(server, &format!("{allowed} --read-only=1 disk protected"));
    for scheme in SCHEMES {
        let [disk, protected, missing] = [0, 1, 2].map(|lun| target.url(scheme, lun));
        for (arguments, words) in [
            (format!("long {disk}"), "does not fit in 4096 bytes"),
            (format!("--offset 4090 kept {disk}"), "does not fit in 6 bytes"),
            (format!("--length 11 kept {disk}"), "kept has only 10 bytes"),
            (format!("kept {protected}"), "is read-only"),
            (format!("{missing} kept"), "no LUN 2"),
            (format!("--length 4097 {disk} kept"), "only 4096 bytes"),
            (format!("{protected} disk"), "it is being served"),
            (format!("{disk} /dev/full"), "No space left"),
            (format!("nothing {disk}"), "cannot read nothing"),
            (format!("{disk} {disk}"), "one side must be a file"),
        ] {
            folder.fails(client, &format!("softverbs copy --initiator iqn.b {arguments}"), words);
        }
        folder.fails(client, &format!("softverbs copy kept {disk}"), "not allowed");
    }
    let gone = target.url("iser", 0);
    target.stop();
    folder.fails(client, &format!("softverbs copy {gone} kept"), "cannot connect");
    assert!(folder.read("disk") == noise(4096, 0) && folder.read("kept") == noise(10, 1));
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 4, "a draft is left");
}

fn a_sparse_copy_on_a_terminal(Pair { server, client }: &Pair) {
    let folder = Folder::with_disk(4096);
    fs::File::options()
        .write(true)
        .open(folder.path("disk"))
        .unwrap()
        .set_len(SIZE as u64)
        .unwrap();
    let target = folder.serve(server, "disk");
    folder.create("job", format!("softverbs copy {} copy", target.url("srp", 0)).as_bytes());
    folder.create("terminal", b"TERM=xterm exec script -qec 'sh job' /dev/null");
    assert_mentions(&folder.start(client, "sh terminal").succeeds(), &["12.00 MiB/12.00 MiB"]);
    assert!(folder.read("copy") == folder.read("disk"));
    assert!(fs::metadata(folder.path("copy")).unwrap().blocks() * 512 < SIZE as u64 / 4);
    target.stop();
}

fn a_copy_replaces_only_plain_files(Pair { server, client }: &Pair) {
    let (folder, data) = (Folder::with_disk(4096), noise(4096, 0));
    let target = folder.serve(server, "disk");
    let copy = format!("softverbs copy {}", target.url("iser", 0));
    let script = format!(
        "{{ echo first; {copy} /dev/fd/1; }} >appended
         exec 3>nameless; rm nameless; {copy} /dev/fd/3; cmp disk /dev/fd/3
         mkfifo pipe; exec 4<>pipe; flock -n 4 || :; {copy} pipe
         : >program; chmod 4750 program; {copy} program"
    );
    folder.create("script", script.as_bytes());
    folder.start(client, "sh -e script").succeeds();
    assert!(folder.read("appended") == [&b"first\n"[..], &data].concat());
    assert_eq!(fs::metadata(folder.path("program")).unwrap().permissions().mode() & 0o7777, 0o750);
    symlink("nothing", folder.path("link")).unwrap();
    folder.fails(client, &format!("{copy} link"), "cannot write link");
    target.stop();
}

/// The list lets user 1 write, and the file's group do nothing.
fn a_copy_keeps_the_access_control_list(Pair { server, client }: &Pair) {
    const NAME: &str = "system.posix_acl_access";
    let entry = |(kind, rights, id): (u16, u16, u32)| {
        [&kind.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    let entries = [(1, 6, !0), (2, 6, 1), (4, 0, !0), (0x10, 6, !0), (0x20, 0, !0)].map(entry);
    let (folder, list) = (Folder::with_disk(4096), [vec![2, 0, 0, 0], entries.concat()].concat());
    let target = folder.serve(server, "disk");
    folder.start(client, "touch shared").succeeds();
    rustix::fs::setxattr(folder.path("shared"), NAME, &list, XattrFlags::empty()).unwrap();
    folder.start(client, &format!("softverbs copy {} shared", target.url("srp", 0))).succeeds();
    let mut kept = vec![0; list.len()];
    rustix::fs::getxattr(folder.path("shared"), NAME, &mut kept).unwrap();
    assert!(kept == list && folder.read("shared") == noise(4096, 0));
    target.stop();
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::TwoUsers, Link::Veth, Link::Iwarp, Link::IbShm, Link::IbVeth] {
        link.add(plan, "storage::round_trips", move |pair| {
            crossing(link, pair, 100, 30 << 20, round_trips)
        });
        link.add(plan, "storage::read_depths", read_depths)
            .long_if(link == Link::TwoUsers || link.is_infiniband());
    }
    Link::Shm.add(plan, "storage::bad_starts", bad_starts);
    Link::Shm.add(plan, "storage::a_copy_keeps_the_acl", a_copy_keeps_the_access_control_list);
    Link::Shm.add(plan, "storage::bad_copies", bad_copies);
    Link::Shm.add(plan, "storage::a_copy_replaces_only_files", a_copy_replaces_only_plain_files);
    Link::Shm
        .add(plan, "storage::a_sparse_copy_on_a_terminal", a_sparse_copy_on_a_terminal)
        .needs(&[Need::Program("script")]);
}
