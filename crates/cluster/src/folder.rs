//! The cluster's folder, which is in memory and the same on every host.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use softverbs_config::cluster::FOLDER;
pub use softverbs_config::cluster::HOSTFILE;

use crate::layout::{Host, Layout};

pub const DESCRIPTION: &str = "description.json";
/// Has our program under each of its names.
pub const PROGRAMS: &str = "bin";
pub const LIBRARIES: &str = "lib";
/// This is `softverbs_config::cluster::SOCKETS`.
pub const SOCKETS: &str = "sockets";
/// Each host has a file system of its own here.
pub const HOST: &str = "host";

/// What clients need to know of a cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// By this, commands outside the cluster find it.
    pub name: Option<String>,
    pub layout: Layout,
    /// Whether its programs write to a file of counters.
    pub keeps_counters: bool,
    /// Variables that a job gets unless it has them.
    pub default_variables: Vec<(String, String)>,
    /// Variables that a job does not bring in from outside, as the configuration has taken their place.
    pub replaced_variables: Vec<String>,
}

pub fn path(name: impl AsRef<Path>) -> PathBuf {
    Path::new(FOLDER).join(name)
}

/// Where a cluster's hosts have the libraries.
pub fn library_folder() -> PathBuf {
    path(LIBRARIES)
}

/// Where a host's init listens, or else the supervisor, within the folder.
pub fn socket(host: Option<Host>) -> PathBuf {
    Path::new(SOCKETS).join(host.map_or("supervisor".into(), |host| host.to_string()))
}

/// How the names of this user's clusters begin, as abstract sockets. A cluster's name leads only to its
/// supervisor's pid. The folder is reached through that, so the kernel decides who may.
pub fn name_prefix() -> String {
    format!("softverbs-cluster/{}/", softverbs_os::user())
}
