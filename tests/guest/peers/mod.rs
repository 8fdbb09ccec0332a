//! The kernel's WireGuard as the peer, and as the implementation that Tightwire replaces.

mod impaired_wan;
mod kernel_tunnels;
mod migration;
mod restart;
mod timers;
