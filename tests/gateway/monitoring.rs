//! Metrics and `top`.
