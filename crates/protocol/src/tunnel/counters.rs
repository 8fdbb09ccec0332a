//! Counters of handshake messages, and of their drops by cause.

/// Declares an enum whose variants index an array of counters, with the names that users see.
macro_rules! counted {
    ($(#[$doc:meta])* $kind:ident { $($(#[$meaning:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(super) enum $kind {
            $($(#[$meaning])* $variant,)*
        }

        impl $kind {
            const NAMES: &[&str] = &[$($name),*];
        }
    };
}

counted! {
    /// Why a handshake message was dropped.
    Cause {
        /// The type is unknown, or the length does not fit it.
        Malformed = "handshake_malformed",
        /// The sender has the wrong public key for us.
        BadMac1 = "bad_mac1",
        QueueFull = "handshake_queue_full",
        /// We are under load, and sent a cookie instead.
        CookieRequired = "cookie_required",
        RateLimited = "rate_limited",
        BadInitiation = "bad_initiation",
        UnknownPeer = "unknown_peer",
        /// A replay, or the sender's clock was set back.
        OldTimestamp = "old_timestamp",
        InitiationFlood = "initiation_flood",
        /// The response matches no outstanding initiation.
        UnexpectedResponse = "unexpected_response",
        /// Most often, the preshared keys differ.
        BadResponse = "bad_response",
        BadCookieReply = "bad_cookie_reply",
        /// The tunnel is on standby while another machine uses its key.
        Standby = "standby",
    }
}

counted! {
    /// Received messages count here only if they were accepted.
    Total {
        InitiationsSent = "initiations_sent",
        InitiationsReceived = "initiations_received",
        ResponsesSent = "responses_sent",
        ResponsesReceived = "responses_received",
        CookiesSent = "cookies_sent",
        CookiesReceived = "cookies_received",
        Completed = "completed",
        /// We gave up on a peer that did not answer.
        Abandoned = "abandoned",
    }
}

/// A tunnel's handshake counters. Each message received counts once, as a drop or in a total.
#[derive(Clone, Debug, Default)]
pub struct HandshakeCounters {
    drops: [u64; Cause::NAMES.len()],
    totals: [u64; Total::NAMES.len()],
}

impl HandshakeCounters {
    pub fn completed(&self) -> u64 {
        self.totals[Total::Completed as usize]
    }

    /// Dropped messages by cause, zeros included.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        Cause::NAMES.iter().copied().zip(self.drops)
    }

    /// Messages sent and accepted, and how handshakes ended.
    pub fn totals(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        Total::NAMES.iter().copied().zip(self.totals)
    }

    pub(super) fn count_drop(&mut self, cause: Cause) {
        self.drops[cause as usize] += 1;
    }

    pub(super) fn count(&mut self, total: Total) {
        self.totals[total as usize] += 1;
    }
}
