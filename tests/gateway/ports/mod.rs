//! The mode that each port gets, its rings, and changes of its NIC.

mod bridges;
mod drop_counters;
mod link_flaps;
mod path_selection;
mod reconfiguration;
mod rings;
mod transmit;
mod veth_offloads;
