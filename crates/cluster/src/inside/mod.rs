//! What the cluster's own processes do.

mod device_files;
mod identity;
mod init;
mod install;
mod network;
pub mod supervisor;
