//! Pages that are lent to the kernel, so that it need not clear new ones and copy into them.
//!
//! What has been spliced into a socket refers to our pages until it has been read, even by a receiver on
//! this kernel, and the kernel does not say when that is. So each transport learns it from its peer.

mod loan;
mod pages;
mod stream;

pub use loan::{EARNING_BYTES, Lender, Loan};
pub(crate) use pages::Pages;
pub use stream::StreamLender;
