//! AF_XDP, XDP, TUN, UDP and netlink. Internal to Tightwire: no stable API.

pub mod netlink;
