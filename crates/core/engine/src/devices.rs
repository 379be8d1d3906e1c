//! Making devices: the process's own, as its environment describes them, and others from settings.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use softverbs_config::{Config, Settings, SettingsError};
use softverbs_device::{Device, Profile, warn_of_clash};
use softverbs_port::InfinibandPort;
use softverbs_proto::explain::Cause;
use softverbs_report::{Error, Result};

use crate::control::ControlChannel;

/// The profiles of the process's devices. No lock: a fork could leave it held.
static PROFILES: ArcSwapOption<Vec<Arc<Profile>>> = ArcSwapOption::const_empty();

/// Makes a device that is the caller's own.
pub fn create(settings: Settings) -> Result<Arc<Device>> {
    Profile::new(settings, false, &ControlChannel).device()
}

/// Makes the devices of `config`, which are the caller's own.
pub fn create_all(config: &Config) -> Result<Vec<Arc<Device>>> {
    let create = |(index, settings): (_, &Settings)| match create(settings.clone()) {
        Err(Error::Settings(refused)) => Err(config.locate(index, refused).into()),
        outcome => outcome,
    };
    let devices = config.devices.iter().enumerate().map(create).collect::<Result<Vec<_>>>()?;
    lid_clash(&devices).into_iter().for_each(warn_of_clash);
    Ok(devices)
}

/// Two ports of these devices that have the same LID, if there are any.
fn lid_clash(devices: &[Arc<Device>]) -> Option<Cause> {
    let mut seen = HashMap::new();
    for device in devices.iter().filter(|device| device.settings().is_infiniband()) {
        let ports = (1..=device.port_count()).filter_map(|it| device.port(it).ok()?.infiniband);
        for InfinibandPort { lid, address: second, .. } in ports.filter(|it| it.lid.is_unicast()) {
            if let Some(first) = seen.insert((&device.settings().fabric, lid), second) {
                return Some(Cause::LidClash { lid, first, second });
            }
        }
    }
    None
}

/// The profiles of the process's devices, as the environment described them at the first call. There
/// is at least one. A forked child gets new ones.
pub fn profiles() -> Result<Vec<Arc<Profile>>> {
    loop {
        let old = PROFILES.load_full();
        if let Some(profiles) = old.as_ref().filter(|all| !all[0].is_inherited()) {
            return Ok(profiles.to_vec());
        }
        let like = |parents: &Arc<Profile>| {
            Profile::new(parents.settings().clone(), true, &ControlChannel).device()
        };
        let devices =
            match (Config::from_env().map_err(Error::from).and_then(|it| create_all(&it)), &old) {
                (Err(error), Some(parents)) if is_out_of_reach(&error) => {
                    parents.iter().map(like).collect()
                }
                (made, _) => made,
            };
        let profiles = devices?.iter().map(|device| Arc::clone(device.profile())).collect();
        PROFILES.compare_and_swap(&old, Some(Arc::new(profiles)));
        // Dropping the parent's would take locks that its threads may have held.
        std::mem::forget(old);
    }
}

/// Whether a file could not be opened, as happens to a child that has changed its user or its root.
fn is_out_of_reach(error: &Error) -> bool {
    match error {
        Error::Config(error) => error.line.is_none() || error.problem.contains("`capture`"),
        Error::Settings(error) => error.variable == Settings::CAPTURE,
        _ => false,
    }
}

/// The devices of [`profiles`].
pub fn all() -> Result<Vec<Arc<Device>>> {
    profiles()?.iter().map(Profile::device).collect()
}

pub fn first() -> Result<Arc<Device>> {
    profiles()?[0].device()
}

pub fn named(name: &str) -> Result<Arc<Device>> {
    let found = profiles()?.into_iter().find(|profile| profile.name() == name);
    found.ok_or_else(|| Error::NoDevice(name.into()))?.device()
}

/// [`all`] if the process has used them. Otherwise devices like them, which fix nothing for later:
/// for a look by a program, such as a shell, that has no other use for one.
pub fn all_or_temporary() -> Result<Vec<Arc<Device>>> {
    if PROFILES.load().as_ref().is_some_and(|all| !all[0].is_inherited()) {
        return all();
    }
    create_all(&Config::from_env()?.without_capture())
}

/// Refuses a fault in the settings of `devices` that names a device or a port which none of them has.
pub fn check_fault_scopes(devices: &[Arc<Device>]) -> Result<(), SettingsError> {
    let mut faults = devices.iter().flat_map(|device| &device.settings().faults);
    faults.find(|fault| !devices.iter().any(|device| device.suits(fault))).map_or(Ok(()), |fault| {
        let (value, problem) = (fault.to_string(), "there is no such device or port".into());
        Err(SettingsError { variable: Settings::FAULT, value, problem })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_the_machine_refuses_is_reported_with_its_line() {
        let config = Config::from_text("job.toml".as_ref(), "\n\nport = 'absent0'", |_| None);
        let error = create_all(&config.unwrap()).unwrap_err().to_string();
        let expected = "job.toml:3: bad value for `port`: \"absent0\": there is no such interface";
        assert!(error.starts_with(expected), "{error}");
    }
}
