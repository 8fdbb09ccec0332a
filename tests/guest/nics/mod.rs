//! Real NIC drivers, and the devices that are stacked on NICs.

mod drivers;
mod foreign_devices;
mod mixed_modes;
mod ring_exhaustion;
mod stacked_devices;
