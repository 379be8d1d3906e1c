//! Saying why things fail (`--explain`), and reporting what adapters may punish (`--strict`).
//!
//! Causes are always recorded, since that happens only on the way to a failure. The options decide
//! what is printed.

mod leaks;
mod leniency;
mod print;
mod trace;

pub use leaks::{Tracked, UnackedEvents};
pub use leniency::Leniency;
pub use print::{
    FINDINGS_STATUS, enable, enable_from_env, explain, failed_call, finding, finding_after,
    injected_call, is_explaining, is_strict, kind_of, prepare_file, warning,
};
pub use softverbs_proto::explain::*;
pub use trace::{Frames, Trace};
