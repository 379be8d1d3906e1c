//! `--strict`: keys that work here by luck.

use softverbs_memory::{Keys, MemoryTable};
use softverbs_proto::explain::KeyMisuse;
use softverbs_proto::verbs::{Memory, Place};
use softverbs_report::explain::{self, Cause, Diagnosis, Subject, Symptom, Trace};

use crate::regions;

/// Looks at a scatter/gather entry that `call` has posted.
pub(super) fn audit_entry(
    memory: &MemoryTable,
    subject: Subject,
    (place, len): (&Place, u32),
    call: &Trace,
) {
    let Err(error) = memory.keys.check(place, len.into()) else {
        return audit_freshness(&memory.keys, subject, (place, len.into()), || call.clone());
    };
    let fault = memory.describe_fault(error, place, len.into());
    if fault.misuse == Some(KeyMisuse::RkeyAsLkey) {
        explain::finding(&Diagnosis::new(subject, Symptom::Finding, Cause::Key { fault }), call);
    }
}

/// Reports an access to memory that the program has given up since it was registered.
pub(super) fn audit_freshness(
    keys: &Keys,
    subject: Subject,
    (place, len): (&Place, u64),
    call: impl FnOnce() -> Trace,
) {
    if let Some(given_up) = regions::given_up(keys, place, len) {
        let cause = Cause::StaleKey { key: place.key, addr: place.addr };
        let finding = Diagnosis::new(subject, Symptom::Finding, cause);
        explain::finding_after(
            finding,
            &cause,
            &call(),
            ("the memory was given up here", &given_up),
        );
    }
}
