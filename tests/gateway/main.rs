//! The `tightwire` binary against stock WireGuard, in network namespaces. The same tests run on
//! veth and in the guest of `cargo xtask vm`.
//!
//! These tests need root, `wireguard-go`, `wg`, `ip`, `nft`, `ping` and the tools of util-linux,
//! and fail without them.

mod commands;
mod containers;
mod control;
mod firewall;
mod forwarding;
mod monitoring;
mod offload;
mod peers;
mod ports;
mod protocol;
mod resources;
mod scaling;
mod security;
mod testbed;
mod threads;
