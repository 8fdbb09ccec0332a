//! Memory, descriptors and disk space: running out of them, and leaking them.

mod exhaustion;
mod soak;
