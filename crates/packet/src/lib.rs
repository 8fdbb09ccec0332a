//! Header views, checksums and prefix tables. Internal to Tightwire: no stable API.
