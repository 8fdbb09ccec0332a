//! Every limit on a configuration. docs/reference/configuration.md lists them too.

use std::ops::RangeInclusive;

/// Bytes in a configuration file.
pub const FILE_BYTES: usize = 64 << 20;
/// Bytes in a key file. A key takes 44.
pub const KEY_FILE_BYTES: usize = 4 << 10;
/// Tunnels in one process.
pub const TUNNELS: usize = 64;
/// Files of one process: one for each tunnel, and one that holds only `[dataplane]`.
pub(crate) const FILES: usize = TUNNELS + 1;
/// Accelerated ports in one process.
pub const PORTS: usize = 64;
/// Entries of `bypass_prefixes`.
pub const BYPASS_PREFIXES: usize = 4096;
/// Peers of one tunnel, as in the kernel's WireGuard.
pub const PEERS: usize = 1 << 20;
/// Allowed IPs of one tunnel. No file can hold so many, so only `wg set` can reach this limit.
pub const PREFIXES: usize = 1 << 24;
/// How deeply a peer's endpoint may be nested behind other peers. Deeper nesting counts as a loop.
pub const NESTED_PEERS: usize = 16;
/// Characters in a peer's name.
pub(crate) const PEER_NAME_CHARS: usize = 256;
/// Bytes in one hook: half of Linux's limit for one argument (`MAX_ARG_STRLEN`).
pub(crate) const HOOK_BYTES: usize = 64 << 10;
/// Bytes in the name of a tunnel or port: `IFNAMSIZ` less the terminator.
pub(crate) const INTERFACE_NAME_BYTES: usize = 15;
/// From IPv4's smallest reassembly buffer to the largest IP packet less 80 bytes of overhead.
pub const MTU: RangeInclusive<u16> = 576..=65455;
/// Below this, Linux turns IPv6 off on a device (RFC 8200, section 5).
pub const IPV6_MIN_MTU: u16 = 1280;
/// The highest CPU number that a `cpu_set_t` holds.
pub(crate) const HIGHEST_CPU: usize = 1023;
/// Lanes in one process.
pub const LANES: usize = 32;
/// Crypto workers in a pipeline.
pub const WORKERS: usize = 16;
/// Warnings that are shown in full. Further warnings are only counted.
pub const WARNINGS: usize = 100;
