//! Decodes and judges netfilter's rules. Internal to Tightwire: no stable API.
//!
//! [`nftables`] and [`legacy`] decode the kernel's replies into the one form of `rule`, and
//! [`RuleSet::judge`] walks that form for a flow. `docs/internals/rules.md` has the reasoning.

#![forbid(unsafe_code)]

mod bits;
mod flow;
#[cfg(test)]
mod fuzz_checks;
mod index;
mod judge;
mod label;
pub mod legacy;
mod merged_udp;
pub mod nftables;
mod objection;
mod packet;
mod rule;
mod rule_set;
mod set;
mod walk;
mod xt;

pub use flow::{Conntrack, Device, Flow};
pub use merged_udp::MergedUdp;
pub use objection::{ChainRef, Family, Objection, RuleRef, Tool, printable};
pub use packet::{IPS_ASSURED, IPS_SEEN_REPLY};
pub use rule_set::RuleSet;
