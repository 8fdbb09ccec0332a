//! The WireGuard protocol, against another implementation and against invalid messages.

mod clock_skew;
mod cookies;
mod floods;
mod interop;
mod invalid_packets;
mod many_peers;
mod replay_window;
mod sessions;
