//! Errors, clocks, eventfd, poll and socket options. Internal to Tightwire: no stable API.

pub mod clock;
pub mod error;
mod eventfd;
mod poll;
mod retry;
pub mod sockopt;

pub use error::{Context, Error, cure_for_shortage};
pub use eventfd::EventFd;
pub use poll::PollSet;
pub use retry::retry_while;
