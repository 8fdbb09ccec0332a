//! The `tightwire` binary against stock WireGuard, in network namespaces. The same tests run on
//! veth and in the guest of `cargo xtask vm`.
//!
//! These tests need root, `wireguard-go`, `wg`, `ip`, `nft`, `ping` and the tools of util-linux,
//! and fail without them.

mod capture;
mod choice;
mod clamping;
mod clock;
mod cookies;
mod crashes;
mod crowds;
mod demo;
mod designs;
mod doctor;
mod explain;
mod firewall;
mod flaps;
mod floods;
mod forwarding;
mod hangs;
mod hooks;
mod hostile;
mod hub;
mod image;
mod interop;
mod jumbo;
mod leaks;
mod lifecycle;
mod loops;
mod martians;
mod monitoring;
mod names;
mod neighbours;
mod networkd;
mod offloads;
mod overload;
mod own_traffic;
mod paths;
mod placement;
mod ports;
mod privileges;
mod readers;
mod relay;
mod reload;
mod reordering;
mod rings;
mod routing;
mod scaling;
mod secrets;
mod selection;
mod sessions;
mod settings;
mod shortages;
mod sizes;
mod soak;
mod testbed;
mod topologies;
mod transmit;
mod uapi;
mod uplinks;
mod wg_quick;
