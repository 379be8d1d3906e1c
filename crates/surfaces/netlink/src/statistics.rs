//! A port's `hw_counters`. No QP or region has counters of its own.

use softverbs_sysfs::counters;

use crate::attributes::{Attr, Attributes};
use crate::request::{Refusal, Reply, Request, about};

/// No counter is bound to QPs.
const MODE_NONE: u32 = 0;

pub(crate) fn values(request: &Request<'_>) -> Reply {
    const NONE: Refusal = Refusal(libc::ENOENT, "only ports have counters");
    match request.number(Attr::StatRes) {
        Some(_) if request.is_dump => request.adapter().map(|_| Vec::new()),
        Some(of) if of != Attr::ResQp as u32 || request.bytes(Attr::StatCounterId).is_some() => {
            Err(NONE)
        }
        Some(_) => Ok(vec![about_port(request)?.with(Attr::StatMode, MODE_NONE)]),
        None => table(request, |entry, _, count| entry.with(Attr::StatHwcounterEntryValue, count)),
    }
}

/// Which counters there are. None is optional.
pub(crate) fn status(request: &Request<'_>) -> Reply {
    table(request, |entry, index, _| entry.with(Attr::StatHwcounterIndex, index))
}

fn about_port(request: &Request<'_>) -> Result<Attributes, Refusal> {
    Ok(about(request.adapter()?).with(Attr::PortIndex, u32::from(request.port()?)))
}

/// `complete` is given each counter's entry, with its index and its value.
fn table(request: &Request<'_>, complete: fn(Attributes, u32, u64) -> Attributes) -> Reply {
    let counts = counters::gather(&request.adapter()?.settings).port(request.port()?);
    let entries = (0..).zip(counters::hardware(&counts)).map(|(index, (name, count))| {
        complete(Attributes::default().with(Attr::StatHwcounterEntryName, name), index, count)
    });
    let table = Attributes::table(Attr::StatHwcounterEntry, entries);
    Ok(vec![about_port(request)?.with(Attr::StatHwcounters, table)])
}
