//! Finds what the fast path would skip: netfilter's rules and other hooks, IPsec policies, XDP
//! programs, tc filters and shapers.
//!
//! No rule is interpreted. A scan only learns where there are rules. A subsystem that cannot be
//! read counts as filtering every packet.

mod bpf_links;
mod devices;
mod hook;
mod hook_list;
mod iptables;
mod ipvs;
mod nftables;
mod scan;
mod tc;
mod tcx;
mod watch;
mod xfrm;

pub use hook::{FilterHook, Place};
pub use scan::scan_once;
pub use watch::Watch;
