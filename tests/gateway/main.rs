//! The `tightwire` binary against stock WireGuard, in network namespaces. The same tests run on
//! veth and in the guest of `cargo xtask vm`.
//!
//! These tests need root, `wireguard-go`, `wg`, `ip`, `ping` and `setpriv`, and fail without them.

mod cookies;
mod demo;
mod firewall;
mod forwarding;
mod hostile;
mod interop;
mod leaks;
mod lifecycle;
mod overload;
mod paths;
mod pressure;
mod rig;
mod rings;
mod sessions;
mod settings;
mod topologies;
mod traffic;
