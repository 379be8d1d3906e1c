//! A configuration file from the saved output of `ibv_devinfo -v`.

mod adapter;
mod scan;
mod write;

use self::adapter::parse;
use crate::limits::MAX_DEVICES;
use crate::text::{excerpt, suggest};

/// The number of the line that is wrong, if it is one line, and what is wrong.
pub type Problem = (Option<usize>, String);

#[derive(Debug)]
pub struct Imported {
    /// Its comments name what the output says and softverbs cannot imitate.
    pub config: String,
    /// What was not understood, and is no reason to stop.
    pub warnings: Vec<Problem>,
}

/// Writes the file for the `wanted` adapters in `text`, or for all.
pub fn convert(text: &str, wanted: &[String]) -> Result<Imported, Problem> {
    let mut warnings = Vec::new();
    let mut adapters = parse(text, &mut warnings)?;
    if adapters.is_empty() {
        return Err((
            None,
            "no line has `hca_id:`; expected the output of `ibv_devinfo -v`".into(),
        ));
    }
    if let Some(absent) = wanted.iter().find(|name| adapters.iter().all(|it| it.name != **name)) {
        let nearest = suggest(absent, adapters.iter().take(1024).map(|it| excerpt(&it.name)));
        return Err((None, format!("there is no device `{absent}`{nearest}")));
    }
    adapters.retain(|adapter| wanted.is_empty() || wanted.contains(&adapter.name));
    if let Some(extra) = adapters.get(MAX_DEVICES) {
        let problem =
            format!("there are more than {MAX_DEVICES} devices; choose some with --device");
        return Err((Some(extra.line), problem));
    }
    let mut config = String::from(
        "# For `softverbs run --config FILE`. ibv_devinfo does not show max_inline_data, memlock,\n\
         # pci_address or numa_node: add them to a device if they matter.\n",
    );
    for (index, adapter) in adapters.iter().enumerate() {
        if let Some(first) = adapters[..index].iter().find(|first| first.name == adapter.name) {
            let problem =
                format!("{} is on line {} too; keep one run of one host", first.name, first.line);
            return Err((Some(adapter.line), problem));
        }
        write::device(adapter, &mut config, &mut warnings)?;
    }
    warnings.sort();
    Ok(Imported { config, warnings })
}
