//! The options of every command that opens a device. Each stands for a `SOFTVERBS_*` variable, and
//! the table in `softverbs-config` declares them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::str::FromStr;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use softverbs::{Backend, Device};
use softverbs_config::{Config, Explain, Form, Setting, Settings};
use softverbs_engine::{CountersFile, devices, explain, restart_capture};

use crate::failure::Failure;

/// The value of each variable that is set, or whose flag was given.
pub struct DeviceOptions(BTreeMap<&'static str, String>);

fn argument(setting: &Setting) -> Arg {
    let arg = Arg::new(setting.variable)
        .long(setting.flag())
        .env(setting.variable)
        .value_name(setting.placeholder)
        .help(setting.help);
    match setting.form {
        Form::Value | Form::File => arg,
        Form::List(_) => arg.action(ArgAction::Append),
        Form::Switch | Form::SwitchOrFile => {
            arg.num_args(0..=1).require_equals(true).default_missing_value("on")
        }
    }
}

pub fn cluster_arguments() -> impl Iterator<Item = Arg> {
    Setting::CLUSTER.iter().map(|setting| argument(setting).help_heading("Cluster options"))
}

impl Args for DeviceOptions {
    fn augment_args(command: Command) -> Command {
        command.args(Setting::GROUPS.into_iter().flat_map(|(heading, group)| {
            group.iter().map(move |setting| argument(setting).help_heading(heading))
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for DeviceOptions {
    /// Takes the cluster's options too, where a command has [`cluster_arguments`].
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = Setting::all().chain(Setting::CLUSTER).filter_map(|setting| {
            let items = matches.try_get_many::<String>(setting.variable).ok()??;
            let items: Vec<String> = items.cloned().collect();
            let value =
                items.join(if let Form::List(between) = setting.form { between } else { "" });
            Some((setting.variable, if setting.is_path(&value) { absolute(value) } else { value }))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

impl DeviceOptions {
    /// The value that was given for `variable`.
    pub fn get(&self, variable: &str) -> Option<String> {
        self.0.get(variable).cloned()
    }

    /// The devices that these options and their file describe.
    pub fn config(&self) -> Result<Config, Failure> {
        Ok(Config::from_lookup(|name| self.get(name))?)
    }

    /// The variables that carry these options to the libraries, checked now because the program
    /// would see a mistake only as a missing device.
    pub fn variables(&self) -> Result<Vec<(&'static str, String)>, Failure> {
        let config = self.config()?;
        devices::check_fault_scopes(&devices::create_all(&config)?)?;
        prepare_files(&config)?;
        Ok(self.0.clone().into_iter().collect())
    }

    /// Sets the variables for this process and its children. Call it before opening a device.
    pub fn apply(&self) -> Result<(), Failure> {
        self.variables().map(set_variables)
    }

    /// Makes `address` the one port, unless ports have been chosen.
    pub fn default_to(&mut self, address: IpAddr) {
        if self.config().is_ok_and(|config| config.devices.iter().all(|it| it.ports.is_empty())) {
            self.0.insert(Settings::PORT, address.to_string());
        }
    }
}

/// Readies the files that the devices write to, so that a bad path is found before the program runs.
pub fn prepare_files(config: &Config) -> Result<(), Failure> {
    // A capture that is already under way, in the job that runs us, goes on.
    let running = Config::from_env().map(|job| job.devices).unwrap_or_default();
    for settings @ Settings { capture, counters, explain, .. } in &config.devices {
        if running.iter().all(|device| device.capture != *capture) {
            let restart = |path| restart_capture(path, settings.is_infiniband());
            capture.as_deref().map(restart).transpose()?;
        }
        counters.as_deref().map(CountersFile::prepare).transpose()?;
        if let Explain::File(path) = explain {
            explain::prepare_file(path)?;
        }
    }
    Ok(())
}

/// Which device a command that is written on the safe API uses.
#[derive(Args)]
#[command(next_help_heading = "Back end options")]
pub struct BackendOptions {
    /// Use softverbs, or the adapters of the system's libibverbs [default: softverbs]
    #[arg(long, value_name = "softverbs|system", env = Backend::VARIABLE)]
    backend: Option<String>,
    /// Use the device with this name [default: the one that has the address, or the first]
    #[arg(long, value_name = "NAME", env = Backend::DEVICE_VARIABLE)]
    device: Option<String>,
}

impl BackendOptions {
    /// Sets the variables that [`softverbs::Device`] reads, for this process and its children.
    pub fn apply(&self) -> Result<Backend, Failure> {
        let given = [(Backend::VARIABLE, &self.backend), (Backend::DEVICE_VARIABLE, &self.device)];
        set_variables(given.into_iter().filter_map(|(name, value)| Some((name, value.clone()?))));
        Ok(Backend::from_env()?)
    }

    /// Opens the device that has `address`, or that leads there.
    pub fn open(&self, address: Option<IpAddr>) -> Result<Device, Failure> {
        let backend = self.apply()?;
        Ok(address.map_or_else(|| backend.open_default(), |address| backend.open_for(address))?)
    }
}

/// Call it only before a device is in use.
pub fn set_variables(variables: impl IntoIterator<Item = (&'static str, impl AsRef<OsStr>)>) {
    for (name, value) in variables {
        if std::env::var_os(name).is_none_or(|set| set != value.as_ref()) {
            // SAFETY: until a device is in use, the program has one thread.
            unsafe { std::env::set_var(name, value) };
        }
    }
}

/// A number, or none if the text is blank: an empty variable counts as unset.
#[derive(Clone, Copy)]
pub struct Optional<T>(pub Option<T>);

impl<T: FromStr> FromStr for Optional<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse).transpose().map(Self)
    }
}

fn absolute(path: String) -> String {
    let absolute =
        std::path::absolute(&path).ok().and_then(|path| path.into_os_string().into_string().ok());
    absolute.unwrap_or(path)
}
