//! iWARP over any byte stream: MPA's start-up, then RDMAP over the verb core.
//!
//! An [`Initiator`] and a [`Request`] agree on [`Negotiated`], from which each side makes a [`Stream`].
//!
//! ```
//! use softverbs_proto::iwarp::{Depths, Initiator, Options, Request};
//! use softverbs_wire::iwarp::{Frame, Kind, Rtr};
//!
//! let options = Options::default();
//! let client = Initiator::new(options, Depths { ird: 16, ord: 0 }, b"hello");
//! let bytes = client.request();
//! let request = Request::new(options, &Frame::parse(Kind::Request, &bytes).unwrap()).unwrap();
//! let (reply, _) = request.accept(Depths { ird: 0, ord: 8 }, b"");
//! let terms = client.conclude(&Frame::parse(Kind::Reply, &reply).unwrap());
//! assert_eq!((terms.depths, terms.rtr), (Depths { ird: 8, ord: 0 }, Rtr::WRITE));
//! ```

mod answers;
mod buffers;
mod inbound;
mod negotiation;
mod requests;
mod states;
mod stream;

pub use buffers::{Closed, Pipe};
pub use negotiation::{Depths, Initiator, Negotiated, Options, Request, Role};
pub use states::modify;
pub use stream::{Ending, Stream};
