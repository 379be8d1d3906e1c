//! libiscsi's tools and QEMU against our iSER target.

use std::os::unix::process::ExitStatusExt;

use super::kernel::in_guest;
use super::{Folder, INITIATOR};
use crate::applications::noise;
use crate::clients::assert_mentions;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::Process;
use crate::site::Site;
use crate::summary::excuse;

const SIZE: usize = 8 << 20;

/// The suites of the commands that the disk has.
const SUITES: &str = "SCSI.GetLBAStatus SCSI.Inquiry SCSI.Mandatory SCSI.ModeSense6 SCSI.Read6 \
    SCSI.Read10 SCSI.Read12 SCSI.Read16 SCSI.ReadCapacity10 SCSI.ReadCapacity16 SCSI.StartStopUnit \
    SCSI.TestUnitReady SCSI.Unmap SCSI.Verify10 SCSI.Verify12 SCSI.Verify16 SCSI.Write10 \
    SCSI.Write12 SCSI.Write16 SCSI.WriteSame10 SCSI.WriteSame16";

/// These fail in libiscsi's own iSER code, as `broken_tests_are_broken_without_us_too` shows.
const BROKEN: &[&str] = &[
    // It takes the length of the buffer for that of the data, whatever the residual says.
    "SCSI.Inquiry.AllocLength",
    "SCSI.Inquiry.BlockLimits",
    "SCSI.ModeSense6.Residuals",
    // It has buffers for 256 commands, and crashes at the next.
    "SCSI.Read10.Async",
    "SCSI.Write10.Async",
];

/// When a short read fails, libiscsi's iSER code reuses its buffer as a longer one (fixed by its
/// commit 2934d64). So this test passes, and whatever follows it may crash.
const CORRUPTS_THE_HEAP: &str = "SCSI.GetLBAStatus.BeyondEol";

/// iscsi-test-cu passes a test whose command is missing. These are the ones that we do not claim.
const UNCLAIMED: [&str; 5] =
    ["PERSISTENT RESERVE", "REPORT_SUPPORTED_OPCODES", "COMPAREANDWRITE", "ORWRITE", "WRITEVERIFY"];

fn tools(Pair { server, client }: &Pair) {
    let folder = Folder::in_memory(SIZE);
    let target = folder.serve(server, "disk");
    let url = target.url("iser", 0);
    let run = |line: &str| folder.start(client, line).succeeds();
    assert_mentions(&run(&format!("iscsi-inq {url}")), &["DIRECT_ACCESS", "softverbs disk"]);
    assert_mentions(
        &run(&format!("iscsi-inq -e 1 -c 176 {url}")),
        &["maximum transfer length:512"],
    );
    assert_mentions(&run(&format!("iscsi-perf -t 1 -m 100 -b 8 -r {url}")), &["finished."]);

    run(&format!("qemu-img convert -f raw -O raw {url} copy"));
    assert!(folder.read("copy") == noise(SIZE, 0), "what was read differs");
    let mut data = noise(SIZE, 1);
    data[1 << 20..5 << 20].fill(0);
    folder.create("new", &data);
    run(&format!("qemu-img convert -f raw -O raw new {url}"));
    assert!(folder.read("disk") == data, "what was written differs");
    run(&format!("qemu-img compare -f raw -F raw new {url}"));
    target.stop();
}

fn start_test_cu(site: &Site, tests: &str, url: &str) -> Process {
    site.start(&format!("iscsi-test-cu -i {INITIATOR} -d -n -t {tests} {url}"))
}

fn test_cu(site: &Site, tests: &str, url: &str) -> Option<usize> {
    let mut process = start_test_cu(site, tests, url);
    process.ends();
    passed(&process.output())
}

/// How many of the tests ran and passed. `None` if any failed, or the tool crashed.
fn passed(output: &str) -> Option<usize> {
    let lacks = |line: &str| {
        line.contains("not implemented") && !UNCLAIMED.iter().any(|it| line.contains(it))
    };
    let mut rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let counts = rows.rfind(|row| row.len() == 6 && row[0] == "tests")?;
    counts[3].parse().ok().filter(|_| counts[2] == counts[3] && !output.lines().any(lacks))
}

fn suites(Pair { server, client }: &Pair) {
    let folder = Folder::in_memory(SIZE);
    folder.create("protected", &noise(SIZE, 1));
    let target = folder.serve(server, "--read-only=1 disk protected");
    let url = target.url("iser", 0);
    let (broken, unclaimed) = (BROKEN.join(", "), UNCLAIMED.join(", "));
    excuse(format!("libiscsi's own iSER code fails {broken} and {CORRUPTS_THE_HEAP}"));
    excuse(format!("iscsi-test-cu skips what needs {unclaimed}"));
    let listing = client.start("iscsi-test-cu --list").succeeds();
    for suite in SUITES.split_whitespace() {
        let tests: Vec<_> =
            listing.lines().filter(|it| it.starts_with(&format!("{suite}."))).collect();
        let is_sound = |test: &&str| !BROKEN.contains(test) && *test != CORRUPTS_THE_HEAP;
        if tests.iter().all(is_sound) {
            assert_eq!(test_cu(client, suite, &url), Some(tests.len()), "{suite}");
        } else {
            for test in tests.into_iter().filter(is_sound) {
                assert_eq!(test_cu(client, test, &url), Some(1), "{test}");
            }
        }
    }
    assert_eq!(test_cu(client, "SCSI.ReadOnly", &target.url("iser", 1)), Some(1));
    assert!(folder.read("protected") == noise(SIZE, 1));
    target.stop();
}

/// The control runs in the guest, on rxe, with nothing of ours. There each test passes against tgt
/// by TCP, and fails by iSER just as it does against our target.
fn broken_tests_are_broken_without_us_too(Pair { server: guest, client }: &Pair) {
    let folder = Folder::in_memory(SIZE);
    let (control, target) = (Folder::with_disk(0), folder.serve(client, "disk"));
    // A failed assertion is reported by its file and line.
    let assertions = |output: &str| -> Vec<String> {
        output.split_whitespace().filter(|word| word.contains(".c:")).map(Into::into).collect()
    };
    for test in BROKEN {
        // tgt does not always survive a client's crash, so each test has its own.
        let call = format!("test_cu_with_tgt {} {test}", guest.address);
        let output = in_guest(&control, guest, &call).succeeds();
        let reports: Vec<_> = output.split("== is").skip(1).collect();
        assert_eq!(
            reports.iter().map(|it| passed(it)).collect::<Vec<_>>(),
            [Some(1), Some(1), None]
        );

        let mut ours = start_test_cu(client, test, &target.url("iser", 0));
        let has_crashed = ours.ends().signal() == Some(libc::SIGSEGV);
        let found = (assertions(&ours.output()), has_crashed);
        assert_eq!(found, (assertions(reports[2]), reports[2].contains("status 139")), "{test}");
        assert!(has_crashed || !found.0.is_empty(), "{test}");
    }
    target.stop();
}

pub fn add_tests(plan: &mut Plan) {
    let test_cu = Need::Program("iscsi-test-cu");
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        link.add(plan, "storage::libiscsi_and_qemu", tools)
            .needs(&[Need::Program("iscsi-perf"), Need::Program("qemu-img")])
            .alone();
        link.add(plan, "storage::iscsi_test_cu", suites)
            .needs(&[test_cu])
            .alone()
            .long_if(link != Link::Shm);
    }
    Link::ToRxe
        .add(plan, "storage::iscsi_test_cu_with_tgt", broken_tests_are_broken_without_us_too)
        .needs(&[test_cu, Need::Program("tgtd")]);
}
