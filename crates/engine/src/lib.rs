//! Frames, lanes and crypto workers. Internal to Tightwire: no stable API.
