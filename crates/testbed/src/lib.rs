//! Namespaces and traffic for the demo, tests and benchmarks. Internal to Tightwire: no stable API.
