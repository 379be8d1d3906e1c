//! What a QP counts for its port, besides its messages and their bytes.

macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Where Linux's rxe has the same counter, this has its name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($(#[$doc])* $variant,)*
        }

        impl Counter {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            pub const fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

counters! {
    /// Sends that succeeded. Writes, Reads and atomics are not among them.
    Sends = "rdma_sends",
    /// Receives that succeeded.
    Receives = "rdma_recvs",
    /// Of the bytes of the QP's requests, those that its Reads brought.
    BytesRead = "bytes_read",
    /// The bytes that peers have read.
    BytesServed = "bytes_served",
    PacketsSent = "sent_pkts",
    PacketsReceived = "rcvd_pkts",
    MulticastSent = "multicast_sent",
    MulticastReceived = "multicast_received",
    DuplicateRequest = "duplicate_request",
    OutOfSequenceRequest = "out_of_seq_request",
    RnrNakReceived = "rcvd_rnr_err",
    RnrNakSent = "send_rnr_err",
    SequenceNakReceived = "rcvd_seq_err",
    AckDeferred = "ack_deferred",
    RetriesExceeded = "retry_exceeded_err",
    RnrRetriesExceeded = "retry_rnr_exceeded_err",
    /// The requester has gone back after a time-out or a loss.
    Resend = "completer_retry_err",
}
