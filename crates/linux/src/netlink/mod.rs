//! What Tightwire learns from the kernel, and asks of it, over route netlink.

mod socket;

pub use socket::Netlink;
