//! The reliable connected service (IBTA 9.7).

mod answer;
mod early;
mod migration;
mod repair;
mod requester;
mod responder;
mod responses;
mod retry;
mod window;

pub use requester::Requester;
pub use responder::Responder;
pub use retry::Retries;
