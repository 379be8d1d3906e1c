//! The kernel's initiators and targets, in the lab's guest. guest.sh has their commands.

use std::fs;

use super::{Folder, Served, TARGET, target_line};
use crate::applications::noise;
use crate::clients::assert_mentions;
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::Process;
use crate::site::Site;

const SIZE: usize = 16 << 20;

/// Calls a function of guest.sh.
pub fn in_guest(folder: &Folder, guest: &Site, call: &str) -> Process {
    folder.create("guest.sh", include_bytes!("guest.sh"));
    folder.start(guest, &format!("bash guest.sh {call}"))
}

/// The guest makes a file system, writes, remounts and verifies. The host then reads the same
/// files from the backing file.
fn file_system(Pair { server, client }: &Pair, call: impl FnOnce(&Served) -> String) {
    let folder = Folder::with_disk(SIZE);
    let data = noise(1_500_000, 1);
    folder.create("data", &data);
    let target = folder.serve(server, "disk");
    assert_mentions(&in_guest(&folder, client, &call(&target)).succeeds(), &["verified"]);
    let log = target.stop();
    assert!(log.matches("logged in").count() <= 2 && !log.contains("ended: "), "{log}");
    let (disk, found) = (folder.path("disk"), folder.path("found"));
    let [disk, found] = [&disk, &found].map(|path| path.display());
    server.host.run(&format!("e2fsck -fn {disk}; debugfs -R 'dump direct {found}' {disk}"));
    assert!(fs::read(folder.path("found")).unwrap() == data);
}

fn ib_iser(pair: &Pair) {
    file_system(pair, |target| {
        format!("iser {}", target.word("iser://").split('/').nth(2).unwrap())
    });
}

fn ib_srp(pair: &Pair, function: &str) {
    let device = pair.client.device();
    file_system(pair, |target| format!("{function} {device} {}", target.word("id_ext=")));
}

fn ib_srp_takes_every_portal(Pair { server, client }: &Pair) {
    let folder = Folder::with_disk(SIZE);
    let target = folder.serve(server, &format!("--srp {}:{} disk", server.address, free_port()));
    let output = target.0.output();
    let lines: Vec<_> = output.split('\'').filter(|it| it.starts_with("id_ext=")).collect();
    let call = format!("srp_paths {} {}", client.device(), lines.join(" "));
    let serial = output.split("serial number ").nth(1).unwrap().split_whitespace().next().unwrap();
    assert_eq!(in_guest(&folder, client, &call).succeeds().matches(serial).count(), 2);
    assert_eq!(target.stop().matches("logged in").count(), 2);
}

/// The guest serves a file of its own, and at the end says what that holds.
fn kernel_target(Pair { server, client }: &Pair, function: &str) {
    let folder = Folder::with_disk(512);
    let call = format!("{function} {} {} {}", server.device(), server.address, free_port());
    let output = in_guest(&folder, server, &call).succeeds();
    let url = output.lines().last().unwrap();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        folder.round_trip(client, &format!("--initiator {} {url}", "1".repeat(32)), 700_000)
    }));
    let compared = in_guest(&folder, server, "remove_target there").ends();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    assert!(compared.success(), "the guest's file differs");
}

/// Our target on the kernel's stack, over a block device.
fn on_an_adapter(Pair { server, client }: &Pair) {
    let folder = Folder::with_disk(512);
    server.start("modprobe brd rd_nr=1 rd_size=4096").succeeds();
    let line = target_line(server, "--backend system /dev/ram0");
    let target = Served::ready(server.start(&line));
    assert_mentions(&target.0.output(), &["4.00 MiB", TARGET]);
    folder.fails(server, &line, "mounted or already served");
    for scheme in super::SCHEMES {
        folder.round_trip(client, &target.url(scheme, 0), 300_000);
    }
    folder.start(server, "cmp -n 300001 there /dev/ram0").succeeds();
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [Need::Program("iscsiadm"), Need::Program("debugfs")];
    for link in [Link::FromRxe, Link::FromSiw] {
        link.add(plan, "storage::ib_iser", ib_iser).needs(&needs);
        link.add(plan, "storage::ib_srp", |pair| ib_srp(pair, "srp"))
            .needs(&needs)
            .long_if(link == Link::FromSiw);
    }
    Link::FromRxe.add(plan, "storage::ib_srp_portals", ib_srp_takes_every_portal);
    Link::FromRxe
        .add(plan, "storage::ib_srp_indirect", |pair| ib_srp(pair, "srp_indirect"))
        .needs(&needs)
        .long_if(true);
    for link in [Link::ToRxe, Link::ToSiw] {
        for (name, function) in [("storage::ib_isert", "isert"), ("storage::ib_srpt", "srpt")] {
            link.add(plan, name, move |pair| kernel_target(pair, function))
                .long_if(link == Link::ToSiw);
        }
        link.add(plan, "storage::on_an_adapter", on_an_adapter).long_if(link == Link::ToSiw);
    }
}
