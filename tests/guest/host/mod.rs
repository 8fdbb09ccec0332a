//! Tests that change the whole machine, or that depend on its CPUs and kernel modules.

mod autodetection;
mod doctor;
mod firewall;
mod tuning;
