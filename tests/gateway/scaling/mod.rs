//! One link over several tunnels, and several machines for one site.

mod examples;
mod multipath;
mod standby;
