//! WireGuard without I/O or clock. Internal to Tightwire: no stable API.
