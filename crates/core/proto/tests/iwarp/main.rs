//! Two iWARP streams joined by byte queues.

mod errors;
mod pair;
mod probes;
mod splitting;
mod startup;
mod verbs;
