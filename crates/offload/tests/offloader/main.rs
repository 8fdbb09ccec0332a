//! The offloader with real lanes in memory, on a kernel that the tests play.

mod admission;
mod host;
mod upkeep;
