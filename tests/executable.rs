//! The `tightwire` executable once more. Cargo rebuilds a package's own executables before it runs
//! the package's tests, so the tests never see a stale one.

tightwire::executable!();
