//! Two connection managers on a virtual clock.

mod lossy;
mod pair;
mod scripts;
