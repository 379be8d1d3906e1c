//! What goes on while writes wait in the file system.

use std::time::{Duration, Instant};

use softverbs_storage::{Data, Function, InitiatorOptions, Managed, Session, Status, Tag};

use super::{Folder, Nearby, Served, Setup, target_line};
use crate::applications::noise;
use crate::plan::{Need, Plan};
use crate::process::wait_until;

const SIZE: usize = 1 << 20;
const READ: [u8; 9] = [0x28, 0, 0, 0, 0, 0, 0, 0, 1];

/// A session that has had the unit attentions of so many LUNs.
fn log_in(nearby: &Nearby, url: &str, luns: u8) -> Session {
    let options = InitiatorOptions::new().queue_depth(128);
    let mut session = nearby
        .with_device(|device| Session::connect(device, &url.parse().unwrap(), &options))
        .unwrap();
    (0..luns).for_each(|lun| drop(session.execute(lun.into(), &[0], Data::None).unwrap()));
    session
}

fn write(session: &mut Session, lun: u8, block: u8) -> Tag {
    let cdb = [0x2a, 0, 0, 0, 0, block, 0, 0, 1];
    session.submit(lun.into(), &cdb, Data::Out(&[7; 512])).unwrap()
}

#[track_caller]
fn assert_next(session: &mut Session, tag: Tag, status: Status) {
    assert_eq!(session.wait().map(|reply| (reply.tag, reply.status)).unwrap(), (tag, status));
}

/// LUNs 0 and 1 are frozen with more writes than a session has buffers or threads at first.
fn a_frozen_file_system_stalls_only_its_writes(scheme: &str) {
    let (nearby, folder) = (Nearby::new(), Folder::with_disk(8 << 20));
    let _mounted = Setup::ext4(&folder, &nearby.site);
    ["mount/a", "mount/b", "free"].iter().for_each(|name| folder.create(name, &noise(SIZE, 1)));
    let target = folder.serve(&nearby.site, "mount/a mount/b free");
    let [mut session, mut other] = [(); 2].map(|()| log_in(&nearby, &target.url(scheme, 0), 3));
    let frozen = Setup::new(&folder, &nearby.site, "fsfreeze -f mount", "fsfreeze -u mount");
    let tags: Vec<_> = (0..100).map(|index| write(&mut session, index % 2, index / 2)).collect();
    let others = write(&mut other, 1, 60);

    session.ping().unwrap();
    let free = write(&mut session, 2, 0);
    assert_next(&mut session, free, Status::GOOD);
    let read = session.execute(0.into(), &READ, Data::In(512)).unwrap().into_data().unwrap();
    assert_eq!(read, noise(SIZE, 1)[..512]);
    other.ping().unwrap();
    for (lun, function) in [(0, Function::AbortTask(tags[0])), (1, Function::LogicalUnitReset)] {
        assert_eq!(session.manage(lun.into(), function).unwrap(), Managed::Complete);
    }

    drop(frozen);
    assert_eq!(session.outstanding(), 49);
    (0..49).for_each(|_| assert_eq!(session.wait().unwrap().status, Status::GOOD));
    assert_next(&mut other, others, Status::TASK_ABORTED);
    target.stop();
    let mut expected = noise(SIZE, 1);
    assert!(folder.read("mount/b") == expected, "a write has outlived the reset");
    expected[512..50 * 512].fill(7);
    assert!(folder.read("mount/a") == expected);
}

/// strace holds a worker's second `pwrite`, which is the first with data, for a while.
fn a_write_under_way_is_waited_for() {
    let (nearby, folder) = (Nearby::new(), Folder::with_disk(SIZE));
    let strace =
        "strace -f --seccomp-bpf -e trace=pwrite64 -e inject=pwrite64:delay_enter=1s:when=2";
    let line = format!("{strace} {}", target_line(&nearby.site, "disk"));
    let mut target = Served::ready(folder.start(&nearby.site, &line));
    for (block, scheme) in [(0, "iser"), (1, "srp")] {
        let [mut writer, mut other] = [(); 2].map(|()| log_in(&nearby, &target.url(scheme, 0), 1));
        let tag = write(&mut writer, 0, block);
        target.0.prints(&format!(", 512, {}", 512 * usize::from(block)));
        let answer = match block {
            0 => writer.manage(0.into(), Function::AbortTask(tag)),
            _ => other.manage(0.into(), Function::LogicalUnitReset),
        };
        assert!(matches!(answer, Ok(Managed::Complete | Managed::NoSuchTask)));
        assert_eq!(folder.read("disk")[512 * usize::from(block)..][..512], [7; 512]);
    }
}

/// libiscsi gives up after a second of silence, so the freeze must last longer than that.
fn libiscsi_outlasts_a_frozen_file_system() {
    let (nearby, folder) = (Nearby::new(), Folder::with_disk(8 << 20));
    let _mounted = Setup::ext4(&folder, &nearby.site);
    folder.create("mount/a", &noise(SIZE, 1));
    let mut target = folder.serve(&nearby.site, "mount/a");
    let frozen = Setup::new(&folder, &nearby.site, "fsfreeze -f mount", "fsfreeze -u mount");
    let line = format!("iscsi-test-cu -d -f -t SCSI.Write10.DpoFua {}", target.url("iser", 0));
    let mut client = nearby.site.start(&line);
    target.0.prints("logged in");
    let start = Instant::now();
    wait_until("the freeze to last", || start.elapsed() > Duration::from_millis(2500));
    assert!(client.status().is_none());
    drop(frozen);
    assert!(!client.succeeds().contains("FAILED") && folder.read("mount/a") != noise(SIZE, 1));
    target.stop();
}

pub fn add_tests(plan: &mut Plan) {
    let mounts = [Need::Root, Need::Program("mkfs.ext4")];
    for scheme in super::SCHEMES {
        let name = format!("shm::storage::a_frozen_file_system_by_{scheme}");
        plan.add(name, || a_frozen_file_system_stalls_only_its_writes(scheme)).needs(&mounts);
    }
    plan.add("shm::storage::a_write_under_way", a_write_under_way_is_waited_for)
        .needs(&[Need::Program("strace")]);
    plan.add("shm::storage::libiscsi_outlasts_a_freeze", libiscsi_outlasts_a_frozen_file_system)
        .needs(&mounts)
        .needs(&[Need::Program("iscsi-test-cu")])
        .alone();
}
