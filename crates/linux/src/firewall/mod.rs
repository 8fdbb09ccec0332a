//! Finds what the fast path would skip: netfilter rules, IPsec policies, tc filters and shapers.
//!
//! No rule is interpreted. The survey only learns where there are some, and what cannot be read
//! counts as being everywhere.

mod devices;
mod iptables;
mod module;
mod nftables;
mod obstacle;
mod survey;
mod tc;
mod tcx;
mod watch;
mod xfrm;

pub use obstacle::{Obstacle, Place};
pub use survey::survey_once;
pub use watch::Watch;
