//! Finds what the fast path would skip: netfilter's rules and other hooks, IPsec policies, XDP
//! programs, tc filters and shapers.
//!
//! A scan only learns where there are hooks, and a subsystem that cannot be read counts as
//! filtering every packet. [`RuleReader`] reads the rules themselves, for flow offload.

mod bpf_links;
mod device_rules;
mod devices;
mod ebtables;
mod hook;
mod hook_list;
mod iptables;
mod ipvs;
mod nftables;
mod reader;
mod scan;
mod tc;
mod tcx;
mod watch;
mod xfrm;

pub use device_rules::DeviceRules;
pub use hook::{FilterHook, Place};
pub use reader::{RuleEvents, RuleReader};
pub use scan::scan_once;
pub use watch::Watch;
