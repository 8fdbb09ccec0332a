//! Linux judges each connection, and the fast path carries the rest of it.
//!
//! These tests also need `conntrack`, and the folder `debian-firewalls` that xtask unpacks.

mod capacity;
mod changes;
mod lifetime;
mod nat;
mod origin;
mod per_packet_rules;
mod real_firewalls;
mod rule_sets;
mod selection;
mod tcp;
