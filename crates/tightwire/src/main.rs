//! The `tightwire` executable.

tightwire::executable!();
