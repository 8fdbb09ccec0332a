//! Sources and sinks. Both ends of a conversation live in this process, so each payload is compared
//! with what was sent, and a sender can wait for its receiver without any packet going back.

mod pattern;
mod pipe;
mod stream;
mod tcp;

pub use pattern::pattern;
pub use pipe::Pipe;
pub use stream::{Stream, Tally};
pub use tcp::{connect, transfer};
