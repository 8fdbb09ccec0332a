//! Fuzz target: a copy of a table.
