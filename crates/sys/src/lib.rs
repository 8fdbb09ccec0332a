//! Errors, clocks, eventfd, poll, huge pages and socket options. Internal to Tightwire: no stable API.

pub mod clock;
pub mod error;
mod eventfd;
mod huge_pages;
mod poll;
mod retry;
pub mod sockopt;

pub use error::{Context, Error, cure_for_shortage};
pub use eventfd::EventFd;
pub use huge_pages::prefer_huge_pages;
pub use poll::PollSet;
pub use retry::retry_while;
