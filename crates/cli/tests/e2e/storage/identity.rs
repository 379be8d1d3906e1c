//! The serial numbers and NAA identifiers that initiators see.

use softverbs_storage::Data;

use super::{Folder, Nearby, Served, Setup, target_line};
use crate::clients::assert_mentions;
use crate::plan::{Need, Plan};
use crate::site::Site;

/// The serial number and the page of designators of each LUN of a target that runs under `prefix`.
fn identities<const N: usize>(
    (nearby, folder): (&Nearby, &Folder),
    prefix: &str,
    arguments: &str,
) -> [(String, Vec<u8>); N] {
    let line = format!("{prefix} {}", target_line(&nearby.site, arguments));
    let target = Served::ready(folder.start(&nearby.site, &line));
    let found = nearby.with_disk(&target.url("iser", 0), |mut disk| {
        std::array::from_fn(|lun| {
            let [serial, designators] = [0x80, 0x83].map(|page| {
                let inquiry = [0x12, 1, page, 0, 255];
                let reply = disk.session().execute((lun as u8).into(), &inquiry, Data::In(255));
                reply.unwrap().into_data().unwrap().split_off(4)
            });
            (String::from_utf8(serial).unwrap(), designators)
        })
    });
    let output = target.stop();
    found.iter().for_each(|(serial, _)| assert_mentions(&output, &[serial]));
    found
}

fn as_root() -> Nearby {
    let nearby = Nearby::new();
    Nearby { site: Site { user: 0, ..nearby.site }, ..nearby }
}

/// ramfs has neither extended attributes nor times of birth, and ext4 with small inodes lacks those.
fn an_image_keeps_its_identity(mount: &str) {
    let (nearby, folder) = (as_root(), Folder::with_disk(8 << 20));
    let (rig, host) = ((&nearby, &folder), &nearby.site.host);
    let commands = format!("mkdir mount; {mount} mount; truncate -s 4096 mount/a");
    let _mounted = Setup::new(&folder, &nearby.site, &commands, "umount -l mount");
    let run = |line| host.run(&format!("cd {}; {line}", folder.path("mount").display()));
    let [own] = identities(rig, "", "mount/a");

    run("mv a b; cp -a b a");
    folder.create("elsewhere", b"hostname elsewhere; exec \"$@\"");
    let [renamed, copy] = identities(rig, "unshare --uts sh elsewhere", "mount/b mount/a");
    assert!(renamed == own && copy.0 != own.0 && copy.1[..12] != own.1[..12]);

    run("rm a; truncate -s 4096 a; mount -o remount,ro .");
    let [protected, successor] = identities(rig, "", "--read-only mount/b mount/a");
    assert!(protected == own && successor.0 != copy.0);
}

fn a_block_device_keeps_its_identity_under_another_name() {
    let (nearby, folder) = (as_root(), Folder::with_disk(8192));
    folder.create("other", &[0; 4096]);
    let attach = |link: &str, arguments: &str| {
        let commands = format!("ln -s $(losetup -f --show {arguments}) {link}");
        Setup::new(
            &folder,
            &nearby.site,
            &commands,
            &format!("losetup -d $(readlink {link}); rm {link}"),
        )
    };
    let mut seen = Vec::new();
    for order in [[("a", "disk"), ("b", "other")], [("b", "other"), ("a", "disk")]] {
        let _attached = order.map(|(link, file)| attach(link, file));
        let _part = attach("part", "--offset 4096 disk");
        seen.push(identities::<3>((&nearby, &folder), "", "--read-only a b part"));
    }
    assert_eq!(seen[0], seen[1]);
}

fn serial_numbers_can_be_set() {
    let (nearby, folder) = (Nearby::new(), Folder::with_disk(4096));
    folder.create("other", &[0; 4096]);
    folder.create("job.toml", b"serial = ['1=KEY']");
    let serials = |prefix, options| {
        identities((&nearby, &folder), prefix, &format!("{options} disk other")).map(|it| it.0)
    };
    let [own, _] = serials("env SOFTVERBS_SERIAL=", "");
    let variable = "env SOFTVERBS_SERIAL=C,D";
    assert_eq!(serials(variable, "--serial A --serial B --config job.toml"), ["A", "B"]);
    assert_eq!(serials("", "--serial=1=A,0=B"), ["B", "A"]);
    assert_eq!(serials(variable, "--config job.toml"), ["C", "D"]);
    assert_eq!(serials("", "--config job.toml"), [&own, "KEY"]);
}

pub fn add_tests(plan: &mut Plan) {
    for (name, mount) in [
        ("ext4", "mkfs.ext4 -q disk; mount -o loop disk"),
        ("small_inodes", "mkfs.ext4 -q -I 128 disk; mount -o loop disk"),
        ("ramfs", "mount -t ramfs none"),
    ] {
        plan.add(format!("shm::storage::identity_on_{name}"), || {
            an_image_keeps_its_identity(mount)
        })
        .needs(&[Need::Root, Need::Program("mkfs.ext4")]);
    }
    plan.add(
        "shm::storage::identity_of_a_device",
        a_block_device_keeps_its_identity_under_another_name,
    )
    .needs(&[Need::Root]);
    plan.add("shm::storage::serial_numbers_can_be_set", serial_numbers_can_be_set);
}
