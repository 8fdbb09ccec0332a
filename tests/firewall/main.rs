//! The firewall survey against the real tools, each test in a network namespace of its own.
//!
//! These tests need root, `nft`, `iptables-legacy`, `iptables-nft`, `ipset`, `tc` and `ip`.

mod iptables;
mod judge;
mod nftables;
mod privileges;
mod programs;
mod tc;
mod xfrm;
