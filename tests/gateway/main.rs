//! The `tightwire` binary against wireguard-go, in network namespaces.
//!
//! These tests need root, `wireguard-go`, `ip`, `ping` and `setpriv`, and fail without them.

mod cookies;
mod demo;
mod forwarding;
mod hostile;
mod interop;
mod leaks;
mod lifecycle;
mod overload;
mod paths;
mod rig;
mod sessions;
mod settings;
mod topologies;
mod traffic;
