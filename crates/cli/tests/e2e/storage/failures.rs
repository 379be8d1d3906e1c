//! What a completion promises when the target, its file or a link fails.

use std::fs::File;
use std::io::Write;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use softverbs_storage::{Data, Error, Sense};

use super::{Folder, Nearby, SCHEMES, Served, target_line};
use crate::applications::noise;
use crate::clients::assert_mentions;
use crate::link::{Link, Pair};
use crate::migration::{and_discover, with_failover};
use crate::plan::{Need, Plan};

#[track_caller]
fn assert_sense(outcome: Result<(), Error>, expected: Sense) {
    assert!(
        matches!(outcome, Err(Error::Command { sense, .. }) if sense == Some(expected)),
        "{outcome:?}"
    );
}

/// The signal comes with the queue full, and each piece of the disk is written only once.
fn completed_writes_outlive_the_target(signal: Signal) {
    const PIECE: usize = 64 << 10;
    const SIZE: usize = 512 * PIECE;
    let (nearby, folder) = (Nearby::new(), Folder::with_disk(SIZE));
    for (turn, scheme) in (1..5).zip(SCHEMES.into_iter().cycle()) {
        let (mut target, data) = (folder.serve(&nearby.site, "disk"), noise(SIZE, turn));
        let (url, pid) = (target.url(scheme, 0), target.0.pid());
        let completed = nearby.with_disk(&url, |mut disk| {
            let (session, mut tags, mut completed) = (disk.session(), Vec::new(), Vec::new());
            for (index, piece) in data.chunks(PIECE).enumerate() {
                let [high, low] = (index as u16 * (PIECE / 512) as u16).to_be_bytes();
                let write = [0x2a, 0, 0, 0, high, low, 0, 0, (PIECE / 512) as u8];
                let Ok(tag) = session.submit(0.into(), &write, Data::Out(piece)) else { break };
                tags.push(tag);
                if index as u64 == 40 * turn {
                    rustix::process::kill_process(pid, signal).unwrap();
                }
            }
            while let Ok(reply) = session.wait() {
                completed.extend(tags.iter().position(|tag| *tag == reply.tag));
                reply.into_data().unwrap();
            }
            completed
        });
        assert_eq!(target.0.ends().success(), signal == Signal::TERM);
        assert!(completed.len() >= 24, "only {} writes completed", completed.len());
        let disk = folder.read("disk");
        for piece in completed.into_iter().map(|index| index * PIECE..(index + 1) * PIECE) {
            assert!(disk[piece.clone()] == data[piece.clone()], "{piece:?} is lost");
        }
    }
}

/// strace makes the target's first sync fail. What waits for a sync must then fail too, for good.
fn a_failed_sync_fails_what_waits_for_it() {
    let (nearby, folder) = (Nearby::new(), Folder::with_disk(1 << 20));
    let strace = "strace -f --seccomp-bpf -e trace=fdatasync -e inject=fdatasync:error=EIO:when=1";
    for (scheme, begins_with_fua) in SCHEMES.into_iter().zip([true, false]) {
        let line = format!("{strace} {}", target_line(&nearby.site, "disk"));
        let mut target = Served::ready(folder.start(&nearby.site, &line));
        nearby.with_disk(&target.url(scheme, 0), |mut disk| {
            disk.write_at(0, &[1; 4096]).unwrap();
            if begins_with_fua {
                assert_sense(disk.write_through_at(0, &[2; 4096]), Sense::WRITE_ERROR);
            }
            (0..2).for_each(|_| assert_sense(disk.flush(), Sense::WRITE_ERROR));
        });
        target.0.prints("disk has failed: Input/output error");
        drop(target);
        let disk = File::open(folder.path("disk")).unwrap();
        crate::process::wait_until("the lock to go", || disk.try_lock().is_ok());
    }
}

fn a_full_file_system_is_a_scsi_error() {
    let (nearby, folder) = (Nearby::new(), Folder::with_disk(2 << 20));
    let (site, small) = (&nearby.site, folder.path("small").display().to_string());
    let script = format!(
        "mkdir {small}; mount -t tmpfs -o size=1m none {small}; truncate -s 4M {small}/disk
         exec {} {}",
        target_line(site, &site.options),
        format_args!("{small}/disk"),
    );
    let target = Served::ready(site.host.start(&format!("exec unshare --mount sh -ec '{script}'")));
    for scheme in SCHEMES {
        let url = target.url(scheme, 0);
        folder.fails(site, &format!("softverbs copy disk {url}"), "DATA PROTECT: no space left");
        nearby.with_disk(&url, |mut disk| {
            assert_sense(disk.write_at(3 << 20, &[1; 4096]), Sense::NO_SPACE);
            disk.unmap(0, 4 << 20).unwrap();
            disk.write_at(3 << 20, &[1; 4096]).unwrap();
            disk.unmap(3 << 20, 4096).unwrap();
        });
    }
    target.stop();
}

/// The file is a pipe, so the test knows how far the copy has come.
fn a_copy_survives_a_cut(pair: &Pair, scheme: &str) {
    const SIZE: usize = 24 << 20;
    let (pair, folder, data) = (with_failover(pair), Folder::with_disk(SIZE), noise(SIZE, 1));
    let target = folder.serve(&pair.server, "disk");
    mkfifoat(CWD, folder.path("pipe"), Mode::from(0o644)).unwrap();
    let mut pipe = File::options().read(true).write(true).open(folder.path("pipe")).unwrap();
    let line = format!("softverbs copy pipe {}", target.url(scheme, 0));
    let mut copy = and_discover(&pair, || folder.start(&pair.client, &line));
    // With no reader of our own, a copy that has failed breaks the pipe.
    pipe = File::options().write(true).open(folder.path("pipe")).inspect(|_| drop(pipe)).unwrap();
    pipe.write_all(&data[..SIZE / 3]).unwrap();
    pair.server.host.run("ip link set eth0 down");
    pipe.write_all(&data[SIZE / 3..]).unwrap();
    drop(pipe);
    copy.succeeds();
    assert!(folder.read("disk") == data);
    assert!(pair.server.host.bytes_received("eth1") > SIZE as u64 / 2);
    target.stop();
}

/// libiscsi would hide a broken connection by making another, so the logins are counted.
fn iscsi_perf_survives_cuts(pair: &Pair) {
    let (pair, folder) = (with_failover(pair), Folder::with_disk(4 << 20));
    let target = folder.serve(&pair.server, "disk");
    let line = format!("iscsi-perf -m 16 -b 128 {}", target.url("iser", 0));
    let mut perf = and_discover(&pair, || pair.client.start(&line));
    for (cut, site) in [("eth0", &pair.server), ("eth1", &pair.client), ("eth0", &pair.client)] {
        let received = || pair.client.host.bytes_received(cut);
        let mark = received() + (4 << 20);
        perf.reaches("more data", |_| received() > mark);
        let other = if cut == "eth0" { "eth1" } else { "eth0" };
        let mark = pair.client.host.bytes_received(other) + (4 << 20);
        site.host.run(&format!("ip link set {cut} down"));
        perf.reaches("data on the other link", |_| pair.client.host.bytes_received(other) > mark);
        site.host.run(&format!("ip link set {cut} up"));
        pair.await_carrier(cut);
    }
    let status = pair.server.start("softverbs status").succeeds();
    assert_mentions(&status, &["storage", "iSER", "libiscsi"]);
    assert!(perf.status().is_none() && !perf.output().contains("fail"));
    assert_eq!(target.0.output().matches("logged in").count(), 1);
    target.stop();
}

pub fn add_tests(plan: &mut Plan) {
    for (name, signal) in [("sigkill", Signal::KILL), ("sigterm", Signal::TERM)] {
        plan.add(format!("shm::storage::completed_writes_outlive_{name}"), move || {
            completed_writes_outlive_the_target(signal);
        });
    }
    plan.add("shm::storage::a_failed_sync", a_failed_sync_fails_what_waits_for_it)
        .needs(&[Need::Program("strace")]);
    plan.add("shm::storage::a_full_file_system", a_full_file_system_is_a_scsi_error)
        .needs(&[Need::Root]);
    for scheme in SCHEMES {
        let name = format!("storage::failover_of_a_copy_by_{scheme}");
        Link::Veth.add(plan, &name, move |pair| a_copy_survives_a_cut(pair, scheme));
    }
    Link::Veth
        .add(plan, "storage::failover_of_iscsi_perf", iscsi_perf_survives_cuts)
        .needs(&[Need::Program("iscsi-perf")]);
}
