//! All that `--explain` and `--strict` may say of the applications. Each line is true of its program,
//! and docs/strict.md lists the findings.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::panic::{self, AssertUnwindSafe};

use crate::explain::matches;
use crate::link::Pair;
use crate::{stage, summary};

/// What a message means for the run.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    None,
    /// The program fails, or exits with the status of a finding.
    Fails,
}

/// The beginnings of the tests' names, and a pattern for the message.
const TRUE_MESSAGES: &[(&[&str], &str, Effect)] = &[
    // They destroy their objects in the wrong order.
    (&["qperf", "fio"], "failed with EBUSY * it is still used by", Effect::None),
    (&["qperf"], "ibv_destroy_qp failed * a pointer that the call needs is null", Effect::None),
    (&["qperf"], "strict: * was deregistered while", Effect::Fails),
    // Nothing holds back a sender of UC or UD whose peer has run out of receives.
    (&["qperf_u", "qperf_all"], "dropped a message: the QP has no receive posted", Effect::None),
    // Each side stops by its own timer, so the receiver may destroy its QP while the sender goes on.
    (&["qperf_u", "qperf_all"], "dropped a message: the QP does not exist", Effect::None),
    (&["qperf", "open_mpi_ofi"], "more messages like those above were not shown", Effect::None),
    (&["qperf"], "relies on the leniency no-grh", Effect::None),
    (&["qperf"], "strict: * the address has no GRH", Effect::Fails),
    (&["qperf"], "RoCE needs an address with a GID", Effect::Fails),
    (&["qperf"], "relies on the leniency late-listener", Effect::None),
    (&["qperf"], "RDMA_CM_EVENT_REJECTED: nothing listens on that port", Effect::Fails),
    (&["fio"], "strict: an event that this call fetched was never acknowledged", Effect::Fails),
    (&["fio_send"], "relies on the leniency rnr-retries", Effect::None),
    (&["fio_send"], "has no receive posted", Effect::Fails),
    (&["libfabric", "open_mpi_ofi"], "relies on the leniency held-disconnect", Effect::None),
    // RxM posts receives until the queue is full, and rejects one of two crossing requests.
    (&["open_mpi_ofi"], "ibv_post_recv failed with ENOMEM * the queue is full", Effect::None),
    (&["open_mpi_ofi"], "RDMA_CM_EVENT_REJECTED: rejected for reason 28", Effect::None),
    // The other rank may withdraw that request first.
    (&["open_mpi_ofi"], "RDMA_CM_EVENT_REJECTED: rejected for reason 4:", Effect::None),
    (&["open_mpi_ofi"], "rdma_reject failed with EINVAL * in state Idle", Effect::None),
    // It posts a receive again, and then converts the last message in that buffer.
    (&["qemu"], "strict: * the program wrote to the buffer", Effect::Fails),
    (&["iser"], "relies on the leniency libiscsi-memory", Effect::None),
    (&["iser"], "the peer's process ended without disconnecting", Effect::None),
];

/// Runs `body` under `--explain`, and checks what that prints. Under `--strict` the body may fail by
/// a message that is on the list.
pub fn checked(application: &str, pair: &Pair, body: impl FnOnce(&Pair)) {
    let (folder, is_strict) = (stage::scratch(), pair.server.options.contains("--strict"));
    let path = folder.path().join("explained");
    File::create(&path).unwrap().set_permissions(Permissions::from_mode(0o666)).unwrap();
    let pair = pair.with_options(&format!("--explain={}", path.display()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&pair)));

    let (text, mut excuse) = (fs::read_to_string(path).unwrap(), None);
    let is_summary = |line: &str| {
        ["warning: leaked at exit", "exit status 66"].iter().any(|it| line.contains(it))
    };
    for line in text.lines().filter(|line| line.starts_with("softverbs[") && !is_summary(line)) {
        let mut ours = TRUE_MESSAGES
            .iter()
            .filter(|(names, ..)| names.iter().any(|it| application.starts_with(it)));
        let Some(&(_, pattern, effect)) = ours.find(|(_, pattern, _)| matches(line, pattern))
        else {
            panic!("this is not on the list: {line}\n{text}");
        };
        excuse = excuse.or((is_strict && effect == Effect::Fails).then_some(pattern));
    }
    match (outcome, excuse) {
        (Ok(()), _) => {}
        (Err(_), Some(pattern)) => {
            summary::excuse(format!("{application} fails under --strict: {pattern}"))
        }
        (Err(complaint), None) => panic::resume_unwind(complaint),
    }
}
