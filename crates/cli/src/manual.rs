//! The `completions` and `man` commands, which describe the others.

use std::io::{self, Write};
use std::path::Path;

use clap::Command;
use clap_complete::Shell;

use crate::failure::Failure;

pub fn completions(mut program: Command, shell: Shell) -> Result<(), Failure> {
    // The generator would panic on a failed write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, "softverbs", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Prints the main page, or writes it to `dir` along with one for each command.
pub fn man(program: Command, dir: Option<&Path>) -> Result<(), Failure> {
    let program = program.disable_help_subcommand(true);
    let Some(dir) = dir else {
        return Ok(clap_mangen::Man::new(program).render(&mut io::stdout())?);
    };
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(program, dir))
        .map_err(|error| Failure::new(format!("cannot write to {}: {error}", dir.display())))
}
