//! The files by which programs find the devices, under `/sys` and `/dev/infiniband`.
//!
//! The loader sends such paths here, and gets back paths into a private folder.

mod listing;
mod redirect;
mod store;
#[path = "../../../loader/src/paths/terms.rs"]
#[expect(dead_code, reason = "the preload uses the rest")]
mod terms;
mod walk;

use std::ffi::c_void;

pub(crate) use self::redirect::{adapters, last_served_port, real_path};
pub(crate) use self::terms::Intent;

/// What the loader asks for.
pub(crate) const CALLS: &[(&str, *const c_void)] = &[
    ("redirect_path", redirect::redirect_path as _),
    ("next_added_entry", listing::next_added_entry as _),
    ("forget_listing", listing::forget_listing as _),
    ("scan_folder", listing::scan_folder as _),
    ("walk_folder", walk::walk_folder as _),
    ("open_trees", walk::open_trees as _),
];
