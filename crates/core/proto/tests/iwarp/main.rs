//! Two iWARP streams joined by byte queues.

mod errors;
mod pair;
mod splitting;
mod startup;
mod verbs;
