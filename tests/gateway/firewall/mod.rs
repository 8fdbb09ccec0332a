//! Rules, policies and shapers take effect, unless the configuration says to skip them.
//!
//! These tests also need `nft`, `iptables-nft`, `iptables-legacy` and `tc`.

mod bypass;
mod changes;
mod effects;
mod hooks;
mod merged_outer;
mod outer;
mod programs;
mod rule_sets;
