//! Finds what the fast path would skip: netfilter's rules and other hooks, IPsec policies, XDP
//! programs, tc filters and shapers.
//!
//! No rule is interpreted. The survey only learns where there are some, and what cannot be read
//! counts as being everywhere.

mod bpf_links;
mod conntrack;
mod devices;
mod events;
mod hook_list;
mod iptables;
mod ipvs;
mod module;
mod nftables;
mod obstacle;
mod survey;
mod tc;
mod tcx;
mod watch;
mod xfrm;

pub use conntrack::{Conntrack, OuterNat};
pub use obstacle::{FilterHook, Place};
pub use survey::survey_once;
pub use watch::Watch;
