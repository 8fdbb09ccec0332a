//! The gateway forwards as a Linux router with kernel WireGuard does.

mod full_tunnel;
mod hub;
mod jumbo_frames;
mod local_traffic;
mod martians;
mod mss_clamping;
mod neighbours;
mod offloads;
mod packet_sizes;
mod route_changes;
mod routing_loops;
mod source_address;
mod topologies;
mod traffic_selection;
mod ttl_and_ecn;
mod udp_gro;
