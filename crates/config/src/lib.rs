//! Configuration files as one checked model. Internal to Tightwire: no stable API.
