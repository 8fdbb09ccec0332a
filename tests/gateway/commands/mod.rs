//! The commands that inspect a gateway or its host, and the demo.

mod capture;
mod demo;
mod doctor;
mod explain;
mod offload;
