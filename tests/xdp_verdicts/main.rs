//! The checked-in XDP program and its loader, on the running kernel. These tests need root.
//!
//! Each test has a network namespace of its own, which `tightwire_tests::xdp::gateway` describes.

mod cache;
mod checksums;
mod fuzz;
mod loader;
mod offload;
mod plain;
mod ports;
mod sealed;
