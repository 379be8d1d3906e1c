//! What the client and the server of `bench` agree on.
//!
//! The client drives everything. The server offers a region for Writes, Reads and atomics, and
//! checks and answers each Send, until one of another length moves both on to `peak`.

/// Begins the private data of both sides, and changes whenever their exchange does.
pub const MAGIC: &[u8] = b"svbench2";
/// Begins the server's first line of output.
pub const LISTENING: &str = "listening on ";

/// Requests in flight while rates are measured.
pub const DEPTH: usize = 16;
/// The same, for the rates of `peak`. It is perftest's default.
pub const STREAM_DEPTH: usize = 128;
/// The receives that a stream of Sends needs: the client starts with two grants of credits.
pub const STREAM_RECEIVES: usize = 2 * STREAM_DEPTH + DEPTH;
/// The length of a `RemoteRegion` as bytes.
pub const REMOTE_LEN: usize = 20;
pub const SMALL: usize = 8;
pub const LARGE: usize = 64 << 10;
/// The server's region has a slot for each request in flight, and then the atomics' word.
pub const REGION_LEN: usize = DEPTH * LARGE + 8;
