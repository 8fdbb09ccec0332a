//! Fuzz target: the replies about one table.
