//! The value of `--serial`.

use softverbs_storage::Serial;

use crate::failure::Failure;

/// The serial number, if any, of each of `count` LUNs. `list` has items `[LUN=]SERIAL` between
/// commas, and one that names no LUN is for the LUN after the previous item's.
pub fn by_lun(list: &str, count: usize) -> Result<Vec<Option<Serial>>, Failure> {
    let (mut serials, mut next) = (vec![None; count], 0);
    for item in list.split(',').map(str::trim).filter(|_| !list.trim().is_empty()) {
        let bad = |problem: String| Failure::new(format!("--serial {item:?}: {problem}"));
        let (lun, text) = match item.split_once('=') {
            None => (next, item),
            Some((lun, text)) => (lun.parse().or(Err(bad("expected [LUN=]SERIAL".into())))?, text),
        };
        let serial = text.parse::<Serial>().map_err(|error| bad(error.to_string()))?;
        let place = serials.get_mut(lun).ok_or_else(|| bad(format!("LUN {lun} has no file")))?;
        if place.replace(serial).is_some() {
            return Err(bad(format!("LUN {lun} has been given one already")));
        }
        next = lun + 1;
    }
    Ok(serials)
}
