//! The `import-devinfo` command.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use softverbs_config::devinfo::{Imported, convert};
use softverbs_config::text::{FileError, read_text};

use crate::failure::Failure;

const MAX_MIB: u64 = 4;

#[derive(Args)]
pub struct Options {
    /// The saved output of `ibv_devinfo -v` [default: standard input]
    file: Option<PathBuf>,
    /// Take only this device; repeat for more [default: all]
    #[arg(long, value_name = "NAME")]
    device: Vec<String>,
}

pub fn import(options: &Options) -> Result<(), Failure> {
    let file = options.file.as_deref().filter(|path| *path != Path::new("-"));
    let text = match file {
        Some(path) => File::open(path).and_then(|file| read_text(file, MAX_MIB)),
        None => read_text(io::stdin(), MAX_MIB),
    };
    let path = file.unwrap_or(Path::new("standard input"));
    let Imported { config, warnings } = text
        .map_err(|error| (None, error.to_string()))
        .and_then(|text| convert(&text, &options.device))
        .map_err(|(line, problem)| FileError::new(path, line, problem))?;
    for (line, warning) in warnings {
        eprintln!("softverbs: {}", FileError::new(path, line, warning));
    }
    Ok(io::stdout().write_all(config.as_bytes())?)
}
