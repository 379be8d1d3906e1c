//! Saying why things fail (`--explain`), and finding what adapters may punish (`--strict`).
//!
//! Causes are always recorded, since that happens only on the way to a failure:
//! [`Qp::last_error`](crate::Qp::last_error), [`Cq::diagnose`](crate::Cq::diagnose) and
//! [`Id::last_error`](crate::cm::Id::last_error) give them. The options decide what is printed.

mod audit;
mod buffers;
mod ledger;
mod report;
mod trace;
mod trouble;

pub(crate) use buffers::Buffers;
pub use ledger::{Debt, Holding};
pub(crate) use report::enable;
pub use report::{
    FINDINGS_STATUS, enable_from_env, failed_call, is_explaining, is_strict, prepare_file,
};
pub use softverbs_config::Explain;
pub use softverbs_proto::explain::*;
use softverbs_proto::verbs::{Completion, Status};
pub(crate) use trouble::Trouble;

use crate::node::Node;

impl Node {
    pub(crate) fn explains(&self) -> bool {
        self.settings.explain != Explain::Off
    }

    /// The program is polling a completion that has an error, or any under `--strict`.
    #[cold]
    pub(crate) fn examine(&self, completion: &Completion) {
        self.buffers.as_ref().inspect(|buffers| buffers.on_polled(&self.keys, completion));
        if completion.status == Status::Flushed && self.explains() {
            self.qps.get(completion.qp).inspect(|qp| qp.explain_flush(completion));
        }
    }

    /// Prints a diagnosis, if that was asked for.
    #[cold]
    pub(crate) fn explain(&self, diagnosis: &Diagnosis) {
        if self.explains() {
            report::explain(diagnosis);
        }
    }
}
