//! Batch ChaCha20-Poly1305. Internal to Tightwire: no stable API.
