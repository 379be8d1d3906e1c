//! The programs behind `scripts/compare`, `scripts/failover` and `scripts/soak`.
//!
//! This is a library so that the end-to-end tests can run a short soak without calling cargo.

mod compare;
mod failover;
mod soak;
mod statistics;
mod system;

use std::process::ExitCode;

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};

use system::interrupt;

#[derive(Parser)]
#[command(bin_name = "xtask", args_override_self = true)]
enum Task {
    #[command(override_usage = "scripts/compare [OPTIONS] [SECTION]...")]
    Compare(compare::Options),
    #[command(override_usage = "scripts/failover [OPTIONS]")]
    Failover(failover::Options),
    #[command(override_usage = "scripts/soak [OPTIONS] [LINK]...")]
    Soak(soak::Options),
}

/// An option with a bad or missing value fails with 1, and a word that is not understood with 2.
fn usage_status(error: &clap::Error) -> u8 {
    let lacks_value =
        error.get(ContextKind::InvalidValue).is_some_and(|value| value.to_string().is_empty());
    match error.kind() {
        ErrorKind::DisplayHelp => 0,
        ErrorKind::ValueValidation => 1,
        ErrorKind::InvalidValue if lacks_value => 1,
        _ => 2,
    }
}

/// Runs the task that the process's arguments name.
pub fn main() -> ExitCode {
    let task = match Task::try_parse() {
        Ok(task) => task,
        Err(error) => {
            let _ = error.print();
            return usage_status(&error).into();
        }
    };
    interrupt::catch();
    let (name, outcome) = match task {
        Task::Compare(options) => ("compare", compare::run(&options)),
        Task::Failover(options) => ("failover", failover::run(&options)),
        Task::Soak(options) => ("soak", soak::run(&options)),
    };
    interrupt::raise_if_caught();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{name}: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(line: &str) -> Option<u8> {
        let words = ["xtask"].into_iter().chain(line.split(' '));
        Task::try_parse_from(words).err().as_ref().map(usage_status)
    }

    #[test]
    fn mistakes_have_their_exit_statuses() {
        assert_eq!(status("compare shm --mtu 1500 --mtu 1500,9000 --cpus 2,3 roce --list"), None);
        assert_eq!(status("soak --help"), Some(0));
        for line in ["compare --rounds 0", "compare --cpus 1", "compare --only (", "soak --seed"] {
            assert_eq!(status(line), Some(1), "{line}");
        }
        for line in ["compare nothing", "failover --nothing"] {
            assert_eq!(status(line), Some(2), "{line}");
        }
    }
}
